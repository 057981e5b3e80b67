"""What no CPU can run, held to the source of the oldest and the newest vLLM and vLLM-Ascend."""

import ast
import builtins
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm_helpers import at, broadcast_to, commands_for, install, pretend_accelerators
from vllm_releases import ASCEND, VLLM, definition, fields, source, text_of, vllm_under

import truestep
from truestep.recipes.load import load_recipe
from truestep.samplers.vllm import command, limits
from truestep.teachers.vllm import teacher_commands

pytestmark = pytest.mark.vllm
PAIRS = [("cuda", version, None) for version in VLLM] + [("npu", vllm_under(version), version) for version in ASCEND]
CHOICES = [
    ["rollout.top_k=20"],
    ["model.lora.targets=[q_proj, lm_head]", "model.trust_remote_code=true"],
    ["sampler.colocate=true", "sampler.tensor_parallel=2"],
    ["sampler.transfer=broadcast"],
]


def flags_of(vllm):
    options = re.findall(r'"(--[a-z-]+)"', text_of(vllm, "engine/arg_utils.py"))
    of_frontend = re.findall(r"^    (\w+): ", text_of(vllm, "entrypoints/**/cli_args.py"), re.MULTILINE)
    return {*options, *(f"--{name.replace('_', '-')}" for name in of_frontend)}


@pytest.mark.parametrize(("kind", "version", "ascend"), PAIRS)
def test_every_command_has_flags_and_variables_that_exist(tiny_llama, tmp_path, monkeypatch, kind, version, ascend):
    pretend_accelerators(monkeypatch, kind)
    vllm, own = source("vllm", version), {"install": install(tmp_path, version), "devices": [0, 1]}
    distill = {"algorithm": {"name": "distill"}, "teacher": {"name": "vllm", "path": tiny_llama, **own}}
    commands, refused = teacher_commands(load_recipe(distill, [f"model.path={tiny_llama}"]).teachers[0]), []
    for words in CHOICES:
        try:
            commands += commands_for(tiny_llama, *(f"sampler.{key}={value}" for key, value in own.items()), *words)
        except truestep.UserError:
            refused.append(words[0])

    flags = flags_of(vllm)
    assert {word.partition("=")[0] for one in commands for word in one.words if word.startswith("--")} <= flags
    assert ("rollout.top_k=20" in refused) == ("--return-sampling-mask" not in flags)
    assert ("--enable-lora-embedding-modules" in str(commands)) == ("--enable-lora-embedding-modules" in flags)
    assert ("sampler.transfer=broadcast" in refused) == bool(ascend)
    variables = text_of(vllm, "envs.py") + (text_of(source("vllm_ascend", ASCEND[0]), "envs.py") if ascend else "")
    ours = {name for one in commands for name in one.environment if name.startswith("VLLM")}
    assert ours <= set(re.findall(r'"(VLLM_\w+)"', variables))
    assert f"MaxLoRARanks = Literal{list(limits.LORA_RANKS)}" in text_of(vllm, "config/lora.py")


@pytest.mark.parametrize("version", VLLM)
def test_every_flag_that_a_message_names_exists(version):
    ours = text_of(Path(truestep.__file__).parent, "samplers/vllm/*.py", "servers/*.py", "teachers/vllm.py")
    named = set(re.findall(r"--[a-z]+(?:-[a-z]+)+", ours))
    assert len(named) > 15 and named <= flags_of(source("vllm", version))


@pytest.mark.parametrize("version", VLLM)
def test_a_broadcast_speaks_as_the_server_expects(serve, build, tiny_llama, monkeypatch, version):
    vllm, server = source("vllm", version), serve(tiny_llama, masks=False)
    broadcast_to(monkeypatch, [server])
    build(tiny_llama, sampler=at(server, transfer="broadcast"))
    routes = re.findall(r'@router\.\w+\(\s*"([^"]+)"', text_of(vllm, "entrypoints/**/*.py"))
    assert {route.partition("?")[0] for route in server.routes()} <= set(routes)
    bodies, engine = dict(server.calls), text_of(vllm, "distributed/weight_transfer/nccl_*.py")
    assert set(bodies["/init_weight_transfer_engine"]["init_info"]) <= fields(engine, "NCCLWeightTransferInitInfo")
    assert set(bodies["/update_weights"]["update_info"]) <= fields(engine, "NCCLWeightTransferUpdateInfo")

    def parameters(*names):
        text = text_of(vllm, "distributed/utils.py", "distributed/device_communicators/pynccl.py")
        return [argument.arg for argument in definition(text, *names).args.args]

    assert parameters("StatelessProcessGroup", "create")[:4] == ["host", "port", "rank", "world_size"]
    assert parameters("PyNcclCommunicator", "__init__")[:3] == ["self", "group", "device"]
    assert parameters("PyNcclCommunicator", "broadcast")[:3] == ["self", "tensor", "src"]
    assert parameters("PyNcclCommunicator", "destroy")[:1] == ["self"]


@pytest.mark.parametrize("version", ASCEND)
def test_an_ascend_server_may_sleep_and_take_weights(tiny_llama, monkeypatch, version):
    pretend_accelerators(monkeypatch, "npu")
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    package = source("vllm_ascend", version)
    (one,) = commands_for(tiny_llama, "sampler.url=http://node1:8000", "sampler.colocate=true")
    (forbidden,) = re.findall(r'assert "(.+)" not in conf', text_of(package, "device_allocator/camem.py"))
    assert forbidden == "expandable_segments:True" and one.environment["PYTORCH_NPU_ALLOC_CONF"] == ""
    (option,) = re.findall(r'--additional-config=\{("\w+"):0\}', str(one))
    assert option in text_of(package, "ascend_config.py")


def mended_worker(version, monkeypatch):
    """With that release's own `wake_up` and `reload_weights`, and our extension. All else is pretended."""
    worker = definition(text_of(source("vllm_ascend", version), "worker/worker.py"), "NPUWorker")
    worker.body = [node for node in worker.body if getattr(node, "name", None) in ("wake_up", "reload_weights")]
    worker.bases, worker.decorator_list = [], []
    used = {node.id for node in ast.walk(worker) if isinstance(node, ast.Name)} - set(dir(builtins))
    config = mock.MagicMock(weight_nz_mode=0)
    names = {name: mock.MagicMock() for name in used} | {"torch": torch, "get_ascend_config": lambda: config}
    exec(ast.unparse(worker), names)
    monkeypatch.setitem(sys.modules, "vllm_ascend.worker.worker", SimpleNamespace(NPUWorker=names["NPUWorker"]))
    for module in ("model_runner", "utils"):
        imported = SimpleNamespace(NPUModelRunner=int, MXFPVScaleBlockZeroer=int)
        monkeypatch.setitem(sys.modules, f"vllm_ascend.worker.v2.{module}", imported)
    return names["NPUWorker"], runpy.run_path(str(command._EXTENSIONS / "truestep_worker.py"))["Mended"]


@pytest.mark.parametrize("version", ASCEND)
def test_an_ascend_worker_wakes_with_its_experts_as_they_were_and_reloads(monkeypatch, version):
    worker_class, extension = mended_worker(version, monkeypatch)
    assert not {name for name in dir(extension) if not name.startswith("__")} & set(dir(worker_class))  # vLLM's rule
    experts = torch.nn.ParameterDict({"w13_weight": torch.randn(2, 8, 6), "w2_weight": torch.randn(2, 3, 8)})
    worker = mock.MagicMock()
    worker.model_runner.model = torch.nn.ModuleDict({"experts": experts})
    worker.vllm_config.quant_config, worker.vllm_config.model_config.hf_text_config.hidden_size = None, 8

    worker_class.wake_up(worker, ["weights"])
    assert [list(weight.shape) for weight in experts.values()] == [[2, 8, 6], [2, 3, 8]]
    type("Mixed", (worker_class, extension), {}).reload_weights(worker, weights_path="/weights")
    worker.model_runner.reload_weights.assert_called_once_with(weights_path="/weights")
