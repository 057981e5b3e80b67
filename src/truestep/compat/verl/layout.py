"""verl's keys for where a run computes: the `engine`, `sampler`, `teacher` and `cluster` sections."""

import json
import math
from pathlib import PurePath

from truestep.compat.ledger import RecipeKeys
from truestep.compat.verl.arguments import Arguments
from truestep.compat.verl.inputs import trusts_remote_code
from truestep.compat.verl.keys import ACTOR, ANY_TEACHER, DISTILL, MEGATRON_OPTIONS, OPTIM, ROLLOUT, TEACHERS

_ENGINES = {"dp": "torch", "veomni": "torch", "megatron": "megatron", "mindspeed": "mindspeed_llm"}
_STRATEGIES = {"fsdp": "dp", "fsdp2": "dp", "fsdp_turbo": "dp", **{name: name for name in _ENGINES}}
_CONFIGS = {"ppo_trainer": "dp", "ppo_megatron_trainer": "megatron"}
_SPLITS = {
    "dp": {
        "context_parallel": ["ulysses_sequence_parallel_size", "fsdp_config.ulysses_sequence_parallel_size"],
        "expert_parallel": ["fsdp_config.turbo_config.distributed.expert_parallel_size"],
    },
    "veomni": {
        "context_parallel": ["veomni.ulysses_parallel_size"],
        "expert_parallel": ["veomni.expert_parallel_size"],
    },
}
_DEVICES = "trainer.n_gpus_per_node"


def backend_of(verl: Arguments) -> str:
    """verl's name for the engine, which decides the keys that it reads and some of their defaults."""
    config, folder = verl["--config-name"].removesuffix(".yaml"), PurePath(verl["--config-path"]).parts
    own_files = "YAML files of your own are not read. Give their keys as key=value"
    if config not in _CONFIGS:
        verl.refuse("--config-name", own_files)
    elif folder != ("config",) and folder[-3:] != ("verl", "trainer", "config"):
        verl.refuse("--config-path", own_files)
    key = f"{ACTOR}.strategy"
    strategy = _STRATEGIES.get(verl[key])
    backend = verl.given("model_engine") or (strategy if key in verl else None) or _CONFIGS.get(config, "dp")
    if backend not in _ENGINES:
        verl.refuse("model_engine", f"this engine is not supported. Use one of {', '.join(_ENGINES)}")
        return "dp"
    if key in verl and strategy != backend:
        verl.refuse(key, f"it is not a strategy of model_engine={backend}. Remove it")
    if backend == "veomni":
        verl.notices.append("VeOmni's place is taken by the PyTorch engine, which also shards with FSDP2.")
    return backend


def engine(verl: Arguments, backend: str) -> RecipeKeys:
    section: RecipeKeys = {"name": _ENGINES[backend]}
    if backend in ("dp", "veomni"):
        # param_offload and optimizer_offload only make room for the sampler, as sampler.colocate does.
        offload = "fsdp_config.offload_policy" if backend == "dp" else "veomni.enable_fsdp_offload"
        section["offload"] = verl[f"{ACTOR}.{offload}"]
        section |= {name: max(verl[f"{ACTOR}.{key}"] or 1 for key in keys) for name, keys in _SPLITS[backend].items()}
    else:
        section |= _megatron(verl, f"{ACTOR}.{backend}")
    per_replica = math.prod(section.get(f"{kind}_parallel", 1) for kind in ("tensor", "pipeline", "context"))
    if _DEVICES not in verl:
        return section
    ranks = verl[_DEVICES] * verl["trainer.nnodes"]
    if ranks % per_replica:
        verl.refuse(_DEVICES, f"{ranks} devices cannot be dealt to replicas of {per_replica}. Use a multiple of that")
    return section | {"data_parallel": ranks // per_replica}


def cluster(verl: Arguments, has_teachers_nodes: bool = False) -> RecipeKeys:
    nodes, address = verl["trainer.nnodes"], verl["ray_kwargs.ray_init.address"]
    address = None if address == "local" else address
    return {"address": address or "auto", "nodes": nodes} if nodes > 1 or address or has_teachers_nodes else {}


def sampler(verl: Arguments, has_vllm: bool, on_cpu: bool) -> RecipeKeys:
    if not _uses_vllm(verl, ROLLOUT, has_vllm, "the built-in sampler is used"):
        return {"name": "builtin"}
    server = _server(verl, ROLLOUT, on_cpu)
    if not _fills_nodes(server["tensor_parallel"], verl[_DEVICES], verl["trainer.nnodes"]):
        reason = f"it must divide {_DEVICES}, which is {verl[_DEVICES]}, or fill some of trainer.nnodes evenly"
        verl.refuse(f"{ROLLOUT}.tensor_model_parallel_size", reason)
    return server | {"colocate": True}


def teachers(verl: Arguments, has_vllm: bool, accelerators: int | None) -> RecipeKeys | list[RecipeKeys] | None:
    on_cpu = accelerators == 0
    if not verl["distillation.enabled"]:
        return None
    named = [owner for name in verl.names_under(TEACHERS) if (owner := f"{TEACHERS}.{name}") != ANY_TEACHER]
    if named and f"{ANY_TEACHER}.model_path" in verl:
        verl.notice(f"{ANY_TEACHER}.model_path", "as in verl, this teacher is dropped, because others have names")
    sections, taken = [], 0
    for owner in named or [ANY_TEACHER]:
        section = _teacher(verl, owner, routed=len(named) > 1)
        if _uses_vllm(verl, f"{owner}.inference", has_vllm, "each rank holds a copy of the teacher"):
            section |= _server(verl, f"{owner}.inference", on_cpu)
            count = 0 if on_cpu else _teacher_devices(verl, owner, section["tensor_parallel"])
            section["devices"], taken = list(range(taken, taken + count)), taken + count
        sections.append(section)
    served, first = [section for section in sections if section.get("devices")], verl[_DEVICES]
    spans_nodes = any(section["tensor_parallel"] > len(section["devices"]) for section in served)
    if served and (spans_nodes or (accelerators and first + taken > accelerators)):
        nodes = max(1, verl["distillation.nnodes"])
        verl.notices.append(f"Teachers get {nodes} of the Ray cluster's nodes, beside the trainer's.")
        for section in served:
            section["nodes"] = nodes
    elif served:
        verl.notices.append(
            f"Teachers run on each of the trainer's nodes, on its devices {first} to {first + taken - 1}. For nodes of "
            "their own, write the recipe to a file with --print, and set teacher.nodes and teacher.devices."
        )
        for section in served:
            section["devices"] = [first + index for index in section["devices"]]
    return sections if len(sections) > 1 else sections[0]


def _megatron(verl: Arguments, owner: str) -> RecipeKeys:
    options: RecipeKeys = {}
    for section in MEGATRON_OPTIONS:
        options |= verl.mapping(section) if section.startswith(f"{owner}.") else {}
    if options:
        verl.notices.append(f"Handed to the engine as engine.options: {', '.join(options)}.")
    if verl[offload := f"{OPTIM}.override_optimizer_config.optimizer_cpu_offload"]:
        verl.notice(offload, "not applied: the ranks share the optimizer's state, which takes more of their memory")
    return {
        "tensor_parallel": verl[f"{owner}.tensor_model_parallel_size"],
        "pipeline_parallel": verl[f"{owner}.pipeline_model_parallel_size"],
        "context_parallel": verl[f"{owner}.context_parallel_size"],
        "expert_parallel": verl[f"{owner}.expert_model_parallel_size"],
        "sequence_parallel": "auto" if verl[f"{owner}.sequence_parallel"] else False,
        "options": options,
    }


def _uses_vllm(verl: Arguments, owner: str, has_vllm: bool, instead: str) -> bool:
    key = f"{owner}.name"
    name = verl[key] or verl[f"{ROLLOUT}.name"] or "vllm"
    if name == "hf":
        return False
    if name not in ("vllm", "sglang", "trtllm"):
        verl.refuse(key if key in verl else f"{ROLLOUT}.name", "this server is not known. Use vllm")
    elif not has_vllm:
        unsupported = "" if name == "vllm" else f"vLLM would take the place of {name}. "
        verl.notices.append(f"{unsupported}vLLM is not installed, here or on PATH, so {instead}.")
    elif name != "vllm":
        verl.notices.append(f"{owner}: vLLM takes the place of {name}, which is not supported.")
    return has_vllm


def _server(verl: Arguments, owner: str, on_cpu: bool) -> RecipeKeys:
    if on_cpu:
        verl.notices.append("There is no accelerator, so each model has one vLLM server, on the CPU.")
    options = {name: verl.given(f"{owner}.{name}") for name in ("max_num_seqs", "max_num_batched_tokens")}
    options |= {"enforce_eager": verl[f"{owner}.enforce_eager"], **verl.mapping(f"{owner}.engine_kwargs.vllm")}
    if (experts := verl[key := f"{owner}.expert_parallel_size"]) > 1 and not on_cpu:
        options["enable_expert_parallel"] = True
        if experts > (size := verl[f"{owner}.tensor_model_parallel_size"]):
            verl.notice(
                key, f"each server holds all experts on its {size} devices. If they do not fit, raise that size"
            )
    return {
        "name": "vllm",
        "tensor_parallel": 1 if on_cpu else verl[f"{owner}.tensor_model_parallel_size"],
        "memory_share": verl[f"{owner}.gpu_memory_utilization"],
        "args": [word for name, value in options.items() for word in _vllm_words(name, value)],
    }


def _fills_nodes(per_server: int, per_node: int, nodes: int) -> bool:
    return not per_node % per_server or not (per_server % per_node or nodes * per_node % per_server)


def _vllm_words(name: str, value: object) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list):
        return [flag, *map(str, value)] if value else []
    return [f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"]


def _teacher(verl: Arguments, owner: str, routed: bool) -> RecipeKeys:
    for name in ("model_path", "key") if routed else ("model_path",):
        if verl[f"{owner}.{name}"] is None:
            verl.refuse(f"{owner}.{name}", "the teacher needs it. Set it")
    section = {"path": verl[f"{owner}.model_path"], "processor_kwargs": verl.mapping("data.mm_processor_kwargs")}
    section["trust_remote_code"] = trusts_remote_code(verl)
    if top_k := verl[f"{DISTILL}.topk"]:
        section["top_k"] = top_k
    elif verl[f"{DISTILL}.loss_mode"] == "forward_kl_topk":
        verl.refuse(f"{DISTILL}.topk", "forward_kl_topk needs it. Set it")
    if not routed:
        return section
    if verl["distillation.teacher_key"] == "data_source" != verl["data.reward_fn_key"]:
        verl.refuse(
            "data.reward_fn_key", "its column would also choose the teacher. Set distillation.teacher_key to it"
        )
    return section | {"serves": [verl[f"{owner}.key"]], "column": verl["distillation.teacher_key"]}


def _teacher_devices(verl: Arguments, owner: str, per_server: int) -> int:
    """On each node."""
    if owner != ANY_TEACHER:
        servers = max(1, verl[f"{owner}.num_replicas"]) * verl[f"{owner}.inference.data_parallel_size"]
        return math.ceil(servers / max(1, verl["distillation.nnodes"])) * per_server
    key = "distillation.n_gpus_per_node"
    if not verl[key] or not _fills_nodes(per_server, verl[key], max(1, verl["distillation.nnodes"])):
        verl.refuse(key, f"a teacher's server takes {per_server} devices. Use a multiple of that, or whole nodes")
    return verl[key]
