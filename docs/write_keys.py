"""Rewrites the tables of keys at the end of recipes.md from the configs."""

import json
from pathlib import Path

from pydantic import BaseModel

from truestep.algorithms.config import DistillConfig, DpoConfig, PolicyConfig, PpoConfig
from truestep.environments.mcp.config import McpConfig
from truestep.environments.openenv.config import OpenEnvConfig
from truestep.models.config import CriticConfig, LoraConfig
from truestep.recipes.recipe import Recipe
from truestep.samplers.config import VllmSamplerConfig
from truestep.servers.config import ServerConfig
from truestep.teachers.config import SelfTeacherConfig, TeacherConfig, Teaching

PAGE, HEADING = Path(__file__).with_name("recipes.md"), "\n## Keys\n"
ELSEWHERE = {"data": "data.md#keys", "rewards": "rewards.md", "scoring": "rewards.md#workers"}


def table(title: str, section: type[BaseModel], leave_out: set[str] | None = None) -> str:
    rows = [f"\n### {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n"]
    for name, field in section.model_fields.items():
        if name not in (leave_out or ()):
            default = "" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
            rows.append(f"| `{name}` | {default.replace(chr(34), '')} | {field.description or ''} |\n")
    return "".join(rows)


def page() -> str:
    sections = {name: type(value) for name, value in Recipe() if isinstance(value, BaseModel)}
    links = ", ".join(f"[`{name}`]({place})" for name, place in ELSEWHERE.items())
    text = PAGE.read_text().partition(HEADING)[0] + f"{HEADING}\nOn their own pages: {links}.\n"
    text += table("At the top", Recipe, {*sections, "teacher", "critic", "rewards"})
    for name, section in sections.items():
        text += "" if name in ELSEWHERE else table(f"`{name}`", section)
        if name == "model":
            text += table("`model.lora`", LoraConfig) + table("`teacher`", TeacherConfig)
            served = ", ".join(f"`{key}`" for key in ServerConfig.model_fields)
            text += f"\nWith `name: vllm`, a teacher also has {served}, as the sampler does.\n"
            text += table("`teacher`, for `self`", SelfTeacherConfig, {"name", *Teaching.model_fields})
            text += f"\nIt also has {', '.join(f'`{key}`' for key in Teaching.model_fields)}, and no other key.\n"
            text += table("`critic`", CriticConfig)
        if name == "environment":
            text += table("Each of `environment.mcp`", McpConfig)
            text += table("`environment.openenv`", OpenEnvConfig)
        if name == "sampler":
            text += table("`sampler`, for `vllm`", VllmSamplerConfig, {"name"})
        if name == "algorithm":
            shared = set(PolicyConfig.model_fields) - {"loss"}
            text += table("`algorithm`, also for `ppo`", PpoConfig, set(PolicyConfig.model_fields))
            text += table("`algorithm`, also for `distill`", DistillConfig, shared)
            text += table("`algorithm`, also for `dpo`", DpoConfig, shared)
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
