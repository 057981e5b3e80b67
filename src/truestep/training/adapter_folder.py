"""What a peft adapter's folder says beside its weights: which base it is for, and its own tokenizer."""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from truestep.data.config import DataConfig
from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.models.config import PretrainedConfig
from truestep.models.weight_files import ADAPTER_WEIGHTS
from truestep.runs.checkpoints import is_adapter, is_run
from truestep.runs.origin import START

logger = logging.getLogger(__name__)

# A trainer's folder holds much else, and its config.json or weights would take the place of the merged model's.
_TOKENIZER_FILES = (
    *("*token*", "*vocab*", "merges.txt", "*.model", "chat_template.*", "*processor_config.json", "*.py"),
)


def base_of(adapter: Path) -> str:
    """A hub id, or an absolute path."""
    settings = _read_json(adapter / "adapter_config.json")
    base = settings.get("base_model_name_or_path")
    if not base or not isinstance(base, str) or not (adapter / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"The adapter {adapter} needs {ADAPTER_WEIGHTS}, and its base's name in its config.")
    beside = adapter.resolve().parent
    if Path(base).name == START and is_run(beside):  # as earlier releases named it, before the run was moved
        return str(beside / START)
    if folder := next((place for place in (Path(base), beside / base) if place.is_dir()), None):
        if is_adapter(str(folder)):
            raise UserError(
                f"The base of the adapter {adapter} is {base}, which is an adapter too. Merge that with `truestep "
                "export --merge`, and give the result as base_model_name_or_path in adapter_config.json."
            )
        return os.path.abspath(folder)
    if (revision := settings.get("revision")) not in (None, "main"):
        logger.warning(
            f"The adapter {adapter} was made for revision {revision} of {base}, and is put on its main branch. If they "
            "differ, download that revision, and give its folder as base_model_name_or_path in adapter_config.json."
        )
    return base


def save_tokenizer(adapter: Path, base: PretrainedConfig, folder: Path) -> None:
    """The base's, but for what the adapter has of its own."""
    Renderer.load(base, DataConfig()).save(folder)
    if (settings := adapter / "tokenizer_config.json").is_file() and _read_json(settings).get("chat_template"):
        (folder / "chat_template.jinja").unlink(missing_ok=True)  # the base's, which would come first
    for file in {file for pattern in _TOKENIZER_FILES for file in adapter.glob(pattern) if file.is_file()}:
        shutil.copyfile(file, folder / file.name)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{file} cannot be read ({error}). Copy or save the adapter again.") from error
