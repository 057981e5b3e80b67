"""Whether a recipe's vLLM servers can be started or reached, and the commands that they need."""

import contextlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from truestep.errors import UserError
from truestep.launch.layout import layout_here, runs_elsewhere
from truestep.recipes.recipe import Recipe
from truestep.runs.origin import START
from truestep.samplers.vllm.command import sampler_commands
from truestep.servers.client import Client
from truestep.servers.command import HOST, Command
from truestep.servers.config import ServerConfig
from truestep.servers.pool import check_reachable
from truestep.system.devices import count_accelerators, pick_device
from truestep.teachers.config import VllmTeacherConfig
from truestep.teachers.vllm import teacher_commands


def describe_servers(recipe: Recipe) -> list[str]:
    if not recipe.servers:
        return []
    for key, model, server in [
        ("sampler", recipe.model, recipe.vllm_sampler),
        *(("teacher", t, t) for t in recipe.teacher_models.values()),
    ]:
        if isinstance(server, ServerConfig) and _needs_ray(recipe, server):
            _check_on_ray(recipe, key, model.path)
    if runs_elsewhere(recipe):
        return ["vLLM is checked on the cluster's nodes, when the ranks start."]
    lines = []
    if (config := recipe.vllm_sampler) and not config.nodes:
        commands = sampler_commands(recipe.served, config, layout_here(recipe).ranks_per_node, trains=True)
        if config.transfer == "broadcast" and not recipe.model.lora:
            _check_broadcast(recipe)
        lines.append(_described("sampler", config, commands))
    teachers = [teacher for teacher in recipe.teachers if isinstance(teacher, VllmTeacherConfig) and not teacher.nodes]
    return lines + [_described("teacher", teacher, teacher_commands(teacher)) for teacher in teachers]


def _described(key: str, config: ServerConfig, commands: Sequence[Command]) -> str:
    if not config.urls:
        started = "".join(f"\n  {command} --host={HOST} --port=PORT" for command in commands)
        return f"For the {key}, each node starts:{started}"
    with contextlib.closing(Client(config.timeout)) as client:
        try:
            check_reachable(client, config.urls, key)
        except UserError as error:
            raise UserError(f"{error} A server for this recipe starts with:\n  {commands[0]}") from None
    return f"The {key} is at {', '.join(config.urls)}, which should have been started with:\n  {commands[0]}"


def _check_broadcast(recipe: Recipe) -> None:
    if not count_accelerators(pick_device(recipe.model.device)) or not importlib.util.find_spec("vllm"):
        raise UserError(
            "sampler.transfer: a broadcast needs CUDA devices, and vLLM in the trainer's own environment, for its "
            "communicator. Install vLLM 0.36 there, or set sampler.transfer=folder."
        )


def _needs_ray(recipe: Recipe, server: ServerConfig) -> bool:
    """A colocated server takes the devices of the ranks, whose number is known only where they run."""
    if getattr(server, "colocate", False) and not server.urls and not runs_elsewhere(recipe):
        layout = layout_here(recipe)
        return layout.ranks_per_node < server.tensor_parallel <= layout.ranks
    return server.needs_ray


def _check_on_ray(recipe: Recipe, key: str, path: str) -> None:
    if not recipe.cluster.address:
        raise UserError(
            f"{key}: Ray places servers on nodes of their own or across nodes. Set cluster.address, or start them "
            "yourself and give their url."
        )
    if Path(path).name == START:
        raise UserError(
            f"{key}: a run or an adapter is merged on the trainer's nodes, out of reach of servers on others. "
            "Write it to a folder that all nodes see, with `truestep export --merge`, and give that as the path."
        )
