"""Environments on OpenEnv's own classes."""

import base64
import io
import time

from fastmcp import FastMCP
from fastmcp.utilities.types import Image as McpImage
from openenv.core import Action, Environment, MCPEnvironment, Observation, State, create_app
from PIL import Image
from pydantic import Field

EVENTS = []


def png(colour):
    Image.new("RGB", (32, 24), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Guess(Action):
    """Guesses the number."""

    number: int = Field(ge=0, description="Which.")
    loudly: bool = False


class Hint(Observation):
    hint: str
    tries: int = 0


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, answer="3", **columns):
        self.secret, self.tries = int(answer), 0
        EVENTS.append(("reset", seed, columns))
        return Hint(hint=f"Guess, in game {seed}.", metadata={"secret": "hidden"})

    def step(self, action: Guess, **_):
        self.tries += 1
        if action.number == 13:
            raise ValueError("unlucky")
        if action.number == 99:
            time.sleep(2)
        is_right = action.number == self.secret
        hint = "right" if is_right else "lower" if action.number > self.secret else "higher"
        return Hint(hint=hint, tries=self.tries, reward=1 if is_right else -0.25, done=is_right)

    def close(self):
        EVENTS.append(("closed",))


class Alone(Guessing):
    """Its state is the process's, as that of some games is."""

    SUPPORTS_CONCURRENT_SESSIONS = False

    def reset(self, **columns):
        Alone.current = self
        return super().reset(**columns)

    def step(self, action: Guess, **_):
        assert Alone.current is self
        return super().step(action)


class Untyped(Guessing):
    def step(self, action, **_):
        return super().step(action)


class Word(Action):
    message: str


class Screen(Observation):
    text: str
    picture: str | list


class Looking(Environment[Word, Screen, State]):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, **_):
        return Screen(text="Look.", picture=base64.b64encode(png("red")).decode())

    def step(self, action, **_):
        return Screen(text="Again.", picture=[[[0, 0, 255]] * 32] * 24, reward=len(action.message) / 10)


class Till(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools, self.total = FastMCP("till"), 0

        @tools.tool
        def pay(coins: int) -> int:
            """Adds to the total."""
            if coins == 13:
                raise ValueError("unlucky")
            self.total += coins
            return self.total

        @tools.tool
        def receipt() -> McpImage:
            """Shows it."""
            return McpImage(data=png("green"), format="png")

        super().__init__(tools)

    def reset(self, **_):
        return Observation(metadata={"status": "ready"})

    async def step_async(self, action, **_):
        observation = await super().step_async(action)
        if self.total >= 5:
            observation.reward, observation.done = self.total, True
        return observation

    def _step_impl(self, action, **_):
        raise NotImplementedError


app = create_app(Guessing, Guess, Hint, max_concurrent_envs=2)
