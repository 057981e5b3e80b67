"""Finds a text file's encoding. What is neither Unicode nor plainly Western is never guessed."""

import codecs
import io
import logging
import re
from collections.abc import Iterator
from typing import IO

from truestep.errors import UserError

logger = logging.getLogger(__name__)

_CHUNK = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# What other code pages look like when read as Windows-1252: runs of accents, rare signs, and signs inside words.
_NOT_WESTERN = re.compile(
    r"[À-ÖØ-öø-ÿ]{3}|[^\x00-\x7f]{5}|[\ufffdƒ‚ˆŽ¤¦¨¯¸ÐÝÞýþð]|[^\W\d][¡£¥©¬±³¹º¼¾¿][a-z]|[a-z][À-Ö]|[a-z]¹|³[a-z]"
)
_UTF8_AS_WESTERN = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")


def as_text(file: IO[bytes], name: str, code_page: str | None) -> IO[str]:
    """Every kind of line end reads as a newline. `code_page` applies only to a file that is not Unicode."""
    encoding = _encoding(file, name, code_page)
    file.seek(0)
    return io.TextIOWrapper(file, encoding, newline=None)


def _encoding(file: IO[bytes], name: str, code_page: str | None) -> str:
    head = file.read(4096)
    if wide := _wide_encoding(head):
        return wide
    line = _first_undecodable_line(file, "utf-8")
    if line is None:
        return "utf-8-sig"
    if code_page:
        if line := _first_undecodable_line(file, code_page):
            raise UserError(f"{name}, line {line}: the text is not {code_page}. Correct data.encoding.")
        return code_page
    if all(_is_western(chunk) for chunk in _chunks(file)):
        logger.warning(
            f"{name} is not UTF-8 (first on line {line}) and is read as Windows-1252. "
            "If it is in another code page, set data.encoding."
        )
        return "cp1252"
    raise UserError(
        f"{name}, line {line}: the text is not UTF-8. Save the file as UTF-8, "
        f"or set data.encoding to its code page{_suggestion(file)}."
    )


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, the zero bytes of the ASCII characters that a header or a JSON value starts with give it away.
    zeros = tuple(byte == 0 for byte in head[:4])
    return {
        (False, True, False, True): "utf-16-le",
        (True, False, True, False): "utf-16-be",
        (False, True, True, True): "utf-32-le",
        (True, True, True, False): "utf-32-be",
    }.get(zeros)  # type: ignore[arg-type]


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(lambda: file.read(_CHUNK), b"")


def _first_undecodable_line(file: IO[bytes], encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in _chunks(file):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _is_western(chunk: bytes) -> bool:
    return not _UTF8_AS_WESTERN.search(chunk) and not _NOT_WESTERN.search(chunk.decode("cp1252", "replace"))


def _suggestion(file: IO[bytes]) -> str:
    from charset_normalizer import from_bytes

    guess = from_bytes(next(chunk for chunk in _chunks(file) if not chunk.isascii())).best()
    return f" (perhaps {guess.encoding})" if guess else ""
