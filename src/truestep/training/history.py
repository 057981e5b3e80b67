"""How a model was trained and prompted. It travels with each export, so it holds no row, local path or reward's key."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from truestep.data.names import INPUTS, fold
from truestep.data.prompt_template import PromptTemplate
from truestep.data.render import Renderer
from truestep.models.config import PretrainedConfig
from truestep.recipes.recipe import Recipe
from truestep.records import Row
from truestep.runs.origin import START

_FILE = "truestep_history.json"
_PROMPTING = ("system", "prompt", "instruction", "template_kwargs")
_ROWS_TO_LOOK_AT = 100
_QUESTION = "YOUR QUESTION"


class Example(BaseModel):
    """The shape of the rows' prompts, with stand-ins for all their text."""

    form: Literal["chat", "templated", "plain", "document"]
    question: str = _QUESTION
    has_system: bool = False
    variables: dict[str, Any] = {}
    """Of the chat template."""
    start: str = ""
    """The start token, where a templated prompt lacked it."""

    @classmethod
    def of(cls, rows: Sequence[Row], renderer: Renderer, recipe: Recipe) -> Self:
        row = max(rows[:_ROWS_TO_LOOK_AT], key=_count_parts)
        kind, written, bos = recipe.algorithm.row_kind, row.bare_prompt, renderer.tokenizer.bos_token or ""
        prompt = renderer.prompt(row) if kind == "prompt" else renderer.replies(row, kind)[0].prompt
        if kind != "prompt" and (written == [] or len(prompt.ids) <= 1):
            return cls(form="document", question="YOUR TEXT")
        is_chat = isinstance(written, list) or (renderer.tokenizer.chat_template and recipe.data.chat_template)
        if is_chat and isinstance(written, str) and prompt.text in (written, bos + written):
            question = _question(row, recipe, "YOUR TEMPLATED PROMPT")
            return cls(form="templated", question=question, start=prompt.text.removesuffix(written))
        return cls(
            form="chat" if is_chat else "plain",
            question=_question(row, recipe, _QUESTION),
            has_system=_has_system(row),
            variables={name: _stand_in(name, value) for name, value in (row.template_kwargs or {}).items()},
        )


class History(BaseModel):
    origin: str
    """The model before the first stage: a hub id, or a folder's name."""
    revision: str | None = None
    """Of `origin` on the hub."""
    stages: list[dict[str, Any]] = []
    prompting: dict[str, Any] = {}
    """The last stage's keys of the `data` section, with `chat_template` as true, false or `own`."""
    example: Example | None = None
    quantize: Literal["nf4"] | None = None
    """Of an adapter: how its base was quantised under it."""

    @classmethod
    def read(cls, model: str) -> Self | None:
        try:
            return cls.model_validate_json(Path(model, _FILE).read_bytes())
        except (OSError, ValidationError):
            return None

    @classmethod
    def after(cls, start: str, recipe: Mapping[str, Any], steps: int | None, example: Example | None) -> "History":
        """One more stage, from the plain model `start`. `recipe` has the paths as the user gave them."""
        model, data = recipe["model"], recipe["data"]
        before = cls.read(start) or cls(origin=public_name(model["path"]), revision=model.get("revision"))
        template = data.get("chat_template", True)
        prompting = {key: data[key] for key in _PROMPTING if data.get(key)}
        prompting["chat_template"] = template if isinstance(template, bool) else "own"
        stages = [*before.stages, _stage(recipe, steps)]
        return before.model_copy(update={"stages": stages, "prompting": prompting, "example": example})

    @classmethod
    def of_adapter(cls, adapter: Path, base: PretrainedConfig) -> "History":
        before = cls.read(base.path) or cls(origin=public_name(base.path), revision=base.revision)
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


def _has_system(row: Row) -> bool:
    return bool(row.system) or (isinstance(row.prompt, list) and any(m["role"] == "system" for m in row.prompt))


def _count_parts(row: Row) -> int:
    """Many rows leave an optional column empty."""
    return len(row.prompt_columns) + _has_system(row) + len(row.template_kwargs or ())


def _question(row: Row, recipe: Recipe, otherwise: str) -> str:
    if recipe.data.prompt:
        template = PromptTemplate(recipe.data.prompt)
        return template.fill([_stand_in(name, "") for name in template.names])
    has_input = any(fold(name) in INPUTS for name in row.prompt_columns[1:])
    return "YOUR INSTRUCTION\n\nYOUR INPUT" if has_input else otherwise


def _stand_in(name: str, value: Any) -> Any:
    """A switch or a number gives nothing of the row away."""
    if isinstance(value, list | dict):
        return type(value)()
    return value if isinstance(value, int | float) else f"YOUR {name.upper()}"


def _stage(recipe: Mapping[str, Any], steps: int | None) -> dict[str, Any]:
    facts = {
        "algorithm": recipe["algorithm"]["name"],
        "steps": "in a loop of one's own" if steps is None else steps,
        "lora": {key: value for key, value in (recipe["model"]["lora"] or {}).items() if value},
        "quantize": recipe["model"].get("quantize"),
        "lr": None if steps is None else recipe["optimizer"]["lr"],
        "data": [_source_name(source) for source in _listed(recipe["data"]["train"])],
        "rewards": [reward["name"] or public_name(reward.get("fn") or reward["model"]) for reward in recipe["rewards"]],
        "teachers": [public_name(teacher.get("path", "itself")) for teacher in _listed(recipe["teacher"])],
    }
    return {name: fact for name, fact in facts.items() if fact or fact == 0}


def _source_name(source: str | Mapping[str, Any]) -> str:
    return public_name(source if isinstance(source, str) else source.get("hub") or source["task"])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
