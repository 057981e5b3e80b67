"""Runs a client's batch through the engine: log-probs, loss and gradients, all or nothing."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tinker.proto import tinker_public_pb2 as pb
from torch import Tensor

from truestep.engines.config import OptimizerConfig
from truestep.engines.optimizer import gradient_norm
from truestep.engines.retry import within_memory
from truestep.engines.torch.engine import TorchEngine
from truestep.errors import UserError
from truestep.interfaces import Loss
from truestep.metrics.gap import gap_metrics
from truestep.records import ForwardOptions, ForwardOutput, Prompt, Rollout, SampledFrom, Targets
from truestep.service.adapters import Trainer
from truestep.service.images import Within
from truestep.service.inputs import Batch, Datum
from truestep.service.losses import TinkerLoss
from truestep.service.replay import ReplayMemory

_PLAIN = SampledFrom()
_GAP_REDUCTIONS = {
    "importance_ratio_mean": "mean",
    "logp_diff_mean": "mean",
    "logp_diff_abs_mean": "mean",
    "logp_diff_abs_max": "max",
    "logp_diff_tokens": "sum",
}
_REDUCTIONS = {"replayed_share": "mean"} | _GAP_REDUCTIONS
_COMPARED = "logp_diff_tokens:sum"

Recalled = Sequence[SampledFrom | None]  # for each position of a datum


class _Overflow(Exception):
    """In fp16, at a loss scale that has been lowered since."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _Span(Within):
    """Consecutive positions of a datum. Its `ids` are only what the model reads."""

    datum: Datum
    rows: slice

    @classmethod
    def cut(cls, datum: Datum, recalled: Recalled, prompt: Prompt, rows: slice, group: int) -> "_Span":
        ids = F.pad(datum.inputs[rows][1:], (0, 1))  # the last one is never read
        targets = Targets(datum.targets[rows], [one or _PLAIN for one in recalled[rows]])
        trained = datum.trained[rows]
        return cls(
            prompt, ids, group=group, trained=trained, targets=targets, first=rows.start + 1, datum=datum, rows=rows
        )


def forward_backward(trainer: Trainer, batch: Batch, memory: ReplayMemory | None) -> bytes:
    engine, replays = trainer.engine, memory if batch.loss.is_rl and not batch.forward_only else None
    recalled = [_recall(datum, replays) for datum in batch.data]
    spans = _cut(batch.data, recalled, trainer.model.features.shared_prompts)
    unique = list(dict.fromkeys(span for own in spans for span in own))
    while True:
        with contextlib.suppress(_Overflow):
            with _all_or_nothing(engine):
                outputs = within_memory(engine, lambda: _run(engine, batch, unique))
                logprobs = [torch.cat([outputs[span] for span in own]) for own in spans]
                output = _output(batch, logprobs, metrics := _metrics(batch, logprobs, recalled))
            trainer.gaps += [metrics] if _COMPARED in metrics and not batch.forward_only else []
            return output


def optimizer_step(trainer: Trainer, config: OptimizerConfig) -> dict[str, Any]:
    trainer.engine.optimizer.reconfigure(config)
    gaps, trainer.gaps = trainer.gaps, []
    if not math.isfinite(norm := trainer.engine.optimizer.step(config.lr)):  # each request has undone its loss scale
        raise UserError("The gradient overflowed, so it was dropped and nothing changed. Scale the loss down.")
    return {"metrics": {"grad_norm": norm} | _pooled(gaps)}


def _pooled(gaps: Sequence[dict[str, float]]) -> dict[str, float]:
    """Of a step's requests. tinker-cookbook logs the metrics of a step, and not those of its requests."""
    if not gaps:
        return {}
    tokens = [one[_COMPARED] for one in gaps]
    reduce: dict[str, Any] = {"mean": partial(fmean, weights=tokens), "max": max, "sum": sum}
    return {name: reduce[how]([one[f"{name}:{how}"] for one in gaps]) for name, how in _REDUCTIONS.items()}


def _recall(datum: Datum, memory: ReplayMemory | None) -> Recalled:
    if memory is None or datum.sampler_logprobs is None:
        return [None] * len(datum.inputs)
    return memory.recall(datum.marked, datum.targets[:, 0], datum.sampler_logprobs[:, 0])


def _counted(datum: Datum, recalled: Recalled) -> Tensor:
    """[N]: the positions that are trained, or are known to have been sampled."""
    return datum.trained | torch.tensor([drawn is not None for drawn in recalled])


def _cut(data: Sequence[Datum], recalled: Sequence[Recalled], shares_prompts: bool) -> list[list[_Span]]:
    """Each datum's spans. Data with the same untrained beginning form a group, with that as its prompt.

    The packer would share those tokens anyway, but only in one micro-batch, and the head would run for each datum.
    """
    starts = [int(_counted(*pair).int().argmax()) for pair in zip(data, recalled, strict=True)]
    keys = [
        (datum.marked[: start + 1].numpy().tobytes(), datum.targets[:start].numpy().tobytes())
        for datum, start in zip(data, starts, strict=True)
    ]
    sizes, groups, spans = Counter(keys), {}, []
    for number, (datum, drawn, start, key) in enumerate(zip(data, recalled, starts, keys, strict=True)):
        cut, prompt, before = partial(_Span.cut, datum, drawn), datum.prompt(1), list[_Span]()
        if shares_prompts and start and sizes[key] > 1 and len(prompt.ids) <= start + 1:
            if key not in groups:  # the client is owed the prompt's own log-probs too, which need no gradient
                groups[key] = [cut(prompt, slice(0, start), len(data) + number)], datum.prompt(start + 1), number
            before, prompt, number = groups[key]
        spans.append([*before, cut(prompt, slice(start if before else 0, len(datum.inputs)), number)])
    return spans


def _run(engine: TorchEngine, batch: Batch, spans: list[_Span]) -> dict[_Span, Tensor]:
    total = partial(_total, batch.loss)  # no closure, as it may travel to other ranks
    options = ForwardOptions(targets=True)
    trained = [span for span in spans if not batch.forward_only and span.trained.any()]
    others = [span for span in spans if batch.forward_only or not span.trained.any()]
    outputs = [*engine.forward_backward(trained, Loss(options, total))[1], *engine.forward(others, options)]
    return {span: one.logprobs for span, one in zip([*trained, *others], outputs, strict=True)}


def _total(loss: TinkerLoss, spans: Sequence[Any], outputs: Sequence[ForwardOutput]) -> Tensor:
    losses = (_loss(loss, span.datum, span.rows, one.logprobs) for span, one in zip(spans, outputs, strict=True))
    return sum(losses, start=torch.zeros(()))


def _loss(loss: TinkerLoss, datum: Datum, rows: slice, logprobs: Tensor) -> Tensor:
    sampled = None if datum.sampler_logprobs is None else datum.sampler_logprobs[rows]
    return loss.total(logprobs, datum.coefficients[rows], sampled)


@contextlib.contextmanager
def _all_or_nothing(engine: TorchEngine) -> Iterator[None]:
    """What earlier requests have accumulated is set aside, and the new gradient joins it only if all went well."""
    weights, scale = list(engine.optimizer.masters.values()), engine.loss_scale
    kept = [weight.grad for weight in weights]
    engine.discard_gradients()
    try:
        yield
        if scale.adapts and (new := list(engine.optimizer.gradients().values())):
            torch._foreach_mul_(new, scale.settle(gradient_norm(new), limit=None)[1])
            if scale.overflows:
                raise _Overflow
        sums = [
            old if w.grad is None else w.grad if old is None else w.grad.add_(old)
            for w, old in zip(weights, kept, strict=True)
        ]
        finite = [gradient.isfinite().all() for gradient in sums if gradient is not None]
        if finite and not torch.stack(finite).all():
            raise _not_finite("gradient")
        kept = sums
    finally:
        for weight, gradient in zip(weights, kept, strict=True):
            weight.grad = gradient


def _not_finite(what: str) -> UserError:
    return UserError(
        f"The {what} is not finite, so this request changed nothing. Scale its weights or advantages down; "
        "if training diverged, resume from a checkpoint with a lower learning_rate."
    )


def _metrics(batch: Batch, logprobs: Sequence[Tensor], recalled: Sequence[Recalled]) -> dict[str, float]:
    loss = sum(_loss(batch.loss, one, slice(None), own).item() for one, own in zip(batch.data, logprobs, strict=True))
    if not math.isfinite(loss):
        raise _not_finite("loss")
    metrics = {"loss:sum": loss}
    pairs = [
        torch.cat([own.double(), datum.sampler_logprobs], 1)[_counted(datum, drawn) | datum.sampler_logprobs.any(1)]
        for datum, own, drawn in zip(batch.data, logprobs, recalled, strict=True)
        if datum.sampler_logprobs is not None
    ]
    if not any(map(len, pairs)):
        return metrics
    trainer, sampler = torch.cat(pairs).T
    ids = torch.zeros(len(sampler), dtype=torch.long)
    gap = gap_metrics([Rollout(Prompt(ids[:0]), ids, sampler)], [trainer])
    metrics["replayed_share:mean"] = sum(one is not None for drawn in recalled for one in drawn) / len(sampler)
    return metrics | {f"{name}:{reduction}": gap[name] for name, reduction in _GAP_REDUCTIONS.items()}


def _output(batch: Batch, logprobs: Sequence[Tensor], metrics: dict[str, float]) -> bytes:
    output = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics=metrics)
    arrays = [(own[:, 0] if d.flat else own).float().numpy() for d, own in zip(batch.data, logprobs, strict=True)]
    for trailing_shape, members in groupby(arrays, key=lambda array: array.shape[1:]):
        parts = [array.tobytes() for array in members]
        tensor = pb.BatchedTensor(
            data=b"".join(parts),
            offsets=np.cumsum([0, *map(len, parts)], dtype=np.int64).tobytes(),
            dtype=pb.DTYPE_FLOAT32,
            trailing_shape=trailing_shape,
        )
        output.loss_fn_outputs.append(pb.ArrayRecord(fields={"logprobs": tensor}, num_datums=len(parts)))
    return output.SerializeToString()
