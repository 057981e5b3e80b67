"""Tells TRL's calling convention from verl's, and builds the arguments that a function names."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.plugins import installed, load_function
from truestep.records import Message
from truestep.rewards import built_in
from truestep.rewards.answers import REFERENCE_COLUMNS, verls_truth
from truestep.rewards.calls import TrainerState
from truestep.rewards.config import AnyRewardConfig, JudgeConfig, RewardConfig, RewardModelConfig
from truestep.rewards.factories import made_by, without_partial
from truestep.rewards.pickling import IN_PROCESS_REMEDY, PickledReward, pickle_reward
from truestep.rewards.records import Sample

_LOGGERS = ("log_extra", "log_metric")
_TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "texts", "trainer_state", *_LOGGERS)
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_COLUMNS_REMEDY = "If your data has it under another name, map it with data.columns, such as {%s: your_column}"


@dataclass(frozen=True)
class Reward:
    name: str
    config: RewardConfig
    function: Callable[..., Any]
    is_made: bool
    """Whether the recipe names a factory, which took the `kwargs` and returned `function`."""
    per_sample: bool
    """True for verl's convention, false for TRL's."""
    is_async: bool
    named: frozenset[str]
    required: tuple[str, ...]
    takes_everything: bool
    preset: frozenset[str]
    """Arguments that the recipe's `kwargs` or a `functools.partial` has given already."""
    is_live: bool = False
    """It may read `environments`, so it is called in their process."""
    model: RewardModelConfig | JudgeConfig | None = None
    """In place of a function."""

    @property
    def bound(self) -> Callable[..., Any]:
        return partial(self.function, **{} if self.is_made else self.config.kwargs)

    @cached_property
    def pickled(self) -> PickledReward:
        remedy = IN_PROCESS_REMEDY.replace("scoring.", "environment.") if self.is_live else IN_PROCESS_REMEDY
        return pickle_reward(self.label, self.config.spec, self.config.kwargs, self.is_made, remedy)

    @property
    def label(self) -> str:
        return f"The reward '{self.name}'"

    @property
    def loggers(self) -> tuple[str, ...]:
        return () if self.per_sample else tuple(filter(self._wants, _LOGGERS))

    def arguments(self, samples: Sequence[Sample], columns: Collection[str], state: TrainerState) -> dict[str, Any]:
        """`columns` are those of the whole data; a row that lacks one gives None."""
        if self.is_one_of((*built_in.GRADERS, built_in.think_format)):
            samples = [_with_opening(sample) for sample in samples]
        if self.per_sample:
            (sample,) = samples
            offered = {name: sample.row.columns.get(name) for name in columns if name in self.named}
            offered |= _verl_arguments(sample)
        else:
            wanted = [name for name in columns if self._wants(name) and name not in _LOGGERS]
            offered = {name: [sample.row.columns.get(name) for sample in samples] for name in wanted}
            offered |= _trl_arguments(samples, state)
        return {name: value for name, value in offered.items() if self._wants(name)}

    def check_columns(self, columns: Collection[str]) -> None:
        supplied = _VERL_ARGUMENTS if self.per_sample else _TRL_ARGUMENTS
        listing = f"Beside the prompt, the data's columns are: {', '.join(sorted(columns)) or 'none'}."
        for name in self.required:
            if name == "environments" and not self.is_live and name not in columns:
                raise UserError(
                    f"{self.label} takes 'environments', which only a reward in TRL's form gets, one group at a time. "
                    "Set environment.factory, and leave whole_batch off."
                )
            if name not in columns and name not in (*supplied, "environments"):
                raise UserError(
                    f"{self.label} takes '{name}', which is neither a column nor one of {', '.join(supplied)}."
                    f"{did_you_mean(name, [*supplied, *columns])} {listing} {_COLUMNS_REMEDY % name}; "
                    "if it is a setting, give it under the reward's kwargs."
                )
        sources = (*REFERENCE_COLUMNS, "ground_truth") if self.per_sample else REFERENCE_COLUMNS
        needs_reference = self.is_one_of(built_in.GRADERS) or (self.per_sample and "ground_truth" in self.required)
        if needs_reference and not any(name in columns for name in sources):
            raise UserError(
                f"{self.label} needs a reference, from the column 'answer', 'solution' or 'reward_model'. "
                f"{listing} {_COLUMNS_REMEDY % 'answer'}."
            )

    def is_one_of(self, functions: Sequence[Callable[..., Any]]) -> bool:
        return any(self.function is function for function in functions)

    def _wants(self, name: str) -> bool:
        return name not in self.preset and (self.takes_everything or name in self.named)


def resolve(configs: Sequence[AnyRewardConfig], has_environments: bool = False) -> list[Reward]:
    chosen = [config.name for config in configs if config.name]
    rewards: list[Reward] = []
    for index, config in enumerate(configs):
        key = f"rewards[{index}]"
        if config.name and chosen.count(config.name) > 1:
            raise UserError(f"{key}.name: two rewards are named '{config.name}'. Give each a name of its own.")
        name = config.name or unused_name(_own_name(config), [*chosen, *(reward.name for reward in rewards)])
        if not isinstance(config, RewardConfig):
            rewards.append(_of_a_model(name, config))
            continue
        reward = _describe(key, name, config, load_function(config.spec, key, built_in.BUILT_IN, installed("rewards")))
        may_read = reward._wants("environments") and not (reward.per_sample or config.whole_batch)
        rewards.append(replace(reward, is_live=has_environments and may_read))
    return rewards


def _of_a_model(name: str, model: RewardModelConfig | JudgeConfig) -> Reward:
    return Reward(
        name=name,
        config=RewardConfig(fn=name, weight=model.weight),
        function=tuple,
        is_made=False,
        per_sample=False,
        is_async=False,
        named=frozenset(),
        required=tuple(model.columns) if isinstance(model, JudgeConfig) else (),
        takes_everything=False,
        preset=frozenset(),
        model=model,
    )


def _describe(key: str, name: str, config: RewardConfig, function: Callable[..., Any]) -> Reward:
    made = made_by(function, config.kwargs, key, (*_TRL_ARGUMENTS, *_VERL_ARGUMENTS, "environments"))
    function, settings = (function, config.kwargs) if made is None else (made, {})
    parameters = _parameters(key, function)
    by_name = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    named = {each.name for each in by_name}
    takes_everything = any(each.kind is each.VAR_KEYWORD for each in parameters)
    if function in built_in.BUILT_IN.values():  # they read nothing else, so images need not travel to them
        if config.form != "auto":
            raise UserError(f"{key}.form: {name} is built in, and has one form. Remove the key.")
        takes_everything = False
        named |= set(REFERENCE_COLUMNS) if function in built_in.GRADERS else set()
    for setting in settings:
        if setting not in named and not takes_everything:
            suggestion = did_you_mean(setting, sorted(named))
            raise UserError(f"{key}.kwargs: {name} takes no '{setting}'.{suggestion} Correct or remove it.")
    if function is built_in.regex_format:
        if "pattern" not in config.kwargs:
            raise UserError(f"{key}: regex_format needs a pattern: {{fn: regex_format, kwargs: {{pattern: '...'}}}}.")
        built_in.regex_format([], config.kwargs["pattern"])
    per_sample = "solution_str" in named if config.form == "auto" else config.form == "verl"
    if per_sample and config.whole_batch:
        raise UserError(f"{key}.whole_batch: {name} has verl's form, of one sample at a time. Remove the key.")
    preset = frozenset([*settings, *(function.keywords if isinstance(function, partial) else ())])
    inner = without_partial(function)
    return Reward(
        name=name,
        config=config,
        function=function,
        is_made=made is not None,
        per_sample=per_sample,
        is_async=any(map(inspect.iscoroutinefunction, (inner, inspect.unwrap(inner), type(inner).__call__))),
        named=frozenset(named),
        required=tuple(each.name for each in by_name if each.default is each.empty and each.name not in preset),
        takes_everything=takes_everything,
        preset=preset,
    )


def _parameters(key: str, function: Callable[..., Any]) -> list[inspect.Parameter]:
    remedy = "Write it as `def reward(completions, **kwargs)` or `def reward(solution_str, ground_truth, **kwargs)`."
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise UserError(f"{key}: the function's arguments cannot be read. {remedy}") from None
    if any(each.kind is each.POSITIONAL_ONLY and each.default is each.empty for each in parameters):
        raise UserError(f"{key}: rewards are called by keyword, but this one has a positional-only argument. {remedy}")
    return parameters


def _own_name(config: AnyRewardConfig) -> str:
    if not isinstance(config, RewardConfig):
        return "judge" if isinstance(config, JudgeConfig) else "reward_model"
    if isinstance(spec := config.fn, str):
        return spec.rpartition(":")[2]
    function = without_partial(spec)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def unused_name(name: str, taken: list[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


def _with_opening(sample: Sample) -> Sample:
    """Without the tag that the prompt opened, a thought that was cut off would pass for the reply."""
    is_repeated = sample.text.lstrip().startswith(sample.opening)
    return sample if is_repeated else replace(sample, text=sample.opening + sample.text)


def _trl_arguments(samples: Sequence[Sample], state: TrainerState) -> dict[str, Any]:
    return {
        "prompts": [sample.row.prompt for sample in samples],
        "completions": list(map(_completion, samples)),
        "completion_ids": [sample.ids for sample in samples],
        "texts": [sample.text for sample in samples],
        "trainer_state": state,
    }


def _completion(sample: Sample) -> str | list[Message]:
    return sample.text if isinstance(sample.row.prompt, str) and not sample.episode else sample.completion_messages


def _verl_arguments(sample: Sample) -> dict[str, Any]:
    columns = sample.row.columns
    extra = columns.get("extra_info") or {}
    turns = 2 * (sample.episode.turns if sample.episode else 1)  # in verl, the prompt and the replies are turns too
    added = {"num_turns": turns, "rollout_reward_scores": {}}
    if view := sample.episode and sample.episode.verl:
        extra = {**extra, **view.extra_info} if isinstance(extra, Mapping) else extra
    return {
        "data_source": columns.get("data_source") or "",
        "solution_str": view.response if view else sample.text,
        "ground_truth": verls_truth(columns),
        "extra_info": {**added, **extra} if isinstance(extra, Mapping) else extra,
    }
