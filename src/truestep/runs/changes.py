"""What differs between a run and the recipe that would resume it, and whether that may be."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from truestep.config import Section
from truestep.errors import UserError
from truestep.messages import did_you_mean
from truestep.recipes.load import recipe_values
from truestep.recipes.recipe import Recipe
from truestep.recipes.schema import all_keys, forms_at
from truestep.rewards.dependencies import DOUBTFUL
from truestep.runs.fingerprints import READS
from truestep.runs.origin import START
from truestep.servers.config import ServerConfig
from truestep.teachers.config import SelfTeacherConfig

OPERATIONAL = (
    *("steps", "epochs", "output", "engine", "sampler", "cluster", "log", "checkpoint"),
    *("scoring.workers", "scoring.in_process", "scoring.max_failure_share"),
    *("eval.every", "model.device", "teacher.device", "model.compile", "teacher.compile"),
    *(f"rewards.{key}" for key in ("timeout", "device", "judge", "concurrency", "api_key_env")),
    "data.encoding",
    *(
        f"environment.{key}"
        for key in ("timeout", "max_error_share", "concurrency", "workers", "in_process", "schedule")
    ),
    *(f"environment.mcp.{key}" for key in ("url", "headers", "cwd", "start_timeout")),
    *(f"teacher.{key}" for key in ("name", *ServerConfig.model_fields)),
)
_OF_AN_ADAPTER = (".rank", ".targets", ".modules_to_save", ".dora")
_SHAPES_THE_CHECKPOINT = (
    *(f"{model}.lora{key}" for model in ("model", "critic") for key in ("", *_OF_AN_ADAPTER)),
    *("model.freeze_vision", "critic.path", "optimizer.name"),
)
_DATA_KEYS = ("data.train", "data.eval")
_LISTS = ("rewards", "teacher", "environment.tools", "environment.mcp")


@dataclass(frozen=True)
class Settings:
    """All that a resume compares."""

    recipe: Recipe
    fingerprints: Mapping[str, str]
    """Content hashes, by recipe key."""

    def to_json(self) -> dict[str, Any]:
        return {"recipe": recipe_values(self.recipe), "fingerprints": dict(self.fingerprints)}

    @classmethod
    def from_json(cls, record: Mapping[str, Any], path: Path) -> "Settings":
        """Keys that were added since `record` was written take their defaults."""
        try:
            recipe = with_reading_version(Recipe.model_validate(record.get("recipe")), 1)
            return cls(recipe, record.get("fingerprints", {}))
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"])) or "the recipe"
            raise UserError(
                f"{path}: this release does not know what is recorded for {key}. Upgrade truestep, or use a new output."
            ) from None


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any
    read: tuple[str, ...] = ()
    """Of a function: the changed globals, helpers and files that it depends on."""

    def __str__(self) -> str:
        old, new = (json.dumps(value, ensure_ascii=False)[:200] for value in (self.old, self.new))
        if self.read:
            return f"{self.key}: {new} depends on {', '.join(self.read[:5])}, which changed"
        return f"{self.key}: the content of {new} changed" if old == new else f"{self.key}: was {old}, is now {new}"


def with_reading_version(recipe: Recipe, version: int) -> Recipe:
    """Unless it names one itself."""
    if "reading_version" in recipe.data.model_fields_set:
        return recipe
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"reading_version": version})})


def find_changes(old: Settings, new: Settings) -> list[Change]:
    """Those that are not operational."""
    changes = []
    for key, was, now in _pairs("", _comparable(old.recipe), _comparable(new.recipe)):
        differs = _as_text(was) != _as_text(now)
        if key in old.fingerprints and key in new.fingerprints:
            held_out_share = isinstance(was, float) or isinstance(now, float)
            differs = old.fingerprints[key] != new.fingerprints[key] or (differs and held_out_share)
        left_to_the_run = (key == "optimizer.schedule_steps" and now is None) or (
            key == "data.reading_version" and "reading_version" not in new.recipe.data.model_fields_set
        )
        read = () if differs else _changed_dependencies(key, old, new, doubtful=False)
        if (differs or read) and not left_to_the_run and not is_under(key, OPERATIONAL):
            changes.append(Change(key, recipe_values(was), recipe_values(now), read))
    return [change for change in changes if not _is_only_recorded(change, changes)]


def _is_only_recorded(change: Change, changes: Sequence[Change]) -> bool:
    """A commit that an earlier release did not record, or that came with another path."""
    model = re.fullmatch(r"((model|teacher|critic|rewards)(\.[0-9]+)?)\.revision", change.key)
    has_moved = model and any(each.key in (f"{model[1]}.path", f"{model[1]}.model") for each in changes)
    return bool(model and (None in (change.old, change.new) or has_moved))


def find_doubts(old: Settings, new: Settings) -> list[Change]:
    """Of what functions read, the differences that may be no change of a setting, and so refuse nothing."""
    pairs = _pairs("", _comparable(old.recipe), _comparable(new.recipe))
    changes = (Change(key, was, now, _changed_dependencies(key, old, new, doubtful=True)) for key, was, now in pairs)
    return [change for change in changes if change.read]


def _changed_dependencies(key: str, old: Settings, new: Settings, doubtful: bool) -> tuple[str, ...]:
    """Only those that both sides have: a function's own state has no hash, and older runs recorded none at all."""
    names = []
    for name, was in old.fingerprints.items():
        now = new.fingerprints.get(name, was)
        differs = was.removeprefix(DOUBTFUL) != now.removeprefix(DOUBTFUL)
        if name.startswith(key + READS) and differs and (DOUBTFUL in was + now) == doubtful:
            names.append(name.removeprefix(key + READS))
    return tuple(names)


def is_under(key: str, prefixes: Collection[str]) -> bool:
    """`rewards.1.weight` is under `rewards`, `rewards.1` and `rewards.weight`."""
    spellings = (key, re.sub(r"\.[0-9]+(?=\.)", "", key, count=1), re.sub(r"^teacher\.(?![0-9])", "teacher.0.", key))
    return any(f"{spelling}.".startswith(f"{prefix}.") for spelling in spellings for prefix in prefixes)


def check_allowed_keys(allow_change: Collection[str]) -> None:
    for key in allow_change:
        if not forms_at(Recipe, key.split(".")):
            known = [".".join(parts) for parts in all_keys(Recipe)]
            same_name = [name for name in known if name.endswith(f".{key}")]
            hint = did_you_mean(same_name[-1] if same_name else key, known)
            raise UserError(
                f"--allow-change (allow_change=): '{key}' is not a recipe key.{hint} Name a key or a section."
            )


def refuse_reshaping(changes: Sequence[Change], run: Path) -> None:
    fixed = (*_SHAPES_THE_CHECKPOINT, *(["model.path"] if (run / START).is_dir() else []))
    if reshaping := [change for change in changes if change.key in fixed]:
        raise UserError(
            f"The checkpoints in {run} cannot be loaded after this change:\n{_listed(reshaping)}\n"
            f"Undo it, or use a new output (model.path={run} starts that from this run's weights)."
        )


def refuse_unless_allowed(changes: Sequence[Change], allow_change: Collection[str], run: Path) -> None:
    if refused := [change for change in changes if not is_under(change.key, allow_change)]:
        flags = " ".join(f"--allow-change {change.key}" for change in refused)
        raise UserError(
            f"{run} holds a run with other settings:\n{_listed(refused)}\n"
            f"Undo that, use a new output, or go on with the change by adding {flags} "
            f"(from Python, allow_change={json.dumps([change.key for change in refused])})."
        )


def _listed(changes: Sequence[Change]) -> str:
    return "\n".join(f"  {change}" for change in changes)


def _comparable(recipe: Recipe) -> Recipe:
    """As it would be read back from a manifest, and with a single teacher never in a list."""
    values = json.loads(json.dumps(recipe_values(recipe)))
    if len(recipe.teachers) == 1 and isinstance(recipe.teacher, list):
        values["teacher"] = values["teacher"][0]
    return Recipe.model_validate(values)


def _as_text(value: Any) -> str:
    return json.dumps(recipe_values(value), sort_keys=True)


def _are_of_other_kinds(key: str, old: Section, new: Any) -> bool:
    """So that they have no key in common that would tell."""
    is_reward = key.startswith("rewards.") and type(old) is not type(new)
    return is_reward or isinstance(old, SelfTeacherConfig) != isinstance(new, SelfTeacherConfig)


def _pairs(key: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    """The two values of each key, as deep as both recipes have the same shape."""
    if key in _DATA_KEYS or (isinstance(old, Section) and _are_of_other_kinds(key, old, new)):
        children = None
    elif isinstance(old, Section) and isinstance(new, Section):
        children = [(name, value, getattr(new, name)) for name, value in old if hasattr(new, name)]
    elif isinstance(old, dict) and isinstance(new, dict):
        children = [(name, old.get(name, "(not set)"), new.get(name, "(not set)")) for name in old | new]
    elif key in _LISTS and isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        children = [(str(index), *pair) for index, pair in enumerate(zip(old, new, strict=True))]
    else:
        children = None
    if children is None:
        yield key, old, new
    for name, was, now in children or []:
        yield from _pairs(f"{key}.{name}" if key else name, was, now)
