"""One entry of `environment.mcp`."""

import os
import re
import shlex
from itertools import pairwise
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, PositiveFloat, field_validator, model_validator

from truestep.config import Section

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}")
SECRET_NAME = re.compile(
    r"((api|access|secret|private|subscription|functions)[-_]?key|^key|_key|token|secret|passw(or)?d|_pat"
    r"|authorization|x-auth|cookie)$",
    re.IGNORECASE,
)

_REMEDY = "a recipe is written to the run folder, so put it in an environment variable, and write ${NAME} here"
_SECRETS_IN_TEXT = {
    "a URL in it": re.compile(r"(?:://[^/@\s:]*:|https?://(?![^/@\s]*:))([^/@\s]+)@"),
    "it": re.compile(r"(?:^|[:=]\s*)Bearer\s+(\S+)"),
}
_NEEDS_ARGUMENTS = re.compile(r"python[\d.]*|node|npx|bunx|deno|uvx?|docker|(ba)?sh")


class McpConfig(Section):
    command: str | list[str] | None = None
    """Starts a server on stdio, without a shell. Text is split into words as a shell would."""
    url: str | None = None
    """Of a running server, on streamable HTTP. One that ends in `/sse` is on the older transport."""
    cwd: str | None = None
    """Where the command runs. By default the recipe's folder."""
    env: dict[str, str] = Field(default_factory=dict)
    """The command's variables, beside `HOME`, `LOGNAME`, `PATH`, `SHELL`, `TERM` and `USER`."""
    headers: dict[str, str] = Field(default_factory=dict)
    """Of each request to the URL."""
    tools: list[str] = Field(default_factory=list)
    """The server's tools that the model gets. By default all."""
    prefix: str = Field(default="", pattern=r"^[\w.-]*$")
    """Stands before each tool's name, for servers whose tools have the same."""
    start_timeout: PositiveFloat = 60.0
    """Seconds for the server to list its tools, at the start and after it was lost."""

    @property
    def words(self) -> list[str]:
        return _words(self.command or [])

    @property
    def variables(self) -> list[str]:
        """The names of those that it takes from the environment."""
        return VARIABLE.findall(" ".join([*self.words, self.url or "", *self.env.values(), *self.headers.values()]))

    @model_validator(mode="before")
    @classmethod
    def _accept_text(cls, value: Any) -> Any:
        return {key_of_short_form(value): value} if isinstance(value, str | list) else value

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either a command or a url")
        if self.url and (self.env or self.cwd):
            raise ValueError("env and cwd are for a command. A url takes headers")
        if self.command and self.headers:
            raise ValueError("headers are for a url. A command takes env")
        return self

    @field_validator("command")
    @classmethod
    def _check_command(cls, command: str | list[str] | None) -> str | list[str] | None:
        if command is None:
            return None
        if not (words := _words(command)) or not words[0]:
            raise ValueError("it is empty; name the server's program")
        if len(words) == 1 and _NEEDS_ARGUMENTS.fullmatch(os.path.basename(words[0])):
            raise ValueError(f"{words[0]} alone is no server; write one server as ['{words[0]} server.py']")
        if re.match(r"[\w.-]+:\d+(/|$)", words[0]):
            raise ValueError("a URL begins with http:// or https://")
        if re.match(r"\w+=", words[0]):
            raise ValueError("it is run without a shell; give its variables as env")
        options = [(name.lstrip("-"), value) for name, value in pairwise(words) if re.fullmatch(r"--[\w-]+", name)]
        joined = [(name.lstrip("-"), value) for name, _, value in (word.partition("=") for word in words)]
        headers = [found.groups() for word in words if (found := re.fullmatch(r"([\w-]+):\s*(.+)", word))]
        _refuse_secrets([*options, *joined, *headers], words)
        return command

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None or VARIABLE.match(url := url.strip()):
            return url
        if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("give a URL such as http://localhost:8000/mcp")
        _refuse_secrets([*parse_qsl(parts.query)], [url])
        return url

    @field_validator("env", "headers")
    @classmethod
    def _check_values(cls, values: dict[str, str]) -> dict[str, str]:
        _refuse_secrets([*values.items()], list(values.values()))
        return values


def key_of_short_form(server: Any) -> str:
    return "url" if isinstance(server, str) and re.match(r"\s*[A-Za-z]+://", server) else "command"


def _words(command: str | list[str]) -> list[str]:
    try:
        return shlex.split(command) if isinstance(command, str) else command
    except ValueError:
        raise ValueError("a quote is not closed; close it, or give the command as a list of words") from None


def _refuse_secrets(named: list[tuple[str, ...]], texts: list[str]) -> None:
    unnamed = [(it, found) for it, form in _SECRETS_IN_TEXT.items() for text in texts for found in form.findall(text)]
    for name, value in [*(pair for pair in named if SECRET_NAME.search(pair[0])), *unnamed]:
        if value and not value.startswith("--") and not VARIABLE.search(value):
            raise ValueError(f"{name} holds a secret; {_REMEDY}")
