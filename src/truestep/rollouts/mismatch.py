"""The log-prob gap of a sampler that works a step ahead."""

from collections.abc import Sequence
from dataclasses import replace

from truestep.config import Sampling
from truestep.interfaces import Engine, Sampler
from truestep.metrics.gap import gap_metrics
from truestep.records import ForwardOptions, Request
from truestep.system.ranks import Ranks

_PROMPTS, _TOKENS = 4, 32


class MismatchProbe:
    """A stale sample's weights are gone when it is trained, so exactness is measured on a few fresh ones."""

    def __init__(self, sampler: Sampler, requests: Sequence[Request], sampling: Sampling, ranks: Ranks) -> None:
        short = sampling.model_copy(update={"max_new_tokens": min(sampling.max_new_tokens, _TOKENS)})
        self._sampler, self._ranks, held = sampler, ranks, requests[: len(ranks.held(range(_PROMPTS)))]
        self._ticket = sampler.submit([replace(request, samples=1) for request in held], short)

    def read(self, engine: Engine, options: ForwardOptions) -> dict[str, float]:
        """Before the engine's next update."""
        rollouts = [rollout for (rollout,) in self._sampler.collect(self._ticket)]
        outputs = engine.forward(rollouts, ForwardOptions(options.temperature, options.replay))
        return gap_metrics(rollouts, [output.logprobs for output in outputs], self._ranks)
