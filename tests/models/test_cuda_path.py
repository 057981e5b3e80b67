"""The CUDA path, whole, on a pretended device: its numbers, its waits, and how each part gives way."""

import math
import pkgutil
from dataclasses import replace

import naive
import pytest
import tiny
import torch
import toy
import transformers
from on_policy import naive_loss, taught
from pretended_gpu import Graph, StrayTensor, paged_attention, pretended_gpu

import truestep
from truestep.algorithms.interface import MetricsAccumulator
from truestep.models import compiling, cuda_graphs
from truestep.models.attention import flex as flex_attention
from truestep.models.probes.cuda import FOR_DECODING, FOR_TRAINING
from truestep.selftest import CHECKS
from truestep.selftest.worker import Setting
from truestep.system.devices import send

pytest.importorskip("truestep.models.decoding.paged_kernel")
pytestmark = pytest.mark.cuda

PATHS = {*FOR_TRAINING, *FOR_DECODING}
ROLLOUT = {"max_new_tokens": 9, "temperature": 0.7, "top_k": 12, "top_p": 0.9, "stop_ids": toy.STOP_IDS[::2]}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), head_dim=16, initializer_range=0.1)


@pytest.fixture
def gpu():
    with pretended_gpu() as gpu:
        yield gpu


@pytest.fixture
def unprobed(monkeypatch):
    """Turns the paths on at once, for tests of what they do. The probe takes longer than those."""

    def enable(model, wanted):
        model.features = replace(model.features, **dict.fromkeys(wanted, True))

    monkeypatch.setattr("truestep.models.loading.enable_cuda_paths", enable)


def build(path, rollout=ROLLOUT, **sections):
    model = {"device": "cuda", "dtype": "fp32"} | sections.pop("model", {})
    return naive.build(path, model=model, rollout=rollout, **sections)


def paths_on(model):
    return {name for name in PATHS if getattr(model.features, name)}


def sampled(parts, prompts=2, samples=3, **sampling):
    groups = naive.sample(parts, [f"Question {number}?" for number in range(prompts)], samples, **sampling)
    return naive.flat(parts.algorithm.examples(groups, [list(range(samples))] * prompts))


def assert_exact(parts, path):
    module, examples = naive.load(path), sampled(parts)
    for example in examples:
        assert torch.allclose(example.logprobs, naive.logprobs(module, example, 0.7), atol=5e-5)
    naive_loss(module, examples).backward()
    gradients = {name: gradient.cpu() for name, gradient in naive.backward(parts, examples)[1].items()}
    naive.assert_same_gradients(gradients, naive.gradients(module))


def test_the_pretended_device_refuses_a_stray_tensor_and_counts_waits(gpu):
    on_device, on_host = send(torch.ones(3, 3), torch.device("cuda")).requires_grad_(), torch.ones(3, 3)
    for stray in (torch.add, torch.mm, lambda x, y: torch.cat([x, y]), lambda x, y: torch.embedding(x, y.long())):
        with pytest.raises(StrayTensor):
            stray(on_device, on_host)
    on_device.register_hook(lambda gradient: gradient * on_host)
    with pytest.raises(StrayTensor):
        (on_device * 2).sum().backward()
    with gpu.counting() as counts:
        on_device[0, 0].item(), on_device.tolist(), on_device.cpu(), on_device.nonzero(), on_device[on_device > 0]
        on_host.to("cuda"), torch.tensor([1], device="cuda"), on_device[[0, 1]], on_device[torch.tensor([0])]
        send(on_host, on_device.device), on_device + 1
    assert counts["waits"] == 9


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "fp32") for name in ("FlexAttention", "CUDA graphs", "window and soft cap", "distillation step")),
        ("episodes", "fp32"),
        *((name, "bf16") for name in ("plain path", "paged kernel", "compiled layers", "LoRA", "image")),
        *((name, "fp16") for name in ("GRPO step with replay", "save and resume")),
    ],
)
def test_the_self_test_holds(gpu, tmp_path, name, dtype):
    pkgutil.resolve_name(CHECKS[name])(Setting("cuda", dtype, tmp_path))
    assert gpu.counts["operations"] > 1000


def support_sets(rollout):
    """Rounding may swap two ids that are nearly as likely."""
    return rollout.support and list(map(set, rollout.support.tolist()))


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.2}])
def test_graphs_draw_what_a_cpu_draws_while_rows_come_and_go(unprobed, path, monkeypatch, sampling):
    monkeypatch.setattr("truestep.models.decoding.distribution._FIRST_WIDTH", 20)  # so that some tokens are drawn again
    monkeypatch.setattr("truestep.models.decoding.paged_decoder.PAGES_AT_ONCE", 3)
    monkeypatch.setattr(cuda_graphs, "_FEWEST_ROWS", 2)
    settings = {"rollout": {"max_new_tokens": 12, "stop_ids": toy.STOP_IDS[::2]}, "sampler": {"max_rows": 7}}
    questions = [row["question"] for row in toy.ROWS[:5]]
    expected = naive.flat(naive.sample(naive.build(path, **settings), questions, **sampling))
    with pretended_gpu() as gpu:
        parts = build(path, **settings)
        with gpu.counting() as counts:
            actual = naive.flat(naive.sample(parts, questions, **sampling))
    assert paths_on(parts.model) == PATHS and 2 <= counts["captures"] < counts["replays"] / 2
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.ids.tolist(), ours.finish_reason) == (theirs.ids.tolist(), theirs.finish_reason)
        assert support_sets(ours) == support_sets(theirs)
        assert torch.allclose(ours.logprobs, theirs.logprobs, atol=1e-5)


def test_sampling_waits_twice_in_32_tokens_and_launches_little_for_each(unprobed, gpu, tmp_path):
    never_ends = tiny.save_model(tmp_path, head_dim=16, edit=lambda model: model.lm_head.weight[tiny.EOS].zero_())
    parts, launches = build(never_ends, rollout={"top_k": 5}), {}
    for tokens in (32, 96):
        with gpu.counting() as counts:
            assert {len(example.ids) for example in sampled(parts, max_new_tokens=tokens)} == {tokens}
        assert (counts["waits"], counts["captures"]) == (tokens // 16 + 2, 2)  # each capture is checked
        assert gpu.joins[-2:] == ["side", "main"]
        launches[tokens] = counts["launches"]
    assert (launches[96] - launches[32]) / 64 < 20


ALGORITHMS = [
    {},
    {"name": "gspo", "importance_weights": "sequence", "entropy_coef": 0.1, "mask_truncated": True},
    {"name": "distill", "loss": "forward_kl_topk"},
    {"name": "distill", "loss": "k1", "policy_gradient": True},
    {"name": "distill", "loss": "jsd"},
]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_update_waits_once_and_attends_once_in_each_layer_of_a_pass(unprobed, gpu, path, algorithm):
    distills = algorithm.get("name") == "distill"
    teacher = {"path": path, "temperature": 0.3, "dtype": "fp32", "top_k": 0 if algorithm.get("loss") == "jsd" else 4}
    parts = build(path, algorithm=algorithm, teacher=teacher if distills else None)
    examples = taught(parts, samples=6) if distills else sampled(parts, samples=6)
    for budget, passes in ((1000, 1), (1, 12)):
        parts.engine.tokens_per_pass, tally = budget, MetricsAccumulator()
        with gpu.counting() as counts:
            parts.engine.forward_backward(examples, parts.algorithm.loss(examples, tally))
        assert (counts["waits"], counts["attention calls"]) == (1, 2 * passes)
    with gpu.counting() as counts:
        assert parts.engine.step(1e-3) > 0 and tally.means()
    assert counts["waits"] == 2


def test_a_pass_launches_no_more_for_more_sequences_or_longer_ones(unprobed, gpu, path):
    parts, launches = build(path, rollout={"top_k": 4}), []
    for prompts, tokens in ((2, 4), (9, 30)):
        examples = sampled(parts, prompts, max_new_tokens=tokens)
        with gpu.counting() as counts:
            naive.backward(parts, examples)
        launches.append(counts["launches"])
    assert launches[1] <= launches[0]


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_learning_from_data_gives_what_a_cpu_gives_and_prepares_no_decoding(unprobed, path, tmp_path, name):
    rows = [{"prompt": row["question"], "completion": "yes", "chosen": "yes", "rejected": "no"} for row in toy.ROWS]
    rows = [
        {key: row[key] for key in row if (key == "completion") == (name == "sft") or key == "prompt"} for row in rows
    ]
    settings = {
        "algorithm": {"name": name},
        "rewards": [],
        "rows": rows,
        "eval_rows": rows[:2],
        "optimizer": {"eps": 1e-3},
    }
    expected = toy.train(path, tmp_path / "cpu", **settings).metrics
    with pretended_gpu() as gpu:
        actual = toy.train(path, tmp_path / "gpu", model={"device": "cuda", "dtype": "fp32"}, **settings).metrics
    assert gpu.counts["compiled calls"] and not gpu.counts["captures"]
    for key in ("loss", "grad_norm", "eval_loss"):
        assert actual[-1][key] == pytest.approx(expected[-1][key], rel=1e-4)


def test_a_users_loss_still_gets_one_sequence_on_the_cpu(unprobed, gpu, path):
    def mine(tokens, config):
        assert tokens.logprobs.dtype == torch.float64 and len(set(tokens.advantages.numpy())) == 1
        return -tokens.advantages * tokens.ratio * torch.ones(len(tokens.logprobs))

    assert_exact(build(path, algorithm={"loss": mine}, engine={"gradient_checkpointing": True}), path)


def fail(*_, **__):
    raise RuntimeError("no kernel image is available")


def without_full_blocks(monkeypatch):
    lists = flex_attention.block_lists
    monkeypatch.setattr(
        flex_attention, "block_lists", lambda *given: [x * (i % 4 != 2) for i, x in enumerate(lists(*given))]
    )


def with_wrong_key_gradients(monkeypatch):
    attend = flex_attention._attend
    monkeypatch.setattr(flex_attention, "_attend", lambda q, k, *others: attend(q, 2 * k - k.detach(), *others))


def with_a_short_kernel(monkeypatch):
    monkeypatch.setattr("pretended_gpu.paged_attention", lambda *given: paged_attention(*given[:6], 64, None))


def with_a_compiler(monkeypatch, on_layer):
    def call(function, /, *args, **kwargs):
        if "truestep_layout" in kwargs:
            on_layer(args[0].shape)
        return function(*args, **kwargs)

    monkeypatch.setattr(compiling, "_compiled", lambda: call)


def with_wrong_layers(monkeypatch, change):
    def call(function, /, *args, **kwargs):
        return function(change(args[0]), **kwargs) if "truestep_layout" in kwargs else function(*args)

    monkeypatch.setattr(compiling, "_compiled", lambda: call)


def with_a_frozen_input(monkeypatch):
    capture = cuda_graphs._capture

    def on_copies(function, inputs):
        return replace(capture(function, [x.clone() for x in inputs]), inputs=inputs)

    monkeypatch.setattr(cuda_graphs, "_capture", on_copies)


def compiling_each_shape(monkeypatch):
    seen = set()

    def on_layer(shape):
        compiling.Compiler.graphs_in_process += shape not in seen
        seen.add(shape)

    with_a_compiler(monkeypatch, on_layer)


def reading_in_a_layer(monkeypatch):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x) if x.isfinite().all() else x)


@pytest.mark.parametrize(
    ("fault", "lost", "cause"),
    [
        (lambda patch: patch.setattr(flex_attention, "flex_attention", fail), {"flex_attention"}, "no kernel image"),
        (without_full_blocks, {"flex_attention"}, "its kernel differs"),
        (with_wrong_key_gradients, {"flex_attention"}, "its kernel differs"),
        (lambda patch: patch.setattr("pretended_gpu.paged_attention", fail), set(FOR_DECODING), "no kernel image"),
        (with_a_short_kernel, set(FOR_DECODING), "its kernel differs"),
        (lambda patch: with_a_compiler(patch, fail), {"compiled_layers"}, "no kernel image"),
        (lambda patch: with_wrong_layers(patch, lambda x: x * 1.01), {"compiled_layers"}, "its forward differs"),
        (
            lambda patch: with_wrong_layers(patch, lambda x: 2 * x - x.detach()),
            {"compiled_layers"},
            "its gradient differs",
        ),
        (compiling_each_shape, {"compiled_layers"}, "anew for each number of tokens"),
        (lambda patch: patch.setattr(Graph, "capture_begin", fail), {"cuda_graphs"}, "no kernel image"),
        (lambda patch: patch.setattr(Graph, "replay", fail), {"cuda_graphs"}, "no kernel image"),
        (lambda patch: patch.setattr(Graph, "replay", lambda _: None), {"cuda_graphs"}, "replay differs"),
        (with_a_frozen_input, {"cuda_graphs"}, "its decoding differs"),
        (reading_in_a_layer, {"cuda_graphs"}, "waits for the device"),
    ],
)
def test_a_faulty_path_falls_back_at_start_with_a_warning_and_the_others_stay(gpu, path, caplog, fault, lost, cause):
    with pytest.MonkeyPatch.context() as patch:
        fault(patch)
        parts = build(path)
        assert paths_on(parts.model) == PATHS - lost
        assert_exact(parts, path)
    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert cause in warning


def test_in_bf16_too_a_kernel_that_misreads_one_token_in_64_falls_back(gpu, path):
    def misreading(query, keys, values, table, *others):
        tokens = torch.arange(table.shape[1])
        return paged_attention(query, keys, values, table[:, tokens * (tokens % 64 != 63)], *others)

    assert paths_on(build(path, model={"dtype": "bf16"}).model) == PATHS
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pretended_gpu.paged_attention", misreading)
        assert "its kernel differs" in build(path, model={"dtype": "bf16"}).model.declined["paged_kernel"]


def test_a_gpu_before_ampere_trains_without_flex_attention_and_without_a_warning(gpu, path):
    gpu.capability = (7, 5)
    parts = build(path, model={"dtype": "auto"})
    assert paths_on(parts.model) == PATHS - {"flex_attention"} and not parts.model.declined
    assert_exact(parts, path)


@pytest.mark.parametrize(
    ("target", "lost"),
    [("pretended_gpu.Graph.capture_begin", "cuda_graphs"), ("pretended_gpu.paged_attention", "paged_kernel")],
)
def test_a_path_that_fails_later_falls_back_too(unprobed, gpu, path, target, lost):
    parts = build(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, fail)
        assert_exact(parts, path)
    assert lost in parts.model.declined and paths_on(parts.model) >= set(FOR_TRAINING)


def test_a_path_that_spoils_the_device_ends_the_run_at_start_with_the_remedy(gpu, path):
    def spoil(*_, **__):
        gpu.wait = fail
        fail()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex_attention, "flex_attention", spoil)
        with pytest.raises(truestep.RunFailed, match=r"flex attention left cuda:0 unusable.*model\.compile=false"):
            build(path)


def test_a_run_can_resume_without_the_cuda_paths(unprobed, gpu, path, tmp_path):
    toy.train(path, tmp_path, model={"device": "cuda"}, steps=1)
    assert '"cuda_graphs": true' in (tmp_path / "run.json").read_text()
    with gpu.counting() as counts:
        last = toy.train(path, tmp_path, model={"device": "cuda", "compile": False}).metrics[-1]
    assert last["step"] == 2 and math.isfinite(last["grad_norm"]) and not counts["compiled calls"] + counts["captures"]


def test_a_sharded_engine_finds_its_paths_on_a_few_layers_of_each_kind(gpu, tmp_path, monkeypatch):
    from truestep.models import loading

    kinds = ["sliding_attention"] * 5 + ["full_attention"] * 3
    path = tiny.save_model(
        tmp_path, "gemma2", head_dim=16, num_hidden_layers=8, layer_types=kinds, initializer_range=0.05
    )
    tried, enable = [], loading.enable_cuda_paths
    monkeypatch.setattr(
        loading, "enable_cuda_paths", lambda model, wanted: enable(model, wanted) or tried.append(model)
    )
    config = loading.ModelConfig(path=path, lora={"rank": 2})
    model = loading.load_description(config, tiny.make_tokenizer(), FOR_TRAINING)
    assert model.features == tried[0].features and paths_on(model) == set(FOR_TRAINING)
    assert (tried[0].dtype, len(tried[0].attention_layers), len(model.attention_layers)) == (torch.bfloat16, 6, 8)
    assert model.features.fp32_residual and model.module.device.type == "cpu"


@pytest.mark.parametrize("method", ["ppo", "self", "bytes"])
def test_other_methods_give_a_cpus_numbers(path, tmp_path, unprobed, method):
    def numbers(device):
        model = {"device": device, "dtype": "fp32", "lora": {"rank": 2, "dora": True, "modules_to_save": ["norm"]}}
        sections = {
            "ppo": {"algorithm": {"name": "ppo", "reward_kl_coef": 0.1}, "critic": {"lr": 1e-3}},
            "self": {
                "teacher": {"name": "self", "context": "answer", "weights": "ema"},
                "algorithm": {"name": "distill"},
            },
            "bytes": {
                "teacher": {"path": other, "align": "bytes", "device": device, "dtype": "fp32"},
                "algorithm": {"name": "distill", "loss": "k1", "policy_gradient": True},
            },
        }[method]
        rewards, small = [{"model": classifier, "device": device, "dtype": "fp32"}], {"lr": 1e-3, "eps": 1e-3}
        rollout = {"samples_per_prompt": 2, "max_new_tokens": 3}
        run = toy.train(path, tmp_path / device, rewards, model=model, rollout=rollout, optimizer=small, **sections)
        return [line[name] for line in run.metrics for name in ("reward_mean", "grad_norm")]

    classifier = tiny.save_classifier(tmp_path / "classifier")
    other = tiny.save_model(tmp_path / "other", tokenizer=tiny.make_tokenizer(extra_specials=["<|x|>"]), head_dim=16)
    expected = numbers("cpu")
    with pretended_gpu():
        assert numbers("cuda") == pytest.approx(expected, rel=1e-3)
