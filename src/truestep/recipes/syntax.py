"""Turns YAML into a tree. PyYAML only splits the text: its reading of values is what makes `no` false and `1:30` 90."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from truestep.data.text_files import find_encoding
from truestep.errors import UserError
from truestep.recipes.tree import MAX_DEPTH, Node, Origin

MAX_BYTES = 1024 * 1024
MAX_VALUES = 20_000

_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_ESCAPE = re.compile(r"\\(?:([abefv][a-z]+|text|times|theta|right)|.)", re.DOTALL)
_COMMENT = re.compile(r"[ \t]+#[^\r\n]*")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES // 2**20} MiB, the limit for a recipe. Put data in data.train.")
        return content.decode(find_encoding(content, str(path)))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Name a recipe's YAML file.") from None
    except UnicodeError as error:
        raise UserError(f"{path}: the text is damaged ({error}). Save it again as UTF-8.") from None


def parse(text: str, origin_of: Callable[[int], Origin]) -> Node:
    """`origin_of` takes a line number."""
    text = text.lstrip("\ufeff")
    try:
        return _Builder(text, origin_of).document()
    except yaml.MarkedYAMLError as error:
        lines = [*re.split(r"\r\n|\r|\n", text), ""]
        index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
        began = error.context_mark.line if error.context_mark else index
        context = f", {error.context} from line {began + 1}" if began != index else ""
        hint = _hint(lines[index], lines[max(index - 1, 0)])
        raise origin_of(index + 1).error(f"this is not valid YAML ({error.problem}{context}). {hint}") from None
    except (yaml.YAMLError, UnicodeError):
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start()) + 1 if found else 1
        raise origin_of(line).error("there is a control character in the text. Remove it.") from None


def _hint(line: str, line_before: str) -> str:
    if line.startswith("```"):
        return "Remove the ``` lines, which are Markdown."
    if ":\xa0" in line_before + line:
        return "There is a no-break space after a colon, here or on the line before. Use a plain space."
    indent = line[: len(line) - len(line.lstrip())]
    if indent.strip(" "):
        return "Indent with plain spaces, not tabs or no-break spaces."
    return "Check the indentation, and put text in single quotes if it holds ': ' or starts with a symbol."


class _Builder:
    def __init__(self, text: str, origin_of: Callable[[int], Origin]) -> None:
        self._text = text
        self._origin_of = origin_of
        self._events: Iterator[Any] = yaml.parse(text, Loader=_PARSER)
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def document(self) -> Node:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        documents = (self._node(next(self._events), 0) for _ in starts)
        filled = [node for node in documents if not (node.unquoted and node.value == "")]
        if len(filled) > 1:
            raise filled[1].origin.error("a second YAML document starts here. Remove the '---' before it.")
        return filled[0] if filled else Node(None, self._origin_of(1))

    def _node(self, event: Any, depth: int) -> Node:
        origin = self._origin_of(event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), origin, depth)
        self._count(origin, depth)
        if event.tag is not None and event.tag not in _CORE_TAGS:
            raise origin.error(f"the YAML tag {event.tag} is not read. Write a plain value, or put it in quotes.")
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, origin)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self._node(item, depth + 1) for item in self._members()], origin)
        else:
            node = Node(self._mapping(depth + 1), origin)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, origin: Origin, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise origin.error(f"values are nested more than {MAX_DEPTH} deep. Flatten them.")
        if self._values > MAX_VALUES:
            raise origin.error(f"a recipe holds at most {MAX_VALUES:,} values, aliases expanded. Move data to a file.")

    def _alias(self, anchor: str, origin: Origin, depth: int) -> Node:
        if anchor not in self._anchors:
            raise origin.error(f"no anchor &{anchor} comes before *{anchor}. If this is text, put it in quotes.")
        waiting = [(self._anchors[anchor], depth)]
        while waiting:
            node, level = waiting.pop()
            self._count(origin, level)
            children = list(node.value.values()) if isinstance(node.value, dict) else node.value
            if isinstance(children, list):
                waiting += [(child, level + 1) for child in children]
        return self._anchors[anchor]

    def _scalar(self, event: Any, origin: Origin) -> Node:
        if event.style == '"':
            for command in _ESCAPE.findall(self._text, event.start_mark.index, event.end_mark.index):
                if command:
                    raise origin.error(f"in double quotes, \\{command} starts with a control code. Use single quotes.")
        unquoted = not event.tag.endswith(":str") if event.tag else not event.style
        comment = _COMMENT.match(self._text, event.end_mark.index) if unquoted else None
        return Node(event.value, origin, unquoted, comment.group() if comment else "")

    def _mapping(self, depth: int) -> dict[Any, Node]:
        own: dict[Any, Node] = {}
        inherited: dict[Any, Node] = {}
        for event in self._members():
            key, node = self._node(event, depth), self._node(next(self._events), depth)
            if not isinstance(key.value, str):
                raise key.origin.error("a key must be a word. If this is text that starts with {, put it in quotes.")
            name = int(key.value) if key.unquoted and re.fullmatch(r"0|-?[1-9][0-9]{0,18}", key.value) else key.value
            if name == "<<" and key.unquoted:
                inherited = _merge_key(node) | inherited
            elif name in own:
                raise key.origin.error(f"the key '{name}' is a duplicate (see {own[name].origin.label}). Keep one.")
            else:
                own[name] = replace(node, origin=key.origin)
        return inherited | own


def _merge_key(node: Node) -> dict[Any, Node]:
    merged: dict[Any, Node] = {}
    for source in node.value if isinstance(node.value, list) else [node]:
        if not isinstance(source.value, dict):
            raise node.origin.error("<< takes a mapping or a list of mappings. Point it at one.")
        merged = source.value | merged
    return merged
