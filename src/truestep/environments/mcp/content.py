"""A server's result as a tool's reply."""

import base64
import io
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from PIL import Image

from truestep.environments.described import Description


def content_of(result: Any, hidden: Callable[[str], str]) -> str | list[dict[str, Any]]:
    """Structured content repeats the text, where there is both."""
    pieces = list(map(_piece, result.content))
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        pieces.append(json.dumps(result.structured_content, ensure_ascii=False))
    parts: list[dict[str, Any]] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append({"type": "text", "text": hidden("\n".join(map(str, run)))})
        else:
            parts += [{"type": "image", "image": image} for image in run]
    return parts if any("image" in part for part in parts) else "".join(part["text"] for part in parts)


def violation(tool: Description, arguments: Mapping[str, Any]) -> str | None:
    """Of the schema that the model was shown, which refers to no other."""
    with suppress(Exception):  # a schema of another draft, or a pattern that Python cannot read
        validator = Draft202012Validator(tool.schema["function"]["parameters"])
        errors = validator.iter_errors(dict(arguments))
        if error := best_match(one for one in errors if not (one.instance is None and "nullable" in one.schema)):
            place = ".".join(map(str, error.absolute_path))
            return f"argument '{place}': {error.message}" if place else error.message
    return None


def _piece(block: Any) -> str | Image.Image:
    if block.type == "resource_link":
        return f"[{block.name}]({block.uri})" + (f": {block.description}" if block.description else "")
    held = block.resource if block.type == "resource" else block
    if isinstance(text := getattr(held, "text", None), str):
        return text
    kind, data = getattr(held, "mime_type", None) or block.type, getattr(held, "blob", getattr(held, "data", ""))
    if kind.startswith("image/") and "svg" not in kind:
        return Image.open(io.BytesIO(base64.b64decode(data))).copy()
    if kind.startswith("text/") or kind.endswith(("json", "xml")):
        return base64.b64decode(data).decode(errors="replace")
    return f"[{kind} content left out]"
