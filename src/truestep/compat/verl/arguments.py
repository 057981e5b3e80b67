"""verl's arguments, with an account of what became of each: it is read, ignored for a reason, or refused."""

import json
import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from truestep.compat.ledger import Ledger
from truestep.compat.verl.hydra import read_words
from truestep.compat.verl.ignored import NO_EFFECT, reason_to_ignore
from truestep.compat.verl.keys import ANY_TEACHER, KEYS, MAPPINGS, RENAMED, TEACHERS
from truestep.compat.verl.lacking import lack_of
from truestep.errors import UserError
from truestep.recipes.tree import MAX_DEPTH

_INTERPOLATION = re.compile(r"(?<!\\)\$\{([^{}]*)\}")
_KNOWN = (*KEYS, *MAPPINGS)
_VARIABLES = "ray_kwargs.ray_init.runtime_env.env_vars."
_VALUES = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class Arguments(Ledger):
    """Indexing gives a key's value, or verl's default, and counts the key as translated."""

    def __init__(self, words: Sequence[str]) -> None:
        written = read_words(words)
        old_keys = [key for key, value in written.items() if _renamed(key) != key and value is not None]
        self._as_written = {_renamed(key): key for key in old_keys}
        given = {key: value for key, value in written.items() if _renamed(key) == key}
        given |= {_renamed(key): written[key] for key in old_keys}  # as in verl, the old key wins
        super().__init__("arguments of verl", given)
        if old_keys:
            self.notices.append(f"{', '.join(old_keys)}: applied as in earlier releases of verl, which had these keys.")

    def __getitem__(self, key: str) -> Any:
        kind, default = KEYS[_generic(key)]
        self._read.add(key)
        if key not in self._given:
            return self._resolved(default, key)
        try:
            return TypeAdapter(kind, config=_VALUES).validate_python(self._resolved(self._given[key], key))
        except ValidationError as error:
            expected = error.errors()[0]["msg"].replace("Input should", "it should", 1)
            raise UserError(f"{self._spelt(key)}: {expected}. Correct it.") from None

    def given(self, key: str) -> Any:
        """None if the script leaves the key alone."""
        return self[key] if key in self._given else None

    def names_under(self, section: str) -> list[str]:
        below = [key.removeprefix(f"{section}.") for key in self._given if key.startswith(f"{section}.")]
        return list(dict.fromkeys(key.partition(".")[0] for key in below))

    def unread_under(self, section: str) -> list[str]:
        given = (key for key, value in self._given.items() if value not in (None, {}))
        return [key for key in given if key.startswith(f"{section}.") and key not in self._read]

    def mapping(self, section: str) -> dict[str, Any]:
        """What is given below `section`, nested again, without the keys that have a meaning of their own."""
        assert _generic(section) in MAPPINGS
        nested: dict[str, Any] = {}
        for key, value in self._given.items():
            generic = _generic(key)
            if key.startswith(f"{section}.") and not (generic in KEYS or reason_to_ignore(generic) or lack_of(generic)):
                self._read.add(key)
                *parents, name = key.removeprefix(f"{section}.").split(".")
                place = nested
                for parent in parents:
                    if not isinstance(place.get(parent), dict):
                        place[parent] = {}
                    place = place[parent]
                place[name] = self._resolved(value, key)
        return nested

    def variables(self) -> dict[str, str]:
        """The environment variables for verl's workers. Their values may be secrets."""
        keys = [key for key, value in self._given.items() if key.startswith(_VARIABLES) and value is not None]
        self._read.update(keys)
        values = {key.removeprefix(_VARIABLES): self._resolved(self._given[key], key) for key in keys}
        return {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}

    def _name(self, key: str) -> str:
        return self._as_written.get(key, key)

    def _reason_to_ignore(self, key: str) -> str | None:
        generic, value = _generic(key), self._given[key]
        reason = reason_to_ignore(generic)
        if lack := lack_of(generic):
            if value in lack.off:
                return NO_EFFECT
            self.refuse(key, lack.reason)
            return None
        is_empty_section = value in (None, {}) and any(f"{known}.".startswith(f"{generic}.") for known in _KNOWN)
        if reason or is_empty_section or generic in KEYS or generic.startswith(tuple(f"{m}." for m in MAPPINGS)):
            return reason or NO_EFFECT
        self.refuse(key, f"this key is unknown, and could change what is learnt. {_suggestion(generic)}")
        return None

    def _spelt(self, key: str) -> str:
        value = self._given[key] if key in self._given else KEYS[_generic(key)].default
        text = value if isinstance(value, str) else json.dumps(value)
        return f"{self._name(key)}={text[:200]}{'' if key in self._given else ' (the default)'}"

    def _resolved(self, value: Any, key: str, depth: int = 0) -> Any:
        """With OmegaConf's `${other.key}` and `${oc.env:NAME}` filled in."""
        if isinstance(value, list):
            return [self._resolved(item, key, depth) for item in value]
        if not isinstance(value, str):
            return value
        if depth > MAX_DEPTH:
            raise UserError(f"{key}: its ${{...}} never come to an end. Write the value out.")
        if whole := _INTERPOLATION.fullmatch(value):
            return self._referred_to(whole[1], key, depth)
        return _INTERPOLATION.sub(lambda found: str(self._referred_to(found[1], key, depth)), value)

    def _referred_to(self, name: str, key: str, depth: int) -> Any:
        if name.startswith("oc.env:"):
            variable, comma, fallback = name.removeprefix("oc.env:").partition(",")
            if variable in os.environ or comma:
                return os.environ.get(variable, fallback.strip(" '\""))
        elif name in self._given or (name in KEYS and KEYS[name].default is not None):
            return self._resolved(self._given[name] if name in self._given else KEYS[name].default, key, depth + 1)
        raise UserError(f"{key}: ${{{name}}} has no value here. Let the shell fill it in.")


def _generic(key: str) -> str:
    return re.sub(rf"^{re.escape(TEACHERS)}\.[^.]+", ANY_TEACHER, key)


def _renamed(key: str) -> str:
    old = next((old for old in RENAMED if f"{key}.".startswith(f"{old}.")), None)
    return RENAMED[old] + key.removeprefix(old) if old else key


def _suggestion(key: str) -> str:
    same_name = [known for known in _KNOWN if known.rpartition(".")[2] == key.rpartition(".")[2]]
    near = get_close_matches(key, same_name, n=1, cutoff=0) or get_close_matches(key, _KNOWN, n=1, cutoff=0.9)
    return f"Write {near[0]} if you mean that, or remove it" if near else "Remove it if it only tunes verl"
