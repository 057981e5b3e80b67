"""What the loop asks of a teacher, and the routing of rows between several."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from truestep.records import Group, TeacherScores
from truestep.teachers.config import TeacherConfig
from truestep.teachers.pairing import teacher_of


class Teacher(Protocol):
    def score(self, groups: Sequence[Group]) -> list[list[TeacherScores]]:
        """Scores the very ids that the student sampled."""


class RoutedTeachers:
    def __init__(self, teachers: Sequence[Teacher], configs: Sequence[TeacherConfig]) -> None:
        self._teachers, self._configs = teachers, configs

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """With the log-probs of the teacher that serves each one's row."""
        routes, scored = [teacher_of(group[0].prompt.row, self._configs) for group in groups], list(groups)
        for route, teacher in enumerate(self._teachers):
            served = [index for index in range(len(groups)) if routes[index] == route]
            for index, results in zip(served, teacher.score([groups[i] for i in served]), strict=True):
                scored[index] = [replace(r, teacher=its) for r, its in zip(groups[index], results, strict=True)]
        return scored
