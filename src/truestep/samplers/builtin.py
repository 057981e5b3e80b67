"""The built-in sampler: continuous batching on the model that the engine trains."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import torch
from torch import Tensor

from truestep.config import Sampling
from truestep.models.cpu_kernels import linear_kernels
from truestep.models.decoding.decoders import open_decoder
from truestep.models.language_model import LanguageModel
from truestep.models.sizes import Sizes
from truestep.records import Request, Rollout
from truestep.samplers.batch import Batch
from truestep.samplers.config import SamplerConfig
from truestep.system.devices import device_limits


class BuiltinSampler:
    def __init__(self, model: LanguageModel, config: SamplerConfig, spare_memory: int) -> None:
        self._model, self._config = model, config
        cache_per_token = Sizes.of(model.module, model.dtype, lora=False).cache_per_token
        self._capacity = max(1, spare_memory // cache_per_token)  # in tokens
        self._version = 0
        self._tickets = count()
        self._submitted: dict[int, tuple[Sequence[Request], Sampling]] = {}

    def submit(self, requests: Sequence[Request], sampling: Sampling) -> int:
        ticket = next(self._tickets)
        self._submitted[ticket] = (requests, sampling)
        return ticket

    def collect(self, ticket: int) -> list[list[Rollout]]:
        requests, sampling = self._submitted.pop(ticket)
        if not requests:
            return []
        with self.stream(sampling, requests) as batch:
            groups = [batch.queue(request) for request in requests]
            while batch.work():
                pass
        return [[rollout.result() for rollout in group] for group in groups]

    @contextmanager
    def stream(self, sampling: Sampling, requests: Sequence[Request] = ()) -> Iterator[Batch]:
        """For these requests, or else for turns. No cache outlasts it, so none meets other weights."""
        tokens = sampling.max_new_tokens + max((len(request.prompt.ids) for request in requests), default=0)
        fit = max(1, min(self._capacity // tokens, device_limits(self._model.device).decoding_rows))
        rows = fit if self._config.max_rows == "auto" else self._config.max_rows
        with linear_kernels(self._model.module):
            with torch.inference_mode():
                capacity = None if requests else self._capacity
                decoder = open_decoder(self._model, requests, rows, sampling.max_new_tokens, capacity)
                batch = Batch(self._model, decoder, sampling, rows, self._version)
            yield batch

    def load_weights(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        parameters = dict(self._model.module.named_parameters())
        for name, weight in weights:
            if parameters[name].data_ptr() != weight.data_ptr():  # else the engine has updated this very tensor
                parameters[name].detach().copy_(weight)
        self._version = version
