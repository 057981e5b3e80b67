"""The same, with a tool server that all episodes share, and an environment that asks twice."""

import os
from pathlib import Path

import verifiers.v1 as vf
from sums import Sums


class Calculator(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def add(self, a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b


class Adding(Sums):
    @classmethod
    def toolsets(cls, config):
        return [Calculator(vf.SharedToolsetConfig())]


class DoubtingConfig(vf.EnvConfig):
    solver: vf.AgentConfig = vf.AgentConfig()


class Doubting(vf.Env[DoubtingConfig]):
    async def run(self, task, agents):
        async with agents.solver.interaction(task) as talk:
            if not (await talk.turn()).terminated:
                await talk.turn("Are you sure?")

    async def stop(self):
        Path(os.environ["TRUESTEP_WATCH"]).with_name("stopped").touch()


__all__ = ["Adding", "Doubting"]

if __name__ == "__main__":
    Calculator.run()
