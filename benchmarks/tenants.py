"""Tokens per second of the service with several tenants at once, against serving them in turn.

    python benchmarks/tenants.py [MODEL] [--tenants 8] [--samples 1 4 8] [--tokens 64] [key=value ...]

It starts `truestep serve`, and uses it through the Tinker client. Each tenant has a key, a trained adapter and a
question of its own. Samples have seeds, with service.batch_seeded, so that both ways can be compared token by token.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import tinker

QUESTION = "A farmer has {} sheep, and buys {} more each week. How many has she after a year? Explain each step."


@contextlib.contextmanager
def service(model: str, keys: list[str], overrides: list[str]) -> Iterator[str]:
    """Yields its address."""
    with tempfile.TemporaryDirectory() as state:
        words = ["serve", model, "--state", state, "--port", "0", "service.batch_seeded=true", *overrides]
        environment = os.environ | {"TRUESTEP_API_KEYS": ",".join(keys)}
        command = [sys.executable, "-m", "truestep", *words]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                yield process.stdout.readline().split()[-1]
            finally:
                process.terminate()


class Tenant:
    def __init__(self, url: str, key: str, number: int, model: str, rank: int) -> None:
        self._client, self._number = tinker.ServiceClient(base_url=url, api_key=key), number
        trainer = self._client.create_lora_training_client(model, rank, seed=number).result()
        tokenizer, messages = trainer.get_tokenizer(), [{"role": "user", "content": QUESTION.format(number + 9, 7)}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        inputs = {"target_tokens": ids[1:], "weights": [1.0] * len(ids[1:])}
        trainer.forward_backward([tinker.Datum(tinker.ModelInput.from_ints(ids[:-1]), inputs)], "cross_entropy")
        trainer.optim_step(tinker.AdamParams(learning_rate=5e-4)).result()
        self._sampler, self.prompt = trainer.save_weights_and_get_sampling_client().result(), ids

    def ask(self, samples: int, tokens: int) -> Any:
        params = tinker.SamplingParams(max_tokens=tokens, stop=[], seed=self._number)
        return self._sampler.sample(tinker.ModelInput.from_ints(self.prompt), samples, params)

    def close(self) -> None:
        self._client.close("success").result()


def timed(tenants: list[Tenant], samples: int, tokens: int, at_once: bool) -> tuple[float, list[Any]]:
    """Tokens per second, and the sequences."""
    start, futures = time.perf_counter(), (tenant.ask(samples, tokens) for tenant in tenants)
    sequences = [one for future in (list(futures) if at_once else futures) for one in future.result().sequences]
    return sum(len(one.tokens) for one in sequences) / (time.perf_counter() - start), sequences


def largest_gap(one: Any, other: Any) -> float:
    """Up to the first token that differs, since rounding can tip a draw, and all that follows it."""
    gap = 0.0
    for token, its_token, logprob, its in zip(one.tokens, other.tokens, one.logprobs, other.logprobs, strict=True):
        if token != its_token:
            break
        gap = max(gap, abs(logprob - its))
    return gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--tenants", type=int, default=8)
    parser.add_argument("--samples", type=int, nargs="+", default=[1, 4, 8], help="in each tenant's request")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rank", type=int, default=32)
    args = parser.parse_intermixed_args()
    os.environ["TINKER_TELEMETRY"], keys = "0", [f"tml-{number}" for number in range(args.tenants)]
    with service(args.model, keys, args.overrides) as url, contextlib.ExitStack() as clients:
        os.environ["TINKER_BASE_URL"] = url
        tenants = [Tenant(url, key, number, args.model, args.rank) for number, key in enumerate(keys)]
        for tenant in tenants:
            clients.callback(tenant.close)
        timed(tenants, 1, 2, at_once=True)  # which loads their weights, for both ways
        print(f"Prompts of {len(tenants[0].prompt)} tokens. Load before: {os.getloadavg()[0]:.1f}")
        print("| Samples each | In turn | At once | Ratio | Same samples | Largest log-prob gap |")
        for samples in args.samples:
            (slow, alone), (fast, together) = (timed(tenants, samples, args.tokens, way) for way in (False, True))
            same = sum(one.tokens == other.tokens for one, other in zip(alone, together, strict=True))
            gap = max(map(largest_gap, alone, together))
            print(f"| {samples} | {slow:.0f} | {fast:.0f} | {fast / slow:.2f} | {same} of {len(alone)} | {gap:.0e} |")


if __name__ == "__main__":
    main()
