"""Turns a run's checkpoint, or an adapter, into a plain Hugging Face folder."""

import json
import shutil
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from truestep.data.config import DataConfig
from truestep.data.render import Renderer
from truestep.engines.storage import load_tensors
from truestep.errors import RunFailed, UserError
from truestep.models.config import ModelConfig, PretrainedConfig
from truestep.models.loading import build_without_weights, load_module, prepare_for_training
from truestep.models.weight_files import ADAPTER_WEIGHTS, write_adapter_weights
from truestep.runs.checkpoints import Checkpoint, find_checkpoint, is_adapter
from truestep.runs.origin import StartingModel
from truestep.system import disk

Config = TypeVar("Config", bound=PretrainedConfig)


def export_checkpoint(checkpoint: Checkpoint, folder: Path, merge: bool = False, bf16: bool = False) -> None:
    export_weights(StartingModel.of(checkpoint), checkpoint.folder / "weights", folder, merge, bf16)


def export_weights(origin: StartingModel, saved: Path, folder: Path, merge: bool = False, bf16: bool = False) -> None:
    """`saved` is what an engine wrote. Weights stay as they were trained, in fp32, unless `bf16` is asked for."""
    config = origin.model
    as_adapter = config.lora is not None and not merge
    wide = torch.float64 if config.dtype in ("fp64", "float64") else torch.float32
    dtype = torch.bfloat16 if bf16 else wide
    module = build_without_weights(config) if as_adapter else load_module(config, wide)
    adapter = prepare_for_training(module, config, seed=0)
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    if as_adapter:
        weights = {name: torch.empty_like(p, device="cpu", dtype=wide) for name, p in trained.items()}
        load_tensors(weights, saved)
        adapter.active_peft_config.inference_mode = True
        adapter.active_peft_config.save_pretrained(folder)
        write_adapter_weights(((name, x.to(dtype)) for name, x in weights.items()), folder / ADAPTER_WEIGHTS)
    else:
        load_tensors(trained, saved)
        _save_model((_merged(adapter) if adapter else module).to(dtype), origin.end_ids, folder)
    shutil.copytree(origin.tokenizer, folder, dirs_exist_ok=True)


def as_plain_model(config: Config, scratch: Path) -> Config:
    """A checkpoint of a run, or an adapter, is merged into a plain model in `scratch`. Any other path stays."""
    checkpoint = find_checkpoint(config.path)
    if not checkpoint and not is_adapter(config.path):
        return config
    try:
        with disk.writing(scratch):
            if checkpoint:
                export_checkpoint(checkpoint, scratch, merge=True)
            else:
                merge_adapter(config, scratch)
    except RunFailed as error:
        raise UserError(
            f"{config.path} has to be merged into a whole model in {scratch}, which cannot be written "
            f"({error.__cause__}). Set TMPDIR to a folder with room for it."
        ) from error
    return config.model_copy(update={"path": str(scratch)})


def merge_adapter(config: PretrainedConfig, folder: Path, bf16: bool = False) -> None:
    import peft  # slow to import

    source = Path(config.path)
    base_path = json.loads((source / "adapter_config.json").read_text()).get("base_model_name_or_path")
    if not base_path or not (source / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"The adapter {source} needs adapter_model.safetensors, and its base's name in its config.")
    base = ModelConfig(path=base_path, trust_remote_code=config.trust_remote_code)
    try:
        adapter = peft.PeftModel.from_pretrained(load_module(base, torch.float32), source)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"The adapter {source} does not fit {base_path} ({str(error)[:300]}). Correct base_model_name_or_path in "
            "its adapter_config.json."
        ) from error
    _save_model(_merged(adapter).to(torch.bfloat16 if bf16 else torch.float32), [], folder)
    Renderer.load(base, DataConfig()).save(folder)
    for file in source.iterdir():  # its own tokenizer, where it has one
        if file.is_file() and not file.name.startswith(("adapter_", "truestep")):
            shutil.copy(file, folder)


def _merged(adapter: Any) -> Any:
    module = adapter.get_base_model()
    head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
    if head.weight is embedding.weight and (hasattr(head, "base_layer") or hasattr(embedding, "base_layer")):
        # Merging into a tied weight would change the other layer too.
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(head.weight.detach().clone())
        module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False
    return adapter.merge_and_unload()


def _save_model(module: Any, end_ids: list[int], folder: Path) -> None:
    # `save_pretrained` refuses generation configs that `from_pretrained` accepts, and many models have one.
    generation, module.generation_config = module.generation_config, transformers.GenerationConfig()
    module.save_pretrained(folder)
    generation.eos_token_id = end_ids or generation.eos_token_id
    generation.to_json_file(folder / "generation_config.json")
