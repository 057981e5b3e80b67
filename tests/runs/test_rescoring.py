"""Which resumed runs are told that their scores start anew."""

from types import SimpleNamespace

import pytest

from truestep.recipes.load import load_recipe
from truestep.runs.rescoring import reasons_to_score_anew


@pytest.mark.parametrize(
    ("data", "rewards", "is_told"),
    [({}, [{"fn": "gsm8k"}], True), ({}, [], False), ({"reading_version": 1}, [{"fn": "gsm8k"}], False)],
)
def test_a_corrected_grader_is_news_only_to_a_released_run_that_was_graded(data, rewards, is_told):
    manifest = {"recipe": {"data": data, "rewards": rewards}}
    resume = SimpleNamespace(manifest=manifest, checkpoint=SimpleNamespace(step=2))
    reasons = list(reasons_to_score_anew(load_recipe({"rewards": ["gsm8k"]}), resume, {}))
    assert reasons == ["This release corrects how answers are graded (gsm8k)"] * is_told
