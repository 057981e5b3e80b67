"""Which ids can be drawn, and which end a completion."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from truestep.system.devices import send

# The logit of what cannot happen. Its probability is exactly 0 as with -inf, but 0 times it is not NaN.
IMPOSSIBLE = -1e30

_PLACEHOLDERS = ("image_token_id", "video_token_id", "image_token_index", "video_token_index", "audio_token_id")


@dataclass(frozen=True)
class SpecialIds:
    banned: Tensor
    ends: Tensor


@dataclass(frozen=True)
class Vocabulary:
    size: int  # the head's rows past this are padding
    banned: tuple[int, ...]  # ids below `size` that have no token, or that stand for an image
    end_ids: tuple[int, ...]  # the tokenizer's own first
    pools_ends: bool = False  # comparisons with a teacher treat all end ids as one
    _on_device: dict[torch.device, SpecialIds] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, module: Any, tokenizer: Any) -> "Vocabulary":
        known = set(tokenizer.get_vocab().values())
        rows = module.get_output_embeddings().weight.shape[0]
        size = min(max(known) + 1, rows if rows > 1 else module.get_input_embeddings().weight.shape[0])  # 1: a critic
        placeholders = {getattr(module.config, name, None) for name in _PLACEHOLDERS}
        banned = tuple(i for i in range(size) if i not in known or i in placeholders)
        end_ids: list[int] = []
        for source in (tokenizer, getattr(module, "generation_config", None), module.config.get_text_config()):
            ids = getattr(source, "eos_token_id", None)
            end_ids += [ids] if isinstance(ids, int) else ids or []
        return cls(size, banned, tuple(i for i in dict.fromkeys(end_ids) if i < size and i not in banned))

    def shared_with(self, teachers: Sequence["Vocabulary"]) -> "Vocabulary":
        """One vocabulary for a student and its teachers, which agree on every token's id."""
        everyone = [self, *teachers]
        size = min(one.size for one in everyone)
        return replace(
            self,
            size=size,
            banned=tuple(sorted({i for one in everyone for i in one.banned if i < size})),
            end_ids=tuple(dict.fromkeys(i for one in everyone for i in one.end_ids)),
            pools_ends=len({(one.end_ids[:1], frozenset(one.end_ids)) for one in everyone}) > 1,
        )

    def on(self, device: torch.device) -> SpecialIds:
        if device not in self._on_device:
            with torch.inference_mode(False):  # the trainer uses what the sampler has sent
                ids = (send(torch.tensor(x, dtype=torch.long), device) for x in (self.banned, self.end_ids))
                self._on_device[device] = SpecialIds(*ids)
        return self._on_device[device]

    def pool_logprobs(self, logprobs: Tensor) -> Tensor:
        """[N, V] -> [N, V], where the first end id has the probability of ending at all."""
        if not self.pools_ends:
            return logprobs
        ends = self.on(logprobs.device).ends
        ending = logprobs.index_select(1, ends).logsumexp(1, keepdim=True)
        return logprobs.index_copy(1, ends, torch.nn.functional.pad(ending, (0, len(ends) - 1), value=IMPOSSIBLE))

    def pool_ids(self, ids: Tensor) -> Tensor:
        if not self.pools_ends:
            return ids
        return ids.masked_fill((ids[..., None] == self.on(ids.device).ends).any(-1), self.end_ids[0])
