"""Decoding with one copy of each prompt's keys and values, which all of its completions read."""

from collections.abc import Sequence
from functools import partial
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.launch.devices import appetite
from truestep.modeling.attention import KeysAndValues, Packed, Style, at_least_fp32
from truestep.modeling.decoding_step import DecodingStep, LayerCache
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.packing import shared_opening
from truestep.modeling.vision import prompt_positions
from truestep.records import Prompt, Request

_FIRST_CAPACITY = 256  # tokens per completion; it doubles on demand, as most stop far short of a large limit


class SharedCacheDecoder:
    """Rows are completions. Each has a slot (its prompt's place in the cache) and a seat among that prompt's rows."""

    def __init__(self, model: LanguageModel, requests: Sequence[Request], max_rows: int, max_new_tokens: int) -> None:
        self._model = model
        self._max_rows = min(max_rows, sum(request.samples for request in requests))
        self._seats = min(max_rows, max(request.samples for request in requests))
        # Twice what full groups would take, since groups thin out before they end.
        self._slots = min(len(requests), self._max_rows, 2 * -(-self._max_rows // self._seats))
        self._longest_prompt = max(len(request.prompt.ids) for request in requests)
        self._max_new_tokens = max_new_tokens
        self._capacity = min(max_new_tokens, _FIRST_CAPACITY)
        self._layers: list[LayerCache] = []
        self._rows = torch.zeros(0, 5, dtype=torch.long)  # [R]: slot, seat, prompt length, own length, next position
        self._axes = 1

    def has_room(self, requests: Sequence[Request]) -> bool:
        rows = len(self._rows) + sum(request.samples for request in requests)
        return rows <= self._max_rows and len(requests) <= len(self._free_slots())

    def admit(self, requests: Sequence[Request]) -> Tensor:
        slots, budget = self._free_slots(), appetite(self._model.device).tokens_per_pass
        batches: list[dict[int, Prompt]] = [{}]
        for slot, request in zip(slots, requests, strict=False):
            if batches[-1] and sum(len(p.ids) for p in (*batches[-1].values(), request.prompt)) > budget:
                batches.append({})
            batches[-1][slot] = request.prompt
        states, next_positions = zip(*map(self._prefill, batches), strict=True)
        rows = [
            (slot, seat, len(request.prompt.ids), 0, position)
            for slot, request, position in zip(slots, requests, torch.cat(next_positions).tolist(), strict=False)
            for seat in range(request.samples)
        ]
        self._rows = torch.cat([self._rows, torch.tensor(rows)])
        return torch.cat(states)[[index for index, request in enumerate(requests) for _ in range(request.samples)]]

    def keep(self, rows: Sequence[int]) -> None:
        self._rows = self._rows[list(rows)]
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        if moves:
            targets, sources = torch.tensor(moves, device=self._model.device).T
            used = int(self._rows[:, 3].max())
            for layer in self._layers:
                for cache in (layer.keys, layer.values):
                    cache[targets, :, :used] = cache[sources, :, :used]

    def advance(self, ids: Tensor) -> Tensor:
        if int(self._rows[:, 3].max()) == self._capacity:
            self._grow()
        layout = DecodingStep(self._layers, self._rows, self._seats)
        positions = self._rows[:, 4, None].expand(self._axes, -1, -1)
        hidden, _ = self._model.forward(ids[:, None], positions, truestep_layout=layout)
        self._rows[:, 3:] += 1
        return hidden[:, 0]

    def take_back(self, tokens: Sequence[int]) -> None:
        """Each row forgets that many of the last tokens that it was advanced by."""
        self._rows[:, 3:] -= torch.tensor(tokens)[:, None]

    def _free_slots(self) -> list[int]:
        return sorted(set(range(self._slots)) - set(self._rows[:, 0].tolist()))

    def _prefill(self, by_slot: dict[int, Prompt]) -> tuple[Tensor, Tensor]:
        """-> each prompt's last hidden state [G, H], and the position after it [G]."""
        slots, prompts = list(by_slot), list(by_slot.values())
        ids, positions = [p.ids for p in prompts], [prompt_positions(self._model.module, p) for p in prompts]
        opening, self._axes = shared_opening(prompts), len(positions[0])

        def as_row(parts: list[Tensor]) -> Tensor:
            return torch.cat([parts[0], *(part[..., opening:] for part in parts[1:])], dim=-1).unsqueeze(-2)

        layout = Packed([[len(its)] for its in ids], opening, on_layer=partial(self._store, slots, count()))
        images = self._model.images.encode(prompts)
        hidden, _ = self._model.forward(as_row(ids), as_row(positions), images, truestep_layout=layout)
        ends = opening + torch.tensor([len(its) - opening for its in ids]).cumsum(0) - 1
        return hidden[0, ends], torch.stack([p.max() + 1 for p in positions])

    def _store(self, slots: list[int], layers: "count[int]", prompts: Sequence[KeysAndValues], _: Style) -> None:
        if (index := next(layers)) == len(self._layers):
            like = at_least_fp32(prompts[0][0]), prompts[0][1]
            shapes = [(self._slots, self._longest_prompt), (self._max_rows, self._capacity)]
            caches = [x.new_zeros(rows, x.shape[2], tokens, x.shape[3]) for rows, tokens in shapes for x in like]
            self._layers.append(LayerCache(*caches))
        layer = self._layers[index]
        for slot, (key, value) in zip(slots, prompts, strict=True):
            layer.prompt_keys[slot, :, : key.shape[1]] = key[0].transpose(0, 1)
            layer.prompt_values[slot, :, : value.shape[1]] = value[0].transpose(0, 1)

    def _grow(self) -> None:
        more = min(self._capacity, self._max_new_tokens - self._capacity)
        if not more:  # the CPU kernel would write into the next row
            raise ValueError(f"a row was advanced by more than the {self._max_new_tokens} tokens that it has room for")
        for layer in self._layers:
            layer.keys, layer.values = F.pad(layer.keys, (0, 0, 0, more)), F.pad(layer.values, (0, 0, 0, more))
        self._capacity += more
