"""A decoding step's attention on pages: by torch's products, and by the Triton kernel, interpreted and compiled."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from unittest import mock

import cuda_codegen
import numpy as np
import paged
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep.models.attention import LayerShape, Style
from truestep.models.decoding.paged_cache import LayerCache, PagedCache
from truestep.models.decoding.step import plain_steps

pytestmark = pytest.mark.cuda

softcaps = st.sampled_from([None, 2.0])


def as_cache(problem):
    return SimpleNamespace(table=problem.table, layers=[LayerCache(*problem.pools)])


@given(case=paged.cases(sizes=st.sampled_from([4, 24])), softcap=softcaps)
def test_torchs_products_read_each_rows_own_tokens_and_no_others(case, softcap):
    problem = paged.Problem(**case)
    (layout,) = plain_steps(as_cache(problem), problem.rows.numpy(), problem.rows)
    output = layout.attend(*problem.new, Style(0.3, case["window"], softcap))
    torch.testing.assert_close(output.double(), problem.expected(0.3, softcap), rtol=0, atol=1e-5)
    torch.testing.assert_close(problem.pools, problem.expected_pools, rtol=0, atol=0, equal_nan=True)


def test_a_page_is_free_again_once_its_last_line_is_closed_and_the_cache_grows_with_what_it_holds():
    cache = PagedCache([LayerShape(None, 1, 1, 4, 4)], 3, 9, torch.float32, torch.device("cpu"))
    assert cache.find_free(5).tolist() == [1, 2, 3, 4, 5]
    first, second = cache.open_lines([np.array([1, 2, 3]), np.array([1, 2, 4, 5])])
    cache.layers[0].keys[0, :, 0] = torch.arange(6)
    cache.extend_lines(np.array([second]), np.array([2]))
    assert cache.table[[first, second]].tolist() == [[1, 2, 3, 0, 0, 0, 0, 0], [1, 2, 4, 5, 6, 7, 0, 0]]
    assert cache.layers[0].keys[0, :6, 0].tolist() == list(range(6)) and cache.layers[0].keys.shape[1] == 1 + 9
    cache.close_line(first)
    assert cache.find_free(3).tolist() == [3, 8, 9] and cache.open_lines([np.array([3])]).tolist() == [first]
    cache.close_line(second)
    assert cache.find_free(6).tolist() == [1, 2, 4, 5, 6, 7]


def interpret(arguments, softcap):
    from truestep.models.decoding.paged_kernel import kernel_steps

    problem = paged.Problem(**arguments)
    (layout,) = kernel_steps(as_cache(problem), problem.rows)
    output = layout.attend(*problem.new, Style(0.3, problem.window, softcap))
    assert output.dtype == problem.pools.dtype and output.is_contiguous()
    return (output.double() - problem.expected(0.3, softcap)).abs().max().item()


@pytest.fixture(scope="module")
def interpreted():
    """Triton chooses when it is imported, so this is another process. In bf16 its interpreter gives garbage."""
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(os.getpid).result()
            patch.undo()
            yield lambda *arguments: process.submit(interpret, *arguments).result()


@settings(max_examples=30)
@given(
    case=paged.cases(sizes=st.sampled_from([8, 64, 80]), longest=100),
    softcap=softcaps,
    dtype=st.sampled_from([torch.float32, torch.float16]),
)
def test_the_kernel_reads_each_rows_own_tokens_and_no_others(interpreted, case, softcap, dtype):
    assert interpreted(case | {"dtype": dtype}, softcap) < (1e-5 if dtype == torch.float32 else 4e-3)


@pytest.mark.parametrize("window", [None, 530])
def test_the_kernel_splits_long_rows_and_leaves_splits_of_short_ones_empty(interpreted, window):
    case = {"prompts": [700, 1], "rows": [(0, 90), (1, 0), (1, 2)], "heads": 2, "group": 7, "width": 1500}
    assert interpreted(case | {"window": window}, None) < 1e-5


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "group", "size", "softcap", "width"),
    [(torch.bfloat16, 7, 64, None, 0), (torch.float16, 2, 128, None, 2000), (torch.float32, 4, 256, 50.0, 0)],
)
def test_the_kernel_compiles_for_ampere_and_hopper(
    capability, dtype, group, size, softcap, width, tmp_path, monkeypatch
):
    """From the very arguments of a launch, which stops short of the driver."""
    paged_kernel = pytest.importorskip("truestep.models.decoding.paged_kernel")
    kernel, built, launcher = paged_kernel._attend, [], mock.MagicMock()
    launcher.__getitem__.return_value = lambda *args, **fixed: built.append(kernel.warmup(*args, grid=(1,), **fixed))
    monkeypatch.setattr(paged_kernel, "_attend", launcher)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel.device_caches.clear()

    problem = paged.Problem([9], [(0, 3)], group=group, size=size, dtype=dtype, width=width)
    (layout,) = paged_kernel.kernel_steps(as_cache(problem), problem.rows)
    with cuda_codegen.triton_target(capability):
        layout.attend(*problem.new, Style(0.3, None, softcap))
    (binary,) = built
    assert binary.asm["cubin"] and f"sm_{capability}" in binary.asm["ptx"]
    assert "arith.extsi %pages" in binary.asm["ttir"], "a large pool would overflow 32 bits"
    assert binary.metadata.shared <= 99 * 1024  # what the smallest Ampere has
    assert ("mma" in binary.asm["ptx"]) == (dtype != torch.float32)
