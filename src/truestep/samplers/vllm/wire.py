"""What is sent to `/inference/v1/generate`, and what is made of its replies. The server ignores keys that it lacks."""

import base64
import copy
import io
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from truestep.config import Sampling
from truestep.models.routing import Routers
from truestep.models.vocabulary import Vocabulary
from truestep.records import Rollout, Routes, Support
from truestep.samplers.spread import NO_PROMPT
from truestep.servers.client import ServerFault

_BAN = -100  # the lowest bias that vLLM takes
_MOST_BIASES = 1024
_FINAL_ONLY = 2  # else vLLM 0.23 leaves out the samples that ended before the last


class VllmCodec:
    """Says our sampling in vLLM's terms, for one model."""

    def __init__(self, vocabulary: Vocabulary, head_rows: int, routers: Routers | None = None) -> None:
        self._end_ids, self._head_rows, self._routers = vocabulary.end_ids, head_rows, routers
        banned = [*vocabulary.banned, *range(vocabulary.size, head_rows)]
        self._biases = dict.fromkeys(map(str, banned[:_MOST_BIASES]), _BAN)
        self._allowed = np.ones(head_rows, dtype=bool)
        self._allowed[banned] = False

    def ending_at(self, end_ids: Sequence[int]) -> "VllmCodec":
        other = copy.copy(self)
        other._end_ids = tuple(end_ids)
        return other

    def parameters(self, sampling: Sampling, has_masks: bool) -> dict[str, Any]:
        """All that a server's defaults could otherwise decide. With masks, it needs a temperature and a top-k."""
        shape = {"temperature": sampling.temperature, "top_k": min(sampling.top_k, self._head_rows)}
        shape |= {"top_p": sampling.top_p, "min_p": sampling.min_p}
        if has_masks and not sampling.temperature:
            shape = {"temperature": 1.0, "top_k": 1, "top_p": 1.0, "min_p": 0.0}
        elif has_masks and not sampling.top_k:
            shape["top_k"] = self._head_rows
        return shape | {
            "max_tokens": sampling.max_new_tokens,
            "logprobs": 0,
            "output_kind": _FINAL_ONLY,
            "logit_bias": self._biases or None,
            "ignore_eos": True,
            "stop_token_ids": sorted({*self._end_ids, *sampling.stop_ids}),
            "stop": sampling.stop,
            "detokenize": bool(sampling.stop),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }

    def read(
        self, reply: Any, samples: int, sampling: Sampling, version: int, may_abort: bool = False
    ) -> list[Rollout]:
        try:
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            if len(choices) != samples:
                raise ServerFault(f"sent {len(choices)} samples in place of {samples}")
            return [self._read_choice(choice, sampling, version, may_abort) for choice in choices]
        except (LookupError, TypeError, ValueError) as error:
            raise ServerFault(f"sent a reply that cannot be read ({error!r})") from error

    def with_routes(self, drawn: list[Rollout], reply: Any, prompt_tokens: int) -> list[Rollout]:
        """Each choice repeats the prompt's. They differ only where the server computed the prompt twice."""
        if not self._routers:
            return drawn
        prompts: dict[bytes, Routes] = {}
        rollouts = []
        for rollout, choice in zip(drawn, sorted(reply["choices"], key=lambda choice: choice["index"]), strict=True):
            whole = _read_routes(choice.get("routed_experts"), prompt_tokens + len(rollout.ids) - 1, self._routers)
            of_prompt = prompts.setdefault(
                whole[:prompt_tokens].numpy().tobytes(), Routes(whole[:prompt_tokens].clone())
            )
            rollouts.append(replace(rollout, routes=Routes(whole[prompt_tokens:].clone(), of_prompt)))
        return rollouts

    def _read_choice(self, choice: dict[str, Any], sampling: Sampling, version: int, may_abort: bool) -> Rollout:
        ids, reason = np.array(choice["token_ids"], dtype=np.int64), choice["finish_reason"]
        if reason == "abort" and may_abort:
            reason = "length"
        elif reason not in ("stop", "length") or (reason == "length" and len(ids) != sampling.max_new_tokens):
            raise ServerFault(f"broke off a completion ({reason}, after {len(ids)} tokens)")
        logprobs = np.array([entry["logprob"] for entry in choice["logprobs"]["content"]], dtype=np.float64)
        if not len(ids) or len(logprobs) != len(ids) or not np.isfinite(logprobs).all():
            raise ServerFault("sent a completion without a finite log-prob for each token")
        if not self._allowed[ids].all():
            raise ServerFault(f"drew id {ids[~self._allowed[ids]][0]}, which is no token of a completion")
        if not sampling.temperature:
            logprobs, masks = np.zeros(len(ids)), ids[:, None].tolist()
        else:
            masks = choice.get("sampling_mask") if sampling.truncates else None
        support = None if masks is None else Support(*map(torch.from_numpy, self._support(masks, ids)))
        return Rollout(NO_PROMPT, torch.from_numpy(ids), torch.from_numpy(logprobs), support, reason, version)

    def _support(self, masks: list[list[int]], ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        members = np.fromiter(chain.from_iterable(masks), dtype=np.int32)
        owners = np.repeat(np.arange(len(masks)), list(map(len, masks)))
        if len(masks) != len(ids) or np.count_nonzero(members == ids[owners]) != len(ids):
            raise ServerFault("sent sampling masks that do not hold the tokens drawn from them")
        kept = self._allowed[members]  # a banned id's logit is low but finite, so a wide mask lists it
        return members[kept], np.concatenate([[0], np.bincount(owners[kept], minlength=len(ids)).cumsum()])


def _read_routes(encoded: Any, tokens: int, routers: Routers) -> torch.Tensor:
    """[tokens, L, K]. The server has a row for dense layers too."""
    try:
        routes = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)[:tokens, routers.layers, :]
    except (LookupError, TypeError, ValueError, EOFError) as error:
        raise ServerFault(f"sent no routes that can be read ({error!r})") from error
    if routes.shape != (tokens, len(routers.layers), routers.top_k):
        raise ServerFault(f"sent routes of the shape {routes.shape} for {tokens} tokens")
    if routes.min() < 0 or routes.max() >= routers.experts or not np.diff(np.sort(routes), axis=2).all():
        raise ServerFault(f"sent routes that are not {routers.top_k} of the model's {routers.experts} experts")
    return torch.from_numpy(routes.astype(np.int16)).to(routers.dtype)


def seed_of(seed: tuple[int, ...]) -> int:
    """A server gives sample i this plus i, so the seeds of requests must lie far apart."""
    return int(np.random.default_rng([len(seed), *seed]).integers(2**62))
