"""The oldest and the newest releases that the manual supports, from their own wheels."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock

INSTALL = os.environ.get("TRUESTEP_VLLM")
needs_install = pytest.mark.skipif(not INSTALL, reason="TRUESTEP_VLLM does not name a vLLM install")

_MANUAL = Path(__file__).parents[1].joinpath("docs/vllm.md").read_text()
_SUPPORTED = {
    name: ends for name, *ends in re.findall(r"^\| (vLLM\S*) \| (\d\S+) \| (\d\S+) \|", _MANUAL, re.MULTILINE)
}
VLLM, ASCEND = _SUPPORTED["vLLM"], _SUPPORTED["vLLM-Ascend"]
_KEPT = Path(tempfile.gettempdir(), "truestep-vllm-releases")
_SITE = "lib/python3/site-packages"
_ALSO_IMPORTED = {
    "0.23.0": ["gguf", "diskcache", "openai-harmony", "lm-format-enforcer", "interegular"],
    "0.36.0": ["meteorjson"],
}
# For a CPU without Triton, and kernels that were built from 0.35.0 for AVX2.
_EDITS = {
    "platforms/cpu.py": {
        "== CpuArchEnum.X86 and not HAS_TRITON:": "== CpuArchEnum.X86 and False:",
        "not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86": "not HAS_TRITON",
        "torch.cpu._is_avx512_supported()": "False",
    },
    "v1/sample/ops/topk_topp_sampler.py": {"return apply_top_k_top_p_cpu(": "return apply_top_k_top_p_pytorch("},
    "_custom_ops.py": {
        "enable_kv_split,\n    )": "enable_kv_split, None)",
        "sliding_window[0],\n        sliding_window[1],": "-1,",
        "s_aux,\n        k_scale,": "s_aux, None, k_scale,",
    },
}


def vllm_under(ascend):
    return ascend.partition("rc")[0]


def source(package, version):
    """The package's folder, without its compiled libraries."""
    folder = _KEPT / f"{package}-{version}"
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=_KEPT) as work:
        if not folder.exists():
            platform = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (28, 34)]
            _pip("download", f"{package}=={version}", "--only-binary=:all:", *platform, f"--dest={work}")
            with zipfile.ZipFile(next(Path(work).glob("*.whl"))) as wheel:
                wheel.extractall(f"{work}/new/{_SITE}", [name for name in wheel.namelist() if ".so" not in name])
            os.rename(f"{work}/new", folder)
    return folder / _SITE / package


@cache
def runnable(version):
    """A `sampler.install` for a CPU: this release's Python, over the libraries and the kernels of TRUESTEP_VLLM."""
    (installed,) = Path(INSTALL).glob("lib/python*/site-packages")
    if (installed / f"vllm-{version}.dist-info").exists():
        return INSTALL
    package = source("vllm", version)
    site, folder = package.parent, package.parents[3]
    if not (folder / "bin").exists():
        _pip("install", *_ALSO_IMPORTED[version], f"--target={site}")
        for name, edits in _EDITS.items():
            text = (package / name).read_text()
            for old, new in edits.items():
                text = text.replace(old, new)
            (package / name).write_text(text)
        metadata = site / f"vllm-{version}.dist-info/METADATA"  # by which 0.23 knows its platform
        metadata.write_text(metadata.read_text().replace(f"Version: {version}\n", f"Version: {version}+cpu\n"))
        (folder / "bin").mkdir()
    for kernels in installed.glob("vllm/_C_AVX2*"):
        shutil.copy(kernels, package)
    program = folder / "bin/vllm"
    program.write_text(f'#!/bin/sh\nPYTHONPATH="{site}" exec "{INSTALL}/bin/vllm" "$@"\n')
    program.chmod(0o755)
    return str(folder)


def text_of(package, *patterns):
    return "\n".join(path.read_text() for pattern in patterns for path in package.glob(pattern))


def definition(text, *names):
    """A class or function, each name inside the one before."""
    node = ast.parse(text)
    for name in names:
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    return node


def fields(text, name):
    return {line.target.id for line in definition(text, name).body if isinstance(line, ast.AnnAssign)}


def _pip(command, *words):
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *words], check=True)
