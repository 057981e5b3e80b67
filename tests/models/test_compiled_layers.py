"""The real `torch.compile` on unmodified layers: one graph for all layers and lengths, or else the plain path."""

from dataclasses import replace

import cuda_codegen
import naive
import pretended_gpu
import pytest
import test_routes
import tiny
import torch
import transformers
from test_prefix_tree import assert_as_own, deep_examples, flex_on_the_cpu, with_flex  # noqa: F401

from truestep.models import compiling
from truestep.models.packing import hidden_states
from truestep.models.probes import fast_paths as probe

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("flex_on_the_cpu")]
MLP = transformers.models.llama.modeling_llama.LlamaMLP


def compiled(tmp_path, family="llama", **config):
    model, module = with_flex(tmp_path, family, **config)
    model.features.compiled_layers = True
    return model, module


@pytest.fixture
def kernel_in_torch(monkeypatch):
    """The operator stays, as the compiler must see it. Only what it launches is replaced."""
    paged_kernel = pytest.importorskip("truestep.models.decoding.paged_kernel")

    class Launcher:
        def __getitem__(self, grid):
            def launch(
                query, keys, values, table, rows, parts, masses, _pages, _width, _columns, reach, scale, **fixed
            ):
                parts[:] = pretended_gpu.paged_attention(
                    query, keys, values, table, rows, scale, reach, fixed["SOFTCAP"]
                )
                masses.zero_()

            return launch

    monkeypatch.setattr(paged_kernel, "_attend", Launcher())


def test_layers_train_and_decode_as_their_own_forward_and_stop_compiling(tmp_path, monkeypatch, kernel_in_torch):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    model, module = compiled(tmp_path, "qwen2", num_hidden_layers=9)
    model.features.paged_kernel, graphs = True, []
    for scale, prompts in ((1, (9, 5)), (4, (300, 20, 7))):
        with model.recomputing(scale > 1):
            assert_as_own(model, module, deep_examples(scale))
        examples = probe.probe_rollouts(model, prompts, shared_prefix=2, tokens=3 + scale)
        with torch.no_grad():
            torch.testing.assert_close(
                probe.decoded_states(model, examples), probe.own_states(model, examples), rtol=0, atol=1e-4
            )
        graphs.append(model.compiler.graphs)
    assert not model.declined and 3 <= graphs[0] == graphs[1] <= 4


def test_compiled_layers_record_and_replay_routes(tmp_path, monkeypatch, kernel_in_torch):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    monkeypatch.setattr("truestep.models.cpu_kernels.build_kernels", lambda: None)  # as on a GPU
    path = tiny.save_model(tmp_path, "qwen3_moe", head_dim=16, num_hidden_layers=9)
    parts = naive.build(path, rollout=test_routes.ROLLOUT, engine={"gradient_checkpointing": True})
    parts.model.features = replace(parts.model.features, flex_attention=True, paged_kernel=True, compiled_layers=True)
    own, examples = naive.load(path), test_routes.examples_of(parts)
    assert torch.equal(examples[0].routes.whole().long().sort().values, test_routes.own_routes(own, examples[0]))
    examples = naive.with_random_routes(examples, experts=4)
    naive.assert_same_gradients(naive.backward(parts, examples)[1], test_routes.backward_along_routes(own, examples))
    assert not parts.model.declined and 3 <= parts.model.compiler.graphs <= 4


def test_a_layer_that_cannot_be_compiled_falls_back_and_earlier_ones_are_recomputed_as_they_ran(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    model, module = compiled(tmp_path, num_hidden_layers=3)
    mlp = model.module.model.layers[1].mlp
    mlp.__class__ = type("Reading", (MLP,), {"forward": lambda self, x: MLP.forward(self, x) if x.sum() < 1e9 else x})
    with model.recomputing(True):
        assert_as_own(model, module, deep_examples())
    assert list(model.declined) == ["compiled_layers"] and model.features.flex_attention
    assert "runs without compiled layers" in caplog.text and "compiling it raised" in caplog.text


@torch.no_grad()
def test_layers_that_each_need_a_graph_fall_back_within_one_forward(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "MOST_GRAPHS_IN_A_FORWARD", 2)
    model, module = compiled(tmp_path, num_hidden_layers=6)
    numbered = type("Numbered", (MLP,), {"forward": lambda self, x: MLP.forward(self, x) + 0 * self.number})
    for number, layer in enumerate(model.module.model.layers):
        layer.mlp.__class__, layer.mlp.number = numbered, number
    assert_as_own(model, module, deep_examples(), gradients=False)
    assert model.declined == {"compiled_layers": "it is compiled anew for each layer"} and model.compiler.graphs == 4


@torch.no_grad()
def test_a_run_that_keeps_compiling_ends_on_the_plain_path(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "MOST_GRAPHS", 1)
    monkeypatch.setattr(torch._dynamo, "maybe_mark_dynamic", lambda *_: None)
    model, module = compiled(tmp_path)
    for scale in (1, 5, 7, 9, 11):
        assert_as_own(model, module, deep_examples(scale), gradients=False)
    assert list(model.declined) == ["compiled_layers", "flex_attention"] and model.compiler.graphs == 0


@torch.no_grad()
def test_flex_attention_never_runs_uncompiled(tmp_path, monkeypatch):
    model, module = compiled(tmp_path)
    monkeypatch.setattr("truestep.models.attention.flex.flex_attention", None)
    with torch.compiler.set_stance("force_eager"):
        assert_as_own(model, module, deep_examples(), gradients=False)
    assert model.declined == dict.fromkeys(["compiled_layers", "flex_attention"], "torch.compile is turned off")


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch, though no GPU")
@pytest.mark.parametrize("capability", [80, 90])
def test_inductor_builds_a_layers_cuda_kernels_and_never_copies_the_cache(
    tmp_path, monkeypatch, kernel_in_torch, capability
):
    monkeypatch.setattr(compiling, "BACKEND", backend := cuda_codegen.Backend(capability))
    path = tiny.save_model(tmp_path, "qwen2", hidden_size=896, num_attention_heads=14, head_dim=64)
    model = naive.build(path, model={"dtype": "bf16"}).model
    model.features.flex_attention = model.features.compiled_layers = model.features.paged_kernel = True
    examples = probe.probe_rollouts(model, (300, 70), shared_prefix=2, tokens=3)
    probe.with_gradient(model, hidden_states, examples)
    probe.decoded_states(model, examples)
    graphs = model.compiler.graphs
    probe.with_gradient(model, hidden_states, probe.probe_rollouts(model, (2000,) * 4, shared_prefix=2, tokens=3))
    assert not model.declined and model.compiler.graphs == graphs, "a pass of full size has kernels of its own"

    *_, backward, prefill, decoding = backend.programs
    assert sum("tem_" in name for name in backward.launches) == sum("tem_" in name for name in prefill.launches) == 1
    assert decoding.launches.count("truestep.paged_attention") == 1 and len(decoding.launches) <= 16
    assert "empty_strided_cuda((2, s" not in prefill.code + decoding.code
    assert max(max(program.shared_memory) for program in backend.programs) <= cuda_codegen.SHARED_MEMORY[capability]


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch, though no GPU")
def test_inductor_builds_a_layer_of_experts_once(tmp_path, monkeypatch, kernel_in_torch):
    monkeypatch.setattr(compiling, "BACKEND", backend := cuda_codegen.Backend(90))
    path = tiny.save_model(tmp_path, "qwen3_moe", hidden_size=64, head_dim=32, num_experts=16)
    model = naive.build(path, model={"dtype": "bf16"}).model
    model.features.flex_attention = model.features.compiled_layers = model.features.paged_kernel = True
    for prompts in ((300, 70), (700, 9, 5)):
        examples = probe.probe_rollouts(model, prompts, shared_prefix=2, tokens=3)
        probe.with_gradient(model, hidden_states, examples)
        probe.decoded_states(model, examples)
    assert not model.declined and len(backend.programs) == 4, [program.launches for program in backend.programs]


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch, though no GPU")
@pytest.mark.parametrize(("dtype", "size"), [("bf16", 256), ("fp32", 128)])
def test_flex_attention_on_wide_heads_fits_a_consumer_gpus_shared_memory(tmp_path, monkeypatch, dtype, size):
    monkeypatch.setattr(compiling, "BACKEND", backend := cuda_codegen.Backend(86))
    monkeypatch.setattr("truestep.models.attention.flex.has_little_shared_memory", lambda _: True)
    model = naive.build(tiny.save_model(tmp_path, head_dim=size), model={"dtype": dtype}).model
    model.features.flex_attention = True
    probe.with_gradient(model, hidden_states, probe.probe_rollouts(model, (9, 5), shared_prefix=2, tokens=3))
    assert len(backend.programs) == 2 and not model.declined
    assert max(max(program.shared_memory) for program in backend.programs) <= cuda_codegen.SHARED_MEMORY[86]


def test_a_backward_pass_that_cannot_be_compiled_falls_back_in_the_forward(tmp_path, monkeypatch):
    from torch._dynamo.backends.common import aot_autograd

    def fail(*_):
        raise RuntimeError("no backward kernel")

    monkeypatch.setattr(compiling, "BACKEND", aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=fail))
    model, module = with_flex(tmp_path, "llama")
    assert_as_own(model, module, deep_examples())
    assert model.declined == {"flex_attention": "compiling it raised RuntimeError: no backward kernel"}
