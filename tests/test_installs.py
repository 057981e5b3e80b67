"""Each install in the manual, and what each bundled recipe needs, resolves. Only the packages' metadata is fetched."""

import re
import shlex
import subprocess
import sys
from functools import partial

import pytest
from floors import APART, EXTRAS, USERS_EXTRAS, floors
from manual import PAGES, ROOT, blocks

from truestep.recipes.load import bundled_names, load_recipe
from truestep.servers.config import ServerConfig

pytestmark = pytest.mark.installs

ON_GPUS = "--python-platform=x86_64-manylinux_2_34 --python-version=3.11"
ON_ASCEND = "--python-platform=aarch64-manylinux_2_34 --python-version=3.12"
# vLLM-Ascend takes these from other indexes, or builds them. Less torch, vLLM's wheel stands for its kernel-free build.
ELSEWHERE = ["torch", "torchaudio", "torchvision", "torch-npu", "triton-ascend", "arctic-inference", "fastokens"]
ELSEWHERE += ["memcache-hybrid", "memfabric-hybrid", "mindie-motor-coord"]


def documented():
    """The page, the `pip` and the requirements of each environment. In one block, one `pip` is one environment."""
    for page in PAGES:
        for block in blocks(page, "sh"):
            environments = {}
            for pip, line in re.findall(r"(\S*pip) install (.*)", block.replace("\\\n", " ")):
                line = re.sub(r"--index-url \S+", "", re.sub(r"git\+\S+/(\w+)@v", r"\1==", line))
                environments.setdefault(pip, []).extend(shlex.split(line, comments=True))
            yield from ((page, pip, requirements) for pip, requirements in environments.items())


INSTALLS = list(documented())


def first_install(page, pip):
    return next(requirements for *place, requirements in INSTALLS if place == [page, pip])


@pytest.fixture
def conflict(tmp_path):
    """Why the requirements cannot be installed together, or nothing."""
    excluded = tmp_path / "excluded"

    def conflict(requirements, machine):
        extras = {name for line in requirements if line.startswith(".[") for name in line[2:-1].split(",")}
        assert extras <= set(EXTRAS)  # an installer only warns of others
        has_plugin = any(line.startswith("vllm-ascend") for line in requirements)
        excluded.write_text("\n".join(ELSEWHERE if has_plugin else []))
        options = f"--quiet --no-python-downloads --only-binary=:all: --no-binary=antlr4-python3-runtime {machine}"
        command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--excludes", excluded, *options.split()]
        run = partial(subprocess.run, input="\n".join(requirements), cwd=ROOT, capture_output=True, text=True)
        done = run([*command, "--offline"])  # most sets resolve from what earlier ones fetched
        done = run(command, timeout=300) if done.returncode else done
        return done.stderr if done.returncode else ""

    return conflict


@pytest.mark.parametrize(("page", "pip", "requirements"), INSTALLS, ids=[page for page, *_ in INSTALLS])
def test_an_install_in_the_manual_resolves(conflict, page, pip, requirements):
    assert not conflict(requirements, ON_ASCEND if page == "ascend.md" else ON_GPUS)


@pytest.mark.parametrize("name", bundled_names())
def test_what_a_bundled_recipe_needs_resolves(conflict, name):
    recipe = load_recipe(name)
    on_ascend = recipe.engine.name == "mindspeed_llm"
    requirements = [*first_install("ascend.md", "pip")] if on_ascend else ["."]
    requirements += [f".[{extra}]" for extra in EXTRAS if extra in (recipe.engine.name, *recipe.log.trackers)]
    for server in (recipe.sampler, *recipe.teachers):
        if isinstance(server, ServerConfig) and server.install:
            assert f"{server.install}/bin/pip" in [pip for _, pip, _ in INSTALLS]
        elif isinstance(server, ServerConfig):
            requirements += first_install("install.md", "/opt/vllm/bin/pip")
    assert not conflict(requirements, ON_ASCEND if on_ascend else ON_GPUS)


def test_the_floors_go_together(conflict):
    assert not conflict([f"{name}=={version}" for name, version in floors(USERS_EXTRAS).items()], ON_GPUS)


@pytest.mark.parametrize("extra", APART)
def test_an_extra_that_is_tested_apart_goes_with_the_others_at_its_floor_and_as_tested(conflict, extra):
    others = [name for name in USERS_EXTRAS if (extra, name) != ("openenv", "mcp")]
    requirements = [f".[{','.join([extra, *others])}]", f"{extra}=={floors([extra])[extra]}"]
    assert not conflict([*requirements, f"--constraint constraints-{extra}.txt"], ON_GPUS)


@pytest.mark.parametrize("other", ["transformers==5.2.0", "vllm-ascend==0.23.0"])
def test_a_contradiction_is_found(conflict, other):
    assert re.search(r"depends\s+on\s+transformers", conflict([".", other], ON_ASCEND))
