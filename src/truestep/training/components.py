"""What a step is made of. `train` runs on the very record that `build` returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from truestep.algorithms.interface import Algorithm
from truestep.algorithms.policy import OnPolicy
from truestep.data.config import DataConfig
from truestep.data.load import load_data
from truestep.data.order import DataIterator
from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.interfaces import Engine, Sampler
from truestep.models.language_model import LanguageModel
from truestep.recipes.recipe import Recipe
from truestep.records import Group, Prompt, Rollout, Row, numbered
from truestep.rollouts.generation import Rollouts, completion_text
from truestep.rollouts.reporting import Reporter
from truestep.runs.checkpoints import is_run, list_checkpoints
from truestep.runs.fingerprints import model_fingerprint
from truestep.runs.folder import RunFolder
from truestep.runs.origin import START, StartingModel, keep_origin
from truestep.runs.shared import SharedFolder
from truestep.system.devices import dtype_name
from truestep.system.disk import staged_in_new_folder
from truestep.system.ranks import Ranks
from truestep.teachers.routing import RoutedTeachers
from truestep.training.checkpointing import Checkpoints
from truestep.training.checks.plan import Plan
from truestep.training.export import export_weights
from truestep.training.update import Learner


@dataclass(frozen=True)
class RunInputs:
    """Asked for when a step first needs them, so that `build` itself reads no data and writes nothing."""

    given: Recipe  # with the models' paths as the user gave them
    plan: Callable[[], Plan]
    folder: Callable[[Plan], SharedFolder] | None = None
    scratch: Path | None = None  # for the servers' files


@dataclass
class Components:
    recipe: Recipe
    renderer: Renderer
    model: LanguageModel  # beside a sharded engine, a copy
    sampler: Sampler
    engine: Engine
    algorithm: Algorithm
    teacher: RoutedTeachers | None
    device: torch.device  # the engine's, and its dtype of computation
    dtype: torch.dtype
    ranks: Ranks
    run: RunInputs
    resources: ExitStack

    @cached_property
    def plan(self) -> Plan:
        return self.run.plan()

    @cached_property
    def data(self) -> DataIterator:
        return DataIterator(self.plan.data.train, self.recipe.seed, self.recipe.data.shuffle)

    @cached_property
    def rollouts(self) -> Rollouts:
        if not isinstance(self.algorithm, OnPolicy):
            raise UserError(f"{self.recipe.algorithm.name} samples nothing. Use `parts.render(rows)` for its groups.")
        # Nothing in it may refer to `self`, or the weights would stay in memory until a garbage collection.
        recipe, vocabulary, ranks, renderer = self.recipe, self.model.vocabulary, self.ranks, self.renderer
        drawable = vocabulary.size - len(vocabulary.banned)
        return Rollouts(
            config=recipe.rollout,
            data=self.data,
            render=lambda rows: ranks.locally(lambda: list(map(renderer.prompt, rows))),
            sampler=self.sampler,
            decode=self.text,
            scorer=self.plan.scorer,
            algorithm=self.algorithm,
            engine=self.engine,
            reporter=Reporter(recipe.log, self.tokenizer, drawable, recipe.rollout.truncates),
            total_steps=self.total_steps,
            samples_ahead=recipe.samples_ahead,
        )

    @cached_property
    def checkpoints(self) -> Checkpoints:
        assert self.run.folder
        folder = self.run.folder(self.plan)
        folder.on_main(self._describe)
        self.recipe = self.recipe.model_copy(update={"optimizer": folder.recipe.optimizer})  # the first run's schedule
        return Checkpoints(folder, self.engine, self.sampler if self.recipe.samples else None, self.data)

    @cached_property
    def _learner(self) -> Learner:
        return Learner(self.engine, self.algorithm, self.recipe.algorithm, self.ranks)

    @property
    def tokenizer(self) -> Any:
        return self.renderer.tokenizer

    def prompts(self, rows: Iterable[Mapping[str, Any]]) -> list[Prompt]:
        """Renders rows of any shape that a data file may have."""
        data = load_data(DataConfig(columns=self.recipe.data.columns), self.recipe.seed, train_rows=rows)
        return list(map(self.renderer.prompt, data.train))

    def render(self, rows: Sequence[Row]) -> list[Group]:
        """The replies that stand in the rows, for SFT and DPO."""
        return numbered(self.renderer.replies(row, self.recipe.algorithm.row_kind) for row in rows)

    @property
    def text(self) -> Callable[[Rollout], str]:
        return partial(completion_text, self.tokenizer, {*self.model.vocabulary.end_ids, *self.recipe.rollout.stop_ids})

    @property
    def total_steps(self) -> int:
        return self.recipe.steps or self.plan.total_steps

    def lr_at(self, step: int) -> float:
        return self.recipe.optimizer.lr_at(step, self.total_steps)

    def update(
        self, groups: Sequence[Group], step: int, before_update: Callable[[], object] = tuple
    ) -> dict[str, float]:
        """All of a step's updates. Returns their metrics, and the log-prob gap."""
        return self._learner.update(groups, self.lr_at(step), before_update)

    def save(self, folder: str | Path) -> None:
        """Writes a Hugging Face model with its tokenizer. With LoRA it is the adapter, if that has a lasting base."""
        self.ranks.on_main(partial(self._save, Path(folder)), self.engine.save_weights)

    def close(self) -> None:
        """Ends the servers and workers that were started for these parts. So does the end of the program."""
        self.resources.close()

    @property
    def _was_merged(self) -> bool:
        """The starting model is then a copy, which does not outlast these parts."""
        return self.recipe.model.path != self.run.given.model.path

    def _save(self, folder: Path, save_weights: Callable[[Path], None]) -> None:
        with staged_in_new_folder(folder) as staging, TemporaryDirectory(dir=staging.parent) as scratch:
            origin = StartingModel(self.recipe.model, Path(scratch, "tokenizer"), list(self.model.vocabulary.end_ids))
            origin.tokenizer.mkdir()
            self.renderer.save(origin.tokenizer)
            save_weights(Path(scratch, "weights"))
            export_weights(origin, Path(scratch, "weights"), staging, merge=self._was_merged)

    def _describe(self, folder: RunFolder) -> None:
        start, kept = Path(self.recipe.model.path), folder.path / START
        if not list_checkpoints(folder.path, "step"):
            keep_origin(folder.path, start if self._was_merged or is_run(start.parent) else None, self.renderer.save)
        elif kept.is_dir() and model_fingerprint(str(kept)) != model_fingerprint(str(start)):  # `train` loads the copy
            raise UserError(
                f"model.path: {self.run.given.model.path} has changed since {folder.path} started from it. Resume with "
                "`train`, which loads the run's own copy, or use a new output."
            )
        features, end_ids = vars(self.model.features), list(self.model.vocabulary.end_ids)
        folder.describe(features=features, device=str(self.device), dtype=dtype_name(self.dtype), end_ids=end_ids)
