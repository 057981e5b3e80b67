"""This machine's ports and interfaces."""

import socket
import sys

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def free_port(host: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]
