"""Trained tokens per second, and memory, with tools whose delays have a long tail.

    python benchmarks/asynchronous.py 0 4 [--set sampler.name=vllm ...]
    python benchmarks/asynchronous.py 4 --tiny --steps 1000 --median 0.01

It trains `agent-quickstart` at each `sampler.max_staleness` in turn, each in a process of its own. A delay depends only
on the row, the episode and the call's number, so all meet the same ones. The reward leaves no group without signal.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from typing import Any

import psutil

from truestep.environments.office import Office

SIGMA, LONGEST_OVER_MEDIAN = 1.5, 120


class SlowOffice(Office):
    def __init__(self, median: float) -> None:
        self._median = median

    async def boss(self, name: str) -> str:
        await self._delay()
        return super().boss(name)

    async def locker(self, name: str) -> str:
        await self._delay()
        return super().locker(name)

    async def _delay(self) -> None:
        await asyncio.sleep(self._median * min(random.lognormvariate(0, SIGMA), LONGEST_OVER_MEDIAN))


def after_a_delay(median: float, messages: list[Any]) -> Any:
    """For a tiny model, which calls no tool."""
    return asyncio.sleep(median * min(random.lognormvariate(0, SIGMA), LONGEST_OVER_MEDIAN), "Go on.")


def measure(args: argparse.Namespace, staleness: int) -> tuple[float, list[dict[str, Any]], list[float]]:
    """The seconds from the first sample to the last update, each step's metrics, and the memory at each, in MB."""
    from tiny_models import save_model

    import truestep

    sys.stdout, marks, process = sys.stderr, {}, psutil.Process()

    def reward(completion_ids: list[list[int]], trainer_state: Any) -> list[float]:
        if trainer_state.global_step not in marks:
            memory = sum(one.memory_info().rss for one in (process, *process.children(recursive=True)))
            marks[trainer_state.global_step] = time.monotonic(), memory / 1e6
        return [random.Random(repr((place, ids))).random() for place, ids in enumerate(completion_ids)]

    with tempfile.TemporaryDirectory() as folder:
        keys = {"steps": args.steps, "data.eval": None, "scoring.in_process": True, "output": f"{folder}/run"}
        keys |= {"environment.factory": partial(SlowOffice, args.median), "sampler.max_staleness": staleness}
        keys |= {"environment.timeout": 60 + args.median * LONGEST_OVER_MEDIAN, "environment.workers": 1}
        if args.tiny:
            keys |= {"model.path": save_model(f"{folder}/model"), "rollout.prompts_per_step": 1}
            keys |= {"environment.respond": partial(after_a_delay, args.median), "environment.examples": []}
            keys |= {"rollout.max_new_tokens": 4, "rollout.samples_per_prompt": 4}
        keys |= dict(setting.split("=", 1) for setting in args.set)
        metrics = truestep.train("agent-quickstart", keys, rewards=[reward]).metrics
    times, memory = zip(*marks.values(), strict=True)
    return metrics[0]["sample_seconds"] + times[-1] - times[0] + metrics[-1]["update_seconds"], metrics, list(memory)


def main() -> None:
    from speed import in_fresh_process

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("staleness", type=int, nargs="+")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--median", type=float, default=1.0, help="of a tool's delay, in seconds")
    parser.add_argument("--tiny", action="store_true", help="a random model, for a long run")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    args, rates = parser.parse_args(), []
    for staleness in args.staleness:
        seconds, metrics, memory = in_fresh_process(measure, args, staleness)
        tokens = sum(line["completion_tokens"] for line in metrics)
        rates.append(tokens / seconds)
        fifths = [max(memory[a:b]) for a, b in pairwise(args.steps * n // 5 for n in range(6)) if a < b]
        updating, age = (sum(m.get(name, 0) for m in metrics) for name in ("update_seconds", "staleness_mean"))
        print(
            f"staleness {staleness}: {tokens} trained tokens in {seconds:.0f} s, {rates[-1]:.1f} a second, "
            f"{rates[-1] / rates[0]:.2f} times the first. Updates took {updating:.0f} s.\n"
            f"    Mean age {age / len(metrics):.1f} steps, largest log-prob gap "
            f"{max(line['logp_diff_abs_max'] for line in metrics):.1g}. Memory with the workers', in each fifth of the "
            f"run: {', '.join(f'{most:.0f}' for most in fifths)} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
