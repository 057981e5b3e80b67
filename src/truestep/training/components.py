"""What a step is made of. `train` runs on the very record that `build` returns."""

import filecmp
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from truestep.algorithms.config import PolicyConfig
from truestep.algorithms.interface import Algorithm
from truestep.data.config import DataConfig
from truestep.data.load import load_data
from truestep.data.order import DataIterator
from truestep.data.render import Renderer
from truestep.environments.dialect import Dialect
from truestep.environments.player import Player
from truestep.errors import UserError
from truestep.interfaces import Engine, Sampler
from truestep.messages import show_logs
from truestep.models.ends import check_end_can_be_learnt
from truestep.models.language_model import LanguageModel
from truestep.recipes.load import recipe_values
from truestep.recipes.recipe import Recipe
from truestep.records import Group, Prompt, Rollout, Row
from truestep.rollouts.ahead import Ahead, Horizon
from truestep.rollouts.completions import Completions
from truestep.rollouts.generation import Rollouts
from truestep.rollouts.reporting import Reporter
from truestep.rollouts.texts import CompletionTexts
from truestep.runs.checkpoints import list_checkpoints
from truestep.runs.folder import RunFolder
from truestep.runs.origin import START, TOKENIZER, StartingModel, is_in_run, keep_origin
from truestep.runs.shared import SharedFolder
from truestep.system.devices import dtype_name
from truestep.system.disk import staged_folder, staged_in_new_folder
from truestep.system.ranks import Ranks
from truestep.teachers.routing import RoutedTeachers
from truestep.training.checkpointing import Checkpoints
from truestep.training.checks.plan import Plan
from truestep.training.checks.resources import shortest_context
from truestep.training.critic import Critic
from truestep.training.export import export_weights
from truestep.training.history import Example, History
from truestep.training.kl_penalty import KlPenalty
from truestep.training.teachers import MovingAverage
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
    critic: Critic | None = None
    _averages: Mapping[str, MovingAverage] = field(default_factory=dict)
    _checked_ends: set[int] = field(default_factory=set)

    @cached_property
    def plan(self) -> Plan:
        return self.run.plan()

    @cached_property
    def data(self) -> DataIterator:
        return DataIterator(self.plan.data.train, self.recipe.seed, self.recipe.data.shuffle, ranks=self.ranks)

    @cached_property
    def rollouts(self) -> Rollouts:
        # Nothing in it may refer to `self`, or the weights would stay in memory until a garbage collection.
        recipe, vocabulary, ranks, renderer = self.recipe, self.model.vocabulary, self.ranks, self.renderer
        drawable = vocabulary.size - len(vocabulary.banned)
        player = None
        if environment := self.plan.environment:
            player = Player(
                environment, Dialect(renderer, vocabulary.end_ids), self.sampler, shortest_context(recipe), ranks
            )
        ahead = None
        if staleness := recipe.sampler.max_staleness:
            is_apart = bool(recipe.vllm_sampler and not recipe.vllm_sampler.colocate)
            horizon, plays = Horizon(staleness, self.total_steps, is_apart), player or Completions(renderer.prompt)
            ahead = Ahead(horizon, recipe.rollout, self.data, self.sampler, plays, ranks)
            self.resources.callback(ahead.close)
        return Rollouts(
            config=recipe.rollout,
            data=self.data,
            render=lambda rows: ranks.locally(lambda: list(map(renderer.prompt, rows))),
            sampler=self.sampler,
            decode=self.text,
            scorer=self.plan.scorer,
            algorithm=self.algorithm,
            engine=self.engine,
            reporter=Reporter(recipe.log, self.tokenizer, drawable, recipe.rollout.truncates, ranks),
            total_steps=self.total_steps,
            ahead=ahead,
            player=player,
            ranks=ranks,
        )

    @cached_property
    def checkpoints(self) -> Checkpoints:
        assert self.run.folder
        folder = self.run.folder(self.plan)
        folder.on_main(self._describe)
        self.recipe = self.recipe.model_copy(update={"optimizer": folder.recipe.optimizer})  # the first run's schedule
        companions = {"critic": self.critic, "kl_penalty": self.kl_penalty, **self._averages}
        present = {name: companion for name, companion in companions.items() if companion}
        return Checkpoints(folder, self.engine, self.sampler if self.recipe.samples else None, self.data, present)

    @cached_property
    def kl_penalty(self) -> KlPenalty | None:
        config = self.recipe.algorithm
        if isinstance(config, PolicyConfig) and config.reward_kl_coef:
            return KlPenalty(self._learner, config, self.ranks)
        return None

    @cached_property
    def _learner(self) -> Learner:
        return Learner(self.engine, self.algorithm, self.recipe.algorithm, self.ranks)

    @property
    def tokenizer(self) -> Any:
        return self.renderer.tokenizer

    @property
    def reward_weights(self) -> dict[str, float]:
        """By the names that metrics give the rewards."""
        return self.plan.scorer.weights

    def prompts(self, rows: Iterable[Mapping[str, Any]]) -> list[Prompt]:
        """Renders rows of any shape that a data file may have."""
        config = DataConfig(**self.recipe.data.model_dump(include={"columns", "prompt", "reading_version"}))
        data = load_data(config, self.recipe.seed, train_rows=rows)
        return list(map(self.renderer.prompt, data.train))

    def render(self, rows: Sequence[Row]) -> list[Group]:
        """The replies that stand in the rows, for SFT and DPO."""
        return self.ranks.together(partial(self._render, rows))

    def _render(self, rows: Sequence[Row]) -> list[Group]:
        replies = zip(
            self.ranks.places(),
            (self.renderer.replies(row, self.recipe.algorithm.row_kind) for row in rows),
            strict=False,
        )
        groups = [[replace(rollout, group=place) for rollout in group] for place, group in replies]
        if self.recipe.model.lora:
            ends = {end for group in groups for end in group[0].ids[-1:].tolist()} & {*self.model.vocabulary.end_ids}
            for end in ends - self._checked_ends:
                check_end_can_be_learnt(end, self.model, self.recipe.model)
            self._checked_ends |= ends
        return groups

    @cached_property
    def text(self) -> Callable[[Rollout], str]:
        recipe, ends = self.recipe, self.model.vocabulary.end_ids
        is_news = recipe.data.reading_version == 1
        return CompletionTexts(
            self.tokenizer, {*ends, *recipe.rollout.stop_ids}, recipe.scoring.special_tokens, is_news
        )

    @property
    def total_steps(self) -> int:
        return self.recipe.steps or self.plan.total_steps

    def lr_at(self, step: int) -> float:
        return self.recipe.optimizer.lr_at(self.critic.policys_step(step) if self.critic else step, self.total_steps)

    def update(
        self, groups: Sequence[Group], step: int, before_update: Callable[[], object] = tuple
    ) -> dict[str, float]:
        """All of a step's updates, a critic's first. Returns their metrics, and the log-prob gap."""
        critic = self.critic
        others = critic.update(groups, step, before_update) if critic else {}
        others |= self.kl_penalty.metrics if self.kl_penalty else {}
        metrics = self._learner.update(
            groups, self.lr_at(step), before_update, bool(critic and critic.is_warming_up(step))
        )
        for average in self._averages.values():
            before_update()
            average.follow(self.engine.weights())
        return metrics | {name: metrics.get(name, 0) + value for name, value in others.items()}

    def save(self, folder: str | Path) -> None:
        """Writes a Hugging Face model with its tokenizer. With LoRA it is an adapter, if that has a lasting base."""
        with show_logs():
            self.ranks.on_main(partial(self._save, Path(folder)), self.engine.save_weights)

    def close(self) -> None:
        """Ends the servers and workers that were started for these parts. So does the end of the program."""
        self.resources.close()

    @property
    def _starts_from_copy(self) -> bool:
        """A merged model does not outlast these parts, and another run's may not."""
        return self.recipe.model.path != self.run.given.model.path or is_in_run(self.recipe.model.path)

    @property
    def _example(self) -> Example | None:
        rows = self.plan.data.train if "plan" in vars(self) else None  # saving must not be what reads the data
        return Example.of(rows, self.renderer, self.recipe) if rows else None

    def _save(self, folder: Path, save_weights: Callable[[Path], None]) -> None:
        with staged_in_new_folder(folder) as staging, TemporaryDirectory(dir=staging.parent) as scratch:
            end_ids = list(self.model.vocabulary.end_ids)
            origin = StartingModel(self.recipe.model, Path(scratch, "tokenizer"), end_ids, self._starts_from_copy)
            origin.tokenizer.mkdir()
            self.renderer.save(origin.tokenizer)
            save_weights(Path(scratch, "weights"))
            history = History.after(origin.model.path, recipe_values(self.run.given), None, self._example)
            export_weights(origin, Path(scratch, "weights"), history, staging)

    def _describe(self, folder: RunFolder) -> None:
        start, kept = Path(self.recipe.model.path), folder.path / START
        if not list_checkpoints(folder.path, "step"):
            keep_origin(folder.path, start if self._starts_from_copy else None, self.renderer.save)
        elif kept.is_dir() and not _have_same_weights(kept, start):  # `train` loads the copy
            raise UserError(
                f"model.path: {self.run.given.model.path} has changed since {folder.path} started from it. Resume with "
                "`train`, which loads the run's own copy, or use a new output."
            )
        elif isinstance(self.recipe.data.chat_template, str):  # it may have been allowed to change
            with staged_folder(folder.path / TOKENIZER) as staging:
                self.renderer.save(staging)
        features, end_ids = vars(self.model.features), list(self.model.vocabulary.end_ids)
        folder.describe(
            features=features,
            device=str(self.device),
            dtype=dtype_name(self.dtype),
            end_ids=end_ids,
            reward_weights=self.reward_weights,
            example=recipe_values(self._example),
        )


def _have_same_weights(model: Path, other: Path) -> bool:
    names = [file.name for file in model.glob("*.safetensors")]
    return model.resolve() == other.resolve() or filecmp.cmpfiles(model, other, names, shallow=False)[0] == names
