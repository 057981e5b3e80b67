"""`vllm serve` commands: to start a run's own servers, and to tell a user how to start theirs."""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import torch

from truestep.errors import UserError
from truestep.models.config import PretrainedConfig
from truestep.models.hub import whole_copy
from truestep.models.loading import read_architecture
from truestep.models.overrides import changed_entries
from truestep.servers.config import ServerConfig, vllm_at_hand
from truestep.system.devices import (
    collective_defaults,
    count_accelerators,
    dtype_name,
    is_ascend,
    pick_dtype,
    showing_only,
)
from truestep.system.network import LOOPBACK_INTERFACE

HOST = "127.0.0.1"  # the routes that change weights ask for no key, so the run's servers listen to their node alone

Release = tuple[int, int]  # of vLLM, whose numbers vLLM-Ascend takes


@dataclass(frozen=True)
class Command:
    environment: dict[str, str]
    words: list[str]  # but for the address
    nodes: int = 1  # that run it together, as one server

    def __str__(self) -> str:
        return " ".join([*(f"{k}={shlex.quote(v)}" for k, v in self.environment.items()), shlex.join(self.words)])


def installed_release(config: ServerConfig) -> Release | None:
    """None for servers at `url`, a build from unreleased source, or a program that is not in vLLM's environment."""
    if config.urls or not (program := _program(config)):
        return None
    folders = Path(program).resolve().parent.parent.glob("lib/python*/*-packages")
    for found in distributions(name="vllm", path=list(map(str, folders))):
        if numbers := re.match(r"(\d+)\.(\d+)(?![^+]*dev)", found.version):
            return int(numbers[1]), int(numbers[2])
    return None


def server_commands(
    key: str, config: ServerConfig, model: PretrainedConfig, device: torch.device, role: Command
) -> list[Command]:
    accelerators = count_accelerators(device)
    environment = {"VLLM_SERVER_DEV_MODE": "1", **role.environment}
    environment |= _unless_set(collective_defaults(device))
    # The run's own servers get the cache's folder, so that they do not ask the hub.
    revision = [f"--revision={model.revision}"] if model.revision else []
    cached = None if config.urls else whole_copy(model, weights=True)
    source = [str(cached)] if cached else [model.path, *revision]
    words = ["serve", *source, *_model_words(model, device), *role.words]
    if is_ascend(device):  # weights in the NZ format cannot be replaced; only 0.23 reads the variable
        environment["VLLM_ASCEND_ENABLE_NZ"] = "0"
        words.append('--additional-config={"weight_nz_mode":0}')
    words += [f"--gpu-memory-utilization={config.memory_share}"] if config.memory_share and accelerators else []
    if config.urls:
        return [Command(environment, ["vllm", *words])]

    _check_devices(key, config, accelerators)
    environment |= _unless_set(_for_own_servers(bool(accelerators)))
    if accelerators:
        words.append(f"--tensor-parallel-size={config.tensor_parallel}")
    else:
        words += ["--enforce-eager", "--distributed-executor-backend=uni", "--skip-mm-profiling"]
    words = [_required_program(config, key), *words, "--disable-uvicorn-access-log", *config.args]
    size = config.tensor_parallel
    shares = [config.devices[first : first + size] for first in range(0, len(config.devices), size)]
    nodes = max(1, size // len(config.devices)) if shares else 1
    return [Command(shown | environment, words, nodes) for shown in [showing_only(device, s) for s in shares] or [{}]]


def _program(config: ServerConfig) -> str | None:
    if not config.install:
        return vllm_at_hand()
    return shutil.which(Path(config.install, "bin", "vllm") if os.path.isdir(config.install) else config.install)


def _required_program(config: ServerConfig, key: str) -> str:
    if found := _program(config):
        return str(found)
    problem = f"{key}.name is vllm, but there is no `vllm` program in this environment or on PATH"
    if config.install:
        problem = f"{key}.install: {config.install} is neither a virtual environment with vLLM nor its `vllm` program"
    raise UserError(
        f"{problem}. Install vLLM in an environment of its own and name that in {key}.install, or set {key}.url."
    )


def _model_words(model: PretrainedConfig, device: torch.device) -> list[str]:
    dtype = pick_dtype(model.dtype, device)
    words = [f"--dtype={dtype_name(dtype if dtype.itemsize == 2 else torch.float32)}", "--generation-config=vllm"]
    words += ["--trust-remote-code"] if model.trust_remote_code else []
    if model.override_config:
        entries = changed_entries(read_architecture(model), model.override_config, "override_config")
        words.append(f"--hf-overrides={json.dumps(entries)}")
    options = dict(model.processor_kwargs)
    # Without torchvision the trainer resizes with Pillow. Processors that also take video cannot be told to.
    if not find_spec("torchvision") and read_architecture(model).model_type == "idefics3":
        options["backend"] = "pil"
    return words + ([f"--mm-processor-kwargs={json.dumps(options)}"] if options else [])


def _unless_set(defaults: dict[str, str]) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def _for_own_servers(on_accelerators: bool) -> dict[str, str]:
    """Nothing phones home, and a server's workers find each other without asking the network for an address."""
    private = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": HOST}
    private["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    on_cpu = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return private if on_accelerators else private | on_cpu


def _check_devices(key: str, config: ServerConfig, accelerators: int) -> None:
    devices, size = config.devices, config.tensor_parallel
    if not accelerators and (devices or size > 1):
        raise UserError(
            f"{key}.{'devices' if devices else 'tensor_parallel'} counts accelerators, and this run has none. "
            "Remove it: on a CPU, one server starts."
        )
    if accelerators and not devices:
        sharing = ", or sampler.colocate=true to share the trainer's" if key == "sampler" else ""
        raise UserError(f"{key}.devices is empty. List the accelerators that its servers take on each node{sharing}.")
    if devices and max(devices) >= accelerators:
        raise UserError(f"{key}.devices has {max(devices)}, but this node's are 0 to {accelerators - 1}. Correct it.")
    if len(devices) % size and size % len(devices):
        raise UserError(
            f"{key}.tensor_parallel: {len(devices)} devices cannot be dealt to servers of {size}. Lower it."
        )
