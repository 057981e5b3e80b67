"""Tells this machine's own addresses from others, with no look-up."""

import ipaddress
import os
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def bypass_proxies_on_loopback() -> None:
    """Clients differ in which of the two variables they read."""
    lower, upper = (os.environ.get(name, "") for name in ("no_proxy", "NO_PROXY"))
    for name, hosts in (("no_proxy", lower or upper), ("NO_PROXY", upper or lower)):
        is_covered = hosts.strip() == "*" or LOOPBACK in map(str.strip, hosts.split(","))
        os.environ[name] = hosts if is_covered else f"{hosts},{LOOPBACK}".lstrip(",")
