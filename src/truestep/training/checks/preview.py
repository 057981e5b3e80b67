"""What a run says of its model as it loads it, and what an episode looks like, for `check`."""

import contextlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from truestep.algorithms.config import PolicyConfig
from truestep.engines.config import EngineConfig
from truestep.launch.layout import Layout, needs_group
from truestep.models.ends import listed_vocabulary, with_end_of_replies
from truestep.models.loading import build_without_weights, prepare_for_training
from truestep.models.lora import report_coverage
from truestep.records import Transcript
from truestep.samplers.config import SamplerConfig
from truestep.system.devices import count_accelerators, free_memory, pick_device
from truestep.training.assembly import assemble
from truestep.training.checks.footprint import plan_footprint
from truestep.training.checks.one_gpu import on_one_gpu
from truestep.training.checks.plan import Plan
from truestep.training.components import RunInputs


def preview_model(plan: Plan) -> None:
    recipe, tokenizer = plan.recipe, plan.renderers.student.tokenizer
    module = build_without_weights(recipe.model)
    vocabulary = listed_vocabulary(module, tokenizer, recipe.model)
    with_end_of_replies(vocabulary, tokenizer, recipe.data.template_kwargs, is_taught=not recipe.samples)
    if recipe.model.lora:
        prepare_for_training(module, recipe.model, recipe.seed)
        report_coverage(module, recipe.model.lora, recipe.engine.adapts_experts)


def preview_gpu(plan: Plan) -> list[str]:
    """For a recipe of one device, on a machine with no accelerator to measure it against."""
    recipe = plan.recipe
    is_alone = recipe.engine.data_parallel in (1, "auto") and not needs_group(recipe, recipe.engine.rank_multiple)
    if not is_alone or recipe.servers or recipe.cluster.address or count_accelerators(pick_device(recipe.model.device)):
        return []
    return [on_one_gpu(recipe, plan.longest)]


def preview_episode(plan: Plan) -> Iterator[str]:
    """Played by the starting model on the built-in sampler, whichever the run would use."""
    model = plan.recipe.model.model_copy(update={"compile": False})
    alone = {
        "teacher": None,
        "critic": None,
        "algorithm": PolicyConfig(),
        "engine": EngineConfig(),
        "sampler": SamplerConfig(),
    }
    recipe = plan.recipe.model_copy(update={"model": model, **alone})
    footprint = plan_footprint(recipe, Layout(1, 1), is_sharded=False, trains=False, uses_reference=False)
    if footprint.sizes.weights > free_memory(footprint.device):
        yield f"No episode is played, as the model does not fit {footprint.device}. Try it with a smaller model.path."
        return
    rows = plan.data.train if plan.recipe.samples else next(iter(plan.data.eval.values()))
    with contextlib.closing(assemble(recipe, plan.renderers, RunInputs(recipe, lambda: plan), trains=False)) as parts:
        groups = parts.rollouts.held_out([rows[0]], recipe.rollout.temperature, samples=1, first=0)
        ((rollout,),) = parts.rollouts.score(groups, step=1)
    assert rollout.episode
    yield "One episode of that row. The model's tokens, which alone are trained, stand between ⟦ and ⟧:"
    for number, transcript in enumerate(rollout.transcripts):
        if number:
            rewriter = "The agent or the chat template" if recipe.environment.has_agent else "The chat template"
            yield f"{rewriter} rewrites history here, so the episode branches:"
        yield _marked(transcript, plan.renderers.student.tokenizer) + "\n"
    rewards = ", ".join(f"{name} {value}" for name, value in rollout.rewards.items())
    yield (
        f"It ended after {len(rollout.turn_lengths)} turn(s) and {rollout.episode.tool_calls} call(s): "
        f"{rollout.error or rollout.episode.end_reason}. Rewards: {rewards or 'none'}."
    )


def _marked(transcript: Transcript, tokenizer: Any) -> str:
    ids = [*transcript.prompt.ids.tolist(), *transcript.ids.tolist()]
    runs = groupby(zip(transcript.sampled.tolist(), ids, strict=True), lambda pair: pair[0])
    texts = ((is_sampled, tokenizer.decode([token for _, token in run])) for is_sampled, run in runs)
    return "".join(f"⟦{text}⟧" if is_sampled else text for is_sampled, text in texts)
