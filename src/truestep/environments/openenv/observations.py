"""An observation's fields as the text and images that a model reads."""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from truestep.messages import did_you_mean
from truestep.rewards.results import WrongResult

Part = dict[str, Any]

_ENCODED_IMAGES = ("iVBORw0KGgo", "/9j/4", "/9j/2")  # how PNG and JPEG begin in base64
_SMALLEST_SIDE = 16  # below which a grid of numbers is more likely a board than a picture


def shown(observation: Mapping[str, Any], names: Sequence[str] | None) -> str | list[Part]:
    """One field stands alone, and several each after their name. `metadata` often holds the answer."""
    for name in names or ():
        if name not in observation:
            raise WrongResult(
                f"gave no field '{name}'.{did_you_mean(name, list(observation))} "
                f"Correct environment.openenv.show: the fields are {', '.join(observation)}"
            )
    fields = {name: observation[name] for name in (observation if names is None else names)}
    if names is None:
        fields.pop("metadata", None)
    parts: list[Part] = []
    for name, value in fields.items():
        if value not in (None, "", [], {}):
            label = f"{name}: " if len(fields) > 1 else ""
            image = _image_in(value)
            parts.append({"type": "image", "image": image} if image else _text(label + _written(value)))
    return _joined(parts)


def shown_result(result: Any) -> str | list[Part]:
    """Of an MCP tool."""
    if not (isinstance(result, Mapping) and isinstance(result.get("content"), list)):
        return "" if result is None else _written(result)
    parts = [_block(block) for block in result["content"]]
    return _joined(parts) if parts else shown_result(result.get("data"))


def _block(block: Any) -> Part:
    kind = block.get("type") if isinstance(block, Mapping) else "text"
    if kind == "image":
        return {"type": "image", "image": base64.b64decode(block["data"])}
    if kind == "text":
        return _text(_written(block["text"] if isinstance(block, Mapping) else block))
    return _text(block.get("resource", {}).get("text") or f"[{kind} left out]")


def _joined(parts: list[Part]) -> str | list[Part]:
    text = "\n".join(part["text"] for part in parts if "text" in part)
    images = [part for part in parts if "image" in part]
    return [*images, *([_text(text)] if text else [])] if images else text


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


def _written(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _image_in(value: Any) -> bytes | Image.Image | None:
    """Never a path or a URL, with which a server could have a file of ours read."""
    try:
        if isinstance(value, str) and (value.startswith(_ENCODED_IMAGES) or value.startswith("data:image/")):
            return base64.b64decode(value.rpartition(",")[2])
        pixels = np.array(value if isinstance(value, list) and len(value) >= _SMALLEST_SIDE else ())
    except ValueError:
        return None
    is_picture = pixels.ndim == 3 and pixels.shape[1] >= _SMALLEST_SIDE and pixels.shape[2] in (3, 4)
    if is_picture and pixels.dtype.kind == "i" and pixels.min() >= 0 and 1 < pixels.max() < 256:
        return Image.fromarray(pixels.astype(np.uint8))
    return None
