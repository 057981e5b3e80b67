"""Gains in skill that a lenient grader confirms, by GRPO and by distillation, and replay on against off.

    python benchmarks/skill_evidence.py grpo runs/skill
    python benchmarks/skill_evidence.py distill runs/skill
    python benchmarks/skill_evidence.py replay runs/skill

The last two use the runs of the first. What is in the folder already is resumed, or only read. To try other settings,
give them as `key=value`, with a new folder, `--split validation` and other `--seeds`.
"""

import argparse
import json
import math
import random
import re
from collections import Counter
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from distill_evidence import Answer, Grader, answers, paired_difference
from scipy import stats

import truestep
from truestep.recipes.load import load_recipe

NAMES = {
    "train": "Emma Liam Noah James Mia Lucas Grace Henry Alice David Laura Peter Sarah Omar John Mary Tom Anna Ben "
    "Lisa Sam Kate Alex Emily Adam Lucy Eric Jane Luke Amy Ryan Susan",
    "validation": "Maria Jack Nina Paul Clara Ethan Julia Mark Ruth Daniel Helen Leo",
    "test": "Rachel George Linda Oliver Karen Simon Diana Kevin Sophie Robert Hannah Carlos Nancy Victor Olivia Brian",
}
THINGS = {
    "train": "hat cup pen key book ball ring coin map lamp drum kite bag box cat dog car bike fork bell rope flag doll "
    "boat cake shoe comb desk fish leaf sock nail",
    "validation": "chair clock knife plant shirt spoon stone brush towel plate horse phone",
    "test": "basket camera pencil guitar bottle jacket candle mirror ticket hammer rabbit ladder pillow wallet lemon "
    "tent",
}
SIZES = {"train": 1200, "validation": 60, "test": 180}
PEOPLE = 3
HELD_OUT_TOKENS = 128
LAST_STEPS = 20

COMMON = {
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "fp32"},
    "data": {"system": "Answer with one word."},
    "rollout": {"prompts_per_step": 6, "max_new_tokens": 2},  # enough for a name
    "scoring": {"in_process": True},
    "checkpoint": {"every": 0, "keep_best": 0},
}
GRPO = {"rollout.samples_per_prompt": 16, "rollout.top_k": 4, "rollout.top_p": 0.8, "optimizer.lr": 1e-5, "steps": 80}
DISTILL = {"algorithm.name": "distill", "optimizer.lr": 3e-5, "optimizer.schedule": "linear", "steps": 30}


class Run(NamedTuple):
    metrics: list[dict[str, float]]
    answers: list[Answer]


def problems(split: str) -> list[dict[str, str]]:
    """Each place in the list is asked for equally often."""
    chance, rows = random.Random(split), []
    for number in range(SIZES[split]):
        names, things = (chance.sample(words[split].split(), PEOPLE) for words in (NAMES, THINGS))
        facts = " ".join(f"{name} has a {thing}." for name, thing in zip(names, things, strict=True))
        asked = number % PEOPLE
        rows.append({"question": f"{facts} Who has the {things[asked]}?", "answer": names[asked]})
    return rows


def named(text: str) -> list[str]:
    """Each person once, in the order of first mention."""
    known = " ".join(NAMES.values()).lower().split()
    return [word for word in dict.fromkeys(re.findall(r"[a-z]+", text.lower())) if word in known]


def right_name(texts: list[str], answer: list[str], **_: object) -> list[float]:
    return [float(named(text) == [name.lower()]) for text, name in zip(texts, answer, strict=True)]


def strict(answer: Answer) -> float:
    is_first = re.match(rf"\W*{answer.reference}\b", answer.text) is not None
    return is_first and answer.ended and len(named(answer.text)) == 1


def mentions(answer: Answer) -> float:
    return answer.reference.lower() in named(answer.text)


def lenient(answer: Answer) -> float:
    """Naming several people earns what a guess among them would."""
    return 1 / len(named(answer.text)) if mentions(answer) else 0


GRADERS: dict[str, Grader] = {
    "Strict": strict,
    "Lenient": lenient,
    "The first name is right": lambda answer: named(answer.text)[:1] == [answer.reference.lower()],
    "Mentions the right name": mentions,
    "Names anyone": lambda answer: bool(named(answer.text)),
    "Cut off": lambda answer: not answer.ended,
}


class Experiment:
    def __init__(self, folder: Path, split: str, overrides: list[str]) -> None:
        self.folder, self.split, self.overrides = folder, split, overrides
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("train", split):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in problems(name)))

    def held_out(self, name: str, model: str) -> list[Answer]:
        keys = {"data.eval": str(self.folder / f"{self.split}.jsonl"), "rollout.max_new_tokens": HELD_OUT_TOKENS}
        recipe = load_recipe(COMMON, keys | {"data.train": str(self.folder / "train.jsonl")})
        return answers(recipe, model, SIZES[self.split], self.folder / f"{name}-{self.split}.json")

    def run(self, name: str, seed: int, keys: dict[str, Any]) -> Run:
        output = self.folder / f"{name}-{seed}"
        recipe = load_recipe(
            COMMON, keys | {"data.train": str(self.folder / "train.jsonl"), "seed": seed, "output": str(output)}
        )
        metrics = truestep.train(recipe.model_dump(exclude_unset=True), self.overrides, rewards=right_name).metrics
        return Run(metrics, self.held_out(f"{output.name}-{len(metrics)}-steps", str(output / "model")))

    def distilled(self, seed: int) -> Run:
        return self.run("distill", seed, DISTILL | {"teacher.path": str(self.folder / f"grpo-{seed}" / "model")})


def over_seeds(values: list[float], style: str) -> str:
    """The mean with Student's 95% interval."""
    if len(values) == 1:
        return f"{values[0]:{style}}"
    half = stats.t.ppf(0.975, len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return f"{fmean(values):{style}} ± {half:{style.lstrip('+')}}"


def scores(runs: list[Run], grade: Grader) -> list[list[float]]:
    return [[float(grade(answer)) for answer in run.answers] for run in runs]


def percent(by_seed: list[list[float]]) -> str:
    return over_seeds([100 * fmean(its) for its in by_seed], ".1f")


def difference(these: list[list[float]], those: list[list[float]]) -> str:
    """In points. First paired by seed, on these problems; then by problem, for the mean of these seeds."""
    by_seed = [100 * (fmean(this) - fmean(that)) for this, that in zip(these, those, strict=True)]
    by_problem = ([fmean(its) for its in zip(*side, strict=True)] for side in (these, those))
    return f"{over_seeds(by_seed, '+.1f')} | {paired_difference(*by_problem)}"


def print_gain(before: list[Answer], runs: list[Run]) -> None:
    start = [Run([], before)] * len(runs)
    print(f"| {len(before)} problems, % | Before | After | Each seed | Change, by seed | By problem |")
    print("|---" * 6 + "|")
    for name, grade in GRADERS.items():
        old, new = scores(start, grade), scores(runs, grade)
        each = ", ".join(percent([its]) for its in new)
        print(f"| {name} | {percent(old[:1])} | {percent(new)} | {each} | {difference(new, old)} |")
    print(f"Strict after, less any mention before: {difference(scores(runs, strict), scores(start, mentions))}")
    commonest = max(Counter(answer.reference for answer in before).values()) / len(before)
    print(f"The most common answer: {commonest:.1%}. A guess, or always the same place: {1 / PEOPLE:.1%}.")


def print_comparison(sides: dict[str, list[Run]], metrics: dict[str, str]) -> None:
    print(f"| | {' | '.join(sides)} | Difference, by seed | By problem |")
    print("|---" * 5 + "|")
    for name, grade in GRADERS.items():
        these, those = (scores(runs, grade) for runs in sides.values())
        print(f"| {name}, % | {percent(these)} | {percent(those)} | {difference(these, those)} |")
    for name, style in metrics.items():
        for label, first in (("all steps", 0), (f"last {LAST_STEPS} steps", -LAST_STEPS)):
            means = [[fmean(line[name] for line in run.metrics[first:]) for run in runs] for runs in sides.values()]
            cells = [over_seeds(its, style) for its in means]
            cells.append(over_seeds([this - that for this, that in zip(*means, strict=True)], "+" + style))
            print(f"| `{name}`, {label} | {' | '.join(cells)} | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["grpo", "distill", "replay"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every run that the command makes")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()

    experiment = Experiment(args.folder, args.split, args.overrides)
    before = experiment.held_out("before", COMMON["model"]["path"])
    grpo = [experiment.run("grpo", seed, GRPO) for seed in args.seeds]
    if args.kind == "grpo":
        print_gain(before, grpo)
    elif args.kind == "distill":
        students = list(map(experiment.distilled, args.seeds))
        print_gain(before, students)
        print_comparison({"Student": students, "Teacher": grpo}, {})
    else:
        off = [experiment.run("replay-off", seed, GRPO | {"rollout.replay": False}) for seed in args.seeds]
        metrics = dict.fromkeys(["reward_mean", "entropy_mean", "support_size_mean", "no_signal_share"], ".3f")
        metrics |= {"importance_ratio_mean": ".6f", "logp_diff_abs_mean": ".1e"}
        print_comparison({"Replay on": grpo, "Replay off": off}, metrics)


if __name__ == "__main__":
    main()
