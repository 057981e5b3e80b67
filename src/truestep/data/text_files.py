"""Finds the encoding of a data file or a recipe."""

import logging
import re

import chardet

from truestep.errors import UserError

logger = logging.getLogger(__name__)

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_REMEDY = "the file as UTF-8 or, if it holds data, set data.encoding to its code page."


def find_encoding(content: bytes, name: str, code_page: str | None = None) -> str:
    """`code_page` applies only to a file that is not Unicode."""
    # chardet is not told of `code_page`: it would answer with a relative, and shift_jis_2004 reads a backslash as ¥.
    detected = chardet.detect(
        content,
        max_bytes=len(content) or 1,
        include_encodings=(*_UNICODE, "cp1252", "gb18030"),
        prefer_superset=False,
        compat_names=False,
    )["encoding"]
    if detected in _UNICODE:
        return detected
    encoding = code_page or detected or "cp1252"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}: the text is neither Unicode nor {encoding}. Save {_REMEDY}") from None
    if first := re.search(r"[^\x01-\x7f][^\r\n]{0,60}", text):  # else it is ASCII, and so Unicode too
        line, before = text.count("\n", 0, first.start()) + 1, text[: first.start()][-40:].rpartition("\n")[2]
        logger.warning(
            f"{name} is not Unicode, and is read as {encoding}. Line {line} has {before + first[0]!r}. "
            f"If that is garbled, save {_REMEDY}"
        )
    return encoding
