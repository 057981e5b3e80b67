"""An agent's turns as a tree. A request goes on from the ids of the latest turn that its messages repeat.

Messages are compared, and never their text as the template would write it again. What an agent has rewritten matches
no turn, so it is encoded as any other text is, and is context only.
"""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truestep.data.tool_prompts import Schema, call_id
from truestep.environments.agent.chats import Chat, Heard
from truestep.environments.described import Description
from truestep.environments.dialogue import Dialogue, Opening
from truestep.environments.episode import Table, without_ids
from truestep.environments.parsing import Said
from truestep.errors import UserError
from truestep.records import ImageRef, Message, Rollout, Transcript


@dataclass(frozen=True, eq=False)
class Point:
    """Where a turn begins."""

    messages: list[Heard]
    variables: dict[str, Any]  # of the chat template, with the tools
    dialogue: Dialogue
    parent: "Node | None"  # the last turn in its sequence


@dataclass(frozen=True, eq=False)
class Node:
    number: int
    point: Point
    turn: Rollout
    said: Said
    dialogue: Dialogue  # with this turn

    def is_repeated_by(self, messages: list[Heard]) -> bool:
        before = self.point.messages
        size = len(before)
        if len(messages) <= size + 1 or (self.said.calls and messages[size + 1].role not in ("tool", "user")):
            return False  # some templates end a call only with the opening of its reply
        return messages[size] == Heard.of(self.said) and messages[:size] == before


class History:
    def __init__(self, table: Table) -> None:
        self._table, self._dialect = table, table.dialect
        self._images: dict[str, ImageRef] = {}
        self.nodes: list[Node] = []

    def point_of(self, chat: Chat) -> Point:
        """Raises a `UserError` for what the model or its template cannot take."""
        tools = list(map(_written_out, chat.tools)) if self._dialect.template.own_format == "python" else chat.tools
        variables = chat.variables | ({"tools": tools} if tools else {})
        repeated = [n for n in self.nodes if n.is_repeated_by(chat.messages) and n.point.variables == variables]
        if not repeated:
            messages = self._taken(chat.messages)
            return Point(messages, variables, Dialogue(self._dialect, self._opening(messages, chat, variables)), None)

        def fit(node: Node) -> tuple[int, bool, int]:
            size = len(node.point.messages)
            return size, chat.messages[size].thought == Heard.of(node.said).thought, node.number

        node = max(repeated, key=fit)
        new, dialogue = self._taken(chat.messages[len(node.point.messages) + 1 :]), node.dialogue.fork()
        dialogue.add_written(node.said, list(map(self._written, new)), [image for one in new for image in one.images])
        messages = [*node.point.messages, Heard.of(node.said), *new]
        return Point(messages, variables, dialogue, None if dialogue.is_branch else node)

    def add(self, number: int, point: Point, turn: Rollout, said: Said) -> None:
        dialogue = point.dialogue.fork()
        dialogue.add_turn(turn)
        self.nodes.append(Node(number, point, turn, said, dialogue))

    def sequences(self, nodes: Sequence[Node]) -> list[tuple[Transcript, list[Node]]]:
        """Each turn is trained in one of them. The last ends with the last turn."""
        unclaimed, found = set(nodes), []
        for leaf in filter(unclaimed.__contains__, reversed(nodes)):
            own = [leaf]
            while (parent := own[0].point.parent) and parent in unclaimed:
                own.insert(0, parent)
            unclaimed -= set(own)
            found.append((self._transcript(own), own))
        return found[::-1]

    def messages(self, nodes: Sequence[Node]) -> Iterator[Message]:
        """As rewards get them: each turn, after what the agent had added for it."""
        before = None
        for node in nodes:
            if before is None:
                yield from map(self.plain, node.point.messages)
            elif node.point.messages != before:
                yield from map(self.plain, since_last_turn(node.point.messages))
            yield without_ids(self._dialect.message(node.said))
            before = node.point.messages

    def plain(self, heard: Heard) -> Message:
        if heard.role == "assistant":
            return without_ids(self._dialect.message(Said(heard.text, heard.thought, heard.calls)))
        parts = [{"type": "text", "text": one} if isinstance(one, str) else {"type": "image"} for one in heard.parts]
        name = {"name": heard.answers[1]} if heard.answers else {}
        return {"role": heard.role, **name, "content": parts if heard.images else heard.text}

    def _written(self, heard: Heard) -> Message:
        """For the template."""
        dialect = self._dialect
        if heard.role == "assistant":
            return dialect.message(Said(*dialect.control.as_text([heard.text, heard.thought, heard.calls])))
        message = dialect.as_text(self.plain(heard))
        if heard.answers:
            return message | {"tool_call_id": call_id(heard.answers[0])}
        return dialect.after_no_call(message)

    def _taken(self, messages: list[Heard]) -> list[Heard]:
        """Each image is checked and kept once, however many requests bring it."""

        def kept(image: ImageRef) -> ImageRef:
            if image.digest not in self._images:
                self._dialect.renderer.check_images([image])
            return self._images.setdefault(image.digest, image)

        return [replace(one, parts=tuple(p if isinstance(p, str) else kept(p) for p in one.parts)) for one in messages]

    def _opening(self, messages: list[Heard], chat: Chat, variables: dict[str, Any]) -> Opening:
        dialect, row = self._dialect, self._table.row
        reserved = {"messages", *inspect.signature(dialect.renderer.tokenizer.apply_chat_template).parameters}
        if name := min(reserved & chat.variables.keys(), default=None):
            raise UserError(f"chat_template_kwargs has '{name}', which is no variable of a template. Remove it.")
        if chat.tools:
            dialect.check_reads_calls()
        own = {name: value for name, value in (row.template_kwargs or {}).items() if name != "tools"}
        images = tuple(image for one in messages for image in one.images)
        row = replace(row, images=images, template_kwargs=own | dialect.control.as_text(variables))
        written, plain = list(map(self._written, messages)), list(map(self.plain, messages))
        # A group's episodes that begin alike share one prompt, and so the work on its images.
        key = repr((written, variables, [image.digest for image in images]))
        if (opening := self._table.openings.get(key)) is None:
            opening = Opening.of_written(dialect, row, plain, written)
            if not self.nodes:
                self._table.openings[key] = opening
        return opening

    def _transcript(self, own: list[Node]) -> Transcript:
        """The turns before these are context, and so belong to its prompt."""
        whole, context = own[-1].dialogue.transcripts[-1], own[0].turn.prompt
        if not own[0].point.parent:
            return whole
        sampled = whole.sampled.clone()
        sampled[: len(context.ids)] = False
        if (moved := len(context.ids) - len(whole.prompt.ids)) <= 0:
            return replace(whole, sampled=sampled)
        text = context.text + self._dialect.renderer.tokenizer.decode(whole.ids[:moved])
        return Transcript(replace(context, text=text), whole.ids[moved:], sampled, whole.routes)


def _written_out(tool: Schema) -> Schema:
    """A signature has no place for the definitions that a `$ref` points at."""
    function = tool["function"]
    return Description(function["name"], function["description"], function["parameters"]).schema


def since_last_turn(messages: list[Heard]) -> list[Heard]:
    turns = [index for index, message in enumerate(messages) if message.role == "assistant"]
    return messages[turns[-1] + 1 :] if turns else messages
