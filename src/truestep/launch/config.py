"""The `cluster` section."""

from pydantic import PositiveFloat, PositiveInt, model_validator

from truestep.config import Section


class ClusterConfig(Section):
    address: str | None = None
    """Of a running Ray cluster: `HOST:PORT`, or `auto` on one of its nodes."""
    nodes: PositiveInt = 1
    """How many of its nodes share the ranks."""
    timeout_minutes: PositiveFloat = 120
    """How long a rank waits for the others. It must cover the slowest rank's sampling or evaluation."""

    @model_validator(mode="after")
    def _need_a_cluster(self) -> "ClusterConfig":
        if self.nodes > 1 and not self.address:
            raise ValueError("nodes counts those of a Ray cluster; set cluster.address, or under torchrun remove it")
        return self
