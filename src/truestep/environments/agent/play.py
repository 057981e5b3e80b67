"""One episode of an agent program: it runs in a worker, and each of its requests is answered here."""

import math
import zlib
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from http import HTTPStatus

from truestep.environments.agent.chats import Chat, Heard, Refusal
from truestep.environments.agent.completions import Choice, Completion
from truestep.environments.agent.history import History, Node, Point, since_last_turn
from truestep.environments.agent.line import Ask, End, Line
from truestep.environments.agent.rows import row_for_agent
from truestep.environments.agent.running import run_agent, stop_agent
from truestep.environments.episode import Table, as_failed
from truestep.environments.health import Attempt
from truestep.environments.jobs import SECONDS_TO_STOP, Job
from truestep.environments.parsing import Said
from truestep.environments.schedule import Play
from truestep.environments.workers import Seat
from truestep.errors import UserError
from truestep.records import EndReason, Episode, Prompt, Rollout, Turn
from truestep.rewards.results import Failure, timed_out
from truestep.samplers.pieces import end_to_end, first_tokens

_MOST_CHARACTERS_PER_TOKEN = 32  # on average. A request with more is not tokenized, which could take minutes
_WHILE_HANDLING = "During handling of the above exception"
_EXITED = "CalledProcessError"


class AgentPlay:
    def __init__(self, table: Table, number: int, serial: int) -> None:
        """As `EpisodePlay`."""
        self._table, self._config, self._number, self.serial = table, table.environment.config, number, serial
        self._start, self._history = table.schedule.start, History(table)
        self.attempts: list[Attempt] = []
        self._answering: list[Future[None]] = []
        self._turns = 0  # that were begun
        self._drawn = 0  # tokens, with all that the turns under way may take
        self._first: Point | None = None
        self._refusal: Refusal | None = None  # of the latest request
        self._limits: dict[str, Refusal] = {}  # that were met, by their code
        self._unread: list[Heard] = []

    def play(self) -> Play[Rollout | None]:
        """None if the agent got no turn."""
        endpoint, workers = self._table.environment.endpoint, self._table.environment.workers
        assert endpoint
        line, seat = endpoint.open_line(None if self._config.in_process else self._config.timeout), workers.take_seat()
        try:
            seed = zlib.crc32(repr((self._table.seed, self._number)).encode())
            row = row_for_agent(self._table.row, self._table.dialect.template, self._table.environment)
            job = Job(run_agent, (row, endpoint.url, line.key), math.inf, seed)
            workers.submit(job, seat, line.start_clock).add_done_callback(lambda done: line.post(End(done)))
            end = yield from self._serve(line)
            endpoint.close_line(line)
            outcome = end.job.result() if end.job else (yield from self._stop(line, seat))
        finally:
            endpoint.close_line(line)
            seat.groups -= 1
        yield from self._await_answers()
        return self._ended(outcome, line)

    def _serve(self, line: Line) -> Play[End]:
        while not isinstance(event := (yield line.next()), End):
            self._refusal, self._unread = event if isinstance(event, Refusal) else None, []
            if isinstance(event, Ask):
                yield from self._take(event)
            if self._refusal and self._refusal.limit:
                self._limits[self._refusal.code] = self._refusal
            if self._config.schedule == "fixed":  # on which no turn is drawn while anything waits for its agent
                yield from self._await_answers()
        return event

    def _await_answers(self) -> Play[None]:
        while self._answering:
            yield self._answering.pop()

    def _stop(self, line: Line, seat: Seat) -> Play[Failure]:
        job = Job(stop_agent, (line.key,), SECONDS_TO_STOP)
        if isinstance((yield self._table.environment.workers.submit(job, seat)), Failure):
            seat.is_retired = True
        return timed_out(self._config.timeout)

    def _take(self, ask: Ask) -> Play[None]:
        chat = ask.chat
        if self._left < chat.choices * self._table.max_new_tokens:  # the turns under way may leave some of theirs
            yield from self._await_answers()
        try:
            point = self._point_of(chat)
            context = point.dialogue.context
            room = self._room(chat, len(context.ids))
        except Refusal as refusal:
            self._refusal, self._unread = refusal, since_last_turn(chat.messages)
            ask.answer.set_result(refusal)
            return
        numbers = range(self._turns, self._turns + chat.choices)
        self._first, self._turns, self._drawn = self._first or point, numbers.stop, self._drawn + chat.choices * room
        turns = [Turn(context, 1, (*self._table.seed, self._number, n), self.serial, room) for n in numbers]
        draws = [self._start(self._draw(turn, point, chat)) for turn in turns]
        self._answering.append(self._start(_answer(ask, draws, context)))

    @property
    def _left(self) -> float:
        """The tokens that may still be drawn."""
        return (self._config.max_tokens or math.inf) - self._drawn

    def _point_of(self, chat: Chat) -> Point:
        if self._turns + chat.choices > self._config.max_turns:
            message = f"The episode has no more than {self._config.max_turns} turns (environment.max_turns)."
            raise Refusal(message, "max_turns_exceeded")
        if sum(len(one.text) for one in chat.messages) > _MOST_CHARACTERS_PER_TOKEN * self._table.context:
            raise self._over_context()
        try:
            return self._history.point_of(chat)
        except UserError as error:
            raise Refusal(str(error)) from None
        except RecursionError:
            raise Refusal("The request is nested too deeply.") from None

    def _room(self, chat: Chat, size: int) -> int:
        """For each of its turns, after a context of that size."""
        if size >= self._table.context:
            raise self._over_context()
        if (left := min(self._left / chat.choices, self._room_after(size))) < 1:
            message = f"The episode has used its {self._config.max_tokens} tokens (environment.max_tokens)."
            raise Refusal(message, "max_tokens_exceeded")
        return int(min(self._table.max_new_tokens, chat.max_tokens or math.inf, left))

    def _room_after(self, size: int) -> float:
        """No sequence outgrows the first request by more than the episode's tokens."""
        first = len(self._first.dialogue.context.ids) if self._first else size
        return min(self._table.context, first + (self._config.max_tokens or math.inf)) - size

    def _over_context(self) -> Refusal:
        message = f"This model's maximum context length is {self._table.context} tokens, and the messages have more."
        return Refusal(message, "context_length_exceeded")

    def _draw(self, asked: Turn, point: Point, chat: Chat) -> Play[Choice]:
        tokenizer, number = self._table.dialect.renderer.tokenizer, asked.seed[-1]
        turn = _until_stop(replace((yield asked), prompt=asked.prompt), chat.stop, tokenizer.decode)
        self._drawn -= asked.max_new_tokens - len(turn.ids)
        said = self._table.dialect.read(turn, chat.tools if chat.reads_calls else [])
        self._history.add(number, point, turn, said)
        self._note_calls(said, chat)
        words = min((said.content.partition(stop)[0] for stop in chat.stop), key=len, default=said.content)
        shown = replace(said, content=words, calls=said.calls if chat.several_calls else said.calls[:1])
        pairs = zip(turn.ids.tolist(), turn.logprobs.tolist(), strict=True)
        logprobs = [(tokenizer.decode([token]), value) for token, value in pairs] if chat.logprobs else None
        return Choice(number, shown, turn.finish_reason == "length", len(turn.ids), logprobs)

    def _note_calls(self, said: Said, chat: Chat) -> None:
        origin, names = self._table.row.origin, {tool["function"]["name"] for tool in chat.tools}
        self.attempts += [Attempt("mistake", "", origin)] * bool(said.problem)
        self.attempts += [Attempt("tool" if call["name"] in names else "mistake", "", origin) for call in said.calls]

    def _ended(self, outcome: float | Failure | None, line: Line) -> Rollout | None:
        nodes = sorted((n for n in self._history.nodes if n.number in line.delivered), key=lambda node: node.number)
        failure = outcome if isinstance(outcome, Failure) else None
        if failure and failure.kind == "misuse":
            raise UserError(f"The agent {failure.summary}.")
        limit = self._limit_behind(failure) if nodes else None
        if limit:
            failure = None
        elif not (nodes or failure):
            cause = f"Its last request was refused: {self._refusal}" if self._refusal else "Have it use base_url."
            failure = Failure("error", f"ended without a turn of the model. {cause}")
        elif failure and failure.kind != "crash" and nodes and self._refusal and self._refusal.limit:
            aside = f"Before that, a request was refused: {str(self._refusal).rstrip('.')}"
            failure = replace(failure, summary=f"{failure.summary.rstrip('.')}. {aside}")
        self.attempts.append(attempt := Attempt("agent", "", self._table.row.origin, failure))
        if not nodes:
            return None
        rollout = self._rollout(nodes, limit, None if isinstance(outcome, Failure) else outcome)
        return as_failed(rollout, f"{attempt.label} {failure.summary}") if failure else rollout

    def _limit_behind(self, failure: Failure | None) -> EndReason | None:
        """What ended the episode. An agent may get over a limit, and with several requests need not end at once."""
        if not failure:
            return self._refusal.limit if self._refusal else None
        if self._config.verifiers:  # which scores at a limit, or has failed
            return None
        error = failure.traceback.rpartition(_WHILE_HANDLING)[2]  # a handler's own fault is not the limit's
        named = (one for one in self._limits.values() if one.code in error or str(one) in error)
        if refusal := next(named, None):
            return refusal.limit
        # Plain HTTP clients give only the status, and another program only its exit.
        last = self._refusal
        return last.limit if last and any(sign in error for sign in (HTTPStatus(last.status).phrase, _EXITED)) else None

    def _rollout(self, nodes: list[Node], limit: EndReason | None, reward: float | None) -> Rollout:
        history, row, first, last = self._history, self._table.row, nodes[0], nodes[-1].turn
        sequences = history.sequences(nodes)
        turns, messages = [node.turn for _, own in sequences for node in own], list(history.messages(nodes))
        room = min(self._left, self._room_after(len(last.prompt.ids) + len(last.ids)))
        is_used_up = last.finish_reason == "length" and room < 1
        episode = Episode(
            number=self._number,
            transcripts=[transcript for transcript, _ in sequences],
            turn_lengths=[len(turn.ids) for turn in turns],
            messages=messages,
            prompt_messages=len(first.point.messages),
            end_reason=limit or ("max_tokens" if is_used_up else "done"),
            tool_calls=sum(attempt.kind != "agent" for attempt in self.attempts),
            turn_reward=reward,
            unread=list(map(history.plain, self._unread)) if limit else (),
        )
        row = row if row.prompt_columns else replace(row, prompt=messages[: episode.prompt_messages])
        finish_reason = "length" if episode.end_reason == "max_tokens" else last.finish_reason
        whole = end_to_end(replace(first.turn.prompt, row=row), turns)
        return replace(whole, finish_reason=finish_reason, episode=episode)


def _answer(ask: Ask, draws: list[Future[Choice]], context: Prompt) -> Play[None]:
    choices = []
    for draw in draws:
        choices.append((yield draw))
    ask.answer.set_result(Completion(choices, len(context.ids)))


def _until_stop(turn: Rollout, stops: list[str], decode: Callable[[list[int]], str]) -> Rollout:
    """Up to the token that completes one of the strings. What was drawn after it had no part in that."""
    ids = turn.ids.tolist()

    def has_one(count: int) -> bool:
        text = decode(ids[:count])
        return any(stop in text for stop in stops)

    if not (stops and has_one(len(ids))):
        return turn
    return replace(first_tokens(turn, bisect_left(range(len(ids)), True, key=has_one)), finish_reason="stop")
