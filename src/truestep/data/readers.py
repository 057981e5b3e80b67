"""Reads records from a file of any supported format, from the hub, or from memory."""

import copy
import gzip
import io
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast

from truestep.data.columns import Columns
from truestep.data.config import HubSource
from truestep.data.csv_files import read_delimited
from truestep.data.escapes import with_escapes_checked
from truestep.data.json_files import read_json
from truestep.data.tables import without_total
from truestep.data.text_files import find_encoding
from truestep.data.workbooks import read_workbook
from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.plugins import import_for
from truestep.records import RawRow

_FORMATS = "JSONL, JSON, parquet, CSV, TSV or .xlsx"
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"\x80\x04": "a pickle",
    b"\x80\x05": "a pickle",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
_BATCH = 128  # small, as rows may hold images


def read_file(path: Path, key: str, columns: Columns, encoding: str | None) -> Iterator[RawRow]:
    """The content decides the format, as names are often wrong."""
    try:
        _check_is_file(path, key)
        with path.open("rb") as stored:
            file = cast(IO[bytes], gzip.GzipFile(fileobj=stored)) if _head(stored).startswith(b"\x1f\x8b") else stored
            yield from _read_ahead(_read_content(file, str(path), columns, encoding))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}: the gzip file is damaged or cut short ({error}). Copy it again.") from error
    except MemoryError:
        raise UserError(f"{path} does not fit in memory, unpacked. Split it, or save it as parquet.") from None
    except UnicodeError as error:
        raise UserError(f"{path}: the text is damaged ({error}). Save it again as UTF-8.") from error
    except OSError as error:
        raise UserError(f"{key}: {path} cannot be read ({error}). Check the file and its permissions.") from error


def read_hub(source: HubSource, key: str) -> Iterator[RawRow]:
    from truestep.data.hub_sets import load_hub_set  # slow to import

    return read_memory(load_hub_set(source, key), f"{source.hub} ({source.split})")


def read_memory(rows: Any, name: str) -> Iterator[RawRow]:
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")  # imported, if `rows` is theirs
    if datasets and isinstance(rows, datasets.Dataset) and rows.format["type"] != "custom":
        rows = _dataset_rows(rows)
    elif pandas and isinstance(rows, pandas.DataFrame):
        rows = rows.to_dict("records")
    elif isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise UserError(f"{name} are a {type(rows).__name__}. Give a list of dicts, or one split of a data set.")
    return with_escapes_checked(_numbered(rows, name))


def _check_is_file(path: Path, key: str) -> None:
    if path.is_dir():
        raise UserError(
            f"{key}: {path} is a folder. Name its files, or write {{hub: {path}}} to load it as a data set."
        )
    if not path.exists():
        neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise UserError(
            f"{key}: there is no file {path}.{did_you_mean(path.name, neighbours)} "
            "Correct the path; a data set on the hub is written {hub: NAME}."
        )
    if not path.is_file():
        raise UserError(f"{key}: {path} is a pipe or a device, which a resumed run could not read. Save it as a file.")


def _head(file: IO[bytes]) -> bytes:
    head = file.read(32)
    file.seek(0)
    return head


def _read_content(file: IO[bytes], name: str, columns: Columns, encoding: str | None) -> Iterator[RawRow]:
    head = _head(file)
    for magic, description in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UserError(f"{name} is {description}. Save it as {_FORMATS}, with gzip or without.")
    if head.startswith(b"PAR1"):
        yield from with_escapes_checked(_numbered(_parquet_rows(file, name), name))
    elif head.startswith(b"PK\x03\x04"):
        yield from with_escapes_checked(without_total(read_workbook(file, name, columns), columns))
    else:
        encoding = find_encoding(file.read(), name, encoding)
        file.seek(0)
        with io.TextIOWrapper(file, encoding) as text:
            start = text.read(4096).lstrip("\ufeff \t\n")
            text.seek(0)
            suffix = Path(name.lower().removesuffix(".gz")).suffix
            opens_json = start.startswith("{" if suffix in (".csv", ".tsv") else ("{", "["))
            if opens_json or suffix in (".json", ".jsonl", ".ndjson"):
                yield from read_json(text, name, columns)
            else:
                yield from with_escapes_checked(without_total(read_delimited(text, name, columns), columns))


def _read_ahead(records: Iterator[RawRow]) -> Iterator[RawRow]:
    """Reading and storing rows by turns of a batch suits the processor's caches better than by turns of a row."""
    while batch := list(islice(records, _BATCH)):
        yield from batch


def _numbered(rows: Iterable[Any], name: str) -> Iterator[RawRow]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _parquet_rows(file: IO[bytes], name: str) -> Iterator[dict[str, Any]]:
    pyarrow, reader = (import_for(f"Reading {name}", module) for module in ("pyarrow", "pyarrow.parquet"))
    try:
        parquet = reader.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        for batch in parquet.iter_batches(_BATCH, use_threads=False):
            yield from batch.to_pylist(maps_as_pydicts="strict")
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise UserError(f"{name}: the parquet file is damaged or cut short ({error}). Copy it again.") from error


def _dataset_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    features = copy.deepcopy(dataset.features)
    _keep_media_encoded(features)
    for batch in dataset.with_format("arrow").iter(_BATCH):
        yield from map(features.decode_example, batch.to_pylist())


def _keep_media_encoded(feature: Any) -> None:
    if isinstance(feature, dict):
        for inner in feature.values():
            _keep_media_encoded(inner)
    elif hasattr(feature, "feature"):
        _keep_media_encoded(feature.feature)
    elif hasattr(feature, "decode") and type(feature).__name__ != "Json":
        feature.decode = False
