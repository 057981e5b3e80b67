"""Starts ranks on an existing Ray cluster: one actor on each node, which also starts that node's remote servers."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from itertools import chain
from typing import Any

from truestep.errors import UserError
from truestep.launch.layout import Layout, plan_layout, trainer_accelerators
from truestep.launch.node import ExitStatus, Node
from truestep.launch.variables import Forwarded
from truestep.recipes.recipe import Recipe
from truestep.recipes.sections import ClusterConfig
from truestep.servers.config import ServerConfig, vllm_at_hand
from truestep.servers.remote import HOSTS, ServerHost, connect_to_ray
from truestep.system.devices import ray_resource

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
except ImportError:
    raise UserError("cluster.address needs Ray. Install truestep's extra `ray`, on every node.") from None

_SECONDS_TO_GET_NODES = 600
_SECONDS_TO_ANSWER = 45


class _NodeOnRay(Node, ServerHost):
    def __init__(self, variables: Forwarded, directory: str) -> None:
        """They come as an argument, because Ray shows a `runtime_env` in its logs and its dashboard."""
        Node.__init__(self)
        ServerHost.__init__(self, ray.util.get_node_ip_address())
        if os.environ.get("OMP_NUM_THREADS") == "1":  # Ray's default for a worker, where ranks should share the cores
            del os.environ["OMP_NUM_THREADS"]
        os.environ.update(variables.applied_to(os.environ))
        with contextlib.suppress(OSError):  # this node may lack it
            os.chdir(directory)

    def close(self) -> None:
        super().close()
        self.stop_servers()


class _RemoteNode:
    def __init__(self, actor: Any, first_rank: int) -> None:
        self._actor, self._first_rank = actor, first_rank

    def exits(self) -> list[ExitStatus]:
        try:
            return ray.get(self._actor.exits.remote(), timeout=_SECONDS_TO_ANSWER)
        except ray.exceptions.RayError as error:
            cause = " ".join(str(error).split())[-300:].rstrip(".")
            return [ExitStatus(self._first_rank, "died", f"was lost with its Ray worker or node ({cause})")]

    def ask_to_stop(self) -> None:
        self._actor.ask_to_stop.remote()

    def close(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(self._actor.close.remote(), timeout=5)
        ray.kill(self._actor)


@contextlib.contextmanager
def started_on_ray(entrypoint: bytes, recipe: Recipe) -> Iterator[tuple[list[_RemoteNode], Layout]]:
    with contextlib.ExitStack() as cleanup:
        _connect(recipe.cluster.address, cleanup)
        layout, bundle = _plan(recipe)
        bundles = {"trainer": [bundle] * recipe.cluster.nodes, **_for_servers(recipe, next(iter(bundle)))}
        wanted = [one for its in bundles.values() for one in its]
        _smallest_node(recipe.model.device, len(wanted))
        place = ray.util.placement_group(wanted, strategy="STRICT_SPREAD")
        cleanup.callback(ray.util.remove_placement_group, place)
        if not place.wait(_SECONDS_TO_GET_NODES):
            raise UserError(
                f"cluster: Ray had no {len(wanted)} nodes with {bundle} free within "
                f"{_SECONDS_TO_GET_NODES} s. Wait for other jobs to end, or ask for fewer ranks."
            )
        run, context = secrets.token_hex(4), ray.get_runtime_context()
        names = {role: [f"truestep-{run}-{role}-{n}" for n in range(len(its))] for role, its in bundles.items()}
        hosts = json.dumps(names | {"address": context.gcs_address, "namespace": context.namespace})
        variables = Forwarded.from_shell()
        variables.overrides[HOSTS] = hosts
        actors = [_actor(place, at, wanted[at], name, variables) for at, name in enumerate(chain(*names.values()))]
        nodes = [_RemoteNode(actor, index * layout.ranks_per_node) for index, actor in enumerate(actors)]
        for node in reversed(nodes):
            cleanup.callback(node.close)
        _start(actors[: recipe.cluster.nodes], entrypoint, layout, _address_of_first(place))
        yield nodes[: recipe.cluster.nodes], layout


def _for_servers(recipe: Recipe, resource: str) -> dict[str, list[dict[str, float]]]:
    """What is asked of the sampler's own nodes, and of those that the teachers share."""
    teachers: list[ServerConfig] = [server for server in recipe.servers if server is not recipe.vllm_sampler]
    bundles: dict[str, list[dict[str, float]]] = {}
    samplers: list[ServerConfig] = [server for server in recipe.servers if server is recipe.vllm_sampler]
    for role, servers in {"sampler": samplers, "teacher": teachers}.items():
        for node in range(max((server.nodes for server in servers), default=0)):
            used = [index for server in servers if node < server.nodes for index in server.devices]
            bundles.setdefault(role, []).append({resource: 1 + max(used, default=0)})
    return bundles


def survey(cluster: ClusterConfig) -> tuple[bool, int]:
    """Whether the nodes that a run would get have vLLM, and how many accelerators each has."""
    with contextlib.ExitStack() as cleanup, _needing_truestep():
        _connect(cluster.address, cleanup)
        resource, amount, node_id = _smallest_node("auto", cluster.nodes)
        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        program = ray.get(ray.remote(vllm_at_hand).options(num_cpus=0, scheduling_strategy=there).remote())
        return program is not None, 0 if resource == "CPU" else amount


def _connect(address: str | None, cleanup: contextlib.ExitStack) -> None:
    if connect_to_ray(address):
        cleanup.callback(ray.shutdown)


def _smallest_node(device: str, count: int) -> tuple[str, int, str]:
    """Of the `count` with most of the resource that `device` asks for: that resource, its amount, and the node's id."""
    offers = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    resource = ray_resource(device, {name for offer in offers.values() for name in offer}) or "CPU"
    amounts = sorted((int(offer[resource]), node) for node, offer in offers.items() if offer.get(resource, 0) >= 1)
    if len(amounts) < count:
        raise UserError(
            f"cluster.nodes is {count}, with any servers' own, and {len(amounts)} of the cluster's have a {resource}. "
            "Lower it, or add nodes."
        )
    return resource, *amounts[-count]


def _plan(recipe: Recipe) -> tuple[Layout, dict[str, float]]:
    """Also what each node is asked for."""
    resource, amount, _ = _smallest_node(recipe.model.device, count := recipe.cluster.nodes)
    if resource == "CPU":
        return plan_layout(recipe, 0, count), {"CPU": 1}
    layout = plan_layout(recipe, amount, count)
    used = [*trainer_accelerators(recipe, amount)[: layout.ranks_per_node], *recipe.reserved_accelerators]
    return layout, {resource: max(used) + 1}


def _actor(place: Any, index: int, bundle: dict[str, float], name: str, variables: Forwarded) -> Any:
    return (
        ray.remote(_NodeOnRay)
        .options(
            name=name,
            max_concurrency=4,  # starting a server must not keep it from telling how its ranks are
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            resources={kind: amount for kind, amount in bundle.items() if kind not in ("CPU", "GPU")},
            scheduling_strategy=PlacementGroupSchedulingStrategy(place, index),
        )
        .remote(variables, os.getcwd())
    )


def _address_of_first(place: Any) -> str:
    node_id = ray.util.placement_group_table(place)["bundles_to_node_id"][0]
    return next(node["NodeManagerAddress"] for node in ray.nodes() if node["NodeID"] == node_id)


def _start(actors: list[Any], entrypoint: bytes, layout: Layout, address: str) -> None:
    with _needing_truestep():
        init_method = ray.get(actors[0].init_method.remote(address if len(actors) > 1 else None))
        first_ranks = range(0, layout.ranks, layout.ranks_per_node)
        ray.get([a.start.remote(entrypoint, layout, r, init_method) for a, r in zip(actors, first_ranks, strict=True)])


@contextlib.contextmanager
def _needing_truestep() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise UserError(
            f"cluster: a node could not start its ranks. Install this release of truestep on every node.\n{error}"
        ) from None
