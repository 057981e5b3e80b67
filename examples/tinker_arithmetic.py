"""The quickstart's small sums, learnt by GRPO through `truestep serve`. It is a plain Tinker program.

TRUESTEP_API_KEYS=tml-secret truestep serve HuggingFaceTB/SmolLM2-135M-Instruct --state runs/service &
TINKER_API_KEY=tml-secret python examples/tinker_arithmetic.py
"""

import argparse
import random
import re
from statistics import fmean, stdev

import tinker

parser = argparse.ArgumentParser()
parser.add_argument("--url", default="http://127.0.0.1:8000")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--held-out", type=int, default=96, help="pairs of numbers; each gives a sum and a difference")
options = parser.parse_args()

chance = random.Random(0)
pairs = [(a, b) for a in range(1, 31) for b in range(1, a + 1)]
chance.shuffle(pairs)
problems = [problem for a, b in pairs for problem in ((f"{a} + {b}", a + b), (f"{a} - {b}", a - b))]
held_out, training = problems[: 2 * options.held_out], problems[2 * options.held_out :]

service = tinker.ServiceClient(base_url=options.url)
(served,) = tinker.RestClient(base_url=options.url).get_server_capabilities().result().supported_models
trainer = service.create_lora_training_client(served.model_name, rank=16, seed=0).result()
tokenizer = trainer.get_tokenizer()


def solve(batch: list[tuple[str, int]], samples: int, **sampling: float) -> list[tuple[list[int], list, list[float]]]:
    """For each problem: its prompt, completions from the present weights, and their rewards."""
    sampler, asked, groups = trainer.save_weights_and_get_sampling_client().result(), [], []
    for term, answer in batch:
        system = {"role": "system", "content": "You are a calculator. Answer briefly."}
        messages = [system, {"role": "user", "content": f"What is {term}?"}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        params = tinker.SamplingParams(max_tokens=16, seed=chance.getrandbits(31) if samples > 1 else None, **sampling)
        asked.append((prompt, answer, sampler.sample(tinker.ModelInput.from_ints(prompt), samples, params)))
    for prompt, answer, future in asked:
        sequences = future.result().sequences
        numbers = [re.findall(r"-?\d+", tokenizer.decode(sequence.tokens)) for sequence in sequences]
        groups.append((prompt, sequences, [float(found[-1:] == [str(answer)]) for found in numbers]))
    return groups


def accuracy() -> float:
    return fmean(rewards[0] for _, _, rewards in solve(held_out, 1, temperature=0))


def datum(prompt: list[int], sequence: tinker.SampledSequence, advantage: float) -> tinker.Datum:
    tokens, untrained = prompt + sequence.tokens, [0.0] * (len(prompt) - 1)
    inputs = {
        "target_tokens": tokens[1:],
        "logprobs": untrained + sequence.logprobs,  # as they came: by these the service finds each token's support
        "advantages": untrained + [advantage] * len(sequence.tokens),
    }
    return tinker.Datum(tinker.ModelInput.from_ints(tokens[:-1]), inputs)


with service:
    before = accuracy()
    for step in range(1, options.steps + 1):
        groups = solve(chance.sample(training, 4), 8, temperature=0.8, top_k=64, top_p=0.95)
        data = [
            datum(prompt, sequence, (reward - fmean(rewards)) / (stdev(rewards) + 1e-6))
            for prompt, sequences, rewards in groups
            for sequence, reward in zip(sequences, rewards, strict=True)
        ]
        metrics = trainer.forward_backward(data, "importance_sampling").result().metrics
        trainer.optim_step(tinker.AdamParams(learning_rate=2e-4)).result()
        print(
            f"step {step}: reward {fmean(fmean(rewards) for _, _, rewards in groups):.2f}, "
            f"replayed {metrics['replayed_share:mean']:.0%}, mean ratio {metrics['importance_ratio_mean:mean']:.7f}",
            flush=True,
        )
    print(f"held-out accuracy: {before:.3f} -> {accuracy():.3f}")
    print("saved as", trainer.save_weights_for_sampler("arithmetic").result().path)
