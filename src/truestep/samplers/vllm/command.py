"""What a sampler's servers are started with."""

import os
from pathlib import Path

import torch

from truestep.errors import UserError
from truestep.models.config import ModelConfig
from truestep.models.loading import build_without_weights, prepare_for_training, read_architecture
from truestep.models.lora import lora_layers
from truestep.models.sizes import expert_count
from truestep.samplers.config import Served, VllmSamplerConfig
from truestep.samplers.vllm import limits
from truestep.servers.command import Command, Release, installed_release, server_commands
from truestep.system.devices import count_accelerators, has_bf16_units, is_ascend, pick_device, pick_dtype

_TOKENS_FOR_THE_PROBE = 128
_SHARE_WHEN_COLOCATED = 0.5
_EXTENSIONS = Path(__file__).with_name("extensions")


def sampler_commands(served: Served, config: VllmSamplerConfig, ranks_per_node: int, trains: bool) -> list[Command]:
    """One for each server of a node. With `url` it is one, as an example."""
    model, rollout = served.model, served.rollout
    device, release = pick_device(model.device), installed_release(config)
    environment, words = {}, [f"--max-model-len={_longest(served)}", "--logprobs-mode=processed_logprobs"]
    if trains:
        limits.check_sampling(rollout, device, release)
    if trains and rollout.truncates and rollout.replay:
        words.append("--return-sampling-mask")
    if trains and rollout.records_routes and expert_count(architecture := read_architecture(model)):
        is_wanted = rollout.replay_routes is True or limits.can_return_routes(
            architecture, config.args, device, release
        )
        words += [limits.ROUTES_FLAG] if is_wanted else []
    if trains and model.lora:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        words += _lora_words(model, device, release)
        model = _in_a_dtype_for_adapters(model, config, device)
    elif trains and config.transfer == "broadcast":
        if is_ascend(device):
            raise UserError("sampler.transfer: a broadcast is for CUDA devices. On an NPU, set it to folder.")
        words.append('--weight-transfer-config={"backend":"nccl"}')
    if is_ascend(device):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_EXTENSIONS), os.environ.get("PYTHONPATH")]))
        environment |= _without_expandable_segments() if config.colocate else {}
        words.append("--worker-extension-cls=truestep_worker.Mended")
    share, devices = config.memory_share, config.devices
    if config.colocate and (accelerators := count_accelerators(device)):
        words.append("--enable-sleep-mode")
        free = [index for index in range(accelerators) if index not in served.reserved_accelerators]
        of_ranks = free[: ranks_per_node if trains else config.tensor_parallel]
        share = share or _SHARE_WHEN_COLOCATED
        devices = devices or (of_ranks if device.index is None else [device.index])
    config = config.model_copy(update={"memory_share": share, "devices": devices})
    return server_commands("sampler", config, model, device, Command(environment, words))


def _lora_words(model: ModelConfig, device: torch.device, release: Release | None) -> list[str]:
    assert model.lora
    prepare_for_training(module := build_without_weights(model), model, seed=0)
    limits.check_adapter(module, model.lora)
    rank = model.lora.rank
    words = ["--enable-lora", f"--max-lora-rank={min(size for size in limits.LORA_RANKS if size >= rank)}"]
    ends = module.get_input_embeddings(), module.get_output_embeddings()
    has_flag = release >= limits.FIRST_WITH_EMBEDDING_FLAG if release else not is_ascend(device)
    reaches_ends = any(layer in ends for _, _, layer in lora_layers(module))
    return words + (["--enable-lora-embedding-modules"] if reaches_ends and has_flag else [])


def _in_a_dtype_for_adapters(model: ModelConfig, config: VllmSamplerConfig, device: torch.device) -> ModelConfig:
    """On accelerators, vLLM's kernels for them take 16 bits alone. A user may choose that for the server only."""
    if not count_accelerators(device) or pick_dtype(model.dtype, device).itemsize == 2:
        return model
    half = "bf16" if has_bf16_units(device) else "fp16"
    if not config.urls and not any(word.startswith("--dtype") for word in config.args):
        raise UserError(
            f"model.dtype: on an accelerator, vLLM runs adapters in half precision only, and this run is not. "
            f"Set model.dtype={half}, or use sampler.name=builtin."
        )
    return model.model_copy(update={"dtype": half})


def _without_expandable_segments() -> dict[str, str]:
    """Many training scripts turn them on, and a vLLM-Ascend that may sleep then refuses to start."""
    settings = os.environ.get(name := "PYTORCH_NPU_ALLOC_CONF", "").split(",")
    kept = [setting for setting in settings if "expandable_segments" not in setting]
    return {name: ",".join(kept)} if kept != settings else {}


def _longest(served: Served) -> int:
    wanted = max(_TOKENS_FOR_THE_PROBE, served.longest)
    return min(wanted, getattr(read_architecture(served.model).get_text_config(), "max_position_embeddings", wanted))
