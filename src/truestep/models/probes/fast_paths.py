"""Turns on each fast path that reproduces the model's own forward on a small probe. CUDA's are in `cuda.py`."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truestep.models.attention import Unsupported
from truestep.models.decoding.decoders import Decoder, open_decoder
from truestep.models.head import LinearHead
from truestep.models.language_model import LanguageModel, reason_of
from truestep.models.layers import decoder_layers, wrapped_forwards
from truestep.models.packing import hidden_states, pack_rollouts
from truestep.models.values import ValueHead
from truestep.records import Prompt, Request, Rollout
from truestep.system.devices import send

logger = logging.getLogger(__name__)

_SAMPLES = 2
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm", "einsum")
# Relative error. Even in fp64, `transformers` computes norms and softmaxes in fp32.
TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.03}


def enable_fast_paths(model: LanguageModel) -> None:
    rollouts = probe_rollouts(model, prompt_lengths=(9, 5), shared_prefix=2, tokens=3)
    with torch.no_grad():
        expected = own_states(model, rollouts)

    def shared_prompts() -> None:
        _check_windows(model)
        _check_isolation(model, rollouts)
        _compare(model, hidden_states(model, rollouts), expected)
        _compare(model, decoded_states(model, rollouts), expected)

    if not isinstance(model.module.get_output_embeddings(), ValueHead):
        _try(model, "support_head", lambda: _check_head(model, expected))
    _try(model, "shared_prompts", shared_prompts)
    _try(model, "cached_decoding", lambda: _compare(model, decoded_states(model, rollouts), expected))


def enable_fp32_residual(model: LanguageModel) -> None:
    rollouts = probe_rollouts(model, prompt_lengths=(9, 5), shared_prefix=2, tokens=3)

    def check() -> None:
        _check_no_wide_products(model, rollouts)
        _compare(model, decoded_states(model, rollouts), expected)
        states, gradient = with_gradient(model, hidden_states, rollouts)
        _compare(model, states, expected)
        if gradient is not None and not gradient.isfinite().all():
            raise Unsupported("its gradient is not finite")

    if model.dtype.itemsize < 4:
        with torch.no_grad():
            expected = own_states(model, rollouts)
        _try(model, "fp32_residual", check)


@torch.no_grad()
def _try(model: LanguageModel, feature: str, check: Callable[[], None]) -> None:
    model.use(replace(model.features, **{feature: True}))
    try:
        check()
    except Exception as error:  # a model that was not written for a fast path may fail in any way on it
        model.use(replace(model.features, **{feature: False}))
        model.declined[feature] = reason_of(error)
        logger.info(f"This model runs without {feature.replace('_', ' ')}: {model.declined[feature]}.")


def probe_rollouts(
    model: LanguageModel, prompt_lengths: Sequence[int], shared_prefix: int, tokens: int
) -> list[Rollout]:
    generator = torch.Generator().manual_seed(0)
    special = {*model.vocabulary.banned, *model.tokenizer.all_special_ids}
    ordinary = torch.tensor([i for i in range(min(model.vocabulary.size, 2000)) if i not in special])

    def ids(count: int) -> Tensor:
        return ordinary[torch.randint(len(ordinary), (count,), generator=generator)]

    shared = ids(shared_prefix)
    prompts = [Prompt(torch.cat([shared, ids(length - shared_prefix)])) for length in prompt_lengths]
    return [Rollout(prompt, ids(tokens)) for prompt in prompts for _ in range(_SAMPLES)]


@contextlib.contextmanager
def as_loaded(model: LanguageModel) -> Iterator[None]:
    """Meanwhile, the model's forward is its own."""
    features = model.features
    model.use(replace(features, shared_prompts=False, fp32_residual=False))
    try:
        yield
    finally:
        model.use(features)


def own_states(model: LanguageModel, rollouts: Sequence[Rollout]) -> Tensor:
    """As `hidden_states`, by the model's own forward on one sequence at a time."""
    with as_loaded(model):
        outputs = (model.forward(torch.cat([rollout.prompt.ids, rollout.ids[:-1]])[None])[0] for rollout in rollouts)
        return torch.cat([hidden[0, -len(rollout.ids) :] for hidden, rollout in zip(outputs, rollouts, strict=True)])


@torch.inference_mode()
def decoded_states(model: LanguageModel, rollouts: Sequence[Rollout]) -> Tensor:
    """As `hidden_states`, token by token."""
    decoder, first = start_decoding(model, rollouts)
    ids = torch.stack([rollout.ids for rollout in rollouts])
    return torch.stack([first, *(decoder.advance(column) for column in ids.T[:-1])], dim=1).flatten(0, 1)


def start_decoding(model: LanguageModel, rollouts: Sequence[Rollout]) -> tuple[Decoder, Tensor]:
    requests = [Request(rollout.prompt, _SAMPLES, seed=()) for rollout in rollouts[::_SAMPLES]]
    decoder = open_decoder(model, requests, len(rollouts), len(rollouts[0].ids))
    return decoder, decoder.admit(requests)


@torch.enable_grad()
def with_gradient(
    model: LanguageModel, states_of: Callable[[LanguageModel, Sequence[Rollout]], Tensor], rollouts: Sequence[Rollout]
) -> tuple[Tensor, Tensor | None]:
    """The states, and a gradient of the first trained layer's weights, which has come back through all later ones."""
    by_layer = ([p for p in layer.parameters() if p.requires_grad] for layer in decoder_layers(model.module))
    if not (weights := next(filter(None, by_layer), None)):
        with torch.no_grad():
            return states_of(model, rollouts), None
    with model.recomputing(True):  # or a large model's activations might not fit a small device
        states = states_of(model, rollouts)
    direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)) / states.numel() ** 0.5
    gradients = torch.autograd.grad(states, weights, send(direction.to(states.dtype), model.device), allow_unused=True)
    parts = [torch.zeros_like(w) if g is None else g for w, g in zip(weights, gradients, strict=True)]
    return states.detach(), torch.cat([part.flatten() for part in parts])


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).float().norm() / expected.float().norm())


def _compare(model: LanguageModel, actual: Tensor, expected: Tensor) -> None:
    if not (error := relative_error(actual, expected)) <= TOLERANCE[model.dtype]:
        raise Unsupported(f"its own forward differs by {error:.1g}")


def _check_head(model: LanguageModel, states: Tensor) -> None:
    # A soft cap only shows on large logits, and a bias only on small ones.
    head, count = LinearHead.of(model.module), min(256, model.vocabulary.size)
    ids = torch.arange(count, device=model.device).expand(2, -1)
    for size in (0.01, 1, 100):
        own = model.own_logits(states[:2] * size)
        _compare(model, head.whole(states[:2] * size), own)
        _compare(model, head.picked(states[:2] * size, ids), own[:, :count])


def _check_no_wide_products(model: LanguageModel, rollouts: Sequence[Rollout]) -> None:
    """Some routers and recurrent layers multiply in fp32 on purpose, which autocast would undo."""

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_cast = getattr(function, "__name__", "") in _PRODUCTS and torch.is_autocast_enabled(model.device.type)
            if is_cast and all(x.dtype == torch.float32 for x in args if isinstance(x, Tensor)):
                raise Unsupported("its layers have products in fp32")
            return function(*args, **kwargs or {})

    def watched(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(model.device.type, model.dtype), Watch():
            return forward(*args, **kwargs)

    without_adapter = model.adapter.disable_adapter() if model.adapter else contextlib.nullcontext()
    with without_adapter, wrapped_forwards(decoder_layers(model.module), watched):
        own_states(model, rollouts[:1])


def _check_windows(model: LanguageModel) -> None:
    """The probe is shorter than any real window, so a window that only the model's own mask applies would go unseen."""
    config = model.module.config.get_text_config()
    slides = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if slides else "full_attention"]
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has {' and '.join(sorted(others))} layers")
    if not model.attention_layers:
        raise Unsupported("its attention cannot be replaced")
    if any(layer.style.window for layer in model.attention_layers) != ("sliding_attention" in kinds):
        raise Unsupported("its sliding window is not passed to its attention")


@torch.enable_grad()
def _check_isolation(model: LanguageModel, rollouts: list[Rollout]) -> None:
    """A leak between packed sequences may be smaller than rounding, but its gradient is not exactly 0."""
    embedded: list[Tensor] = []

    def as_leaf(_module: object, _inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[0].clone()

    tree, _ = pack_rollouts(model.module, rollouts)
    last = max(range(len(rollouts)), key=lambda index: tree.paths[index][-1])
    with model.module.get_input_embeddings().register_forward_hook(as_leaf):
        states = hidden_states(model, rollouts).unflatten(0, (len(rollouts), -1))[last]
    (gradient,) = torch.autograd.grad(states[:, 0].sum(), embedded[0])
    if gradient[0].index_fill(0, send(torch.from_numpy(tree.paths[last]), model.device), 0).any():
        raise Unsupported("its layers carry state from one packed sequence to the next")
