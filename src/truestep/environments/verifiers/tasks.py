"""Loads a recipe's environment, and makes rows of its tasks."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from truestep.data.config import DataConfig
from truestep.environments.verifiers.config import KEY, VerifiersConfig
from truestep.errors import UserError
from truestep.messages import summary
from truestep.plugins import import_extra

COLUMN = "verifiers_task"  # its data, as JSON

Rows = Iterable[Mapping[str, Any]]


def load_environment(config: VerifiersConfig, taskset: Mapping[str, Any] | None = None) -> Any:
    """`taskset` holds changes to the recipe's."""
    vf = import_extra(KEY, "verifiers.v1", "verifiers")
    from verifiers.v1.utils.generic import deep_merge

    from truestep.environments.verifiers.local import local_config

    with _explained(f"{KEY}.eval" if taskset else f"{KEY}.env"):
        return vf.load_environment(local_config(deep_merge(config.env, {"taskset": taskset or {}})))


def with_tasks(
    config: VerifiersConfig | None, data: DataConfig, train_rows: Rows | None, eval_rows: Rows | None
) -> tuple[Rows | None, Rows | None]:
    """A run's rows. Tasks are loaded only where they are read."""
    if not config:
        return train_rows, eval_rows
    if data.train or (train_rows, eval_rows) != (None, None) or not isinstance(data.eval, float | None):
        raise UserError(f"{KEY}: its tasks are the rows. Remove the others. data.eval may be a fraction of the tasks.")
    if config.eval and data.eval:
        raise UserError(f"{KEY}.eval and data.eval both choose the tasks to evaluate on. Remove one.")
    held_out = _rows(config, config.eval.taskset, config.eval.select, f"{KEY}.eval.select") if config.eval else None
    return _rows(config, {}, config.select, f"{KEY}.select"), held_out


def _rows(config: VerifiersConfig, changes: Mapping[str, Any], select: Mapping[str, Any], key: str) -> Rows:
    taskset = load_environment(config, changes).taskset
    from verifiers.v1.configs.select import SelectConfig

    with _explained(key):
        tasks = taskset.select(SelectConfig.model_validate(select))
    if not tasks.bounded:
        raise UserError(f"{KEY}: the taskset is endless. Set {key}.limit.")
    with _explained(f"{KEY}.env.taskset"):
        yield from ({COLUMN: task.data.model_dump_json()} for task in tasks)


@contextmanager
def _explained(key: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{'.'.join([key, *map(str, first['loc'])])}: {first['msg']}. Correct it.") from None
    except ModuleNotFoundError as error:
        name = getattr(error.__cause__ or error, "name", None)
        raise UserError(f"{key}: there is no package {name}. Install it: truestep fetches none.") from error
    except Exception as error:  # the environment's own code
        raise UserError(f"{key}: loading it raised {summary(error)}. Fix that first.") from error
