"""A training loop without a model: its weights are a number that depends on every step, in order.

As a program, `toy_run.py FOLDER` is killed with SIGKILL before each of its file operations in turn.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

from truestep.recipes.load import load_recipe
from truestep.runs.folder import RunFolder

SCORES = {1: 0.2, 2: 0.5, 3: 0.7, 4: 0.7}


def recipe_for(output, *overrides):
    return load_recipe({"output": output, "steps": 4, "checkpoint": {"every": 2}}, overrides)


def writes(value):
    return lambda folder: (folder / "value").write_text(str(value))


def train(recipe, fingerprints=None, allow_change=(), stop_after=None, scores=SCORES):
    with RunFolder(recipe, fingerprints or {}, recipe.steps, allow_change) as folder:
        loaded = []
        state = folder.restore(lambda checkpoint: loaded.append(int((checkpoint / "weights/value").read_text())))
        weights, start = (loaded[0], state["step"]) if state else (1, 0)
        if state:
            folder.logs.write_metrics(state)
        for step in range(start + 1, recipe.steps + 1):
            weights = weights * 31 + step
            line = {"step": step, "weights": weights}
            folder.logs.write_samples(step, [line])
            folder.logs.write_metrics(line)
            folder.save_if_best(step, scores.get(step, 0), writes(weights))
            if folder.checkpoint_due(step) or step == recipe.steps:
                folder.save_checkpoint(line, writes(weights), writes(-weights))
            if step == stop_after:
                return folder
        folder.save_model(recipe.steps, writes(weights))
    return folder


def contents(run):
    return {str(path.relative_to(run)): path.is_file() and path.read_bytes() for path in run.rglob("*")}


def _was_killed(recipe, operation):
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), status
        return status != 0
    count = itertools.count()

    def kill_at_operation(event, arguments):
        changes_disk = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate")
        opens_to_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (changes_disk or opens_to_write) and next(count) == operation:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_operation)
    train(recipe)
    os._exit(0)


def _kill_everywhere(place):
    """Prints how many places there were. Each run is killed again while it recovers, then left to finish."""
    os.fsync = lambda descriptor: None  # a kill loses nothing that was written, so this only saves time
    run = place / "run"
    recipe, shorter = (recipe_for(run, "checkpoint.keep_last=1", f"steps={steps}") for steps in (4, 2))
    train(recipe)
    expected = contents(run)
    for operation in itertools.count():
        run.rename(place / f"done-{operation}")
        if not _was_killed(recipe, operation):
            break
        _was_killed(recipe, 5 + operation % 17)
        train(recipe)
        assert contents(run) == expected, operation
    for extension in itertools.count():
        run.rename(place / f"extended-{extension}")
        train(shorter)
        killed = _was_killed(recipe, extension)
        train(recipe)
        assert contents(run) == expected, extension
        if not killed:
            break
    print(operation + extension)


if __name__ == "__main__":
    _kill_everywhere(Path(sys.argv[1]))
