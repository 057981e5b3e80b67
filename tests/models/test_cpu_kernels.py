import contextlib
import logging
import os
import shlex
import shutil
import subprocess
import sys

import naive
import paged
import pytest
import tiny
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from truestep.models import cpu_kernels
from truestep.models.attention import Style
from truestep.models.attention.branches import BranchLayout
from truestep.models.cpu_kernels import Kernels, build_kernels, kernels_for, linear_kernels
from truestep.models.cpu_kernels.elementwise import RmsNorm, SwiGlu
from truestep.models.cpu_kernels.tree_attention import TreeAttention
from truestep.models.decoding.paged_decoder import PagedDecoder
from truestep.models.packing import hidden_states
from truestep.models.prefix_tree import pack
from truestep.models.probes.fast_paths import own_states, probe_rollouts
from truestep.records import Prompt, Request

widths = st.integers(1, 9).map(lambda count: 16 * count)


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    """Tried on another program, so that a fault in the kernels' source fails and does not skip."""
    folder = tmp_path_factory.mktemp("openmp")
    (folder / "any.c").write_text("#include <omp.h>\nint main() { return omp_get_thread_num(); }\n")
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-march=native", "-fopenmp", "any.c"]
    if sys.platform != "linux" or not shutil.which(command[0]) or subprocess.run(command, cwd=folder).returncode:
        pytest.skip("no C compiler with OpenMP")


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture
def three_threads():
    with using_threads(3):
        yield


@pytest.fixture(scope="module", params=["-march=native", "-U__AVX__", "-D__AVX512F__"])
def kernels(request, compiler):
    """Also with 4 lanes and with 16, which the compiler makes of any CPU's instructions."""
    with pytest.MonkeyPatch.context() as patch:
        flags = [request.param if flag == "-march=native" else flag for flag in cpu_kernels._FLAGS]
        patch.setattr(cpu_kernels, "_FLAGS", flags)
        built = build_kernels.__wrapped__()
    assert built, "the kernels do not compile"
    return built


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4)


@given(rows=st.integers(0, 100), outputs=st.integers(1, 9), width=widths, has_bias=st.booleans())
def test_the_linear_kernel_equals_the_product(kernels, rows, outputs, width, has_bias):
    torch.manual_seed(rows)
    weight, bias = torch.randn(4 * outputs, width), torch.randn(4 * outputs) if has_bias else None
    inputs = torch.randn(width, 1, rows).permute(2, 1, 0)
    close(kernels.linear(weight, bias, inputs), inputs.double() @ weight.double().T + (bias if has_bias else 0))


@pytest.mark.parametrize("outputs", [24, 28])
def test_the_linear_kernel_is_right_for_every_count_of_rows(kernels, three_threads, outputs):
    torch.manual_seed(0)
    weight, inputs = torch.randn(outputs, 48), torch.randn(65, 48)
    for rows in range(66):
        close(kernels.linear(weight, None, inputs[:rows]), inputs[:rows].double() @ weight.double().T)


def assert_same_with_gradients(ours, reference, *inputs, atol=1e-4):
    """The reference gets them in fp64."""
    sides = []
    for function, dtype in ((ours, torch.float32), (reference, torch.float64)):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        direction = torch.randn(outputs.shape[::-1], generator=torch.Generator().manual_seed(0)).permute(
            *reversed(range(outputs.ndim))
        )
        sides.append([x.double() for x in (outputs, *torch.autograd.grad(outputs, leaves, direction.to(dtype)))])
    torch.testing.assert_close(*sides, rtol=1e-5, atol=atol)


@st.composite
def forests(draw):
    """`ends` of trees that lie depth first. Each branch leaves the last path somewhere."""
    ends, path = [], []
    for length in draw(st.lists(st.sampled_from([1, 2, 7, 16, 49, 110]), min_size=1, max_size=5)):
        path = path[: draw(st.integers(0, len(path)))] + list(range(len(ends), len(ends) + length))
        ends += [0] * length
        for place in path:
            ends[place] = len(ends)
    return torch.tensor(ends, dtype=torch.int32)


@given(
    ends=forests(),
    heads=st.integers(1, 3),
    group=st.sampled_from([1, 3, 7]),
    width=widths,
    sharpness=st.sampled_from([1, 20]),
    known=st.sampled_from([0, 0.4]),
    threads=st.sampled_from([1, 2, 3]),
)
def test_tree_attention_and_its_gradient_equal_a_masked_softmax(
    kernels, ends, heads, group, width, sharpness, known, threads
):
    torch.manual_seed(len(ends))
    places, scale = torch.arange(len(ends)), sharpness / width**0.5
    asking = places[int(known * len(ends)) :, None]
    query, (key, value) = torch.randn(1, heads * group, len(asking), width), torch.randn(2, 1, len(ends), heads, width)

    def masked(query, key, value):
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
        scores = (query @ key.mT * scale).masked_fill((places > asking) | (asking >= ends), -torch.inf)
        return (scores.softmax(3) @ value).transpose(1, 2)

    with using_threads(threads):
        assert_same_with_gradients(
            lambda *three: TreeAttention.apply(kernels, *three, ends, scale),
            masked,
            *(query, key.transpose(1, 2), value.transpose(1, 2)),
            atol=2e-5 * sharpness**2,
        )


@pytest.mark.parametrize("number", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", range(3), ids=["query", "key", "value"])
def test_a_number_that_is_not_finite_shows_in_its_own_sequence_alone(compiler, tiny_llama, place, number):
    prompts = [Prompt(torch.tensor([first, 5, 6])) for first in (7, 8, 9)]
    tree = pack(naive.load(tiny_llama), [(prompt, prompt.ids[:0]) for prompt in prompts])
    three = torch.rand(3, 1, 2, len(tree), 16)
    three[place, :, :, 3] = number
    outputs = BranchLayout(tree).attend(*three, Style(0.25, None, None))
    assert outputs.isfinite().view(3, -1).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("rows", "width", "size"), [(1, 16, 1e-3), (5, 48, 1), (700, 64, 40)])
def test_the_norm_and_swiglu_and_their_gradients_equal_torchs(kernels, three_threads, rows, width, size):
    torch.manual_seed(0)
    (inputs, up), weight, down = torch.randn(2, 1, rows, width), torch.randn(width), torch.randn(24, width) / 40
    assert_same_with_gradients(
        lambda x, w: RmsNorm.apply(kernels, x, w, 1e-5),
        lambda x, w: nn.functional.rms_norm(x, [width], w, 1e-5),
        *(size * inputs, weight),
    )
    silu = nn.functional.silu
    assert_same_with_gradients(
        lambda gate, up: SwiGlu.apply(kernels, gate, up, None), lambda gate, up: silu(gate) * up, size * inputs, up
    )
    assert_same_with_gradients(
        lambda *three: SwiGlu.apply(kernels, *three),
        lambda gate, up, down: (silu(gate) * up) @ down.T,
        *(size * inputs, up, down),
        atol=1e-4 * max(1, size),
    )


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize(
    ("family", "model", "kinds"),
    [
        ("llama", {}, {"TreeAttention", "RmsNorm", "SwiGlu"}),
        ("qwen3", {"lora": {"rank": 2}}, {"TreeAttention", "RmsNorm", "SwiGlu"}),
        ("qwen3_moe", {}, {"TreeAttention", "RmsNorm"}),
        ("gemma2", {}, set()),  # it has a soft cap, another norm and another activation
    ],
)
def test_training_takes_the_kernels_that_fit_and_has_the_models_own_gradient(
    compiler, tmp_path, family, model, kinds, recomputes
):
    path = tiny.save_model(tmp_path, family, head_dim=16, intermediate_size=48)
    model = naive.build(path, model=model).model
    weights, rollouts = [p for p in model.module.parameters() if p.requires_grad], probe_rollouts(model, (30, 9), 4, 5)
    with model.recomputing(recomputes):
        states = hidden_states(model, rollouts)
    nodes, seen = [states.grad_fn], set()
    while nodes:
        seen.add(node := nodes.pop())
        nodes += [one for one, _ in node.next_functions if one and one not in seen]
    names = {type(node).__name__.partition("Backward")[0] for node in seen}
    assert names & {"TreeAttention", "RmsNorm", "SwiGlu"} == kinds
    direction = torch.randn(states.shape)
    ours, own = (
        torch.autograd.grad(x, weights, direction, allow_unused=True) for x in (states, own_states(model, rollouts))
    )
    torch.testing.assert_close(
        *([x.to_dense() for x in side if x is not None] for side in (ours, own)), rtol=1e-3, atol=1e-3
    )


def test_the_last_mlp_leaves_out_the_places_that_nothing_reads(compiler, tiny_llama):
    model, rows = naive.build(tiny_llama).model, []
    rollouts = probe_rollouts(model, (30, 9), 4, 5)
    for layer in model.module.model.layers:
        layer.mlp.up_proj.forward = lambda x, own=layer.mlp.up_proj.forward: rows.append(x.shape[1]) or own(x)
    states = hidden_states(model, rollouts)
    assert (rows[0], rows[-1]) == (35 + 4 * 4, 2 + 4 * 4)
    torch.testing.assert_close(states, own_states(model, rollouts), rtol=0, atol=1e-4)


def test_a_part_whose_code_differs_at_all_keeps_its_own(compiler, tmp_path):
    model = naive.build(tiny.save_model(tmp_path, intermediate_size=48)).model
    mlp, rollouts = model.module.model.layers[0].mlp, probe_rollouts(model, (30, 9), 4, 5)

    class Clamped(type(mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=0)) * self.up_proj(x))

    mlp.__class__ = Clamped
    del model._fused_layers
    torch.testing.assert_close(hidden_states(model, rollouts), own_states(model, rollouts), rtol=0, atol=1e-4)


@given(case=paged.cases(sizes=widths), sharpness=st.sampled_from([1, 40]))
def test_the_attention_kernel_touches_each_rows_own_tokens_and_no_others(kernels, case, sharpness):
    problem, scale = paged.Problem(**case), sharpness / case["size"] ** 0.5
    outputs = kernels.attend(problem.new, problem.pools, problem.table, problem.rows, scale, case["window"])
    torch.testing.assert_close(outputs.double(), problem.expected(scale), rtol=0, atol=3e-6 * sharpness)
    torch.testing.assert_close(problem.pools, problem.expected_pools, rtol=0, atol=0, equal_nan=True)


def test_threads_do_not_change_what_attention_gives(kernels, request):
    problem = paged.Problem(prompts=[400, 401], rows=[(row // 4, 300 + row) for row in range(8)])
    arguments = problem.new, problem.pools, problem.table, problem.rows, 0.2, None
    expected = kernels.attend(*arguments)
    request.getfixturevalue("three_threads")
    for _ in range(20):
        assert torch.equal(kernels.attend(*arguments), expected)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
@pytest.mark.parametrize("token", [0, 3])
def test_a_score_that_is_not_finite_is_not_hidden(kernels, fault, token):
    new, pools = torch.ones(3, 1, 1, 1, 16), torch.ones(2, 1, 8, 16)
    pools[0, 0, token, 0] = fault
    assert kernels.attend(new, pools, torch.arange(8).int()[None], torch.tensor([[0, 7]]), 1.0, None).isnan().all()


@pytest.mark.parametrize(
    "operand",
    [torch.zeros(4, 16).double(), torch.zeros(4, 24), torch.zeros(16, 16).T, torch.zeros(4, 16, device="meta")],
)
def test_an_operand_that_the_kernels_would_misread_is_left_to_torch(operand):
    assert kernels_for(torch.zeros(4, 16), operand) is None


def test_autocast_is_left_to_torch():
    with torch.autocast("cpu"):
        assert kernels_for(torch.zeros(4, 16)) is None


def test_layers_get_their_gradient_back_afterwards_and_keep_a_forward_of_their_own(kernels):
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16), nn.Linear(16, 6))
    model[1].forward = own = lambda inputs: inputs[:, :16]
    inputs = torch.randn(5, 16)
    expected = model(inputs)
    with torch.inference_mode(), linear_kernels(model):
        assert ["forward" in vars(layer) for layer in model] == [True, True, False]
        close(model(inputs), expected.double())
    assert model[1].forward is own
    model(inputs).sum().backward()
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("family", ["qwen2", "mistral", "gemma2"])  # biases; a window; a soft cap
@pytest.mark.parametrize("compiled", [True, False])
def test_sampling_equals_the_models_own_forward_with_and_without_kernels(
    request, tmp_path, monkeypatch, family, compiled
):
    def with_biases(model):
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_()

    if compiled:
        request.getfixturevalue("compiler")
    else:
        monkeypatch.setattr(cpu_kernels, "build_kernels", lambda: None)
    monkeypatch.setattr("truestep.models.decoding.paged_decoder.PAGES_AT_ONCE", 3)
    path = tiny.save_model(tmp_path, family, edit=with_biases, head_dim=16)
    parts = naive.build(path, rollout={"max_new_tokens": 12, "stop_ids": toy.STOP_IDS}, sampler={"max_rows": 7})
    used = set()
    for name in ("linear", "attend"):
        kernel = getattr(Kernels, name)
        monkeypatch.setattr(Kernels, name, lambda *arguments, kernel=kernel: used.add(kernel) or kernel(*arguments))

    rollouts = naive.flat(naive.sample(parts, ["a" * length + "?" for length in (9, 1, 20, 4, 7)]))
    assert parts.model.features.shared_prompts
    assert len(used) == (0 if not compiled else 1 if family == "gemma2" else 2)
    assert len({len(rollout.ids) for rollout in rollouts}) > 3
    module = naive.load(path)
    for rollout in rollouts:
        assert torch.allclose(rollout.logprobs, naive.logprobs(module, rollout), atol=5e-5)


def test_a_row_cannot_be_advanced_past_its_cache(tmp_path):
    model = naive.build(tiny.save_model(tmp_path, head_dim=16)).model
    requests, ids = [Request(Prompt(torch.tensor([7, 8])), 2, ())], torch.tensor([5, 6])
    decoder = PagedDecoder(model, requests, max_rows=2, max_new_tokens=1)
    decoder.admit(requests)
    decoder.advance(ids)
    with pytest.raises(ValueError, match="more than the 1 tokens"):
        decoder.advance(ids)


@pytest.mark.skipif(sys.platform != "linux", reason="the kernels are built on Linux only")
@pytest.mark.parametrize("command", ["no-such-compiler", "false", "true", "'unclosed"])
def test_without_a_working_compiler_there_are_no_kernels_and_the_log_says_so(monkeypatch, caplog, command):
    monkeypatch.setenv("CC", command)
    with caplog.at_level(logging.INFO, logger=cpu_kernels.logger.name):
        assert build_kernels.__wrapped__() is None
    assert "C compiler" in caplog.text


@pytest.mark.parametrize(("width", "outputs"), [(16, 16), (48, 80), (144, 32)])
def test_each_row_takes_its_own_adapter_at_its_own_rank(kernels, three_threads, width, outputs):
    torch.manual_seed(0)
    ranks, slots = [7, 0, 1, 8], [3] * 14 + [0, 1, 1, 2, 0, 0, 0, 0] + [2] * 5
    down, up = torch.randn(4, 9, width), torch.randn(4, 9, outputs)
    inputs, before = torch.randn(len(slots), 1, width), torch.randn(len(slots), 1, outputs)
    changes = [
        x.double() @ down[s, : ranks[s]].double().T @ up[s, : ranks[s]].double()
        for x, s in zip(inputs, slots, strict=True)
    ]
    adapters = torch.tensor([(slot, ranks[slot]) for slot in slots])
    found = kernels.adapt(before.clone(), inputs, down, up, adapters)
    assert torch.allclose(found.double(), before + torch.stack(changes), atol=1e-4)
