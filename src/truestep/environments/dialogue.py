"""One episode's tokens: the ids that were sampled, and between them what the chat template writes.

The template sees a stand-in for each turn, so what follows that is the environment's part, whatever it makes of the
model's own words. Nothing that was sampled is encoded again, unless the template rewrites history: the episode then
branches, and the new transcript has the earlier turns as context only.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from truestep.data.control_tokens import CUT
from truestep.data.messages import IMAGE_MARKER, parts_of, text_of
from truestep.data.tool_prompts import call_id
from truestep.environments.dialect import Dialect
from truestep.environments.parsing import Said
from truestep.environments.replies import Reply
from truestep.errors import UserError
from truestep.records import ImageRef, Message, Prompt, Rollout, Row, Transcript, Unexpanded

_NO_IDS = torch.zeros(0, dtype=torch.long)


@dataclass(frozen=True)
class Opening:
    """What an episode starts from. Those of a group that start alike have the same one."""

    prompt: Prompt
    messages: list[Message]  # as the user's functions get them
    written: list[Message]  # as the template does
    text: str

    @classmethod
    def of(cls, dialect: Dialect, row: Row, reset: Reply) -> "Opening":
        """What `reset` returned is joined to the last message."""
        written = dialect.template.messages(row)
        if written[-1]["role"] == "assistant":
            raise UserError("an episode cannot go on with a begun reply. End the prompt with a user's message.")
        messages = [_plain(message) for message in written]
        if reset.messages:
            added = {"content": [part for message in reset.messages for part in parts_of(message)]}
            written[-1] = written[-1] | {"content": text_of(written[-1]) + dialect.as_text(added)["content"]}
            messages[-1] = _plain(messages[-1] | {"content": [*parts_of(messages[-1]), *added["content"]]})
            row = replace(row, prompt=messages, images=(*row.images, *reset.images), from_question=False)
        return cls.of_written(dialect, row, messages, written)

    @classmethod
    def of_written(cls, dialect: Dialect, row: Row, messages: list[Message], written: list[Message]) -> "Opening":
        text = dialect.template.render(written, add_generation_prompt=True, **dialect.template.variables(row))
        return cls(_whole(dialect, text, row), messages, written, text)


class Dialogue:
    def __init__(self, dialect: Dialect, opening: Opening) -> None:
        self._dialect, self._row = dialect, opening.prompt.row
        self.transcripts: list[Transcript] = []
        self.spent = 0  # tokens that have followed the prompt
        self._now = _unsampled(opening.prompt)
        self.is_branch = True  # it has no turn yet
        self._version = 0  # of the weights that drew the last token
        self._written, self._stand_ins, self._text = opening.written, opening.written, opening.text

    @property
    def context(self) -> Prompt:
        """Of the next turn."""
        prompt, ids = self._now.prompt, self._now.ids
        if not len(ids):
            return prompt
        bare = prompt.unexpanded
        bare = bare and Unexpanded(torch.cat([bare.ids, ids]), torch.cat([bare.widths, torch.ones_like(ids)]))
        return replace(prompt, ids=torch.cat([prompt.ids, ids]), unexpanded=bare)

    def fork(self) -> "Dialogue":
        """It goes on from here, and leaves this one as it is."""
        other = copy.copy(self)
        other.transcripts = list(self.transcripts)
        return other

    def add_turn(self, turn: Rollout) -> None:
        self._extend(turn.ids, sampled=True)
        # The earlier turns were drawn with the earlier routes, even if those were computed again since. But only the
        # newest weights' tokens can be exact, and those weights have chosen all routes anew.
        if turn.routes:
            so_far = self._now.routes if turn.token_versions[-1] == self._version else None
            self._now = replace(self._now, routes=so_far.continued(turn.routes) if so_far else turn.routes)
        self._version = int(turn.token_versions[-1])
        self.transcripts[len(self.transcripts) - (not self.is_branch) :] = [self._now]
        self.is_branch = False

    def add_replies(self, said: Said, replies: Sequence[Message], images: Sequence[ImageRef]) -> None:
        """After the turn that said this."""
        self.add_written(said, self._as_answers(replies, said), images)

    def add_written(self, said: Said, answers: list[Message], images: Sequence[ImageRef]) -> None:
        """The same, for messages that are ready for the template."""
        dialect, number = self._dialect, len(self._stand_ins)
        end_mark, thought_mark = f"\ue000end{number}\ue001", f"\ue000thought{number}\ue001"
        as_text = Said(*dialect.control.as_text([said.content, said.thought, said.calls]))
        stand_in = self._stand_in(as_text, end_mark, thought_mark)
        text = self._render([*self._stand_ins, stand_in, *answers])
        if images and not dialect.template.holds_images(text.rpartition(end_mark)[2], len(images)):
            answers = _with_images_apart(answers)
            text = self._render([*self._stand_ins, stand_in, *answers])
        before, found, after = text.rpartition(end_mark)
        if not found:
            raise UserError("the chat template leaves out the assistant's turn. Give another as data.chat_template.")

        is_rewritten = not _squeezed(before).startswith(_squeezed(self._text))
        loses_thought = bool((said.thought or "").strip()) and thought_mark not in before
        self._row = replace(self._row, images=(*self._row.images, *images))
        self._written = [*self._written, dialect.message(as_text), *answers]
        self._stand_ins, self._text = [*self._stand_ins, stand_in, *answers], text
        self._append(*dialect.split_at_end(after, bool(said.calls)), has_images=bool(images))
        if is_rewritten or loses_thought:
            self._now, self.is_branch = _unsampled(_whole(dialect, self._render(self._written), self._row)), True

    def _stand_in(self, said: Said, end_mark: str, thought_mark: str) -> Message:
        calls = [call | {"arguments": {"text": end_mark}} for call in said.calls]
        thought = thought_mark if (said.thought or "").strip() else None
        return self._dialect.message(Said("" if calls else end_mark, thought, calls))

    def _as_answers(self, replies: Sequence[Message], said: Said) -> list[Message]:
        answers = list(map(self._dialect.as_text, replies))
        if said.calls:
            return [answer | {"tool_call_id": call_id(number)} for number, answer in enumerate(answers)]
        return list(map(self._dialect.after_no_call, answers))

    def _render(self, messages: list[Message]) -> str:
        template = self._dialect.template
        return template.render(messages, add_generation_prompt=True, **template.variables(self._row))

    def _append(self, end: str, rest: str, has_images: bool) -> None:
        """A turn that has no end token of its own gets the template's."""
        renderer, is_ended = self._dialect.renderer, self._dialect.stands_for(int(self._now.ids[-1]), end)
        ids = renderer.encode_after(end, rest) if is_ended else renderer.encode_after("\n", end + rest)
        if not has_images:
            self._extend(torch.tensor(ids, dtype=torch.long), sampled=False)
            return
        so_far = self.context
        bare = so_far.unexpanded.ids if so_far.unexpanded else so_far.ids
        prompt = renderer.with_images([*bare.tolist(), *ids], so_far.text, self._row)
        added = len(prompt.ids) - len(so_far.ids)
        flags = torch.cat([self._now.sampled, torch.zeros(added, dtype=torch.bool)])
        self._now = replace(self._now, prompt=prompt, ids=_NO_IDS, sampled=flags)
        self.spent += added

    def _extend(self, ids: torch.Tensor, sampled: bool) -> None:
        flags = torch.cat([self._now.sampled, torch.full(ids.shape, sampled)])
        self._now = replace(self._now, ids=torch.cat([self._now.ids, ids]), sampled=flags)
        self.spent += len(ids)


def _whole(dialect: Dialect, text: str, row: Row) -> Prompt:
    return dialect.renderer.with_images(dialect.renderer.encode_after("", text), text.replace(CUT, ""), row)


def _unsampled(prompt: Prompt) -> Transcript:
    return Transcript(prompt, _NO_IDS, torch.zeros(len(prompt.ids), dtype=torch.bool))


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _plain(message: Message) -> Message:
    has_images = any(part["type"] == "image" for part in parts_of(message))
    return message if has_images else message | {"content": text_of(message)}


def _with_images_apart(answers: list[Message]) -> list[Message]:
    """For a template that drops the images in a tool's reply."""
    images = sum(answer["content"].count(IMAGE_MARKER) for answer in answers)
    texts = [answer | {"content": answer["content"].replace(IMAGE_MARKER, "")} for answer in answers]
    return [*texts, {"role": "user", "content": IMAGE_MARKER * images}]
