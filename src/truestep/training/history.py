"""How a model was trained and prompted. It travels with each export, so it holds no local path and no reward's keys."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from truestep.data.render import Renderer
from truestep.recipes.recipe import Recipe
from truestep.records import Row
from truestep.runs.origin import START

_FILE = "truestep_history.json"
_PROMPTING = ("system", "prompt", "instruction", "template_kwargs")
_EXAMPLE_CHARACTERS = 4000

Form = Literal["chat", "plain", "document"]


class Example(BaseModel):
    """A prompt as the model got it."""

    text: str
    form: Form

    @classmethod
    def of(cls, row: Row, renderer: Renderer, recipe: Recipe) -> Self:
        kind = recipe.algorithm.row_kind
        prompt = renderer.prompt(row) if kind == "prompt" else renderer.replies(row, kind)[0].prompt
        if kind != "prompt" and len(prompt.ids) <= 1:
            return cls(text="", form="document")
        is_chat = renderer.tokenizer.chat_template and (recipe.data.chat_template or isinstance(row.bare_prompt, list))
        text, half = prompt.text, _EXAMPLE_CHARACTERS // 2
        text = text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"
        return cls(text=text, form="chat" if is_chat else "plain")


class History(BaseModel):
    origin: str
    """The model before the first stage: a hub id, or a folder's name."""
    stages: list[dict[str, Any]] = []
    prompting: dict[str, Any] = {}
    """The last stage's keys of the `data` section, with `chat_template` as true, false or `own`."""
    example: Example | None = None

    @classmethod
    def read(cls, model: str) -> Self | None:
        try:
            return cls.model_validate_json(Path(model, _FILE).read_bytes())
        except (OSError, ValidationError):
            return None

    @classmethod
    def after(cls, start: str, recipe: Mapping[str, Any], steps: int | None, example: Example | None) -> "History":
        """One more stage, from the plain model `start`. `recipe` has the paths as the user gave them."""
        before, data = cls.read(start) or cls(origin=public_name(recipe["model"]["path"])), recipe["data"]
        template = data.get("chat_template", True)
        prompting = {key: data[key] for key in _PROMPTING if data.get(key)}
        prompting["chat_template"] = template if isinstance(template, bool) else "own"
        stages = [*before.stages, _stage(recipe, steps)]
        return History(origin=before.origin, stages=stages, prompting=prompting, example=example)

    @classmethod
    def of_adapter(cls, adapter: Path, base: str) -> "History":
        before = cls.read(base) or cls(origin=public_name(base))
        stages = [*before.stages, {"adapter": public_name(os.path.abspath(adapter))}]
        return cls.read(str(adapter)) or before.model_copy(update={"stages": stages})

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(self.model_dump_json(indent=1) + "\n", encoding="utf-8")


def public_name(path: str) -> str:
    """A hub id as it is, and of a local path only its end, as `./name`."""
    place = Path(path)
    if not place.is_absolute():
        return path
    return f"./{place.parent.name}/{place.name}" if place.name in ("model", START) else f"./{place.name}"


def _stage(recipe: Mapping[str, Any], steps: int | None) -> dict[str, Any]:
    facts = {
        "algorithm": recipe["algorithm"]["name"],
        "steps": "in a loop of one's own" if steps is None else steps,
        "lora": recipe["model"]["lora"],
        "lr": None if steps is None else recipe["optimizer"]["lr"],
        "data": [_source_name(source) for source in _listed(recipe["data"]["train"])],
        "rewards": [reward["name"] or public_name(reward["fn"]) for reward in recipe["rewards"]],
        "teachers": [public_name(teacher["path"]) for teacher in _listed(recipe["teacher"])],
    }
    return {name: fact for name, fact in facts.items() if fact or fact == 0}


def _source_name(source: str | Mapping[str, Any]) -> str:
    return public_name(source if isinstance(source, str) else source.get("hub") or source["task"])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
