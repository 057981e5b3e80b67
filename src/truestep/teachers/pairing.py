"""Whether a teacher fits its student, and the prompt that it reads."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

import torch

from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.records import Group, Prompt, Rollout, Transcript
from truestep.teachers.config import TeacherConfig


def check_same_tokens(student: Mapping[str, int], teacher: Mapping[str, int], teacher_path: str) -> None:
    """Compares token-to-id maps: equal sizes prove nothing, and heads may be padded differently."""
    if not (differences := student.items() ^ teacher.items()):
        return
    token, _ = min(differences, key=lambda item: (item[1], item[0]))
    ours, theirs = (f"id {ids[token]}" if token in ids else "unknown" for ids in (student, teacher))
    raise UserError(
        f"teacher.path: {teacher_path} has another tokenizer than the student: {token!r} is {ours} to the student and "
        f"{theirs} to the teacher ({len(dict(differences))} tokens differ). Choose a teacher of the student's family."
    )


def as_teacher_reads(group: Group, renderer: Renderer, config: TeacherConfig) -> Group:
    """The same sampled ids, after the teacher's own prompts."""
    prompt_for = cache(partial(_teachers_prompt, renderer, config))  # so that a group still shares one

    def read(rollout: Rollout) -> Rollout:
        if not rollout.episode:
            return replace(rollout, prompt=prompt_for(rollout.prompt))
        transcripts = [_with_prompt(one, prompt_for(one.prompt)) for one in rollout.transcripts]
        return replace(rollout, episode=replace(rollout.episode, transcripts=transcripts))

    return [read(rollout.routing_freely()) for rollout in group]


def _teachers_prompt(renderer: Renderer, config: TeacherConfig, students: Prompt) -> Prompt:
    return renderer.prompt(students.row) if config.prompt == "own" else renderer.reencode(students)


def _with_prompt(transcript: Transcript, prompt: Prompt) -> Transcript:
    """The prompts differ only in how many tokens their images take."""
    if not (transcript.prompt.unexpanded and prompt.unexpanded):
        return transcript
    within = transcript.sampled[transcript.prompt.unexpanded.widths.cumsum(0) - 1]
    after = transcript.sampled[len(transcript.prompt.ids) :]
    return Transcript(prompt, transcript.ids, torch.cat([within.repeat_interleave(prompt.unexpanded.widths), after]))
