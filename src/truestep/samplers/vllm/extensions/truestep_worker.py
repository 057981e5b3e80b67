"""For `--worker-extension-cls`, which mixes a class into vLLM's workers."""

from typing import Any


class Reloading:
    model_runner: Any

    def reload_from_folder(self, weights_path: str) -> None:
        self.model_runner.reload_weights(weights_path=weights_path)
