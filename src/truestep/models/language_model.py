"""A `transformers` model, with our attention and head wherever they reproduce its own forward."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from truestep.errors import UserError
from truestep.messages import summary
from truestep.models import attention
from truestep.models.attention import LayerShape, Layout, OneToken, Unsupported, at_least_fp32
from truestep.models.attention.branches import BranchLayout
from truestep.models.attention.context import ContextSplit
from truestep.models.attention.flex import BLOCK, SHORTEST, FlexLayout
from truestep.models.compiling import Compiler
from truestep.models.cpu_kernels.elementwise import FusedLayers
from truestep.models.cuda_graphs import Graphed
from truestep.models.head import LinearHead, Logits
from truestep.models.layers import decoder_layers, recomputed, tower_layers, wrapped_forwards
from truestep.models.prefix_tree import PrefixTree
from truestep.models.routing import Routers, Routing
from truestep.models.vision import ImageEncoder, ImageFeatures, has_multi_axis_positions
from truestep.models.vocabulary import IMPOSSIBLE, Vocabulary
from truestep.system.devices import device_limits, is_cpu, send

logger = logging.getLogger(__name__)


@dataclass
class Features:
    """The fast paths that passed their comparison with the model's own forward."""

    shared_prompts: bool = False
    support_head: bool = False
    chunked_head: bool = True
    cached_decoding: bool = False
    fp32_residual: bool = False
    flex_attention: bool = False
    paged_kernel: bool = False
    compiled_layers: bool = False
    cuda_graphs: bool = False


class LanguageModel:
    def __init__(self, module: Any, tokenizer: Any, adapter: Any = None) -> None:
        self.module = module.eval()  # and it stays so: dropout is always off
        self.tokenizer = tokenizer
        self.adapter = adapter  # the PeftModel around `module`, with LoRA
        self.vocabulary = Vocabulary.of(module, tokenizer)
        self.images = ImageEncoder(module)
        self.features = Features()
        self.declined: dict[str, str] = {}  # why, by feature
        self.head: LinearHead | None = None  # None: only the model's own code reproduces its logits
        self.routers: Routers | None = None  # None: it is dense, or its routes cannot be replayed
        self.device: torch.device = module.device
        self.dtype: torch.dtype = module.dtype
        self.token_multiple = 1  # that every micro-batch is padded to
        self.split = ContextSplit()
        self.compiler = Compiler()
        self._recomputes = False
        self._own_attention = module.config.get_text_config()._attn_implementation
        self._output_layer = module.get_output_embeddings()
        self._multi_axis = has_multi_axis_positions(module)

    def use(self, features: Features) -> None:
        self.features = replace(features)
        self.head = LinearHead.of(self.module) if features.support_head else None
        # Set on the decoder's config alone, so that a vision tower keeps its own attention.
        self.module.config.get_text_config()._attn_implementation_internal = (
            attention.NAME if features.shared_prompts else self._own_attention
        )

    def fall_back(self, feature: str, error: Exception) -> None:
        """Turns a CUDA path off for good."""
        setattr(self.features, feature, False)
        if feature not in self.declined:
            self.declined[feature] = reason_of(error)
            logger.warning(
                f"This model runs without {feature.replace('_', ' ')}, which is slower and changes no result beyond "
                f"rounding: {self.declined[feature]}. `truestep selftest` tells whether that is this machine's doing."
            )

    @cached_property
    def attention_layers(self) -> list[LayerShape]:
        layout = OneToken()
        with torch.no_grad():
            self.forward(torch.zeros(1, 1, dtype=torch.long), layout=layout)
        return layout.layers

    def lay_out(
        self, tree: PrefixTree, device: torch.device | None = None, multiple: int = 1
    ) -> tuple[PrefixTree, Layout]:
        """The tree as it is to be computed, padded to a `multiple` of tokens at least, and the attention for it."""
        multiple = math.lcm(multiple, self.token_multiple)
        try:
            self.compiler.check_not_endless()
        except Unsupported as reason:
            self.fall_back("compiled_layers" if self.features.compiled_layers else "flex_attention", reason)
        if not self.features.flex_attention:
            tree = tree.padded(multiple, self.module)
            return tree, BranchLayout(tree)
        tree = tree.padded(math.lcm(BLOCK, multiple), self.module, SHORTEST)
        windows = (layer.style.window for layer in self.attention_layers)
        return tree, FlexLayout(tree, windows, device or self.device, self.compiler, self.fall_back)

    @contextlib.contextmanager
    def recomputing(self, on: bool) -> Iterator[None]:
        """Gradient checkpointing. `transformers` only offers it in training mode, which would turn dropout on."""
        self._recomputes = on
        try:
            with wrapped_forwards(tower_layers(self.module) if on else [], recomputed):
                yield
        finally:
            self._recomputes = False

    def routing(self, given: Tensor | None = None) -> Routing | None:
        """For one forward call."""
        return Routing(self.routers, given, self.device) if self.routers else None

    def graphed(self, function: Callable[..., Any]) -> Graphed:
        """For one round of sampling."""
        return Graphed(function, lambda: self.features.cuda_graphs, self.fall_back)

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        images: ImageFeatures | None = None,
        layout: Layout | None = None,
        routing: Routing | None = None,
        read: Tensor | None = None,
        **inputs: Any,
    ) -> tuple[Tensor, Any]:
        """ids [B, N], positions [A, B, N] -> what the head would be given, [B, N, H], and the model's output.

        With `read`, the states at all other places may be wrong.
        """
        captured: list[Tensor] = []

        def capture(hidden: Tensor) -> Tensor:
            captured.append(hidden)
            return hidden[..., :0, :]

        if positions is not None:
            inputs["position_ids"] = send(positions if self._multi_axis else positions[0], self.device)
        with self._head_input(capture), self.images.given(images) as pixels, contextlib.ExitStack() as fast_paths:
            if layout:
                inputs["truestep_layout"] = layout
            if layout and layout.compiles and self.features.compiled_layers:
                fast_paths.enter_context(self.compiler.compiling(self._layers, ids.numel(), self.fall_back))
            if layout and is_cpu(self.device) and not self.features.compiled_layers:
                fast_paths.enter_context(self._fused_layers.active(read))
            if routing:
                fast_paths.enter_context(routing.in_layers(self._layers))
            if self._recomputes:  # outside the compiler, which refuses a checkpoint around what `transformers` does
                fast_paths.enter_context(wrapped_forwards(self._layers, recomputed))
            if self.features.fp32_residual:
                fast_paths.enter_context(self._with_fp32_residual())
            output = self.module(input_ids=send(ids, self.device), **({"use_cache": False} | pixels | inputs))
        if len(captured) != 1:
            raise UserError(
                f"{type(self.module).__name__} does not end in one output layer. Use a causal language model."
            )
        return captured[0].to(self.dtype) if self.features.fp32_residual else captured[0], output

    def own_logits(self, hidden: Tensor) -> Tensor:
        """[N, H] -> [N, V] by the model's own code: a forward of one token, whose head is given `hidden` instead."""
        layout = {"truestep_layout": OneToken()} if self.features.shared_prompts else {}
        token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self._head_input(lambda _: hidden[None]):
            return at_least_fp32(self.module(input_ids=token, use_cache=False, **layout).logits[0])

    def logits(self, temperature: float) -> Logits:
        """The logits over the vocabulary that sampler, trainer and teacher all mean: cut, tempered and banned."""
        whole, size = self.head.whole if self.head else self.own_logits, self.vocabulary.size
        banned = self.vocabulary.on(self.device).banned

        def logits(hidden: Tensor) -> Tensor:
            result = whole(hidden)[:, :size]
            result = result if temperature == 1 else result / temperature
            return result.index_fill(1, banned, IMPOSSIBLE) if len(banned) else result

        return logits

    def tokens_per_chunk(self, rows: int) -> int:
        return max(1, device_limits(self.device).logits_per_chunk // rows)

    @cached_property
    def _layers(self) -> list[torch.nn.Module]:
        return decoder_layers(self.module)

    @cached_property
    def _fused_layers(self) -> FusedLayers:
        return FusedLayers(self._layers)

    @contextlib.contextmanager
    def _head_input(self, swap: Callable[[Tensor], Tensor]) -> Iterator[None]:
        with self._output_layer.register_forward_pre_hook(lambda _, args: (swap(args[0]), *args[1:])):
            yield

    @contextlib.contextmanager
    def _with_fp32_residual(self) -> Iterator[None]:
        """Products stay in half precision. Rounding the residual stream in each layer makes much of the gap."""
        embedding = self.module.get_input_embeddings()
        with (
            embedding.register_forward_hook(lambda _, __, output: output.float()),
            torch.autocast(self.device.type, self.dtype, cache_enabled=False),
        ):
            yield


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"trying it raised {summary(error)}"
