"""Turns a run's checkpoint, or an adapter, into a plain Hugging Face folder."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from truestep.data.render import Renderer
from truestep.engines.storage import Stored
from truestep.errors import RunFailed, UserError
from truestep.models.adapters import apply_adapter, merge_into
from truestep.models.config import ModelConfig, PretrainedConfig
from truestep.models.ends import listed_vocabulary, unlisted_end
from truestep.models.loading import build_without_weights, load_mapped, load_module, prepare_for_training, save_model
from truestep.models.mapped import Mapped
from truestep.models.quantized import is_packed, note_packed, round_as_packed
from truestep.models.stacking import Stack
from truestep.models.weight_files import ADAPTER_WEIGHTS, write_adapter_weights
from truestep.runs.checkpoints import Checkpoint, find_checkpoint, is_adapter, read_manifest, read_record
from truestep.runs.fingerprints import model_fingerprint
from truestep.runs.origin import StartingModel, is_in_run
from truestep.system import disk
from truestep.system.devices import pick_device, pick_dtype
from truestep.training.adapter_folder import base_of, naming_base_of, save_tokenizer
from truestep.training.history import Example, History
from truestep.training.model_card import ModelCard
from truestep.training.whole_model import write_trained

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=PretrainedConfig)


def export_checkpoint(checkpoint: Checkpoint, folder: Path, merge: bool = False, bf16: bool = False) -> Stack | None:
    origin, example = StartingModel.of(checkpoint), (read_record(checkpoint.run / "run.json") or {}).get("example")
    recipe = read_manifest(checkpoint)["recipe"]
    history = History.after(origin.model.path, recipe, checkpoint.step, Example(**example) if example else None)
    return export_weights(origin, checkpoint.folder / "weights", history, folder, merge, bf16)


def export_weights(
    origin: StartingModel, saved: Path, history: History, folder: Path, merge: bool = False, bf16: bool = False
) -> Stack | None:
    """`saved` is what an engine wrote. Weights stay as they were trained, in fp32, unless `bf16` is asked for.

    Returns all stages as one adapter, where there is such a one.
    """
    config = origin.model
    earlier = _earlier_stages(origin) if config.lora else None
    earlier = earlier and replace(earlier, quantize=config.quantize or earlier.quantize)
    if config.lora and not earlier and not merge:
        logger.warning(
            "The export is a whole model, with the adapter merged in. This training started from another run or "
            "adapter, and no adapter on a base outside the runs can hold what that had learnt as well."
        )
    as_adapter = earlier is not None and not merge
    wide = torch.float64 if config.dtype in ("fp64", "float64") else torch.float32
    dtype = torch.bfloat16 if bf16 else wide
    mapped = Mapped(build_without_weights(config), {}) if as_adapter else load_mapped(config)
    module = mapped.module
    adapter, stored = prepare_for_training(module, config, seed=0), Stored(saved)
    stored.check({name: tuple(weight.shape) for name, weight in module.named_parameters() if weight.requires_grad})
    trained = _load_adapter(module, stored, wide) if adapter else {}
    stack = earlier.with_stage(module) if earlier and config.lora and not config.lora.extra else None
    if not as_adapter:
        round_as_packed(mapped, config)
        write_trained(mapped, adapter, None if adapter else stored, wide, dtype, folder)
    elif stack and origin.is_copy:
        stack.export(build_without_weights(config), folder, dtype)
    else:
        adapter.active_peft_config.inference_mode = True
        adapter.active_peft_config.save_pretrained(folder)
        write_adapter_weights(((name, x.to(dtype)) for name, x in trained.items()), folder / ADAPTER_WEIGHTS)
    shutil.copytree(origin.tokenizer, folder, dirs_exist_ok=True)
    base = earlier if as_adapter else None
    history = history.model_copy(update={"quantize": base and base.quantize})
    _write_usage(module, config, origin.end_ids, history, base.base if base else None, folder)
    return stack


def merge_adapter(config: PretrainedConfig, folder: Path, bf16: bool = False) -> Stack | None:
    """Returns the adapter as the first of several stages, if it can be that."""
    source, own_history = Path(config.path), History.read(config.path)
    base = base_of(config).model_copy(update={"quantize": own_history and own_history.quantize})
    with naming_base_of(config.path):
        module = load_module(base, torch.float32, key="base")
    adapter, is_plain = apply_adapter(module, source)
    stacks = is_plain and not is_in_run(base.path)
    stack = (
        Stack(base.path, model_fingerprint(base.path), base.revision, base.quantize).with_stage(module)
        if stacks
        else None
    )
    save_model(merge_into(module, adapter).to(torch.bfloat16 if bf16 else torch.float32), folder)
    save_tokenizer(source, base, module, folder)
    own = source / "generation_config.json"
    history = History.of_adapter(source, base).model_copy(update={"quantize": None})
    _write_usage(module, config if own.is_file() else base, [], history, None, folder)
    return stack


def write_as_computed(config: ModelConfig, renderer: Renderer, folder: Path) -> None:
    """A quantised starting model as a plain one, in its dtype of computation."""
    shutil.rmtree(folder, ignore_errors=True)  # a killed run's
    round_as_packed(mapped := load_mapped(config), config)
    with disk.writing(folder):
        write_trained(mapped, None, None, torch.float32, pick_dtype(config.dtype, pick_device(config.device)), folder)
        renderer.save(folder)


def as_plain_model(config: Config, new_folder: Callable[[], Path]) -> Config:
    """A checkpoint of a run, or an adapter, is merged into a plain model in a new folder. Any other path stays."""
    checkpoint = find_checkpoint(config.path)
    if not checkpoint and not is_adapter(config.path):
        return config
    scratch = new_folder()
    try:
        with disk.writing(scratch):
            stack = export_checkpoint(checkpoint, scratch, merge=True) if checkpoint else merge_adapter(config, scratch)
            if stack and (config.quantize or getattr(config, "lora", None)):
                stack.keep(scratch)
                if is_packed(base := _base_of(stack, config)):
                    note_packed(load_mapped(base), scratch)
    except RunFailed as error:
        raise UserError(
            f"{config.path} has to be merged into a whole model in {scratch}, which cannot be written "
            f"({error.__cause__}). Set TMPDIR to a folder with room for it."
        ) from error
    if config.quantize and not stack:
        logger.warning(
            f"What {config.path} has learnt is rounded to 4 bits with the other weights, which erases small changes. "
            "Only plain LoRA adapters are kept apart from that. To keep it whole, set quantize to null."
        )
    return config.model_copy(update={"path": str(scratch), "revision": None})


def _base_of(stack: Stack, config: PretrainedConfig) -> PretrainedConfig:
    return PretrainedConfig(path=stack.base, revision=stack.revision, trust_remote_code=config.trust_remote_code)


def _earlier_stages(origin: StartingModel) -> Stack | None:
    """What makes the starting model of a base that lasts, and that still has the weights it had."""
    path = origin.model.path
    if not origin.is_copy:
        return Stack(path, model_fingerprint(path), origin.model.revision)
    stack, can_join = Stack.read(Path(path)), not (origin.model.lora and origin.model.lora.extra)
    return stack if stack and can_join and stack.fingerprint == model_fingerprint(stack.base) else None


def _load_adapter(module: Any, stored: Stored, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    trained = {
        n: torch.empty_like(p, device="cpu", dtype=dtype) for n, p in module.named_parameters() if p.requires_grad
    }
    stored.load(trained)
    module.load_state_dict(trained, strict=False, assign=True)
    return trained


def _write_usage(
    module: Any, source: PretrainedConfig, end_ids: list[int], history: History, adapter_base: str | None, folder: Path
) -> None:
    """The card, and the generation config of `source` with all end tokens. `folder` has its tokenizer already."""
    trust = source.trust_remote_code
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=module.config, trust_remote_code=trust)
    vocabulary = listed_vocabulary(module, tokenizer, source)
    vocabulary = replace(vocabulary, end_ids=tuple(end_ids) or vocabulary.end_ids)
    # Earlier releases did not record the chat template's end, and other trainers may not.
    unlisted = unlisted_end(tokenizer, history.prompting.get("template_kwargs", {}), vocabulary, is_taught=False)
    end_ids = [end for end in (*vocabulary.end_ids, unlisted) if end is not None]
    module.generation_config.eos_token_id = end_ids or None
    module.generation_config.to_json_file(folder / "generation_config.json")
    ModelCard(history, module.config, tokenizer, end_ids, trust, adapter_base).write(folder)
