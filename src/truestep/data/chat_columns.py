"""The columns that go to the chat template beside the prompt: `system`, `tools` and `chat_template_kwargs`."""

from typing import Any

from truestep.data.messages import json_or_text, without_nulls
from truestep.data.prompts import Cells

NAMES = frozenset({"system", "system_prompt", "tools", "chat_template_kwargs"})


def read_system(cells: Cells) -> str:
    if not (name := cells.first("system", "system_prompt")):
        return ""
    if not isinstance(system := cells.columns[name], str):
        _left_out(cells, name, "text")
        return ""
    return system if system.strip() and cells.makes(f"column '{name}' is the row's system message") else ""


def read_template_kwargs(cells: Cells, null_filled: bool) -> dict[str, Any]:
    """With the tools among them."""
    found: dict[str, Any] = {}
    if name := cells.first("chat_template_kwargs"):
        variables = json_or_text(cells.columns[name])
        if not isinstance(variables, dict):
            _left_out(cells, name, 'a mapping such as {"enable_thinking": false}')
        elif (variables := without_nulls(variables)) and cells.makes(f"column '{name}' goes to the chat template"):
            found = {str(key): value for key, value in variables.items()}
    if name := cells.first("tools"):
        tools = json_or_text(without_nulls(cells.columns[name]) if null_filled else cells.columns[name])
        tools = [json_or_text(tool) for tool in (tools if isinstance(tools, list) else [tools]) if tool is not None]
        if not all(isinstance(tool, dict) for tool in tools):
            _left_out(cells, name, "a list of JSON schemas")
        elif tools and cells.makes(f"column '{name}' goes to the chat template"):
            found["tools"] = list(map(_as_function, tools))
    return found


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT has the bare schema, and templates expect it wrapped."""
    return {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool


def _left_out(cells: Cells, name: str, expected: str) -> None:
    cells.corrections.warn(cells.origin, f"column '{name}' is not {expected}, so the prompt is written without it.")
