"""Examples that stand in the data, for SFT and DPO."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from truestep.algorithms.interface import Algorithm, Group
from truestep.data.row import Row
from truestep.engines.interface import Engine
from truestep.sources.interface import Batch, Cursor, HeldOut


@dataclass(frozen=True)
class Demonstrations:
    render: Callable[[Row], Group]
    engine: Engine
    algorithm: Algorithm
    rows_per_step: int

    def collect(self, step: int, cursor: Cursor, phase: Callable[[str], None]) -> Batch:
        start = time.perf_counter()
        groups = [self.render(row) for row in cursor.take(self.rows_per_step)]
        metrics = {
            "prompt_tokens": sum(len(group[0].prompt.ids) for group in groups),
            "completion_tokens": sum(len(example.ids) for group in groups for example in group),
            "render_seconds": time.perf_counter() - start,
        }
        return Batch(groups, metrics)

    def evaluate(self, step: int, rows: Sequence[Row], first: int) -> HeldOut:
        return HeldOut(self.algorithm.held_out(self.engine, [self.render(row) for row in rows]))
