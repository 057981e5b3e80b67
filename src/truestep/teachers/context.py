"""What the model is shown when it teaches itself: a column, an environment's feedback, or a success from the group."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any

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
_OF_A_COLUMN = "This may help:\n"


class Contexts:
    def __init__(self, config: SelfTeacherConfig, renderer: Renderer, most_tokens: int, context: float) -> None:
        """A context is cut to `most_tokens`, and to what fits in the model's `context` beside the sequence."""
        self._config, self._renderer, self._most_tokens, self._context = config, renderer, most_tokens, context
        self._templates = list(map(PromptTemplate, config.context))
        self._encode = text_encoder(renderer.tokenizer)

    def text(self, rollout: Rollout, group: Group) -> str:
        """Empty if none of the contexts has all that it names."""
        for entry, template in zip(self._config.context, self._templates, strict=True):
            values = [self._value(name, rollout, group) for name in template.names or [entry]]
            if all(value is not None and value == value and str(value).strip() for value in values):
                wording = "" if template.names else _WORDING.get(entry, _OF_A_COLUMN)
                return wording + (template if template.names else PromptTemplate("{it}")).fill(values)
        return ""

    def shown(self, group: Group, texts: list[str]) -> Group:
        """Each rollout with its text at the end of the last message before it. Equal texts leave one shared prompt."""
        closing = self._closing(group[0].prompt.row)
        longest = max(len(transcript.sampled) for rollout in group for transcript in rollout.transcripts)
        room = int(max(0, min(self._most_tokens, self._context - longest)))

        @cache
        def longer(prompt: Prompt, start: int, text: str) -> tuple[Prompt, int]:
            at = start - common_length(prompt.ids[:start].flip(0).numpy(), closing)
            has_start_token = prompt.ids[0].item() == self._renderer.tokenizer.bos_token_id
            at, text = (at, f"\n\n{text}") if len(closing) else (int(has_start_token), f"{text}\n\n")
            ids = torch.tensor(self._encode(text)[:room], dtype=torch.long)
            return replace(prompt, ids=torch.cat([prompt.ids[:at], ids, prompt.ids[at:]])), len(ids)

        def with_text(transcript: Transcript, text: str) -> Transcript:
            prompt, added = longer(transcript.prompt, min(transcript.start, len(transcript.prompt.ids)), text)
            return Transcript(
                prompt, transcript.ids, torch.cat([transcript.sampled.new_zeros(added), transcript.sampled])
            )

        def read(rollout: Rollout, text: str) -> Rollout:
            transcripts = [with_text(one, text) for one in rollout.transcripts]
            if rollout.episode:
                return replace(rollout, routes=None, episode=replace(rollout.episode, transcripts=transcripts))
            return replace(rollout, routes=None, prompt=transcripts[0].prompt)

        return list(map(read, group, texts))

    def _value(self, name: str, rollout: Rollout, group: Group) -> Any:
        if name in rollout.prompt.row.columns or name not in _WORDING:
            return rollout.prompt.row.columns.get(name)
        if name == FEEDBACK:
            return _feedback(rollout)
        least = self._config.success_reward
        others = [one for one in group if one is not rollout and one.reward is not None and one.reward >= least]
        best = max(others, key=lambda one: one.reward or 0, default=None)
        return best and (self._all_turns(best) if best.episode else best.text)

    def _all_turns(self, rollout: Rollout) -> str:
        turns = rollout.ids.split(list(rollout.turn_lengths))
        return "\n".join(self._renderer.tokenizer.decode(ids, skip_special_tokens=True) for ids in turns)

    def _closing(self, row: Row) -> Any:
        """The ids that follow any question, backwards. A plain prompt may end in mid-sentence, so it has none."""
        questions = (text if isinstance(row.prompt, str) else [{"role": "user", "content": text}] for text in "ab")
        prompts = [self._renderer.prompt(replace(row, prompt=question, images=())) for question in questions]
        one, other = (prompt.ids.flip(0).numpy() for prompt in prompts)
        return one[: common_length(one, other)]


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
