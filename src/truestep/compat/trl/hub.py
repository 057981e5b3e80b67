"""What goes to the hub: the model and its card, and nothing of the run's data."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from huggingface_hub.utils import HFValidationError, validate_repo_id

from truestep.compat.trl.config import GRPOConfig
from truestep.compat.trl.live import is_peft


@contextlib.contextmanager
def from_outbox(config: GRPOConfig) -> Iterator[None]:
    """transformers uploads all of `output_dir` but names that begin with `_`, and a run folder holds the prompts."""
    given = config.output_dir
    (outbox := Path(str(given), "_hub", Path(str(given)).absolute().name)).mkdir(parents=True, exist_ok=True)
    config.settle(output_dir=str(outbox))
    try:
        yield
    finally:
        config.settle(output_dir=given)


def write_card(model: Any, steps: int, folder: Path, dataset: Any, tags: Any) -> None:
    base = model.config.name_or_path if _is_hub_id(model.config.name_or_path) else None
    tags = {*([tags] if isinstance(tags, str) else tags or ()), *model.model_tags, "generated_from_trainer"}
    library = "peft" if is_peft(model) else "transformers"
    data = ModelCardData(base_model=base, datasets=dataset, library_name=library, tags=sorted(tags))
    text = f"This model was trained{f' from `{base}`' if base else ''} with GRPO in truestep, for {steps:,} steps."
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "README.md").write_text(f"---\n{data.to_yaml()}\n---\n\n{text}\n", encoding="utf-8")


def _is_hub_id(name: str) -> bool:
    with contextlib.suppress(HFValidationError):
        validate_repo_id(name)
        return not Path(name).exists()
    return False
