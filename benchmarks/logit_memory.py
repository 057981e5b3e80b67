"""Peak memory of a distillation update against its tokens, with a 152k vocabulary, all of them in one pass.

    python benchmarks/logit_memory.py

The model is tiny, so that what grows is the head's doing. Each size runs in a process of its own.
"""

import argparse
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

VOCABULARY, LENGTH = 152_000, 200


def peak_bytes(model: str, tokens: int, loss: str, top_k: int) -> int:
    import torch

    import truestep
    from truestep.records import Prompt, Rollout, flat, numbered

    parts = truestep.build(
        {
            "model": {"path": model, "device": "cpu"},
            "teacher": {"path": model, "device": "cpu", "top_k": top_k, "temperature": 0.5},
            "algorithm": {"name": "distill", "loss": loss, "min_logprob": None},
            "engine": {"tokens_per_pass": 2 * tokens, "gradient_checkpointing": False},
        }
    )
    completions = torch.randint(VOCABULARY, (tokens // LENGTH, LENGTH), generator=torch.Generator().manual_seed(0))
    groups = [[Rollout(Prompt(ids[:4]), ids, torch.zeros(LENGTH), None, "length")] for ids in completions]
    examples = flat(parts.algorithm.advantages(parts.teacher.score(numbered(groups))))
    parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
    assert parts.engine.step(1e-6) > 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    from tiny_models import make_tokenizer, save_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs=2, default=[4_000, 40_000])
    parser.add_argument("--loss", default="forward_kl_topk")
    parser.add_argument("--top-k", type=int, default=64)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, tokenizer=make_tokenizer(filler=VOCABULARY - 262))
        peaks = []
        for count in args.tokens:
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                peaks.append(fresh.submit(peak_bytes, folder, count, args.loss, args.top_k).result())
            print(f"{count} tokens: peak {peaks[-1] / 1e6:.0f} MB", flush=True)
    growth, row = (peaks[1] - peaks[0]) / (args.tokens[1] - args.tokens[0]), VOCABULARY * 4
    print(f"Growth: {growth / 1e3:.1f} kB a token, {growth / row:.1%} of one fp32 logit row ({row / 1e3:.0f} kB)")
