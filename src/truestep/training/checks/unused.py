"""What the recipe or its rows give, and neither the models nor the rewards would get."""

import logging
from collections.abc import Sequence
from itertools import chain

from truestep.data import usage
from truestep.data.corrections import Corrections
from truestep.data.names import ANSWERS
from truestep.data.rowset import RowSet
from truestep.recipes.recipe import Recipe
from truestep.records import Row
from truestep.rewards.built_in import BUILT_IN
from truestep.rewards.config import JudgeConfig
from truestep.teachers.config import SelfTeacherConfig
from truestep.teachers.context import names_in
from truestep.training.checks.renderers import Renderers

logger = logging.getLogger(__name__)

_READ_BY_GRADERS = (*ANSWERS, "reward_model", "data_source", "extra_info")


def check_replies_are_meant(recipe: Recipe, rows: RowSet) -> None:
    """For `sft` and `dpo`."""
    corrections = Corrections(recipe.data.reading_version)
    usage.check_replies(rows, recipe.data, recipe.algorithm.row_kind, corrections)
    corrections.report()


def warn_of_unused(recipe: Recipe, renderers: Renderers, tried: Sequence[Row]) -> None:
    """Once the student has rendered every row. `tried` are some of them."""
    corrections, kind = Corrections(recipe.data.reading_version), recipe.algorithm.row_kind
    if not has_own_reward(recipe):
        usage.warn_of_left_out(tried, recipe.data, kind, _read_elsewhere(recipe), corrections)
    corrections.report()
    for key in renderers.student.unused_keys if tried else ():
        logger.warning(
            f"{key} reaches no row: documents and templated prompts are taken as they are, and a row's own system "
            "message comes first. Remove it, or give the rows as prompts."
        )
    for index, renderer in renderers.teachers.items():
        if recipe.teacher_models[index].prompt == "own" or index in renderers.spellings:
            renderer.measure([row for row in tried if not row.images], "prompt")
            renderer.report()


def check_mapped_are_used(recipe: Recipe, sets: Sequence[RowSet]) -> None:
    """Only for `train`: a loop of one's own may read any column, and `eval` takes recipes written to train."""
    if not has_own_reward(recipe):
        corrections = Corrections(recipe.data.reading_version)
        usage.check_mapped(chain(*sets), recipe.data, recipe.algorithm.row_kind, _read_elsewhere(recipe), corrections)
        corrections.report()


def has_own_reward(recipe: Recipe) -> bool:
    """It may read any column, as may an environment."""
    return recipe.environment.plays or any(
        reward.fn not in [*BUILT_IN, *BUILT_IN.values()] for reward in recipe.reward_functions.values()
    )


def _read_elsewhere(recipe: Recipe) -> list[str]:
    judged = (column for reward in recipe.rewards if isinstance(reward, JudgeConfig) for column in reward.columns)
    shown = (name for one in recipe.teachers if isinstance(one, SelfTeacherConfig) for name in names_in(one))
    return [
        *(_READ_BY_GRADERS if recipe.rewards else ()),
        *judged,
        *shown,
        *(teacher.column for teacher in recipe.teachers),
    ]
