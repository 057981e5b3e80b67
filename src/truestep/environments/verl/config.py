"""The `environment.verl` section. Its keys have the names that they have in verl."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from truestep.config import Section

TOOL_AGENT, SINGLE_TURN_AGENT = "tool_agent", "single_turn_agent"


class VerlConfig(Section):
    tool_config_path: str | None = None
    """A YAML file that lists subclasses of `BaseTool`."""
    function_tool_path: str | None = None
    """A Python file of `@function_tool` functions."""
    default_agent_loop: Literal["tool_agent", "single_turn_agent"] = "tool_agent"
    """For rows without an `agent_name`. `single_turn_agent` has no tools."""
    max_parallel_calls: PositiveInt = 1
    """A turn's further calls are dropped."""
    tool_response_truncate_side: Literal["left", "middle", "right"] = "middle"
    """What a reply over `environment.max_reply_characters` loses."""

    @model_validator(mode="after")
    def _check_has_tools(self) -> Self:
        if not (self.tool_config_path or self.function_tool_path):
            raise ValueError("give a tool_config_path or a function_tool_path")
        return self
