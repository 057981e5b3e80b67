import json
import os
import signal
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from truestep.errors import UserError
from truestep.messages import plain
from truestep.system.signals import stop_signals

if TYPE_CHECKING:
    from truestep.selftest.worker import Check

_DTYPES = {"fp32": "fp32", "float32": "fp32", "bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}


def command(
    device: Annotated[str, typer.Option(metavar="D", help="As model.device: auto, cpu, cuda, npu or mps.")] = "auto",
    dtype: Annotated[
        str | None, typer.Option(metavar="T", help="fp32, bf16 or fp16. By default fp32 and the device's half.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the results there, as JSON.")] = None,
) -> None:
    """Check sampling and training on a device against the model's own forward. Needs no download.

    Under torchrun it checks each way of splitting a model between the ranks.
    """
    from truestep.launch.layout import is_started_as_rank
    from truestep.selftest import run_on_ranks, run_selftest, versions

    if dtype and dtype.lower() not in _DTYPES:
        raise UserError(f"--dtype: '{dtype}' is not one that is checked. Use fp32, bf16 or fp16.")
    ranks, dtypes = (
        int(os.environ["WORLD_SIZE"]) if is_started_as_rank() else 1,
        [_DTYPES[dtype.lower()]] if dtype else [],
    )
    if ranks > 1 and os.environ["RANK"] != "0":
        run_on_ranks(device.lower(), dtypes, ranks, show=lambda _: None)
        return
    if out:
        _write(out, None)  # now, so that a wrong path does not cost the results
    print(", ".join(f"{name} {version}" for name, version in versions().items()), flush=True)
    before = {stop: signal.signal(stop, signal.default_int_handler) for stop in stop_signals()}  # to end the workers
    try:
        report = (
            run_on_ranks(device.lower(), dtypes, ranks, _show)
            if ranks > 1
            else run_selftest(device.lower(), dtypes, _show)
        )
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
    if out:
        _write(out, json.dumps(asdict(report), indent=1) + "\n")
    statuses = [check.status for check in report.checks]
    print(", ".join(f"{statuses.count(status)} {status}" for status in ("ok", "failed", "skipped")) + ".")
    raise typer.Exit(int("failed" in statuses))


def _show(check: "Check") -> None:
    detail = textwrap.indent(plain(check.detail), " " * 9).lstrip()
    print(f"{check.status:8} {plain(check.name)}: {detail}\n", end="", flush=True)


def _write(file: Path, text: str | None) -> None:
    """With no text, it only makes sure that it could."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        is_new = not file.exists()
        with file.open("w" if text else "a", encoding="utf-8") as stream:
            stream.write(text or "")
        if is_new and not text:
            file.unlink()
    except OSError as error:
        raise UserError(f"--out: cannot write {file} ({error.strerror}). Name a file that can be written.") from error
