"""What the checks compare with: the model's own forward and gradient, in fp32 on the CPU, one sequence at a time."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from truestep.records import Prompt, Routes
from truestep.selftest.worker import Failed

# The mean error of a log-prob, and the relative error of a gradient. About three times what rounding gives on a CPU.
_TOLERANCES = {"fp32": (1e-4, 1e-3), "bf16": (0.05, 0.1), "fp16": (0.01, 0.02)}


def load_own(path: str) -> Any:
    sees = hasattr(transformers.AutoConfig.from_pretrained(path), "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return auto.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def own_logits(module: Any, prompt: Prompt, ids: Tensor) -> Tensor:
    """[T, V]"""
    sequence, images = torch.cat([prompt.ids, ids])[None], dict(prompt.vision)
    if images:
        images["mm_token_type_ids"] = (sequence == module.config.image_token_id).int()
    return module(input_ids=sequence, use_cache=False, logits_to_keep=len(ids) + 1, **images).logits[0, :-1]


def own_logprobs(
    module: Any, prompt: Prompt, ids: Tensor, supports: Sequence[Sequence[int]] | None, temperature: float
) -> Tensor:
    """[T]"""
    logits = own_logits(module, prompt, ids) / temperature
    if supports is None:
        return logits.log_softmax(1).gather(1, ids[:, None])[:, 0]
    totals = torch.stack([row[list(support)].logsumexp(0) for row, support in zip(logits, supports, strict=True)])
    return logits.gather(1, ids[:, None])[:, 0] - totals


def own_routed(module: Any, routes: Routes | None) -> ExitStack:
    """Meanwhile a Qwen3-MoE takes these experts. The sequence's last token predicts nothing, and keeps its own."""

    def reroute(given: Tensor, _router: Any, _inputs: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, _, own = output
        taken = torch.cat([given.long(), own[-1:]])
        return logits, logits.softmax(1).gather(1, taken), taken

    hooks = ExitStack()
    for number, given in enumerate(routes.whole().unbind(1) if routes else ()):
        hooks.enter_context(module.model.layers[number].mlp.gate.register_forward_hook(partial(reroute, given)))
    return hooks


def own_gradients(module: Any) -> dict[str, Tensor]:
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}


def compare_logprobs(what: str, actual: Iterable[Tensor], expected: Iterable[Tensor], dtype: str) -> str:
    error = (torch.cat(list(actual)).double() - torch.cat(list(expected)).detach().double()).abs().mean().item()
    return _judged(what, error, _TOLERANCES[dtype][0])


def compare_tensors(what: str, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], dtype: str) -> str:
    """By the worst one. A tensor that is nearly 0, as the gradient of a key's bias is, counts against the whole."""
    floor = torch.stack([tensor.norm() for tensor in expected.values()]).norm() / 100
    errors = [
        (actual.get(name, torch.zeros(())).float().cpu() - tensor).norm() / (tensor.norm() + floor)
        for name, tensor in expected.items()
    ]
    return _judged(what, torch.stack(errors).max().item(), _TOLERANCES[dtype][1])


def _judged(what: str, error: float, tolerance: float) -> str:
    if not error <= tolerance:
        raise Failed(f"{what}: off by {error:.1e}, where rounding explains up to {tolerance:g}.")
    return f"{what} {error:.0e}"
