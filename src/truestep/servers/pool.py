"""The servers that a run's ranks use: who looks after them, how calls are dealt out, and what follows a fault.

Servers at `url`, on nodes of their own or across nodes serve all ranks, and rank 0 owns them. The others serve their
node, whose first rank owns them.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from truestep.errors import RunFailed, UserError
from truestep.servers.client import Client, Refused, ServerFault
from truestep.servers.config import ServerConfig
from truestep.servers.processes import ServerProcess
from truestep.servers.remote import Commands, RemoteServer, hosts_on_ray, remote_servers
from truestep.system.ranks import Ranks
from truestep.system.signals import result_of, wait_for_all

logger = logging.getLogger(__name__)

ATTEMPTS = 3
_SECONDS_BETWEEN_POLLS = 0.25

ServerCall = Callable[[str], Awaitable[Any]]
"""Is given a server's address. Its result may be sent to other ranks."""


@dataclass(frozen=True)
class Fault:
    owner: int
    url: str
    reason: str

    def __str__(self) -> str:
        return f"The vLLM server at {self.url} {self.reason}"


@dataclass(frozen=True)
class PendingCalls:
    calls: Sequence[ServerCall]
    futures: list[Future[Any]]  # of this rank's share


class ServerPool:
    """But for `post`, `send`, `begin`, `wait_for_answers` and `close`, its methods are collective."""

    def __init__(self, config: ServerConfig, key: str, commands: Commands, logs: Path, ranks: Ranks) -> None:
        """`commands` gives those of a node's servers, on that node."""
        here = [] if config.nodes else ranks.locally(commands)
        is_remote = not config.urls and bool(config.nodes or any(command.nodes > 1 for command in here))
        self.ranks, self.owner = ranks, 0 if config.urls or is_remote else ranks.rank - ranks.local_rank

        def own() -> Sequence[ServerProcess | RemoteServer]:
            if is_remote:
                return remote_servers(key, hosts_on_ray(key, config.nodes), commands, logs)
            node = ranks.rank // ranks.local_size
            return [ServerProcess(command, logs / f"node-{node}-server-{i}.log") for i, command in enumerate(here)]

        self._own = ranks.locally(own if self.is_owner and not config.urls else list)
        self.client = Client(config.timeout)
        self.urls: list[str] = []  # those in use
        self._config, self._key = config, key
        self._failures = dict.fromkeys(config.urls, 0)
        self._backoff = dict.fromkeys(config.urls, 0)  # how many more revivals leave it out
        self._turns = count(ranks.rank)
        self._under_way: set[Future[Any]] = set()
        self._last_asked: list[Future[Any]] = []

    @property
    def is_owner(self) -> bool:
        return self.ranks.rank == self.owner

    def start(self) -> None:
        def first_contact() -> list[str]:
            if not self._config.urls:
                return self._revive_own(set(), UserError)
            check_reachable(self.client, self._config.urls, self._key)
            return self._config.urls

        self.urls = self._from_owner(first_contact)

    def close(self) -> None:
        for server in self._own:
            server.ask_to_stop()
        for server in self._own:
            server.stop()
        self.client.close()

    def post(self, calls: Sequence[ServerCall]) -> PendingCalls:
        return PendingCalls(calls, [self.send(call, next(self._turns)) for call in self.ranks.share_of(calls)])

    def send(self, call: ServerCall, number: int) -> Future[Any]:
        """As `begin`, for a call that `settle` waits for. Calls with the same number go to the same server."""
        future = self.begin(call, self.urls[number % len(self.urls)])
        self._under_way.add(future)
        future.add_done_callback(self._under_way.discard)
        return future

    def begin(self, call: ServerCall, url: str) -> Future[Any]:
        """Its result is the call's, or a `Fault`."""
        return self.client.start(self._guarded(call, url))

    def settle(self) -> None:
        """Waits until every call that was posted has ended, well or not."""
        self.ranks.locally(lambda: wait_for_all(self._under_way.copy()))

    def results(self, pending: PendingCalls, sync_weights: Callable[[], list[Fault]] = list) -> list[Any]:
        """Calls that met a fault are done again, once the servers are back and `sync_weights` has prepared them."""
        calls, results = pending.calls, self._outcomes(pending)
        for attempt in count(1):
            failed = [index for index, result in enumerate(results) if isinstance(result, Fault)]
            if not (faults := self.ranks.pooled(results[index] for index in failed)):
                break
            if attempt == ATTEMPTS:
                self.give_up(faults[0])
            self.renew(sync_weights, faults)
            for index, result in zip(failed, self._outcomes(self.post([calls[i] for i in failed])), strict=True):
                results[index] = result
        return results

    def renew(self, sync_weights: Callable[[], list[Fault]], faults: Sequence[Fault] = ()) -> None:
        """Restarts servers, waits for them or leaves them out, until `sync_weights` succeeds on all that are in use."""
        self.settle()
        for _ in range(ATTEMPTS):
            _log(faults)
            self._revive({fault.url for fault in faults if fault.owner == self.owner})
            if not (faults := sync_weights()):
                return
        self.give_up(faults[0])

    def control(self, call: ServerCall, interruptible: bool = True) -> list[Fault]:
        """Runs `call` once on each server in use."""
        return [outcome for _, outcome in self.ask_each(call, interruptible) if isinstance(outcome, Fault)]

    def ask_each(self, call: ServerCall, interruptible: bool = True) -> list[tuple[str, Any]]:
        """For each server in use, of all nodes: its address, and the result of `call` or a `Fault`."""

        def ask() -> list[tuple[str, Any]]:
            futures = {url: self.begin(call, url) for url in self.urls if self.is_owner}
            self._last_asked = list(futures.values())
            return [(url, result_of(future)) for url, future in futures.items()]

        by_rank = self.ranks.gather(self.ranks.locally(ask)) if interruptible else self.ranks.each(ask)
        return [answer for answers in by_rank for answer in answers]

    def wait_for_answers(self, seconds: float) -> bool:
        """To the last `ask_each`, which a stop signal may have left behind. False if one is still missing."""
        return not wait(self._last_asked, seconds).not_done

    def stop_own(self, faults: Sequence[Fault]) -> None:
        """The next `renew` starts them again."""
        _log(faults)
        blamed = {fault.url for fault in faults if fault.owner == self.owner}

        def stop() -> None:
            for server in self._own:
                if server.url in blamed:
                    server.stop()

        self.ranks.each(stop)

    def fail(self, error: Exception) -> NoReturn:
        """For an error that all ranks have found alike: they must know that, to save a checkpoint together."""

        def throw() -> None:
            raise error

        self.ranks.each(throw)
        raise error

    async def _guarded(self, call: ServerCall, url: str) -> Any:
        try:
            return await call(url)
        except ServerFault as fault:
            return Fault(self.owner, url, str(fault))
        except Refused as refusal:
            raise UserError(f"{self._key}: the vLLM server at {url} {refusal}. {_remedy(refusal.status)}") from None

    def _outcomes(self, pending: PendingCalls) -> list[Any]:
        try:
            return self.ranks.joined(lambda: [result_of(future) for future in pending.futures])
        finally:
            for future in pending.futures:
                future.cancel()

    def _from_owner(self, work: Callable[[], list[str]]) -> list[str]:
        return self.ranks.gather(self.ranks.locally(work if self.is_owner else list))[self.owner]

    def _revive(self, blamed: set[str]) -> None:
        revive = self._find_healthy if self._config.urls else lambda urls: self._revive_own(urls, RunFailed)
        self.urls = self._from_owner(lambda: revive(blamed))

    def _revive_own(self, blamed: set[str], error: type[Exception]) -> list[str]:
        starting = [server for server in self._own if server.url in blamed or not server.is_running]
        for server in starting:
            again = " again" if server.url else ""
            server.start()
            logger.info(f"Starting a vLLM server{again} for the {self._key}. Its log is {server.log}.")
        deadline = time.monotonic() + self._config.timeout
        for server in starting:
            while not self.client.healthy([server.url]):
                if not server.is_running or time.monotonic() > deadline:
                    how = f"was not ready within {self._key}.timeout" if server.is_running else "ended as it started"
                    raise error(
                        f"The {self._key}'s vLLM server {how}. From {server.log}:\n{server.log_tail()}\n"
                        f"Correct that, with {self._key}.args or {self._key}.memory_share, and run the command again."
                    )
                time.sleep(_SECONDS_BETWEEN_POLLS)
        return [server.url for server in self._own]

    def _find_healthy(self, blamed: set[str]) -> list[str]:
        """A server that keeps failing is left out for ever longer, since each try may cost a whole time-out."""
        everyone = self._config.urls
        for url in everyone:
            self._failures[url] += url in blamed
            self._backoff[url] = 2 ** self._failures[url] - 1 if url in blamed else max(0, self._backoff[url] - 1)
        urls = self.client.healthy([url for url in everyone if not self._backoff[url]]) or self.client.healthy(everyone)
        if not urls:
            logger.warning(f"No server of {self._key}.url answers. Waiting up to {self._config.timeout:g} s for one.")
        deadline = time.monotonic() + self._config.timeout
        while not urls:
            if time.monotonic() > deadline:
                raise RunFailed(
                    f"No vLLM server at {', '.join(everyone)} came back within {self._key}.timeout. Start one again, "
                    "and the same command resumes the run."
                )
            time.sleep(_SECONDS_BETWEEN_POLLS)
            urls = self.client.healthy(everyone)
        if lost := [url for url in self.urls if url not in urls]:
            logger.warning(f"Going on without {', '.join(lost)}, which will be tried again later.")
        return urls

    def give_up(self, fault: Fault) -> NoReturn:
        where = "its log, and start it afresh" if self._config.urls else "its log, in the run folder's vllm/"
        self.fail(RunFailed(f"{fault}, on the last of {ATTEMPTS} attempts. Look at {where}. The same command resumes."))


def check_reachable(client: Client, urls: list[str], key: str) -> None:
    healthy = client.healthy(urls)
    if silent := [url for url in urls if url not in healthy]:
        raise UserError(
            f"{key}.url: no vLLM server answers at {silent[0]}/health. Wait until it is ready, correct the address, "
            "or remove url for the run to start its own."
        )


def _log(faults: Sequence[Fault]) -> None:
    for fault in {(fault.owner, fault.url): fault for fault in faults}.values():
        logger.warning(f"{fault}.")


def _remedy(status: int) -> str:
    if status == 401:
        return "Set VLLM_API_KEY to its key."
    needs = "Start it with VLLM_SERVER_DEV_MODE=1, and " if status in (403, 404) else "Start it "
    return f"{needs}with the arguments that `truestep check` prints for this recipe."
