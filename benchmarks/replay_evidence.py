"""Mask replay on against off at top-p 0.95: the quickstart over three seeds, and three steps on GSM8K.

    python benchmarks/replay_evidence.py gsm8k/train.jsonl runs/replay --plot docs/replay.png

Runs that are in the folder already are resumed, or only read.
"""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt

import truestep

Lines = list[dict[str, float]]

SEEDS = (0, 1, 2)
SIDES = {"on": "tab:blue", "off": "tab:orange"}
CURVES = ("reward_mean", "importance_ratio_mean", "logp_diff_mean")
GSM8K = {"data.eval": None, "data.system": None, "rollout.max_new_tokens": 128, "rollout.prompts_per_step": 2}
GSM8K |= {"rollout.temperature": 1.0, "rollout.top_k": 0, "steps": 3}


def varied(completion_ids: list[list[int]], **_: object) -> list[float]:
    """So small a model solves almost no GSM8K problem, and its weights would never move."""
    return [fmean(token % 7 for token in ids) for ids in completion_ids]


def over_steps(lines: Lines, name: str, combine: Callable[[Iterable[float]], float] = fmean) -> float:
    return combine(line[name] for line in lines if line["step"])


def spread(values: list[float], style: str) -> str:
    return f"{fmean(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def print_quickstart(runs: dict[str, list[Lines]]) -> None:
    rows: dict[str, tuple[Callable[[Lines], float], str]] = {
        "Held-out accuracy before": (lambda lines: lines[0]["eval_reward_mean"], ".1%"),
        "Held-out accuracy after": (lambda lines: lines[-1]["eval_reward_mean"], ".1%"),
        "`reward_mean`, last five steps": (lambda lines: over_steps(lines[-5:], "reward_mean"), ".3f"),
        "`importance_ratio_mean`": (lambda lines: over_steps(lines, "importance_ratio_mean"), ".6f"),
        "`logp_diff_mean`": (lambda lines: over_steps(lines, "logp_diff_mean"), ".1e"),
    }
    for name, (read, style) in rows.items():
        print(f"| {name} | {' | '.join(spread(list(map(read, runs[side])), style) for side in SIDES)} |")


def print_gsm8k(runs: dict[str, Lines]) -> None:
    for name in ("importance_ratio_mean", "logp_diff_mean", "logp_diff_abs_mean", "logp_diff_abs_max"):
        cells = [", ".join(f"{line[name]:{'.7f' if 'ratio' in name else '.1e'}}" for line in runs[s]) for s in SIDES]
        print(f"| `{name}` | {' | '.join(cells)} |")


def plot(runs: dict[str, list[Lines]], file: Path) -> None:
    figure, panels = plt.subplots(1, len(CURVES), figsize=(11, 3), layout="constrained")
    for panel, name in zip(panels, CURVES, strict=True):
        for side, colour in SIDES.items():
            by_step = list(zip(*([line[name] for line in lines[1:]] for lines in runs[side]), strict=True))
            steps = range(1, len(by_step) + 1)
            panel.plot(steps, list(map(fmean, by_step)), color=colour, label=f"replay {side}")
            panel.fill_between(steps, list(map(min, by_step)), list(map(max, by_step)), color=colour, alpha=0.2, lw=0)
        panel.set(title=name, xlabel="step", xticks=steps[4::5])
    panels[0].legend()
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("runs", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()

    def settings(name: str, side: str) -> dict[str, object]:
        return {"rollout.replay": side == "on", "model.dtype": "fp32", "output": str(args.runs / f"{name}-{side}")}

    on_gsm8k = GSM8K | {"data.train": str(args.data)}
    gsm8k = {s: truestep.train("quickstart", settings("gsm8k", s) | on_gsm8k, rewards=varied).metrics for s in SIDES}
    print_gsm8k(gsm8k)
    quickstart = {
        side: [truestep.train("quickstart", settings(f"seed-{seed}", side) | {"seed": seed}).metrics for seed in SEEDS]
        for side in SIDES
    }
    print_quickstart(quickstart)
    if args.plot:
        plot(quickstart, args.plot)


if __name__ == "__main__":
    main()
