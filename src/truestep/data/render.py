"""Turns rows into the ids, and the pixels, that one model takes."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from truestep.data.config import DataConfig
from truestep.data.control_tokens import CUT
from truestep.data.corrections import Corrections, RowRefused
from truestep.data.own_template import own_template
from truestep.data.targets import Exchange, Kind, demonstration_of, preference_of, question_of
from truestep.data.template import RenderedChat, Template, lent_template
from truestep.data.tool_prompts import ToolPrompt
from truestep.data.vision import Vision
from truestep.errors import UserError
from truestep.models.config import PretrainedConfig
from truestep.models.hub import local_copy
from truestep.records import ImageRef, Prompt, Rollout, Row, Unexpanded

T = TypeVar("T")

_EXCHANGES: dict[Kind, Callable[[Row], Sequence[Exchange]]] = {
    "prompt": lambda row: [question_of(row)],
    "demonstration": lambda row: [demonstration_of(row)],
    "preference": preference_of,
}
_PIECE = 2**16  # characters that are tokenized at once, of a row that may be far too long


class Estimate(int):
    """The tokens in a row, from those in its beginning."""


class Renderer:
    def __init__(self, tokenizer: Any, data: DataConfig, vision: Vision | str, tools: ToolPrompt | None = None) -> None:
        """In place of a `Vision`, a model that takes no images has the reason."""
        self.tokenizer = tokenizer
        self._vision, self._corrections = vision, Corrections(data.reading_version)
        placeholder = vision.placeholder if isinstance(vision, Vision) else None
        self.template = Template(tokenizer, data, placeholder, tools or ToolPrompt())
        adds_bos = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._bos: str = tokenizer.bos_token if adds_bos else ""

    @classmethod
    def load(
        cls,
        model: PretrainedConfig,
        data: DataConfig,
        template_from: "Renderer | None" = None,
        tools: ToolPrompt | None = None,
    ) -> "Renderer":
        """Loads no weights. A model without a chat template borrows that of `template_from`."""
        config, tokenizer = _load_config_and_tokenizer(model)
        vision = _load_vision(model, config, tokenizer)
        if isinstance(vision, Vision) and vision.processor.chat_template:
            tokenizer.chat_template = vision.processor.chat_template
        tokenizer.chat_template = own_template(data) or tokenizer.chat_template
        if not tokenizer.chat_template and template_from is not None and template_from.tokenizer.chat_template:
            tokenizer.chat_template = lent_template(template_from.tokenizer, tokenizer)
        return cls(tokenizer, data, vision, tools)

    @property
    def vision(self) -> Vision | str:
        return self._vision

    def prompt(self, row: Row) -> Prompt:
        return self._prompt(self._chats(row, "prompt")[0], row)

    def reencode(self, prompt: Prompt) -> Prompt:
        """Another model's prompt, with this model's own image tokens and pixels."""
        if not (row := prompt.row).images:
            return prompt
        if prompt.unexpanded:
            return self.with_images(prompt.unexpanded.ids.tolist(), prompt.text, row)
        placeholder = self._vision_for(row).placeholder
        if prompt.text.count(placeholder) != len(row.images):
            raise UserError(
                f"{row.origin}: {self.tokenizer.name_or_path} marks an image with {placeholder}, and the student "
                "does not. Set teacher.prompt=own."
            )
        return self._prompt(RenderedChat(prompt.text), row)

    def encode_after(self, before: str, text: str) -> list[int]:
        """As it is encoded behind `before`. No token spans a cut."""
        pieces = text.split(CUT)
        first = self._continuations([before], pieces[:1]) if before else self._encode(pieces[:1])
        return [token for ids in first + self._continuations(["\n"] * len(pieces[1:]), pieces[1:]) for token in ids]

    def check_images(self, images: Sequence[ImageRef]) -> None:
        """Whether a vision model takes them."""
        if isinstance(self._vision, Vision):
            for image in images:
                self._vision.added_tokens(image)

    def with_images(self, ids: list[int], text: str, row: Row) -> Prompt:
        """From ids that have one placeholder for each of the row's images."""
        if not row.images:
            return Prompt(torch.tensor(ids), text, row=row)
        vision = self._vision_for(row)
        if ids.count(placeholder := self.tokenizer.convert_tokens_to_ids(vision.placeholder)) != len(row.images):
            raise UserError(
                f"{row.origin}: the conversation has {len(row.images)} image(s), but {ids.count(placeholder)} of "
                f"{vision.placeholder}, with which {self.tokenizer.name_or_path} marks one. Use a chat template that "
                "writes every image, and a teacher of the student's family."
            )
        encoded, inputs = vision.encode(vision.placeholder * len(row.images), row.images)
        expansions = iter(encoded.split([1 + vision.added_tokens(image) for image in row.images]))
        pieces = [next(expansions).tolist() if token == placeholder else [token] for token in ids]
        unexpanded = Unexpanded(torch.tensor(ids), torch.tensor(list(map(len, pieces))))
        return Prompt(torch.tensor([token for piece in pieces for token in piece]), text, inputs, row, unexpanded)

    def replies(self, row: Row, kind: Kind) -> list[Rollout]:
        """The reply that a demonstration has, or the chosen and the rejected one, which hold the same `Prompt`."""
        chats = self._chats(row, kind)
        prompt = self._prompt(chats[0], row)
        first, *others = (self._reply(prompt, chat) for chat in chats)
        if not others and not len(prompt.ids):  # a document with no start token: nothing predicts its first token
            prompt = Prompt(first.ids[:1], self.tokenizer.decode(first.ids[:1]), row=row)
            return [Rollout(prompt, first.ids[1:], trained=first.trained[1:])]
        return [first, *others]

    def measure(self, rows: Sequence[Row], kind: Kind, limit: int | None = None) -> list[int]:
        """The tokens in each row's longest sequence, as `prompt` or `replies` would render it.

        A row that is far over `limit` is not tokenized whole, and has an `Estimate`.
        """
        by_row = [self._chats(row, kind) for row in rows]
        estimates = [limit and self._estimate(chats, limit) for chats in by_row]
        chats = [chat for chats, estimate in zip(by_row, estimates, strict=True) if not estimate for chat in chats]
        prompts, replies = self._prompt_ids(chats), self._segment_ids(chats)
        sizes = (len(prompt) + sum(map(len, segments)) for prompt, segments in zip(prompts, replies, strict=True))
        return [
            estimate or max([next(sizes) for _ in chats]) + self._image_tokens(row)
            for row, chats, estimate in zip(rows, by_row, estimates, strict=True)
        ]

    def report(self) -> None:
        """Says what was noticed in the rows that were rendered since the last report."""
        self._corrections.report()

    @property
    def unused_keys(self) -> list[str]:
        """Which of `data.system` and `data.instruction` are set, and have reached no row yet."""
        return [f"data.{key}" for key in sorted(self.template.unused)]

    @property
    def processor(self) -> Any:
        """Of a model that takes no images, the tokenizer."""
        return self._vision.processor if isinstance(self._vision, Vision) else self.tokenizer

    def save(self, folder: Path) -> None:
        if isinstance(self._vision, Vision):
            self._vision.save(Path(folder))
        else:
            self.tokenizer.save_pretrained(folder)

    def _chats(self, row: Row, kind: Kind) -> list[RenderedChat]:
        if row.images:
            self._vision_for(row)
        exchanges = _about(row, _EXCHANGES[kind], row)
        chats = [_about(row, self.template.write, exchange, row, self._corrections) for exchange in exchanges]
        if chats[0].prompt != chats[-1].prompt:
            raise UserError(f"{row.origin}: 'chosen' and 'rejected' follow different prompts. Give both the same one.")
        return chats

    def _estimate(self, chats: Sequence[RenderedChat], limit: int) -> Estimate | None:
        """A cut changes only the tokens around it, so pieces with twice the limit cannot be a row that fits."""
        for text in (chat.text for chat in chats):
            tokens = 0
            for cuts, start in enumerate(range(0, len(text) - _PIECE, _PIECE), 1):
                tokens += len(self._encode([text[start : start + _PIECE]])[0])
                if tokens > 2 * limit + self._most_per_cut * cuts:
                    return Estimate(tokens * len(text) / (start + _PIECE))
        return None

    @cached_property
    def _most_per_cut(self) -> int:
        """The longest token may fall apart into its bytes, on both sides."""
        return 2 * max(len(token.encode()) for token in self.tokenizer.get_vocab())

    def _vision_for(self, row: Row) -> Vision:
        if isinstance(self._vision, str):
            raise UserError(f"{row.origin}: the row has images, but {self._vision}")
        return self._vision

    def _image_tokens(self, row: Row) -> int:
        return sum(_about(row, self._vision_for(row).added_tokens, image_ref) for image_ref in row.images)

    def _prompt(self, chat: RenderedChat, row: Row) -> Prompt:
        if row.images:
            ids, vision = _about(row, self._vision_for(row).encode, chat.prompt, row.images)
            return Prompt(ids, chat.prompt, vision, row)
        text = chat.prompt if chat.templated else self._bos + chat.prompt.removeprefix(self._bos)
        return Prompt(torch.tensor(self._prompt_ids([chat])[0], dtype=torch.int64), text, row=row)

    def _reply(self, prompt: Prompt, chat: RenderedChat) -> Rollout:
        (segments,) = self._segment_ids([chat])
        trained = [segment.trained for segment, ids in zip(chat.segments, segments, strict=True) for _ in ids]
        ids = torch.tensor([token for ids in segments for token in ids], dtype=torch.int64)
        return Rollout(prompt, ids, trained=torch.tensor(trained, dtype=torch.bool))

    def _prompt_ids(self, chats: Sequence[RenderedChat]) -> list[list[int]]:
        """A template writes the start token itself. Plain text gets the tokenizer's, unless it has it already."""
        bos = [self.tokenizer.bos_token_id] if self._bos else []
        texts = [chat.prompt if chat.templated else chat.prompt.removeprefix(self._bos) for chat in chats]
        return [ids if chat.templated else bos + ids for chat, ids in zip(chats, self._encode(texts), strict=True)]

    def _segment_ids(self, chats: Sequence[RenderedChat]) -> list[list[list[int]]]:
        """Each segment is encoded behind the one before it, as some tokenizers put a space before a text's start."""
        befores, texts = [], []
        for chat in chats:
            before = chat.prompt
            for segment in chat.segments:
                befores.append(before)
                texts.append(segment.text if before else segment.text.removeprefix(self._bos))
                before = segment.text
        continuations = iter(self._continuations(befores, texts))
        return [[next(continuations) for _ in chat.segments] for chat in chats]

    def _continuations(self, befores: list[str], texts: list[str]) -> list[list[int]]:
        heads = self._encode(befores)
        wholes = self._encode([before + text for before, text in zip(befores, texts, strict=True)])
        # Where a token would span the join, the text starts afresh, as it does when the model writes it.
        return [
            whole[len(head) :]
            if whole[: len(head)] == head
            else self._continuations(["" if before == "\n" else "\n"], [text])[0]
            for before, text, head, whole in zip(befores, texts, heads, wholes, strict=True)
        ]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None or backend.truncation or backend.padding:
            return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _about(row: Row, function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except RowRefused:
        raise
    except UserError as error:
        raise UserError(f"{row.origin}: {error}") from error


def tokens_of(model: PretrainedConfig) -> dict[str, int]:
    return dict(_load_config_and_tokenizer(model)[1].get_vocab())


def _load_config_and_tokenizer(model: PretrainedConfig) -> tuple[Any, Any]:
    trust = {"trust_remote_code": model.trust_remote_code}
    folder = local_copy(model)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **trust)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **trust)
    except Exception as error:  # from JSON, the tokenizers library and a model's own code
        raise UserError(
            f"The model {model.path} cannot be loaded ({str(error).replace(folder, model.path)}). "
            "Give a hub id or a folder with config.json and a tokenizer."
        ) from error
    if len(tokenizer) <= len(tokenizer.get_added_vocab()):  # what is built when the files are missing
        raise UserError(f"The model {model.path} has no tokenizer. Copy the base model's tokenizer files into it.")
    tokenizer.name_or_path = model.path
    return config, tokenizer


def _load_vision(model: PretrainedConfig, config: Any, tokenizer: Any) -> Vision | str:
    """A model whose processor cannot be loaded can still be trained on text."""
    reason = f"{model.path} is a text-only model. Use a vision-language model."
    if getattr(config, "vision_config", None) is not None:
        try:
            return Vision.load(model, config, tokenizer)
        except UserError:
            raise
        except Exception as error:
            cause = str(error).replace(local_copy(model), model.path)
            reason = f"the processor of {model.path} cannot be loaded ({cause}). Add its files, or what it needs."
    if model.processor_kwargs:
        raise UserError(f"processor_kwargs is set, but {reason}")
    return reason
