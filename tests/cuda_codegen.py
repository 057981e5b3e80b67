"""A backend for `torch.compile` that builds a graph's CUDA kernels without a GPU, and gives zeros for its results.

Graphs are traced on the CPU, and their tensors are relabelled before Inductor sees them. So this shows that lowering,
code generation and Triton's compiler accept a graph, and which kernels it has. It runs none of them.
"""

import contextlib
import copy
import re
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config, graph
from torch._inductor.runtime import hints
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
SHARED_MEMORY = {80: 166912, 86: 101376, 90: 232448}


class Generated(Exception):
    pass


class Backend:
    def __init__(self, capability):
        self.capability, self.programs = capability, []

    def __call__(self, module, inputs):
        with config.patch(force_disable_caches=True, compile_threads=1):
            return compile_fx.compile_fx(module, inputs, inner_compile=self._inner)

    def _inner(self, module, inputs, **options):
        with as_on_a_gpu(self.capability), relabelled(module, inputs) as twin:
            try:
                compile_fx.compile_fx_inner(twin, inputs, **options)
            except Exception as raised:
                error = raised
                while error and not isinstance(error, Generated):
                    error = error.__cause__ or error.__context__
                if not error:
                    raise
                self.programs.append(build_kernels(*error.args))
        return make_boxed_func(partial(zeros_in_place_of, module))


def zeros_in_place_of(module, *inputs):
    """Running it would take minutes: on a CPU, FlexAttention's backward pass goes score by score."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        outputs = module(*tree_map_only(torch.Tensor, lambda x: mode.from_tensor(x.detach()), inputs))
    return tree_map_only(
        torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_(), outputs
    )


def build_kernels(source):
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def load(_self, name, its_source, **_):
        return getattr(PyCodeCache.load(its_source), name)

    with mock.patch.multiple(AsyncCompile, triton=load, wait=lambda *_: None):
        kernels = [x for x in vars(PyCodeCache.load(source)).values() if isinstance(x, CachingAutotuner)]
    shared = []
    for kernel in kernels:
        kernel.precompile(warm_cache_only=True)
        binaries = [result.kernel for result in kernel.compile_results]
        shared.append(min(getattr(binary, "metadata", binary).shared for binary in binaries))
    code = source[source.index("def call(") :].partition("def get_args")[0]
    launches = re.findall(r"(\w+)\.run\(|extern_kernels\.(\w+)\(|= torch\.ops\.(\w+\.\w+)", code)
    return SimpleNamespace(source=source, code=code, launches=list(map("".join, launches)), shared_memory=shared)


@contextlib.contextmanager
def relabelled(module, inputs):
    graphs = [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    values = [inputs, *(node.meta.get("val") for part in graphs for node in part.graph.nodes)]
    fakes = {id(leaf): leaf for leaf in tree_leaves(values) if isinstance(leaf, FakeTensor)}.values()
    for fake in fakes:
        fake.fake_device = CUDA
    twin = copy.deepcopy(module)
    for part in (part for part in twin.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in part.graph.nodes:
            node.args, node.kwargs = tree_map_only(torch.device, lambda _: CUDA, (node.args, node.kwargs))
            if node.target is torch.ops.higher_order.flex_attention:
                node.update_arg(6, {**node.args[6], "OUTPUT_LOGSUMEXP": True})  # which torch leaves out on a CPU
        part.recompile()
    try:
        yield twin
    finally:
        for fake in fakes:
            fake.fake_device = torch.device("cpu")


def triton_target(capability):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    target = GPUTarget("cuda", capability, 32)
    return mock.patch.object(driver, "_active", mock.Mock(get_current_target=lambda: target, get_current_device=int))


@contextlib.contextmanager
def as_on_a_gpu(capability):
    major, minor = divmod(capability, 10)
    shared = SHARED_MEMORY[capability]
    properties = SimpleNamespace(
        name="pretended",
        major=major,
        minor=minor,
        multi_processor_count=132,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=80 * 2**30,
        L2_cache_size=50 * 2**20,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared,
        gcnArchName="",
    )

    def generate(self):
        raise Generated(self.codegen()[0].value)

    cuda = {
        "_lazy_init": lambda: None,
        "_get_device_properties": lambda _: properties,
        "_exchange_device": lambda _: 0,
        "_maybe_exchange_device": lambda _: 0,
        "device_count": lambda: 1,
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda *_: None,
    }
    hints.DeviceProperties.create.cache_clear()
    with (
        mock.patch.multiple(torch.cuda, create=True, **cuda),
        mock.patch("torch._C._cuda_getDevice", lambda: 0),
        triton_target(capability),
        mock.patch("torch._subclasses.fake_tensor.init_gpu_context"),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
        mock.patch.object(graph.GraphLowering, "compile_to_module", generate),
        mock.patch.dict("torch._dynamo.device_interface.caching_worker_device_properties", cuda=[properties]),
        mock.patch.dict("torch._dynamo.device_interface.caching_worker_current_devices", cuda=0),
    ):
        yield
