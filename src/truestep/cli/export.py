from pathlib import Path
from typing import Annotated

import typer

from truestep.errors import UserError


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder; RUN@best or RUN@340 picks a checkpoint.")],
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="With LoRA: a whole model in place of the adapter.")] = False,
    bf16: Annotated[bool, typer.Option("--bf16", help="Half the size, but small updates round away.")] = False,
) -> None:
    """Write a checkpoint as a plain Hugging Face model, or with LoRA as an adapter."""
    from truestep.runs import disk
    from truestep.runs.checkpoints import find_checkpoint

    destination = destination.resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination} exists already, and is left as it is. Give a new or empty folder.")
    if not (checkpoint := find_checkpoint(run)):
        raise UserError(f"{run} is not a run. Give a folder that `truestep train` wrote.")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"{destination} cannot be made: {error.strerror}. Give another folder.") from error

    from truestep.exporting import export_checkpoint

    with disk.staged(destination) as staging:
        export_checkpoint(checkpoint, staging, merge, bf16)
    print(f"Step {checkpoint.step} is in {destination}.")
