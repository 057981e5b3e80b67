"""The signs of wasted steps, for the log, which judges each step, and the report, which judges their recent means."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping

from truestep.errors import UserError

logger = logging.getLogger(__name__)

MAX_UNSCORED_STEPS = 5
_MASKED_SHARE = 0.1
_NO_SIGNAL_SHARE = 0.8  # one step has too few groups to judge by, so the log speaks only when all lack a signal
_TRUNCATED_SHARE = 0.5


class WarningSigns:
    """Warns the first time, and then ever more rarely."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self._unscored_in_a_row = 0

    def watch(self, step: int, metrics: Mapping[str, float]) -> None:
        if metrics.get("no_signal_share") == 1:
            self._warn("no signal", f"Step {step} changed nothing: {_why_no_signal(metrics)}")
        is_unscored = metrics.get("no_signal_share") == 1 and "reward_mean" not in metrics and "unscored" in metrics
        self._unscored_in_a_row = self._unscored_in_a_row + 1 if is_unscored else 0
        if self._unscored_in_a_row == MAX_UNSCORED_STEPS:
            raise UserError(
                f"No reward applied to any sample in {MAX_UNSCORED_STEPS} steps in a row: all gave None. Check that "
                "each function returns its score, and that the rows have the references that it needs."
            )
        for message in _masked(f"Step {step}", metrics):
            self._warn("masked", message)

    def _warn(self, kind: str, message: str) -> None:
        self._seen[kind] += 1
        count = self._seen[kind]
        if count.bit_count() == 1:
            logger.warning(message + (f" This has happened in {count} steps." if count > 1 else ""))


def recent_warnings(means: Mapping[str, float], learns_from_reward: bool) -> Iterator[str]:
    if learns_from_reward and (share := means.get("no_signal_share", 0)) >= _NO_SIGNAL_SHARE:
        yield f"{share:.0%} of recent groups had no signal: {_why_no_signal(means)}"
    if (share := means.get("truncated_share", 0)) > _TRUNCATED_SHARE:
        yield f"{share:.0%} of recent completions were truncated. Raise rollout.max_new_tokens, or ask for brevity."
    yield from _masked("Recent steps", means)


def _masked(when: str, metrics: Mapping[str, float]) -> Iterator[str]:
    tokens, sequences = metrics.get("masked_share", 0), metrics.get("masked_sequence_share", 0)
    if max(tokens, sequences) > _MASKED_SHARE:
        yield (
            f"{when}: importance weights outside algorithm.importance_band threw away {sequences:.0%} of the "
            f"samples and {tokens:.0%} of the tokens. A small gap per token compounds, so sequence weights drop "
            "long samples first: use algorithm.importance_weights=token, or a wider band."
        )


def _why_no_signal(metrics: Mapping[str, float]) -> str:
    reward = metrics.get("reward_mean")
    if reward is None and "unscored" in metrics:
        return "no reward applied to any sample. Check that the rewards fit the data."
    if reward is None or metrics.get("truncated_share") == 1:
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
