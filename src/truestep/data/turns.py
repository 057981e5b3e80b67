"""Finds what the assistant writes in a conversation's text, and puts back the reasoning that a template drops."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from truestep.data.corrections import Corrections
from truestep.data.messages import IMAGE_MARKER, text_of
from truestep.errors import UserError
from truestep.records import Message

STAND_IN = "\ue000reply\ue001"  # private-use characters, which no template gives a meaning
_OPEN, _CLOSE = "<think>", "</think>"
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")
_MARKUP = re.compile(f"{_OPEN}|{_CLOSE}|{IMAGE_MARKER}")


@dataclass(frozen=True)
class Segment:
    text: str
    trained: bool


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    turns: list[int]  # those that are trained
    render: Callable[..., str]
    shaped: Callable[[Message], Message]
    end_token: re.Pattern[str]
    eos: str

    def segments(self, origin: str, corrections: Corrections) -> list[Segment]:
        """Untrained and trained by turns, from the prompt on."""
        try:
            finished = self._as_finished()
        except _WrittenOtherwise:
            finished = None
        if finished and not self._lost(finished):
            return finished
        try:
            segments, notes = self._turn_by_turn()
            problem = self._lost(segments)
        except UserError as error:
            problem = str(error)
        if problem:
            if not finished:
                raise UserError(problem)
            corrections.refuse(origin, self._lost(finished))
            return finished
        if finished and not corrections.makes(origin, "reasoning that the chat template drops is trained"):
            return finished
        for note in notes:
            corrections.warn(origin, note)
        return segments

    def _as_finished(self) -> list[Segment]:
        """Cut from the template's text of the whole conversation."""
        text = self.render(self.messages)
        segments, position = [], 0
        for turn in self.turns:
            start, end = self._span(self.messages, turn, text, earliest=position)
            ending = self.end_token.match(text, end)
            unwritten_end = "" if ending or turn != self.turns[-1] else self.eos
            end = ending.end() if ending else end
            segments += [Segment(text[position:start], False), Segment(text[start:end] + unwritten_end, True)]
            position = end
        return segments

    def _span(self, messages: list[Message], turn: int, text: str, earliest: int = 0) -> tuple[int, int]:
        """Where in `text` the model would begin to write this turn, and where the turn's content ends."""
        opening = self.render(messages[:turn], add_generation_prompt=True)
        if messages[turn].get("tool_calls") and (end := self._end_of_call(messages[: turn + 1], text, opening)):
            return len(opening), end
        if turn == len(messages) - 1 and text.startswith(said := opening + text_of(messages[turn])):
            ending = self.end_token.match(text, len(said))
            if ending and not text[ending.end() :].strip():  # as for most rows, which this spares a rendering
                return len(opening), len(said)
        before, found, after = self._around(messages, turn)
        if not text.startswith(opening) and turn < len(messages) - 1:
            opening = before  # templates with a thinking mode write a past turn otherwise than they open a new one
        start, end = len(opening), len(text) - len(after)
        if not (found and text.startswith(opening) and text.endswith(after) and earliest <= start <= end):
            raise _WrittenOtherwise(opening)
        return start, end

    def _end_of_call(self, messages: list[Message], text: str, opening: str) -> int | None:
        """A call may have an end token of its own, and a template may refuse a tool's result that follows none."""
        until = self.render(messages).rstrip()
        last = [*self.end_token.finditer(until, len(opening))][-1:]
        if until.startswith(opening) and text.startswith(until) and last and last[0].end() == len(until):
            return last[0].start()
        return None

    def _around(self, messages: list[Message], turn: int, **options: bool) -> tuple[str, str, str]:
        stand_in = self.shaped({"role": "assistant", "content": STAND_IN})
        return self.render([*messages[:turn], stand_in, *messages[turn + 1 :]], **options).partition(STAND_IN)

    def _turn_by_turn(self) -> tuple[list[Segment], list[str]]:
        """Each turn as the model writes it while that is the last. Also what the user should know of it."""
        segments = [Segment(self.render(self.messages[: self.turns[0]], add_generation_prompt=True), False)]
        notes = []
        for turn, following in zip(self.turns, [*self.turns[1:], None], strict=True):
            reply, note = self._written(turn)
            until = self.messages[: following or turn + 1]
            _, found, after = self._around(until, turn, add_generation_prompt=bool(following))
            if not found:
                raise _WrittenOtherwise(segments[-1].text)
            end = ending[0] if (ending := self.end_token.match(after)) else ""
            segments.append(Segment(reply + (end or ("" if following else self.eos)), True))
            segments += [Segment(after.removeprefix(end), False)] if following else []
            notes += [note, _SEES_THOUGHTS if following and _thought(self.messages[turn]) else ""]
        return segments, list(filter(None, notes))

    def _written(self, turn: int) -> tuple[str, str]:
        """By the template, with the reasoning wherever it looks for it. Failing that, in <think> tags."""
        message = self.messages[turn]
        thought, content = _thought(message), text_of(message)
        answer = content.partition(_CLOSE)[2].lstrip() if _CLOSE in content else content
        in_fields = self.shaped(message | dict.fromkeys(THOUGHT_FIELDS, thought) | {"content": answer})
        for form in [message, in_fields] if thought else [message]:
            messages = [*self.messages[:turn], form]
            try:
                start, end = self._span(messages, turn, text := self.render(messages))
            except _WrittenOtherwise:
                continue
            if not _missing(message, text[start:end]):
                return text[start:end], ""
        text, note = _in_tags(message, self.render(self.messages[:turn], add_generation_prompt=True))
        return text + self._calls(turn), note

    def _calls(self, turn: int) -> str:
        """What the template writes between a turn's content and its end."""
        if not (calls := self.messages[turn].get("tool_calls")):
            return ""
        stand_in = self.shaped({"role": "assistant", "content": STAND_IN, "tool_calls": calls})
        after = self.render([*self.messages[:turn], stand_in]).partition(STAND_IN)[2]
        return after.removesuffix(self._around(self.messages[: turn + 1], turn)[2])

    def _lost(self, segments: list[Segment]) -> str:
        for turn, segment in zip(self.turns, segments[1::2], strict=True):
            if what := _missing(self.messages[turn], segment.text):
                return (
                    f"the chat template leaves out {what}, so it would not be trained. Set data.template_kwargs (such "
                    "as enable_thinking) to match the data, or give a template that writes it as data.chat_template."
                )
        return ""


class _WrittenOtherwise(UserError):
    def __init__(self, opening: str) -> None:
        super().__init__(
            f"the chat template opens the assistant's turn with {opening[-40:]!r}, but writes the finished turn "
            "otherwise, so the trained tokens would not be those that the model writes. Set data.template_kwargs "
            "(such as enable_thinking) to match the data, or give a template of your own as data.chat_template."
        )


def _thought(message: Message) -> str:
    for name in THOUGHT_FIELDS:
        if isinstance(field := message.get(name), str) and field.strip():
            return field.strip()
    thought, closed, _ = text_of(message).partition(_CLOSE)
    return thought.strip().removeprefix(_OPEN).strip() if closed else ""


def _in_tags(message: Message, opening: str) -> tuple[str, str]:
    """The turn as it follows `opening`, which may have opened the thought, and a note for the user."""
    thought, content, end = _thought(message), text_of(message), opening.rstrip()
    is_open, note = end.endswith(_OPEN), ""
    if end.endswith(_CLOSE) or not (thought or is_open):
        raise _WrittenOtherwise(opening)
    if _CLOSE not in content:
        content = f"{_OPEN}\n{thought}\n{_CLOSE}\n\n{content}"
        note = _NO_THOUGHT if not thought else "" if is_open else _NO_FIELD
    return after_opening(content, opening), note


def after_opening(reply: str, opening: str) -> str:
    """Without its own <think>, where `opening` ends in one."""
    if not ((end := opening.rstrip()).endswith(_OPEN) and reply.lstrip().startswith(_OPEN)):
        return reply
    return reply.lstrip().removeprefix(_OPEN).removeprefix(opening[len(end) :])


def _missing(message: Message, written: str) -> str:
    """What of the message is not in `written`. Templates may change white space."""
    if len(message) == 2 and text_of(message) in written:  # as for most rows: a role, and content that is all there
        return ""
    thought, content = _thought(message), text_of(message)
    if not holds(written, thought):
        return "the assistant's reasoning"
    if not all(holds(written, text) for text in _MARKUP.split(content)):
        return "a part of the assistant's reply"
    words = content if thought in content else thought + content
    names = (str(call["function"].get("name", "")) for call in message.get("tool_calls", ()))
    return "the assistant's call of a tool" if any(written.count(name) <= words.count(name) for name in names) else ""


def holds(written: str, text: str) -> bool:
    return text.strip() in written or "".join(text.split()) in "".join(written.split())


_SEES_THOUGHTS = (
    "every turn's reasoning is trained, so later turns see reasoning that the chat template would drop from their "
    "prompt. To avoid that, give each turn a row, as prompt and completion."
)
_NO_THOUGHT = (
    f"the chat template opens a thought and the reply has none, so the model is taught to write {_CLOSE} at once. "
    "Add the reasoning, or turn thinking off in data.template_kwargs if the template can."
)
_NO_FIELD = f"the chat template has no place for a message's reasoning, so it is trained between {_OPEN} and {_CLOSE}."
