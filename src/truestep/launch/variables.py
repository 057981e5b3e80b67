"""Which of the submitting shell's environment variables go to the ranks on a cluster."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

FORWARD = "TRUESTEP_FORWARD"  # lists more of them, with commas between

_LIBRARIES = ("HCCL_", "HF_", "NCCL_", "VLLM_", "WANDB_")
_NAME_OF_ONE_MACHINE = re.compile(
    r"_(ADDR|CPU|DEVICES?|DIR|FILE|GID|HCA|HOME|IFNAME|IP|PATH|PLUGIN|RANK|ROOT)(_|$)"
    r"|_(COMM_ID|HOST|HOSTID|PORT|SERVICE|SUPERPOD_ID|VERSION)$|^HF_.*CACHE$"
)
_VALUE_OF_ONE_MACHINE = re.compile(r"^[/~.]|localhost|\b127\.\d+\.\d+\.\d|\[::1\]")


@dataclass(frozen=True, repr=False)  # they may be secrets
class Forwarded:
    defaults: dict[str, str]
    overrides: dict[str, str]

    @classmethod
    def from_shell(cls) -> "Forwarded":
        """Never the visible devices: Ray has told each node which are the run's."""
        named = os.environ.get(FORWARD, "").replace(",", " ").split()
        offered = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
        defaults = {name: value for name, value in offered.items() if _holds_everywhere(name, value)}
        return cls(defaults, {name: offered[name] for name in named if name in offered})

    def applied_to(self, own: Mapping[str, str]) -> dict[str, str]:
        return {**self.defaults, **own, **self.overrides}


def _holds_everywhere(name: str, value: str) -> bool:
    return name.startswith(_LIBRARIES) and not (
        _NAME_OF_ONE_MACHINE.search(name) or _VALUE_OF_ONE_MACHINE.search(value)
    )
