"""What the loop asks of a teacher, and the routing of rows between several."""

from collections.abc import Sequence
from typing import Protocol

from truestep.data.row import Row
from truestep.records import Rollout, TeacherScores
from truestep.teachers.config import TeacherConfig
from truestep.teachers.pairing import teacher_of


class Teacher(Protocol):
    def score(self, rows: Sequence[Row], groups: Sequence[Sequence[Rollout]]) -> list[list[TeacherScores]]:
        """Scores the very ids that the student sampled. Each group was sampled for the row beside it."""


class RoutedTeachers:
    def __init__(self, teachers: Sequence[Teacher], configs: Sequence[TeacherConfig]) -> None:
        self._teachers, self._configs = teachers, configs

    def score(self, rows: Sequence[Row], groups: Sequence[Sequence[Rollout]]) -> list[list[TeacherScores]]:
        routes = [teacher_of(row, self._configs) for row in rows]
        scores: dict[int, list[TeacherScores]] = {}
        for route, teacher in enumerate(self._teachers):
            served = [index for index in range(len(rows)) if routes[index] == route]
            results = teacher.score([rows[i] for i in served], [groups[i] for i in served])
            scores.update(zip(served, results, strict=True))
        return [scores[index] for index in range(len(rows))]
