"""An episode by the rules of verl's loop."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from truestep.environments.dialogue import Dialogue, Opening
from truestep.environments.episode import EpisodePlay, Table
from truestep.environments.host import Host, Work
from truestep.environments.parsing import Said
from truestep.environments.replies import Reply
from truestep.environments.schedule import Play
from truestep.environments.verl.session import Call, VerlReply, use_tool
from truestep.records import EndReason, Rollout, VerlView
from truestep.rewards.results import Failure


class VerlPlay(EpisodePlay):
    def __init__(self, table: Table, number: int, serial: int) -> None:
        super().__init__(table, number, serial)
        assert self._config.verl
        self._verl = self._config.verl
        self._tool_rewards: list[Any] = []
        self._fields: dict[str, Any] = {"turn_scores": []}

    def _read(self, turn: Rollout) -> Said:
        """A malformed call is none."""
        said = super()._read(turn)
        return replace(said, calls=said.calls[: self._verl.max_parallel_calls], problem="")

    def _answer(self, said: Said) -> Play[list[Reply]]:
        if len(self._turns) == self._config.max_turns or self._turns[-1].finish_reason == "length":
            return []
        replies = yield from super()._answer(said)
        for reply in replies if said.calls else ():
            own = reply if isinstance(reply, VerlReply) else VerlReply(tool_reward=0.0)  # as a call that failed has
            self._tool_rewards += [] if own.tool_reward is None else [own.tool_reward]
            self._fields = dict(own.fields or self._fields)
        return replies

    def _call(self, method: Callable[..., Work], *arguments: Any) -> Play[Reply | Failure]:
        if method is Host.reset:
            *place, row = arguments
            given = {name: row[name] for name in ("extra_info", "images") if name in row}
            arguments = (*place, given | {"verl": self._verl})
        elif method is Host.use_tool and (name := arguments[1]) in self._table.environment.verl_tools:
            limit = self._config.max_reply_characters
            call = Call(name, arguments[2], self._messages, len(self._turns), self._tool_rewards, limit)
            method, arguments = use_tool, (self.serial, call)
        return (yield from super()._call(method, *arguments))

    def _rollout(self, opening: Opening, dialogue: Dialogue, reason: EndReason, error: str) -> Rollout:
        rollout, last = super()._rollout(opening, dialogue, reason, error), dialogue.transcripts[-1]
        assert rollout.episode
        prompt, whole = (
            self._table.dialect.renderer.tokenizer.decode(ids, skip_special_tokens=True)
            for ids in (opening.prompt.ids.tolist(), [*last.prompt.ids.tolist(), *last.ids.tolist()])
        )
        # A branch has the earlier turns in its prompt, and may have lost the end of the first prompt.
        start = next((at for at, letter in enumerate(prompt) if not whole.startswith(letter, at)), len(prompt))
        view = VerlView(whole[start:], self._fields | {"tool_rewards": self._tool_rewards})
        is_unanswered = reason == "answered" and "tool_calls" in self._messages[-1]
        reason = "max_turns" if is_unanswered else rollout.episode.end_reason
        return replace(rollout, episode=replace(rollout.episode, verl=view, end_reason=reason))
