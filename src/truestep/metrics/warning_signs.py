"""The rules of all warnings: for the log, which judges each step, and the report, which judges the whole run."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median

from truestep.errors import UserError
from truestep.messages import figure
from truestep.metrics.history import FEWEST_STEPS, History, first_and_last, number
from truestep.metrics.no_signal import ConstantRewards, is_unscored, never_applied, why_constant, why_no_signal

logger = logging.getLogger(__name__)

# On the mean |d| over tokens that had a choice. In half precision, over twice the most in docs/results.md.
GAP_ALARM = {"float64": 1e-4, "float32": 1e-3, "float16": 0.007, "bfloat16": 0.05}
_FINER = {"bfloat16": "fp16 or fp32", "float16": "fp32"}

MAX_UNSCORED_STEPS = 5
MAX_UNTAUGHT_STEPS = 20  # successes may be rare at first
_STEPS_TO_APPLY = 20  # in mixed data, a reward may be for rare rows
_MASKED_SHARE = 0.1
_NO_SIGNAL_SHARE = 0.8  # one step has too few groups to judge by, so the log speaks only when all lack a signal
_TRUNCATED_SHARE = 0.5
_LEAST_EXPLAINED = -0.5
_WHY_UNTAUGHT = (
    "as its own teacher, the model needs a context for each sample, and one with another tokenizer needs text that it "
    "can spell and fit. Look at teacher.context and teacher.success_reward, or at the samples."
)


class WarningSigns:
    """Warns the first time, and then ever more rarely."""

    def __init__(self, weights: Mapping[str, float], learns_from_rewards: bool = True) -> None:
        """`weights` are the rewards', by name."""
        self._weights, self._learns_from_rewards = weights, learns_from_rewards
        self._seen: Counter[str] = Counter()
        self._rewards = ConstantRewards()
        self._steps = self._unscored_in_a_row = self._untaught_in_a_row = 0

    def watch(self, step: int, metrics: Mapping[str, float]) -> None:
        self._steps += 1
        self._rewards.add(metrics)
        trained_on = {name for name in self._rewards.names if self._learns_from_rewards and self._weights.get(name, 1)}
        constants = {name: score for name, score in self._rewards.constants.items() if name in trained_on}
        is_taught = "divergence" in metrics or "untaught_share" in metrics  # by a teacher, whatever the rewards
        if metrics.get("no_signal_share") == 1:
            # A KL or entropy term, or a user's loss, moves the weights without a signal.
            what = "learned nothing from its rewards" if metrics.get("updates") else "changed nothing"
            why = why_no_signal(metrics, {} if is_unscored(metrics) else constants, trained_on == constants.keys())
            self._warn("no signal", f"Step {step} {what}: {why}")
        elif is_taught and is_unscored(metrics):
            self._warn("unscored", f"Step {step} learned only from the teacher: {why_no_signal(metrics, {})}")
        elif constants and self._steps >= FEWEST_STEPS and not self._seen["constant"]:
            self._warn("constant", f"In the last {self._steps} steps, {why_constant(constants, metrics)}")
        if self._steps == _STEPS_TO_APPLY and self._rewards.names:
            for name in sorted(self._weights.keys() - self._rewards.names):
                logger.warning(never_applied(name, f"of the last {self._steps} steps"))
        self._unscored_in_a_row = self._unscored_in_a_row + 1 if is_unscored(metrics) and not is_taught else 0
        if self._unscored_in_a_row == MAX_UNSCORED_STEPS and metrics.get("reward_failures"):
            raise UserError(
                f"No sample was scored in {MAX_UNSCORED_STEPS} steps in a row, since a reward failed on them, or a "
                "judge wrote no score. The sample files have each cause under `extras`. Mend that first."
            )
        if self._unscored_in_a_row == MAX_UNSCORED_STEPS:
            raise UserError(
                f"No reward applied to any sample in {MAX_UNSCORED_STEPS} steps in a row: all gave None. Check that "
                "each function returns its score, and that the rows have the references that it needs."
            )
        is_idle = metrics.get("untaught_share") == 1 and not metrics.get("updates")
        self._untaught_in_a_row = self._untaught_in_a_row + 1 if is_idle else 0
        if self._untaught_in_a_row == MAX_UNTAUGHT_STEPS:
            raise UserError(f"Nothing was learned in {MAX_UNTAUGHT_STEPS} steps in a row: {_WHY_UNTAUGHT}")
        if metrics.get("untaught_share") == 1:
            self._warn("untaught", f"Step {step} learned nothing from the teacher: {_WHY_UNTAUGHT}")
        for message in _masked(f"Step {step}", metrics):
            self._warn("masked", message)

    def _warn(self, kind: str, message: str) -> None:
        self._seen[kind] += 1
        count = self._seen[kind]
        if count.bit_count() == 1:
            logger.warning(message + (f" This has happened in {count} steps." if count > 1 else ""))


class GapAlarm:
    """Warns when the gap leaves its normal range, and again each time that it doubles."""

    def __init__(self, dtype: str, temperature: float, ignores_supports: bool, is_served: bool = False) -> None:
        self._dtype, self._temperature, self._ignores_supports = dtype, temperature, ignores_supports
        self._threshold = GAP_ALARM[dtype]
        self._was_normal, self._is_served = False, is_served

    def watch(self, step: int, metrics: dict[str, float]) -> None:
        gap = metrics.get("logp_diff_choice_abs_mean")
        if gap is None:
            return
        if gap <= self._threshold:
            self._was_normal |= gap <= GAP_ALARM[self._dtype]
            return
        logger.warning(
            f"Step {step}: the trainer's log-probs differ from the sampler's by {gap:.2g} on average; up to "
            f"{GAP_ALARM[self._dtype]:g} is normal in {self._dtype}. Likely cause: {self._likely_cause()}"
        )
        self._threshold = 2 * gap

    def _likely_cause(self) -> str:
        if self._ignores_supports:
            return "rollout.replay is false, so the trainer normalises over ids that could not be drawn. Turn it on."
        if self._is_served and (self._was_normal or self._dtype not in _FINER):
            return (
                "a vLLM server has ignored an update of its weights, kept a cache of older ones, or is shared with "
                "another run. Look at its log, and start it afresh. If the gap grows slowly, look at grad_norm."
            )
        if self._temperature < 0.3:
            return f"rollout.temperature {self._temperature:g} magnifies the logits' rounding. Raise it."
        if self._dtype in _FINER:
            return (
                f"rounding. Set model.dtype={_FINER[self._dtype]}, or correct for it with "
                "algorithm.importance_weights=token."
            )
        if self._was_normal:
            return (
                "the sampler no longer has the trainer's weights, or logits have grown as the run diverges. "
                "Look at grad_norm, and lower optimizer.lr."
            )
        return (
            "the model computes a sequence differently in decoding and in training, as when rounding "
            "tips its routing to experts. Correct for it with algorithm.importance_weights=token."
        )


def run_warnings(
    run: History, dtype: str, needs_signal: bool, ignores_supports: bool, needs_room: bool
) -> Iterator[str]:
    means = run.means
    if needs_signal and (share := means.get("no_signal_share", 0)) >= _NO_SIGNAL_SHARE:
        yield f"{share:.0%} of recent groups had no signal: {why_no_signal(means, {})}"
    if needs_room and (share := means.get("truncated_share", 0)) > _TRUNCATED_SHARE:
        yield f"{share:.0%} of recent completions were truncated. Raise rollout.max_new_tokens, or ask for brevity."
    if (share := means.get("untaught_share", 0)) >= _NO_SIGNAL_SHARE:
        yield f"{share:.0%} of recent tokens got nothing from the teacher: {_WHY_UNTAUGHT}"
    yield from _masked("Recent steps", means)
    yield from _entropy_collapse(run)
    yield from _poor_critic(run)
    yield from _logprob_gap(run, dtype, ignores_supports)
    yield from _lost_work(run)


def _masked(when: str, metrics: Mapping[str, float]) -> Iterator[str]:
    tokens, sequences = metrics.get("masked_share", 0), metrics.get("masked_sequence_share", 0)
    if max(tokens, sequences) > _MASKED_SHARE:
        yield (
            f"{when}: importance weights outside algorithm.importance_band threw away {sequences:.0%} of the "
            f"samples and {tokens:.0%} of the tokens. A small gap per token compounds, so sequence weights drop "
            "long samples first: use algorithm.importance_weights=token, or a wider band."
        )


def _entropy_collapse(run: History) -> Iterator[str]:
    values = run.values("entropy_mean")
    if len(values) < 2 * FEWEST_STEPS:
        return
    early, late = map(fmean, first_and_last(values))
    if late < early / 5:
        yield (
            f"Entropy collapsed from {figure(early)} to {figure(late)}: the model has almost stopped exploring. Unless "
            "the task is solved, lower optimizer.lr or set algorithm.entropy_coef."
        )


def _poor_critic(run: History) -> Iterator[str]:
    """By the median, since one step of nearly equal returns can give any number."""
    values = run.values("explained_variance")
    if len(values) >= 2 * FEWEST_STEPS and (late := median(first_and_last(values)[1])) < _LEAST_EXPLAINED:
        yield (
            f"The critic's values add noise to the advantages: its explained variance is {figure(late)}. Lower "
            "critic.lr, take more prompts in a step, or compare each prompt's samples with grpo."
        )


def _logprob_gap(run: History, dtype: str, ignores_supports: bool) -> Iterator[str]:
    points = run.points("logp_diff_choice_abs_mean") or run.points("logp_diff_abs_mean")
    if not points or dtype not in GAP_ALARM:
        return
    limit, values = GAP_ALARM[dtype], [value for _, value in points]
    early, late = map(fmean, first_and_last(values))
    over = [step for step, value in points if value > limit]
    if over and ignores_supports:
        yield (
            f"The log-prob gap between trainer and sampler is {late:.1e}. That is expected, as rollout.replay is false "
            "and sampling is truncated, and it biases the gradient."
        )
    elif over:
        yield (
            f"The log-prob gap between trainer and sampler was above {limit:g}, the limit for {dtype}, {_when(over)}, "
            f"and reached {max(values):.1e}. The sampler's weights or arithmetic differ from the trainer's."
        )
    elif late > max(5 * early, limit / 5):
        yield f"The log-prob gap is growing, from {early:.1e} to {late:.1e}. The limit for {dtype} is {limit:g}."


def _lost_work(run: History) -> Iterator[str]:
    def steps_with(metric: str) -> list[int]:
        return [step for step, count in run.points(metric) if count]

    if steps := steps_with("skipped_updates"):
        yield f"Updates were skipped for non-finite gradients {_when(steps)}. If it goes on, lower optimizer.lr."
    if steps := [step for step, line in run.lines.items() if number(line.get("loss", 0)) is None]:
        yield f"The loss was not finite {_when(steps)}."
    if steps := steps_with("reward_failures"):
        yield f"A reward function failed or timed out {_when(steps)}."
    if steps := steps_with("unscored"):
        yield f"Some samples got no reward {_when(steps)}."
    if steps := steps_with("eval_unscored"):
        yield f"Evaluation left out samples that got no reward {_when(steps)}, which may bias its mean."


def _when(steps: Sequence[int]) -> str:
    return f"at step {steps[0]:,}" if len(steps) == 1 else f"in {len(steps):,} steps (first at step {steps[0]:,})"
