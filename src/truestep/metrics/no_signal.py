"""Why rewards teach nothing, in the words that the log and the report share."""

import math
from collections.abc import Mapping
from typing import Any

from truestep.metrics.history import number

Constants = Mapping[str, float]
"""By name, the one score that a reward has given to every sample."""


class ConstantRewards:
    """Follows a run's steps, and remembers which rewards have never varied."""

    def __init__(self) -> None:
        self._scores: dict[str, float | None] = {}  # None: it has varied

    def add(self, metrics: Mapping[str, Any]) -> None:
        for key, value in metrics.items():
            if key.startswith("reward_mean/") and (mean := number(value)) is not None:
                name = key.removeprefix("reward_mean/")
                first = self._scores.setdefault(name, mean)
                spread = number(metrics.get(f"reward_std/{name}")) or 0
                if first is None or not math.isclose(mean, first, rel_tol=1e-12) or spread > 1e-12 * abs(mean):
                    self._scores[name] = None

    @property
    def names(self) -> set[str]:
        """Of all rewards that have scored a sample."""
        return set(self._scores)

    @property
    def constants(self) -> Constants:
        return {name: score for name, score in self._scores.items() if score is not None}


def is_unscored(metrics: Mapping[str, float]) -> bool:
    return "unscored" in metrics and "reward_mean" not in metrics


def never_applied(name: str, when: str) -> str:
    return (
        f"The reward '{name}' gave None to every sample {when}, so it had no effect. Check that it returns its score, "
        "and that the rows have the references that it needs."
    )


def named(constants: Constants) -> str:
    each = [f"the reward '{name}' gave {score:.4g} to every sample" for name, score in constants.items()]
    return ", and ".join(each)


def why_constant(constants: Constants, metrics: Mapping[str, float]) -> str:
    """A score above 0 was earned or given away, so neither easier rows nor more tokens would help."""
    is_cut_off = metrics.get("truncated_share") == 1
    if max(constants.values()) > 0:
        aside = " If it scores their length: every completion was cut off." if is_cut_off else ""
        return f"{named(constants)}. A constant teaches nothing: check that it can tell completions apart.{aside}"
    aside = " Every completion was cut off. Raise rollout.max_new_tokens." if is_cut_off else ""
    return f"{named(constants)}. Either the reward never fires, or the task is too hard.{aside}"


def why_no_signal(metrics: Mapping[str, float], constants: Constants, are_all: bool = False) -> str:
    """`are_all`: no other reward is trained on."""
    if constants:
        others = "" if are_all else f" As for the other rewards, {why_no_signal(metrics, {})}"
        return why_constant(constants, metrics) + others
    if metrics.get("failed_episode_share") == 1:
        return "every episode failed. See the warning about the environment."
    if is_unscored(metrics):
        return "no reward applied to any sample. Check that the rewards fit the data."
    if (reward := metrics.get("reward_mean")) is None or metrics.get("truncated_share") == 1:
        return (
            "every completion was cut off, and no group had a signal. Raise rollout.max_new_tokens; if that is not the "
            "cause, the task is too easy or too hard."
        )
    if reward <= 0:
        return f"each group's rewards were equal, at {reward:.3g}. The task is too hard, or the reward never fires."
    return (
        f"each group's rewards were equal, at {reward:.3g} on average. The prompts are too easy or too hard, or the "
        "samples too alike: use other data, a higher rollout.temperature or more rollout.samples_per_prompt."
    )
