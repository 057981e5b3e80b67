"""The bytes that a tokenizer's ids stand for. They come from its vocabulary, as `decode` alters what is no UTF-8."""

import re
from functools import cache
from typing import Any

from truestep.data.control_tokens import text_encoder
from truestep.errors import UserError

_PROBE = "Two  Words,\n\ton a line: 42 naïve 😀 "
_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SPACE = "▁"
# A byte-level vocabulary writes the printable bytes as themselves, and the others as characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {byte: byte for byte in _PRINTABLE} | dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100))


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self._encode, backend = text_encoder(tokenizer), getattr(tokenizer, "backend_tokenizer", None)
        decoder = backend.decoder.__getstate__().decode() if backend and backend.decoder else ""
        is_byte_level = "ByteLevel" in decoder
        added = tokenizer.added_tokens_decoder
        self.of_id: dict[int, bytes] = {
            id_: token.encode() if id_ in added and not _BYTE.fullmatch(token) else _bytes_of(token, is_byte_level)
            for token, id_ in tokenizer.get_vocab().items()
        }
        # Of two ids with the same bytes, a tokenizer takes the word, and the single byte only as a last resort.
        ordinary = [id_ for id_ in self.of_id if not (id_ in added and added[id_].special)]
        ordinary.sort(key=lambda id_: (not _BYTE.fullmatch(tokenizer.convert_ids_to_tokens(id_)), id_))
        self._id_of = {self.of_id[id_]: id_ for id_ in ordinary}
        self.longest_prefix = cache(self._longest_prefix)
        if (spelled := self.spell(self.encode(_PROBE))) != _PROBE.encode():
            raise UserError(
                f"teacher.align: the tokenizer of {tokenizer.name_or_path} alters text, so its ids spell no bytes: "
                f"{_PROBE!r} becomes {spelled.decode(errors='replace')!r}. Use a model with a byte-level or a "
                "byte-fallback tokenizer."
            )

    def spell(self, ids: list[int]) -> bytes:
        return b"".join(self.of_id.get(id_, b"") for id_ in ids)

    def encode(self, text: str) -> list[int]:
        """As a continuation, without the space that some tokenizers put first. A special token's text stays text."""
        ids = self._encode(text)
        if self.spell(ids) != text.encode():
            line, after_line = self._encode("\n"), self._encode(f"\n{text}")
            return after_line[len(line) :] if after_line[: len(line)] == line else ids
        return ids

    def _longest_prefix(self, text: bytes) -> int | None:
        return next((self._id_of[text[:end]] for end in range(len(text), 0, -1) if text[:end] in self._id_of), None)


def _bytes_of(token: str, is_byte_level: bool) -> bytes:
    if is_byte_level and all(ord(character) in _BYTE_OF for character in token):
        return bytes(_BYTE_OF[ord(character)] for character in token)
    return bytes.fromhex(byte[1]) if (byte := _BYTE.fullmatch(token)) else token.replace(_SPACE, " ").encode()
