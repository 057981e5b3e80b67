"""What an engine's passes give. It stays on the device until all have been launched, so that no pass waits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from truestep.launch.devices import fetch
from truestep.records import Scores


class Results:
    def __init__(self) -> None:
        self._losses: list[Tensor] = []
        self._scores: dict[int, Scores] = {}

    def add(self, indices: Sequence[int], scores: Sequence[Scores], loss: Tensor | None = None) -> None:
        self._scores.update(zip(indices, map(Scores.detach, scores), strict=True))
        self._losses += [] if loss is None else [loss.detach()]

    def read(self) -> tuple[float, dict[int, Scores]]:
        """The loss, and the scores by their examples' indices, on the CPU after one wait. None of them is a view."""
        fields = [(i, name, x) for i, one in self._scores.items() for name, x in vars(one).items() if x is not None]
        flat = [torch.cat([values.flatten() for *_, values in fields])] if fields else []
        copies = fetch([*self._losses, *flat])
        scores: dict[int, dict[str, Tensor]] = {index: {} for index in self._scores}
        parts = copies[-1].split([values.numel() for *_, values in fields]) if fields else ()
        for (index, name, values), part in zip(fields, parts, strict=True):
            scores[index][name] = part.view(values.shape).clone()
        loss = sum(value.item() for value in copies[: len(self._losses)])
        return float(loss), {index: Scores(**its) for index, its in scores.items()}
