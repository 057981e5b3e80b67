"""In a worker: runs verifiers' episodes against the run's endpoint."""

import asyncio
import json
import os
import uuid
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import httpx

from truestep.environments.verifiers.config import VerifiersConfig
from truestep.environments.verifiers.tasks import COLUMN, load_environment

_LIMITS = ("max_turns_exceeded", "max_tokens_exceeded")


class VerifiersAgent:
    def __init__(self, config: VerifiersConfig) -> None:
        self._config = config
        self._serving: _Serving | None = None

    async def __call__(self, row: Mapping[str, Any], base_url: str, api_key: str) -> float:
        self._serving = self._serving or _Serving(load_environment(self._config), base_url)
        return await self._serving.play(row[COLUMN], api_key)

    async def aclose(self) -> None:
        serving, self._serving = self._serving, None
        if serving:
            await serving.close()


def as_agent(config: VerifiersConfig) -> VerifiersAgent:
    load_environment(config)  # so that what is refused is refused at the start
    return VerifiersAgent(config)


class _Serving:
    """An environment with its shared servers, which one task enters and leaves."""

    def __init__(self, env: Any, base_url: str) -> None:
        from truestep.environments.verifiers.local import own_clients

        self._env, self._base_url, self._own_clients = env, base_url, own_clients
        self._traces: dict[str, Any] = {}  # under way, by the id that their requests bear
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        hooks = {"response": [self._stop_at_a_limit]}
        own_clients[base_url] = httpx.AsyncClient(timeout=None, trust_env=False, limits=limits, event_hooks=hooks)
        self._is_up, self._is_over = asyncio.get_running_loop().create_future(), asyncio.Event()
        self._task = asyncio.create_task(self._serve())

    async def play(self, task_data: str, api_key: str) -> float:
        import verifiers.v1 as vf

        await asyncio.wait([self._is_up, self._task], return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()
        kind = type(self._env.taskset).task_type()
        task = kind(kind.data_type().model_validate(json.loads(task_data)), self._env.config.taskset.task)
        variable, mine = f"TRUESTEP_API_KEY_{uuid.uuid4().hex}", []  # by that name, its programs do not inherit it

        def note(trace: Any) -> None:
            mine.append(trace.id)
            self._traces[trace.id] = trace

        client = vf.EvalClientConfig(base_url=self._base_url, api_key_var=variable)
        os.environ[variable] = api_key
        try:
            return _reward(await self._env.run_episode(task, vf.ModelContext("policy", client), on_trace=note), client)
        finally:
            del os.environ[variable]
            for key in mine:
                del self._traces[key]

    async def close(self) -> None:
        self._is_over.set()
        await asyncio.wait([self._task])
        await self._own_clients.pop(self._base_url).aclose()

    async def _serve(self) -> None:
        async with self._env.serving():
            self._is_up.set_result(None)
            await self._is_over.wait()

    async def _stop_at_a_limit(self, response: httpx.Response) -> None:
        """verifiers scores a trace that was stopped, and none whose model answered with an error."""
        trace = self._traces.get(response.request.headers.get("X-Session-ID", ""))
        if trace and response.is_client_error:
            await response.aread()
            if (code := response.json()["error"].get("code")) in _LIMITS:
                trace.stop(code)


def _reward(episode: Any, client: Any) -> float:
    """Of several runs of the model's role, the mean."""
    if not episode.ok:
        errors = [*(trace.last_error for trace in episode.traces if not trace.ok), episode.last_error]
        error = next(filter(None, errors))
        failure = RuntimeError(f"{error.type}: {error.message}")
        failure.add_note(error.traceback or "")
        raise failure
    ours = [trace for trace in episode.traces if trace.agent.config.client == client]
    if not (ours and all(trace.agent.trainable for trace in ours)):
        raise RuntimeError("the model has no role that is to be trained. Take the `client` from the one that is")
    for trace in ours:
        if None in trace.rewards.values() or (trace.is_timeout and not trace.rewards):
            raise RuntimeError(f"verifiers left the episode unscored ({trace.stop_condition})")
    return fmean(trace.reward for trace in ours)
