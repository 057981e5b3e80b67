"""The tools that verl's files name, and which of them a row gets."""

from truestep.data.tool_prompts import Schema
from truestep.environments.described import Description
from truestep.environments.jobs import Job
from truestep.environments.verl.config import SINGLE_TURN_AGENT, TOOL_AGENT, VerlConfig
from truestep.environments.verl.loading import entry_of
from truestep.environments.verl.session import list_tools
from truestep.environments.workers import Workers
from truestep.errors import UserError
from truestep.records import Row
from truestep.rewards.results import Failure
from truestep.system.signals import result_of

_REMEDIES = {"misuse": "", "timeout": " Raise environment.timeout."}


def describe_tools(config: VerlConfig, workers: Workers, seconds: float) -> list[Description]:
    listed = result_of(workers.submit(Job(list_tools, (config,), seconds)))
    if isinstance(listed, Failure):
        remedy = _REMEDIES.get(listed.kind, " Fix the tool, or install what it imports.")
        raise UserError(f"environment.verl {listed.summary.rstrip('.')}.{remedy}\n{listed.traceback}".rstrip())
    return listed


def chosen_for(row: Row, config: VerlConfig, tools: list[Schema]) -> list[Schema]:
    agent = row.columns.get("agent_name") or config.default_agent_loop
    if agent not in (TOOL_AGENT, SINGLE_TURN_AGENT):
        raise UserError(f"column 'agent_name' is {agent!r:.60}. Give {TOOL_AGENT} or {SINGLE_TURN_AGENT}.")
    by_name = {tool["function"]["name"]: tool for tool in tools if agent == TOOL_AGENT}
    selection = entry_of(row.columns.get("extra_info"), "tool_selection") or by_name
    names = [selection] if isinstance(selection, str) else dict.fromkeys(selection)
    return [by_name[name] for name in names if name in by_name]
