"""What a run keeps of the model that it started from, so that its checkpoints can become models again."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from truestep.errors import UserError
from truestep.models.config import ModelConfig
from truestep.recipes.load import load_recipe
from truestep.runs.checkpoints import Checkpoint, is_run, read_manifest
from truestep.runs.fingerprints import model_fingerprint
from truestep.system import disk

START, TOKENIZER = "start", "tokenizer"


@dataclass(frozen=True)
class StartingModel:
    model: ModelConfig
    tokenizer: Path
    end_ids: list[int]
    is_copy: bool  # of a merged model, or one of another run: it may not last, so nothing can name it as its base

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "StartingModel":
        run = checkpoint.run
        for part in ("recipe.yaml", "run.json", TOKENIZER):
            if not (run / part).exists():
                raise UserError(f"{run} lacks {part}. Copy the whole run folder, not its checkpoints alone.")
        # The recipe may have changed since, in a resume. Its path counts, as that may have been corrected.
        as_trained = ModelConfig.model_validate(read_manifest(checkpoint)["recipe"]["model"])
        model = load_recipe(run / "recipe.yaml").model.model_copy(
            update={"lora": as_trained.lora, "quantize": as_trained.quantize}
        )
        if model.path == as_trained.path and as_trained.revision:
            model = model.model_copy(update={"revision": as_trained.revision})
        if Path(model.path).is_absolute():
            model = model.model_copy(update={"revision": None})
        if (run / START).is_dir():
            model = model.model_copy(update={"path": str(run.resolve() / START)})
        elif model.lora or model.freeze_vision:  # the checkpoint lacks what was frozen
            _check_same_base(checkpoint, model.path)
        if Path(model.path).is_absolute() and not Path(model.path).is_dir():
            raise UserError(
                f"{run} started from the model {model.path}, which is no longer there. Put it back, or correct "
                f"model.path in {run / 'recipe.yaml'}."
            )
        end_ids = json.loads((run / "run.json").read_text(encoding="utf-8"))["end_ids"]
        return cls(model, run / TOKENIZER, end_ids, (run / START).is_dir() or is_in_run(model.path))


def is_in_run(path: str) -> bool:
    return Path(path).is_dir() and is_run(Path(path).resolve().parent)


def _check_same_base(checkpoint: Checkpoint, path: str) -> None:
    manifest = read_manifest(checkpoint)
    then, now = manifest["fingerprints"].get("model.path"), model_fingerprint(path)
    if then and now and then != now:
        raise UserError(
            f"{checkpoint.folder} was trained on {manifest['recipe']['model']['path']} as it was then, and {path} now "
            f"holds other weights. Put that model back, or correct model.path in {checkpoint.run / 'recipe.yaml'}."
        )


def keep_origin(run: Path, start: Path | None, save_tokenizer: Callable[[Path], None]) -> None:
    """`start` is a model that may not last: merged from an adapter, or part of another run."""
    if start:
        with disk.staged_folder(run / START) as staging:
            shutil.copytree(start, staging, dirs_exist_ok=True)
    elif (run / START).exists():
        disk.discard(run / START)
    with disk.staged_folder(run / TOKENIZER) as staging:
        save_tokenizer(staging)
