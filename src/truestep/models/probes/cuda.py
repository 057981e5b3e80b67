"""Turns on each CUDA path that runs, stops compiling, and reproduces the model's own forward and gradient.

They are tried as a run uses them, so that it finds them compiled.
"""

import logging
from collections.abc import Callable, Collection
from functools import partial

import torch

from truestep.errors import RunFailed
from truestep.models.attention import Unsupported
from truestep.models.cuda_graphs import never_waiting
from truestep.models.decoding.paged_decoder import PagedDecoder
from truestep.models.language_model import LanguageModel
from truestep.models.packing import hidden_states
from truestep.models.probes.fast_paths import (
    TOLERANCE,
    as_loaded,
    decoded_states,
    own_states,
    probe_rollouts,
    relative_error,
    start_decoding,
    with_gradient,
)
from truestep.models.probes.kernels import check_flex_kernel, check_paged_kernel
from truestep.records import Rollout
from truestep.system.devices import has_bf16_units

logger = logging.getLogger(__name__)

FOR_TRAINING = ("flex_attention", "compiled_layers")
FOR_DECODING = ("paged_kernel", "cuda_graphs")
_LONGEST = 512  # tokens in a probe's sequence, and so a context that a model must have


def enable_cuda_paths(model: LanguageModel, wanted: Collection[str]) -> None:
    context = getattr(model.module.config.get_text_config(), "max_position_embeddings", None) or _LONGEST
    if not model.features.shared_prompts or model.dtype == torch.float64 or context < _LONGEST:
        return
    wanted = [feature for feature in wanted if suits(feature, model.device)]
    logger.info("Compiling and checking the CUDA paths. The first time, that can take minutes.")
    try:
        probe, decodes = _Probe(model), "paged_kernel" in wanted
    except Exception as error:  # such as too little memory for the comparison
        for feature in wanted:
            model.fall_back(feature, error)
        return

    def try_path(feature: str, *checks: Callable[[], None]) -> None:
        if feature in wanted:
            _try(model, feature, checks)

    try_path("paged_kernel", partial(check_paged_kernel, model), probe.check_decoding)
    try_path("flex_attention", partial(check_flex_kernel, model, probe.long), probe.check_training)
    if model.features.flex_attention or model.features.paged_kernel:
        try_path("compiled_layers", probe.check_training, *([probe.check_decoding] if decodes else []))
    if model.features.paged_kernel:
        try_path("cuda_graphs", probe.check_no_wait, probe.check_decoding)


def suits(feature: str, device: torch.device) -> bool:
    """Before Ampere, Triton uses no tensor cores. Decoding's attention can do without them, and training's cannot."""
    return feature != "flex_attention" or has_bf16_units(device)


def _try(model: LanguageModel, feature: str, checks: tuple[Callable[[], None], ...]) -> None:
    setattr(model.features, feature, True)
    try:
        for check in checks:
            if getattr(model.features, feature):  # else it has fallen back by itself
                check()
    except Exception as error:
        try:
            torch.ones(1, device=model.device).item()
        except RuntimeError:
            raise RunFailed(
                f"Trying {feature.replace('_', ' ')} left {model.device} unusable for this process ({error}). "
                "Set model.compile=false and teacher.compile=false, and report what `truestep selftest` prints."
            ) from error
        model.fall_back(feature, error)


class _Probe:
    """A path may be as far from the model's own forward as rounding explains, or thrice as far as the plain one."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        # In the long ones, some blocks of the mask are full, some empty and some mixed.
        self.long = probe_rollouts(model, prompt_lengths=(300, 70), shared_prefix=40, tokens=100)
        self._short = probe_rollouts(model, prompt_lengths=(150, 9, 5), shared_prefix=2, tokens=4)
        with as_loaded(model):  # also for what its backward pass recomputes
            self._states, self._gradient = with_gradient(model, own_states, self.long)
        with torch.no_grad():
            self._short_states = own_states(model, self._short)
        self._plain_errors = self._training_errors() | self._decoding_errors(self._short)

    def check_training(self) -> None:
        self._judge(self._training_errors())
        self._without_compiling(lambda: with_gradient(self._model, hidden_states, self._short))

    def check_decoding(self) -> None:
        self._judge(self._decoding_errors(self._short))
        self._without_compiling(lambda: self._judge(self._decoding_errors(self._short[:4])))

    @torch.inference_mode()
    def check_no_wait(self) -> None:
        self._model.features.cuda_graphs = False
        decoder, _ = start_decoding(self._model, self._short)
        assert isinstance(decoder, PagedDecoder)
        with never_waiting():
            decoder.try_kernel_step()
        self._model.features.cuda_graphs = True

    def _training_errors(self) -> dict[str, float]:
        states, gradient = with_gradient(self._model, hidden_states, self.long)
        errors = {"forward": relative_error(states, self._states)}
        if gradient is not None and self._gradient is not None:
            errors["gradient"] = relative_error(gradient, self._gradient)
        return errors

    def _decoding_errors(self, rollouts: list[Rollout]) -> dict[str, float]:
        states = decoded_states(self._model, rollouts)
        return {"decoding": relative_error(states, self._short_states[: len(states)])}

    def _judge(self, errors: dict[str, float]) -> None:
        for name, error in errors.items():
            if not error <= max(TOLERANCE[self._model.dtype] / 2, 3 * self._plain_errors[name]):
                raise Unsupported(f"its {name} differs from the model's own by {error:.1g}")

    def _without_compiling(self, work: Callable[[], object]) -> None:
        before = self._model.compiler.graphs
        work()
        if self._model.compiler.graphs > before:
            raise Unsupported("it is compiled anew for each number of tokens")
