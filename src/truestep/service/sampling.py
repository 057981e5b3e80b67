"""Checks a sampling request, draws its completions, and computes its prompt's log-probs."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import ValidationError
from tinker import types
from tinker.proto import tinker_public_pb2 as pb
from torch import Tensor

from truestep.config import Sampling
from truestep.errors import Diverged, UserError
from truestep.models.language_model import LanguageModel
from truestep.models.logprobs import top_k_logprobs
from truestep.models.packing import hidden_states
from truestep.models.vocabulary import IMPOSSIBLE
from truestep.records import Prompt, Request, Rollout, flat
from truestep.service.adapters import AdapterSlot
from truestep.service.inputs import TEXT_ONLY, Bounds, described
from truestep.service.refusals import TooLarge
from truestep.service.replay import ReplayMemory
from truestep.service.settings import MAX_CANDIDATES

_EMPTY_CELL = -99999.0  # with the id 0, the protocol's mark for no entry
_MAX_STOPS = _MAX_STOP_LENGTH = 256
_UNSUPPORTED = ("target_prompt_logprobs", "prompt_alt_tokens_k", "record_stability_info")


@dataclass(frozen=True)
class SampleRequest:
    rollouts: Request
    sampling: Sampling
    ignores_ends: bool
    prompt_logprobs: int | None  # for how many of the prompt's last tokens
    prompt_top_k: int
    sample_top_k: int

    @property
    def new_tokens(self) -> int:
        return self.rollouts.samples * self.sampling.max_new_tokens

    @property
    def nbytes(self) -> int:
        """Of the prompt, and of the longest result: an id and a log-prob for each token and each top-k entry."""
        return 8 * (len(self.rollouts.prompt.ids) * (1 + self.prompt_top_k) + self.new_tokens * (1 + self.sample_top_k))


def read_sample_request(sent: types.SampleRequest, bounds: Bounds) -> SampleRequest:
    if unsupported := [name for name in _UNSUPPORTED if getattr(sent, name)]:
        raise UserError(f"{unsupported[0]} is not supported. Remove it.")
    if not all(isinstance(chunk, types.EncodedTextChunk) for chunk in sent.prompt.chunks):
        raise UserError(f"The prompt: {TEXT_ONLY}")
    prompt = bounds.sequence(np.array(sent.prompt.to_ints()), "The prompt")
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
    request = SampleRequest(
        rollouts=Request(Prompt(prompt), sent.num_samples, (seed,)),
        sampling=_read_sampling(params, len(prompt), sent.num_samples, bounds),
        ignores_ends=params.stop is not None and len(params.stop) == 0,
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


def sample(slot: AdapterSlot, requests: Sequence[SampleRequest], memory: ReplayMemory | None) -> list[bytes]:
    """The requests agree in `sampling` and `ignores_ends`."""
    model, sampling, vocabulary = slot.model, requests[0].sampling, slot.model.vocabulary
    model.vocabulary = replace(vocabulary, end_ids=()) if requests[0].ignores_ends else vocabulary
    try:
        groups = slot.sampler.collect(slot.sampler.submit([request.rollouts for request in requests], sampling))
    except Diverged:
        raise UserError(
            "The logits are not finite. Raise a tiny temperature; if training diverged, resume from a checkpoint "
            "with a lower learning_rate."
        ) from None
    finally:
        model.vocabulary = vocabulary
    temperature = sampling.temperature or 1.0
    responses = [_response(model, request, group, temperature) for request, group in zip(requests, groups, strict=True)]
    if memory is not None:
        for rollout in flat(groups):
            memory.remember(rollout, temperature)
    return responses


def _read_sampling(params: types.SamplingParams, prompt_tokens: int, samples: int, bounds: Bounds) -> Sampling:
    room = bounds.context + 1 - prompt_tokens  # the last token that is drawn is never read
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


def _response(model: LanguageModel, request: SampleRequest, group: Sequence[Rollout], temperature: float) -> bytes:
    response = pb.SampleResponse()
    for rollout in group:
        sequence = response.sequences.add(
            stop_reason=pb.STOP_REASON_STOP if rollout.finish_reason == "stop" else pb.STOP_REASON_LENGTH,
            tokens=_packed(rollout.ids.int()),
            logprobs=_packed(rollout.logprobs.float()),
        )
        if request.sample_top_k:
            computed = _recompute(model, rollout, temperature, request.sample_top_k)
            sequence.topk_sampled_logprobs.CopyFrom(_top_k(computed, skipped=0))
    if request.prompt_logprobs is not None:
        ids = request.rollouts.prompt.ids
        skipped = len(ids) - request.prompt_logprobs
        computed = _recompute(model, Rollout(Prompt(ids[:skipped]), ids[skipped:]), 1.0, request.prompt_top_k)
        response.prompt_logprobs = _packed(F.pad(computed["logprobs"].float(), (skipped, 0), value=torch.nan))
        if request.prompt_top_k:
            response.topk_prompt_logprobs.CopyFrom(_top_k(computed, skipped))
    return response.SerializeToString()


@torch.no_grad()
def _recompute(model: LanguageModel, rollout: Rollout, temperature: float, k: int) -> dict[str, Tensor]:
    if not len(rollout.ids):
        nothing = torch.zeros(0, min(k, model.vocabulary.size))
        return {"logprobs": torch.zeros(0), "top_ids": nothing, "top_logprobs": nothing}
    return top_k_logprobs(model, hidden_states(model, [rollout]), rollout.ids, temperature, k, rollout.support)


def _top_k(computed: dict[str, Tensor], skipped: int) -> pb.TopkLogprobs:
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
