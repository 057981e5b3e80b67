"""The commands that only hand their arguments on. Each imports late, so that `--help` answers at once."""

import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from truestep.errors import UserError
from truestep.messages import plain

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a bundled recipe's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[key=value ...]", help="Such as optimizer.lr=2e-6. Values are YAML.")
]
AllowChange = Annotated[
    list[str] | None,
    typer.Option("--allow-change", metavar="KEY", help="Resume although this key changed. May be repeated."),
]


def train(recipe: RecipeName, overrides: Overrides = None, allow_change: AllowChange = None) -> None:
    """Train, or resume if `output` holds this run."""
    from truestep.training import api

    api.train(recipe, overrides or (), allow_change=allow_change or ())


def check(recipe: RecipeName, overrides: Overrides = None, allow_change: AllowChange = None) -> None:
    """Find what would stop or spoil the run, without training or writing to `output`."""
    from truestep.training import api

    for finding in api.check(recipe, overrides or (), allow_change or ()):
        print(plain(finding), flush=True)


def evaluate(
    recipe: Annotated[str, typer.Argument(metavar="RUN|RECIPE", help="RUN@best or RUN@340 picks a checkpoint.")],
    overrides: Overrides = None,
    completions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write every sample there, as JSONL.")
    ] = None,
) -> None:
    """Score a run's trained model, or a recipe's `model.path`, on `data.eval`. Prints one line of JSON."""
    from truestep.system.safe_json import json_safe
    from truestep.training import api

    metrics = api.evaluate(recipe, overrides or (), completions=completions)
    print(json.dumps({"eval_reward_mean": None} | json_safe(metrics)))


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN ...", help="Run folders; several are overlaid.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default RUN/report.html, or ./report.html for several runs."),
    ] = None,
) -> None:
    """Write one self-contained HTML page, and print its path."""
    from truestep.runs.report import PAGE, write_report

    page = output or (runs[0] if len(runs) == 1 else Path()) / PAGE
    write_report(runs, page)
    print(page)


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder; RUN@best or RUN@340 picks a checkpoint.")],
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="With LoRA: a whole model in place of the adapter.")] = False,
    bf16: Annotated[bool, typer.Option("--bf16", help="Half the size, but small updates round away.")] = False,
) -> None:
    """Write a checkpoint as a plain Hugging Face model, or with LoRA as an adapter."""
    from truestep.runs.checkpoints import find_checkpoint, is_adapter
    from truestep.runs.of_trl import saved_model
    from truestep.system.disk import staged_in_new_folder

    if (saved := saved_model(run)) and not (merge and is_adapter(str(saved))):
        return _export_of_trl(saved, destination, bf16)
    run = str(saved or run)
    if not (checkpoint := find_checkpoint(run)) and not (merge and is_adapter(run)):
        raise UserError(f"{run} is not a run. Give a folder that `truestep train` wrote, or an adapter and --merge.")
    with staged_in_new_folder(destination) as staging:
        from truestep.models.config import PretrainedConfig
        from truestep.training.export import export_checkpoint, merge_adapter
        from truestep.training.revisions import commit_of

        if checkpoint:
            export_checkpoint(checkpoint, staging, merge, bf16)
        else:
            commit = commit_of(PretrainedConfig(path=run), weights=True)
            merge_adapter(PretrainedConfig(path=run, revision=commit), staging, bf16)
    print(f"{f'Step {checkpoint.step}' if checkpoint else 'The merged model'} is in {destination}.")


def _export_of_trl(saved: Path, destination: Path, bf16: bool) -> None:
    from truestep.runs.of_trl import copy_model
    from truestep.system.disk import staged_in_new_folder

    if bf16:
        raise UserError(f"--bf16: {saved} is copied as it was saved. Leave the option out.")
    with staged_in_new_folder(destination) as staging:
        copy_model(saved, staging)
    print(f"The model of {saved} is in {destination}.")


def recipes(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the bundled recipes, or print one to copy."""
    from truestep.recipes.load import bundled_names, bundled_text

    if name:
        print(bundled_text(name), end="")
        return
    for known in bundled_names():
        print(f"{known:28}{bundled_text(known).splitlines()[0].removeprefix('# ')}")


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The base model: a hub id or a folder.")],
    state: Annotated[Path, typer.Option(metavar="DIR", help="Where checkpoints are kept.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", help="Such as service.max_rank=64.")
    ] = None,
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0: any free one.")] = 8000,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="By default only this machine.")] = "127.0.0.1",
    alias: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=TEACHER]", help="Another name for MODEL, or for a teacher.")
    ] = None,
) -> None:
    """Serve LoRA training to Tinker clients. TRUESTEP_API_KEYS holds the keys, one per tenant, with commas between."""
    from truestep.service.settings import KEYS_VARIABLE, load_settings, read_keys

    settings, keys = load_settings(model, overrides or (), alias or ()), read_keys(os.environ.get(KEYS_VARIABLE, ""))
    if missing := [name for name in ("fastapi", "tinker", "uvicorn") if not find_spec(name)]:
        raise UserError(f"The service needs {', '.join(missing)}. In a clone, run: pip install '.[serve]'")
    from truestep.service.server import serve

    serve(settings, keys, state, host, port)
