"""The two distillation recipes, scaled down: their loss, and accuracy before and after beside the teacher's.

    python benchmarks/distill_evidence.py text runs/text --gsm8k gsm8k --plot docs/distill-text.png
    python benchmarks/distill_evidence.py vision runs/vision --plot docs/distill-vision.png

What is in the folder already is resumed, or only read. Answers are greedy. An interval is 95%, and paired by problem.
"""

import argparse
import json
import math
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import matplotlib.pyplot as plt

import truestep
from truestep.data.load import load_data
from truestep.recipe import Recipe
from truestep.recipes.load import load_recipe
from truestep.rewards import gsm8k, gsm8k_strict

Answers = list[dict[str, str]]  # each with the model's text and the reference
Grader = Callable[[str, str], float]

TEXT_GRADERS: dict[str, Grader] = {
    "Strict": lambda text, reference: gsm8k_strict([text], answer=[reference])[0] or 0,
    "Lenient": lambda text, reference: gsm8k([text], answer=[reference])[0] or 0,
}
VISION_GRADERS: dict[str, Grader] = {
    "The colour alone": lambda text, reference: text.strip(" .\n").lower() == reference,
    "Names the colour": lambda text, reference: reference in text.lower(),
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


def answers(recipe: Recipe, model: str, problems: int, file: Path) -> Answers:
    """Beside the teacher, so that a base model gets its template and its end tokens, as in training."""
    if not file.exists():
        rows = list(islice(load_data(recipe.data, recipe.seed).eval["eval"], problems))
        settings = recipe.model_dump(exclude_unset=True)
        with closing(truestep.build(settings, {"model.path": model})) as parts:
            requests = [truestep.Request(parts.prompt(row)) for row in rows]
            greedy = recipe.rollout.model_copy(update={"temperature": 0})
            groups = parts.sampler.collect(parts.sampler.submit(requests, greedy))
            texts = [parts.text(rollout) for (rollout,) in groups]
        found = [{"text": text, "reference": row.columns["answer"]} for text, row in zip(texts, rows, strict=True)]
        file.write_text(json.dumps(found))
    return json.loads(file.read_text())


def print_accuracy(by_model: dict[str, Answers], graders: dict[str, Grader]) -> None:
    print(f"| {len(by_model['before'])} problems | Before | After | Change | Teacher |\n|---|---|---|---|---|")
    for name, grade in graders.items():
        before, after, teacher = ([float(grade(**one)) for one in its] for its in by_model.values())
        changes = [new - old for old, new in zip(before, after, strict=True)]
        change = f"{100 * fmean(changes):+.1f} ± {196 * stdev(changes) / math.sqrt(len(changes)):.1f} points"
        print(f"| {name} | {fmean(before):.1%} | {fmean(after):.1%} | {change} | {fmean(teacher):.1%} |")


def plot(divergences: list[float], file: Path) -> None:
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
        files = {key: args.folder / f"{key}-{args.problems}.json" for key in models}
        files["after"] = args.folder / f"after-{len(divergences)}-steps-{args.problems}.json"
        by_model = {key: answers(recipe, model, args.problems, files[key]) for key, model in models.items()}
        print_accuracy(by_model, TEXT_GRADERS if args.kind == "text" else VISION_GRADERS)


if __name__ == "__main__":
    main()
