"""Builds a recipe's teachers, and keeps the moving average that one of them may be."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from truestep.engines.storage import load_tensors, save_tensors
from truestep.interfaces import Companion, Teacher
from truestep.models.attention import at_least_fp32
from truestep.models.ends import unlisted_end, with_end_of_replies
from truestep.models.language_model import LanguageModel
from truestep.models.loading import load_frozen, load_trainable
from truestep.models.probes.cuda import FOR_TRAINING
from truestep.models.vocabulary import Vocabulary
from truestep.recipes.recipe import Recipe
from truestep.system.ranks import Ranks
from truestep.teachers.aligned import AlignedTeacher, Side
from truestep.teachers.config import SelfTeacherConfig, VllmTeacherConfig
from truestep.teachers.context import Contexts
from truestep.teachers.itself import SelfTeacher, twin_of
from truestep.teachers.local import LocalTeacher
from truestep.teachers.pairing import reading_of
from truestep.teachers.routing import RoutedTeachers
from truestep.teachers.vllm import read_vocabulary, start_teacher
from truestep.training.checks.renderers import Renderers
from truestep.training.checks.resources import context_of

logger = logging.getLogger(__name__)


class MovingAverage(Companion):
    """In fp32, since half precision would round each step's share away."""

    def __init__(self, twin: LanguageModel, rate: float, ranks: Ranks) -> None:
        self._weights = {
            name: weight.detach() for name, weight in twin.module.named_parameters() if weight.requires_grad
        }
        self._averages = {name: at_least_fp32(weight) for name, weight in self._weights.items()}
        self._rate, self._is_main = rate, ranks.is_main

    def follow(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, weight in weights:
            self._averages[name].lerp_(weight.to(self._averages[name]), self._rate)
            self._weights[name].copy_(self._averages[name])

    def save(self, folder: Path) -> None:
        if self._is_main:
            save_tensors(self._averages, folder)

    def load(self, folder: Path) -> None:
        load_tensors(self._averages, folder)
        for name, average in self._averages.items():
            self._weights[name].copy_(average)


@dataclass(frozen=True)
class LoadedTeachers:
    """By their places in the recipe."""

    local: dict[int, LanguageModel]
    vocabularies: dict[int, Vocabulary]

    def start(
        self, recipe: Recipe, renderers: Renderers, student: Vocabulary, ranks: Ranks, logs: Path, closing: ExitStack
    ) -> RoutedTeachers | None:
        teachers: list[Teacher] = []
        for index, config in enumerate(recipe.teachers):
            if isinstance(config, SelfTeacherConfig):
                contexts = Contexts(config, renderers.student, context_of(recipe.model))
                teachers.append(SelfTeacher(self.local[index], contexts, config, ranks))
                continue
            renderer, vocabulary, spellings = (
                renderers.teachers[index],
                self.vocabularies[index],
                renderers.spellings.get(index),
            )
            read = list if spellings else reading_of(renderer, config)
            teacher: Teacher
            if isinstance(config, VllmTeacherConfig):
                teacher = start_teacher(config, renderer, vocabulary, read, ranks, logs / f"teacher-{index}", closing)
            else:
                teacher = LocalTeacher(self.local[index], read, config, ranks)
            if spellings:
                sides = Side(spellings.teacher, vocabulary), Side(spellings.student, student)
                teacher = AlignedTeacher(teacher, renderer, *sides, context_of(config))
            teachers.append(teacher)
        return RoutedTeachers(teachers, recipe.teachers) if teachers else None

    def averages(self, recipe: Recipe, ranks: Ranks) -> dict[str, MovingAverage]:
        return {
            f"teacher-{index}": MovingAverage(self.local[index], config.ema_rate, ranks)
            for index, config in enumerate(recipe.teachers)
            if isinstance(config, SelfTeacherConfig) and config.weights == "ema"
        }


def load_teachers(recipe: Recipe, renderers: Renderers, student: LanguageModel, is_whole: bool) -> LoadedTeachers:
    """The student gets the vocabulary that it shares with them. It `is_whole` unless it only describes a model."""
    local, own = {}, {}
    for index, config in recipe.teacher_models.items():
        tokenizer = renderers.teachers[index].tokenizer
        if isinstance(config, VllmTeacherConfig):
            own[index] = read_vocabulary(config, tokenizer)
        else:
            local[index] = load_frozen(config, tokenizer, "teacher")
            own[index] = local[index].vocabulary
    shared = student.vocabulary.shared_with([one for index, one in own.items() if index not in renderers.spellings])
    if shared.pools_ends:
        ends = ", ".join(student.tokenizer.convert_ids_to_tokens(list(shared.end_ids)))
        logger.info(f"Student and teacher end differently, so any of {ends} ends a completion, and they count as one.")
    shared = with_end_of_replies(shared, student.tokenizer, recipe.data.template_kwargs, is_taught=not recipe.samples)
    student.vocabulary = _with_one_end(shared) if renderers.spellings else shared
    vocabularies = dict.fromkeys(range(len(recipe.teachers)), student.vocabulary)
    for index in renderers.spellings:
        end = unlisted_end(
            renderers.teachers[index].tokenizer, recipe.data.template_kwargs, own[index], is_taught=False
        )
        vocabularies[index] = _with_one_end(replace(own[index], end_ids=(*own[index].end_ids, *filter(None, [end]))))
    for index in vocabularies.keys() - own.keys():
        twin = (
            twin_of(student) if is_whole else load_trainable(recipe.model, student.tokenizer, recipe.seed, FOR_TRAINING)
        )
        local[index] = twin
    for index, model in local.items():
        model.vocabulary = vocabularies[index]
    return LoadedTeachers(local, vocabularies)


def _with_one_end(vocabulary: Vocabulary) -> Vocabulary:
    return replace(vocabulary, pools_ends=len(vocabulary.end_ids) > 1)
