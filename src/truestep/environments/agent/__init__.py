"""Agent programs, which play an episode themselves and ask a chat endpoint of ours for each turn."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from truestep.errors import UserError

if TYPE_CHECKING:
    from truestep.environments.agent.endpoint import Endpoint


def open_endpoint(agent: Callable[..., Any], concurrency: int) -> "Endpoint":
    try:
        with suppress(ValueError):  # it has no signature to read
            inspect.signature(agent).bind("row", "base_url", "api_key")
    except TypeError as error:
        raise UserError(f"environment.agent: {error}. Write it as `def agent(row, base_url, api_key)`.") from None
    try:
        from truestep.environments.agent.endpoint import Endpoint
    except ImportError as error:
        raise UserError(f"environment.agent needs {error.name}. In a clone, run: pip install '.[agent]'") from error
    return Endpoint(concurrency)
