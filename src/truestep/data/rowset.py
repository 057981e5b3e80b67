"""Rows kept in a temporary file, so that a million of them cost a few numbers each in memory."""

import hashlib
import json
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, overload

import numpy as np

from truestep.data.config import MAX_ROW_BYTES
from truestep.data.messages import IMAGE_MARKER, text_of
from truestep.data.targets import shared_words
from truestep.errors import UserError
from truestep.records import ImageRef, Row
from truestep.system.ranks import Ranks

IRREGULAR = 0
ROW_TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES // 2**20} MiB. Shorten it, or give its images as paths."


class RowSet(Sequence[Row]):
    def __init__(self, spool: "_Spool", places: np.ndarray) -> None:
        self._spool = spool
        self._places = places

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "RowSet":
        spool = _Spool(rows)
        return cls(spool, np.arange(len(spool.row_digests)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank learns only how many they are, and is `dealt` those that it needs."""
        return _elsewhere, (len(self),)

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "RowSet": ...
    def __getitem__(self, index: int | slice) -> "Row | RowSet":
        if isinstance(index, slice):
            return RowSet(self._spool, self._places[index])
        return self._spool.read(self._places[index])

    def __iter__(self) -> Iterator[Row]:
        return map(self._spool.read, self._places)

    def dealt(self, indices: Callable[[], Sequence[int]], ranks: Ranks) -> list[Row]:
        """Collective. Of the rows at these indices, those that this rank is to hold."""
        rows = [self[index] for index in indices()] if ranks.holds_all or ranks.is_main else []
        return rows if ranks.holds_all else ranks.exchange([rows[rank :: ranks.size] for rank in range(ranks.size)])[0]

    def outlines(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each prompt: its form, which is `IRREGULAR` or shared by those with the same roles, and its bytes."""
        return np.asarray(self._spool.forms)[self._places], np.asarray(self._spool.prompt_bytes)[self._places]

    def select(self, indices: Iterable[int]) -> "RowSet":
        chosen = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, dtype=np.int64)
        return RowSet(self._spool, self._places[chosen])

    def batches(self, rows: int, size: int) -> Iterator["RowSet"]:
        """In order, each of at most `rows` rows, and of about `size` stored bytes beside its first row."""
        filled = np.cumsum(np.diff(self._spool.offsets)[self._places]) // size + np.arange(len(self)) // rows
        return (RowSet(self._spool, places) for places in np.split(self._places, np.flatnonzero(np.diff(filled)) + 1))

    def fingerprint(self) -> str:
        """Of the rows' content and order, wherever they came from."""
        return hashlib.sha256(np.asarray(self._spool.row_digests, dtype="<u8")[self._places].tobytes()).hexdigest()

    def row_digests(self) -> np.ndarray:
        return np.asarray(self._spool.row_digests)[self._places]

    def prompt_digests(self) -> np.ndarray:
        """A number for each row, the same for rows with the same prompt and images."""
        return np.asarray(self._spool.prompt_digests)[self._places]


def _elsewhere(count: int) -> RowSet:
    return RowSet(_Spool(()), np.broadcast_to(0, count))


class _Spool:
    def __init__(self, rows: Iterable[Row]) -> None:
        self.row_digests, self.prompt_digests = array("Q"), array("Q")
        self.offsets, self.forms, self.prompt_bytes = array("q", [0]), array("I"), array("I")
        self._forms: dict[tuple[str, ...], int] = {}
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (open for as long as the rows are in use)
            weakref.finalize(self, _discard, self._file)
            for row in rows:
                self._append(row)
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"The rows cannot be copied to a temporary file ({error}). Set TMPDIR to a folder with room for them."
            ) from error

    def read(self, place: int) -> Row:
        start, end = self.offsets[place], self.offsets[place + 1]
        return Row(*pickle.loads(os.pread(self._file.fileno(), end - start, start)))

    def _append(self, row: Row) -> None:
        try:
            stored = pickle.dumps(tuple(vars(row).values()))
        except Exception as error:  # an object's own methods run here
            raise UserError(f"{row.origin}: a column cannot be stored ({error}). Give plain values.") from error
        if len(stored) > MAX_ROW_BYTES:
            raise UserError(f"{row.origin}: {ROW_TOO_LARGE}")
        try:
            self.row_digests.append(_digest(_to_json([row.prompt, sorted(row.columns.items()), row.images])))
        except UnicodeEncodeError as error:
            half = ascii(error.object[error.start])
            raise UserError(f"{row.origin}: {half} is half of a character that was cut in two. Remove it.") from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{row.origin}: a column cannot be stored ({error}). Give plain values.") from error
        self.prompt_digests.append(_digest(key := _prompt_key(row)))
        self.prompt_bytes.append(len(key.encode()))
        roles = None if "<|" in key or IMAGE_MARKER in key else _plain_roles(row)
        self.forms.append(self._forms.setdefault(roles, len(self._forms) + 1) if roles else IRREGULAR)
        self._file.write(stored)
        self.offsets.append(self.offsets[-1] + len(stored))


def _discard(file: Any) -> None:
    with suppress(OSError):  # closing flushes, which fails once more on a full disk
        file.close()


def _prompt_key(row: Row) -> str:
    prompt = row.bare_prompt
    turns = (
        ["user", prompt] if isinstance(prompt, str) else [x for turn in prompt for x in (turn["role"], text_of(turn))]
    )
    if prompt == []:  # a document, or a pair of texts that begin with their prompt
        text, chosen, rejected = (str(row.columns.get(name) or "") for name in ("text", "chosen", "rejected"))
        turns = [text, shared_words(chosen, rejected) or chosen]
    turns += ["system", row.system] if row.system else []
    turns += [_to_json(row.template_kwargs["tools"])] if row.template_kwargs and "tools" in row.template_kwargs else []
    return "\0".join([*turns, *(image_ref.digest for image_ref in row.images)])


def _plain_roles(row: Row) -> tuple[str, ...] | None:
    """None unless the prompt is all that a template gets, and has nothing but roles and their texts."""
    if row.images or row.template_kwargs or row.prompt_columns[1:] or not row.prompt:
        return None
    if row.from_question or isinstance(row.prompt, str):
        return "question" if row.from_question else "text", str(bool(row.system))
    is_plain = all(len(turn) == 2 and isinstance(turn.get("content"), str) for turn in row.prompt)
    return (*(turn["role"] for turn in row.prompt), str(bool(row.system))) if is_plain else None


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _describe(value: Any) -> Any:
    """A stand-in for a value that JSON lacks, which is the same in every process."""
    if isinstance(value, ImageRef):
        return value.digest
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(_to_json, value))
    return getattr(value, "__dict__", type(value).__name__) if " at 0x" in str(value) else str(value)


_to_json = json.JSONEncoder(ensure_ascii=False, skipkeys=True, default=_describe).encode
