"""What a sampler's servers are started with."""

import os
from pathlib import Path

import torch

from truestep.errors import UserError
from truestep.models.loading import read_architecture
from truestep.samplers.config import Served, VllmSamplerConfig
from truestep.servers.command import Command, server_commands
from truestep.system.devices import count_accelerators, is_ascend, pick_device

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_TOKENS_FOR_THE_PROBE = 128
_SHARE_WHEN_COLOCATED = 0.5
_EXTENSIONS = Path(__file__).with_name("extensions")


def sampler_commands(served: Served, config: VllmSamplerConfig, ranks_per_node: int, trains: bool) -> list[Command]:
    """One for each server of a node. With `url` it is one, as an example."""
    device, rollout = pick_device(served.model.device), served.rollout
    environment, words = {}, [f"--max-model-len={_longest(served)}", "--logprobs-mode=processed_logprobs"]
    if trains and rollout.truncates and rollout.replay:
        words.append("--return-sampling-mask")
    if trains and served.model.lora:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        words += _lora_words(served)
    elif trains and config.transfer == "broadcast":  # vLLM-Ascend 0.23 answers to this name with HCCL
        words.append('--weight-transfer-config={"backend":"nccl"}')
    elif trains and needs_extension(config, device):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_EXTENSIONS), os.environ.get("PYTHONPATH")]))
        words.append("--worker-extension-cls=truestep_worker.Reloading")
    share, devices = config.memory_share, config.devices
    if config.colocate and (accelerators := count_accelerators(device)):
        words.append("--enable-sleep-mode")
        free = [index for index in range(accelerators) if index not in served.reserved_accelerators]
        of_ranks = free[: ranks_per_node if trains else config.tensor_parallel]
        share = share or _SHARE_WHEN_COLOCATED
        devices = devices or (of_ranks if device.index is None else [device.index])
    config = config.model_copy(update={"memory_share": share, "devices": devices})
    return server_commands("sampler", config, served.model, device, Command(environment, words))


def needs_extension(config: VllmSamplerConfig, device: torch.device) -> bool:
    """The workers of vLLM-Ascend 0.23 lack `reload_weights`, though their model runner has it."""
    return is_ascend(device) and not config.urls


def _lora_words(served: Served) -> list[str]:
    assert served.model.lora
    rank, targets = served.model.lora.rank, served.model.lora.targets
    if rank > _LORA_RANKS[-1]:
        raise UserError(
            f"model.lora.rank: vLLM takes at most {_LORA_RANKS[-1]}. Lower it, or use sampler.name=builtin."
        )
    words = ["--enable-lora", f"--max-lora-rank={min(size for size in _LORA_RANKS if size >= rank)}"]
    may_reach_the_head = targets != "all-linear" and (
        isinstance(targets, str) or not all("_proj" in t for t in targets)
    )
    return words + (["--enable-lora-embedding-modules"] if may_reach_the_head else [])


def _longest(served: Served) -> int:
    wanted = max(_TOKENS_FOR_THE_PROBE, served.max_prompt_tokens + served.rollout.max_new_tokens)
    return min(wanted, getattr(read_architecture(served.model).get_text_config(), "max_position_embeddings", wanted))
