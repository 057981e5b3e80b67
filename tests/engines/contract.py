"""The contract of an engine: whatever its layout, it computes what the PyTorch engine computes on one device.

    results = contract.observe_all(models, {"name": "torch", "data_parallel": 2}, ["grpo", "topk"], folder)
    contract.assert_agree(results["grpo"], contract.expected(models, "grpo"))

`models` is the fixture of that name. A case of your own is a `Case` in place of a name.
"""

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import forked
import naive
import tiny
import torch
import toy
from tiny_vision import picture, save_vision_model

from truestep.models import compiling, loading
from truestep.models.language_model import LanguageModel
from truestep.records import ForwardOptions

LR = 1e-3
OPTIMIZER = {"eps": 1e-4, "max_grad_norm": 0.05, "weight_decay": 0.1}
TRUNCATED = {"max_new_tokens": 9, "temperature": 0.7, "top_k": 30, "top_p": 0.9, "stop_ids": toy.STOP_IDS}
WHOLE = {"max_new_tokens": 9, "stop_ids": toy.STOP_IDS}
TEXT_ROWS = [{"question": question} for question in ("one", "a rather longer question", "and a third")]
IMAGE_ROWS = [
    {"question": "<image>and<image>?", "images": [picture(96, 24, 1), picture(24, 60, 2)]},
    {"question": "no picture, but enough words to give this row a replica of its own, with no image on it"},
    {"question": "<image>", "images": [picture(48, 24, 3)]},
]
TOP_K_LOSS = {"name": "distill", "loss": "forward_kl_topk"}
K1_LOSS = {"name": "distill", "loss": "k1", "policy_gradient": True, "dual_clip": 3}
LORA = {"lora": {"rank": 3, "alpha": 6}}


@dataclass(frozen=True, eq=False)
class Case:
    student: str  # a key of `models`
    algorithm: dict = field(default_factory=dict)
    rollout: dict = field(default_factory=lambda: TRUNCATED)
    teacher: str | None = None
    teacher_top_k: int = 8
    model: dict = field(default_factory=dict)
    engine: dict = field(default_factory=dict)
    rows: list = field(default_factory=lambda: TEXT_ROWS)
    forces_routes: int = 0  # among that many of the experts
    later_rows: list | None = None  # of the second update, if they are others


CASES = {
    "grpo": Case("qwen3"),
    "grpo, tied, with KL and entropy": Case("qwen2", {"kl_coef": 0.5, "entropy_coef": 0.05}),
    "grpo, one group, recomputed": Case("llama", rows=TEXT_ROWS[:1], engine={"gradient_checkpointing": True}),
    "grpo, by sequence": Case("llama", {"aggregation": "seq-mean-token-mean"}),
    "top-k distillation": Case("qwen2", TOP_K_LOSS, WHOLE, "qwen3"),
    "k1 distillation": Case("qwen3", K1_LOSS, TRUNCATED, "llama"),
    "exact distillation": Case("llama", {"name": "distill", "loss": "jsd"}, TRUNCATED, "qwen3", teacher_top_k=0),
    "images": Case("qwen3_vl", K1_LOSS, WHOLE, "qwen3_vl teacher", rows=IMAGE_ROWS),
    "images, then none": Case("qwen3_vl", rows=IMAGE_ROWS, later_rows=TEXT_ROWS),
    "lora": Case("qwen3", {"kl_coef": 0.5}, model=LORA),
    "lora with images": Case("qwen3_vl", model=LORA, rows=IMAGE_ROWS),
}
ROUTER_LOSSES = {"router_aux_coef": 0.1, "router_z_coef": 0.01}
LATENT_LORA = {
    "lora": LORA["lora"] | {"targets": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "lm_head"]}
}
RECOMPUTED = {"gradient_checkpointing": True}
EXPERT_CASES = {
    "experts": Case("qwen3_moe", ROUTER_LOSSES | {"kl_coef": 0.5}, forces_routes=4),
    "one group on half the experts": Case("qwen3_moe", rows=TEXT_ROWS[:1], forces_routes=2, engine=RECOMPUTED),
    "mixtral, routing freely": Case("mixtral", ROUTER_LOSSES, TRUNCATED | {"replay_routes": False}),
    "deepseek": Case("deepseek_v3", ROUTER_LOSSES, forces_routes=8, engine=RECOMPUTED),
    "deepseek with lora, routing freely": Case(
        "deepseek_v3", {}, TRUNCATED | {"replay_routes": False}, model=LATENT_LORA
    ),
    "experts with images": Case("qwen3_vl_moe", rows=IMAGE_ROWS, forces_routes=4),
}


@dataclass
class Observed:
    losses: list
    norms: list
    logprobs: list  # of each update's examples, scored without gradients before it
    gradients: list  # of each update
    change: dict  # of the weights, over all updates


def save_models(folder):
    def vary_norms_and_biases(model):
        biases = (buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias"))
        for parameter in (*model.parameters(), *biases):
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)

    paths = {f: tiny.save_model(folder / f, f, edit=vary_norms_and_biases) for f in ("llama", "qwen2", "qwen3")}
    for seed, name in enumerate(("qwen3_vl", "qwen3_vl teacher")):
        options = {"image_side": 3, "edit": vary_norms_and_biases, "num_key_value_heads": 2}
        paths[name] = save_vision_model(folder / name, "qwen3_vl", seed, **options)
    options |= tiny.EXPERTS
    paths["qwen3_vl_moe"] = save_vision_model(folder / "qwen3_vl_moe", "qwen3_vl_moe", **options)
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 512}
    for family, config in {
        "qwen3_moe": {"norm_topk_prob": False},
        "mixtral": {"sliding_window": tiny.WINDOW},
        "deepseek_v3": {"num_hidden_layers": 4, "rope_parameters": yarn | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    }.items():
        paths[family] = tiny.save_model(folder / family, family, edit=vary_norms_and_biases, **config)
    return paths


def build(models, case, engine):
    teacher = {"path": models[case.teacher], "top_k": case.teacher_top_k, "device": "cpu"} if case.teacher else None
    return naive.build(
        models[case.student],
        model=case.model,
        teacher=teacher,
        algorithm=case.algorithm,
        rollout=case.rollout,
        optimizer=OPTIMIZER,
        engine={"tokens_per_pass": 60} | case.engine | engine,
    )


def examples_for(parts, rows):
    groups = naive.sample(parts, rows)
    groups = parts.teacher.score(groups) if parts.teacher else groups
    examples = naive.flat(parts.algorithm.examples(groups, [[index, -1.0, 0.5] for index in range(len(groups))]))
    assert len({len(example.ids) for example in examples}) > 1
    return [replace(example, old_logprobs=example.logprobs) for example in examples]


def observe(models, case, engine, save_to=None, resume_from=None):
    """Two updates, with a checkpoint between them in `save_to`. With `resume_from`, only the second."""
    case = (CASES | EXPERT_CASES).get(case, case)
    parts = build(models, case, engine)
    engine, needs = parts.engine, ForwardOptions(parts.algorithm.options.temperature, parts.algorithm.options.replay)
    updates = [examples_for(parts, rows) for rows in (case.rows, case.later_rows or case.rows)]
    if case.forces_routes:
        updates = [naive.with_random_routes(examples, case.forces_routes) for examples in updates]
    start, seen = _copied(engine.weights()), Observed([], [], [], [], {})
    if resume_from:
        parts.ranks.each(lambda: engine.load(Path(resume_from)))
    for examples in updates[1:] if resume_from else updates:
        if parts.recipe.algorithm.uses_reference:
            reference = engine.forward(examples, needs, reference=True)
            examples = [replace(e, reference_logprobs=s.logprobs) for e, s in zip(examples, reference, strict=True)]
        seen.logprobs.append(torch.cat([scores.logprobs for scores in engine.forward(examples, needs)]))
        loss, scores = engine.forward_backward(examples, parts.algorithm.loss(examples))
        assert torch.allclose(torch.cat([one.logprobs for one in scores]), seen.logprobs[-1], atol=1e-4)
        seen.losses.append(loss)
        seen.gradients.append(_copied(engine.gradients()))
        seen.norms.append(engine.step(LR))
        if save_to and len(seen.norms) == 1:
            parts.ranks.each(lambda: engine.save_weights(Path(save_to, "weights")))
            parts.ranks.each(lambda: engine.save_optimizer(Path(save_to, "optimizer")))
            with engine.offloaded():
                pass
    seen.change = {name: weight - start[name] for name, weight in _copied(engine.weights()).items()}
    return seen


def observe_all(models, engine, cases, folder, resume_from=None):
    """By case. Case number i leaves its checkpoint in `folder / str(i)`, or resumes from `resume_from / str(i)`."""
    ranks = math.prod(engine.get(f"{kind}_parallel", 1) for kind in ("data", "tensor", "pipeline", "context"))
    first, *others = forked.on_ranks(ranks, _observe_here, models, engine, cases, folder, resume_from)
    for other in others:
        assert [(one.losses, one.norms) for one in other] == [(one.losses, one.norms) for one in first]
    return dict(zip(cases, first, strict=True))


_expected = {}


def expected(models, case):
    if case not in _expected:
        _expected[case] = observe(models, case, {})
    return _expected[case]


def assert_agree(actual, expected):
    """A resumed `actual` is compared on its one update, and on the whole change."""
    assert min(expected.norms) > OPTIMIZER["max_grad_norm"], "clipping is not active"
    first = len(expected.norms) - len(actual.norms)
    for update, (ours, theirs) in enumerate(zip(actual.gradients, expected.gradients[first:], strict=True), first):
        # The second update starts from weights that already differ by rounding.
        _assert_close(ours, theirs, 1e-3 if update else 1e-4, f"gradient {update + 1}")
    _assert_close(actual.change, expected.change, 1e-3, "change")
    for name in ("losses", "norms", "logprobs"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name)[first:], rtol=1e-4, atol=1e-4)


def overflow_then_update(models, engine):
    """In fp16, from a scale that is too large: the norms of the two updates, and the second one's gradient."""
    parts = build(models, replace(CASES["grpo"], model={"dtype": "fp16"}), engine)
    examples, norms = examples_for(build(models, CASES["grpo"], engine), TEXT_ROWS), []
    for parts.engine.loss_scale.value in (2.0**24, 2.0**8):
        parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
        gradient = _copied(parts.engine.gradients())
        norms.append((parts.engine.step(LR), parts.engine.loss_scale.value))
    return norms, gradient


def assert_scaling_changes_nothing(models, results):
    reference = expected(models, "grpo")
    for ((overflowed, lowered), (norm, _)), gradient in results:
        assert not math.isfinite(overflowed) and lowered == 2.0**21
        assert abs(norm / reference.norms[0] - 1) < 0.01
        _assert_close(gradient, reference.gradients[0], 0.03, "gradient")


def observe_with_flex_attention(models, case, engine, compiled_layers=False):
    """By torch's own on the CPU, which is slow and right. Also the graphs that were compiled.

    On rank 1 it has given way, as it may on any one rank.
    """

    def tuned(model, *_):
        model.features.flex_attention = os.environ["RANK"] != "1"
        model.features.compiled_layers = compiled_layers
        return model

    with (
        mock.patch.object(loading, "tuned_to_device", tuned),
        mock.patch.object(compiling, "BACKEND", "aot_eager"),
        mock.patch("truestep.engines.setup.is_cuda", lambda _: True),
        mock.patch("truestep.models.cpu_kernels.build_kernels", lambda: None),  # which a GPU's layers never have
        mock.patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),
        mock.patch.object(LanguageModel, "fall_back", side_effect=AssertionError),
    ):
        return observe(models, case, engine | {"tokens_per_pass": 1000}), compiling.Compiler.graphs_in_process


def _observe_here(models, engine, cases, folder, resume_from):
    if resume_from:
        return [observe(models, case, engine, resume_from=resume_from / str(i)) for i, case in enumerate(cases)]
    return [observe(models, case, engine, save_to=folder / str(i)) for i, case in enumerate(cases)]


def _copied(tensors):
    return {name: tensor.detach().double().clone() for name, tensor in tensors}


def _assert_close(actual, expected, tolerance, what):
    """Each tensor in relative norm. A gradient that is 0 but for rounding, as a key's bias has, is left out."""
    assert actual.keys() >= expected.keys()
    rounding = 1e-6 * max(tensor.norm() for tensor in expected.values())
    for name, ours in actual.items():
        theirs = expected.get(name, torch.zeros(()))
        error, size = (ours - theirs).norm(), theirs.norm()
        assert error <= tolerance * size or max(ours.norm(), size) <= rounding, f"{what} of {name}: {error / size:.1e}"
