"""In a worker: the agent's calls, each sync one on a thread of its own, so that any number wait for the model."""

import asyncio
import ctypes
import inspect
import math
import numbers
import reprlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from truestep.environments.host import Host, Work
from truestep.records import Observation
from truestep.rewards.calls import ending_forks
from truestep.rewards.results import WrongResult
from truestep.system.safe_json import native

_tasks: dict[str, asyncio.Task[Any]] = {}  # by key


def run_agent(host: Host, row: dict[str, Any], base_url: str, key: str) -> Work:
    """Its result is the episode's own reward, or None."""

    async def run() -> Any:
        task = asyncio.current_task()
        assert host.agent and task
        _tasks[key] = task
        try:
            result = await _on_a_thread(partial(host.agent, row, base_url, key))
            return await result if inspect.isawaitable(result) else result
        finally:
            del _tasks[key]

    return Work(run, _reward)


def stop_agent(_: Host, key: str) -> Work:
    """It ends when the agent has, so it times out on one that cannot be stopped."""

    async def stop() -> None:
        if task := _tasks.get(key):
            task.cancel()
            await asyncio.wait([task])

    return Work(stop, bool)


async def _on_a_thread(call: Callable[[], Any]) -> Any:
    ended: Future[tuple[Any, BaseException | None]] = Future()  # asyncio's futures take only some exceptions

    def run() -> None:
        try:
            with ending_forks():
                result = call()
            ended.set_result((result, None))
        except BaseException as error:
            if not ended.done():
                ended.set_result((None, error))

    thread = threading.Thread(target=run, name="truestep-agent", daemon=True)
    thread.start()
    waiting = asyncio.wrap_future(ended)
    try:
        result, error = await asyncio.shield(waiting)
    except asyncio.CancelledError:
        if not ended.done():  # it takes effect when the thread next runs Python
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
        await asyncio.shield(waiting)
        raise
    if error:
        raise error
    return result


def _reward(result: Any) -> float | None:
    remedy = "Return a finite number, or None"
    if _hides_a_reward(result):
        raise WrongResult(f"returned {reprlib.repr(result)}. Return the reward alone, as a number")
    is_meant = isinstance(result, Observation) and result.reward is not None
    reward = native(result.reward if is_meant else result)
    if not (is_meant or isinstance(reward, numbers.Real)):
        return None
    if not (isinstance(reward, numbers.Real) and math.isfinite(reward)):
        raise WrongResult(f"gave {reprlib.repr(reward)} as a reward. {remedy}")
    return float(reward)


def _hides_a_reward(result: Any) -> bool:
    """If it were ignored, every episode would earn 0."""
    if isinstance(result, Mapping):
        return "reward" in result
    if type(result) is tuple:
        return any(isinstance(native(item), numbers.Real) for item in result)
    return not isinstance(result, Observation) and isinstance(native(getattr(result, "reward", None)), numbers.Real)
