"""Tools and environments. They import no torch, so that their workers start quickly."""

import asyncio
import os
import random
import signal
import sqlite3
import time
from pathlib import Path

from truestep import Observation


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def echo(text: str) -> str:
    """Says it back.

    Args:
        text: Anything.
    """
    return text


def act(how: str, seconds: float = 0) -> str:
    """Behaves or misbehaves.

    Args:
        how: In which way.
        seconds: For how long.
    """
    time.sleep(seconds)
    match how:
        case "raise":
            raise RuntimeError("bad API key")
        case "exit":
            os._exit(3)
        case "spin":
            while True:
                pass
        case "jam":  # holds the interpreter, which then sees no signal
            return str(9**9**9)
        case "flood":
            return "A" + "x" * 1_000_000 + "Z"
        case "records":
            return [{"type": "text", "text": "A", "author": "B"}, {"type": "image", "url": "cat.png"}]
        case "win":
            return Observation("You win.", reward=2.5, done=True)
        case "score":
            return Observation("Good.", reward=0.25)
    return how


async def nap(seconds: float) -> str:
    """Waits.

    Args:
        seconds: For how long.
    """
    await asyncio.sleep(seconds)
    return "rested"


async def misbehave(how: str) -> str:
    """Does on the loop what no async tool should.

    Args:
        how: In which way.
    """
    await asyncio.sleep(0.01)
    if how == "interrupt":
        raise KeyboardInterrupt
    return act(how)


def chat(messages, question, **_):
    """Depends on the model's words, and ends after two or three turns."""
    size = len(messages[-1]["content"])
    return None if len(messages) > 4 + 2 * (len(question) % 2) else f"You said {size} things." + "!" * size


class Counter:
    """In TRL's convention. It notes what happens to it in the folder that a row names."""

    log = None

    def reset(self, start=0, log=None, **row):
        self.count, self.row, self.log = start, row, log
        self._note("reset")
        return f" Start at {start}."

    def step(self, by: int) -> int:
        """Counts on.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    def get_reward(self):
        return self.count / 10

    def close(self):
        self._note("closed")

    def _note(self, what):
        if self.log:
            with Path(self.log, f"{os.getpid()}-{id(self)}").open("a") as file:
                file.write(f"{what}\n")


def dawdles(messages, question, **_):
    """As `chat`, after a delay that is new each time."""
    time.sleep(os.urandom(1)[0] / 255 * 0.02)
    return chat(messages, question)


class Fragile(Counter):
    def reset(self, question, **_):
        if "Add" in question:
            raise ConnectionError("no sandbox")
        return super().reset()


def compares(environments, completions, prompts, start, log_metric, **_):
    log_metric("pid", os.getpid())
    assert [message["role"] for message in completions[0]] == ["assistant", "tool", "assistant"]
    assert prompts[0][-1]["content"] == f"Count. Start at {start[0]}." and environments[0].row["question"] == "Count."
    return [float(one.count == max(other.count for other in environments)) for one in environments]


class Remote:
    """Async throughout, and bound to its loop, as a client is. It makes up its own prompts."""

    async def reset(self, **_):
        self._loop, self._secret = asyncio.get_running_loop(), random.randrange(10**6)
        return f"Guess {self._secret}."

    async def guess(self, number: int) -> str:
        """Guesses.

        Args:
            number: Which.
        """
        assert self._loop is asyncio.get_running_loop()
        return "No."

    async def get_reward(self):
        return float(self._loop is asyncio.get_running_loop())


class Forgetful(Counter):
    def get_reward(self):
        count, self.count = self.count, 0
        return 1 / (count - 2)


def picky(environments, **_):
    return [1 / (one.count - 1) for one in environments]


def referee(messages, answer):
    is_right = messages[-1]["content"] == answer
    return Observation(None if is_right else [{"role": "user", "content": "No."}], reward=1 if is_right else -0.1)


class Database:
    def reset(self):
        self._connection = sqlite3.connect(":memory:")  # which only its own thread may use

    def query(self, sql: str) -> list:
        """Runs a query, under an alarm of its own.

        Args:
            sql: The query.
        """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(0)
        return self._connection.execute(sql).fetchall()


def meet(folder: str, name: str, waits_for: str) -> str:
    """Leaves a file, and waits for another.

    Args:
        name: Of its own.
        waits_for: The other's.
    """
    open(os.path.join(folder, name), "w").close()
    while not os.path.exists(os.path.join(folder, waits_for)):
        time.sleep(0.01)
    return "met"


async def meet_without_awaiting(folder: str, name: str, waits_for: str) -> str:
    """As `meet`.

    Args:
        name: Of its own.
        waits_for: The other's.
    """
    return meet(folder, name, waits_for)


class Interrupting(Counter):
    def stop(self, trainer: int) -> None:
        """Presses Ctrl-C, and hangs.

        Args:
            trainer: Its process.
        """
        os.kill(trainer, signal.SIGINT)
        time.sleep(600)


def low_ids(completion_ids):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]
