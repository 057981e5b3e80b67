"""Draws several tokens in a row without waiting for the device, and then reads them all at once."""

from collections.abc import Sequence
from itertools import takewhile

from torch import Tensor

from truestep.modeling.distribution import Attempt, Draw, attempt_widely
from truestep.modeling.head import Logits
from truestep.modeling.shared_cache import SharedCacheDecoder
from truestep.samplers.config import Sampling


class LookAhead:
    """A row's tokens count up to its first unsettled one. The rest are taken back, and that one is drawn again."""

    def __init__(self, decoder: SharedCacheDecoder, logits: Logits, sampling: Sampling, most_tokens: int) -> None:
        self._decoder, self._logits, self._sampling = decoder, logits, sampling
        self.tokens = self._most_tokens = most_tokens  # how many are worth trying next

    def draw(self, last_ids: Tensor, uniforms: Tensor) -> list[list[Draw]]:
        """[R], [tokens, R] -> each row's next tokens."""
        attempts = [attempt.read() for attempt in self.launch(last_ids, uniforms)]
        by_row = [_until_unsettled(draws) for draws in zip(*attempts, strict=True)]
        self._decoder.take_back([len(attempts) - len(draws) for draws in by_row])
        mostly_kept = 2 * sum(map(len, by_row)) >= uniforms.numel()
        self.tokens = min(self._most_tokens, 2 * self.tokens) if mostly_kept else max(1, self.tokens // 2)
        return by_row

    def launch(self, last_ids: Tensor, uniforms: Tensor) -> list[Attempt]:
        """Reads nothing from the device."""
        attempts: list[Attempt] = []
        for of_token in uniforms:
            logits = self._logits(self._decoder.advance(attempts[-1].ids if attempts else last_ids))
            attempts.append(attempt_widely(logits, of_token, self._sampling))
        return attempts


def _until_unsettled(draws: Sequence[Draw | None]) -> list[Draw]:
    return [draw for draw in takewhile(bool, draws) if draw]
