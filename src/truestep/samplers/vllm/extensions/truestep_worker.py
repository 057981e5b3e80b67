"""Mends the workers of vLLM-Ascend 0.23. `--worker-extension-cls` has them import this, in vLLM's own environment."""

from typing import Any

from vllm_ascend.worker.worker import NPUWorker


class Mended:
    """It is mixed into the workers, and may only add what they lack."""

    model_runner: Any

    if not hasattr(NPUWorker, "reload_weights"):

        def reload_weights(self, weights_path: str) -> None:
            self.model_runner.reload_weights(weights_path=weights_path)


def _wake_up(self: Any, tags: list[str] | None = None) -> None:
    """Waking would leave the experts transposed, which suits neither their kernels nor a reload."""
    modules = self.model_runner.model.modules()
    held = [(module, name, weight) for module in modules for name, weight in module.named_parameters(recurse=False)]
    _its_wake_up(self, tags)
    for module, name, weight in held:
        setattr(module, name, weight)


_its_wake_up, NPUWorker.wake_up = NPUWorker.wake_up, _wake_up
