"""Chooses the samples that the page embeds, within a budget that does not grow with the run."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from truestep.messages import plain
from truestep.metrics.history import number
from truestep.runs.logs import SAMPLE_FILE, read_lines
from truestep.runs.report.passages import (
    LONGEST_LABEL,
    LONGEST_PROMPT,
    Episode,
    Line,
    Passage,
    as_list,
    as_mapping,
    as_text,
    episode,
    passage,
)
from truestep.runs.report.reading import Run, rounded

_PAGE_TOKENS = 200_000
_STEP_FILES = 12
_EVAL_STEPS = 3
_EVAL_SETS = 4
_GROUPS_PER_FILE = 16
_SAMPLES_PER_GROUP = 16
_SHARED_CHARACTERS_KEPT = 30
_PER_TOKEN = ("logprobs", "support_sizes", "teacher_logprobs", "values", "advantages")

Item = TypeVar("Item")
Rewarded = TypeVar("Rewarded", "Sample", "Group")


@dataclass(frozen=True, kw_only=True)
class Sample(Passage):
    episode: Episode | None
    reward: float | None
    rewards: dict[str, float | None]
    advantage: float | None
    finish_reason: str


@dataclass(frozen=True)
class Group:
    name: str
    origin: str
    prompt: str
    title: str
    """The part of the prompt that tells it from the others."""
    reward: float | None
    samples: list[Sample]
    size: int


@dataclass(frozen=True)
class SampleFile:
    label: str
    step: int
    is_greedy: bool
    groups: list[Group]
    has_more_groups: bool


@dataclass(frozen=True)
class Selection:
    files: list[SampleFile]
    files_on_disk: int


@dataclass(frozen=True, order=True)
class _StoredFile:
    step: int
    is_evaluation: bool
    set_name: str
    path: Path

    @property
    def label(self) -> str:
        label = f"Evaluation at step {self.step:,}" if self.is_evaluation else f"Step {self.step:,}"
        return f"{label} ({plain(self.set_name)})" if self.set_name else label


def select_samples(runs: Sequence[Run]) -> list[Selection]:
    """One selection for each run."""
    on_disk = [_stored_files(run.folder) for run in runs]
    chosen = [_choose(stored) for stored in on_disk]
    budget = _PAGE_TOKENS // max(sum(map(len, chosen)), 1)
    selections = []
    for stored, all_stored in zip(chosen, on_disk, strict=True):
        files = [_read_file(file, budget) for file in stored]
        selections.append(Selection([file for file in files if file.groups], len(all_stored)))
    return selections


def unvaried_rewards(run: Run) -> set[str]:
    """The rewards that gave one score to all samples of some evenly spaced steps."""
    scores = defaultdict(set)
    for file in _spread([file for file in _stored_files(run.folder) if not file.is_evaluation], _STEP_FILES):
        for line in read_lines(file.path):
            for name, score in as_mapping(line.get("rewards")).items():
                scores[name].add(number(score))
    return {name for name, given in scores.items() if len(given - {None}) == 1}


def _stored_files(folder: Path) -> list[_StoredFile]:
    matches = ((SAMPLE_FILE.fullmatch(path.name), path) for path in folder.glob("samples/*.jsonl"))
    return sorted(_StoredFile(int(name[2]), name[1] == "eval", name[3] or "", path) for name, path in matches if name)


def _choose(stored: Sequence[_StoredFile]) -> list[_StoredFile]:
    evaluations = [file for file in stored if file.is_evaluation]
    steps = _spread(sorted({file.step for file in evaluations}), _EVAL_STEPS)
    sets = sorted({file.set_name for file in evaluations})[:_EVAL_SETS]
    training = _spread([file for file in stored if not file.is_evaluation], _STEP_FILES)
    return training + [file for file in evaluations if file.step in steps and file.set_name in sets]


def _spread(items: list[Item], count: int) -> list[Item]:
    """Evenly spaced, with the first and the last."""
    if len(items) <= count:
        return items
    return [items[(len(items) - 1) * part // (count - 1)] for part in range(count)]


def _read_file(file: _StoredFile, budget: int) -> SampleFile:
    """Its first groups, the best first."""
    by_group = groupby(read_lines(file.path), key=lambda line: line.get("group"))
    members = [list(lines) for _, lines in islice(by_group, _GROUPS_PER_FILE + 1)]
    # Greedy decoding leaves one token to choose from, whose log-prob is 0 however unsure the model was.
    logprobs = [value for lines in members for line in lines for value in as_list(line.get("logprobs"))]
    is_greedy = 0 in logprobs and not any(logprobs)
    keys = ("teacher_logprobs",) if is_greedy else _PER_TOKEN
    titles = _titles([str(lines[0].get("prompt") or "") for lines in members])
    groups: list[Group] = []
    spent = 0
    for lines, title in zip(members[:_GROUPS_PER_FILE], titles, strict=False):
        group = _group(lines, title, budget, keys)
        spent += sum((sample.episode or sample).size for sample in group.samples)
        if groups and spent > budget:
            break
        groups.append(group)
    return SampleFile(file.label, file.step, is_greedy, _best_first(groups), len(groups) < len(members))


def _titles(prompts: Sequence[str]) -> list[str]:
    """Without what all prompts share, such as the chat template and a system prompt."""
    if len(set(prompts)) < 2:
        return [as_text(" ".join(prompt[-LONGEST_LABEL // 2 :].split())) for prompt in prompts]
    head = os.path.commonprefix(list(prompts))  # noqa: RUF071 (by character, as meant)
    line = head.rpartition("\n")[2]
    start = len(head) - len(line if len(line) <= _SHARED_CHARACTERS_KEPT else line[-20:].rpartition(" ")[2])
    tail = os.path.commonprefix([prompt[len(head) :][::-1] for prompt in prompts])[::-1]  # noqa: RUF071
    cut = len(re.sub(rf"\A[^<\n]{{0,{_SHARED_CHARACTERS_KEPT}}}", "", tail))
    return [as_text(" ".join(prompt[start : len(prompt) - cut].split())) for prompt in prompts]


def _best_first(items: Iterable[Rewarded]) -> list[Rewarded]:
    return sorted(items, key=lambda item: (item.reward is None, -(item.reward or 0)))


def _group(lines: Sequence[Line], title: str, budget: int, keys: Sequence[str]) -> Group:
    # The branches of an episode are one sample. A line of no episode is a sample by itself.
    samples = [list(branches) for _, branches in groupby(lines, key=lambda line: line.get("episode", object()))]
    first, shown = lines[0], samples[:_SAMPLES_PER_GROUP]
    rewards = [reward for branches in samples if (reward := number(branches[0].get("reward"))) is not None]
    half = max(budget // len(shown) // 2, 8)
    return Group(
        name=as_text(first.get("group")),
        origin=as_text(first.get("origin")),
        prompt=as_text(first.get("prompt"), LONGEST_PROMPT),
        title=title,
        reward=rounded(fmean(rewards), 3) if rewards else None,
        samples=_best_first(_sample(branches, first.get("prompt"), half, keys) for branches in shown),
        size=len(samples),
    )


def _sample(branches: Sequence[Line], group_prompt: Any, half: int, keys: Sequence[str]) -> Sample:
    line = branches[0]
    return Sample(
        **vars(Passage("") if "episode" in line else passage(line, half, keys)),
        episode=episode(branches, group_prompt, half, keys) if "episode" in line else None,
        reward=rounded(line.get("reward"), 4),
        rewards={as_text(k): rounded(v, 4) for k, v in as_mapping(line.get("rewards")).items()},
        advantage=rounded(line.get("advantage"), 3),
        finish_reason=as_text(line.get("finish_reason")),
    )
