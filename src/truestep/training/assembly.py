"""Turns the names in a recipe into its components, and hands each its own section."""

import atexit
import shutil
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from truestep.algorithms.choice import build_algorithm
from truestep.data.load import load_data
from truestep.data.render import Renderer
from truestep.engines.setup import EngineSetup, check_supported, engine_factory
from truestep.engines.splits import check_attention_is_ours
from truestep.engines.torch.engine import TorchEngine
from truestep.environments.verifiers.tasks import with_tasks
from truestep.interfaces import Engine, Sampler
from truestep.launch.layout import Layout, is_started_as_rank, trainer_accelerators
from truestep.models.config import ModelConfig
from truestep.models.language_model import LanguageModel
from truestep.models.loading import (
    as_trained,
    load_description,
    load_frozen,
    load_trainable,
    read_architecture,
    starting_weights,
)
from truestep.models.lora import report_coverage
from truestep.models.probes.cuda import FOR_DECODING, FOR_TRAINING
from truestep.models.probes.fast_paths import as_loaded
from truestep.models.quantized import saved_format
from truestep.recipes.recipe import Recipe
from truestep.runs.shared import SharedFolder
from truestep.samplers.builtin import BuiltinSampler
from truestep.samplers.config import AnySamplerConfig, SamplerConfig, Served
from truestep.samplers.spread import SpreadSampler
from truestep.samplers.vllm.start import Student, free_shared_devices, start_sampler
from truestep.system.devices import claim_device, count_accelerators, keep_fp32_exact, pick_device, pick_dtype
from truestep.system.ranks import ONE_RANK, Ranks
from truestep.training.checks.critic import check_critic
from truestep.training.checks.footprint import plan_footprint
from truestep.training.checks.plan import Plan, plan_data, with_plain_models
from truestep.training.checks.renderers import Renderers
from truestep.training.checks.routes import check_routers
from truestep.training.checks.settings import check_for_training
from truestep.training.checks.weights import check_served_weights, check_weights
from truestep.training.components import Components, RunInputs
from truestep.training.critic import Critic
from truestep.training.export import write_as_computed
from truestep.training.revisions import with_commits, with_set_commits
from truestep.training.scoring import open_environment, open_scorer
from truestep.training.teachers import load_teachers


def assemble(
    recipe: Recipe, renderers: Renderers, run: RunInputs, ranks: Ranks = ONE_RANK, trains: bool = True
) -> Components:
    """The recipe's model paths are those of plain Hugging Face models."""
    algorithm = build_algorithm(recipe.algorithm, recipe.rollout, recipe.teachers[0].top_k if recipe.teachers else 0)
    algorithm.ranks = ranks
    tokenizer = renderers.student.tokenizer
    if recipe.vllm_sampler:
        free_shared_devices(recipe.vllm_sampler, ranks)
    if ranks.group is None:
        leave_reserved_accelerators(recipe)
    device = pick_device(recipe.model.device)
    dtype = pick_dtype(recipe.model.dtype, device)
    keep_fp32_exact(device, dtype)
    model = ranks.locally(lambda: _load_student(recipe, tokenizer, trains, is_sharded=ranks.group is not None))
    is_whole = ranks.group is None or recipe.samples_in_process
    teachers = ranks.locally(lambda: load_teachers(recipe, renderers, model, is_whole))
    if trains and recipe.model.lora:
        report_coverage(as_trained(model, recipe.model), recipe.model.lora, recipe.engine.adapts_experts)
    spare = _spare_memory(recipe, ranks, trains)
    engine = build_engine(recipe, recipe.model, model, ranks, spare, trains)
    critic = _build_critic(recipe, renderers, ranks, spare) if trains else None

    with ExitStack() as starting:
        place = run.scratch or Path(starting.enter_context(TemporaryDirectory()))
        teacher = teachers.start(recipe, renderers, model.vocabulary, ranks, place, starting)
        sampler: Sampler
        if recipe.vllm_sampler:
            others = [critic.engine] if critic else []
            served = _with_plain_weights(recipe, renderers.student, ranks, place / "served", starting)
            student = Student(served, model, renderers.student, engine, device, dtype, trains, others)
            sampler = start_sampler(recipe.vllm_sampler, student, ranks, place / "sampler", starting)
        else:
            sampler = _local_sampler(recipe.sampler, model, spare, ranks)
        if trains:
            check_routers(recipe, model, sampler, dtype)
        servers = starting.pop_all() if recipe.servers else ExitStack()
    if recipe.servers:
        atexit.register(servers.close)
    averages = teachers.averages(recipe, ranks)
    return Components(
        recipe,
        renderers.student,
        model,
        sampler,
        engine,
        algorithm,
        teacher,
        device,
        dtype,
        ranks,
        run,
        servers,
        critic,
        averages,
    )


def assemble_for_own_loop(
    given: Recipe,
    train_rows: Iterable[Mapping[str, Any]] | None,
    allow_change: Collection[str],
    join_ranks: Callable[[], Ranks],
) -> Components:
    def plan() -> Plan:
        nonlocal given
        given = with_set_commits(given, ranks, reads_train=train_rows is None, reads_eval=True)
        need_prompts = given.environment.needs_prompts
        if has_rows := train_rows is not None or given.data.train is not None or not need_prompts:
            check_for_training(given, has_eval=given.has_eval)
        rows = with_tasks(given.environment.verifiers, given.data, train_rows, None)
        data = ranks.locally(
            lambda: load_data(given.data, given.seed, *rows, need_train=has_rows, need_prompts=need_prompts)
        )
        scorer = open_scorer(given, environment, opened, ranks)
        return ranks.locally(lambda: plan_data(plain, data, scorer, environment))

    def folder(plan: Plan) -> SharedFolder:
        fingerprints = plan.data.fingerprints | (environment.fingerprints if environment else {})
        return opened.enter_context(SharedFolder(given, fingerprints, plan.total_steps, allow_change, ranks))

    with ExitStack() as cleanup:
        joined = join_ranks() if is_started_as_rank() else None
        given = with_commits(given, joined or ONE_RANK)
        plain = with_plain_models(given, cleanup)
        check_supported(plain.model, plain.engine, read_architecture(plain.model))
        check_critic(plain)
        ranks = joined or join_ranks()  # which may advise torchrun, so only for a recipe that could run
        check_weights(plain, is_sharded=ranks.group is not None)
        environment = open_environment(given, cleanup, ranks)
        parts = assemble(plain, Renderers.load(plain, environment), RunInputs(given, plan, folder), ranks)
        if environment:
            parts.resources.callback(environment.close)
        weakref.finalize(parts, cleanup.pop_all().close)  # `save` reads a merged model even after `close`
    opened = parts.resources
    return parts


def _with_plain_weights(recipe: Recipe, renderer: Renderer, ranks: Ranks, folder: Path, closing: ExitStack) -> Served:
    """Servers would quantise in their own way, so they get the values that the trainer computes with."""
    if not (recipe.model.quantize or saved_format(recipe.model)):
        return recipe.served
    check_served_weights(recipe)
    folder = ranks.gather(folder)[0]
    if ranks.is_main:
        closing.callback(shutil.rmtree, folder, ignore_errors=True)
    ranks.on_main(lambda: write_as_computed(recipe.model, renderer, folder))
    plain = recipe.model.model_copy(update={"path": str(folder), "revision": None, "quantize": None})
    return replace(recipe.served, model=plain)


def _local_sampler(config: AnySamplerConfig, model: LanguageModel, spare: int, ranks: Ranks) -> Sampler:
    config = config if isinstance(config, SamplerConfig) else SamplerConfig()  # where nothing is sampled
    if not config.is_installed:
        return SpreadSampler(BuiltinSampler(model, config, spare), ranks)
    sampler = config.load_factory()(model.module, model.tokenizer)
    return SpreadSampler(sampler, ranks, partial(as_loaded, model))  # so that it can call the model's own forward


def leave_reserved_accelerators(recipe: Recipe) -> None:
    device = pick_device(recipe.model.device)
    free = trainer_accelerators(recipe, count_accelerators(device))
    if recipe.reserved_accelerators and free and device.index is None:
        claim_device(device, free[0])


def _spare_memory(recipe: Recipe, ranks: Ranks, trains: bool) -> int:
    layout, uses_reference = Layout(ranks.size, ranks.local_size), trains and recipe.algorithm.uses_reference
    return min(ranks.gather(plan_footprint(recipe, layout, ranks.group is not None, trains, uses_reference).spare))


def build_engine(
    recipe: Recipe, config: ModelConfig, model: LanguageModel, ranks: Ranks, spare: int, trains: bool
) -> Engine:
    """For the policy or its critic, which `config` describes."""
    uses_reference = trains and recipe.algorithm.uses_reference and not config.has_value_head
    if ranks.group is not None:
        check_attention_is_ours(config, recipe.engine, model)
        dtype = pick_dtype(config.dtype, device := pick_device(config.device))
        setup = EngineSetup(
            config, recipe.engine, recipe.optimizer, recipe.seed, model, device, dtype, spare, uses_reference, ranks
        )
        return engine_factory(recipe.engine.name)(setup)
    trains_in_full = trains and not model.adapter
    reference = load_frozen(config, model.tokenizer) if trains_in_full and uses_reference else None
    if reference:
        reference.vocabulary = model.vocabulary
    engine = TorchEngine(model, recipe.engine, recipe.optimizer, spare, reference)
    if trains_in_full and model.dtype.itemsize < 4:
        engine.set_masters(starting_weights(config))
    return engine


def _build_critic(recipe: Recipe, renderers: Renderers, ranks: Ranks, spare: int) -> Critic | None:
    if not (config := recipe.value_model):
        return None
    tokenizer = renderers.student.tokenizer
    if ranks.group is None:
        model = load_trainable(config, tokenizer, recipe.seed, FOR_TRAINING)
    else:
        model = ranks.locally(lambda: load_description(config, tokenizer, FOR_TRAINING))
    return Critic(build_engine(recipe, config, model, ranks, spare, trains=True), renderers.critic, recipe, ranks)


def _load_student(recipe: Recipe, tokenizer: Any, trains: bool, is_sharded: bool) -> LanguageModel:
    """On one device, what is trained. Beside a sharded engine, the sampler's copy, if the sampler needs one."""
    if is_sharded and not recipe.samples_in_process:
        return load_description(recipe.model, tokenizer, FOR_TRAINING)
    cuda_paths = FOR_TRAINING + FOR_DECODING if recipe.samples_in_process else FOR_TRAINING
    if trains:
        return load_trainable(recipe.model, tokenizer, recipe.seed, cuda_paths)
    return load_frozen(recipe.model, tokenizer, cuda_paths=cuda_paths)
