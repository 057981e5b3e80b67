"""A row as an agent gets it."""

import base64
import io
from functools import lru_cache
from typing import Any

from truestep.data.images import open_image
from truestep.data.messages import parts_of, text_of, with_written_calls
from truestep.environments.episode import Table
from truestep.records import ImageRef, Message


def row_for_agent(table: Table) -> dict[str, Any]:
    """What `reset` gets, and the prompt as `messages` that can be sent."""
    row, images = table.row, iter(table.row.images)

    def sendable(message: Message) -> Message:
        parts = [
            part if part["type"] == "text" else {"type": "image_url", "image_url": {"url": _data_url(next(images))}}
            for part in parts_of(message)
        ]
        has_images = any(part["type"] != "text" for part in parts)
        return with_written_calls(message) | {"content": parts if has_images else text_of(message)}

    messages = map(sendable, table.dialect.template.messages(row))
    said = [message for message in messages if row.prompt_columns or message["content"]]
    return {"messages": said} | table.environment.for_reset(row)[1]


@lru_cache(maxsize=8)  # a group's episodes start one after another
def _data_url(image: ImageRef) -> str:
    open_image(image).save(png := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
