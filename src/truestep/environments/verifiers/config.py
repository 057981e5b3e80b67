"""The `environment.verifiers` section."""

from typing import Any

from pydantic import Field, field_validator

from truestep.config import Section

KEY = "environment.verifiers"


class EvalTasks(Section):
    taskset: dict[str, Any] = Field(default_factory=dict)
    """What differs from `env.taskset`, such as `{split: test}`."""
    select: dict[str, Any] = Field(default_factory=dict)


class VerifiersConfig(Section):
    env: dict[str, Any]
    """verifiers' own `env` block, such as `{taskset: {id: my-tasks}}`."""
    select: dict[str, Any] = Field(default_factory=dict)
    """verifiers' own `select` block, such as `{limit: 1000}`: the tasks to train on."""
    eval: EvalTasks | None = None
    """The tasks to evaluate on: what differs in `taskset`, and a `select` of their own."""

    @property
    def module(self) -> str:
        """Of the taskset, by verifiers' rule."""
        return self.env["taskset"]["id"].rpartition("/")[2].partition("@")[0].replace("-", "_").lower()

    @field_validator("env")
    @classmethod
    def _check_names_a_taskset(cls, value: dict[str, Any]) -> dict[str, Any]:
        name = taskset.get("id") if isinstance(taskset := value.get("taskset"), dict) else None
        if not (name and isinstance(name, str)) or name.endswith(".py"):
            raise ValueError("name an installed package of tasks, as in {taskset: {id: my-tasks}}")
        return value
