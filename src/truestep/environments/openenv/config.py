"""The `environment.openenv` section."""

from typing import Any
from urllib.parse import urlsplit

from pydantic import field_validator

from truestep.config import IN_MEMORY, Function, Section


class OpenEnvConfig(Section):
    server: Function
    """A URL. Or the environment's class, or its app, as `file.py:name`, which then runs in the workers."""
    text_field: str | None = None
    """The action's field that takes the model's whole turn. Unset: the model acts by calling tools."""
    show: list[str] | None = None
    """The observation's fields that the model sees. Unset: all but `metadata`."""

    @property
    def url(self) -> str | None:
        return self.server if isinstance(self.server, str) and "://" in self.server else None

    @field_validator("server")
    @classmethod
    def _check_server(cls, value: Any) -> Any:
        if not isinstance(value, str) or value.startswith(IN_MEMORY):
            return value
        if "://" not in value:
            if ":" not in value or not value.rpartition(":")[2].replace(".", "_").isidentifier():
                raise ValueError("give a URL such as http://localhost:8000, or file.py:name; nothing is downloaded")
            return value
        parts = urlsplit(value.strip())
        if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname or parts.port == 0:
            raise ValueError("give a URL such as http://localhost:8000")
        if parts.username or parts.query:
            raise ValueError("give the URL without a password or a query, as the run's folder records it")
        path = parts.path.rstrip("/").removesuffix("/ws").removesuffix("/web")
        return f"{parts.scheme.replace('ws', 'http')}://{parts.netloc}{path}"

    @field_validator("show", mode="before")
    @classmethod
    def _accept_one_field(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value
