"""The command line, and its exit statuses."""

import os
import sys

import typer

from truestep.cli import commands, selftest, verl
from truestep.errors import Interrupted, RunFailed, UserError
from truestep.messages import print_line, show_logs

FAILED, MISTAKE, RESUMABLE = 1, 2, 75

app = typer.Typer(
    help="Post-train language and vision-language models on their own samples.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(commands.train)
app.command("check")(commands.check)
app.command("eval")(commands.evaluate)
app.command("report")(commands.report)
app.command("export")(commands.export)
app.command("recipes")(commands.recipes)
app.command("selftest")(selftest.command)
app.command("verl", context_settings=verl.HYDRA_OPTIONS)(verl.command)
app.command("serve")(commands.serve)


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with show_logs():
            app(arguments, prog_name="truestep")
    except UserError as error:
        _leave(MISTAKE, f"error: {error}")
    except RunFailed as error:
        _leave(FAILED, f"error: {error}")
    except Interrupted as error:
        _leave(RESUMABLE, f"Stopped by {error}. Run the same command to resume.")


def _leave(status: int, message: str) -> None:
    print_line(message)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # the terminal is gone, and Python would fail at this once more and exit with 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)
