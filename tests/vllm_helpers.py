"""What the tests of vLLM's sampler and teacher share."""

import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import naive
import torch
import toy
from vllm_releases import INSTALL

from truestep.recipes.load import load_recipe
from truestep.samplers.vllm import broadcast
from truestep.samplers.vllm.command import sampler_commands
from truestep.servers.command import Command
from truestep.servers.processes import ServerProcess

OWN = {"name": "vllm", "install": INSTALL, "args": ["--max-num-seqs=32"]}
UNTRUNCATED = {"top_k": 0, "top_p": 1.0}


def at(*servers, **keys):
    return {"name": "vllm", "url": [server.url for server in servers], **keys}


def worst_gap(result):
    return max(line["logp_diff_abs_max"] for line in result.metrics if line["step"])


def install(folder, version):
    """An environment that looks as if it had this release of vLLM."""
    info = Path(folder, "lib/python3.11/site-packages", f"vllm-{version}.dist-info")
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    Path(folder, "bin").mkdir(exist_ok=True)
    Path(folder, "bin/vllm").touch(0o755)
    return str(folder)


def pretend_accelerators(monkeypatch, kind, count=6, has_bf16=True):
    """For the commands alone."""
    device = SimpleNamespace(type=kind, index=None)
    for module in ("samplers.vllm.command", "teachers.vllm"):
        monkeypatch.setattr(f"truestep.{module}.pick_device", lambda *_: device)
    monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(device_count=lambda: count))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0) if has_bf16 else (7, 5))


def commands_for(path, *words, ranks=4, trains=True):
    recipe = load_recipe({}, [f"model.path={path}", "sampler.name=vllm", *words])
    return sampler_commands(recipe.served, recipe.sampler, ranks, trains)


def broadcast_to(monkeypatch, servers):
    """In place of NCCL. Returns a list of the groups' sizes, and of when each was destroyed."""
    groups = []

    def send(tensor, src):
        for server in servers:
            server.broadcasts.put(tensor.clone())

    def open_group(host, port, size, device):
        groups.append(size)
        return SimpleNamespace(broadcast=send, destroy=lambda: groups.append("destroyed"))

    monkeypatch.setattr(broadcast, "open_group", open_group)
    return groups


def started(path, folder, *words, sampler=OWN, **sections):
    """A real server, as a user would start it: from what `truestep check` prints."""
    naive.load(path)  # downloads it: vLLM would have to list the repository, which a mirror of the hub may not allow
    recipe = load_recipe(toy.recipe(path, folder, sampler=OWN | sampler, **sections))
    (command,) = sampler_commands(recipe.served, recipe.sampler, 1, trains=True)
    sooner = command.environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    server = ServerProcess(Command(sooner, [*command.words, *words]), folder / "server.log")
    server.start()
    try:
        while not is_up(server.url):
            assert server.is_running, server.log_tail()
            time.sleep(0.5)
        yield server
    finally:
        server.stop()


def is_up(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.HTTPError:
        return False
