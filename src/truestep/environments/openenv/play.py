"""An episode whose tools, or whose user, are a session on the server."""

import json
import zlib
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from truestep.environments.described import WrongArguments
from truestep.environments.episode import EpisodePlay, Table
from truestep.environments.health import Attempt
from truestep.environments.host import Host, Work
from truestep.environments.jobs import Raised
from truestep.environments.openenv.game import no_room
from truestep.environments.openenv.session import Full, begin, end, step
from truestep.environments.parsing import Function, Said
from truestep.environments.replies import Reply, error_reply
from truestep.environments.schedule import Ending, Play, Schedule
from truestep.records import Rollout
from truestep.rewards.results import Failure


@dataclass
class _Queue:
    """Of the episodes that a full server turned away. They wait here, where no deadline runs."""

    inside: int = 0  # episodes that have a session, or are asking for one
    waiting: deque[Future[None]] = field(default_factory=deque)

    def wait(self) -> Play[None]:
        self.inside -= 1
        self.waiting.append(turn := Ending())
        yield turn
        self.inside += 1

    def leave(self) -> None:
        """Two may try, so that room which other clients have left is found too."""
        self.inside -= 1
        for _ in range(min(2, len(self.waiting))):
            self.waiting.popleft().set_result(None)


# An episode may only wait for those that its own schedule takes forward.
_queues: WeakKeyDictionary[Schedule, dict[object, _Queue]] = WeakKeyDictionary()


class OpenEnvPlay(EpisodePlay):
    def __init__(self, table: Table, number: int, serial: int) -> None:
        super().__init__(table, number, serial)
        assert table.environment.openenv
        self._game, self._has_instance = table.environment.openenv, False
        has_own_server = not (self._game.config.url or self._config.in_process)
        self._queue = _queues.setdefault(table.schedule, defaultdict(_Queue))[table.seat if has_own_server else None]

    def play(self) -> Play[Rollout | None]:
        """Its session ends with it, as others of its group may be waiting for the place."""
        self._queue.inside += 1
        rollout = yield from super().play()
        if self._has_instance:
            yield from super()._call(end, self.serial)
        self._queue.leave()
        return rollout

    def _call(self, method: Callable[..., Work], *arguments: Any) -> Play[Reply | Failure]:
        if method is not Host.reset:
            return (yield from super()._call(method, *arguments))
        outcome: Any = yield from super()._call(Host.reset, self.serial, None, {})
        if isinstance(outcome, Failure):
            return outcome
        self._has_instance, game, patience = True, self._game, 0.0
        while True:
            given = (self.serial, game.server, self._for_reset(), game.config.show, patience)
            if not isinstance(outcome := (yield from super()._call(begin, *given)), Full):
                return outcome
            if self._queue.inside > 1:
                patience = 0
                yield from self._queue.wait()
            elif patience:
                return Failure("misuse", no_room(outcome, patience))
            else:
                patience = game.patience

    def _for_reset(self) -> dict[str, Any]:
        """A group has one seed, as its episodes are compared with each other."""
        columns = {name: value for name, value in self._table.row.columns.items() if _is_json(value)}
        if columns.get("seed") in (None, ""):
            return columns | {"seed": zlib.crc32(repr(self._table.seed).encode()) >> 1}
        return columns | {"seed": int(seed) if str(seed := columns["seed"]).isdecimal() else seed}  # as in a CSV file

    def _answer(self, said: Said) -> Play[list[Reply]]:
        if said.calls or said.problem or not (name := self._game.config.text_field):
            return (yield from super()._answer(said))
        return [(yield from self._step(None, {name: said.content.strip()}))]

    def _use_tool(self, call: Function) -> Play[Reply]:
        if (name := call["name"]) not in self._game.tools:
            return (yield from super()._use_tool(call))
        try:
            action = self._game.action(name, call["arguments"])
        except WrongArguments as error:
            return self._mistake(name, f"Wrong arguments: {error}.")
        return (yield from self._step(name, action))

    def _step(self, tool: str | None, action: dict[str, Any]) -> Play[Reply]:
        """What the environment raises, the model is told. After any other failure the session's state is unknown."""
        limit, name = self._config.max_reply_characters, tool or "step"
        outcome = yield from self._call(step, self.serial, action, tool, self._game.config.show, limit)
        if isinstance(outcome, Raised):
            reply = error_reply(tool, limit, outcome.message)
            if outcome.kind == "error":
                self.attempts.append(Attempt("tool", name, self._table.row.origin, outcome))
            elif tool:
                return self._mistake(tool, outcome.message)
            return reply if tool else replace(reply, messages=[reply.messages[0] | {"role": "user"}])
        if isinstance(outcome, Failure) and outcome.kind == "timeout":
            outcome = replace(outcome, kind="crash")
        return self._needed("tool" if tool else "respond", outcome, tool or "")


def _is_json(value: Any) -> bool:
    try:
        return bool(json.dumps(value))
    except TypeError:
        return False
