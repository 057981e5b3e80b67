import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from truestep.errors import UserError


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The base model: a hub id or a folder.")],
    state: Annotated[Path, typer.Option(metavar="DIR", help="Where checkpoints are kept.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", help="Such as service.max_rank=64.")
    ] = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0: any free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="By default only this machine.")] = "127.0.0.1",
) -> None:
    """Serve LoRA training to Tinker clients. TRUESTEP_API_KEYS holds the keys, one per tenant, with commas between."""
    from truestep.service.settings import KEYS_VARIABLE, load_settings, read_keys

    settings, keys = load_settings(model, overrides or ()), read_keys(os.environ.get(KEYS_VARIABLE, ""))
    if missing := [name for name in ("fastapi", "tinker", "uvicorn") if not find_spec(name)]:
        raise UserError(f"The service needs {', '.join(missing)}. Run: pip install 'truestep[serve]'")
    from truestep.service.server import serve

    serve(settings, keys, state, host, port)
