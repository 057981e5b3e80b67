"""Sampling a step ahead. The rows of the next step are only looked at, so a run that stops has not used them up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from truestep.exactness import gap_metrics
from truestep.parts import Parts
from truestep.records import Example, Needs, Request

_GAUGED_PROMPTS = 4
_GAUGED_TOKENS = 32


@dataclass(frozen=True)
class Asked:
    """What a sampler is working on."""

    requests: Sequence[Request]
    ticket: int


class Gauge:
    """A stale sample's weights are gone when it is trained, so exactness is measured on a few fresh ones."""

    def __init__(self, parts: Parts, requests: Sequence[Request]) -> None:
        self._parts, config = parts, parts.recipe.rollout
        short = config.model_copy(update={"max_new_tokens": min(config.max_new_tokens, _GAUGED_TOKENS)})
        self._ticket = parts.sampler.submit([replace(r, samples=1) for r in requests[:_GAUGED_PROMPTS]], short)

    def read(self, needs: Needs) -> dict[str, float]:
        """Before the engine's next update."""
        examples = [Example.from_rollout(rollout) for (rollout,) in self._parts.sampler.collect(self._ticket)]
        scores = self._parts.engine.score(examples, Needs(needs.temperature, needs.replay))
        return gap_metrics(examples, [score.logprobs for score in scores])
