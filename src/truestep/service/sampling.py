"""Checks a sampling request, computes the log-probs that it asks for, and writes its response."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import ValidationError
from tinker import types
from tinker.proto import tinker_public_pb2 as pb
from torch import Tensor

from truestep.config import Sampling
from truestep.errors import UserError
from truestep.models.language_model import LanguageModel
from truestep.models.logprobs import top_k_logprobs
from truestep.models.packing import hidden_states
from truestep.models.vocabulary import IMPOSSIBLE
from truestep.records import Group, Rollout
from truestep.samplers.mixed import OwnRequest
from truestep.service.images import Picture, Pictured, Within, marked_ids
from truestep.service.inputs import UNKNOWN_CHUNK, Bounds, Chunk, described
from truestep.service.refusals import TooLarge
from truestep.service.settings import MAX_CANDIDATES

Scores = dict[str, Tensor]  # as `top_k_logprobs` gives them

NOT_FINITE = (
    "The logits are not finite. Raise a tiny temperature; if training diverged, resume from a checkpoint with a lower "
    "learning_rate."
)
_EMPTY_CELL = -99999.0  # with the id 0, the protocol's mark for no entry
_MAX_STOPS = _MAX_STOP_LENGTH = 256
_UNSUPPORTED = ("target_prompt_logprobs", "prompt_alt_tokens_k", "record_stability_info")


@dataclass(frozen=True)
class SampleRequest:
    own: OwnRequest
    is_seeded: bool
    prompt_logprobs: int | None  # for how many of the prompt's last tokens
    prompt_top_k: int
    sample_top_k: int

    @property
    def new_tokens(self) -> int:
        return self.own.samples * self.own.sampling.max_new_tokens

    @property
    def nbytes(self) -> int:
        """Of the prompt, and of the longest result: an id and a log-prob for each token and each top-k entry."""
        prompt = self.own.prompt
        files = prompt.nbytes if isinstance(prompt, Pictured) else 0
        return files + 8 * (len(prompt.ids) * (1 + self.prompt_top_k) + self.new_tokens * (1 + self.sample_top_k))

    @property
    def temperature(self) -> float:
        """That of its log-probs."""
        return self.own.sampling.temperature or 1.0

    @property
    def only_scores(self) -> bool:
        return self.prompt_logprobs is not None and self.own.sampling.max_new_tokens == 1

    @property
    def skipped(self) -> int:
        """How many of the prompt's first tokens get no log-prob."""
        return len(self.own.prompt.ids) - (self.prompt_logprobs or 0)

    @property
    def scored_ids(self) -> Tensor:
        return self.own.prompt.ids[self.skipped :]

    def scored(self, ids: Tensor) -> Rollout:
        """`ids` begin with `scored_ids`."""
        return Within(self.own.prompt, ids, first=self.skipped)


def read_sample_request(sent: types.SampleRequest, bounds: Bounds) -> SampleRequest:
    if unsupported := [name for name in _UNSUPPORTED if getattr(sent, name)]:
        raise UserError(f"{unsupported[0]} is not supported. Remove it.")
    whole, _ = bounds.sequence(list(map(_read_chunk, sent.prompt.chunks)), "The prompt", {})
    prompt = whole.ids
    if sent.num_samples < 1:
        raise UserError(f"num_samples is {sent.num_samples}. Ask for at least 1.")
    for name in ("topk_prompt_logprobs", "topk_sample_logprobs"):
        if not 0 <= getattr(sent, name) <= MAX_CANDIDATES:
            raise UserError(f"{name} is {getattr(sent, name)}. Keep it between 0 and {MAX_CANDIDATES}.")
    last = sent.prompt_logprobs_last_n
    if last is not None and not 0 < last < len(prompt):
        raise UserError(f"prompt_logprobs_last_n is {last}. Keep it between 1 and {len(prompt) - 1}.")

    params = sent.sampling_params
    seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
    sampling = _read_sampling(params, len(prompt), sent.num_samples, bounds)
    end_ids = () if params.stop is not None and len(params.stop) == 0 else bounds.end_ids
    request = SampleRequest(
        own=OwnRequest(whole, sent.num_samples, (seed,), sampling, end_ids),
        is_seeded=params.seed is not None,
        prompt_logprobs=(last or len(prompt) - 1) if sent.prompt_logprobs or sent.topk_prompt_logprobs else None,
        prompt_top_k=sent.topk_prompt_logprobs,
        sample_top_k=sent.topk_sample_logprobs,
    )
    bounds.check_totals(sent.num_samples, len(prompt) + request.new_tokens, request.nbytes)
    if request.new_tokens > (most := bounds.limits.max_sampled_tokens):
        raise TooLarge(
            f"num_samples x max_tokens is more than {most:,} (service.max_sampled_tokens). Split it into several "
            f"calls, or start the service with at least service.max_sampled_tokens={request.new_tokens}."
        )
    return request


@torch.no_grad()
def states_of(model: LanguageModel, rollout: Rollout) -> Tensor:
    return hidden_states(model, [rollout])


@torch.no_grad()
def prompt_scores(model: LanguageModel, request: SampleRequest, hidden: Tensor | None = None) -> Scores | None:
    """`hidden` are the states that predict the `scored_ids`, where those are at hand."""
    if request.prompt_logprobs is None:
        return None
    if not len(ids := request.scored_ids):
        nothing = torch.zeros(0, min(request.prompt_top_k, model.vocabulary.size))
        return {"logprobs": torch.zeros(0), "top_ids": nothing, "top_logprobs": nothing}
    hidden = states_of(model, request.scored(ids)) if hidden is None else hidden
    return top_k_logprobs(model, hidden, ids, 1.0, request.prompt_top_k)


@torch.no_grad()
def sample_scores(model: LanguageModel, request: SampleRequest, group: Group) -> list[Scores]:
    return [
        top_k_logprobs(model, states_of(model, one), one.ids, request.temperature, request.sample_top_k, one.support)
        for one in (group if request.sample_top_k else ())
    ]


def response(request: SampleRequest, group: Group, of_prompt: Scores | None, of_samples: Sequence[Scores]) -> bytes:
    reply = pb.SampleResponse()
    for rollout in group:
        reply.sequences.add(
            stop_reason=pb.STOP_REASON_STOP if rollout.finish_reason == "stop" else pb.STOP_REASON_LENGTH,
            tokens=_packed(rollout.ids.int()),
            logprobs=_packed(rollout.logprobs.float()),
        )
    for sequence, scores in zip(reply.sequences, of_samples, strict=False):
        sequence.topk_sampled_logprobs.CopyFrom(_top_k(scores, skipped=0))
    if of_prompt:
        is_image = marked_ids(request.own.prompt)[request.skipped :] < 0
        logprobs = of_prompt["logprobs"].float().cpu().masked_fill(is_image, 0)
        reply.prompt_logprobs = _packed(F.pad(logprobs, (request.skipped, 0), value=torch.nan))
        if request.prompt_top_k:
            reply.topk_prompt_logprobs.CopyFrom(_top_k(of_prompt, request.skipped))
    return reply.SerializeToString()


def _read_chunk(chunk: types.ModelInputChunk) -> Chunk:
    if isinstance(chunk, types.ImageChunk):
        return Picture(chunk.data, chunk.expected_tokens)
    if not isinstance(chunk, types.EncodedTextChunk):
        raise UserError(f"The prompt: {UNKNOWN_CHUNK}")
    return np.array(chunk.tokens) if len(chunk.tokens) else np.zeros(0, np.int64)


def _read_sampling(params: types.SamplingParams, prompt_tokens: int, samples: int, bounds: Bounds) -> Sampling:
    room = bounds.sampled - prompt_tokens
    if params.max_tokens is not None and params.max_tokens > room:
        raise TooLarge(
            f"The prompt's {prompt_tokens:,} tokens and max_tokens {params.max_tokens:,} pass the limit of "
            f"{bounds.context:,} for a sequence. Lower max_tokens."
        )
    in_all = min(bounds.limits.max_sampled_tokens, bounds.limits.max_request_tokens - prompt_tokens)
    most = max(1, min(room, in_all // samples))
    stops = [params.stop] if isinstance(params.stop, str) else list(params.stop or ())
    strings, ids = [stop for stop in stops if isinstance(stop, str)], [stop for stop in stops if isinstance(stop, int)]
    if len(stops) > _MAX_STOPS or any(len(string) > _MAX_STOP_LENGTH for string in strings):
        raise TooLarge(f"stop may have {_MAX_STOPS} entries, of up to {_MAX_STOP_LENGTH} characters. Shorten it.")
    try:
        return Sampling(
            max_new_tokens=most if params.max_tokens is None else params.max_tokens,
            temperature=params.temperature,
            top_k=min(params.top_k, len(bounds.known)),
            top_p=params.top_p,
            stop=strings,
            stop_ids=bounds.ids(np.array(ids), "stop").tolist(),
        )
    except ValidationError as failure:
        raise described(failure, "SamplingParams", {"max_new_tokens": "max_tokens"}) from None


def _top_k(computed: Scores, skipped: int) -> pb.TopkLogprobs:
    ids = F.pad(computed["top_ids"].int(), (0, 0, skipped, 0))
    logprobs = F.pad(computed["top_logprobs"].float(), (0, 0, skipped, 0), value=IMPOSSIBLE)
    empty = logprobs < IMPOSSIBLE / 2
    return pb.TopkLogprobs(
        token_ids=_packed(ids.masked_fill(empty, 0)),
        logprobs=_packed(logprobs.masked_fill(empty, _EMPTY_CELL)),
        length=len(ids),
        k=ids.shape[1],
    )


def _packed(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
