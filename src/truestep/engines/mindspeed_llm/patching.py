"""Has MindSpeed-LLM patch Megatron, in the one order that works. Patches and arguments are global to the process."""

import contextlib
import difflib
import io
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from truestep.errors import UserError
from truestep.system.ranks import Ranks

_SET_BY_THE_TOKENIZER = {"padded_vocab_size"}  # which is not built


def patch_megatron(options: Mapping[str, Any], ranks: Ranks) -> tuple[Any, Any]:
    """Returns the TransformerConfig and the layer spec."""
    os.environ["TRAINING_BACKEND"] = "mcore"
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # validation insists on it under tensor parallelism
    with _without_command_line(), _keeping_root_logger():
        # Importing it patches once with defaults, and must come before any import of Megatron.
        import_module("mindspeed_llm.tasks.megatron_adaptor_v2").repatch(dict(options))
        arguments, variables = (import_module(f"megatron.training.{name}") for name in ("arguments", "global_vars"))
        args = arguments.parse_args()
        _check_known(options, vars(args))
        vars(args).update(options, rank=ranks.rank, world_size=ranks.size)
        try:
            arguments.validate_args(args)
            variables.unset_global_variables()  # or an earlier engine's would stay
            variables.set_global_variables(args, build_tokenizer=False)
            config = arguments.core_transformer_config_from_args(args)
        except (AssertionError, ValueError) as error:
            raise UserError(f"engine: MindSpeed-LLM refuses these settings ({error}). Change what it names.") from error
        return config, _layer_spec(options["spec"])


def _check_known(options: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in options:
        if name not in known and name not in _SET_BY_THE_TOKENIZER:
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"Did you mean {close[0]}?" if close else "Remove it."
            raise UserError(f"engine.options.{name}: MindSpeed-LLM has no such option, and would ignore it. {remedy}")


def _layer_spec(spec: Any) -> Any:
    """A spec's module reads the arguments as it is imported, so it is imported last, and anew."""
    try:
        module, name = spec
        sys.modules.pop(module, None)
        return getattr(import_module(module), name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"engine.options.spec: cannot load {spec} ({error}). Give [module, name].") from error


@contextlib.contextmanager
def _keeping_root_logger() -> Iterator[None]:
    """Their imports configure it, and every line of ours would then be printed twice."""
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers


@contextlib.contextmanager
def _without_command_line() -> Iterator[None]:
    """Both libraries would parse ours, and print a thousand lines of arguments."""
    argv, sys.argv = sys.argv, sys.argv[:1]
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.argv = argv
