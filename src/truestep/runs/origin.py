"""What a run keeps of the model that it started from, so that its checkpoints can become models again."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from truestep.errors import UserError
from truestep.modeling.config import ModelConfig
from truestep.recipes.load import load_recipe
from truestep.runs import disk

START, TOKENIZER = "start", "tokenizer"


@dataclass(frozen=True)
class Origin:
    model: ModelConfig
    tokenizer: Path
    end_ids: list[int]

    @classmethod
    def read(cls, run: Path) -> "Origin":
        for part in ("recipe.yaml", "run.json", TOKENIZER):
            if not (run / part).exists():
                raise UserError(f"{run} lacks {part}. Copy the whole run folder, not its checkpoints alone.")
        model = load_recipe(run / "recipe.yaml").model
        if (run / START).is_dir():
            model = model.model_copy(update={"path": str(run.resolve() / START)})
        if Path(model.path).is_absolute() and not Path(model.path).is_dir():
            raise UserError(
                f"{run} started from the model {model.path}, which is no longer there. Put it back, or correct "
                f"model.path in {run / 'recipe.yaml'}."
            )
        return cls(model, run / TOKENIZER, json.loads((run / "run.json").read_text(encoding="utf-8"))["end_ids"])


def keep_origin(run: Path, merged_start: Path | None, save_tokenizer: Callable[[Path], None]) -> None:
    """`merged_start` is a model made from another run's checkpoint, which that run may prune, or from an adapter."""
    if merged_start:
        with disk.staged(run / START) as staging:
            shutil.copytree(merged_start, staging)
            disk.sync_tree(staging)
    elif (run / START).exists():
        disk.discard(run / START)
    with disk.staged(run / TOKENIZER) as staging:
        staging.mkdir()
        save_tokenizer(staging)
        disk.sync_tree(staging)
