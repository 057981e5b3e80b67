"""Trusts nothing: before the first step, finds what each server does, and compares its log-probs with the trainer's."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from truestep.config import RolloutConfig
from truestep.data.images import to_image_ref
from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.interfaces import Engine
from truestep.metrics.warning_signs import GAP_ALARM
from truestep.models.config import LoraConfig
from truestep.models.vision import IMAGE_MODEL_TYPES, tower_modules
from truestep.records import ForwardOptions, Prompt, Request, Row
from truestep.samplers.vllm.limits import ROUTES_FLAG, UNTRUNCATED
from truestep.samplers.vllm.sampler import VllmSampler
from truestep.servers.pool import ServerPool
from truestep.servers.survey import TEXT, ServerInfo, answers, is_ours
from truestep.system.devices import dtype_name

logger = logging.getLogger(__name__)

_MOST_ROUNDING = 0.15  # of the mean gap; bf16 against fp32 gives about 0.02
_REMEDIES = {
    "layers": "Start it with the arguments that `truestep check` prints, or train full weights.",
    "head or embedding": "Start it with --enable-lora-embedding-modules, or take those out of model.lora.targets.",
    "routers": "Take them out of model.lora.targets.",
    "vision tower": "Set model.freeze_vision=true, or start it with --enable-tower-connector-lora.",
}


def common_info(infos: dict[str, ServerInfo], rollout: RolloutConfig | None) -> ServerInfo:
    """The first server's, with the shortest context of all. `rollout` is how training samples, if it does."""
    first_url, first = next(iter(infos.items()))
    for url, its in infos.items():
        if its.has_masks != first.has_masks:
            raise UserError(f"sampler.url: {url} and {first_url} differ in --return-sampling-mask. Start all alike.")
        if its.has_routes != first.has_routes:
            raise UserError(f"sampler.url: {url} and {first_url} differ in {ROUTES_FLAG}. Start all alike.")
        if rollout:
            _check_fit_for_training(url, its, rollout)
    return replace(first, context=min(its.context for its in infos.values()))


class Probe:
    """The engine must still have the weights that the run starts from."""

    def __init__(
        self, sampler: VllmSampler, pool: ServerPool, engine: Engine, masks: bool, dtype: torch.dtype, routes: bool
    ) -> None:
        self._sampler, self._pool, self._engine = sampler, pool, engine
        self._sampling = RolloutConfig(max_new_tokens=12, top_k=50 if masks else 0, replay_routes=routes)
        self._dtype = dtype_name(dtype)

    def check_model(self, prompt: Prompt, infos: dict[str, ServerInfo], path: str) -> float:
        url, gap = max(self._gaps(prompt), key=lambda pair: pair[1])
        found = f"The vLLM server at {url} gives log-probs that differ from the trainer's by {gap:.2g} on average"
        if gap > _MOST_ROUNDING and prompt.vision:
            raise UserError(
                f"{found}, but only with an image. Give it model.processor_kwargs as --mm-processor-kwargs."
            )
        if gap > _MOST_ROUNDING:
            held = f"it was started with {infos[url].model}" if url in infos else "it has restarted"
            held += ", and has since been sent an earlier run's weights" if url in infos and is_ours(infos[url]) else ""
            raise UserError(f"{found}, so it has another model than {path}: {held}. Start it afresh, with {path}.")
        if gap > GAP_ALARM[self._dtype]:
            logger.warning(
                f"{found}; up to {GAP_ALARM[self._dtype]:g} is normal in {self._dtype}. Likely cause: it computes in "
                "another dtype, is quantised, or resizes images differently. Start it as `truestep check` prints, "
                "install torchvision beside the trainer, or correct for it with algorithm.importance_weights=token."
            )
        return gap

    def check_adapter(self, module: Any, lora: LoraConfig, text: Prompt, image: Prompt | None) -> None:
        """vLLM drops the parts of an adapter that it is not set up for, and says so only in its log.

        A new adapter does nothing, so each part is made to do a lot, on the server alone, where that must show.
        """
        weights = {name: weight.cpu() for name, weight in self._engine.weights()}
        parts = {name: _part_of(name, module) for name in weights}
        for part in sorted(set(parts.values())):
            if (prompt := image if part == "vision tower" else text) is None:
                continue
            self._sampler.load_weights(weights.items(), 0)
            rounding = max(gap for _, gap in self._gaps(prompt))
            amplified = {name: _amplified(weight, lora) for name, weight in weights.items() if parts[name] == part}
            self._sampler.load_weights((weights | amplified).items(), 0)
            url, gap = min(self._gaps(prompt), key=lambda pair: pair[1])
            if gap <= max(3 * rounding, 1e-4):
                raise UserError(
                    f"The vLLM server at {url} drops the adapter's weights for the {part}. {_REMEDIES[part]}"
                )
        self._sampler.load_weights(weights.items(), 0)

    def takes(self, prompt: Prompt) -> bool:
        """A server may be set up for text alone, which matters only if the data has images, and then says so."""
        try:
            self._draw(prompt)
        except UserError:
            return False
        return True

    def _draw(self, prompt: Prompt) -> list[tuple[str, Any]]:
        (call,) = self._sampler.calls(Request(prompt, samples=4, seed=(0,)), self._sampling)
        with self._sampler.awake():
            return answers(self._pool, call)

    def _gaps(self, prompt: Prompt) -> list[tuple[str, float]]:
        gaps, options = [], ForwardOptions(replay=self._sampling.truncates)
        for url, drawn in self._draw(prompt):
            rollouts = [replace(rollout, prompt=prompt) for rollout in drawn]
            outputs = self._engine.forward(rollouts, options)
            gap = torch.cat([ours.logprobs - theirs.logprobs for ours, theirs in zip(outputs, rollouts, strict=True)])
            gaps.append((url, gap.abs().mean().item()))
        return gaps


def check_untouched(infos: dict[str, ServerInfo], path: str) -> None:
    """For a run that sends no full weights. What a few small updates changed would pass for rounding."""
    for url in (url for url, its in infos.items() if is_ours(its)):
        raise UserError(
            f"The vLLM server at {url} holds an earlier run's weights, and this run would not replace them. "
            f"Start it afresh, with {path}."
        )


def image_prompt(renderer: Renderer, module: Any) -> Prompt | None:
    if module.config.model_type not in IMAGE_MODEL_TYPES:
        return None
    grey = Image.radial_gradient("L"), Image.linear_gradient("L"), Image.linear_gradient("L").rotate(90)
    row = Row([{"role": "user", "content": TEXT}], images=(to_image_ref(Image.merge("RGB", grey), Path()),))
    try:
        return renderer.prompt(row)
    except UserError:  # without a processor it is trained on text
        return None


def _check_fit_for_training(url: str, info: ServerInfo, rollout: RolloutConfig) -> None:
    if rollout.truncates and rollout.replay and not info.has_masks:
        at_one = ", at rollout.temperature=1" if info.has_raw_logprobs and rollout.temperature != 1 else ""
        raise UserError(
            f"The vLLM server at {url} returns no sampling masks, which replay needs. Start it with "
            "--return-sampling-mask --logprobs-mode processed_logprobs. If it lacks those, as vLLM-Ascend 0.23 does, "
            f"{UNTRUNCATED}{at_one}."
        )
    if info.has_raw_logprobs and rollout.temperature != 1:
        raise UserError(
            f"The vLLM server at {url} returns raw log-probs, from before the temperature. Start it with "
            "--logprobs-mode processed_logprobs. If it ignores that, as vLLM-Ascend 0.23 does, set "
            "rollout.temperature=1."
        )
    if info.has_masks and not rollout.truncates:
        logger.warning(
            f"The vLLM server at {url} sends the whole vocabulary as the mask of every token, which is slow. "
            "Start it without --return-sampling-mask, or set rollout.top_k."
        )


def _part_of(name: str, module: Any) -> str:
    def names(parts: Sequence[Any]) -> tuple[str, ...]:
        return tuple(f"{place}." for place, child in module.named_modules() if any(child is part for part in parts))

    if name.startswith(names(tower_modules(module))):
        return "vision tower"
    if name.rpartition(".lora_")[0].endswith((".gate", ".router")):
        return "routers"
    ends = names([module.get_output_embeddings(), module.get_input_embeddings()])
    return "head or embedding" if name.startswith(ends) else "layers"


def _amplified(weight: Tensor, lora: LoraConfig) -> Tensor:
    """In place of the factor that starts at 0: one that adds about as much as a layer's input is large."""
    if weight.any():
        return weight
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return (noise * math.sqrt(lora.rank) / lora.plain_alpha).to(weight.dtype)
