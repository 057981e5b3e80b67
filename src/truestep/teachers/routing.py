"""Gives each group to the teacher that serves its row."""

from collections.abc import Sequence
from dataclasses import replace

from truestep.errors import UserError
from truestep.interfaces import Teacher
from truestep.records import Group, Row
from truestep.teachers.config import Teaching


class RoutedTeachers:
    def __init__(self, teachers: Sequence[Teacher], configs: Sequence[Teaching]) -> None:
        self.members, self._configs = teachers, configs

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """With the log-probs of the teacher that serves each one's row."""
        routes, scored = [teacher_of(group[0].prompt.row, self._configs) for group in groups], list(groups)
        for route, teacher in enumerate(self.members):
            served = [index for index in range(len(groups)) if routes[index] == route]
            for index, results in zip(served, teacher.score([groups[i] for i in served]), strict=True):
                scored[index] = [replace(r, teacher=its) for r, its in zip(groups[index], results, strict=True)]
        return scored


def teacher_of(row: Row, teachers: Sequence[Teaching]) -> int:
    for index, teacher in enumerate(teachers):
        if not teacher.serves or str(row.columns.get(teacher.column)) in map(str, teacher.serves):
            return index
    column = teachers[0].column
    if row.columns.get(column) is None:
        raise UserError(f"{row.origin} has no '{column}' to choose a teacher by. Add it, or set each teacher's column.")
    raise UserError(f"{row.origin}: no teacher serves {column} {row.columns[column]!r}. Add it to one's `serves`.")
