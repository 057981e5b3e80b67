"""Whether a teacher fits its student, and the prompt that it reads."""

from collections.abc import Mapping

from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.records import Prompt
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


def teachers_prompt(students: Prompt, renderer: Renderer, config: TeacherConfig) -> Prompt:
    return renderer.prompt(students.row) if config.prompt == "own" else renderer.reencode(students)
