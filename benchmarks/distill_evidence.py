"""The two distillation recipes, scaled down: their loss, and accuracy before and after beside the teacher's.

    python benchmarks/distill_evidence.py text runs/text --gsm8k gsm8k --plot docs/distill-text.png
    python benchmarks/distill_evidence.py vision runs/vision --plot docs/distill-vision.png

What is in the folder already is resumed, or only read. Answers are greedy. A difference is in points, with its 95%
interval, paired by problem.
"""

import argparse
import json
import math
import re
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import truestep
from truestep.data.load import load_data
from truestep.recipes.load import load_recipe
from truestep.recipes.recipe import Recipe
from truestep.rewards import gsm8k, gsm8k_strict

SAVED_EVERY = 60  # answers


class Answer(NamedTuple):
    text: str
    reference: str
    ended: bool


Grader = Callable[[Answer], float]

TEXT_GRADERS: dict[str, Grader] = {
    "Strict: the right number after `####`": lambda a: gsm8k_strict([a.text], answer=[a.reference])[0] or 0,
    "Lenient: the right number": lambda a: gsm8k([a.text], answer=[a.reference])[0] or 0,
    "Ends within the limit": lambda a: a.ended,
}
VISION_GRADERS: dict[str, Grader] = {
    "Strict: the right colour alone": lambda a: a.text.strip(" .\n").lower() == a.reference,
    "Lenient: names the right colour": lambda a: a.reference in re.findall(r"\w+", a.text.lower()),
    "Ends within the limit": lambda a: a.ended,
}


def scaled_down(args: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    common = {"output": str(args.folder / "run"), "model.dtype": "fp32"} | ({"steps": args.steps} if args.steps else {})
    if args.kind == "vision":
        return "distill-vision-quickstart", common
    return "distill-gsm8k", common | {
        "model.path": "HuggingFaceTB/SmolLM2-135M",
        "teacher.path": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "data.train": str(args.gsm8k / "train.jsonl"),
        "data.eval": str(args.gsm8k / "test.jsonl"),
        "rollout.prompts_per_step": 8,
        "rollout.max_new_tokens": 192,
        "optimizer.lr": 3e-5,
        "checkpoint.every": 10,
    }


def answers(recipe: Recipe, model: str, problems: int, file: Path) -> list[Answer]:
    """Beside the teacher, so that a base model gets its template and its end tokens, as in training."""
    found = json.loads(file.read_text()) if file.exists() else []
    if rows := list(islice(load_data(recipe.data, recipe.seed).eval["eval"], len(found), problems)):
        greedy = recipe.rollout.model_copy(update={"temperature": 0})
        with closing(truestep.build(recipe.model_dump(exclude_unset=True), {"model.path": model})) as parts:
            for start in range(0, len(rows), SAVED_EVERY):
                batch = rows[start : start + SAVED_EVERY]
                ticket = parts.sampler.submit(
                    [truestep.Request(parts.renderer.prompt(row), 1, ()) for row in batch], greedy
                )
                for row, (rollout,) in zip(batch, parts.sampler.collect(ticket), strict=True):
                    found.append([parts.text(rollout), row.columns["answer"], rollout.finish_reason == "stop"])
                file.write_text(json.dumps(found))
    return [Answer(*one) for one in found[:problems]]


def print_accuracy(by_model: dict[str, list[Answer]], graders: dict[str, Grader]) -> None:
    print(f"| {len(by_model['before'])} problems | Before | After | Change | Teacher | After, less the teacher |")
    print("|---" * 6 + "|")
    for name, grade in graders.items():
        before, after, teacher = ([float(grade(answer)) for answer in its] for its in by_model.values())
        student = f"{fmean(before):.1%} | {fmean(after):.1%} | {paired_difference(after, before)}"
        print(f"| {name} | {student} | {fmean(teacher):.1%} | {paired_difference(after, teacher)} |")


def paired_difference(these: list[float], those: list[float]) -> str:
    differences = [this - that for this, that in zip(these, those, strict=True)]
    return f"{100 * fmean(differences):+.1f} ± {196 * stdev(differences) / math.sqrt(len(differences)):.1f}"


def plot(divergences: list[float], file: Path) -> None:
    import matplotlib.pyplot as plt  # only a plot needs it

    figure, panel = plt.subplots(figsize=(6, 3), layout="constrained")
    panel.plot(range(1, len(divergences) + 1), divergences)
    panel.set(xlabel="step", ylabel="divergence per token")
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["text", "vision"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gsm8k", type=Path, default=Path("gsm8k"), help="holds train.jsonl and test.jsonl")
    parser.add_argument("--steps", type=int, help="by default the recipe's")
    parser.add_argument("--problems", type=int, default=300, help="at most; 0 leaves accuracy out")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()

    name, overrides = scaled_down(args)
    run = truestep.train(name, overrides | {"data.eval": None})
    divergences = [line["divergence"] for line in run.metrics]
    print(f"Divergence in the first and last ten steps: {fmean(divergences[:10]):.3f}, {fmean(divergences[-10:]):.3f}")
    if args.plot:
        plot(divergences, args.plot)
    if args.problems:
        recipe = load_recipe(name, overrides)
        models = {"before": recipe.model.path, "after": str(run.path / "model"), "teacher": recipe.teachers[0].path}
        files = {key: args.folder / f"{key}.json" for key in models}
        files["after"] = args.folder / f"after-{len(divergences)}-steps.json"
        by_model = {key: answers(recipe, model, args.problems, files[key]) for key, model in models.items()}
        print_accuracy(by_model, TEXT_GRADERS if args.kind == "text" else VISION_GRADERS)


if __name__ == "__main__":
    main()
