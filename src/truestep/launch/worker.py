"""The program of a rank that a `Node` started: runs the entrypoint, and leaves word of how it ended."""

import contextlib
import json
import os
import pickle
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from truestep.errors import Interrupted, RunFailed, UserError
from truestep.system.guardian import end_with_parent

INIT_METHOD = "TRUESTEP_INIT_METHOD"  # for `torch.distributed`, in place of torchrun's variables
_LOST_CONTACT = re.compile(r"gloo|[NH]CCL|Connection (closed|reset)|DistNetworkError|DistStoreError")


@dataclass(frozen=True)
class Entrypoint:
    work: bytes  # a pickled function, read only once the launcher's modules can be imported
    module_path: list[str]
    directory: str


def main(folder: Path, launcher: int) -> None:
    end_with_parent(launcher)
    kind, message = _outcome(lambda: _run(pickle.loads((folder / "entrypoint").read_bytes())))
    (folder / f"status-{os.environ['RANK']}").write_text(json.dumps({"kind": kind, "message": message}))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(kind != "done")  # an orderly exit may wait for a collective that no other rank will join


def _run(entrypoint: Entrypoint) -> None:
    sys.path += [entry for entry in entrypoint.module_path if entry not in sys.path]
    with contextlib.suppress(OSError):  # another node may lack it
        os.chdir(entrypoint.directory)
    pickle.loads(entrypoint.work)()


def _outcome(work: Callable[[], None]) -> tuple[str, str]:
    try:
        work()
    except (UserError, RunFailed, Interrupted) as error:
        return "RunFailed" if isinstance(error, RunFailed) else type(error).__name__, str(error)
    except BaseException as error:
        return "lost contact" if _LOST_CONTACT.search(repr(error)) else "bug", traceback.format_exc()
    return "done", ""


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
