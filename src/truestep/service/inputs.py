"""Reads and checks what a client sends, before any of it is queued."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from google.protobuf.message import DecodeError
from pydantic import ValidationError
from tinker import types
from tinker.proto import tinker_public_pb2 as pb
from torch import Tensor

from truestep.engines.config import OptimizerConfig
from truestep.errors import UserError
from truestep.messages import shown
from truestep.models.language_model import LanguageModel
from truestep.models.sizes import context_length
from truestep.service.losses import TinkerLoss
from truestep.service.refusals import TooLarge
from truestep.service.settings import MAX_CANDIDATES, MAX_SEQUENCES, MEGABYTE, ServiceConfig

TEXT_ONLY = "the service takes only text. Send chunks of token ids."

_DTYPES: dict[int, Any] = {pb.DTYPE_FLOAT32: np.float32, pb.DTYPE_INT64: np.int64, pb.DTYPE_INT32: np.int32}
_MASKS = ("weights", "mask")
_INPUTS = ("target_tokens", "logprobs", "advantages", *_MASKS)
_ADAM_NAMES = {"lr": "learning_rate", "betas": "beta1 or beta2", "max_grad_norm": "grad_clip_norm"}


@dataclass(frozen=True)
class Bounds:
    """What a request must keep within."""

    limits: ServiceConfig
    context: int
    known: np.ndarray  # [V] bool

    @classmethod
    def of(cls, model: LanguageModel, limits: ServiceConfig) -> "Bounds":
        own = context_length(model.module.config) or limits.max_sequence_tokens
        known = np.ones(model.vocabulary.size, dtype=bool)
        known[list(model.vocabulary.banned)] = False
        return cls(limits, min(own, limits.max_sequence_tokens), known)

    def sequence(self, ids: np.ndarray, name: str) -> Tensor:
        if not len(ids):
            raise UserError(f"{name} is empty. Give at least one token.")
        if len(ids) > self.context:
            raise TooLarge(f"{name} has {len(ids):,} tokens, and the limit is {self.context:,}. Shorten it.")
        return self.ids(ids, name)

    def ids(self, ids: np.ndarray, name: str) -> Tensor:
        inside = (ids >= 0) & (ids < len(self.known))
        if len(wrong := ids[~inside]) or len(wrong := ids[~self.known[ids.astype(np.int64)]]):
            raise UserError(f"{name} holds the id {wrong[0]}, which is no text token of this model. Use its tokenizer.")
        return torch.from_numpy(ids.astype(np.int64))

    def check_totals(self, sequences: int = 0, tokens: int = 0, size: int = 0) -> None:
        if sequences > MAX_SEQUENCES:
            raise TooLarge(f"The request comes to more than {MAX_SEQUENCES:,} sequences. Split it into several calls.")
        limits, passed = self.limits, {}
        if tokens > limits.max_request_tokens:
            passed[f"{limits.max_request_tokens:,} tokens"] = f"service.max_request_tokens={tokens}"
        if size > limits.max_request_bytes:
            passed[f"{limits.max_request_megabytes:g} MB"] = f"service.max_request_megabytes={-(-size // MEGABYTE)}"
        if passed:
            raise TooLarge(
                f"The request is larger than {' and '.join(passed)}. Split it into several calls, or start the "
                f"service with at least {' '.join(passed.values())}."
            )


@dataclass(frozen=True, eq=False)
class Datum:
    inputs: Tensor  # [N]; position n predicts targets[n]
    targets: Tensor  # [N, K]
    coefficients: Tensor  # [N, K] the weights, or the advantages
    sampler_logprobs: Tensor | None  # [N, 1] under an RL loss
    flat: bool  # the targets came as [N]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values() if isinstance(tensor, Tensor))


@dataclass(frozen=True)
class Batch:
    model_id: str
    seq_id: int
    loss: TinkerLoss
    data: Sequence[Datum]
    forward_only: bool


def read_batch(body: bytes, bounds: Bounds) -> Batch:
    try:
        message = pb.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        raise UserError("The body is not a ForwardBackwardRequest in protobuf. Use the Tinker client 0.43.") from None
    if message.head_losses:
        raise UserError("Losses on extra heads are not supported. Remove them.")
    config = {k: v.text if v.HasField("text") else v.number for k, v in message.loss_fn_config_v2.items()}
    loss = TinkerLoss.of(message.loss_fn, config or dict(message.loss_fn_config))
    if not message.data:
        raise UserError("The request has no data. Give at least one datum.")
    tokens, sizes = zip(*(_unpacked_size(sent, loss) for sent in message.data[: MAX_SEQUENCES + 1]), strict=True)
    bounds.check_totals(len(message.data), sum(tokens), sum(sizes))
    data = []
    for index, sent in enumerate(message.data):
        try:
            data.append(_read_datum(sent, loss, bounds))
        except UserError as error:
            raise type(error)(f"Datum {index}: {error}") from None
    return Batch(message.model_id, message.seq_id, loss, data, message.forward_only)


def read_adam(params: object) -> OptimizerConfig:
    if not isinstance(params, types.AdamParams):
        raise UserError("Adam is the only optimizer that is supported. Pass AdamParams.")
    if 0 < params.eps < (least := torch.finfo(torch.float32).tiny):
        raise UserError(f"AdamParams: eps is {params.eps:g}, which rounds to 0. Give at least {least:.2g}.")
    try:
        return OptimizerConfig(
            lr=params.learning_rate,
            betas=(params.beta1, params.beta2),
            eps=params.eps,
            weight_decay=params.weight_decay,
            max_grad_norm=None if params.grad_clip_norm <= 0 else params.grad_clip_norm,
        )
    except ValidationError as failure:
        raise described(failure, "AdamParams", _ADAM_NAMES) from None


def described(failure: ValidationError, subject: str, names: dict[str, str] | None = None) -> UserError:
    """`names` gives the client's names for ours."""
    error = failure.errors()[0]
    place = [str(part)[:40] for part in error["loc"][:4]]
    field = (names or {}).get(place[0], ".".join(place)) if place else "its body"
    return UserError(f"{subject}: {field} is not valid. {error['msg'].removeprefix('Value error, ')}.")


def _unpacked_size(sent: pb.Datum, loss: TinkerLoss) -> tuple[int, int]:
    """Its tokens, and its `Datum.nbytes`. A sparse array may be far larger than what was sent."""
    tokens = sum(len(chunk.encoded_text.tokens) for chunk in sent.model_input) // 4
    widths = sent.loss_fn_inputs.get("target_tokens", pb.Tensor()).shape[1:2]
    return tokens, tokens * (8 + 12 * min(max([1, *widths]), MAX_CANDIDATES) + 4 * loss.is_rl)


def _read_datum(sent: pb.Datum, loss: TinkerLoss, bounds: Bounds) -> Datum:
    if any(not chunk.HasField("encoded_text") for chunk in sent.model_input):
        raise UserError(TEXT_ONLY)
    tokens = _array(b"".join(chunk.encoded_text.tokens for chunk in sent.model_input), np.int32, "model_input")
    inputs = bounds.sequence(tokens, "model_input")
    needed = ["target_tokens", *(["logprobs", "advantages"] if loss.is_rl else ["weights"])]
    if missing := [name for name in needed if name not in sent.loss_fn_inputs]:
        raise UserError(f"{loss.name} needs {', '.join(needed)} in loss_fn_inputs. Add {missing[0]}.")
    if unknown := [name for name in sent.loss_fn_inputs if name not in _INPUTS]:
        raise UserError(f"{loss.name} does not use {shown(unknown[0])}. Remove it from loss_fn_inputs.")

    used = [*needed, *(name for name in _MASKS if name in sent.loss_fn_inputs)]
    arrays = {name: _dense(sent.loss_fn_inputs[name], name, len(inputs)) for name in dict.fromkeys(used)}
    targets, coefficients = arrays["target_tokens"], arrays[needed[-1]]
    if targets.dtype.kind != "i":
        raise UserError("target_tokens holds floats. Give integers.")
    if loss.is_rl and targets.size != len(inputs):
        raise UserError(f"{loss.name} takes one target for each position. Give target_tokens one dimension.")
    for name, array in arrays.items():
        if array.shape != targets.shape:
            raise UserError(f"{name} has the shape {list(array.shape)}. Give it that of target_tokens.")
        if name not in needed and (coefficients * array != coefficients).any():
            raise UserError(f"{loss.name} would ignore {name}. Multiply it into the {needed[-1]}, and remove it.")

    def columns(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.float32)).view(len(inputs), -1)

    return Datum(
        inputs=inputs,
        targets=bounds.ids(targets.ravel(), "target_tokens").view(len(inputs), -1),
        coefficients=columns(coefficients),
        sampler_logprobs=columns(arrays["logprobs"]) if loss.is_rl else None,
        flat=targets.ndim == 1,
    )


def _dense(tensor: pb.Tensor, name: str, length: int) -> np.ndarray:
    if tensor.dtype not in _DTYPES:
        raise UserError(f"{name} has a dtype that is not supported. Send float32 or int64.")
    sparse = tensor.HasField("sparse_csr")
    values = _array(tensor.sparse_csr.values if sparse else tensor.dense, _DTYPES[tensor.dtype], name)
    shape = list(tensor.shape[:3]) or [len(values)]
    if shape[0] != length or len(shape) > 2 or not all(0 < width <= MAX_CANDIDATES for width in shape[1:]):
        raise UserError(
            f"{name} has the shape {shape}, and model_input has {length} tokens. "
            f"Give it the shape [{length}], or [{length}, K] with K up to {MAX_CANDIDATES}."
        )
    if not np.isfinite(values).all():
        raise UserError(f"{name} holds NaN or infinity. Replace it, with 0 where a position is not trained.")
    try:
        if not sparse:
            return values.reshape(shape)
        starts, columns = (
            _array(x, np.int64, name) for x in (tensor.sparse_csr.crow_indices, tensor.sparse_csr.col_indices)
        )
        if starts[0] != 0 or starts[-1] != len(values) or (starts < 0).any() or (columns < 0).any():
            raise ValueError
        dense = np.zeros(shape, values.dtype)
        dense[np.repeat(np.arange(length), np.diff(starts)), columns] = values
        return dense
    except (ValueError, IndexError):
        raise UserError(f"{name} does not hold the values that its shape {shape} calls for. Rebuild it.") from None


def _array(data: bytes, dtype: Any, name: str) -> np.ndarray:
    if len(data) % np.dtype(dtype).itemsize:
        raise UserError(f"{name} ends in the middle of a number. Send whole {np.dtype(dtype).name} values.")
    return np.frombuffer(data, dtype)
