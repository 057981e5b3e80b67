"""The checks. Each returns the errors that it measured, or raises."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from truestep.models.language_model import Features
from truestep.models.loading import load_module, prepare_for_training
from truestep.models.probes.cuda import enable_cuda_paths, suits
from truestep.records import Prompt, Request, Rollout, Routes, flat
from truestep.runs.logs import read_lines
from truestep.selftest.models import save_text_model, save_vision_model
from truestep.selftest.reference import (
    compare_logprobs,
    compare_tensors,
    load_own,
    own_gradients,
    own_logits,
    own_logprobs,
    own_routed,
)
from truestep.selftest.worker import Failed, Setting, Skipped
from truestep.system.devices import describe, has_bf16_units, is_cuda, pick_device
from truestep.training.api import Result, build, train
from truestep.training.components import Components

# Three queries to a key, since kernels favour powers of two. The weights are large enough for a wrong mask to show.
_SIZES: dict[str, Any] = {
    "vocab_size": 2048,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.1,
}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
_BASIC = ("shared_prompts", "support_head", "cached_decoding")
_TEMPERATURE = 0.8
_ROLLOUT = {
    "prompts_per_step": 2,
    "samples_per_prompt": 3,
    "max_new_tokens": 40,
    "temperature": _TEMPERATURE,
    "top_k": 20,
    "top_p": 0.9,
    "stop_ids": list(range(1000, 1040)),  # so that completions differ in length
}
_UNTRUNCATED = {"top_k": 0, "top_p": 1.0}
# They share a prefix, and span several blocks of a fused attention.
_ROWS: list[dict[str, Any]] = [
    {"question": f"Go on counting: {' '.join(map(str, range(first, last)))}"} for first, last in ((0, 90), (7, 19))
]
# So large an epsilon makes AdamW's first update follow the gradient's size, and not only its sign.
_OPTIMIZER = {"lr": 1.0, "eps": 1.0, "max_grad_norm": None}


def describe_device(setting: Setting) -> str:
    device = pick_device(setting.device, "--device")
    if (total := torch.ones(3, device=device).sum().item()) != 3:
        raise Failed(f"1 + 1 + 1 is {total} on {device}.")
    setting.facts.update(device=str(device), half="fp16" if is_cuda(device) and not has_bf16_units(device) else "bf16")
    setting.facts["torch"] = str(torch.__version__)  # with the CUDA build, which a wheel's metadata may leave out
    return f"{describe(device)}, torch {torch.__version__}"


def fp32_residual(setting: Setting) -> str:
    if setting.dtype == "fp32":
        raise Skipped("only in half precision")
    return _fast_path(setting, ["fp32_residual", *_BASIC])


def window_and_soft_cap(setting: Setting) -> str:
    caps: dict[str, Any] = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "query_pre_attn_scalar": 32}
    path = save_text_model(setting.folder, "gemma2", sliding_window=150, **_SIZES | caps)
    return _against_own(setting, build(_recipe(setting, path)), load_own(path))


def packed_base(setting: Setting) -> str:
    if not find_spec("bitsandbytes"):
        raise Skipped("bitsandbytes is not installed")
    return lora(setting, "nf4")


def lora(setting: Setting, quantize: str | None = None) -> str:
    """Under a base in 4 bits, the reference has plain weights that were rounded on the CPU."""
    path = _text_model(setting)
    parts = build(_recipe(setting, path, model={"lora": {"rank": 8, "alpha": 16}, "quantize": quantize}))
    (own := load_own(path)).load_state_dict(load_module(parts.recipe.model, torch.float32).state_dict())
    prepare_for_training(own, parts.recipe.model, seed=0)
    with torch.no_grad():
        for name, weight in parts.engine.weights():  # an adapter starts at 0, where it would change nothing
            weight.copy_(own.get_parameter(name).normal_(std=0.05))
    return _against_own(setting, parts, own)


def experts(setting: Setting) -> str:
    """The reference is given the sampler's routes, since in half precision it would choose some others."""
    path = save_text_model(setting.folder, "qwen3_moe", **_SIZES | _EXPERTS)
    return _against_own(setting, build(_recipe(setting, path, rollout={"replay_routes": True})), load_own(path))


def split_model(setting: Setting, engine: dict[str, Any]) -> str:
    """With experts, but where the engine cannot split those. Each token is given others than it was drawn with."""
    has_experts = engine["name"] != "torch" or "tensor_parallel" not in engine
    path = save_text_model(setting.folder, "qwen3_moe", **_SIZES | _EXPERTS) if has_experts else _text_model(setting)
    parts = build(_recipe(setting, path, model={"compile": False}, engine=engine))
    return _against_own(setting, parts, load_own(path), moves_routes=has_experts)


def image(setting: Setting) -> str:
    path = save_vision_model(setting.folder, **_SIZES)
    pixels = np.random.default_rng(0).integers(0, 256, (24, 48, 3), dtype=np.uint8)
    rows = [_ROWS[0], _ROWS[1] | {"image": Image.fromarray(pixels)}]
    return _against_own(setting, build(_recipe(setting, path)), load_own(path), rows)


def grpo_step(setting: Setting) -> str:
    path = _text_model(setting)
    return _first_step_against_own(setting, path, _train(setting, path, "run", rewards=[_mean_id]), _policy_losses)


def distillation_step(setting: Setting) -> str:
    path, teacher_path = _text_model(setting), save_text_model(setting.folder / "teacher", "qwen2", seed=1, **_SIZES)
    teacher = {"path": teacher_path, "device": setting.device, "dtype": setting.dtype, "top_k": 0}
    algorithm = {"name": "distill", "loss": "reverse_kl", "max_loss": None}
    result = _train(setting, path, "run", teacher=teacher, algorithm=algorithm, rollout=_UNTRUNCATED)
    own_teacher = load_own(teacher_path).requires_grad_(False)

    def losses(own: Any, prompt: Prompt, ids: Tensor, _sample: Mapping[str, Any]) -> Tensor:
        student = (own_logits(own, prompt, ids) / _TEMPERATURE).log_softmax(1)
        return (student.exp() * (student - own_logits(own_teacher, prompt, ids).log_softmax(1))).sum(1)

    return _first_step_against_own(setting, path, result, losses)


def episodes(setting: Setting) -> str:
    """In several micro-batches, which share a system prompt."""
    path = _text_model(setting)
    sections = {"data": {"system": "Count with care. " * 6}, "engine": {"tokens_per_pass": 640}, "rewards": [_mean_id]}
    environment = {"respond": lambda messages: "Go on.", "max_turns": 3, "in_process": True}
    result = _train(setting, path, "run", environment=environment, rollout={"max_new_tokens": 12}, **sections)
    return _first_step_against_own(setting, path, result, _policy_losses)


def save_and_resume(setting: Setting) -> str:
    """From a copy of the first step's checkpoint, since an accelerator need not repeat that step bit for bit."""
    path = _text_model(setting)
    sections = {"rewards": [_mean_id], "steps": 2, "checkpoint": {"every": 1}, "optimizer": {"lr": 0.1}}
    whole = _train(setting, path, "whole", **sections)
    shutil.copytree(whole.path, setting.folder / "resumed", ignore=shutil.ignore_patterns("step-000002*", "model"))
    resumed = _train(setting, path, "resumed", **sections)
    if resumed.metrics[0] != whole.metrics[0]:
        raise Failed("The run started again, and did not resume.")
    if len({str([sample["completion_ids"] for sample in _samples(run, 2)]) for run in (whole, resumed)}) > 1:
        raise Failed("The resumed run drew other samples than the unbroken one.")
    return compare_tensors("weights' change", _change(path, resumed), _change(path, whole), setting.dtype)


def _text_model(setting: Setting) -> str:
    return save_text_model(setting.folder / "start", "qwen2", tie_word_embeddings=True, **_SIZES)


def _recipe(setting: Setting, path: str, **sections: Any) -> dict[str, Any]:
    defaults = {
        "model": {"path": path, "device": setting.device, "dtype": setting.dtype},
        "rollout": _ROLLOUT,
        "optimizer": _OPTIMIZER,
        "engine": {"data_parallel": 1},
    }
    return sections | {key: value | sections.get(key, {}) for key, value in defaults.items()}


def _fast_path(setting: Setting, features: Sequence[str], **sections: Any) -> str:
    """With these features and no others."""
    path = _text_model(setting)
    parts = build(_recipe(setting, path, model={"compile": False}, **sections))
    parts.model.declined = {name: why for name, why in parts.model.declined.items() if name in features}
    parts.model.use(Features(**{name: name not in parts.model.declined for name in features}))
    return _against_own(setting, parts, load_own(path))


def _cuda_path(setting: Setting, features: Sequence[str]) -> str:
    """No other is even tried, so that none which spoils the device can hide these."""
    if not is_cuda(torch.device(setting.device)):
        raise Skipped("only on CUDA")
    if not (features := tuple(name for name in features if suits(name, torch.device(setting.device)))):
        raise Skipped("only from Ampere on")
    path = _text_model(setting)
    parts = build(_recipe(setting, path, model={"compile": False}))
    enable_cuda_paths(parts.model, features)
    if off := [name for name in features if not getattr(parts.model.features, name)]:
        raise Failed(f"{off[0]} is off: {parts.model.declined.get(off[0], 'what it builds on is off')}.")
    return _against_own(setting, parts, load_own(path))


plain_path = partial(_fast_path, features=[], rollout=_UNTRUNCATED | {"max_new_tokens": 6})
shared_prompts = partial(_fast_path, features=["shared_prompts", "cached_decoding"])
support_head = partial(_fast_path, features=["support_head"], rollout={"max_new_tokens": 6})
cached_decoding = partial(_fast_path, features=["cached_decoding"])
flex_attention = partial(_cuda_path, features=["flex_attention"])
paged_kernel = partial(_cuda_path, features=["paged_kernel"])
compiled_layers = partial(_cuda_path, features=["flex_attention", "paged_kernel", "compiled_layers"])
cuda_graphs = partial(_cuda_path, features=["paged_kernel", "cuda_graphs"])


def _against_own(
    setting: Setting, parts: Components, own: Any, rows: Iterable[Mapping[str, Any]] = _ROWS, moves_routes: bool = False
) -> str:
    requests = [Request(prompt, 3, (index,)) for index, prompt in enumerate(parts.prompts(rows))]
    groups = parts.sampler.collect(parts.sampler.submit(requests, parts.recipe.rollout))
    rollouts = [_with_next_experts(rollout) if moves_routes else rollout for rollout in flat(groups)]
    examples = [replace(r, advantages=torch.full_like(r.logprobs, index - 2)) for index, r in enumerate(rollouts)]
    parts.engine.loss_scale.value = min(parts.engine.loss_scale.value, 64)  # no step follows that could lower it
    _, outputs = parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
    for feature, reason in parts.model.declined.items():
        raise Failed(f"{feature} was turned off: {reason}.")

    supports = [rollout.support.tolist() if rollout.support else None for rollout in rollouts]
    expected = []
    for rollout, support in zip(rollouts, supports, strict=True):
        with own_routed(own, rollout.routes):
            expected.append(own_logprobs(own, rollout.prompt, rollout.ids, support, _TEMPERATURE))
    torch.cat([(2.0 - index) * logprobs for index, logprobs in enumerate(expected)]).mean().backward()
    sampled = (rollout.logprobs for rollout in rollouts)
    return ", ".join(
        [
            *([] if moves_routes else [compare_logprobs("sampler", sampled, expected, setting.dtype)]),
            compare_logprobs("trainer", (one.logprobs for one in outputs), expected, setting.dtype),
            compare_tensors("gradient", dict(parts.engine.gradients()), own_gradients(own), setting.dtype),
        ]
    )


def _with_next_experts(rollout: Rollout) -> Rollout:
    assert rollout.routes
    return replace(rollout, routes=Routes((rollout.routes.whole() + 1) % _EXPERTS["num_experts"]))


def _policy_losses(own: Any, prompt: Prompt, ids: Tensor, sample: Mapping[str, Any]) -> Tensor:
    supports = [support or [token] for support, token in zip(sample["supports"], ids.tolist(), strict=True)]
    logprobs = own_logprobs(own, prompt, ids, supports, _TEMPERATURE)[[bool(its) for its in sample["supports"]]]
    return -sample["advantage"] * (logprobs - logprobs.detach()).exp()


def _mean_id(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) / len(ids) for ids in completion_ids]


def _train(setting: Setting, path: str, name: str, **sections: Any) -> Result:
    run = {"steps": 1, "output": str(setting.folder / name), "log": {"supports": True}, "scoring": {"in_process": True}}
    return train(_recipe(setting, path, **run | sections), train_rows=_ROWS)


def _first_step_against_own(setting: Setting, path: str, result: Result, losses: Callable[..., Tensor]) -> str:
    own, samples = load_own(path), _samples(result, 1)
    sequences = [(Prompt(torch.tensor(s["prompt_ids"])), torch.tensor(s["completion_ids"]), s) for s in samples]
    torch.cat([losses(own, *sequence) for sequence in sequences]).mean().backward()
    expected = {name: -gradient / (gradient.abs() + 1) for name, gradient in own_gradients(own).items()}
    gap = torch.tensor([result.metrics[0]["logp_diff_abs_mean"]])
    return ", ".join(
        [
            compare_logprobs("gap", [gap], [torch.zeros(1)], setting.dtype),
            compare_tensors("update", _change(path, result), expected, setting.dtype),
        ]
    )


def _samples(result: Result, step: int) -> list[dict[str, Any]]:
    return list(read_lines(result.path / f"samples/step-{step:06}.jsonl"))


def _change(start: str, result: Result) -> dict[str, Tensor]:
    before, after = load_own(start), load_own(str(result.path / "model"))
    return {name: (weight - before.get_parameter(name)).detach() for name, weight in after.named_parameters()}
