"""What each server is found to be like, before its first real request."""

import contextlib
import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from truestep.errors import UserError
from truestep.records import Prompt
from truestep.servers.client import Client, Refused, ServerFault
from truestep.servers.pool import Fault, ServerCall, ServerPool

TEXT = "Some odd words: plum,"


@dataclass(frozen=True)
class ServerInfo:
    """Of one server."""

    model: str  # as it was named to the server
    label: str | None
    context: int
    has_masks: bool
    has_raw_logprobs: bool
    has_routes: bool


def survey(pool: ServerPool, ids: list[int]) -> dict[str, ServerInfo]:
    return dict(answers(pool, partial(_server_info, pool.client, ids)))


def answers(pool: ServerPool, call: ServerCall) -> list[tuple[str, Any]]:
    """At the start, a fault is a wrong set-up more often than bad luck."""
    answered = pool.ask_each(call)
    for _, answer in answered:
        if isinstance(answer, Fault):
            pool.fail(UserError(f"{answer} when it was first tried. Look at its log, and start it afresh."))
    return answered


def is_ours(info: ServerInfo, prefix: str = "truestep-") -> bool:
    return (info.label or "").startswith(prefix)


def text_prompt(tokenizer: Any) -> Prompt:
    return Prompt(torch.tensor(tokenizer(TEXT)["input_ids"]), TEXT)


async def get_label(client: Client, url: str) -> str | None:
    with contextlib.suppress(Refused):
        return (await client.get(url, "/weight_info")).get("weight_version")
    return None


async def _server_info(client: Client, ids: list[int], url: str) -> ServerInfo:
    """With one id to draw from, processed log-probs are 0, but for a rare tie."""
    parameters = {"temperature": 1.0, "top_k": 1, "max_tokens": 7, "ignore_eos": True, "logprobs": 0}
    try:
        card = (await client.get(url, "/v1/models"))["data"][0]
        (choice,) = (await client.generate(url, {"token_ids": ids, "sampling_params": parameters}))["choices"]
        is_raw = statistics.median(abs(entry["logprob"]) for entry in choice["logprobs"]["content"]) > 1e-6
        model, context = card.get("root") or card["id"], card["max_model_len"]
    except (LookupError, TypeError, ValueError) as error:
        raise ServerFault(f"does not answer as vLLM does ({error!r})") from error
    has_masks, has_routes = (choice.get(name) is not None for name in ("sampling_mask", "routed_experts"))
    return ServerInfo(model, await get_label(client, url), context, has_masks, is_raw, has_routes)
