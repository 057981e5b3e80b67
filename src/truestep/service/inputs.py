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
from truestep.models.config import PretrainedConfig
from truestep.models.language_model import LanguageModel
from truestep.models.sizes import context_length
from truestep.records import Prompt
from truestep.service.images import ImageReader, Picture, Pictured
from truestep.service.losses import TinkerLoss
from truestep.service.refusals import TooLarge
from truestep.service.settings import MAX_CANDIDATES, MAX_SEQUENCES, MEGABYTE, ServiceConfig

UNKNOWN_CHUNK = "the service takes chunks of token ids, and images that are sent whole. Send no other kind."
Chunk = np.ndarray | Picture
Read = dict[tuple[bytes | Picture, ...], Pictured]  # by their chunks, so that a group's images are read once

_DTYPES: dict[int, Any] = {pb.DTYPE_FLOAT32: np.float32, pb.DTYPE_INT64: np.int64, pb.DTYPE_INT32: np.int32}
_MASKS = ("weights", "mask")
_INPUTS = ("target_tokens", "logprobs", "advantages", *_MASKS)
_ADAM_NAMES = {"lr": "learning_rate", "betas": "beta1 or beta2", "max_grad_norm": "grad_clip_norm"}


@dataclass(frozen=True)
class Bounds:
    """What a request must keep within."""

    limits: ServiceConfig
    context: int
    sampled: int  # tokens in a prompt and its sample, whose last one is never read
    known: np.ndarray  # [V] bool
    end_ids: tuple[int, ...]
    images: ImageReader

    @classmethod
    def of(cls, model: LanguageModel, config: PretrainedConfig, limits: ServiceConfig) -> "Bounds":
        own = context_length(model.module.config) or limits.max_sequence_tokens
        known = np.ones(model.vocabulary.size, dtype=bool)
        known[list(model.vocabulary.banned)] = False
        context = min(own, limits.max_sequence_tokens)
        images = ImageReader(config, model.module.config.model_type, context, limits.max_request_bytes)
        return cls(limits, context, context + 1, known, model.vocabulary.end_ids, images)

    def sequence(self, chunks: Sequence[Chunk], name: str, read: Read) -> tuple[Prompt, Pictured | None]:
        """Also its beginning, up to the end of its last image."""
        end = max((place + 1 for place, chunk in enumerate(chunks) if isinstance(chunk, Picture)), default=0)
        pictured = self._pictured(chunks[:end], name, read) if end else None
        ids = np.concatenate([np.zeros(0, np.int64), *chunks[end:]])
        if not (length := len(ids) + (len(pictured.ids) if pictured else 0)):
            raise UserError(f"{name} is empty. Give at least one token.")
        if length > self.context:
            raise TooLarge(f"{name} has {length:,} tokens, and the limit is {self.context:,}. Shorten it.")
        text = self.ids(ids, name)
        return pictured.followed_by(text) if pictured else Prompt(text), pictured

    def _pictured(self, chunks: Sequence[Chunk], name: str, read: Read) -> Pictured:
        checked = [chunk if isinstance(chunk, Picture) else self.ids(chunk, name) for chunk in chunks]
        key = tuple(chunk if isinstance(chunk, Picture) else chunk.numpy().tobytes() for chunk in checked)
        if key not in read:
            try:
                read[key] = self.images.read(checked)
            except UserError as error:
                raise type(error)(f"{name}: {error}") from None
        return read[key]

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
    trained: Tensor  # [N] bool
    flat: bool  # the targets came as [N]
    pictured: Pictured | None = None  # its inputs up to the end of their last image

    @property
    def marked(self) -> Tensor:
        """Its inputs, as `Pictured` marks them."""
        if not self.pictured:
            return self.inputs
        return torch.cat([self.pictured.marked, self.inputs[len(self.pictured.ids) :]])

    def prompt(self, length: int) -> Prompt:
        """Its first inputs, and as many more as it takes to hold all images."""
        if not self.pictured:
            return Prompt(self.inputs[:length])
        rest = self.inputs[len(self.pictured.ids) : length]
        return self.pictured.followed_by(rest) if len(rest) else self.pictured

    @property
    def nbytes(self) -> int:
        arrays = (self.inputs, self.targets, self.coefficients, self.sampler_logprobs, self.pictured)
        return sum(array.nbytes for array in arrays if array is not None)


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
    bounds.images.check_request({chunk.image.data for sent in message.data for chunk in sent.model_input} - {b""})
    data, read = [], Read()
    for index, sent in enumerate(message.data):
        try:
            data.append(_read_datum(sent, loss, bounds, read))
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
    targets = sent.loss_fn_inputs.get("target_tokens", pb.Tensor())
    if files := sum(len(chunk.image.data) for chunk in sent.model_input):  # a datum with other targets is refused
        tokens = max(tokens, targets.shape[0] if targets.shape else len(targets.dense) // 4)
    return tokens, files + tokens * (8 + 12 * min(max([1, *targets.shape[1:2]]), MAX_CANDIDATES) + 4 * loss.is_rl)


def _read_chunk(chunk: pb.Chunk) -> Chunk:
    if chunk.HasField("encoded_text"):
        return _array(chunk.encoded_text.tokens, np.int32, "model_input")
    if not chunk.HasField("image"):
        raise UserError(UNKNOWN_CHUNK)
    return Picture(chunk.image.data, chunk.image.expected_tokens if chunk.image.HasField("expected_tokens") else None)


def _read_datum(sent: pb.Datum, loss: TinkerLoss, bounds: Bounds, read: Read) -> Datum:
    whole, pictured = bounds.sequence(list(map(_read_chunk, sent.model_input)), "model_input", read)
    inputs = whole.ids
    needed = ["target_tokens", *(["logprobs", "advantages"] if loss.is_rl else ["weights"])]
    if missing := [name for name in needed if name not in sent.loss_fn_inputs]:
        raise UserError(f"{loss.name} needs {', '.join(needed)} in loss_fn_inputs. Add {missing[0]}.")
    if unknown := [name for name in sent.loss_fn_inputs if name not in _INPUTS]:
        raise UserError(f"{loss.name} does not use {shown(unknown[0])}. Remove it from loss_fn_inputs.")

    used = [*needed, *(name for name in _MASKS if name in sent.loss_fn_inputs)]
    arrays = {name: _dense(sent.loss_fn_inputs[name], name, len(inputs)) for name in dict.fromkeys(used)}
    targets = arrays["target_tokens"]
    if targets.dtype.kind != "i":
        raise UserError("target_tokens holds floats. Give integers.")
    if loss.is_rl and targets.size != len(inputs):
        raise UserError(f"{loss.name} takes one target for each position. Give target_tokens one dimension.")
    for name, array in arrays.items():
        if array.shape != targets.shape:
            raise UserError(f"{name} has the shape {list(array.shape)}. Give it that of target_tokens.")

    def columns(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.float32)).view(len(inputs), -1)

    coefficients, logprobs = columns(arrays[needed[-1]]), columns(arrays["logprobs"]) if loss.is_rl else None
    trained = loss.reaches(coefficients, logprobs)
    for name in (name for name in arrays if name not in needed and (columns(arrays[name])[trained] != 1).any()):
        also = ", and put 0 in logprobs where it is 0" if loss.beta else ""
        raise UserError(f"{loss.name} would ignore {name}. Multiply it into the {needed[-1]}{also}, and remove it.")
    ids = bounds.ids(targets.ravel(), "target_tokens").view(len(inputs), -1)
    return Datum(inputs, ids, coefficients, logprobs, trained.any(1), targets.ndim == 1, pictured)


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
