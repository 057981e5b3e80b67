"""Runs a client's batch through the engine: scores, loss and gradients, all or nothing."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tinker.proto import tinker_public_pb2 as pb
from torch import Tensor

from truestep.engines.config import OptimizerConfig
from truestep.engines.interface import Loss
from truestep.engines.loss_scale import LossScale
from truestep.engines.optimizer import gradient_norm
from truestep.errors import UserError
from truestep.exactness import gap_metrics
from truestep.launch.memory import is_out_of_memory
from truestep.modeling.language_model import LanguageModel
from truestep.modeling.layers import recomputed
from truestep.modeling.scoring import score_states
from truestep.records import Example, Needs, Prompt, Scores, Support
from truestep.service.adapters import Trainer
from truestep.service.inputs import Batch, Datum
from truestep.service.replay import Drawn, ReplayMemory

_PLAIN = Drawn(temperature=1.0, support=b"")
_GAP_REDUCTIONS = {
    "importance_ratio_mean": "mean",
    "logp_diff_mean": "mean",
    "logp_diff_abs_mean": "mean",
    "logp_diff_abs_max": "max",
    "logp_diff_tokens": "sum",
}

Recalled = Sequence[Drawn | None]  # for each position of a datum


class _Overflow(Exception):
    """In fp16, at a loss scale that has been lowered since."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _Piece(Example):
    """Consecutive positions of a datum. Its `ids` are only what the model reads; the datum says what is scored."""

    datum: Datum
    span: slice
    recalled: Recalled

    @classmethod
    def cut(cls, datum: Datum, recalled: Recalled, prompt: Prompt, stop: int) -> "_Piece":
        span = slice(len(prompt.ids) - 1, stop)
        ids = F.pad(datum.inputs[span][1:], (0, 1))  # the last one is never read
        return cls(prompt, ids, datum.coefficients[span].any(1), datum=datum, span=span, recalled=recalled[span])


def forward_backward(trainer: Trainer, batch: Batch, memory: ReplayMemory | None) -> bytes:
    replays = memory if batch.loss.is_rl and not batch.forward_only else None
    recalled = [_recall(datum, replays) for datum in batch.data]
    pieces = _cut(batch.data, recalled, trainer.model.features.shared_prompts)
    while True:
        try:
            with _all_or_nothing(list(trainer.optimizer.masters.values()), trainer.engine.loss_scale):
                scores = _run(trainer, batch, list(dict.fromkeys(piece for own in pieces for piece in own)))
                logprobs = [torch.cat([scores[piece] for piece in own]) for own in pieces]
                return _output(batch, logprobs, _metrics(batch, logprobs, recalled))
        except _Overflow:
            continue
        except Exception as error:
            if not (is_out_of_memory(error) and trainer.engine.use_less_memory()):
                raise


def optimizer_step(trainer: Trainer, config: OptimizerConfig) -> dict[str, Any]:
    trainer.optimizer.reconfigure(config)
    if not math.isfinite(norm := trainer.optimizer.step(config.lr)):
        raise UserError("The gradient overflowed, so it was dropped and nothing changed. Scale the loss down.")
    return {"metrics": {"grad_norm": norm}}


def _recall(datum: Datum, memory: ReplayMemory | None) -> Recalled:
    if memory is None or datum.sampler_logprobs is None:
        return [None] * len(datum.inputs)
    return memory.recall(datum.inputs, datum.targets[:, 0], datum.sampler_logprobs[:, 0])


def _counted(datum: Datum, recalled: Recalled) -> Tensor:
    """[N]: the positions that are trained, or are known to have been sampled."""
    return datum.coefficients.any(1) | torch.tensor([drawn is not None for drawn in recalled])


def _cut(data: Sequence[Datum], recalled: Sequence[Recalled], shares_prompts: bool) -> list[list[_Piece]]:
    """Each datum's pieces. Data that begin with the same untrained tokens share those, as one prompt."""
    starts = [int(_counted(*pair).int().argmax()) for pair in zip(data, recalled, strict=True)]
    beginnings = [
        (datum.inputs[: start + 1].numpy().tobytes(), datum.targets[:start].numpy().tobytes())
        for datum, start in zip(data, starts, strict=True)
    ]
    sharers = Counter(beginnings)
    shared: dict[tuple[bytes, bytes], tuple[_Piece, Prompt]] = {}
    pieces = []
    for datum, drawn, start, beginning in zip(data, recalled, starts, beginnings, strict=True):
        cut, first_token = partial(_Piece.cut, datum, drawn), Prompt(datum.inputs[:1])
        if not (shares_prompts and start and sharers[beginning] > 1):
            pieces.append([cut(first_token, len(datum.inputs))])
            continue
        if beginning not in shared:
            # The client is owed the prompt's own log-probs too. They need no gradient, and one piece serves all.
            shared[beginning] = (cut(first_token, start), Prompt(datum.inputs[: start + 1]))
        context, prompt = shared[beginning]
        pieces.append([context, cut(prompt, len(datum.inputs))])
    return pieces


def _run(trainer: Trainer, batch: Batch, pieces: list[_Piece]) -> dict[_Piece, Tensor]:
    def total(some: Sequence[Any], scores: Sequence[Scores]) -> Tensor:
        losses = (_loss(batch, piece.datum, piece.span, s.logprobs) for piece, s in zip(some, scores, strict=True))
        return sum(losses, start=torch.zeros(()))

    needs = Needs(scorer=partial(_score, trainer.model))
    trained = [piece for piece in pieces if not batch.forward_only and piece.trained.any()]
    others = [piece for piece in pieces if batch.forward_only or not piece.trained.any()]
    scores = [*trainer.engine.forward_backward(trained, Loss(needs, total))[1], *trainer.engine.score(others, needs)]
    return {piece: one.logprobs for piece, one in zip([*trained, *others], scores, strict=True)}


def _loss(batch: Batch, datum: Datum, span: slice, logprobs: Tensor) -> Tensor:
    sampled = None if datum.sampler_logprobs is None else datum.sampler_logprobs[span]
    return batch.loss.total(logprobs, datum.coefficients[span], sampled)


def _score(model: LanguageModel, hidden: Tensor, pieces: Sequence[_Piece]) -> list[Scores]:
    """hidden: [N, H] -> log-probs [positions, K] for each piece. Positions of one kind are scored together."""
    own = [piece.datum.targets[piece.span] for piece in pieces]
    width = max(targets.shape[1] for targets in own)
    targets = torch.cat([F.pad(targets, (0, width - targets.shape[1])) for targets in own])
    drawn = [one or _PLAIN for piece in pieces for one in piece.recalled]
    kinds: dict[tuple[float, bool], list[int]] = defaultdict(list)
    for row, one in enumerate(drawn):
        kinds[one.temperature, bool(one.support)].append(row)

    parts = []
    for (temperature, truncated), rows in kinds.items():
        states = hidden if len(kinds) == 1 else hidden[rows]
        if truncated:
            parts.append(_over_supports(model, states, targets[rows], temperature, [drawn[r].support for r in rows]))
        else:
            parts.append(_over_vocabulary(model, states, targets[rows], temperature))
    logprobs = torch.cat(parts)[torch.tensor([row for rows in kinds.values() for row in rows]).argsort()]
    split = logprobs.split([len(targets) for targets in own])
    return [Scores(values[:, : targets.shape[1]]) for values, targets in zip(split, own, strict=True)]


def _over_supports(
    model: LanguageModel, hidden: Tensor, targets: Tensor, temperature: float, supports: list[bytes]
) -> Tensor:
    ids = torch.frombuffer(bytearray().join(supports), dtype=torch.int32)
    support = Support(ids, torch.tensor([0, *map(len, supports)]).cumsum(0) // ids.itemsize)
    example = Example(Prompt(targets[:0, 0]), targets[:, 0], torch.ones(len(targets), dtype=torch.bool), support)
    return score_states(model, hidden, [example], Needs(temperature, replay=True))[0].logprobs[:, None].cpu()


def _over_vocabulary(model: LanguageModel, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    logits, tokens = model.logits(temperature), model.tokens_per_chunk(model.vocabulary.size)

    def score(states: Tensor, ids: Tensor) -> Tensor:
        return logits(states).log_softmax(1).gather(1, ids)

    recompute = torch.is_grad_enabled() and len(hidden) > tokens
    chunks = zip(hidden.split(tokens), targets.to(hidden.device).split(tokens), strict=True)
    return torch.cat([recomputed(score, *c) if recompute else score(*c) for c in chunks]).cpu()


@contextlib.contextmanager
def _all_or_nothing(weights: list[Tensor], scale: LossScale) -> Iterator[None]:
    """What earlier requests have accumulated is set aside, and the new gradient joins it only if all went well."""
    kept = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    try:
        yield
        if scale.adapts and (new := [weight.grad for weight in weights if weight.grad is not None]):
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
    loss = sum(_loss(batch, datum, slice(None), own).item() for datum, own in zip(batch.data, logprobs, strict=True))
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
    gap = gap_metrics([Example(Prompt(ids[:0]), ids, ids == 0, sampler_logprobs=sampler)], [trainer])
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
