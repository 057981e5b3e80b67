"""What an engine learns in a run beside its weights, and a resume must know."""

from truestep.engines.config import EngineConfig
from truestep.interfaces import Engine

Scale = tuple[float, int]  # of the loss in fp16, and the updates at that value


class EngineState:
    def __init__(self, engine: Engine, config: EngineConfig) -> None:
        self._engine, self._first_budget, self._is_auto = (
            engine,
            engine.tokens_per_pass,
            config.tokens_per_pass == "auto",
        )

    def state(self) -> tuple[int | None, Scale | None]:
        """The token budget if running out of memory has lowered it, and the loss scale if that adapts."""
        budget, scale = self._engine.tokens_per_pass, self._engine.loss_scale
        return budget if budget < self._first_budget else None, (
            scale.value,
            scale.clean_updates,
        ) if scale.adapts else None

    def restore(self, budget: int | None, loss_scale: Scale | None) -> None:
        if budget and self._is_auto:
            self._engine.tokens_per_pass = min(budget, self._first_budget)
        if loss_scale and (scale := self._engine.loss_scale).adapts:
            scale.value, scale.clean_updates = loss_scale
