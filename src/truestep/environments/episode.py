"""Plays one episode."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from truestep.environments.dialect import Dialect
from truestep.environments.dialogue import Dialogue, Opening
from truestep.environments.environment import Environment
from truestep.environments.health import Attempt, AttemptKind
from truestep.environments.host import Host, Work
from truestep.environments.jobs import Job, Raised
from truestep.environments.parsing import Function, Said
from truestep.environments.replies import Reply, error_reply
from truestep.environments.schedule import Play, Schedule
from truestep.environments.workers import Seat
from truestep.errors import UserError
from truestep.records import EndReason, Episode, Message, Rollout, Row, Turn
from truestep.rewards.results import Failure
from truestep.samplers.pieces import end_to_end


@dataclass(frozen=True)
class Table:
    """What the episodes of a group have in common."""

    environment: Environment
    dialect: Dialect
    schedule: Schedule
    row: Row
    seat: Seat | None  # where their instances live, if they have any
    opening: Callable[[Reply], Opening]
    seed: tuple[int, ...]
    max_new_tokens: int
    context: float  # the most tokens in a sequence
    openings: dict[str, Opening] = field(default_factory=dict)  # that agent programs have made, by what they hold


class _Failed(Exception):
    """The environment cannot go on, which is not the model's doing."""


class EpisodePlay:
    def __init__(self, table: Table, number: int, serial: int) -> None:
        """`number` is its place in its group, and `serial` tells it from all others on this rank."""
        self._table, self._config, self._number, self.serial = table, table.environment.config, number, serial
        self._tools = table.environment.tools_of(table.row)
        self.attempts: list[Attempt] = []
        self._turns: list[Rollout] = []
        self._messages: list[Message] = []
        self._unread: list[Message] = []
        self._rewards: list[float] = []
        self._jobs = 0

    def play(self) -> Play[Rollout | None]:
        """None if it failed before its first turn."""
        try:
            opening = yield from self._open()
        except _Failed:
            return None
        self._messages, dialogue, error = list(opening.messages), Dialogue(self._table.dialect, opening), ""
        try:
            reason = yield from self._take_turns(dialogue)
        except _Failed as failure:
            reason, error = "failed", str(failure)
        return self._rollout(opening, dialogue, reason, error)

    def _take_turns(self, dialogue: Dialogue) -> Play[EndReason]:
        while True:
            seed = (*self._table.seed, self._number, len(self._turns))
            asked = Turn(dialogue.context, 1, seed, self.serial, self._room(dialogue))
            turn = replace((yield asked), prompt=asked.prompt)
            said = self._read(turn)
            dialogue.add_turn(turn)
            self._turns.append(turn)
            self._messages.append(without_ids(self._table.dialect.message(said)))

            replies = yield from self._answer(said)
            self._rewards += [reply.reward for reply in replies if reply.reward is not None]
            messages = [message for reply in replies for message in reply.messages]
            if not replies:
                return "max_tokens" if turn.finish_reason == "length" and self._room(dialogue) < 1 else "answered"
            if not messages or replies[-1].done:
                self._messages += messages
                return "done"
            self._unread = messages
            if len(self._turns) == self._config.max_turns:
                return "max_turns"
            dialogue.add_replies(said, messages, [image for reply in replies for image in reply.images])
            if self._room(dialogue) < 1:
                return "max_tokens"
            self._messages, self._unread = self._messages + messages, []

    def _open(self) -> Play[Opening]:
        table = self._table
        outcome: Reply | Failure = Reply()
        if table.seat:
            outcome = yield from self._call(Host.reset, self.serial, *table.environment.for_reset(table.row))
        if isinstance(outcome, Reply) and (size := len(table.opening(outcome).prompt.ids)) >= table.context:
            outcome = Failure("error", f"left a prompt of {size} tokens, where a sequence may have {table.context}")
        return table.opening(self._needed("reset", outcome))

    def _read(self, turn: Rollout) -> Said:
        return self._table.dialect.read(turn, self._tools)

    def _answer(self, said: Said) -> Play[list[Reply]]:
        if self._table.environment.follows_trl and (said.problem or len(self._turns) == self._config.max_turns):
            return []
        if said.problem:
            return [self._mistake(None, f"The call is malformed: {said.problem.rstrip('.')}.")]
        if not said.calls and self._config.respond:
            outcome = yield from self._call(Host.respond, self._messages, self._table.row.columns)
            return [self._needed("respond", outcome)]
        replies: list[Reply] = []
        for call in said.calls:  # in order, as one may depend on what another did
            replies.append((yield from self._use_tool(call)))
            if replies[-1].done:
                break
        return replies

    def _use_tool(self, call: Function) -> Play[Reply]:
        name, names = call["name"], [tool["function"]["name"] for tool in self._tools]
        if name not in names:
            return self._mistake(name, f"There is no tool {name!r:.80}. Use one of {', '.join(names)}.")
        outcome = yield from self._call(Host.use_tool, self.serial, name, call["arguments"])
        if isinstance(outcome, Raised) and outcome.kind == "misuse":
            return self._mistake(name, outcome.message)
        is_lost = self._table.seat and self._table.seat.is_lost
        if not isinstance(outcome, Failure) or outcome.kind not in ("error", "timeout") or is_lost:
            return self._needed("tool", outcome, name)
        self.attempts.append(Attempt("tool", name, self._table.row.origin, outcome))
        problem = outcome.message if isinstance(outcome, Raised) else f"The tool {outcome.summary}."
        return error_reply(name, self._config.max_reply_characters, problem)

    def _mistake(self, name: str | None, problem: str) -> Reply:
        self.attempts.append(Attempt("mistake", name or "", self._table.row.origin))
        return error_reply(name, self._config.max_reply_characters, problem)

    def _needed(self, kind: AttemptKind, outcome: Reply | Failure, name: str = "") -> Reply:
        """The episode cannot go on without it."""
        attempt = Attempt(kind, name, self._table.row.origin, outcome if isinstance(outcome, Failure) else None)
        self.attempts.append(attempt)
        if isinstance(outcome, Reply):
            return outcome
        if outcome.kind == "misuse":
            raise UserError(f"{attempt.label} {outcome.summary}.")
        raise _Failed(f"{attempt.label} {outcome.summary}")

    def _call(self, method: Callable[..., Work], *arguments: Any) -> Play[Reply | Failure]:
        self._jobs += 1
        seed = zlib.crc32(repr((self._table.seed, self._number, self._jobs)).encode())
        job = Job(method, arguments, self._config.timeout, seed)
        outcome = yield self._table.environment.submit(job, self._table.seat)
        try:
            self._table.dialect.renderer.check_images(outcome.images if isinstance(outcome, Reply) else ())
        except UserError as error:  # such as the sliver that the model asked a tool to crop
            return Failure("error", f"returned an image that cannot be used: {str(error).rstrip('.')}")
        return outcome

    def _room(self, dialogue: Dialogue) -> int:
        """For the next turn."""
        of_episode = (self._config.max_tokens or float("inf")) - dialogue.spent
        return int(min(self._table.max_new_tokens, of_episode, self._table.context - len(dialogue.context.ids)))

    def _rollout(self, opening: Opening, dialogue: Dialogue, reason: EndReason, error: str) -> Rollout:
        turns = self._turns
        episode = Episode(
            number=self._number,
            transcripts=dialogue.transcripts,
            turn_lengths=[len(turn.ids) for turn in turns],
            messages=self._messages,
            prompt_messages=len(opening.messages),
            end_reason=reason,
            tool_calls=sum(attempt.kind in ("tool", "mistake") for attempt in self.attempts),
            turn_reward=sum(self._rewards) if self._rewards else None,
            unread=self._unread,
        )
        finish_reason = "length" if reason == "max_tokens" else turns[-1].finish_reason
        rollout = replace(end_to_end(opening.prompt, turns), finish_reason=finish_reason, episode=episode)
        return as_failed(rollout, error) if error else rollout


def as_failed(rollout: Rollout, error: str) -> Rollout:
    """It gets no reward, and is not trained."""
    assert rollout.episode
    episode = replace(rollout.episode, end_reason="failed", error=error)
    return replace(rollout, episode=episode, trained=torch.zeros_like(rollout.trained))


def without_ids(message: Message) -> Message:
    calls = [{"type": "function", "function": call["function"]} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
