"""A run folder as all ranks see it. Rank 0 holds the lock, decides and writes; the others add only their shards."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from truestep.engines.config import OptimizerConfig
from truestep.errors import UserError
from truestep.recipes.recipe import Recipe
from truestep.runs.folder import RunFolder
from truestep.system.ranks import Ranks

T = TypeVar("T")
OnFolder = Callable[[Path], None]

_SECONDS_TO_APPEAR = 90  # NFS remembers for up to a minute that a file was missing


class SharedFolder:
    def __init__(
        self,
        recipe: Recipe,
        fingerprints: Mapping[str, str],
        total_steps: int,
        allow_change: Collection[str],
        ranks: Ranks,
    ) -> None:
        def open_folder() -> tuple[Path, OptimizerConfig, frozenset[str]]:
            self._folder = RunFolder(recipe, fingerprints, total_steps, allow_change)
            return self._folder.path, self._folder.recipe.optimizer, self._folder.changed

        self._ranks = ranks
        self.path, optimizer, self.changed = ranks.on_main(open_folder)
        self.recipe = recipe.model_copy(update={"optimizer": optimizer})  # with the schedule's length fixed

    def __enter__(self) -> Self:
        try:
            self._ranks.each(lambda: self._await(self.path / "run.json"))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._ranks.is_main:
            self._folder.__exit__()

    def ask(self, work: Callable[[RunFolder], T]) -> T:
        """Runs `work` on rank 0, and gives all ranks its result."""
        return self._ranks.on_main(lambda: work(self._folder))

    def restore(self, load: OnFolder) -> dict[str, Any] | None:
        return self._ranks.on_main(lambda everywhere: self._folder.restore(everywhere), load)

    def save_checkpoint(self, state: Mapping[str, Any], write_weights: OnFolder, write_optimizer: OnFolder) -> None:
        self._ranks.on_main(
            lambda *writers: self._folder.save_checkpoint(state, *writers), write_weights, write_optimizer
        )

    def save_if_best(self, step: int, score: float, write_weights: OnFolder) -> None:
        self._ranks.on_main(lambda everywhere: self._folder.save_if_best(step, score, everywhere), write_weights)

    def write_metrics(self, line: Mapping[str, Any]) -> None:
        self.ask(lambda folder: folder.write_metrics(line))

    def write_samples(self, step: int, lines: Sequence[Mapping[str, Any]], eval_set: str | None = None) -> None:
        self.ask(lambda folder: folder.write_samples(step, lines, eval_set))

    def checkpoint_due(self, step: int) -> bool:
        return self.ask(lambda folder: folder.checkpoint_due(step))

    def score_era(self, step: int) -> int:
        return self.ask(lambda folder: folder.score_era(step))

    def _await(self, file: Path) -> None:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not file.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"output: rank {self._ranks.rank} cannot see {self.path}, and every rank writes its part of a "
                    "checkpoint there. Use a folder that all nodes share."
                )
            time.sleep(1)
