"""Loads the training and evaluation rows that a recipe names."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from truestep.data.columns import Columns
from truestep.data.config import DataConfig, DataSource, DataSources, HubSource, TaskSource
from truestep.data.corrections import RowRefused
from truestep.data.hold_out import hold_out
from truestep.data.own_template import own_template
from truestep.data.readers import read_file, read_hub, read_memory
from truestep.data.rowset import RowSet
from truestep.data.tasks import read_task
from truestep.errors import UserError
from truestep.records import RawRow, Row


@dataclass(frozen=True)
class Data:
    train: RowSet
    eval: dict[str, RowSet]
    fingerprints: dict[str, str]


def load_data(
    config: DataConfig,
    seed: int,
    train_rows: Iterable[Mapping[str, Any]] | None = None,
    eval_rows: Iterable[Mapping[str, Any]] | None = None,
    *,
    need_train: bool = True,
    need_prompts: bool = True,
) -> Data:
    """Rows given here take the place of the config's. Without `need_train`, `Data.train` may be empty.

    Without `need_prompts`, an environment may supply them, so a row may lack one, and there may be no rows at all.
    """
    loader, template = _Loader(config, need_prompts), own_template(config)
    fraction = config.eval if isinstance(config.eval, float) and eval_rows is None else None
    reads_train = need_train or fraction is not None
    if not reads_train:
        train = RowSet.of([])
    elif train_rows is not None:
        train = loader.from_memory(train_rows, "the training rows")
    elif not (config.train or need_prompts):
        train = loader.from_memory([{"prompt": ""}], "the environment")
    else:
        train = loader.from_sources(config.train, "data.train", held_out=False)

    if eval_rows is not None:
        sets = {"eval": loader.from_memory(eval_rows, "the evaluation rows")}
    elif isinstance(config.eval, float):
        train, held_out = hold_out(train, config.eval, seed, loader.columns.corrections)
        sets = {"eval": held_out}
    elif isinstance(config.eval, dict):
        sets = {name: loader.from_sources(of, f"data.eval.{name}", held_out=True) for name, of in config.eval.items()}
    else:
        sets = {"eval": loader.from_sources(config.eval, "data.eval", held_out=True)} if config.eval else {}

    if train or sets:
        loader.columns.check_renames_were_used(every_set_was_read=reads_train)
    loader.columns.corrections.report()
    named = "\0".join(f"{name}\0{sets[name].fingerprint()}" for name in sorted(sets))
    fingerprints = {"data.train": train.fingerprint(), "data.eval": hashlib.sha256(named.encode()).hexdigest()}
    if template is not None:
        fingerprints["data.chat_template"] = hashlib.sha256(template.encode()).hexdigest()
    return Data(train, sets, fingerprints)


def shared_rows(data: Data) -> int:
    """How many evaluation rows have a prompt, with its images, that is also trained on."""
    is_unsaid = data.train and not (data.train[0].prompt_columns or data.train[0].images)  # an environment gives it
    digests = RowSet.row_digests if is_unsaid else RowSet.prompt_digests
    trained = digests(data.train)
    return sum(int(np.isin(digests(rows), trained, kind="sort").sum()) for rows in data.eval.values())


def _is_parquet(path: str) -> bool:
    with suppress(OSError):  # the reader has the better message
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(4) == b"PAR1" or path.endswith(".parquet.gz")
    return False


class _Loader:
    def __init__(self, config: DataConfig, need_prompts: bool) -> None:
        self.columns = Columns(config, need_prompts)
        self._encoding = config.encoding

    def from_memory(self, rows: Iterable[Mapping[str, Any]], name: str) -> RowSet:
        return RowSet.of(self._rows(read_memory(rows, name), name, Path(), null_filled=hasattr(rows, "features")))

    def from_sources(self, sources: DataSources | None, key: str, held_out: bool) -> RowSet:
        if not sources:
            raise UserError(
                f"{key} is not set. Give a file, {{hub: openai/gsm8k, config: main}} or {{task: arithmetic}}."
            )
        listed = sources if isinstance(sources, list) else [sources]
        return RowSet.of(chain.from_iterable(self._read(source, key, held_out) for source in listed))

    def _read(self, source: DataSource, key: str, held_out: bool) -> Iterator[Row]:
        if isinstance(source, TaskSource):
            return self._rows(read_task(source.task, held_out), source.task, Path())
        if isinstance(source, HubSource):
            return self._rows(read_hub(source, key), source.hub, Path(source.hub), null_filled=True)
        records = read_file(Path(source), key, self.columns, self._encoding)
        return self._rows(records, source, Path(source).parent, null_filled=_is_parquet(source))

    def _rows(self, records: Iterable[RawRow], name: str, folder: Path, null_filled: bool = False) -> Iterator[Row]:
        origin = None
        for origin, record in records:
            try:
                row = self.columns.to_row(record, origin, folder, null_filled)
            except RowRefused:
                raise
            except UserError as error:
                raise UserError(f"{origin}: {error}") from error
            except RecursionError:
                raise UserError(f"{origin}: the row is nested too deeply. Flatten it.") from None
            yield row
        if origin is None:
            raise UserError(f"{name}: there are no rows. Give at least one.")
