"""A teacher that is a model in this process."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from truestep.data.render import Renderer
from truestep.data.row import Row
from truestep.launch.devices import appetite, fetch, send
from truestep.launch.ranks import Ranks
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.packing import plan_passes, predicting_states
from truestep.modeling.scoring import top_k_scores
from truestep.records import Example, Rollout, TeacherScores
from truestep.teachers.config import TeacherConfig

Fields = dict[str, Tensor]  # of one completion's scores, on the CPU


class LocalTeacher:
    def __init__(self, model: LanguageModel, renderer: Renderer, config: TeacherConfig, ranks: Ranks) -> None:
        self._model, self._renderer, self._config, self._ranks = model, renderer, config, ranks
        self._logits = model.logits(config.temperature)

    def score(self, rows: Sequence[Row], groups: Sequence[Sequence[Rollout]]) -> list[list[TeacherScores]]:
        ranks = self._ranks
        computed = ranks.joined(lambda: self._compute(ranks.share_of(rows), ranks.share_of(groups)))
        return [list(map(self._as_scores, group)) for group in computed]

    def _as_scores(self, fields: Fields) -> TeacherScores:
        states = fields.pop("states", None)
        return TeacherScores(**fields, all_logprobs=None if states is None else partial(self._logprobs, states))

    @torch.no_grad()
    def _compute(self, rows: Sequence[Row], groups: Sequence[Sequence[Rollout]]) -> list[list[Fields]]:
        examples = []
        for row, group in zip(rows, groups, strict=True):
            own = self._config.prompt == "own"
            prompt = self._renderer.prompt(row) if own else self._renderer.reencode(group[0].prompt, row)
            examples += [Example.of(prompt, rollout.ids) for rollout in group]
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
