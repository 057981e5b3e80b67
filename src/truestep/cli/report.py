from pathlib import Path
from typing import Annotated

import typer


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN ...", help="Run folders; several are overlaid.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default RUN/report.html, or ./report.html for several runs."),
    ] = None,
) -> None:
    """Write one self-contained HTML page, and print its path."""
    from truestep.runs.report import write_report

    page = output or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    write_report(runs, page)
    print(page)
