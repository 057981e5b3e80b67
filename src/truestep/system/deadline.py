"""Gives up on a library's call that has no time limit of its own, or one that does not cover all that it does."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def within(seconds: float, call: Callable[[], T]) -> T:
    """Runs the call in a daemon thread; an executor's threads would keep the process alive if it hangs."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)
        except SystemExit as error:
            outcome.set_exception(RuntimeError(f"it tried to exit with status {error.code}"))

    threading.Thread(target=work, name="truestep-deadline", daemon=True).start()
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"no answer in {seconds:g} seconds")
    return outcome.result()
