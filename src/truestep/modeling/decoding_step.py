"""Attention in one decoding step: each row's new token reads its prompt's cache, and then its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from truestep.launch.devices import send
from truestep.modeling.attention import Style, at_least_fp32
from truestep.modeling.cpu_kernels import kernels_for


@dataclass
class LayerCache:
    """Keys are kept in fp32, as fused kernels keep their scores: bf16 scores would widen the log-prob gap."""

    prompt_keys: Tensor  # [G, heads, P, D]
    prompt_values: Tensor
    keys: Tensor  # [R, heads, T, D]
    values: Tensor


class DecodingStep:
    """A prompt's rows meet its keys in one product, so those are read once."""

    def __init__(self, layers: list[LayerCache], rows: Tensor, seats: int) -> None:
        """rows [R, 5], on the CPU: each one's slot, seat, prompt length, own length and next position."""
        device = layers[0].keys.device
        last_slot, _, self._prompt_width, longest, _ = rows.amax(0).tolist()
        self._slots, self._seats, self._own_width = last_slot + 1, seats, longest + 1
        self._slot, self._seat, prompt_length, self._length, _ = send(rows, device).T
        self._row = torch.arange(len(rows), device=device)
        self._layers = iter(layers)
        self._kernels = kernels_for(*(cache for layer in layers for cache in vars(layer).values()))
        self._places = rows[:, [0, 2, 3]].contiguous()
        # How far back each cached token lies: first the prompt's, then the row's own. Negative where there is none.
        to_prompt_end = prompt_length[:, None] - torch.arange(self._prompt_width, device=device)
        in_prompt = torch.where(to_prompt_end > 0, to_prompt_end + self._length[:, None], -1)
        in_own = self._length[:, None] - torch.arange(self._own_width, device=device)
        self._distance = torch.cat([in_prompt, in_own], dim=1)[:, None, None]  # [R, 1, 1, P + T]
        self._biases: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, style: Style) -> Tensor:
        layer = next(self._layers)
        is_plain = style.softcap is None and key.shape == value.shape and query.dtype == key.dtype == torch.float32
        if self._kernels and is_plain:
            caches = layer.prompt_keys, layer.prompt_values, layer.keys, layer.values
            return self._kernels.attend((query, key, value), caches, self._places, style.scale, style.window)
        layer.keys[self._row, :, self._length] = at_least_fp32(key[:, :, 0])
        layer.values[self._row, :, self._length] = value[:, :, 0]
        query = at_least_fp32(query[:, :, 0]).unflatten(1, (key.shape[1], -1)) * style.scale  # [R, kv heads, group, D]
        scores = style.cap(self._scores(query, layer)) + self._bias(style.window)
        on_prompt, on_own = scores.softmax(3).to(value.dtype).split([self._prompt_width, self._own_width], dim=3)
        return self._mix(on_prompt, on_own, layer).flatten(1, 2)[:, None]

    def _scores(self, query: Tensor, layer: LayerCache) -> Tensor:
        """-> [R, heads, group, P + T]"""
        on_prompt = self._by_prompt(query, layer.prompt_keys[: self._slots, :, : self._prompt_width].mT)
        return torch.cat([on_prompt, query @ layer.keys[: len(query), :, : self._own_width].mT], dim=3)

    def _mix(self, on_prompt: Tensor, on_own: Tensor, layer: LayerCache) -> Tensor:
        """-> [R, heads, group, D]"""
        output = self._by_prompt(on_prompt, layer.prompt_values[: self._slots, :, : self._prompt_width])
        return output.add_(on_own @ layer.values[: len(on_own), :, : self._own_width])

    def _by_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """[R, heads, group, X] times each row's own prompt's [G, heads, X, Y] -> [R, heads, group, Y]"""
        seated = left.new_zeros(self._slots, left.shape[1], self._seats, *left.shape[2:])
        seated[self._slot, :, self._seat] = left
        return (seated.flatten(2, 3) @ right).unflatten(2, (self._seats, -1))[self._slot, :, self._seat]

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            hidden = (self._distance < 0) | (self._distance >= window) if window else self._distance < 0
            self._biases[window] = torch.where(hidden, -torch.inf, 0.0)
        return self._biases[window]
