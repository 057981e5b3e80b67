"""Makes a recipe's paths absolute, each from the place where it was written."""

import os
import re

from truestep.config import IN_MEMORY
from truestep.data.own_template import is_template_text
from truestep.recipes.tree import Key, Origin, dotted

_POSITION = r"(\.[0-9]+)?"
_MODEL_KEY = re.compile(rf"(model|teacher|critic){_POSITION}\.path")
_FUNCTION_KEY = re.compile(
    rf"rewards{_POSITION}\.fn|algorithm\.(advantage|loss)|environment\.(tools|factory|respond|agent)(\..+)?"
    r"|environment\.openenv\.server"
)
_FILE_KEY = re.compile(
    rf"output|sampler\.folder|(sampler|teacher{_POSITION})\.install|data\.train{_POSITION}|data\.eval(\..+)?", re.DOTALL
)
_OF_AN_ENVIRONMENT = re.compile(r"environment\.(mcp\.[0-9]+\.cwd|verl\.\w+_path)")
_SOURCE_FIELDS = ("hub", "config", "split", "revision", "task")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def anchored(text: str, key: Key, origin: Origin) -> str:
    """`text` as it is, unless `key` holds a path."""
    name = dotted(key)
    if text.startswith(IN_MEMORY):
        return text
    if _MODEL_KEY.fullmatch(name):
        return folder_or_hub_id(text, key, origin)
    if _FUNCTION_KEY.fullmatch(name):
        place, _, function = text.rpartition(":")
        return f"{_absolute(place, key, origin)}:{function}" if place.endswith(".py") else text
    if name == "data.chat_template":  # a word, such as a quoted `false`, is no path
        return text if is_template_text(text) or text.isalnum() else _absolute(text, key, origin)
    if _OF_AN_ENVIRONMENT.fullmatch(name):
        return _absolute(text, key, origin)
    if name.startswith(("data.train", "data.eval")) and key[-1] == "hub":
        return folder_or_hub_id(text, key, origin)
    if _FILE_KEY.fullmatch(name) and key[-1] not in _SOURCE_FIELDS:
        return _absolute(text, key, origin)
    return text


def _absolute(text: str, key: Key, origin: Origin) -> str:
    if not text.strip() or re.search(r"[\x00-\x1f\ud800-\udfff]", text):
        raise origin.error(f"{dotted(key)} is {text!r}, which is no path. Name a file or folder.")
    if re.match(r"[a-z][a-z0-9]+://", text):
        raise origin.error(f"{dotted(key)} is a URL. Use a local path, or an id on the Hugging Face hub.")
    return os.path.abspath(origin.folder / os.path.expanduser(text))


def folder_or_hub_id(text: str, key: Key, origin: Origin) -> str:
    local = _absolute(text, key, origin)
    if not _HUB_ID.fullmatch(text) or os.path.isdir(local):
        return local
    if os.path.isdir(text):  # it would be loaded, in place of what the hub has
        raise origin.error(
            f"{dotted(key)}: there is no folder {local}, and paths in a recipe file are relative to that file. "
            f"Write {os.path.abspath(text)} if you mean that folder."
        )
    return text
