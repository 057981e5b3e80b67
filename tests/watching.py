"""Holds a test's processes to this machine."""

import os
import re
import runpy
import socket
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import toy

_FOLDER = Path(__file__).with_name("watched")
_FETCHERS = re.compile(r"\b(curl|wget|uv|pip|docker|podman|frpc|apt-get)\s")


@cache
def _watch_this_process():
    runpy.run_path(str(_FOLDER / "sitecustomize.py"))


@contextmanager
def only_loopback(monkeypatch, log):
    """Gives a function that lists the hosts, or the programs, so far."""

    def noted(wanted):
        return [what for kind, what in toy.lines(log) if kind == wanted]

    log.touch()
    _watch_this_process()
    monkeypatch.setenv("TRUESTEP_WATCH", str(log))
    monkeypatch.setenv("PYTHONPATH", str(_FOLDER), prepend=os.pathsep)
    yield noted
    assert set(noted("host")) <= {"127.0.0.1", "::1", "localhost"}
    assert not [program for program in noted("program") if _FETCHERS.search(program)]


def dead_url(closing):
    """Of a port that the test holds, and on which nothing listens."""
    (held := closing(socket.socket())).bind(("127.0.0.1", 0))
    return f"http://127.0.0.1:{held.getsockname()[1]}"
