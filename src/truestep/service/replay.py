"""Remembers the distribution that each token was drawn from, since Tinker's protocol cannot carry it."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128

from truestep.records import Rollout, SampledFrom
from truestep.service.images import marked_ids

BYTES_PER_TOKEN = 300  # of the key, the record and the table, beside the support's ids


class ReplayMemory:
    """One tenant's. When it is full, it forgets the tokens that were sampled or replayed longest ago."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tokens: OrderedDict[bytes, SampledFrom] = OrderedDict()
        self._lock = threading.Lock()  # vLLM's samples come on a thread of their own
        self.bytes = 0

    def remember(self, rollout: Rollout, temperature: float) -> None:
        inputs = torch.cat([marked_ids(rollout.prompt), rollout.ids[:-1]])
        with self._lock:
            for key, support in zip(_keys(inputs, rollout.ids, rollout.logprobs), _supports_of(rollout), strict=True):
                self._forget(key)
                self._tokens[key] = SampledFrom(temperature, support)
                self.bytes += BYTES_PER_TOKEN + len(support)
                while self.bytes > self._max_bytes:
                    self._forget(next(iter(self._tokens)))

    def recall(self, inputs: Tensor, targets: Tensor, logprobs: Tensor) -> list[SampledFrom | None]:
        """All [N]. A position matches if its target was sampled after the same tokens, with that very log-prob."""
        found = []
        with self._lock:
            for key in _keys(inputs, targets, logprobs):
                found.append(drawn := self._tokens.get(key))
                if drawn:
                    self._tokens.move_to_end(key)
        return found

    def _forget(self, key: bytes) -> None:
        if drawn := self._tokens.pop(key, None):
            self.bytes -= BYTES_PER_TOKEN + len(drawn.support)


def _supports_of(rollout: Rollout) -> list[bytes]:
    if rollout.support is None:
        return [b""] * len(rollout.ids)
    return [ids.tobytes() for ids in np.split(rollout.support.ids.numpy(), rollout.support.offsets[1:-1].numpy())]


def _keys(inputs: Tensor, targets: Tensor, logprobs: Tensor) -> Iterator[bytes]:
    """One for each of the last positions of `inputs`, as many as there are targets."""
    skipped = len(inputs) - len(targets)
    past = xxh3_128(inputs[:skipped].int().numpy().tobytes())
    as_sent = (logprobs.float() + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
    for token, outcome in zip(
        _rows(inputs[skipped:].int()), _rows(torch.stack([targets.int(), as_sent], 1)), strict=True
    ):
        past.update(token)
        whole = past.copy()
        whole.update(outcome)
        yield whole.digest()


def _rows(tensor: Tensor) -> Iterable[bytes]:
    data = tensor.numpy().tobytes()
    width = len(data) // len(tensor)
    return (data[start : start + width] for start in range(0, len(data), width))
