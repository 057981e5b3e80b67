"""What a run is judged by. The first of these that it has decides its best checkpoint."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Measure:
    name: str
    metric: str  # of a training step
    higher_is_better: bool

    @property
    def held_out(self) -> str:
        return f"eval_{self.metric}"

    @property
    def held_out_error(self) -> str:
        return f"eval_{self.name}_stderr"


MEASURES = (
    Measure("reward", "reward_mean", higher_is_better=True),
    Measure("divergence", "divergence", higher_is_better=False),
    Measure("loss", "loss", higher_is_better=False),
)
