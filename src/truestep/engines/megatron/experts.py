"""Routes in Megatron's routers, and what its experts need without Transformer Engine."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep.models.routing import Choice
from truestep.system.devices import is_cpu


@contextlib.contextmanager
def choosing(router: Any, choice: Choice) -> Iterator[None]:
    def gating(hidden: Tensor) -> Tensor:
        logits = type(router).gating(router, hidden)
        choice.logits = logits.flatten(0, 1)
        return logits

    router.router_replay, router.gating = _Replay(choice), gating
    try:
        yield
    finally:
        router.router_replay = None
        del router.gating


@dataclass(frozen=True)
class _Replay:
    choice: Choice

    def get_replay_topk(
        self, scores: Tensor, k: int, groups: int | None, top_groups: int | None, topk: Callable[..., Any]
    ) -> tuple[Tensor, Tensor]:
        taken = self.choice.take(topk(scores, k, groups, top_groups)[1])
        return scores.gather(1, taken), taken


def mend_experts_without_te(device: torch.device) -> None:
    """Megatron-Core 0.16 then lacks one name, and believes in another module that it has the library."""
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    def on_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return value.numpy() if as_numpy and isinstance(value, Tensor) else value

    moe_utils.te_general_gemm, multi_latent_attention.HAVE_TE = None, False
    if is_cpu(device):
        token_dispatcher.maybe_move_tensor_to_cpu = on_host
