"""Prompts with images. They wait as the files that were sent, and become pixels only while they are computed."""

import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.data.config import DataConfig
from truestep.data.images import image_size, to_image_ref
from truestep.data.render import Renderer
from truestep.data.vision import Vision
from truestep.errors import UserError
from truestep.models.config import PretrainedConfig
from truestep.models.vision import IMAGE_MODEL_TYPES
from truestep.records import ImageRef, Prompt, Rollout, Row, Transcript, Unexpanded
from truestep.service.refusals import TooLarge
from truestep.service.settings import MEGABYTE

_SEQUENCES_IN_A_REQUEST = 16  # with as many pixels as one may have
_PROCESSING = threading.RLock()  # a tokenizer is not for several threads, and one sequence's pixels are large enough


class Picture(NamedTuple):
    data: bytes
    expected_tokens: int | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Pictured(Prompt):
    marked: Tensor  # its ids, with negative numbers that tell images apart in place of their tokens

    @property
    def nbytes(self) -> int:
        return sum(len(image.source) for image in self.row.images if isinstance(image.source, bytes))

    def followed_by(self, ids: Tensor) -> "Pictured":
        assert self.unexpanded
        short = Unexpanded(torch.cat([self.unexpanded.ids, ids]), F.pad(self.unexpanded.widths, (0, len(ids)), value=1))
        return replace(self, ids=torch.cat([self.ids, ids]), marked=torch.cat([self.marked, ids]), unexpanded=short)


@dataclass(frozen=True, eq=False, kw_only=True)
class Within(Rollout):
    """Its ids may begin inside its prompt, which has to hold all images."""

    first: int  # their place in the sequence

    @property
    def transcripts(self) -> Sequence[Transcript]:
        known = len(self.prompt.ids)
        rest = self.ids[known - self.first :]
        rest = rest if len(rest) else self.ids.new_zeros(1)  # the last one is never read
        sampled = torch.zeros(known + len(rest), dtype=torch.bool)
        sampled[self.first : self.first + len(self.ids)] = True
        return [Transcript(self.prompt, rest, sampled)]


def marked_ids(prompt: Prompt) -> Tensor:
    return prompt.marked if isinstance(prompt, Pictured) else prompt.ids


class ImageReader:
    def __init__(self, model: PretrainedConfig, model_type: str, max_tokens: int, max_bytes: int) -> None:
        """The limits are for one sequence: its tokens, and its images once they are decoded."""
        self._model = model.model_dump_json(include=set(PretrainedConfig.model_fields))
        self._takes_images, self._max_tokens, self._max_bytes = model_type in IMAGE_MODEL_TYPES, max_tokens, max_bytes

    def read(self, chunks: Sequence[Tensor | Picture]) -> Pictured:
        with _PROCESSING:
            if not self._takes_images or isinstance(vision := _vision(self._model), str):
                raise UserError("it has an image, and this model takes only text. Send chunks of token ids.")
            images = [to_image_ref(chunk.data, Path()) for chunk in chunks if isinstance(chunk, Picture)]
            widths = self._widths(vision, chunks, images)
            image_ids, inputs = _processed(self._model, tuple(images))
            placeholder = torch.tensor([vision.processor.tokenizer.convert_tokens_to_ids(vision.placeholder)])
        each = iter(zip(images, image_ids.split(widths), strict=True))
        pieces = [
            _image_pieces(*next(each), placeholder) if isinstance(chunk, Picture) else (*[chunk] * 3, chunk * 0 + 1)
            for chunk in chunks
        ]
        ids, marked, short, each_width = map(torch.cat, zip(*pieces, strict=True))
        if (ids[each_width.cumsum(0)[:-1, None] - torch.arange(2)] == placeholder).all(1).any():
            raise UserError("two images touch, and the model would take them for one. Put its markers around each.")
        pixels = _Pixels(self._model, tuple(images), {k: None if "pixel" in k else v for k, v in inputs.items()})
        return Pictured(ids, "", pixels, Row("", images=tuple(images)), Unexpanded(short, each_width), marked=marked)

    def check_request(self, files: Collection[bytes]) -> None:
        """From their headers. A few kilobytes can hold an image that takes seconds to decode."""
        size, most = 0, _SEQUENCES_IN_A_REQUEST * self._max_bytes
        for file in files:
            with suppress(UserError):  # `read` names the datum
                size += 3 * int(np.prod(image_size(to_image_ref(file, Path()))))
            if size > most:
                raise TooLarge(
                    f"The request's images come to more than {most / MEGABYTE:g} MB once they are decoded. Scale them "
                    "down, split it into several calls, or raise service.max_request_megabytes."
                )

    def _widths(self, vision: Vision, chunks: Sequence[Tensor | Picture], images: list[ImageRef]) -> list[int]:
        """How many tokens each image becomes. No image after the first that passes a limit is looked at."""
        pictures = [chunk for chunk in chunks if isinstance(chunk, Picture)]
        widths, size, tokens = list[int](), 0, sum(len(chunk) for chunk in chunks if isinstance(chunk, Tensor))
        for number, (picture, image) in enumerate(zip(pictures, images, strict=True)):
            if (size := size + 3 * int(np.prod(image_size(image)))) > self._max_bytes:
                raise TooLarge(
                    f"its images come to more than {self._max_bytes / MEGABYTE:g} MB once they are decoded "
                    "(service.max_request_megabytes). Scale them down."
                )
            widths.append(width := 1 + vision.added_tokens(image))
            if picture.expected_tokens not in (None, width):
                raise UserError(
                    f"image {number} becomes {width} tokens, and its expected_tokens is {picture.expected_tokens}. "
                    "Count with the model's image processor, and the service's model.processor_kwargs."
                )
            if (tokens := tokens + width) > self._max_tokens:
                raise TooLarge(f"with its images, it passes the limit of {self._max_tokens:,} tokens. Shorten it.")
        return widths


@dataclass(frozen=True, eq=False)
class _Pixels(Mapping[str, Tensor]):
    """The processor's outputs. It is as small as the files, also on its way to other ranks."""

    model: str
    images: tuple[ImageRef, ...]
    kept: dict[str, Tensor | None]

    def __getitem__(self, name: str) -> Tensor:
        if (small := self.kept[name]) is not None:
            return small
        with _PROCESSING:
            return _processed(self.model, self.images)[1][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.kept)

    def __len__(self) -> int:
        return len(self.kept)


def _image_pieces(image: ImageRef, ids: Tensor, placeholder: Tensor) -> tuple[Tensor, ...]:
    """Its part of a prompt's ids, of the marked ones, of the unexpanded ones, and of their widths."""
    marks = np.resize(np.frombuffer(bytes.fromhex(image.digest), np.uint32) >> 1, len(ids)).astype(np.int64)
    return ids, torch.from_numpy(-1 - marks), placeholder, torch.tensor([len(ids)])


@cache
def _vision(model: str) -> Vision | str:
    return Renderer.load(PretrainedConfig.model_validate_json(model), DataConfig()).vision


@lru_cache(maxsize=2)  # one that is being computed, and one that is arriving
def _processed(model: str, images: tuple[ImageRef, ...]) -> tuple[Tensor, dict[str, Tensor]]:
    vision = _vision(model)
    assert isinstance(vision, Vision)
    with torch.inference_mode(False):  # the trainer may get what the sampler has asked for
        return vision.encode(vision.placeholder * len(images), images)
