"""Builds the parts of the loop from a recipe. This is the one place that turns names into implementations."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from truestep.algorithms.config import DistillConfig, DpoConfig, PolicyConfig
from truestep.algorithms.distill import Distillation
from truestep.algorithms.policy import PolicyGradient
from truestep.algorithms.supervised import Dpo, Sft
from truestep.checks.footprint import plan_footprint
from truestep.data.config import DataConfig
from truestep.data.load import load_data
from truestep.data.render import Renderer
from truestep.engines.choice import build_sharded_engine
from truestep.engines.interface import Engine, EngineSetup
from truestep.engines.torch_engine import TorchEngine
from truestep.errors import UserError
from truestep.exporting import export_weights
from truestep.launch.devices import pick_device, pick_dtype
from truestep.launch.layout import Layout
from truestep.launch.ranks import ONE_RANK, Ranks
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.loading import load_description, load_frozen, load_mapped, load_trainable, read_architecture
from truestep.recipe import Recipe
from truestep.records import Prompt, Rollout
from truestep.runs.disk import staged_in_new_folder
from truestep.runs.origin import Origin
from truestep.samplers.builtin import BuiltinSampler
from truestep.samplers.interface import Sampler
from truestep.samplers.spread import SpreadSampler
from truestep.teachers.config import TeacherConfig
from truestep.teachers.interface import RoutedTeachers, Teacher
from truestep.teachers.local import LocalTeacher
from truestep.teachers.pairing import check_same_tokens

logger = logging.getLogger(__name__)

AnyAlgorithm = PolicyGradient | Distillation | Sft | Dpo


@dataclass(frozen=True)
class Renderers:
    student: Renderer
    teachers: list[Renderer]

    @classmethod
    def load(cls, recipe: Recipe) -> "Renderers":
        teachers = [Renderer.load(teacher, recipe.data) for teacher in recipe.teachers]
        student = Renderer.load(recipe.model, recipe.data, template_from=teachers[0] if teachers else None)
        for renderer, config in zip(teachers, recipe.teachers, strict=True):
            check_same_tokens(student.tokenizer.get_vocab(), renderer.tokenizer.get_vocab(), config.path)
        if unknown := set(recipe.rollout.stop_ids) - set(student.tokenizer.get_vocab().values()):
            raise UserError(f"rollout.stop_ids: the tokenizer has no id {min(unknown)}. Use ids that it has.")
        return cls(student, teachers)


@dataclass(frozen=True)
class Parts:
    recipe: Recipe
    renderer: Renderer
    model: LanguageModel  # beside a sharded engine, a copy
    sampler: Sampler
    engine: Engine
    algorithm: AnyAlgorithm
    teacher: Teacher | None
    device: torch.device  # the engine's, and its dtype of computation
    dtype: torch.dtype
    ranks: Ranks = ONE_RANK
    scratch: TemporaryDirectory[str] | None = None  # holds the starting model, if that had to be merged first

    @property
    def tokenizer(self) -> Any:
        return self.renderer.tokenizer

    def prompts(self, rows: Iterable[Mapping[str, Any]]) -> list[Prompt]:
        """Renders rows of any shape that a data file may have."""
        data = load_data(DataConfig(columns=self.recipe.data.columns), self.recipe.seed, train_rows=rows)
        return [self.renderer.prompt(row) for row in data.train]

    def text(self, rollout: Rollout) -> str:
        """What rewards read: the completion without special tokens, and without the id that stopped it."""
        ids = rollout.ids.tolist()
        stopped = ids[-1] in (*self.model.vocabulary.end_ids, *self.recipe.rollout.stop_ids)
        return self.tokenizer.decode(ids[:-1] if stopped else ids, skip_special_tokens=True)

    def save(self, folder: str | Path) -> None:
        """Writes a Hugging Face model with its tokenizer. With LoRA it is the adapter, if that has a lasting base."""
        self.ranks.lead(partial(self._save, Path(folder)), self.engine.save_weights)

    def _save(self, folder: Path, save_weights: Callable[[Path], None]) -> None:
        with staged_in_new_folder(folder) as staging, TemporaryDirectory(dir=staging.parent) as scratch:
            origin = Origin(self.recipe.model, Path(scratch, "tokenizer"), list(self.model.vocabulary.end_ids))
            origin.tokenizer.mkdir()
            self.renderer.save(origin.tokenizer)
            save_weights(Path(scratch, "weights"))
            export_weights(origin, Path(scratch, "weights"), staging, merge=self.scratch is not None)


def build_algorithm(recipe: Recipe) -> AnyAlgorithm:
    match recipe.algorithm:
        case PolicyConfig() as config:
            return PolicyGradient(config, recipe.rollout)
        case DistillConfig() as config:
            return Distillation(config, recipe.rollout, recipe.teachers[0].top_k)
        case DpoConfig() as config:
            return Dpo(config)
    return Sft()


def build_parts(recipe: Recipe, renderers: Renderers, ranks: Ranks = ONE_RANK, trains: bool = True) -> Parts:
    """The recipe's model paths are those of plain Hugging Face models."""
    algorithm, tokenizer = build_algorithm(recipe), renderers.student.tokenizer
    device = pick_device(recipe.model.device)
    dtype = pick_dtype(recipe.model.dtype, device)
    uses_reference = trains and algorithm.uses_reference
    model = ranks.locally(lambda: _load_student(recipe, tokenizer, trains, is_sharded=ranks.group is not None))
    teachers = ranks.locally(lambda: [load_frozen(c, r.tokenizer, "teacher") for c, r in _teachers(recipe, renderers)])
    _share_vocabulary([model, *teachers])

    layout = Layout(ranks.size, ranks.local_size)
    spare = min(ranks.gather(plan_footprint(recipe, layout, ranks.group is not None, trains, uses_reference).spare))
    engine: Engine
    if ranks.group is None:
        engine = _build_torch_engine(recipe, model, spare, trains, uses_reference)
    else:
        setup = EngineSetup(
            recipe.model,
            recipe.engine,
            recipe.optimizer,
            recipe.seed,
            model,
            device,
            dtype,
            spare,
            uses_reference,
            ranks,
        )
        engine = build_sharded_engine(setup)

    local = [LocalTeacher(one, r, c, ranks) for one, (c, r) in zip(teachers, _teachers(recipe, renderers), strict=True)]
    teacher = RoutedTeachers(local, recipe.teachers) if local else None
    sampler = SpreadSampler(BuiltinSampler(model, recipe.sampler, spare), ranks)
    return Parts(recipe, renderers.student, model, sampler, engine, algorithm, teacher, device, dtype, ranks)


def _teachers(recipe: Recipe, renderers: Renderers) -> list[tuple[TeacherConfig, Renderer]]:
    return list(zip(recipe.teachers, renderers.teachers, strict=True))


def _load_student(recipe: Recipe, tokenizer: Any, trains: bool, is_sharded: bool) -> LanguageModel:
    """On one device, what is trained. Beside a sharded engine, the sampler's copy, if the sampler needs one."""
    if is_sharded and not recipe.samples_in_process:
        return load_description(recipe.model, tokenizer)
    return load_trainable(recipe.model, tokenizer, recipe.seed) if trains else load_frozen(recipe.model, tokenizer)


def _build_torch_engine(
    recipe: Recipe, model: LanguageModel, spare: int, trains: bool, uses_reference: bool
) -> TorchEngine:
    trains_in_full = trains and not model.adapter
    reference = load_frozen(recipe.model, model.tokenizer) if trains_in_full and uses_reference else None
    if reference:
        reference.vocabulary = model.vocabulary
    engine = TorchEngine(model, recipe.engine, recipe.optimizer, spare, reference)
    if trains_in_full and model.dtype.itemsize < 4 and read_architecture(recipe.model).dtype != model.dtype:
        engine.set_masters(load_mapped(recipe.model).state_dict())
    return engine


def _share_vocabulary(models: list[LanguageModel]) -> None:
    student, *others = models
    vocabulary = student.vocabulary.shared_with([other.vocabulary for other in others])
    for model in models:
        model.vocabulary = vocabulary
    if vocabulary.pools_ends:
        ends = ", ".join(student.tokenizer.convert_ids_to_tokens(list(vocabulary.end_ids)))
        logger.info(f"Student and teacher end differently, so any of {ends} ends a completion, and they count as one.")
