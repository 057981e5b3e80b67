"""TRL's `GRPOTrainer`. transformers' Trainer counts the steps, runs the optimizer and the callbacks, logs and saves."""

import contextlib
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState, set_seed
from transformers.trainer_utils import TrainOutput, speed_metrics

from truestep.compat.ledger import announce
from truestep.compat.trl import live
from truestep.compat.trl.config import GRPOConfig
from truestep.compat.trl.fields import READ_AT_CONSTRUCTION, READ_AT_START
from truestep.compat.trl.journal import Journal, can_be_run_folder, check_output
from truestep.compat.trl.order import Order, is_stream
from truestep.compat.trl.replica import Replica, dtype_of, own_processing_class, renderer_of
from truestep.compat.trl.rewards import Rewards
from truestep.compat.trl.rounds import Rounds
from truestep.compat.trl.saving import SavingTrainer
from truestep.compat.trl.steps import Steps
from truestep.compat.trl.subclasses import check_overrides
from truestep.compat.trl.tables import log_completions
from truestep.compat.trl.translate import translate
from truestep.environments.environment import Environment
from truestep.errors import UserError
from truestep.messages import show_logs
from truestep.recipes.recipe import Recipe
from truestep.rollouts.reporting import Report
from truestep.runs.of_trl import STATE
from truestep.system.devices import dtype_name
from truestep.system.memory import outside_update
from truestep.system.ranks import ONE_RANK, Ranks
from truestep.training.loop import Timer

logger = logging.getLogger(__name__)

_GAP = ("logp_diff_abs_mean", "logp_diff_abs_max")


def _field(name: str) -> property:
    """TRL's trainer has a copy of it, which callbacks read and set."""
    return property(lambda self: getattr(self.args, name), lambda self, value: setattr(self.args, name, value))


class GRPOTrainer(SavingTrainer):
    control: TrainerControl

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_overrides(cls, GRPOTrainer)

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        tokenizer: Any = None,
    ) -> None:
        name = model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "model")
        self.args = args = args or GRPOConfig(f"{Path(name).name}-GRPO")
        if not isinstance(args, GRPOConfig):
            raise UserError(f"args is of {type(args).__module__}. Import GRPOConfig from truestep.trl too.")
        if rollout_func:
            raise UserError("rollout_func: truestep trains on what it has sampled itself. Give environment_factory.")
        self._ranks, self._announced = _ranks(args), set[str]()
        self._tools, self._factory = list(tools or ()), environment_factory
        with self._logging():
            recipe = self._translated()
            check_output(Path(recipe.output))
            self._environment = Environment(recipe.environment, follows_trl=True)
            weakref.finalize(self, self._environment.close)
            set_seed(args.seed)
            self._rewards = Rewards(reward_funcs, reward_processing_classes, self._environment, args)
            train_dataset = _rows_of_environment(recipe, args) if train_dataset is None else train_dataset
            self._order = Order(train_dataset, args, recipe.rollout.prompts_per_step)
            model, self._adapter_is_new = self._prepared(model, quantization_config, peft_config), bool(peft_config)
            options = live.loading_options(args)
            processing_class = processing_class or tokenizer or own_processing_class(model, options, recipe)
            _give_pad_token(renderer_of(processing_class, recipe, self._environment).processor)
        self._steps: Steps | None = None
        self._places, self._is_open = list[int](), False
        self._trainings = -1  # before this one, so that a repeated call draws other random numbers
        super().__init__(
            model, args, None, train_dataset, eval_dataset, processing_class, callbacks=callbacks, optimizers=optimizers
        )
        self.callback_handler.callbacks.insert(0, _AfterUpdate(weakref.WeakMethod(self._after_update)))
        model.add_model_tags(["truestep", "grpo"])
        args.changed()

    beta, delta, temperature, top_k, top_p, min_p = map(
        _field, ("beta", "delta", "temperature", "top_k", "top_p", "min_p")
    )
    epsilon_low, epsilon_high, loss_type = map(_field, ("epsilon", "epsilon_high", "loss_type"))
    num_generations, max_completion_length = map(_field, ("num_generations", "max_completion_length"))

    @property
    def reward_funcs(self) -> list[Callable[..., Any]]:
        return self._rewards.functions

    @reward_funcs.setter
    def reward_funcs(self, functions: Any) -> None:
        self._rewards.take(functions)

    @property
    def reward_func_names(self) -> list[str]:
        return self._rewards.names

    @property
    def reward_weights(self) -> Tensor:
        return self._rewards.weights

    @reward_weights.setter
    def reward_weights(self, weights: Any) -> None:
        self.args.reward_weights = list(map(float, weights))

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> TrainOutput:
        """The live model holds the new weights from each update on."""
        with self._opened() as recipe, live.widened(self.model), contextlib.ExitStack() as journal:
            self._order, self._places = Order(self.train_dataset, self.args, recipe.rollout.prompts_per_step), []
            checkpoint = self._resumed(resume_from_checkpoint, Path(recipe.output))
            self._trainings = 0 if checkpoint else self._trainings + 1
            if self.is_world_process_zero() and can_be_run_folder(Path(recipe.output)):
                steps = self.set_initial_training_values(self.args, self.get_train_dataloader())[-1]
                model = recipe.model.model_copy(update={"path": self.model.name_or_path})
                self._journal = Journal(recipe.model_copy(update={"steps": steps, "model": model}))
                done = TrainerState.load_from_json(str(checkpoint / STATE)).global_step if checkpoint else 0
                journal.enter_context(self._journal.opened(done, self.args, self._rewards.weight_by_name))
            return super().train(str(checkpoint) if checkpoint else None, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """It only counts the micro-steps of an epoch."""
        places: Any = range(self._order.micro_steps_per_epoch)
        return DataLoader(places, collate_fn=lambda batch: {"place": batch[0]})

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        rows: Any = self.train_dataset
        return len(dataloader if is_stream(rows) else rows)

    def training_step(self, model: Any, inputs: Mapping[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """The last micro-step before an update does the work of all of them."""
        self._places.append(inputs["place"])
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        self._warn_of_changes(READ_AT_START.intersection(self.args.changed()), "training starts")
        if self.args.beta and not (self._reference or self._adapter_is_new):
            raise UserError("beta was 0 when training started, so no reference was kept. Start it just above 0.")
        steps, places, self._places, self._timer = self._started(), self._places, [], Timer()
        self._report = steps.train(self._order, places, self.state, self._timer, self._trainings)
        self._report.metrics["lr"] = float(self.optimizer.param_groups[0]["lr"])
        return torch.tensor(self._report.metrics["loss"], device=self.args.device)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        if given is None:
            raise UserError("There is nothing to evaluate on. Give eval_dataset.")
        sets = {f"_{name}": rows for name, rows in given.items()} if isinstance(given, Mapping) else {"": given}
        with contextlib.nullcontext() if self._is_open else self._opened():
            each = [self._evaluated(rows, metric_key_prefix, suffix) for suffix, rows in sets.items()]
        return {name: value for metrics in each for name, value in metrics.items()}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._steps and ("loss" in logs or "train_loss" in logs) and (means := self._steps.means.take()):
            logs.update({"num_tokens": self.state.num_input_tokens_seen} | means)
        super().log(logs, start_time)
        if self._steps and ("loss" in logs or "train_loss" in logs):
            self._log_completions(self._steps.table, "completions")
            self._steps.table = {}

    def _log_completions(self, table: Mapping[str, list[Any]], name: str) -> None:
        if self.args.log_completions and any(parts := self._ranks.gather(table)) and self.is_world_process_zero():
            log_completions(parts, name, self.state.global_step, self.args)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Recipe]:
        """For a call of `train` or `evaluate`. The settings are read now, and the twin's memory is freed after it."""
        with self._logging(), outside_update():
            self._warn_of_changes(READ_AT_CONSTRUCTION.intersection(self.args.changed()), "the trainer is built")
            self._recipe = self._translated()
            self._dtype = dtype_of(self.args, self._recipe, self.model)
            self._environment.config = self._recipe.environment
            live.check_trainable(self.model)
            if self.args.beta and self._reference is None and (self.args.sync_ref_model or not self._adapter_is_new):
                dtype = torch.float32 if live.is_peft(self.model) or self.args.sync_ref_model else self._dtype
                weights = live.trained_weights(self.model).items()
                self._reference = {name: weight.detach().to(dtype, copy=True) for name, weight in weights}
            self._is_open = True
            try:
                yield self._recipe
            finally:
                self._is_open, self._steps, self._journal = False, None, None

    def _started(self) -> Steps:
        """Only now, when a checkpoint has been loaded and the processes have the same weights."""
        if not self._steps:
            recipe, args, ranks = self._recipe, self.args, self._ranks
            renderer = renderer_of(self.processing_class, recipe, self._environment)
            replica = Replica(self.model, renderer, recipe, args.device, self._dtype, self._reference, ranks)
            rounds = Rounds(replica, self._rewards, self._environment, recipe, args, ranks)
            self._steps = Steps(replica, rounds, self._rewards.weight_by_name, recipe, args, ranks)
            features, dtype = vars(replica.model.features), dtype_name(self._dtype)
            active = ", ".join(name.replace("_", " ") for name, on in features.items() if on)
            logger.info(f"Computing on {args.device} in {dtype}, with {active}.")
            if self._journal:
                self._journal.describe(features=features, device=str(args.device), dtype=dtype)
        return self._steps

    def _after_update(self) -> None:
        args, step, steps = self.args, self.state.global_step, self._started()
        if args.sync_ref_model and self._reference and step % args.ref_model_sync_steps == 0:
            for name, weight in live.trained_weights(self.model).items():
                self._reference[name].lerp_(weight.detach().to(self._reference[name]), args.ref_model_mixup_alpha)
            steps.replica.set_reference(self._reference)
        line = {"epoch": self.state.epoch} | self._report.metrics | self._timer.stop()
        steps.means.add({"step_time": line["step_seconds"]} | {name: line[name] for name in _GAP if name in line})
        if self._journal:
            self._journal.write_samples(step, self._report.samples)
            self._journal.write(step, line)

    def _evaluated(self, dataset: Any, prefix: str, suffix: str) -> dict[str, Any]:
        start = time.time()
        means, table, report = self._started().evaluate(f"eval_dataset{suffix}", dataset, self.state)
        if not (rows := report.metrics["rows"]):
            raise UserError(f"eval_dataset{suffix} has no rows. Give at least one.")
        means["num_tokens"] = self.state.num_input_tokens_seen
        metrics = {f"{prefix}{suffix}_{name}": value for name, value in means.items()}
        metrics |= {f"eval_{name}": value for name, value in means.items() if name != "loss"}  # TRL's only names
        metrics |= speed_metrics(prefix + suffix, start, int(rows))
        self._record_evaluation(report, suffix[1:])
        self.log(metrics)
        self._log_completions(table, "eval_completions")
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _record_evaluation(self, report: Report, name: str) -> None:
        if self._journal:
            step, suffix = self.state.global_step, f"/set/{name}" if name else ""
            self._journal.write_samples(step, report.samples, name or "eval")
            self._journal.write(step, {f"eval_{key}{suffix}": value for key, value in report.metrics.items()})

    def _translated(self) -> Recipe:
        """Says what it has not said before."""
        translation = translate(self.args, self._tools, self._factory)
        if self.args.n_gpu > 1:
            self.args._n_gpu = 1
            translation.notices.append("One process trains on one device. For all of them, use `accelerate launch`.")
        ignored = {why: new for why, keys in translation.ignored.items() if (new := self._new(keys))}
        announce(ignored, self._new(translation.notices))
        return translation.recipe

    def _warn_of_changes(self, fields: Iterable[str], moment: str) -> None:
        announce({}, self._new([f"{name} is read when {moment}, so its change is ignored." for name in sorted(fields)]))

    def _new(self, things: Sequence[str]) -> list[str]:
        new = [thing for thing in things if thing not in self._announced]
        self._announced.update(new)
        return new

    def _prepared(self, model: Any, quantization: Any, peft_config: Any) -> Any:
        if isinstance(model, str | os.PathLike):
            model = live.load_model(os.fspath(model), self.args, quantization)
        elif quantization or self.args.model_init_kwargs:
            logger.warning("quantization_config and model_init_kwargs are ignored, as the model is loaded already.")
        model = live.with_adapter(model, peft_config) if peft_config else model
        live.check_trainable(model)
        if live.has_dropout(model) and not self.args.disable_dropout:
            logger.warning("Dropout stays off, or the trainer would not compute the distribution that was sampled.")
        return model

    @contextlib.contextmanager
    def _logging(self) -> Iterator[None]:
        if not self._ranks.is_main:
            logging.getLogger("truestep").setLevel(logging.ERROR)
        with show_logs():
            yield


class _AfterUpdate(TrainerCallback):
    def __init__(self, method: "weakref.WeakMethod[Callable[[], None]]") -> None:
        self._method = method

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if method := self._method():
            method()


def _ranks(config: GRPOConfig) -> Ranks:
    if config.world_size == 1:
        return ONE_RANK
    local = config.local_process_index, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Ranks(config.process_index, config.world_size, *local, _group(dist.group.WORLD), holds_all=False)


@cache
def _group(_world: object) -> object:
    return dist.new_group(backend="gloo")


def _rows_of_environment(recipe: Recipe, config: GRPOConfig) -> list[dict[str, Any]]:
    if not callable(recipe.environment.factory) or config.max_steps <= 0:
        raise UserError(
            "train_dataset is missing. Give it, or one environment_factory that gives prompts and max_steps."
        )
    return [{}] * recipe.rollout.prompts_per_step


def _give_pad_token(processing_class: Any) -> None:
    """For the script's own `generate`."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
