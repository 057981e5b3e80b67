"""Carries a reward function to a worker, which never runs the user's main script."""

import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from truestep.errors import UserError
from truestep.rewards import built_in, symbolic
from truestep.rewards.factories import without_partial
from truestep.user_files import run_as_module

IN_PROCESS_REMEDY = (
    "Create such objects inside the function, or put it in a file and name it as file.py:name, "
    "or set scoring.in_process=true."
)


@dataclass(frozen=True)
class PickledReward:
    label: str
    loader: bytes
    """A pickled function that returns the reward function."""
    kwargs: bytes
    is_factory: bool

    def load(self) -> Callable[..., Any]:
        function = pickle.loads(self.loader)()
        if any(function is each for each in (built_in.math, built_in.geo3k, built_in.by_data_source)):
            symbolic.warm_up()
        function = partial(function, **pickle.loads(self.kwargs))
        return function() if self.is_factory else function


def pickle_reward(
    label: str, spec: str | Callable[..., Any], kwargs: dict[str, Any], is_factory: bool, remedy: str
) -> PickledReward:
    """`spec` has been loaded in this process already, so it is known to be good."""
    try:
        return PickledReward(label, _pickled_loader(spec), _dumps(kwargs), is_factory)
    except Exception as error:
        raise UserError(
            f"{label} cannot be sent to a worker process, as it holds something that cannot be pickled "
            f"({type(error).__name__}: {error}). {remedy}"
        ) from error


def pickle_together(specs: Sequence[str | Callable[..., Any]]) -> Callable[[], list[Callable[..., Any]]]:
    """Returns what loads them, which can be pickled. Functions that share a script's globals still do so."""
    given = [spec if callable(spec) else _pickled_loader(spec) for spec in specs]
    return partial(_load_together, _pickled_with_code(given, list(filter(callable, specs))))


def let_pools_take_script_functions() -> None:
    """multiprocessing pickles a function by its name, and a worker has no script in which to look that up."""

    def by_value(_: object, value: Any) -> Any:
        is_from_script = isinstance(value, FunctionType) and value.__module__ == "__main__"
        return (pickle.loads, (_dumps(value),)) if is_from_script else NotImplemented

    ForkingPickler.reducer_override = by_value  # type: ignore[method-assign]


class _Pickler(cloudpickle.Pickler):
    """Keeps the file name of code, which cloudpickle blanks, so that a reward's traceback shows its lines."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _pickled_loader(spec: str | Callable[..., Any]) -> bytes:
    if callable(spec):
        return pickle.dumps(partial(pickle.loads, _pickled_with_code(spec, [spec])))
    place, _, name = spec.rpartition(":")
    if place.endswith(".py"):
        # The source travels, so that a worker started days later does not pick up an edit to the file.
        path = Path(place).resolve()
        return pickle.dumps(partial(_from_source, path, path.read_bytes(), name))
    return pickle.dumps(partial(_from_module, place or built_in.__name__, name))


def _pickled_with_code(value: Any, functions: Sequence[Callable[..., Any]]) -> bytes:
    """A module that was loaded from a path cannot be imported by its name, so its code is pickled too."""
    inner = map(without_partial, functions)
    with ExitStack() as registered:
        for module in {sys.modules.get(getattr(function, "__module__", None) or "") for function in inner}:
            if module and not _is_importable(module.__name__):
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return _dumps(value)


def _load_together(pickled: bytes) -> list[Callable[..., Any]]:
    return [pickle.loads(one)() if isinstance(one, bytes) else one for one in pickle.loads(pickled)]


def _is_importable(name: str) -> bool:
    return any(finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)


def _from_module(module: str, name: str) -> Any:
    return attrgetter(name)(importlib.import_module(module))


def _from_source(path: Path, source: bytes, name: str) -> Any:
    return attrgetter(name)(run_as_module(path, source))
