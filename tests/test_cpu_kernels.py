import logging
import sys

import naive
import pytest
import tiny
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from truestep.modeling import cpu_kernels, shared_cache
from truestep.modeling.cpu_kernels import Kernels, build_kernels, kernels_for, linear_kernels

widths = st.integers(1, 9).map(lambda count: 16 * count)


@pytest.fixture(scope="module", params=["-march=native", "-U__AVX__", "-D__AVX512F__"])
def kernels(request):
    """Also with 4 lanes and with 16, which the compiler makes of any CPU's instructions."""
    with pytest.MonkeyPatch.context() as patch:
        flags = [request.param if flag == "-march=native" else flag for flag in cpu_kernels._FLAGS]
        patch.setattr(cpu_kernels, "_FLAGS", flags)
        return build_kernels.__wrapped__() or pytest.skip("no C compiler with OpenMP")


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4)


@given(rows=st.integers(0, 100), outputs=st.integers(1, 9), width=widths, has_bias=st.booleans())
def test_the_linear_kernel_equals_the_product(kernels, rows, outputs, width, has_bias):
    torch.manual_seed(rows)
    weight, bias = torch.randn(4 * outputs, width), torch.randn(4 * outputs) if has_bias else None
    inputs = torch.randn(width, 1, rows).permute(2, 1, 0)
    close(kernels.linear(weight, bias, inputs), inputs.double() @ weight.double().T + (bias if has_bias else 0))


@given(
    reads=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 11)), min_size=1, max_size=5),
    heads=st.integers(1, 3),
    group=st.integers(1, 8),
    width=widths,
)
def test_the_attention_kernels_touch_each_rows_own_tokens_and_no_others(kernels, reads, heads, group, width):
    torch.manual_seed(len(reads))
    cache, queries = torch.randn(3, heads, 11, width), torch.randn(len(reads), heads, group, width)
    for slot in range(3):
        cache[slot, :, max([length for its, length in reads if its == slot], default=0) :] = torch.nan
    lines, outputs = torch.full((len(reads), heads, group, 15), 7.0), torch.ones_like(queries)
    weights = torch.rand_like(lines)
    kernels.score_keys(lines[..., 2:13], queries, cache, torch.tensor(reads))
    kernels.add_values(outputs, weights[..., 2:13], cache, torch.tensor(reads))
    for row, (slot, length) in enumerate(reads):
        read, expected = cache[slot, :, :length].double(), torch.full((heads, group, 15), 7.0).double()
        expected[..., 2 : 2 + length] = queries[row].double() @ read.mT
        close(lines[row], expected)
        close(outputs[row], 1 + weights[row, ..., 2 : 2 + length].double() @ read)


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


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])  # biases; a window and a soft cap
@pytest.mark.parametrize("compiled", [True, False])
def test_sampling_equals_the_models_own_forward_with_and_without_kernels(tmp_path, monkeypatch, family, compiled):
    def with_biases(model):
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_()

    if compiled and not build_kernels():
        pytest.skip("no C compiler with OpenMP")
    if not compiled:
        monkeypatch.setattr(cpu_kernels, "build_kernels", lambda: None)
    monkeypatch.setattr(shared_cache, "_FIRST_CAPACITY", 2)
    path = tiny.save_model(tmp_path, family, edit=with_biases, head_dim=16)
    parts = naive.build(path, rollout={"max_new_tokens": 12, "stop_ids": toy.STOP_IDS}, sampler={"max_rows": 7})
    used = set()
    for name in ("linear", "score_keys", "add_values"):
        kernel = getattr(Kernels, name)
        monkeypatch.setattr(Kernels, name, lambda *arguments, kernel=kernel: used.add(kernel) or kernel(*arguments))

    rollouts = naive.flat(naive.sample(parts, ["a" * length + "?" for length in (9, 1, 20, 4, 7)]))
    assert parts.model.features.shared_prompts
    assert len(used) == (3 if compiled else 0)
    assert len({len(rollout.ids) for rollout in rollouts}) > 3
    module = naive.load(path)
    for rollout in rollouts:
        assert torch.allclose(rollout.logprobs, naive.logprobs(module, rollout), atol=5e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="the kernels are built on Linux only")
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "'unclosed"])
def test_without_a_working_compiler_there_are_no_kernels_and_the_log_says_so(monkeypatch, caplog, compiler):
    monkeypatch.setenv("CC", compiler)
    with caplog.at_level(logging.INFO, logger=cpu_kernels.logger.name):
        assert build_kernels.__wrapped__() is None
    assert "C compiler" in caplog.text
