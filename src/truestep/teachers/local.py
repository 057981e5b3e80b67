"""A teacher that is a model in this process."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from truestep.models.language_model import LanguageModel
from truestep.models.logprobs import top_k_logprobs
from truestep.models.packing import hidden_states, plan_micro_batches
from truestep.records import Group, Rollout, TeacherOutput, flat, regrouped
from truestep.system.devices import device_limits, fetch, send
from truestep.system.ranks import Ranks
from truestep.teachers.config import Teaching
from truestep.teachers.pairing import Reading

Fields = dict[str, Tensor]  # of one completion's `TeacherOutput`, on the CPU

_LOADED: WeakValueDictionary[int, "LocalTeacher"] = WeakValueDictionary()


class LocalTeacher:
    def __init__(self, model: LanguageModel, read: Reading, config: Teaching, ranks: Ranks) -> None:
        self._model, self._read, self._config, self._ranks = model, read, config, ranks
        self._logits = model.logits(config.temperature)
        self._number = ranks.gather(id(self))[0]
        _LOADED[self._number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """Every rank has this teacher, so its outputs can be sent to another."""
        return _loaded, (self._number,)

    def score(self, groups: Sequence[Group]) -> list[list[TeacherOutput]]:
        computed = self._ranks.joined(lambda: self._compute(self._ranks.share_of(groups)))
        return [list(map(self._as_output, group)) for group in computed]

    def _as_output(self, fields: dict[str, Any]) -> TeacherOutput:
        states = fields.pop("states", None)
        return TeacherOutput(**fields, all_logprobs=None if states is None else partial(self._logprobs, states))

    @torch.no_grad()
    def _compute(self, groups: Sequence[Group]) -> list[list[Fields]]:
        rollouts = flat(map(self._read, groups))
        outputs: dict[int, Fields] = {}
        budget = device_limits(self._model.device).tokens_per_pass
        for indices in plan_micro_batches(rollouts, budget, self._model.features.shared_prompts):
            outputs.update(zip(indices, self._forward_batch([rollouts[i] for i in indices]), strict=True))
        return regrouped((outputs[index] for index in range(len(rollouts))), groups)

    def _forward_batch(self, rollouts: list[Rollout]) -> list[Fields]:
        hidden = hidden_states(self._model, rollouts)
        ids, config = torch.cat([rollout.ids for rollout in rollouts]), self._config
        outputs = top_k_logprobs(self._model, hidden, ids, config.temperature, config.top_k)
        if not config.top_k:  # an exact divergence needs whole distributions; their hidden states are far smaller
            outputs["states"] = hidden
        lengths = [len(rollout.ids) for rollout in rollouts]
        fields = {name: x.split(lengths) for name, x in zip(outputs, fetch(list(outputs.values())), strict=True)}
        # Copies, since a view that is sent to another rank would carry its whole micro-batch along.
        return [{name: parts[index].clone() for name, parts in fields.items()} for index in range(len(rollouts))]

    @torch.no_grad()
    def _logprobs(self, hidden: Tensor, tokens: slice) -> Tensor:
        logits = self._logits(send(hidden[tokens], self._model.device))
        return self._model.vocabulary.pool_logprobs(logits.log_softmax(1))


def _loaded(number: int) -> LocalTeacher:
    return _LOADED[number]
