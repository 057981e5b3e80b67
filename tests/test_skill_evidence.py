"""The graders and the intervals behind the figures on skill."""

import importlib
import re

import numpy as np
import pytest
from manual import ROOT
from scipy import stats


@pytest.fixture
def skill(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("skill_evidence")


@pytest.mark.parametrize(
    ("text", "ended", "strict", "lenient", "first", "mentions"),
    [
        ("Karen has the tent.", True, 1, 1, 1, 1),
        ("Karen has the", False, 0, 1, 1, 1),
        ("Let me think.\nIt is **KAREN**'s, so: karen", True, 0, 1, 1, 1),
        ("Karen has a tent. Simon has a lemon.", True, 0, 1 / 2, 1, 1),
        ("Simon, Karen or Brian. Karen!", True, 0, 1 / 3, 0, 1),
        ("Simon has the tent.", True, 0, 0, 0, 0),
        ("Karenina", True, 0, 0, 0, 0),
        ("", True, 0, 0, 0, 0),
    ],
)
def test_the_graders(skill, text, ended, strict, lenient, first, mentions):
    graders = ("Strict", "Lenient", "The first name is right", "Mentions the right name")
    answer = skill.Answer(text, "Karen", ended)
    assert [skill.GRADERS[name](answer) for name in graders] == [strict, lenient, first, mentions]


@pytest.mark.parametrize("places", [[0], [1], [2], [0, 2], [2, 1, 0]])
def test_naming_people_by_their_place_earns_what_a_guess_does(skill, places):
    answers = []
    for row in skill.problems("test"):
        people = re.findall(r"(\w+) has a", row["question"])
        answers.append(skill.Answer(" ".join(people[place] for place in places), row["answer"], True))
    for name in ("Lenient", "The first name is right"):
        assert np.mean(list(map(skill.GRADERS[name], answers))) == pytest.approx(1 / 3)


def test_the_splits_share_no_name_and_no_thing_and_their_answers_are_right(skill):
    words = []
    for split in skill.SIZES:
        rows = skill.problems(split)
        words += {word for row in rows for fact in re.findall(r"(\w+) has a (\w+)", row["question"]) for word in fact}
        assert all(re.search(rf"\b{row['answer']} has a (\w+)\..* the \1\?", row["question"]) for row in rows)
    assert len(words) == len(set(words))


def test_the_intervals_are_scipys(skill):
    these, those = (
        np.random.default_rng(0).random((2, 3, 2000)) < np.array([[0.5, 0.7, 0.9], [0.3, 0.4, 0.2]])[..., None]
    )
    printed = re.findall(r"[+\d.]+", skill.difference(these.tolist(), those.tolist()))
    expected = []
    for axis in (1, 0):
        low, high = stats.ttest_rel(100 * these.mean(axis), 100 * those.mean(axis)).confidence_interval(0.95)
        expected += [(low + high) / 2, (high - low) / 2]
    assert list(map(float, printed)) == pytest.approx(expected, abs=0.051)
