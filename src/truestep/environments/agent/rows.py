"""A row as an agent gets it."""

import base64
import io
import re
from functools import lru_cache
from pprint import pformat
from typing import Any

from truestep.data.images import open_image
from truestep.data.messages import parts_of, text_of, with_written_calls
from truestep.data.template import Template
from truestep.environments.environment import Environment
from truestep.records import ImageRef, Message, Row


def row_for_agent(row: Row, template: Template, environment: Environment) -> dict[str, Any]:
    """What `reset` gets, and the prompt as `messages` that can be sent."""
    images = iter(row.images)

    def sendable(message: Message) -> Message:
        parts = [
            part if part["type"] == "text" else {"type": "image_url", "image_url": {"url": _data_url(next(images))}}
            for part in parts_of(message)
        ]
        has_images = any(part["type"] != "text" for part in parts)
        return with_written_calls(message) | {"content": parts if has_images else text_of(message)}

    messages = map(sendable, template.messages(row))
    said = [message for message in messages if row.prompt_columns or message["content"]]
    return {"messages": said} | environment.for_reset(row)[1]


def shown_row(row: dict[str, Any]) -> str:
    return re.sub(r"(;base64,)[\w+/=]{64,}", r"\1...", pformat(row, width=120, sort_dicts=False))


@lru_cache(maxsize=8)  # a group's episodes start one after another
def _data_url(image: ImageRef) -> str:
    open_image(image).save(png := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
