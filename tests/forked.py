"""Runs a function on several ranks, each a fork of a process that has made the slow imports once."""

import gc
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("truestep.training.loop", "truestep.training.assembly", "truestep.engines.torch.fsdp", "peft", "pytest"),
        "preloaded",
        *(
            f"transformers.models.{name}.modeling_{name}"
            for name in ("llama", "qwen2", "qwen3", "qwen3_vl", "qwen3_moe")
        ),
    ]
)
_SECONDS = 600


def on_ranks(count, function, *arguments):
    """Each rank's result. `function` must be importable, and joins the ranks through `truestep.build` or `train`."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [_CONTEXT.Process(target=_rank, args=(r, count, folder, function, arguments)) for r in range(count)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + _SECONDS
        try:
            while None in (codes := [process.exitcode for process in ranks]) and not any(codes):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.05)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        assert not any(codes), "\n".join([str(codes), *(path.read_text() for path in Path(folder).glob("error-*"))])
        return [pickle.loads(Path(folder, f"result-{rank}").read_bytes()) for rank in range(count)]


def _rank(rank, count, folder, function, arguments):
    gc.freeze()
    torch.set_num_threads(1)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    os.environ |= {"TRUESTEP_INIT_METHOD": Path(folder, "meeting").as_uri()}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    try:
        Path(folder, f"result-{rank}").write_bytes(pickle.dumps(function(*arguments)))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    except BaseException:
        Path(folder, f"error-{rank}").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)
