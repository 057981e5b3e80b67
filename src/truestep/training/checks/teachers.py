"""Whether the rows give each teacher what it needs, and a line on each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from truestep.algorithms.config import ESTIMATORS
from truestep.errors import UserError
from truestep.recipes.recipe import Recipe
from truestep.records import Rollout, Row
from truestep.rewards.config import JudgeConfig, RewardConfig
from truestep.runs.origin import START
from truestep.teachers.config import SelfTeacherConfig, TeacherConfig
from truestep.teachers.context import FEEDBACK, SUCCESS, Contexts, check_names, names_in
from truestep.teachers.routing import teacher_of
from truestep.training.checks.renderers import Renderers
from truestep.training.checks.resources import context_of
from truestep.training.checks.unused import has_own_reward

_SHOWN_CHARACTERS = 200


def with_needed_alignment(recipe: Recipe, renderers: Renderers) -> Recipe:
    """A teacher with the student's tokenizer reads the sampled ids, which encoding their text might not give again."""
    teachers, alike = recipe.teachers, recipe.teacher_models.keys() - renderers.spellings
    for index in alike:
        teachers[index] = teachers[index].model_copy(update={"align": "ids"})
    return recipe.model_copy(update={"teacher": teachers or None})


def describe_teachers(recipe: Recipe, renderers: Renderers, rows: Sequence[Row], trains: bool) -> Iterator[str]:
    """`rows` are some of the data. Without training, a teacher need have nothing to say."""
    for index, config in enumerate(recipe.teachers):
        served = [row for row in rows if teacher_of(row, recipe.teachers) == index]
        if isinstance(config, SelfTeacherConfig):
            yield from [_itself(recipe, config, renderers, served)] if trains and served else []
            continue
        name = "merged from a run or an adapter" if Path(config.path).name == START else config.path
        if index not in renderers.spellings:
            yield f"Teacher {name}: the same token-to-id map as the student."
            continue
        _check_room(config, renderers.teachers[index].measure(served, "prompt"))
        loss = getattr(recipe.algorithm, "loss", "")
        how = "exact" if loss in ESTIMATORS else "approximate, where k1 is exact"
        yield f"Teacher {name}: another tokenizer, aligned on bytes. With that, {loss} is {how}."


def _check_room(config: TeacherConfig, lengths: list[int]) -> None:
    if max(lengths, default=0) >= (limit := context_of(config)):
        raise UserError(
            f"teacher.path: {config.path} takes {limit} tokens, and spells a prompt with {max(lengths)}. Lower "
            "data.max_prompt_tokens."
        )


def _itself(recipe: Recipe, config: SelfTeacherConfig, renderers: Renderers, rows: Sequence[Row]) -> str:
    columns = dict.fromkeys(name for row in rows for name in row.columns)
    check_names(config, columns)
    of_samples = {SUCCESS, FEEDBACK}.intersection(names_in(config)).difference(columns)
    if of_samples and not (recipe.rewards or recipe.environment.plays):
        raise UserError(f"teacher.context: {min(of_samples)} comes from rewards or an environment. Name one of those.")
    if SUCCESS in of_samples and recipe.rollout.samples_per_prompt == 1:
        raise UserError("teacher.context: a success is another sample's. Set rollout.samples_per_prompt to 2 or more.")
    by_models = [reward for reward in recipe.rewards if reward.weight and not isinstance(reward, RewardConfig)]
    if SUCCESS in of_samples and by_models and config.success_reward is None:
        raise UserError(
            "teacher.success_reward: a judge or a classifier has a scale of its own. Set the least success."
        )
    has_judge = any(isinstance(reward, JudgeConfig) for reward in recipe.rewards)
    if FEEDBACK in of_samples and not (has_judge or has_own_reward(recipe)):
        raise UserError("teacher.context: these rewards give no feedback. Add a judge, or a function that logs it.")
    weights = "a moving average of its weights" if config.weights == "ema" else "its starting weights"
    line = (
        f"Teacher: the model itself, with {weights}, which is also shown {' or else '.join(map(repr, config.context))}."
    )
    if of_samples:
        return line
    contexts, prompt = Contexts(config, renderers.student, context_of(recipe.model)), renderers.student.prompt(rows[0])
    texts = [text for row in rows if (text := contexts.text(Rollout(replace(prompt, row=row), prompt.ids), []))]
    if not texts:
        raise UserError(
            "teacher.context: its columns are empty, or too long for the model, so nothing would be taught."
            " Correct them."
        )
    return f"{line} Of {len(rows):,} rows, {len(texts):,} have that, such as {texts[0][:_SHOWN_CHARACTERS]!r}."
