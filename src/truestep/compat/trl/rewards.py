"""Rewards as TRL calls them: in the script's process, on all of its samples at once, and an error ends the run."""

import asyncio
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from truestep.compat.trl.config import GRPOConfig
from truestep.compat.trl.live import loading_options
from truestep.compat.trl.order import Example
from truestep.environments.environment import Environment
from truestep.errors import UserError
from truestep.rewards.conventions import unused_name
from truestep.rewards.factories import without_partial
from truestep.system.signals import result_of

_NO_COLUMNS = ("prompt", "completion", "completion_ids")
_TEXTS_AT_ONCE = 16


@dataclass(frozen=True)
class Completion:
    """As a reward gets it."""

    example: Example
    prompt: Any
    completion: Any
    ids: list[int]
    environment: Any = None


@dataclass(frozen=True)
class Scores:
    values: Tensor  # [completions, rewards], NaN where one does not apply
    metrics: dict[str, list[float]]  # that the rewards logged
    columns: dict[str, list[Any]]  # and for the table of completions


class Rewards:
    def __init__(self, given: Any, tokenizers: Any, environment: Environment, config: GRPOConfig) -> None:
        self._config, self._environment = config, environment
        self._own = {partial(_own_reward, own.fn, own.kwargs): str(own.name) for own in environment.rewards}
        self.take(given, tokenizers)

    def take(self, given: Any, tokenizers: Any = None) -> None:
        """Those of the environment follow them."""
        given = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
        tokenizers = tokenizers if isinstance(tokenizers, list) else [tokenizers] if tokenizers else [None] * len(given)
        if len(tokenizers) != len(given):
            raise UserError(f"reward_processing_classes: give one, or None, for each of the {len(given)} reward_funcs.")
        self.functions = [_function(*pair, self._config) for pair in zip(given, tokenizers, strict=True)]
        self.functions += [own for own in self._own if own not in self.functions]
        if not self.functions:
            raise UserError("There is no reward. Give reward_funcs, or an environment that has `get_reward`.")

    @property
    def names(self) -> list[str]:
        names: list[str] = []
        for function in self.functions:
            own = self._own.get(function) if isinstance(function, partial) else None
            names.append(unused_name(own or _name(function), names))
        return names

    @property
    def weights(self) -> Tensor:
        count, given = len(self.functions) - len(self._own), self._config.reward_weights
        if given is not None and len(given) not in (count, len(self.functions)):
            raise UserError(f"reward_weights has {len(given)} entries. Give one for each of {count} rewards.")
        weights = [*map(float, () if given is None else given), *[1.0] * len(self.functions)]
        return torch.tensor(weights[: len(self.functions)], dtype=torch.float64)

    @property
    def weight_by_name(self) -> dict[str, float]:
        return dict(zip(self.names, self.weights.tolist(), strict=True))

    def score(self, samples: Sequence[Completion], state: Any) -> Scores:
        scores = Scores(torch.empty(len(samples), len(self.names)).double(), defaultdict(list), defaultdict(list))
        if not samples:
            return scores
        names = dict.fromkeys(name for sample in samples for name in sample.example if name not in _NO_COLUMNS)
        arguments = {name: [sample.example.get(name) for sample in samples] for name in names} | {
            "prompts": [sample.prompt for sample in samples],
            "completions": [sample.completion for sample in samples],
            "completion_ids": [sample.ids for sample in samples],
            **(
                {"environments": [sample.environment for sample in samples]} if self._environment.config.factory else {}
            ),
            "trainer_state": state,
            "log_metric": lambda name, value: scores.metrics[name].append(float(value)),
            "log_extra": lambda column, values: scores.columns[column].extend(values),
        }
        results = [function(**arguments) for function in self.functions]
        if any(map(inspect.isawaitable, results)):  # on the tools' loop, to which an environment's client is bound
            results = result_of(asyncio.run_coroutine_threadsafe(_awaited(results), self._environment.loop))
        for column, (name, result) in enumerate(zip(self.names, results, strict=True)):
            scores.values[:, column] = _read(name, result, len(samples))
        return scores


class RewardModel:
    """Its first logit, on the conversation in its own chat template."""

    def __init__(self, model: Any, tokenizer: Any, config: GRPOConfig) -> None:
        if isinstance(model, str):
            options = {k: v for k, v in loading_options(config).items() if k in ("dtype", "trust_remote_code", "token")}
            model = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, **options)
        path, trust = model.config.name_or_path, {"trust_remote_code": config.trust_remote_code}
        self.__name__, self._config = path.rstrip("/").rpartition("/")[2], config
        self._tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(path, **trust)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id
        self._model = (model if getattr(model, "hf_device_map", None) else model.to(config.device)).eval()

    @torch.inference_mode()
    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        variables: Any = self._config.chat_template_kwargs or {}
        texts = [
            whole if isinstance(whole, str) else self._tokenizer.apply_chat_template(whole, tokenize=False, **variables)
            for whole in (prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
        ]
        encode = partial(self._tokenizer, padding=True, padding_side="right", add_special_tokens=False)
        batches = (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))
        inputs = (encode(batch, return_tensors="pt").to(self._model.device) for batch in batches)
        return [score for one in inputs for score in self._model(**one).logits[:, 0].tolist()]


def _function(reward: Any, tokenizer: Any, config: GRPOConfig) -> Callable[..., Any]:
    if isinstance(reward, str | torch.nn.Module):
        return RewardModel(reward, tokenizer, config)
    if not callable(reward):
        raise UserError(f"reward_funcs holds {reward!r:.60}. Give functions, classifiers or their names.")
    return reward


def _name(function: Callable[..., Any]) -> str:
    inner = without_partial(function)
    return getattr(inner, "__name__", type(inner).__name__)


def _own_reward(function: Any, kwargs: Mapping[str, Any], /, environments: list[Any], **_: Any) -> Any:
    return function(environments, **kwargs)


async def _awaited(results: list[Any]) -> list[Any]:
    return await asyncio.gather(*(one if inspect.isawaitable(one) else asyncio.sleep(0, one) for one in results))


def _read(name: str, result: Any, count: int) -> Tensor:
    try:
        scores = torch.tensor([math.nan if score is None else float(score) for score in result], dtype=torch.float64)
    except (TypeError, ValueError):
        scores = torch.empty(0)
    if len(scores) != count or scores.isinf().any():
        raise UserError(
            f"The reward {name} returned {result!r:.100}. Return a finite number, or None, for each of the {count} "
            "completions."
        )
    return scores
