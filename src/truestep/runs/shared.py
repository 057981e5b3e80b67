"""A run folder as all ranks see it. Rank 0 holds the lock, decides and writes; the others add only their shards."""

import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Self, TypeVar

from truestep.engines.config import OptimizerConfig
from truestep.errors import UserError
from truestep.recipes.recipe import Recipe
from truestep.runs.folder import RunFolder
from truestep.system.ranks import Ranks

T = TypeVar("T")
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

    def on_main(self, work: Callable[..., T], *collectives: Callable[[Path], None]) -> T:
        """Runs `work(folder, *collectives)` on rank 0, as `Ranks.on_main` does. All ranks get its result."""
        return self._ranks.on_main(lambda *everywhere: work(self._folder, *everywhere), *collectives)

    def _await(self, file: Path) -> None:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not file.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"output: rank {self._ranks.rank} cannot see {self.path}, and every rank writes its part of a "
                    "checkpoint there. Use a folder that all nodes share."
                )
            time.sleep(1)
