"""`torch.compile` for a model's layers: one graph serves all of them, at any number of tokens."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from truestep.messages import summary
from truestep.models.attention import FallBack, Layout, PerLayer, Unsupported
from truestep.models.layers import wrapped_forwards

# Each kind of layer needs a graph for training, scoring, prefill and decoding, and LoRA and recomputation add some.
MOST_GRAPHS, MOST_GRAPHS_IN_A_FORWARD = 32, 6
BACKEND: Any = "inductor"


class Compiler:
    """A model's. Whatever cannot be compiled, or is compiled too often, is `Unsupported`."""

    graphs_in_process = 0

    def __init__(self) -> None:
        self.graphs = 0

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from torch._dynamo import config, exc

        before = Compiler.graphs_in_process
        try:
            with config.patch(recompile_limit=config.accumulated_recompile_limit):  # that one counts for all models
                return _compiled()(function, *args, **kwargs)
        except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
            raise Unsupported(f"compiling it raised {summary(getattr(error, 'inner_exception', error))}") from error
        finally:
            self.graphs += Compiler.graphs_in_process - before

    def check_not_endless(self) -> None:
        """Between forward calls. The count then starts again, for the paths that remain."""
        if self.graphs > MOST_GRAPHS:
            self.graphs = 0
            raise Unsupported(f"it has been compiled more than {MOST_GRAPHS} times")

    def compiling(
        self, layers: Sequence[nn.Module], tokens: int, fall_back: FallBack
    ) -> contextlib.AbstractContextManager[None]:
        """For one forward call of that many tokens. From a layer that fails on, they run as they are."""
        most, failed = self.graphs + MOST_GRAPHS_IN_A_FORWARD, False
        compiled: set[Callable[..., Any]] = set()  # a layer must be recomputed the way that it ran

        def run(forward: Callable[..., Any], *args: Any, truestep_layout: Layout, **kwargs: Any) -> Any:
            nonlocal failed
            layout = next(truestep_layout.layouts) if isinstance(truestep_layout, PerLayer) else truestep_layout
            if forward in compiled or not failed:
                for tensor in tree_leaves((args, kwargs)):
                    if isinstance(tensor, Tensor) and tokens in tensor.shape:
                        varying(tensor, tensor.shape.index(tokens))
                try:
                    if self.graphs > most and forward not in compiled:
                        raise Unsupported("it is compiled anew for each layer")
                    output = self.call(forward, *args, truestep_layout=layout, **kwargs)
                    compiled.add(forward)
                    return output
                except Unsupported as reason:
                    failed = True
                    fall_back("compiled_layers", reason)
            return forward(*args, truestep_layout=layout, **kwargs)

        return wrapped_forwards(layers, run)


def varying(tensor: Tensor, *dimensions: int) -> Tensor:
    """A graph is compiled for any size of these dimensions, and for the present size of all others."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(_traced, backend=_counting_backend, fullgraph=True, dynamic=False)


def _traced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        raise Unsupported("torch.compile is turned off")
    return function(*args, **kwargs)


def _counting_backend(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    Compiler.graphs_in_process += 1
    with (
        autograd_config.patch(force_non_lazy_backward_lowering=True),  # so that it fails while it can still fall back
        # It would compile large micro-batches anew, into a backward kernel that no probe has checked.
        inductor_config.patch({"triton.mix_order_reduction": False}),
    ):
        return torch._dynamo.lookup_backend(BACKEND)(graph, inputs)
