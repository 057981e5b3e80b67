"""Turns on each fast path that reproduces the model's own forward on a small probe."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from truestep.modeling.attention import Declined, Packed
from truestep.modeling.decoders import open_decoder
from truestep.modeling.head import LinearHead, OwnHead
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.packing import predicting_states, shared_opening
from truestep.records import Example, Prompt, Request

logger = logging.getLogger(__name__)

_PROMPT_LENGTHS, _OPENING, _SAMPLES, _TOKENS = (9, 5), 2, 2, 3
# Relative error. Even in fp64, `transformers` computes norms and softmaxes in fp32.
_TOLERANCE = {torch.float64: 1e-4, torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.1}


def enable_fast_paths(model: LanguageModel) -> None:
    examples = _probe_examples(model)
    with torch.no_grad():
        expected = torch.cat([_own_states(model, example) for example in examples])

    def shared_prompts() -> None:
        _check_windows(model)
        _check_isolation(model, examples)
        _compare(model, predicting_states(model, examples), expected)
        _compare(model, _decode(model, examples), expected)

    model.features.support_head = _passes(model, "support_head", lambda: _check_head(model, expected))
    if model.features.support_head:
        model.head = LinearHead.of(model.module)
    model.share_prompts(True)
    model.share_prompts(_passes(model, "shared_prompts", shared_prompts))
    model.features.cached_decoding = True
    if not model.features.shared_prompts:
        model.features.cached_decoding = _passes(
            model, "cached_decoding", lambda: _compare(model, _decode(model, examples), expected)
        )


@torch.no_grad()
def _passes(model: LanguageModel, feature: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except Exception as error:  # a model that was not written for a fast path may fail in any way on it
        reason = str(error) if isinstance(error, Declined) else f"trying it raised {error!r}"
        model.declined[feature] = reason
        logger.info(f"This model runs without {feature.replace('_', ' ')}: {reason}.")
        return False
    return True


def _probe_examples(model: LanguageModel) -> list[Example]:
    generator = torch.Generator().manual_seed(0)
    special = {*model.vocabulary.banned, *model.tokenizer.all_special_ids}
    ordinary = torch.tensor([i for i in range(min(model.vocabulary.size, 2000)) if i not in special])

    def ids(count: int) -> Tensor:
        return ordinary[torch.randint(len(ordinary), (count,), generator=generator)]

    opening = ids(_OPENING)
    prompts = [Prompt(torch.cat([opening, ids(length - _OPENING)])) for length in _PROMPT_LENGTHS]
    return [Example.of(prompt, ids(_TOKENS)) for prompt in prompts for _ in range(_SAMPLES)]


def _own_states(model: LanguageModel, example: Example) -> Tensor:
    hidden, _ = model.forward(torch.cat([example.prompt.ids, example.ids[:-1]])[None])
    return hidden[0, -len(example.ids) :]


def _decode(model: LanguageModel, examples: list[Example]) -> Tensor:
    requests = [Request(example.prompt, _SAMPLES, seed=()) for example in examples[::_SAMPLES]]
    decoder = open_decoder(model, requests, len(examples), _TOKENS)
    ids = torch.stack([example.ids for example in examples])
    states = [decoder.admit(requests), *(decoder.advance(column) for column in ids.T[:-1])]
    return torch.stack(states, dim=1).flatten(0, 1)


def _compare(model: LanguageModel, actual: Tensor, expected: Tensor) -> None:
    error = float((actual - expected).float().norm() / expected.float().norm())
    if not error <= _TOLERANCE[model.dtype]:
        raise Declined(f"its own forward differs by {error:.1g}")


def _check_head(model: LanguageModel, states: Tensor) -> None:
    # A soft cap only shows on large logits, and a bias only on small ones.
    ids = torch.arange(model.vocabulary.size, device=model.device)[:256]
    ours, own = LinearHead.of(model.module).rows(ids), OwnHead(model.own_logits).rows(ids)
    for size in (0.01, 1, 100):
        _compare(model, ours(states[:2] * size), own(states[:2] * size))


def _check_windows(model: LanguageModel) -> None:
    """The probe is shorter than any real window, so a window that only the model's own mask applies would go unseen."""
    config = model.module.config.get_text_config()
    slides = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if slides else "full_attention"]
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Declined(f"it has {' and '.join(sorted(others))} layers")
    windows: list[int | None] = []
    layout = Packed([[1]], on_layer=lambda _, style: windows.append(style.window))
    model.forward(torch.zeros(1, 1, dtype=torch.long), truestep_layout=layout)
    if not windows:
        raise Declined("its attention cannot be replaced")
    if any(windows) != ("sliding_attention" in kinds):
        raise Declined("its sliding window is not passed to its attention")


@torch.enable_grad()
def _check_isolation(model: LanguageModel, examples: list[Example]) -> None:
    """A leak between packed sequences may be smaller than rounding, but its gradient is not exactly 0."""
    embedded: list[Tensor] = []

    def as_leaf(_module: object, _inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[0].clone()

    with model.module.get_input_embeddings().register_forward_hook(as_leaf):
        second_group = predicting_states(model, examples)[_SAMPLES * _TOKENS :]
    (gradient,) = torch.autograd.grad(second_group[:, 0].sum(), embedded[0])
    opening = shared_opening([example.prompt for example in examples])
    if gradient[0, opening : _PROMPT_LENGTHS[0] + _SAMPLES * (_TOKENS - 1)].any():
        raise Declined("its layers carry state from one packed sequence to the next")
