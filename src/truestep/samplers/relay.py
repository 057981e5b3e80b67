"""Carries turns over from one version of the weights to the next."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from truestep.interfaces import Stream
from truestep.records import Rollout, Turn
from truestep.samplers.pieces import end_to_end

_PROBE_TOKENS = 32


@dataclass(eq=False)
class _Unfinished:
    turn: Turn
    rest: Turn  # what is still to be drawn
    pieces: list[Rollout] = field(default_factory=list)
    answer: Future[Rollout] | None = None  # to `rest`
    rollout: Future[Rollout] = field(default_factory=Future)


class Relay:
    """A `Stream` that outlasts the sampler's. A turn that is broken off keeps its tokens, and goes on in a new request.

    The next weights read that request from its first token, so no token is drawn on another version's cache.
    """

    def __init__(self, probes: int) -> None:
        self.context = math.inf
        self._stream: Stream | None = None
        self._unfinished: list[_Unfinished] = []
        self._last_turns: deque[Turn] = deque(maxlen=probes)

    @contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        self._stream, self.context = stream, stream.context
        try:
            yield
        finally:
            self._stream = None

    def add(self, turn: Turn) -> Future[Rollout]:
        self._unfinished.append(_Unfinished(turn, turn))
        return self._unfinished[-1].rollout

    def probe(self, step: int) -> list[Future[Rollout]]:
        """The weights that drew a stale token are gone when it is trained, so exactness is measured on these.

        They read again what was read last, and so would show a cache that had outlived its weights.
        """
        turns = [
            replace(turn, seed=(*turn.seed, 0, step), max_new_tokens=min(turn.max_new_tokens, _PROBE_TOKENS))
            for turn in self._last_turns
        ]
        self._unfinished[:0] = probes = [_Unfinished(turn, turn) for turn in turns]
        return [one.rollout for one in probes]

    def forget(self, episode: int) -> None:
        if self._stream:
            self._stream.forget(episode)

    def work(self) -> bool:
        assert self._stream
        for one in self._unfinished:
            one.answer = one.answer or self._stream.add(one.rest)
        has_worked = self._stream.work()
        return self._take_answers() or has_worked

    def break_off(self) -> None:
        assert self._stream
        self._stream.break_off()
        self._take_answers()
        for one in self._unfinished:
            one.answer = None

    def is_stalled(self) -> bool:
        return bool(self._stream and self._stream.is_stalled())

    def recover(self) -> bool:
        return bool(self._stream and self._stream.recover())

    def _take_answers(self) -> bool:
        answered = [(one, one.answer) for one in self._unfinished if one.answer and one.answer.done()]
        for one, answer in answered:
            one.answer = None
            if not answer.cancelled():
                self._extend(one, answer.result())
        return bool(answered)

    def _remember(self, turn: Turn, piece: Rollout) -> None:
        """For probes. A token that had no choice has the log-prob 0 under any weights, and so would prove nothing."""
        had_choice = piece.support is None or bool((piece.support.sizes[:_PROBE_TOKENS] > 1).any())
        is_new = turn.episode not in (known.episode for known in self._last_turns)
        if is_new and (had_choice or not self._last_turns):
            self._last_turns.append(turn)

    def _extend(self, one: _Unfinished, piece: Rollout) -> None:
        one.pieces.append(piece)
        self._remember(one.rest, piece)
        rest, left = one.rest, one.rest.max_new_tokens - len(piece.ids)
        if piece.finish_reason == "length" and left:
            prompt = rest.prompt.followed_by(piece.ids)
            one.rest = replace(rest, prompt=prompt, seed=(*one.turn.seed, left), max_new_tokens=left)
            return
        self._unfinished.remove(one)
        one.rollout.set_result(replace(end_to_end(one.turn.prompt, one.pieces), routes=piece.routes))
