"""The text that rewards read of a completion, or of an episode's last turn."""

import logging
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from truestep.records import Rollout

logger = logging.getLogger(__name__)


class CompletionTexts:
    """It lacks the id that stopped it. Its special tokens stay if any of them is a marker, as of a thought."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int], keeps_markers: bool, is_news: bool = False) -> None:
        self._tokenizer, self._stop_ids, self._is_news = tokenizer, stop_ids, is_news
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._hidden = special & {*stop_ids, *_named_ids(tokenizer)}
        others = special - self._hidden
        self._markers = others - _turn_opener(tokenizer, others) if keeps_markers and others else set()

    def __call__(self, rollout: Rollout) -> str:
        ids = rollout.ids[-rollout.turn_lengths[-1] :].tolist()
        ids = ids[:-1] if ids[-1] in self._stop_ids else ids
        if self._markers.isdisjoint(ids):
            return self._tokenizer.decode(ids, skip_special_tokens=True)
        if self._is_news:
            self._is_news = False
            logger.warning(
                "Rewards read special tokens such as %s, which were hidden from them when this run began. "
                "scoring.special_tokens=false hides them again.",
                self._tokenizer.decode(next(number for number in ids if number in self._markers)),
            )
        return self._tokenizer.decode([number for number in ids if number not in self._hidden])


def _named_ids(tokenizer: Any) -> list[int]:
    return [getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk")]


def _turn_opener(tokenizer: Any, candidates: Collection[int]) -> set[int]:
    """The special token with which a conversation begins, such as `<|im_start|>`. It marks no part of a reply."""
    with suppress(Exception):  # there may be no template, and one may raise anything
        text = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False).partition("\0")[0]
        return set([number for number in tokenizer.encode(text, add_special_tokens=False) if number in candidates][:1])
    return set()
