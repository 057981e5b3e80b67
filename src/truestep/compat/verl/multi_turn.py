"""verl's keys for tools and turns: the `environment` section."""

from truestep.compat.ledger import RecipeKeys
from truestep.compat.verl.arguments import Arguments
from truestep.compat.verl.inputs import parquet_files
from truestep.compat.verl.keys import AGENT_LOOP, MULTI_TURN, OVERLONG
from truestep.compat.verl.lacking import OTHER_LOOPS
from truestep.compat.verl.objective import max_new_tokens
from truestep.environments.config import EnvironmentConfig
from truestep.environments.verl.config import SINGLE_TURN_AGENT, TOOL_AGENT

_PATHS = ("tool_config_path", "function_tool_path")


def environment(verl: Arguments) -> RecipeKeys:
    """As in verl, it is a row's agent that gives it tools, and not `multi_turn.enable`."""
    paths = {name: verl[f"{MULTI_TURN}.{name}"] or None for name in _PATHS}
    named = [f"{MULTI_TURN}.{name}" for name, path in paths.items() if path]
    may_call = TOOL_AGENT in _agents(verl)
    if named and may_call:
        return _with_tools(verl, paths)
    if named:
        verl.notice(named[0], f"as in verl, no row gets these tools. Set {AGENT_LOOP}={TOOL_AGENT} if they should")
    elif verl.given(f"{MULTI_TURN}.enable") or verl[AGENT_LOOP] == TOOL_AGENT:
        key = AGENT_LOOP if verl[AGENT_LOOP] == TOOL_AGENT else f"{MULTI_TURN}.enable"
        verl.notice(key, f"there are no tools, so each sample is one turn. Give {MULTI_TURN}.tool_config_path")
    return {}


def _with_tools(verl: Arguments, paths: RecipeKeys) -> RecipeKeys:
    own = {name: verl[f"{MULTI_TURN}.{name}"] for name in ("max_parallel_calls", "tool_response_truncate_side")}
    of_model, of_tools = (verl[f"{MULTI_TURN}.max_{role}_turns"] for role in ("assistant", "user"))
    tokens = max_new_tokens(verl)
    _name_differences(verl)
    return {
        "verl": paths | own | {"default_agent_loop": verl[AGENT_LOOP]},
        "max_turns": min(of_model or tokens, of_tools + 1 if of_tools else tokens),
        "max_tokens": tokens,
        "max_reply_characters": verl[f"{MULTI_TURN}.max_tool_response_length"],
    }


def _name_differences(verl: Arguments) -> None:
    verl[f"{MULTI_TURN}.enable"]  # read, since it agrees with the tools
    verl.notices.append(
        f"A tool's call has {EnvironmentConfig().timeout:g} seconds, its arguments are cast to its schema's types, and "
        "an error reaches the model as {'error': ...}. The run stops if nearly all calls fail, where verl goes on."
    )
    if verl.given(key := f"{MULTI_TURN}.format"):
        verl.notice(key, "calls are read as the model's chat template writes them, whichever format is named")
    if verl[key := f"{MULTI_TURN}.max_parallel_calls"] > 1:
        verl.notice(key, "a turn's calls run in order, where verl runs them at once")
    if not verl["reward.custom_reward_function.path"]:
        verl.notices.append("The reward reads the model's last turn, where verl's also reads the tools' replies.")
    if verl[key := f"{OVERLONG}.enable"]:
        verl.notice(key, "the penalty goes by an episode's longest turn, where verl's goes by all of the response")


def _agents(verl: Arguments) -> set[str]:
    """Those that a row may have. Only parquet files are looked into."""
    known = {TOOL_AGENT, SINGLE_TURN_AGENT}
    if (default := verl[AGENT_LOOP]) not in known:
        verl.refuse(AGENT_LOOP, OTHER_LOOPS)
    agents = {default}
    for key in ("data.train_files", "data.val_files"):
        for file in parquet_files(verl[key]):
            if not file:
                agents |= known if key == "data.train_files" else set()
            elif "agent_name" in file.schema_arrow.names:
                names = {str(name) for name in file.read(["agent_name"])[0].to_pylist() if name}
                agents |= names
                if others := sorted(names - known):
                    verl.refuse(key, f"rows have the agent_name '{others[0]}', but {OTHER_LOOPS}")
    return agents
