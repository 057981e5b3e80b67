"""Builds the parts of the loop from a recipe."""

import atexit
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from truestep.algorithms.choice import AnyAlgorithm, build_algorithm
from truestep.checks.footprint import plan_footprint
from truestep.checks.renderers import Renderers
from truestep.data.config import DataConfig
from truestep.data.load import load_data
from truestep.data.render import Renderer
from truestep.data.row import Row
from truestep.engines.choice import build_sharded_engine
from truestep.engines.interface import Engine, EngineSetup
from truestep.engines.torch_engine import TorchEngine
from truestep.exporting import export_weights
from truestep.launch.devices import claim_device, count_accelerators, pick_device, pick_dtype
from truestep.launch.layout import Layout, trainer_accelerators
from truestep.launch.ranks import ONE_RANK, Ranks
from truestep.modeling.cuda_probe import FOR_DECODING, FOR_TRAINING
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.loading import load_description, load_frozen, load_mapped, load_trainable
from truestep.recipe import Recipe
from truestep.records import Prompt, Rollout
from truestep.runs.disk import staged_in_new_folder
from truestep.runs.origin import StartingModel
from truestep.samplers.builtin import BuiltinSampler
from truestep.samplers.config import SamplerConfig
from truestep.samplers.interface import Sampler, with_pictures
from truestep.samplers.spread import SpreadSampler
from truestep.samplers.vllm.start import Student, start_sampler
from truestep.teachers.config import TeacherConfig, VllmTeacherConfig
from truestep.teachers.interface import RoutedTeachers, Teacher
from truestep.teachers.local import LocalTeacher
from truestep.teachers.vllm import read_vocabulary, start_teacher

logger = logging.getLogger(__name__)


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
    servers: ExitStack = field(default_factory=ExitStack)

    def close(self) -> None:
        """Ends the servers that were started for these parts. So does the end of the program."""
        self.servers.close()

    @property
    def tokenizer(self) -> Any:
        return self.renderer.tokenizer

    def prompts(self, rows: Iterable[Mapping[str, Any]]) -> list[Prompt]:
        """Renders rows of any shape that a data file may have."""
        data = load_data(DataConfig(columns=self.recipe.data.columns), self.recipe.seed, train_rows=rows)
        return list(map(self.prompt, data.train))

    def prompt(self, row: Row) -> Prompt:
        return with_pictures(self.renderer.prompt(row), row.images)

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
            origin = StartingModel(self.recipe.model, Path(scratch, "tokenizer"), list(self.model.vocabulary.end_ids))
            origin.tokenizer.mkdir()
            self.renderer.save(origin.tokenizer)
            save_weights(Path(scratch, "weights"))
            export_weights(origin, Path(scratch, "weights"), staging, merge=self.scratch is not None)


def build_parts(
    recipe: Recipe, renderers: Renderers, ranks: Ranks = ONE_RANK, trains: bool = True, run: Path | None = None
) -> Parts:
    """The recipe's model paths are those of plain Hugging Face models. Servers keep their files in the `run` folder."""
    algorithm, tokenizer = build_algorithm(recipe), renderers.student.tokenizer
    if ranks.group is None:
        _leave_reserved_accelerators(recipe)
    device = pick_device(recipe.model.device)
    dtype = pick_dtype(recipe.model.dtype, device)
    model = ranks.locally(lambda: _load_student(recipe, tokenizer, trains, is_sharded=ranks.group is not None))
    local = ranks.locally(lambda: _load_teachers(recipe, renderers, model))
    engine, spare = _build_engine(recipe, model, ranks, trains, trains and algorithm.uses_reference)

    with ExitStack() as starting:
        place = run / "vllm" if run else Path(starting.enter_context(TemporaryDirectory()))
        teachers: list[Teacher] = [
            start_teacher(config, renderer, model.vocabulary, ranks, place / f"teacher-{index}", starting)
            if isinstance(config, VllmTeacherConfig)
            else LocalTeacher(local[index], renderer, config, ranks)
            for index, (config, renderer) in enumerate(_teachers(recipe, renderers))
        ]
        sampler: Sampler
        if recipe.vllm_sampler:
            student = Student(recipe, model, renderers.student, engine, device, dtype, trains)
            sampler = start_sampler(recipe.vllm_sampler, student, ranks, place / "sampler", starting)
        else:
            config = recipe.sampler if isinstance(recipe.sampler, SamplerConfig) else SamplerConfig()
            sampler = SpreadSampler(BuiltinSampler(model, config, spare), ranks)
        servers = starting.pop_all() if recipe.servers else ExitStack()
    if recipe.servers:
        atexit.register(servers.close)
    teacher = RoutedTeachers(teachers, recipe.teachers) if teachers else None
    return Parts(
        recipe, renderers.student, model, sampler, engine, algorithm, teacher, device, dtype, ranks, None, servers
    )


def _leave_reserved_accelerators(recipe: Recipe) -> None:
    device = pick_device(recipe.model.device)
    free = trainer_accelerators(recipe, count_accelerators(device))
    if recipe.reserved_accelerators and free and device.index is None:
        claim_device(device, free[0])


def _build_engine(
    recipe: Recipe, model: LanguageModel, ranks: Ranks, trains: bool, uses_reference: bool
) -> tuple[Engine, int]:
    """Also the memory that is spare beside it."""
    layout = Layout(ranks.size, ranks.local_size)
    footprint = plan_footprint(recipe, layout, ranks.group is not None, trains, uses_reference)
    spare, device = min(ranks.gather(footprint.spare)), footprint.device
    if ranks.group is None:
        return _build_torch_engine(recipe, model, spare, trains, uses_reference), spare
    dtype = pick_dtype(recipe.model.dtype, device)
    setup = EngineSetup(
        recipe.model, recipe.engine, recipe.optimizer, recipe.seed, model, device, dtype, spare, uses_reference, ranks
    )
    return build_sharded_engine(setup), spare


def _teachers(recipe: Recipe, renderers: Renderers) -> list[tuple[TeacherConfig, Renderer]]:
    return list(zip(recipe.teachers, renderers.teachers, strict=True))


def _load_student(recipe: Recipe, tokenizer: Any, trains: bool, is_sharded: bool) -> LanguageModel:
    """On one device, what is trained. Beside a sharded engine, the sampler's copy, if the sampler needs one."""
    if is_sharded and not recipe.samples_in_process:
        return load_description(recipe.model, tokenizer, FOR_TRAINING)
    cuda_paths = FOR_TRAINING + FOR_DECODING if recipe.samples_in_process else FOR_TRAINING
    if trains:
        return load_trainable(recipe.model, tokenizer, recipe.seed, cuda_paths)
    return load_frozen(recipe.model, tokenizer, cuda_paths=cuda_paths)


def _build_torch_engine(
    recipe: Recipe, model: LanguageModel, spare: int, trains: bool, uses_reference: bool
) -> TorchEngine:
    trains_in_full = trains and not model.adapter
    reference = load_frozen(recipe.model, model.tokenizer) if trains_in_full and uses_reference else None
    if reference:
        reference.vocabulary = model.vocabulary
    engine = TorchEngine(model, recipe.engine, recipe.optimizer, spare, reference)
    if trains_in_full and model.dtype.itemsize < 4:
        engine.set_masters(load_mapped(recipe.model).state_dict())
    return engine


def _load_teachers(recipe: Recipe, renderers: Renderers, student: LanguageModel) -> dict[int, LanguageModel]:
    """The local ones, by their place in the recipe. They and the student get the vocabulary that all teachers share."""
    local, vocabularies = {}, []
    for index, (config, renderer) in enumerate(_teachers(recipe, renderers)):
        if isinstance(config, VllmTeacherConfig):
            vocabularies.append(read_vocabulary(config, renderer.tokenizer))
        else:
            local[index] = load_frozen(config, renderer.tokenizer, "teacher")
            vocabularies.append(local[index].vocabulary)
    vocabulary = student.vocabulary.shared_with(vocabularies)
    for model in (student, *local.values()):
        model.vocabulary = vocabulary
    if vocabulary.pools_ends:
        ends = ", ".join(student.tokenizer.convert_ids_to_tokens(list(vocabulary.end_ids)))
        logger.info(f"Student and teacher end differently, so any of {ends} ends a completion, and they count as one.")
    return local
