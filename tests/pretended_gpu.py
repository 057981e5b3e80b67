"""A CUDA device, pretended on the CPU with real values. It refuses a stray tensor, and counts operations and waits.

    with pretended_gpu() as gpu:
        parts = truestep.build({"model": {"path": ..., "device": "cuda"}})

Storages carry a mark that says where they are. Beneath the package stand four imitations. The compiler runs a
function as it is. FlexAttention reads only the blocks that its lists name. The Triton kernel is torch's attention.
A CUDA graph repeats the operations that it recorded, on the very tensors that they had.
"""

import contextlib
from collections import Counter
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from truestep.models import cuda_graphs

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
# What torch makes for itself inside a function or a backward pass is EITHER, as its `device` was lost on the way.
HOST, PINNED, EITHER, DEVICE = "host", "pinned", "either", "device"
_READS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}


def place(tensor):
    return getattr(tensor.untyped_storage(), "place", HOST) if tensor.layout == torch.strided else HOST


def put(tensor, where):
    if tensor.layout == torch.strided:
        tensor.untyped_storage().place = where
    return tensor


def tensors_in(*things):
    """Several times as fast as torch's `tree_leaves`, and called for every operation."""
    found = []
    for thing in things:
        if isinstance(thing, Tensor):
            found.append(thing)
        elif isinstance(thing, (tuple, list, dict)):
            found += tensors_in(*(thing.values() if isinstance(thing, dict) else thing))
    return found


def is_cuda(thing):
    return isinstance(thing, torch.device | str) and str(thing).partition(":")[0] == "cuda"


class StrayTensor(RuntimeError):
    pass


class Gpu:
    """`counts` has `operations` on the device, `launches` by the host, its `waits`, and calls of some functions."""

    def __init__(self):
        self.counts = Counter()
        self.functions, self.operations = _Functions(self), _Operations(self)
        self.capability, self.joins = (9, 0), []  # the streams that have waited for the other
        self.makes = HOST  # where a tensor is that comes from nothing
        self.graph, self.refuses_waits = None, False

    @contextlib.contextmanager
    def counting(self):
        self.counts = Counter()
        yield self.counts
        self.counts = Counter()

    def launch(self):
        if not self.graph:
            self.counts.update(["operations", "launches"])

    def wait(self, what):
        if self.graph or self.refuses_waits:
            raise RuntimeError(f"{what} waits for the device")
        self.counts["waits"] += 1

    def transfer(self, source, target, non_blocking):
        """Between two places. From the device, torch pins the memory that it copies to without blocking."""
        if self.graph:
            raise RuntimeError("a graph would copy from one fixed address of the host")
        self.launch()
        if not non_blocking or (source, target) == (HOST, DEVICE):
            self.wait("a copy")

    @contextlib.contextmanager
    def unseen(self):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            yield


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, gpu, target, non_blocking):
        ctx.gpu, ctx.source = gpu, DEVICE if place(tensor) == DEVICE else HOST
        gpu.transfer(place(tensor), target, non_blocking)
        with gpu.unseen():
            return put(tensor.clone(), target)

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, ctx.gpu, ctx.source, False), None, None, None


class _Functions(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(function, "__name__", "")
        on_device = bool(args) and isinstance(args[0], Tensor) and place(args[0]) == DEVICE
        if name == "__get__":
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False} if on_device else {}
            return answers.get(function.__self__.__name__) if function.__self__.__name__ in answers else function(*args)
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("to", "cpu") and (moved := self._moved(name, *args, **kwargs)) is not None:
            return moved
        if name == "pin_memory":
            with gpu.unseen():
                return put(args[0].clone(), PINNED)
        if on_device and name in ("numpy", "__array__"):
            raise StrayTensor("a tensor on the device has no array")
        if on_device and name == "tolist":
            gpu.wait(name)
        if kwargs.pop("out_dtype", None) if name in ("mm", "bmm") else False:
            return wide_product(gpu, function, *args)
        gpu.counts["attention calls"] += name == "scaled_dot_product_attention"

        wanted = kwargs.get("device")
        kwargs |= {"device": CPU} if is_cuda(wanted) else {}
        inside = any(place(tensor) == DEVICE for tensor in tensors_in(args, kwargs))
        makes = DEVICE if is_cuda(wanted) else EITHER if inside and wanted is None else HOST
        before, gpu.makes = gpu.makes, makes
        try:
            result = function(*args, **kwargs)
        finally:
            gpu.makes = before
        if is_cuda(wanted) and name in ("tensor", "as_tensor") and not on_device:
            gpu.transfer(HOST, DEVICE, non_blocking=False)
        if is_cuda(wanted) or (on_device and name.startswith("new_") and wanted is None):
            put(result, DEVICE)
        return result

    def _moved(self, name, tensor, *args, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (CUDA if place(args[0]) == DEVICE else CPU, args[0].dtype)
        copy = kwargs.pop("copy", False)
        device, dtype, non_blocking, _ = (
            (CPU, None, False, None) if name == "cpu" else torch._C._nn._parse_to(*args, **kwargs)
        )
        if device is None or device.type == "meta":
            return None
        target, tensor = DEVICE if is_cuda(device) else HOST, tensor.to(dtype or tensor.dtype, copy=copy)
        if place(tensor) == EITHER:
            return put(tensor, target)
        return (
            tensor
            if (place(tensor) == DEVICE) == (target == DEVICE)
            else _Move.apply(tensor, self.gpu, target, non_blocking)
        )


@torch.library.custom_op("pretended::wide_product", mutates_args=())
def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return left.float() @ right.float()


def wide_product(gpu, function, left, right):
    assert left.ndim == right.ndim == (2 if function is torch.mm else 3) and left.dtype == right.dtype
    return _wide_product(left, right)


@cache
def is_composite(operation):
    return operation.namespace == "aten" and operation._can_decompose()


class _Operations(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if is_composite(operation):  # in inference mode, those arrive whole
                with self:
                    return operation.decompose(*args, **kwargs or {})
            return self._run(operation, args, kwargs or {})

    def _run(self, operation, args, kwargs):
        gpu, name, inputs = self.gpu, operation.overloadpacket.__name__, tensors_in(args, kwargs)
        places = [place(tensor) for tensor in inputs]
        on_device = DEVICE in places or (not inputs and gpu.makes == DEVICE)
        run = paged_attention if name == "paged_attention" else operation
        if name in ("mm", "bmm", "addmm") and inputs[0].itemsize == 2:
            run = partial(widened, operation)
        if name == "copy_" and on_device and {HOST, PINNED} & set(places) and inputs[1].ndim:
            gpu.transfer(places[1], places[0], len(args) > 2 and args[2])
            return run(*args, **kwargs)
        if on_device:
            self._check(name, args, inputs)
        result = run(*args, **kwargs)
        if operation.is_view or name == "lift_fresh":
            return result

        is_either = all(where == EITHER for where in places) and (inputs or gpu.makes == EITHER)
        for tensor in tensors_in(result):
            put(tensor, DEVICE if on_device else EITHER if is_either else HOST)
        if on_device and name not in _FREE:
            gpu.launch()
            if gpu.graph:
                gpu.graph.steps.append((run, args, kwargs, result))
                gpu.graph.made += [x for x in tensors_in(result) if not any(map(x.is_set_to, inputs))]
        return result

    def _check(self, name, args, inputs):
        indices = tensors_in(args[1]) if name in _INDEXING and place(args[0]) in (DEVICE, EITHER) else []
        for tensor in inputs:
            if place(tensor) in (HOST, PINNED) and any(tensor is index for index in indices):
                self.gpu.transfer(HOST, DEVICE, non_blocking=False)
            elif place(tensor) in (HOST, PINNED) and tensor.ndim and name != "_has_compatible_shallow_copy_type":
                raise StrayTensor(f"{name} is given a tensor of {tuple(tensor.shape)} on the CPU, beside the device's")
        if name in _READS or any(index.dtype == torch.bool for index in indices):
            self.gpu.wait(name)


class Graph:
    def __init__(self, gpu):
        self.gpu, self.steps, self.made = gpu, [], []

    def capture_begin(self, pool, capture_error_mode):
        assert self.gpu.joins[-1:] == ["side"], "the side stream has not waited for the inputs"
        self.gpu.graph = self
        self.gpu.counts["captures"] += 1

    def capture_end(self):
        self.gpu.graph = None
        with self.gpu.unseen():
            for tensor in self.made:  # a capture computes nothing
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1) if tensor.is_contiguous() else None

    def pool(self):
        return "pool"

    def replay(self):
        self.gpu.counts.update({"operations": len(self.steps), "launches": 1, "replays": 1})
        with self.gpu.unseen(), torch.autocast("cpu", enabled=False):
            for run, args, kwargs, result in self.steps:
                for fixed, now in zip(tensors_in(result), tensors_in(run(*args, **kwargs)), strict=True):
                    fixed.is_set_to(now) or fixed.copy_(now)


def widened(product, *factors, **kwargs):
    """Some CPUs take 60 times as long in half precision."""
    assert len({factor.dtype for factor in factors}) == 1
    return product(*(factor.float() for factor in factors), **kwargs).to(factors[0].dtype)


def paged_attention(query, keys, values, table, rows, scale, window, softcap):
    outputs = []
    for its_query, (line, length) in zip(query.float(), rows[:, :2].tolist(), strict=True):
        pages = table[line, : length + 1][-(window or 0) :]
        scores = its_query.view(len(keys), -1, keys.shape[2]) @ keys[:, pages].float().mT * scale
        weights = (softcap * torch.tanh(scores / softcap) if softcap else scores).softmax(2)
        outputs.append((weights @ values[:, pages].float()).flatten(0, 1))
    return torch.stack(outputs)[:, None].to(query.dtype)


def attend_by_blocks(query, key, value, score_mod, mask, scale):
    """As the kernels do: every score of a full block counts, `mask_mod` decides in a listed one, and no more."""
    size, by_query, by_key = mask.BLOCK_SIZE[0], [], []
    for lists, names in ((by_query, ("kv", "full_kv")), (by_key, ("q", "full_q"))):
        for name in names:
            counts, indices = (getattr(mask, f"{name}_{part}")[0, 0].tolist() for part in ("num_blocks", "indices"))
            lists.append({(block, other) for block, its in enumerate(indices) for other in its[: counts[block]]})
    assert by_query == [{pair[::-1] for pair in pairs} for pairs in by_key], "the backward pass would read other blocks"
    key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    outputs = []
    for block, queries in enumerate(query.float().split(size, dim=2)):
        partial, full = (sorted(other for its, other in pairs if its == block) for pairs in by_query)
        q = block * size + torch.arange(size)[:, None]
        k = (torch.tensor(partial + full)[:, None] * size + torch.arange(size)).flatten()
        sees = mask.mask_mod(0, 0, q, k) | (torch.arange(len(k)) >= len(partial) * size)
        scores = score_mod(queries @ key[:, :, k].mT * scale, 0, 0, q, k)
        outputs.append(scores.masked_fill(~sees, -torch.inf).softmax(3) @ value[:, :, k])
    return torch.cat(outputs, dim=2).to(query.dtype)


class _Flex(torch.autograd.Function):
    """One operation forward, and one back."""

    @staticmethod
    def forward(ctx, gpu, others, *inputs):
        assert all(place(x) == DEVICE for x in (*inputs, others[1].kv_indices)) and inputs[0].shape[3] >= 16
        assert len({x.dtype for x in inputs}) == 1
        ctx.gpu, ctx.others = gpu, others
        ctx.save_for_backward(*inputs)
        gpu.launch()
        gpu.counts["attention calls"] += 1
        with gpu.unseen(), torch.autocast("cpu", enabled=False):
            return put(attend_by_blocks(*inputs, *others), DEVICE)

    @staticmethod
    def backward(ctx, gradient):
        saved = ctx.saved_tensors
        ctx.gpu.launch()
        with ctx.gpu.unseen(), torch.enable_grad():
            inputs = [x.detach().requires_grad_() for x in saved]
            gradients = torch.autograd.grad(attend_by_blocks(*inputs, *ctx.others), inputs, gradient)
        return None, None, *(put(x, DEVICE) for x in gradients)


@contextlib.contextmanager
def pretended_gpu(memory=80 * 10**9):
    gpu = Gpu()
    with contextlib.ExitStack() as stack:
        for patch in (*_torch_patches(gpu, memory), *_package_patches(gpu)):
            stack.enter_context(patch)
        stack.enter_context(gpu.functions)
        stack.enter_context(gpu.operations)
        yield gpu


def _torch_patches(gpu, memory):
    def on_cpu(function, at=0):
        return lambda *args, **kwargs: function(
            *("cpu" if index == at and is_cuda(x) else x for index, x in enumerate(args)),
            **tree_map(lambda x: "cpu" if is_cuda(x) else x, kwargs),
        )

    run_backward = torch.autograd._engine_run_backward

    def backward(*args, **kwargs):
        with mock.patch.object(gpu, "makes", EITHER), gpu.functions:  # the mode was left when it saw this call
            return run_backward(*args, **kwargs)

    def refuse_waits(mode):
        gpu.refuses_waits = mode == "error"

    main = SimpleNamespace(synchronize=lambda: gpu.wait("synchronize"), wait_stream=lambda _: gpu.joins.append("main"))
    side = SimpleNamespace(wait_stream=lambda _: gpu.joins.append("side"))
    yield mock.patch.multiple(
        torch.cuda,
        device_count=lambda: 1,
        get_device_capability=lambda _: gpu.capability,
        get_device_name=lambda _: "pretended",
        get_device_properties=lambda _: SimpleNamespace(total_memory=memory),
        mem_get_info=lambda _: (memory, memory),
        current_stream=lambda _: main,
        Stream=lambda _: side,
        stream=lambda _: contextlib.nullcontext(),
        device=lambda _: contextlib.nullcontext(),
        graph_pool_handle=lambda: "pool",
        CUDAGraph=lambda: Graph(gpu),
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=refuse_waits,
    )
    yield mock.patch.object(torch.autograd, "_engine_run_backward", backward)
    yield mock.patch.object(torch.autocast, "__init__", on_cpu(torch.autocast.__init__, at=1))
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        yield mock.patch.object(torch, name, on_cpu(getattr(torch, name)))
    yield mock.patch.dict(torch.utils.checkpoint._allowed_determinism_checks_to_fns, default=lambda x: x.shape)


def _package_patches(gpu):
    def lower_right(queries, keys):
        with gpu.unseen():
            return put(torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries), DEVICE)

    def compiled(function, /, *args, **kwargs):
        gpu.counts["compiled calls"] += 1
        return function(*args, **kwargs)

    def flex(query, key, value, score_mod, mask, scale, **_):
        return _Flex.apply(gpu, (score_mod, mask, scale), query, key, value)

    yield mock.patch("truestep.system.devices.best_device_type", lambda: "cuda")
    cuda_graphs._side_stream.cache_clear()
    yield mock.patch.dict(cuda_graphs._first_graph)
    yield mock.patch("truestep.models.attention.branches.causal_lower_right", lower_right)
    yield mock.patch("truestep.models.compiling._compiled", lambda: compiled)
    yield mock.patch("truestep.models.attention.flex.flex_attention", flex)
