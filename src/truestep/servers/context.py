"""A prompt as a server takes it: it expands image placeholders itself."""

import asyncio
import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from truestep.data.images import open_image
from truestep.errors import UserError
from truestep.records import ImageRef, Prompt


@dataclass(frozen=True)
class Context:
    ids: list[int]
    image_refs: Sequence[ImageRef]
    expanded: list[int]

    @classmethod
    def of(cls, prompt: Prompt, tokenizer: Any) -> "Context":
        expanded = prompt.ids.tolist()
        if not prompt.vision:
            return cls(expanded, (), expanded)
        if not prompt.row.images:
            raise ValueError("a server needs a prompt's pictures, and not only their pixels; use `parts.prompts`")
        if prompt.unexpanded:
            return cls(prompt.unexpanded.ids.tolist(), prompt.row.images, expanded)
        of_text = tokenizer(prompt.text, add_special_tokens=False)["input_ids"]
        return cls(of_text + expanded[len(expanded) - prompt.beyond_text :], prompt.row.images, expanded)

    def followed_by(self, ids: list[int]) -> "Context":
        return Context(self.ids + ids, self.image_refs, self.expanded + ids)

    async def body(self) -> dict[str, Any]:
        if not self.image_refs:
            return {"token_ids": self.ids}
        urls = await asyncio.to_thread(lambda: list(map(_data_url, self.image_refs)))
        parts = [{"type": "image_url", "url": url} for url in urls]
        return {"token_ids": self.ids, "content_parts": parts, "return_token_ids": True}

    def check_expansion(self, reply: dict[str, Any], key: str, url: str) -> None:
        if not self.image_refs:
            return
        if (theirs := reply.get("prompt_token_ids")) is None:
            raise UserError(f"The vLLM server at {url} is too old to take images with token ids. Use vLLM 0.35.")
        if theirs != self.expanded:
            raise UserError(
                f"The vLLM server at {url} expands images differently: {len(theirs)} tokens where {key} has "
                f"{len(self.expanded)}, or other ids. Give it {key}.processor_kwargs as --mm-processor-kwargs."
            )


def _data_url(image_ref: ImageRef) -> str:
    """Losslessly, and as the trainer sees it: upright, and on white."""
    encoded = io.BytesIO()
    open_image(image_ref).save(encoded, "PNG", compress_level=1, icc_profile=None)
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"
