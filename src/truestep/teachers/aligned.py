"""A teacher with another tokenizer. It scores its own spelling of a completion, which is compared chunk by chunk."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice

import torch

from truestep.data.render import Renderer
from truestep.interfaces import Teacher
from truestep.models.vocabulary import Vocabulary
from truestep.records import Group, Prompt, Rollout, TeacherOutput, flat, regrouped
from truestep.teachers.chunks import Chunk, chunks_of
from truestep.teachers.spelling import Spelling

_LEAST_TAIL = 1e-7
_Guess = tuple[list[int], list[float], float]  # one token's top ids, their log-probs, and that of the tail


@dataclass(frozen=True)
class Side:
    spelling: Spelling
    vocabulary: Vocabulary  # all of whose ends count as one


@dataclass(frozen=True)
class _Respelled:
    rollout: Rollout  # the teacher's
    ours: list[bytes]  # the student's tokens, without an end
    theirs: list[bytes]
    chunks: list[Chunk]  # the two ends are the last


class AlignedTeacher:
    def __init__(self, teacher: Teacher, renderer: Renderer, own: Side, student: Side, context: float) -> None:
        """`teacher` scores the rollouts that it is given as they are. It takes `context` tokens."""
        self._teacher, self._renderer, self._own, self._student, self._context = (
            teacher,
            renderer,
            own,
            student,
            context,
        )
        self._not_drawn = {*student.vocabulary.banned, *student.vocabulary.end_ids}

    def score(self, groups: Sequence[Group]) -> list[list[TeacherOutput]]:
        prompt_for = cache(lambda prompt: self._renderer.prompt(prompt.row))
        respelled = [self._respell(rollout, prompt_for(rollout.prompt)) for rollout in flat(groups)]
        scored = self._teacher.score(regrouped((one.rollout for one in respelled), groups))
        outputs = (output for group in scored for output in group)
        return regrouped(map(self._in_students_tokens, respelled, outputs), groups)

    def _respell(self, rollout: Rollout, prompt: Prompt) -> _Respelled:
        ids, (end, *_) = rollout.ids.tolist(), self._own.vocabulary.end_ids
        ends = ids[-1] in self._student.vocabulary.end_ids
        ours = [self._student.spelling.of_id[id_] for id_ in ids[: len(ids) - ends]]
        if ours and prompt.text[-1:].isspace() and not rollout.prompt.text[-1:].isspace():
            ours[0] = ours[0].removeprefix(b" ")  # it only parts the reply from the student's template
        # A byte that is no UTF-8 becomes one other byte, so that the rest stays in line.
        text = re.sub("[\udc80-\udcff]", "?", b"".join(ours).decode(errors="surrogateescape"))
        their_ids = self._own.spelling.encode(text)
        theirs = [self._own.spelling.of_id[id_] for id_ in their_ids]
        room = int(min(self._context - len(prompt.ids), len(their_ids) + ends))
        chunks = [x._replace(is_same=x.is_same and x.theirs.stop <= room) for x in chunks_of(ours, theirs)]
        if ends:
            chunks.append(Chunk(range(len(ours), len(ids)), range(len(theirs), len(theirs) + 1), room > len(theirs)))
        if room < 1:  # it is still asked about something, so that every rollout has an answer
            prompt, room = Prompt(torch.tensor([end]), row=prompt.row), 1
        own = Rollout(prompt, torch.tensor([*their_ids, end][:room]), group=rollout.group)
        return _Respelled(own, ours, theirs, chunks)

    def _in_students_tokens(self, both: _Respelled, scores: TeacherOutput) -> TeacherOutput:
        assert scores.top_ids is not None and scores.top_logprobs is not None
        own = scores.logprobs.double().tolist()
        width = min(scores.top_ids.shape[1], self._student.vocabulary.size - len(self._not_drawn))
        candidates = [
            dict(zip(ids, its, strict=True)) | {id_: math.exp(logprob)}
            for ids, its, id_, logprob in zip(
                scores.top_ids.tolist(),
                scores.top_logprobs.double().exp().tolist(),
                both.rollout.ids.tolist(),
                own,
                strict=True,
            )
        ]
        logprobs, numbers, taught, guesses = [], [], [], []
        for number, chunk in enumerate(both.chunks):
            share = math.fsum(own[at] for at in chunk.theirs) / len(chunk.ours) if chunk.is_same else 0.0
            logprobs += [share] * len(chunk.ours)
            numbers += [number] * len(chunk.ours)
            taught += [chunk.is_same] * len(chunk.ours)
            masses = self._masses(both, chunk, candidates) if chunk.is_same else [{}] * len(chunk.ours)
            guesses += [self._top(its, width) for its in masses]
        top_ids, *others = zip(*guesses, strict=True)
        values = (torch.tensor(its, dtype=torch.float64) for its in others)
        own_logprobs = torch.tensor(logprobs, dtype=torch.float64)
        return TeacherOutput(
            own_logprobs,
            torch.tensor(top_ids),
            next(values),
            next(values),
            None,
            torch.tensor(taught),
            torch.tensor(numbers),
        )

    def _masses(self, both: _Respelled, chunk: Chunk, candidates: list[dict[int, float]]) -> list[dict[int, float]]:
        """For each of the student's tokens, what the teacher expects there, in the student's ids. It is approximate.

        Each of the teacher's top tokens gives its probability to the student's longest token that it begins with.
        Within a token of the teacher's, only those count that begin as that one has so far.
        """
        starts = list(accumulate((len(x) for x in both.theirs[chunk.theirs.start : chunk.theirs.stop - 1]), initial=0))
        found = []
        for offset in accumulate((len(x) for x in both.ours[chunk.ours.start : chunk.ours.stop - 1]), initial=0):
            at = chunk.theirs[within := bisect_right(starts, offset) - 1]
            so_far = both.theirs[at][: offset - starts[within]] if offset else b""
            masses: dict[int, float] = defaultdict(float)
            for id_, mass in candidates[at].items():
                if (ours := self._continuation(id_, so_far)) is not None:
                    masses[ours] += mass
            whole = sum(masses.values()) + min(candidates[at].values()) if so_far else 1
            found.append({id_: mass / whole for id_, mass in masses.items() if mass})
        return found

    def _continuation(self, their_id: int, so_far: bytes) -> int | None:
        if their_id in self._own.vocabulary.end_ids:
            return None if so_far else self._student.vocabulary.end_ids[0]
        text = self._own.spelling.of_id.get(their_id, b"")
        id_ = self._student.spelling.longest_prefix(text[len(so_far) :]) if text.startswith(so_far) else None
        return id_ if id_ is not None and id_ < self._student.vocabulary.size else None

    def _top(self, masses: dict[int, float], width: int) -> _Guess:
        """Other ids fill the row up, each with the mean probability of those that the teacher did not name."""
        vocabulary, ids = self._student.vocabulary, sorted(masses, key=masses.__getitem__, reverse=True)[:width]
        named, tail = [masses[id_] for id_ in ids], max(1 - math.fsum(masses[id_] for id_ in ids), _LEAST_TAIL)
        unnamed = (id_ for id_ in reversed(range(vocabulary.size)) if id_ not in masses and id_ not in self._not_drawn)
        fill, mean = list(islice(unnamed, width - len(ids))), tail / (vocabulary.size - len(ids))
        logprobs = [*map(math.log, named), *[math.log(mean)] * len(fill)]
        return ids + fill, logprobs, math.log(max(tail - mean * len(fill), _LEAST_TAIL))
