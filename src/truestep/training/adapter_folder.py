"""What a peft adapter's folder says beside its weights: which base it is for, and its own tokenizer."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from truestep.data.config import DataConfig
from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.models.config import ModelConfig, PretrainedConfig
from truestep.models.weight_files import ADAPTER_WEIGHTS
from truestep.runs.checkpoints import is_adapter, is_run
from truestep.runs.origin import START

logger = logging.getLogger(__name__)

# A trainer's folder holds much else, and its config.json or weights would take the place of the merged model's.
_TOKENIZER_FILES = re.compile(
    r"tokeniz.*|.*_tokens.*\.json|.*vocab.*|merges\.txt|.*\.(model|tiktoken)|chat_template\..*|.*processor_config\.json"
)


def base_of(config: PretrainedConfig) -> ModelConfig:
    """Its path is a hub id, or absolute."""
    adapter, with_path = Path(config.path), partial(ModelConfig, trust_remote_code=config.trust_remote_code)
    settings = _read_json(adapter / "adapter_config.json")
    base = settings.get("base_model_name_or_path")
    if not base or not isinstance(base, str) or not (adapter / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"The adapter {adapter} needs {ADAPTER_WEIGHTS}, and its base's name in its config.")
    beside = adapter.resolve().parent
    if Path(base).name == START and is_run(beside):  # as earlier releases named it, before the run was moved
        return with_path(path=str(beside / START))
    if folder := next((place for place in (Path(base), beside / base) if place.is_dir()), None):
        if is_adapter(str(folder)):
            raise UserError(
                f"The base of the adapter {adapter} is {base}, which is an adapter too. Merge that with `truestep "
                "export --merge`, and give the result as base_model_name_or_path in adapter_config.json."
            )
        return with_path(path=os.path.abspath(folder))
    return with_path(path=base, revision=config.revision or str(settings.get("revision") or "") or None)


@contextmanager
def naming_base_of(adapter: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(
            f"The base of the adapter {adapter} cannot be used: {str(error).removeprefix('base.path: ')} "
            "It is named by base_model_name_or_path in adapter_config.json."
        ) from error


def save_tokenizer(adapter: Path, base: PretrainedConfig, module: Any, folder: Path) -> None:
    """The base's, but for what the adapter has of its own. `module` is the merged model."""
    (renderer := Renderer.load(base, DataConfig())).save(folder)
    if (settings := adapter / "tokenizer_config.json").is_file() and _read_json(settings).get("chat_template"):
        (folder / "chat_template.jinja").unlink(missing_ok=True)  # the base's, which would come first
    for file in adapter.iterdir():
        if file.is_file() and _TOKENIZER_FILES.fullmatch(file.name):
            shutil.copyfile(file, folder / file.name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=base.trust_remote_code)
    if len(tokenizer) > (rows := max(len(module.get_input_embeddings().weight), len(renderer.tokenizer))):
        first = tokenizer.convert_ids_to_tokens(rows)
        logger.warning(
            f"The adapter {adapter} adds {len(tokenizer) - rows} token(s), from {first} on, but holds no embedding for "
            "them, so no text may contain them. If they were trained, save it again with save_embedding_layers=True."
        )


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{file} cannot be read ({error}). Copy or save the adapter again.") from error
