"""Draws several tokens in a row without waiting for the device, and then reads them all at once."""

from functools import partial

from torch import Tensor

from truestep.config import Sampling
from truestep.models.decoding.distribution import Attempt, Draws, attempt_once, read, send_uniforms
from truestep.models.decoding.paged_decoder import PagedDecoder
from truestep.models.head import Logits
from truestep.models.language_model import LanguageModel


class LookAhead:
    """A sequence's tokens count up to its first unsettled one. The rest are taken back, and that one is drawn again."""

    def __init__(self, model: LanguageModel, decoder: PagedDecoder, sampling: Sampling, most_tokens: int) -> None:
        self._device, self._decoder = model.device, decoder
        attempt = partial(_attempt, model.logits(sampling.temperature or 1.0), sampling)
        self._attempt = model.graphed(attempt) if model.head else attempt
        self.tokens = self._most_tokens = most_tokens  # how many are worth trying next

    def draw(self, ids: Tensor, uniforms: Tensor) -> list[Draws]:
        """Each sequence's last id [R], and [tokens, R] -> each one's next tokens."""
        attempts: list[Attempt] = []
        for of_token in send_uniforms(uniforms, self._device):
            states = self._decoder.advance(attempts[-1].ids if attempts else ids)
            attempts.append(Attempt(*self._attempt(states, of_token)))
        by_seq = read(attempts)
        self._decoder.take_back([len(attempts) - len(draws) for draws in by_seq])
        mostly_kept = 2 * sum(map(len, by_seq)) >= uniforms.numel()
        self.tokens = min(self._most_tokens, 2 * self.tokens) if mostly_kept else max(1, self.tokens // 2)
        return by_seq


def _attempt(logits: Logits, sampling: Sampling, states: Tensor, uniforms: Tensor) -> Attempt:
    return attempt_once(logits(states), uniforms, sampling)
