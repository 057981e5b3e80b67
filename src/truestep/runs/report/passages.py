"""A completion's or an episode's text and tokens, cut to their share of the page."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any, Literal

from truestep.data.turns import THOUGHT_FIELDS
from truestep.messages import plain
from truestep.runs.report.reading import rounded

LONGEST_PROMPT = 4000
LONGEST_LABEL = 200
_CHARACTERS_PER_TOKEN = 6
_TOKENS_PER_TURN = 16  # Generous for a turn's label and fields, which take room even if it says nothing.

Line = Mapping[str, Any]
Kind = Literal["model", "environment", "prompt", "gap"]


@dataclass(frozen=True)
class Passage:
    text: str
    tokens: list[str] = field(default_factory=list)
    per_token: dict[str, list[float | None]] = field(default_factory=dict)
    tokens_left_out: int = 0
    """From the middle of `tokens`: the answer is usually at the end."""

    @property
    def size(self) -> int:
        return max(len(self.tokens), len(self.text) // _CHARACTERS_PER_TOKEN)


@dataclass(frozen=True, kw_only=True)
class Turn(Passage):
    kind: Kind
    label: str


@dataclass(frozen=True)
class Episode:
    messages: list[Turn]
    sequence: list[Turn]
    """What the model read and wrote, branch after branch."""
    turns: float | None
    end_reason: str
    error: str

    @property
    def size(self) -> int:
        return max(sum(turn.size + _TOKENS_PER_TURN for turn in turns) for turns in (self.messages, self.sequence))


_Uncut = tuple[Kind, str, Line]


def passage(line: Line, half: int, keys: Sequence[str]) -> Passage:
    def ends(key: str) -> list[Any]:
        items = as_list(line.get(key))
        return items if len(items) <= 2 * half else items[:half] + items[-half:]

    tokens = ends("tokens")
    return Passage(
        text=as_text(line.get("completion"), 2 * half * _CHARACTERS_PER_TOKEN),
        tokens=[as_text(token) for token in tokens],
        per_token={key: [rounded(value, 6) for value in ends(key)] for key in keys if tokens and ends(key)},
        tokens_left_out=len(as_list(line.get("tokens"))) - len(tokens),
    )


def episode(branches: Sequence[Line], group_prompt: Any, half: int, keys: Sequence[str]) -> Episode:
    first = branches[0]
    return Episode(
        messages=_fit(list(_messages(first)), half, keys),
        sequence=_fit(list(_sequence(branches, group_prompt, keys)), half, keys),
        turns=rounded(first.get("turns"), 9),
        end_reason=as_text(first.get("end_reason")),
        error=as_text(as_mapping(first.get("extras")).get("environment/error"), 2 * LONGEST_LABEL),
    )


def _messages(line: Line) -> Iterator[_Uncut]:
    """From the question on: the prompt shows what comes before it."""
    given, turns = int(rounded(line.get("prompt_messages"), 9) or 0), count(1)
    for index, message in enumerate(map(as_mapping, as_list(line.get("messages")))):
        role, said = as_text(message.get("role")), {"completion": "\n".join(filter(None, _contents(message)))}
        if index == given - 1:
            yield "prompt", f"Prompt: {role}", said
        elif index >= given and role == "assistant":
            yield "model", f"Model, turn {next(turns)}", said
        elif index >= given:
            yield "environment", f"{role.capitalize()} {as_text(message.get('name'), 60)}".strip(), said


def _contents(message: Line) -> Iterator[str]:
    if reasoning := next(filter(None, map(message.get, THOUGHT_FIELDS)), None):
        yield f"[reasoning] {reasoning} [end of reasoning]"
    if isinstance(content := message.get("content"), str):
        yield content
    for part in map(as_mapping, as_list(content)):
        yield str(part.get("text", f"[{part.get('type')}]"))
    for call in as_list(message.get("tool_calls")):
        function = as_mapping(as_mapping(call).get("function"))
        yield f"[call] {function.get('name')} {json.dumps(function.get('arguments'), ensure_ascii=False)}"


def _sequence(branches: Sequence[Line], group_prompt: Any, keys: Sequence[str]) -> Iterator[_Uncut]:
    """Split by the mask alone, so that the page shows what the loss gets, whatever the messages say."""
    turns = count(1)
    for number, line in enumerate(branches, 1):
        branch = f"Branch {number} of {len(branches)} · " if len(branches) > 1 else ""
        if number > 1 or line.get("prompt") != group_prompt:
            yield "prompt", f"{branch}Prompt: not trained", {"completion": line.get("prompt")}
        start = 0
        for is_trained, marks in groupby(as_list(line.get("trained")), bool):
            end = start + len(list(marks))
            part = {key: as_list(line.get(key))[start:end] for key in ("tokens", *keys)}
            said, start = {"completion": "".join(map(str, part["tokens"]))}, end
            if is_trained:
                yield "model", f"{branch}Model, turn {next(turns)}: trained", part | said
            else:
                yield "environment", f"{branch}Environment: not trained", said


def _fit(turns: list[_Uncut], half: int, keys: Sequence[str]) -> list[Turn]:
    """Short turns stay whole, and long ones share the rest: a long reply does not push the model's turns out."""
    each_end = max(half // _TOKENS_PER_TURN, 3)
    if (left_out := len(turns) - 2 * each_end) > 1:
        turns = [*turns[:each_end], ("gap", f"[… {left_out:,} parts left out …]", {}), *turns[-each_end:]]
    needs = [max(len(as_list(line.get("tokens"))), _length(line)) for _, _, line in turns]
    fitted: dict[int, Turn] = {}
    room = 2 * half
    for index in sorted(range(len(turns)), key=needs.__getitem__):
        kind, label, line = turns[index]
        share = max(room // (len(turns) - len(fitted)), _TOKENS_PER_TURN)
        share = min(share, LONGEST_PROMPT // _CHARACTERS_PER_TOKEN) if kind == "prompt" else share
        fitted[index] = Turn(**vars(passage(line, share // 2, keys)), kind=kind, label=label)
        room -= min(needs[index], share)
    return [turn for _, turn in sorted(fitted.items())]


def _length(line: Line) -> int:
    return len(str(line.get("completion") or "")) // _CHARACTERS_PER_TOKEN


def as_mapping(value: Any) -> Line:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: Any, limit: int = LONGEST_LABEL) -> str:
    text, half = "" if value is None else str(value), limit // 2
    if len(text) > limit:
        text = f"{text[:half]} [… {len(text) - 2 * half:,} characters left out …] {text[-half:]}"
    return plain(text)
