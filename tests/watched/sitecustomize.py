"""Notes what a process contacts or starts in the file TRUESTEP_WATCH, and stops it short of other hosts."""

import json
import os
import sys


def _note(kind, what):
    with open(os.environ["TRUESTEP_WATCH"], "a") as file:
        file.write(json.dumps([kind, what]) + "\n")


def _watch(event, arguments):
    if event not in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "subprocess.Popen"):
        return
    if not os.environ.get("TRUESTEP_WATCH"):
        return
    if event == "subprocess.Popen":
        _note("program", " ".join(map(str, arguments[1])))
        return
    address = arguments if event == "socket.getaddrinfo" else arguments[1]
    if isinstance(address, tuple):
        host = address[0].decode() if isinstance(address[0], bytes) else address[0]
        _note("host", host)
        if host not in ("127.0.0.1", "::1", "localhost"):
            raise PermissionError(f"{host} is not this machine")


sys.addaudithook(_watch)
