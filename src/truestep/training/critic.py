"""PPO's critic: a second engine, which values a step's tokens and is then fitted to their returns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from truestep.algorithms.config import PpoConfig, UpdateConfig
from truestep.algorithms.ppo import ValueRegression, mean_and_variance
from truestep.data.render import Renderer
from truestep.engines.state import EngineState
from truestep.interfaces import Companion, Engine
from truestep.recipes.recipe import Recipe
from truestep.records import Group, flat, regrouped
from truestep.system.ranks import Ranks
from truestep.teachers.pairing import after_prompts
from truestep.training.update import Learner

_METRICS = {"loss": "value_loss", "grad_norm": "value_grad_norm", "value_clip_share": "value_clip_share"}


class Critic(Companion):
    def __init__(self, engine: Engine, renderer: Renderer | None, recipe: Recipe, ranks: Ranks) -> None:
        """It needs a `renderer` of its own unless it starts as the policy does."""
        algorithm, config = recipe.algorithm, recipe.critic
        assert config and isinstance(algorithm, PpoConfig)
        self.engine, self._renderer, self._config, self._ranks = engine, renderer, config, ranks
        self._settings = EngineState(engine, recipe.engine)
        self._first_step: int | None = None  # a run may gain its critic on a resume
        regression = ValueRegression(config.clip, algorithm.aggregation, recipe.rollout.max_new_tokens, ranks)
        updates = UpdateConfig(updates_per_step=algorithm.updates_per_step, epochs_per_step=algorithm.epochs_per_step)
        self._learner = Learner(engine, regression, updates, ranks)

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """With each token's value."""
        outputs = zip(flat(groups), self._learner.forward(flat(self._as_it_reads(groups))), strict=True)
        return regrouped((replace(rollout, values=output.logprobs.double()) for rollout, output in outputs), groups)

    def is_warming_up(self, step: int) -> bool:
        return step < (self._first_step or step) + self._config.warmup_steps

    def policys_step(self, step: int) -> int:
        """For its schedule, which begins with its first update."""
        return max(1, step - self._config.warmup_steps) if self._first_step in (None, 1) else step

    def update(self, groups: Sequence[Group], step: int, before_update: Callable[[], object]) -> dict[str, float]:
        self._first_step = self._first_step or step
        fitted = self._learner.fit(self._as_it_reads(groups), self._config.lr, before_update)
        metrics = {"skipped_updates": fitted["skipped_updates"]}
        if not fitted["updates"]:
            return metrics
        pairs = [
            (r.values[r.trained], r.returns[r.trained])
            for r in flat(groups)
            if r.values is not None and r.returns is not None
        ]
        mean, _ = mean_and_variance([values for values, _ in pairs], self._ranks)
        _, of_returns = mean_and_variance([returns for _, returns in pairs], self._ranks)
        _, of_errors = mean_and_variance([returns - values for values, returns in pairs], self._ranks)
        metrics |= {"value_mean": mean, "explained_variance": 1 - of_errors / (of_returns + 1e-5)}
        return metrics | {ours: fitted[name] for name, ours in _METRICS.items()}

    def state(self) -> Any:
        return [self._first_step, *self._settings.state()]

    def restore(self, state: Any) -> None:
        self._first_step, *settings = state
        self._settings.restore(*settings)

    def save(self, folder: Path) -> None:
        self.engine.save_weights(folder / "weights")
        self.engine.save_optimizer(folder / "optimizer")

    def load(self, folder: Path) -> None:
        self.engine.load(folder)

    def _as_it_reads(self, groups: Sequence[Group]) -> list[Group]:
        renderer = self._renderer
        return [after_prompts(group, renderer.reencode if renderer else None) for group in groups]
