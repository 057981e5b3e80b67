"""The model as its own teacher: its starting weights or a moving average, shown what the student is not."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch

from truestep.models.language_model import LanguageModel
from truestep.models.probes.fast_paths import as_loaded
from truestep.records import Group, TeacherOutput
from truestep.system.ranks import Ranks
from truestep.teachers.config import SelfTeacherConfig
from truestep.teachers.context import Contexts
from truestep.teachers.local import LocalTeacher


class SelfTeacher:
    def __init__(self, twin: LanguageModel, contexts: Contexts, config: SelfTeacherConfig, ranks: Ranks) -> None:
        self._teacher, self._contexts = LocalTeacher(twin, list, config, ranks), contexts

    def score(self, groups: Sequence[Group]) -> list[list[TeacherOutput]]:
        """A sample with no context is still scored, so that every loss has its numbers, and is marked as untaught."""
        texts = [[self._contexts.text(rollout, group) for rollout in group] for group in groups]
        scored = self._teacher.score(list(map(self._contexts.shown, groups, texts)))
        return [list(map(_marked, outputs, its)) for outputs, its in zip(scored, texts, strict=True)]


def _marked(output: TeacherOutput, context: str) -> TeacherOutput:
    return replace(output, context=context, taught=torch.full(output.logprobs.shape, bool(context)))


def twin_of(model: LanguageModel) -> LanguageModel:
    """With copies of the trained weights. It shares the frozen ones, so beside LoRA it is small."""
    frozen = [*(weight for weight in model.module.parameters() if not weight.requires_grad), *model.module.buffers()]
    with as_loaded(model):
        twin = LanguageModel(copy.deepcopy(model.module, {id(tensor): tensor for tensor in frozen}), model.tokenizer)
    twin.use(model.features)
    twin.vocabulary = model.vocabulary
    return twin
