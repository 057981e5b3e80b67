"""Generated tasks, which need no download. Their rows never depend on the run's seed."""

import hashlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

from PIL import Image, ImageDraw

from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.records import ImageRef, RawRow

_LARGEST_NUMBER = 30
_HELD_OUT_PROBLEMS = 192
_TRAINING_PICTURES = range(96, 2096)  # each one's seed
_HELD_OUT_PICTURES = [*range(96), *range(2096, 2300)]
_SIDE = 256
_SHAPES = ("circle", "square", "triangle")
_COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black")
_HELD_OUT_OFFICES, _TRAINING_OFFICES = range(128), range(128, 2128)  # each one's seed
_TRAINING_NAMES = "Emma Liam Olivia Noah Sophia James Mia Lucas Grace Henry Alice David Laura Peter Sarah Omar"
_HELD_OUT_NAMES = "Maria Jack Nina Paul Clara Ethan Julia Mark Rose Daniel Helen Leo"


def read_task(name: str, held_out: bool) -> Iterator[RawRow]:
    if name not in _TASKS:
        raise UserError(f"There is no task '{name}'.{did_you_mean(name, list(_TASKS))} Use one of {', '.join(_TASKS)}.")
    for number, row in enumerate(_TASKS[name](held_out), 1):
        yield f"task {name}, {'held-out ' if held_out else ''}row {number}", row


def _arithmetic(held_out: bool) -> list[dict[str, Any]]:
    families = []  # a + b and b + a are one problem, and stay on one side
    for small, large in combinations_with_replacement(range(1, _LARGEST_NUMBER + 1), 2):
        families.append({f"{small} + {large}": small + large, f"{large} + {small}": small + large})
        families.append({f"{large} - {small}": large - small})
    held: dict[str, int] = {}
    training: dict[str, int] = {}
    for family in sorted(families, key=lambda family: _digest(f"side of {min(family)}")):
        (held if len(held) + len(family) <= _HELD_OUT_PROBLEMS else training).update(family)
    answers = held if held_out else training
    return [{"question": f"What is {term}?", "answer": str(answers[term])} for term in sorted(answers, key=_digest)]


@dataclass(frozen=True)
class Figure:
    shape: str
    colour: str
    left: int
    top: int
    side: int


@dataclass(frozen=True)
class Scene:
    figures: tuple[Figure, ...]
    size: tuple[int, int] = (_SIDE, _SIDE)

    def draw(self) -> Image.Image:
        image = Image.new("RGB", self.size, "white")
        pen = ImageDraw.Draw(image)
        for figure in self.figures:
            left, top, right, bottom = figure.left, figure.top, figure.left + figure.side, figure.top + figure.side
            if figure.shape == "triangle":
                pen.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], fill=figure.colour)
            elif figure.shape == "square":
                pen.rectangle((left, top, right, bottom), fill=figure.colour)
            else:
                pen.ellipse((left, top, right, bottom), fill=figure.colour)
        return image


def _pictures(held_out: bool, only_colours: bool = False) -> list[dict[str, Any]]:
    numbers = _HELD_OUT_PICTURES if held_out else _TRAINING_PICTURES
    return [_picture_row(number, question=0 if only_colours else number) for number in numbers]


def _picture_row(number: int, question: int) -> dict[str, Any]:
    chance = random.Random(number)
    count, half = chance.randint(1, 3), _SIDE // 2
    # Shapes, colours and quarters all differ within a picture, so that each question has one answer.
    shapes, colours = chance.sample(_SHAPES, count), chance.sample(_COLOURS, count)
    quarters = chance.sample(range(4), count)
    figures = []
    for shape, colour, quarter in zip(shapes, colours, quarters, strict=True):
        side = chance.randint(half * 3 // 8, half - 12)
        left, top = (half * cell + chance.randint(4, half - side - 4) for cell in divmod(quarter, 2))
        figures.append(Figure(shape, colour, left, top, side))
    questions = [
        {"question": f"What colour is the {shapes[0]}?", "answer": colours[0]},
        {"question": f"What shape is the {colours[0]} object?", "answer": shapes[0]},
        {"question": "How many shapes are there?", "answer": str(count)},
        {"question": "Describe the picture in one short sentence."},
    ]
    scene = Scene(tuple(figures))
    return {"image": ImageRef(scene, _digest(repr(scene))), **questions[question % len(questions)]}


def _lockers(held_out: bool) -> list[dict[str, Any]]:
    """For `truestep.environments.office`. Bosses and numbers are drawn anew each time, so none can be remembered."""
    rows = []
    for number in _HELD_OUT_OFFICES if held_out else _TRAINING_OFFICES:
        chance = random.Random(number)
        people = chance.sample((_HELD_OUT_NAMES if held_out else _TRAINING_NAMES).split(), 4)
        bosses = dict(zip(people, people[1:] + people[:1], strict=True))
        lockers = dict(zip(people, chance.sample(range(1000, 10_000), len(people)), strict=True))
        question = f"What is the locker number of {people[0]}'s boss?"
        rows.append({"question": question, "answer": str(lockers[people[1]]), "bosses": bosses, "lockers": lockers})
    return rows


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


_TASKS: dict[str, Callable[[bool], list[dict[str, Any]]]] = {
    "arithmetic": _arithmetic,
    "lockers": _lockers,
    "shapes": _pictures,
    "colours": partial(_pictures, only_colours=True),
}
