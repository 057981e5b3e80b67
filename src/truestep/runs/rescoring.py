"""What scores a resumed run otherwise than before, even with the same recipe, and how the user is told."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from truestep.recipes.recipe import Recipe
from truestep.runs.resume import Resume

_CORRECTED_GRADERS = re.compile(
    r"(?:truestep\.rewards[\w.]*:)?(gsm8k|gsm8k_format|think_format|math|exact_match|geo3k|by_data_source)"
)


def notices(recipe: Recipe, resume: Resume, record: Mapping[str, Any]) -> Iterator[str]:
    for change in resume.changes:
        yield f"Going on with a change to {change}."
        if change.key == "data.eval" and isinstance(recipe.data.eval, float):
            yield (
                "data.eval is drawn anew, so it may hold rows that were trained on, and its scores may flatter. "
                "For clean ones, use a new output, or give held-out rows as a file."
            )
    for doubt in resume.doubts:
        yield f"{doubt}. If that is a setting, later scores may not compare with earlier ones."
    for reason in reasons_to_score_anew(recipe, resume, record):
        yield f"{reason}, so scores from step {resume.checkpoint.step + 1} on may not compare with earlier ones."


def note_of_new_ends(resume: Resume, end_ids: list[int] | None) -> dict[str, int]:
    """For `run.json`, so that the change is still known if this start ends before its first checkpoint."""
    earlier = resume.record.get("end_ids")
    return {"ends_changed_after": resume.checkpoint.step} if end_ids and earlier not in (None, end_ids) else {}


def reasons_to_score_anew(recipe: Recipe, resume: Resume, record: Mapping[str, Any]) -> Iterator[str]:
    """`record` is this start's `run.json`."""
    before = resume.manifest["recipe"]
    if "reading_version" not in before["data"] and before["rewards"] and (graders := _corrected_graders(recipe)):
        yield f"This release corrects how answers are graded ({', '.join(graders)})"
    if record.get("ends_changed_after") == resume.checkpoint.step and recipe.needs_sampler:
        yield "Completions end on other tokens than before"


def _corrected_graders(recipe: Recipe) -> list[str]:
    """Those of its rewards that the first release graded otherwise."""
    specs = [reward.spec for reward in recipe.reward_functions.values()]
    names = [spec if isinstance(spec, str) else _full_name(getattr(spec, "func", spec)) for spec in specs]
    return [match[1] for name in names if (match := _CORRECTED_GRADERS.fullmatch(name))]


def _full_name(function: object) -> str:
    return f"{getattr(function, '__module__', '')}:{getattr(function, '__name__', '')}"
