"""A teacher that is a model in this process."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from truestep.data.render import Renderer
from truestep.launch.devices import appetite, fetch, send
from truestep.launch.ranks import Ranks
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.packing import plan_passes, predicting_states
from truestep.modeling.scoring import top_k_scores
from truestep.records import Example, Group, TeacherScores
from truestep.teachers.config import TeacherConfig
from truestep.teachers.pairing import teachers_prompt

Fields = dict[str, Tensor]  # of one completion's scores, on the CPU


class LocalTeacher:
    def __init__(self, model: LanguageModel, renderer: Renderer, config: TeacherConfig, ranks: Ranks) -> None:
        self._model, self._renderer, self._config, self._ranks = model, renderer, config, ranks
        self._logits = model.logits(config.temperature)

    def score(self, groups: Sequence[Group]) -> list[list[TeacherScores]]:
        computed = self._ranks.joined(lambda: self._compute(self._ranks.share_of(groups)))
        return [list(map(self._as_scores, group)) for group in computed]

    def _as_scores(self, fields: Fields) -> TeacherScores:
        states = fields.pop("states", None)
        return TeacherScores(**fields, all_logprobs=None if states is None else partial(self._logprobs, states))

    @torch.no_grad()
    def _compute(self, groups: Sequence[Group]) -> list[list[Fields]]:
        prompts = [teachers_prompt(group[0].prompt, self._renderer, self._config) for group in groups]
        examples = [replace(r, prompt=prompt) for prompt, group in zip(prompts, groups, strict=True) for r in group]
        scores: dict[int, Fields] = {}
        budget = appetite(self._model.device).tokens_per_pass
        for indices in plan_passes(examples, budget, self._model.features.shared_prompts):
            scores.update(zip(indices, self._score_pass([examples[i] for i in indices]), strict=True))
        in_order = (scores[index] for index in range(len(examples)))
        return [[next(in_order) for _ in group] for group in groups]

    def _score_pass(self, examples: list[Example]) -> list[Fields]:
        hidden = predicting_states(self._model, examples)
        ids, config = torch.cat([example.ids for example in examples]), self._config
        scores = top_k_scores(self._model, hidden, ids, config.temperature, config.top_k)
        if not config.top_k:  # an exact divergence needs whole distributions; their hidden states are far smaller
            scores["states"] = hidden
        lengths = [len(example.ids) for example in examples]
        fields = {name: x.split(lengths) for name, x in zip(scores, fetch(list(scores.values())), strict=True)}
        # Copies, since a view that is sent to another rank would carry its whole pass along.
        return [{name: parts[index].clone() for name, parts in fields.items()} for index in range(len(examples))]

    @torch.no_grad()
    def _logprobs(self, hidden: Tensor, tokens: slice) -> Tensor:
        logits = self._logits(send(hidden[tokens], self._model.device))
        return self._model.vocabulary.pool_logprobs(logits.log_softmax(1))
