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
    from truestep.runs.checkpoints import find_checkpoint, is_adapter
    from truestep.system.disk import staged_in_new_folder

    if not (checkpoint := find_checkpoint(run)) and not (merge and is_adapter(run)):
        raise UserError(f"{run} is not a run. Give a folder that `truestep train` wrote, or an adapter and --merge.")
    with staged_in_new_folder(destination) as staging:
        from truestep.models.config import PretrainedConfig
        from truestep.training.export import export_checkpoint, merge_adapter

        if checkpoint:
            export_checkpoint(checkpoint, staging, merge, bf16)
        else:
            merge_adapter(PretrainedConfig(path=run), staging, bf16)
    print(f"{f'Step {checkpoint.step}' if checkpoint else 'The merged model'} is in {destination}.")
