"""A teacher on vLLM servers. They score a prompt and its completion as one prompt."""

import asyncio
import base64
import contextlib
import io
import logging
import math
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.models.ends import listed_vocabulary
from truestep.models.hub import local_copy
from truestep.models.loading import build_without_weights
from truestep.models.vocabulary import Vocabulary
from truestep.records import Group, Rollout, TeacherOutput, Transcript, regrouped
from truestep.servers.client import ServerFault
from truestep.servers.command import Command, server_commands
from truestep.servers.context import Context
from truestep.servers.pool import ServerCall, ServerPool
from truestep.servers.survey import answers, is_ours, survey, text_prompt
from truestep.system.devices import pick_device
from truestep.system.ranks import Ranks
from truestep.teachers.config import VllmTeacherConfig
from truestep.teachers.pairing import Reading

logger = logging.getLogger(__name__)


_LEAST_TAIL = 1e-7  # what is left of 1 after fp32 probabilities is rounding below this

_SPECIAL_IDS = 16  # the most that a teacher is asked about, beside its top k

_Token = tuple[float, list[int], list[float], float]  # one token's part of each field of a `TeacherOutput`


class VllmTeacher:
    """A server normalises over all rows of its head, so ids that cannot be drawn are taken out again here."""

    def __init__(
        self, pool: ServerPool, renderer: Renderer, config: VllmTeacherConfig, vocabulary: Vocabulary, read: Reading
    ) -> None:
        self._as_it_reads = read
        self._pool, self._renderer, self._config, self._vocabulary = pool, renderer, config, vocabulary
        self._pooled = vocabulary.end_ids[1:] if vocabulary.pools_ends else ()
        self._special = [*(vocabulary.end_ids if self._pooled else ()), *vocabulary.banned][:_SPECIAL_IDS]
        self._banned = frozenset(vocabulary.banned)
        self._outcomes = vocabulary.size - len(vocabulary.banned) - len(self._pooled)
        self._top_k = min(config.top_k, self._outcomes)

    def score(self, groups: Sequence[Group]) -> list[list[TeacherOutput]]:
        calls = self._pool.ranks.locally(lambda: [call for group in groups for call in self._calls(group)])
        return regrouped(self._pool.results(self._pool.post(calls)), groups)

    async def ask(self, sequences: Sequence[tuple[Context, Transcript]], url: str) -> TeacherOutput:
        """For one rollout. Each of its transcripts comes with the context of its prompt."""
        tokens = [token for prompt, transcript in sequences for token in await self._ask(prompt, transcript, url)]
        own, top_ids, top_logprobs, tail = (torch.from_numpy(np.array(values)) for values in zip(*tokens, strict=True))
        return TeacherOutput(own, top_ids, top_logprobs, tail)

    def _calls(self, group: Group) -> list[ServerCall]:
        context = cache(partial(Context.of, tokenizer=self._renderer.tokenizer))
        read = self._as_it_reads(group)
        return [partial(self.ask, [(context(one.prompt), one) for one in rollout.transcripts]) for rollout in read]

    async def _ask(self, prompt: Context, transcript: Transcript, url: str) -> list[_Token]:
        context, places = prompt.followed_by(transcript.ids.tolist()), transcript.places.tolist()
        ids = context.expanded[places[0] :]
        parameters: dict[str, Any] = {"temperature": 1.0, "top_k": 1, "max_tokens": 1, "detokenize": False}
        parameters["prompt_logprobs"] = min(self._top_k + len(self._special), self._vocabulary.size)
        parameters["prompt_logprob_start"] = places[0] - 1
        if self._special:
            parameters["prompt_logprob_token_ids"] = [self._special] * len(ids)
        reply = await self._pool.client.generate(url, await context.body() | {"sampling_params": parameters})
        context.check_expansion(reply, "teacher", url)
        try:
            return await asyncio.to_thread(self._read, reply, ids, [place - places[0] for place in places])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ServerFault(f"sent scores that cannot be read ({error!r})") from error

    def _read(self, reply: dict[str, Any], ids: list[int], sampled: list[int]) -> list[_Token]:
        rows = [{int(i): entry["logprob"] for i, entry in row.items()} for row in reply["prompt_logprobs"][-len(ids) :]]
        if encoded := reply.get("prompt_token_id_logprobs"):  # an old server has only what is in its top k
            for row, values in zip(rows, np.load(io.BytesIO(base64.b64decode(encoded))).tolist(), strict=True):
                row.update(zip(self._special, values, strict=True))
        return [self._token(rows[at], ids[at]) for at in sampled]

    def _token(self, known: dict[int, float], token: int) -> _Token:
        if not sum(map(math.exp, known.values())) < 1.01:
            raise ValueError("they are no log-probs; start it with --logprobs-mode raw_logprobs")
        outside = [i for i in known if i >= self._vocabulary.size or i in self._banned]
        shift = math.log(max(1 - sum(math.exp(known.pop(i)) for i in outside), _LEAST_TAIL))
        if ends := [known.pop(i) for i in self._vocabulary.end_ids if self._pooled and i in known]:
            known[self._vocabulary.end_ids[0]] = float(np.logaddexp.reduce(ends))
        own = known[self._vocabulary.end_ids[0] if token in self._pooled else token] - shift
        ids = sorted(known, key=known.__getitem__, reverse=True)[: self._top_k]
        logprobs = [known[i] - shift for i in ids]
        tail = max(1 - math.fsum(map(math.exp, logprobs)), _LEAST_TAIL)
        if missing := self._top_k - len(ids):  # padding rows took their places, so each gets the tail's mean
            unused = (
                i for i in range(self._vocabulary.size) if not (i in known or i in self._banned or i in self._pooled)
            )
            mean = tail / (self._outcomes - len(ids))
            ids, logprobs = ids + [next(unused) for _ in range(missing)], logprobs + [math.log(mean)] * missing
            tail = max(tail - missing * mean, _LEAST_TAIL)
        return own, ids, logprobs, math.log(tail)


def read_vocabulary(config: VllmTeacherConfig, tokenizer: Any) -> Vocabulary:
    return listed_vocabulary(build_without_weights(config, "teacher"), tokenizer, config)


def teacher_commands(config: VllmTeacherConfig) -> list[Command]:
    words = ["--max-model-len=auto", f"--max-logprobs={config.top_k + _SPECIAL_IDS}"]
    return server_commands("teacher", config, config, pick_device(config.device, "teacher.device"), Command({}, words))


def start_teacher(
    config: VllmTeacherConfig,
    renderer: Renderer,
    vocabulary: Vocabulary,
    read: Reading,
    ranks: Ranks,
    logs: Path,
    closing: contextlib.ExitStack,
) -> VllmTeacher:
    ranks.locally(
        lambda: local_copy(config, weights=not (config.urls or config.nodes))
    )  # each node's servers load from its cache
    pool = ServerPool(config, "teacher", list if config.urls else partial(teacher_commands, config), logs, ranks)
    closing.callback(pool.close)
    pool.start()
    teacher, text = VllmTeacher(pool, renderer, config, vocabulary, read), text_prompt(renderer.tokenizer)
    ids = text.ids.tolist()
    for url, info in survey(pool, ids).items():
        if is_ours(info):
            pool.fail(UserError(f"teacher.url: {url} has been sent a student's weights. Start it afresh."))
        if Path(info.model).name not in (Path(config.path).name, config.revision):
            logger.warning(f"teacher.path is {config.path}, but the server at {url} was started with {info.model}.")
    (transcript,) = Rollout(text, text.ids[-2:]).transcripts
    answers(pool, partial(teacher.ask, [(Context.of(text, renderer.tokenizer), transcript)]))
    return teacher
