"""Rewrites the manual's tables of keys from the configs."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from pydantic import BaseModel

from truestep.algorithms.config import DistillConfig, DpoConfig, OnPolicyConfig, PolicyConfig, PpoConfig, SftConfig
from truestep.environments.mcp.config import McpConfig
from truestep.environments.openenv.config import OpenEnvConfig
from truestep.environments.verifiers.config import VerifiersConfig
from truestep.environments.verl.config import VerlConfig
from truestep.models.config import CriticConfig, LoraConfig
from truestep.recipes.recipe import Recipe
from truestep.rewards.config import JudgeConfig, RewardConfig, RewardModelConfig
from truestep.samplers.config import VllmSamplerConfig
from truestep.servers.config import ServerConfig
from truestep.service.settings import ServiceConfig
from truestep.teachers.config import SelfTeacherConfig, TeacherConfig, Teaching

PAGE, HEADING = Path(__file__).with_name("recipes.md"), "\n## Keys\n"
ELSEWHERE = {
    "reward-models.md": {"## A classifier": (RewardModelConfig, ""), "## A judge": (JudgeConfig, "")},
    "service.md": {"## Settings": (ServiceConfig, "service.")},
}


def rows(section: type[BaseModel], leave_out: Collection[str] = (), prefix: str = "") -> str:
    lines = ["| Key | Default | Meaning |\n|---|---|---|\n"]
    for name, field in sorted(section.model_fields.items(), key=lambda item: item[0] != "name" or _is_reward(section)):
        if name not in leave_out:
            assert field.description, f"{section.__name__}.{name} needs a docstring"
            default = "" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"
            meaning = " ".join(field.description.replace("|", r"\|").split())
            lines.append(f"| `{prefix}{name}` | {default.replace(chr(34), '')} | {meaning} |\n")
    return "".join(lines)


def _is_reward(section: type[BaseModel]) -> bool:
    """Any other section's `name` decides what its keys mean, and so comes first."""
    return "weight" in section.model_fields


def table(title: str, section: type[BaseModel], leave_out: Collection[str] = ()) -> str:
    return f"\n### {title}\n\n{rows(section, leave_out)}"


def listed(keys: Collection[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys)


def page() -> str:
    sections = {name: type(value) for name, value in Recipe() if isinstance(value, BaseModel)}
    text = PAGE.read_text().partition(HEADING)[0] + HEADING
    text += table("At the top", Recipe, {*sections, "teacher", "critic", "rewards"})
    for name, section in sections.items():
        if name == "scoring":
            text += table("Each of `rewards`", RewardConfig)
            text += "\nA [classifier or a judge](reward-models.md) has other keys.\n"
        text += table(f"`{name}`", section)
        if name == "model":
            text += table("`model.lora`", LoraConfig) + table("`teacher`", TeacherConfig)
            text += (
                f"\nWith `name: vllm`, a teacher also has {listed(ServerConfig.model_fields)}, as the sampler does.\n"
            )
            text += table("`teacher`, for `self`", SelfTeacherConfig, {"name", *Teaching.model_fields})
            text += f"\nIt also has {listed(Teaching.model_fields)}, and no other key.\n"
            text += table("`critic`", CriticConfig)
        if name == "environment":
            text += table("Each of `environment.mcp`", McpConfig)
            text += table("`environment.openenv`", OpenEnvConfig) + table("`environment.verifiers`", VerifiersConfig)
            text += table("`environment.verl`", VerlConfig)
        if name == "sampler":
            text += table("`sampler`, for `vllm`", VllmSamplerConfig, {"name"})
        if name == "algorithm":
            text += other_algorithms()
    return text


def other_algorithms() -> str:
    family = PolicyConfig.model_fields.keys()
    lacking = [key for key in family if key not in {*OnPolicyConfig.model_fields, "name", "loss"}]
    text = table("`algorithm`, for `ppo`", PpoConfig, family)
    text += "\nIt also has the keys above, with `whiten: true`, and `gae` as its only `advantage`.\n"
    text += table("`algorithm`, for `distill`", DistillConfig, family - {"loss"})
    text += f"\nIt also has the keys of [`algorithm`](#algorithm), but for {listed(lacking)}.\n"
    text += table("`algorithm`, for `dpo`", DpoConfig, family)
    return text + f"\nOf the other keys, `sft` and `dpo` have only {listed(SftConfig.model_fields)}.\n"


def pages() -> dict[Path, str]:
    """On the other pages, the first table of keys under a heading is replaced."""
    written = {PAGE: page()}
    for name, tables in ELSEWHERE.items():
        text = (path := PAGE.with_name(name)).read_text()
        for heading, (section, prefix) in tables.items():
            old = re.compile(r"^\| Key \|.*\n(\|.*\n)*", re.M).search(text, text.index(f"\n{heading}\n"))
            text = text[: old.start()] + rows(section, prefix=prefix) + text[old.end() :]
        written[path] = text
    return written


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
