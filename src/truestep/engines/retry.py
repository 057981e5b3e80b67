"""Meets a lack of memory in any engine with smaller micro-batches."""

import logging
from collections.abc import Callable
from typing import TypeVar

from truestep.errors import RunFailed
from truestep.interfaces import Engine
from truestep.system.memory import is_out_of_memory
from truestep.system.ranks import ONE_RANK, Ranks

logger = logging.getLogger(__name__)

T = TypeVar("T")


class SequenceDoesNotFit(RunFailed):
    """Micro-batches cannot be made any smaller."""


def within_memory(engine: Engine, work: Callable[[], T], ranks: Ranks = ONE_RANK) -> T:
    """Calls `work`, which uses `engine`, until it fits. Each failure clears the engine's gradients."""
    while True:
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if ranks.group is not None:  # a sharded engine, whose ranks could not all start again
                raise RunFailed(
                    f"Out of memory on rank {ranks.rank}, in micro-batches of up to {engine.tokens_per_pass} "
                    "tokens. Lower engine.tokens_per_pass, or set engine.gradient_checkpointing=true (with the "
                    "torch engine, also engine.offload=true), and the run resumes."
                ) from error
        # Outside the handler, so that the failed micro-batch's tensors have been released.
        engine.discard_gradients()
        if not engine.use_less_memory():
            raise SequenceDoesNotFit(
                "Out of memory on a single sequence. Lower rollout.max_new_tokens or data.max_prompt_tokens, "
                "train an adapter (model.lora), or leave engine.gradient_checkpointing on auto."
            )
        logger.warning(
            f"Out of memory. The update is redone with smaller micro-batches ({engine.tokens_per_pass} tokens; "
            "longer sequences recompute their activations), and the run keeps to those."
        )
