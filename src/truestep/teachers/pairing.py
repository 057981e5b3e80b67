"""Whether a teacher fits its student, and the prompt that it reads."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import torch

from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.records import Group, Prompt, Rollout, Transcript
from truestep.teachers.config import TeacherConfig

Reading = Callable[[Group], Group]  # from what the student sampled to what a teacher scores


def check_same_tokens(student: Mapping[str, int], other: Mapping[str, int], key: str, path: str, remedy: str) -> None:
    """Compares token-to-id maps: equal sizes prove nothing, and heads may be padded differently."""
    if not (differences := student.items() ^ other.items()):
        return
    token, _ = min(differences, key=lambda item: (item[1], item[0]))
    ours, theirs = (f"id {ids[token]}" if token in ids else "unknown" for ids in (student, other))
    raise UserError(
        f"{key}.path: {path} has another tokenizer than the student: {token!r} is {ours} to the student and "
        f"{theirs} to the {key} ({len(dict(differences))} tokens differ). {remedy}"
    )


def reading_of(renderer: Renderer, config: TeacherConfig) -> Reading:
    is_own = config.prompt == "own"
    return partial(after_prompts, instead_of=lambda x: renderer.prompt(x.row) if is_own else renderer.reencode(x))


def after_prompts(group: Group, instead_of: Callable[[Prompt], Prompt] | None = None) -> Group:
    """The same sampled ids as another model reads them: after its own prompts, and with its own choice of experts."""
    prompt_for = cache(instead_of or (lambda prompt: prompt))  # so that a group still shares one

    def read(rollout: Rollout) -> Rollout:
        if not rollout.episode:
            return replace(rollout, prompt=prompt_for(rollout.prompt))
        transcripts = [_with_prompt(one, prompt_for(one.prompt)) for one in rollout.transcripts]
        return replace(rollout, episode=replace(rollout.episode, transcripts=transcripts))

    return [read(rollout.routing_freely()) for rollout in group]


def _with_prompt(transcript: Transcript, prompt: Prompt) -> Transcript:
    """The prompts differ only in how many tokens their images take."""
    if not (transcript.prompt.unexpanded and prompt.unexpanded):
        return transcript
    within = transcript.sampled[transcript.prompt.unexpanded.widths.cumsum(0) - 1]
    after = transcript.sampled[len(transcript.prompt.ids) :]
    return Transcript(prompt, transcript.ids, torch.cat([within.repeat_interleave(prompt.unexpanded.widths), after]))
