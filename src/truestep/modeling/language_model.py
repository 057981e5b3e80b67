"""A `transformers` model, with our attention and head wherever they reproduce its own forward."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.errors import UserError
from truestep.launch.devices import appetite, send
from truestep.modeling import attention
from truestep.modeling.head import Head, Logits, OwnHead
from truestep.modeling.vision import ImageEncoder, ImageFeatures, has_multi_axis_positions
from truestep.modeling.vocabulary import IMPOSSIBLE, Vocabulary


@dataclass
class Features:
    """The fast paths that passed their comparison with the model's own forward."""

    shared_prompts: bool = False
    support_head: bool = False
    chunked_head: bool = True
    cached_decoding: bool = False


class LanguageModel:
    def __init__(self, module: Any, tokenizer: Any, adapter: Any = None) -> None:
        self.module = module.eval()  # and it stays so: dropout is always off
        self.tokenizer = tokenizer
        self.adapter = adapter  # the PeftModel around `module`, with LoRA
        self.vocabulary = Vocabulary.of(module, tokenizer)
        self.images = ImageEncoder(module)
        self.features = Features()
        self.declined: dict[str, str] = {}  # why, by feature
        self.head: Head = OwnHead(self.own_logits)
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self._own_attention = module.config.get_text_config()._attn_implementation
        self._output_layer = module.get_output_embeddings()
        self._multi_axis = has_multi_axis_positions(module)

    def share_prompts(self, on: bool) -> None:
        # Set on the decoder's config alone, so that a vision tower keeps its own attention.
        self.module.config.get_text_config()._attn_implementation_internal = (
            attention.NAME if on else self._own_attention
        )
        self.features.shared_prompts = on

    def forward(
        self, ids: Tensor, positions: Tensor | None = None, images: ImageFeatures | None = None, **inputs: Any
    ) -> tuple[Tensor, Any]:
        """ids [B, N], positions [A, B, N] -> what the head would be given, [B, N, H], and the model's output."""
        captured: list[Tensor] = []

        def capture(hidden: Tensor) -> Tensor:
            captured.append(hidden)
            return hidden[..., :0, :]

        if positions is not None:
            inputs["position_ids"] = send(positions if self._multi_axis else positions[0], self.device)
        with self._head_input(capture), self.images.given(images) as pixels:
            output = self.module(input_ids=send(ids, self.device), **({"use_cache": False} | pixels | inputs))
        if len(captured) != 1:
            raise UserError(
                f"{type(self.module).__name__} does not end in one output layer. Use a causal language model."
            )
        return captured[0], output

    def own_logits(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, V] by the model's own code: a forward of one token, whose head is given `hidden` instead."""
        layout = {"truestep_layout": attention.Packed([[1]])} if self.features.shared_prompts else {}
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self._head_input(lambda _: hidden[None]):
            return self.module(input_ids=token, use_cache=False, **layout).logits[0]

    def logits(self, temperature: float) -> Logits:
        """The logits over the vocabulary that sampler, trainer and teacher all mean: cut, tempered and banned."""
        rows = self.head.rows(slice(self.vocabulary.size))
        banned = torch.tensor(self.vocabulary.banned, dtype=torch.long, device=self.device)

        def logits(hidden: Tensor) -> Tensor:
            result = rows(hidden) if temperature == 1 else rows(hidden) / temperature
            return result.index_fill(1, banned, IMPOSSIBLE) if len(banned) else result

        return logits

    def tokens_per_chunk(self, rows: int) -> int:
        return max(1, appetite(self.device).logits_per_chunk // rows)

    @contextlib.contextmanager
    def _head_input(self, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
        with self._output_layer.register_forward_pre_hook(lambda _, args: (replace(args[0]), *args[1:])):
            yield
