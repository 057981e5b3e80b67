"""One step. Every rank runs it."""

from truestep.records import Group
from truestep.training.components import Components


class Hooks:
    """What goes on around a step: stopping, saving, timing and display."""

    def phase(self, name: str) -> None: ...

    def before_update(self) -> None:
        """Each time that the weights are about to change."""

    def after_update(self, step: int, groups: list[Group], metrics: dict[str, float]) -> None:
        """The step is whole now, so a server that then fails to take the weights loses nothing."""


def on_policy_step(parts: Components, step: int, hooks: Hooks) -> None:
    hooks.phase("sampling")
    rows = parts.data.take(parts.recipe.rollout.prompts_per_step)
    groups = parts.rollouts.generate(rows, step)

    hooks.phase("scoring")
    groups = parts.rollouts.score(groups, step)
    groups = parts.rollouts.resample(groups, step, hooks.phase)  # dynamic sampling, if it is on
    groups = parts.teacher.score(groups) if parts.teacher else groups
    groups = parts.critic.score(groups) if parts.critic else groups
    groups = parts.kl_penalty.score(groups) if parts.kl_penalty else groups
    groups = parts.algorithm.advantages(groups)

    hooks.phase("updating")
    metrics = parts.update(groups, step, hooks.before_update)
    hooks.after_update(step, groups, metrics)

    hooks.phase("syncing")
    parts.sampler.load_weights(parts.engine.weights(), version=step)


def supervised_step(parts: Components, step: int, hooks: Hooks) -> None:
    hooks.phase("rendering")
    groups = parts.render(parts.data.take(parts.recipe.rollout.prompts_per_step))

    hooks.phase("updating")
    metrics = parts.update(groups, step, hooks.before_update)
    hooks.after_update(step, groups, metrics)
