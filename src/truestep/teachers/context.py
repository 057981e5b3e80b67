"""What the model is shown when it teaches itself: a column, an environment's feedback, or a success from the group."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from truestep.data.control_tokens import text_encoder
from truestep.data.messages import text_of
from truestep.data.prompt_template import PromptTemplate
from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.models.prefix_tree import common_length
from truestep.records import Group, Prompt, Rollout, Row, Transcript
from truestep.teachers.config import SelfTeacherConfig

FEEDBACK, SUCCESS = "feedback", "success"
_WORDING = {FEEDBACK: "An earlier reply got this feedback:\n", SUCCESS: "This is a correct reply:\n"}
_REMEMBERED = 64  # texts, as a group often has one
_OF_A_COLUMN = "This may help:\n"


class Contexts:
    def __init__(self, config: SelfTeacherConfig, renderer: Renderer, limit: float) -> None:
        """The model takes `limit` tokens."""
        self._config, self._renderer, self._limit = config, renderer, limit
        self._templates = list(map(PromptTemplate, config.context))
        self._encode = lru_cache(_REMEMBERED)(text_encoder(renderer.tokenizer))

    def text(self, rollout: Rollout, group: Group) -> str:
        """Of the first context that has all it names and fits the model. A part of one might teach anything."""
        room = self._limit - max(len(transcript.sampled) for transcript in rollout.transcripts)
        for entry, template in zip(self._config.context, self._templates, strict=True):
            values = [self._value(name, rollout, group) for name in template.names or [entry]]
            if all(value is not None and value == value and str(value).strip() for value in values):
                wording = "" if template.names else _WORDING.get(entry, _OF_A_COLUMN)
                text = wording + (template if template.names else PromptTemplate("{it}")).fill(values)
                if len(self._encode(f"\n\n{text}")) < room:
                    return text
        return ""

    def shown(self, group: Group, texts: list[str]) -> Group:
        """Each rollout with its text at the end of the last message before it. Equal texts leave one shared prompt."""
        closing = self._closing(group[0].prompt.row)

        @cache
        def longer(prompt: Prompt, start: int, text: str) -> Prompt:
            has_start_token = prompt.ids[0].item() == self._renderer.tokenizer.bos_token_id
            at = _place_of(closing, prompt.ids[:start].tolist()) if closing else int(has_start_token)
            ids = torch.tensor(self._encode(f"\n\n{text}" if closing else f"{text}\n\n"), dtype=torch.long)
            return replace(prompt, ids=torch.cat([prompt.ids[:at], ids, prompt.ids[at:]]))

        def with_text(transcript: Transcript, text: str) -> Transcript:
            prompt = longer(transcript.prompt, transcript.start, text)
            added = transcript.sampled.new_zeros(len(prompt.ids) - len(transcript.prompt.ids))
            return Transcript(prompt, transcript.ids, torch.cat([added, transcript.sampled]))

        def read(rollout: Rollout, text: str) -> Rollout:
            if not text:
                return rollout
            transcripts = [with_text(one, text) for one in rollout.transcripts]
            if rollout.episode:
                return replace(rollout, episode=replace(rollout.episode, transcripts=transcripts))
            return replace(rollout, prompt=transcripts[0].prompt)

        return [read(rollout.routing_freely(), text) for rollout, text in zip(group, texts, strict=True)]

    def _value(self, name: str, rollout: Rollout, group: Group) -> Any:
        if name in rollout.prompt.row.columns or name not in _WORDING:
            return rollout.prompt.row.columns.get(name)
        if name == FEEDBACK:
            return _feedback(rollout)
        least = 1 if self._config.success_reward is None else self._config.success_reward
        others = [one for one in group if one is not rollout and one.reward is not None and one.reward >= least]
        best = max(others, key=lambda one: one.reward or 0, default=None)
        return best and (self._all_turns(best) if best.episode else best.text)

    def _all_turns(self, rollout: Rollout) -> str:
        turns = rollout.ids.split(list(rollout.turn_lengths))
        return "\n".join(self._renderer.tokenizer.decode(ids, skip_special_tokens=True) for ids in turns)

    def _closing(self, row: Row) -> list[int]:
        """The ids that follow any question. A plain prompt may end in mid-sentence, so it has none."""
        questions = (text if isinstance(row.prompt, str) else [{"role": "user", "content": text}] for text in "ab")
        one, other = (self._renderer.prompt(replace(row, prompt=x, images=())).ids.tolist() for x in questions)
        return one[len(one) - _common_end(one, other) :]


def _common_end(one: list[int], other: list[int]) -> int:
    return common_length(np.array(one[::-1]), np.array(other[::-1]))


def _place_of(closing: list[int], ids: list[int]) -> int:
    """Its last, which a prefilled reply may follow. Where a token spans its start, as much as is left of it."""
    places = (at for at in reversed(range(len(ids))) if ids[at : at + len(closing)] == closing)
    return next(places, len(ids) - _common_end(ids, closing))


def _feedback(rollout: Rollout) -> str:
    """What rewards have logged under that name, or else what an environment replied."""
    logged = [str(value) for name, value in rollout.extras.items() if name.endswith(f"/{FEEDBACK}") and value]
    episode = rollout.episode
    messages = [*episode.messages[episode.prompt_messages :], *episode.unread] if episode else []
    return "\n".join(logged or [text_of(one) for one in messages if one["role"] != "assistant" and one.get("content")])


def names_in(config: SelfTeacherConfig) -> list[str]:
    return [name for entry in config.context for name in PromptTemplate(entry).names or [entry]]


def check_names(config: SelfTeacherConfig, columns: Collection[str]) -> None:
    for name in names_in(config):
        if name not in (known := [*columns, *_WORDING]):
            raise UserError(
                f"teacher.context: '{name[:80]}' is neither a column nor {FEEDBACK} or {SUCCESS}."
                f"{did_you_mean(name, known)} Beside the prompt, the columns are: {', '.join(columns) or 'none'}. "
                "In a text, put the name in braces."
            )
