"""Chooses the samples that the page embeds, within a budget that does not grow with the run."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from truestep.messages import plain
from truestep.metrics.history import number
from truestep.runs.logs import SAMPLE_FILE, read_lines
from truestep.runs.report.reading import Run, rounded

_PAGE_TOKENS = 200_000
_STEP_FILES = 12
_EVAL_STEPS = 3
_EVAL_SETS = 4
_GROUPS_PER_FILE = 16
_SAMPLES_PER_GROUP = 16
_CHARACTERS_PER_TOKEN = 6
_LONGEST_PROMPT = 4000
_LONGEST_LABEL = 200
_SHARED_CHARACTERS_KEPT = 30
_PER_TOKEN = ("logprobs", "support_sizes", "teacher_logprobs")

Item = TypeVar("Item")
Rewarded = TypeVar("Rewarded", "Sample", "Group")


@dataclass(frozen=True)
class Sample:
    text: str
    tokens: list[str]
    per_token: dict[str, list[float | None]]
    tokens_left_out: int
    """From the middle of `tokens`: the answer is usually at the end."""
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
            for name, score in _rewards(line).items():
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
    logprobs = [value for lines in members for line in lines for value in _list(line.get("logprobs"))]
    is_greedy = bool(logprobs) and not any(logprobs)
    keys = ("teacher_logprobs",) if is_greedy else _PER_TOKEN
    titles = _titles([str(lines[0].get("prompt") or "") for lines in members])
    groups: list[Group] = []
    spent = 0
    for lines, title in zip(members[:_GROUPS_PER_FILE], titles, strict=False):
        group = _group(lines, title, budget, keys)
        spent += sum(max(len(sample.tokens), len(sample.text) // _CHARACTERS_PER_TOKEN) for sample in group.samples)
        if groups and spent > budget:
            break
        groups.append(group)
    return SampleFile(file.label, file.step, is_greedy, _best_first(groups), len(groups) < len(members))


def _titles(prompts: Sequence[str]) -> list[str]:
    """Without what all prompts share, such as the chat template and a system prompt."""
    if len(set(prompts)) < 2:
        return [_text(" ".join(prompt[-_LONGEST_LABEL // 2 :].split())) for prompt in prompts]
    head = os.path.commonprefix(list(prompts))  # noqa: RUF071 (by character, as meant)
    line = head.rpartition("\n")[2]
    start = len(head) - len(line if len(line) <= _SHARED_CHARACTERS_KEPT else line[-20:].rpartition(" ")[2])
    tail = os.path.commonprefix([prompt[len(head) :][::-1] for prompt in prompts])[::-1]  # noqa: RUF071
    cut = len(re.sub(rf"\A[^<\n]{{0,{_SHARED_CHARACTERS_KEPT}}}", "", tail))
    return [_text(" ".join(prompt[start : len(prompt) - cut].split())) for prompt in prompts]


def _best_first(items: Iterable[Rewarded]) -> list[Rewarded]:
    return sorted(items, key=lambda item: (item.reward is None, -(item.reward or 0)))


def _group(lines: Sequence[Mapping[str, Any]], title: str, budget: int, keys: Sequence[str]) -> Group:
    first, shown = lines[0], lines[:_SAMPLES_PER_GROUP]
    rewards = [reward for line in lines if (reward := number(line.get("reward"))) is not None]
    return Group(
        name=_text(first.get("group")),
        origin=_text(first.get("origin")),
        prompt=_text(first.get("prompt"), _LONGEST_PROMPT),
        title=title,
        reward=rounded(fmean(rewards), 3) if rewards else None,
        samples=_best_first(_sample(line, max(budget // len(shown) // 2, 8), keys) for line in shown),
        size=len(lines),
    )


def _sample(line: Mapping[str, Any], half: int, keys: Sequence[str]) -> Sample:
    def ends(key: str) -> list[Any]:
        items = _list(line.get(key))
        return items if len(items) <= 2 * half else items[:half] + items[-half:]

    tokens = ends("tokens")
    return Sample(
        text=_text(line.get("completion"), 2 * half * _CHARACTERS_PER_TOKEN),
        tokens=[_text(token) for token in tokens],
        per_token={key: [rounded(value, 6) for value in ends(key)] for key in keys if tokens and ends(key)},
        tokens_left_out=len(_list(line.get("tokens"))) - len(tokens),
        reward=rounded(line.get("reward"), 4),
        rewards={_text(k): rounded(v, 4) for k, v in _rewards(line).items()},
        advantage=rounded(line.get("advantage"), 3),
        finish_reason=_text(line.get("finish_reason")),
    )


def _rewards(line: Mapping[str, Any]) -> Mapping[str, Any]:
    return rewards if isinstance(rewards := line.get("rewards"), dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _text(value: Any, limit: int = _LONGEST_LABEL) -> str:
    text, half = "" if value is None else str(value), limit // 2
    if len(text) > limit:
        text = f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"
    return plain(text)
