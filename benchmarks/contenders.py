"""Runs a workload's steps through truestep or through TRL."""

import time
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

from workloads import LR, REPLY_TOKENS, Workload, distinct_reward, reply, respond

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
Rows = list[dict[str, Any]]
Steps = list[dict[str, float]]  # each with step_seconds and completion_tokens, which are the sampled ones
# Goes before the model's own chat template. TRL demands that calls are rendered, but never shows them to the model.
TOOL_AS_USER = (
    "{% set seen = namespace(messages=[]) %}{% for m in messages %}{% set seen.messages = seen.messages + "
    "[{'role': 'user' if m.role == 'tool' else m.role, 'content': m.content ~ m.get('tool_calls', '')}] %}"
    "{% endfor %}{% set messages = seen.messages %}{% set tools = none %}"
)


def run_truestep(args: Namespace, work: Workload, rows: Rows, output: Path, *overrides: str) -> Steps:
    import truestep

    placed = {"device": args.device, "dtype": args.dtype}
    recipe = {
        "model": {"path": args.model, **placed},
        "data": {"shuffle": False, "max_prompt_tokens": 2048},
        "rollout": {
            "prompts_per_step": work.prompts,
            "samples_per_prompt": work.samples,
            "max_new_tokens": work.new_tokens,
            "top_k": work.top_k,
            "top_p": work.top_p,
        },
        "engine": {"data_parallel": 1},
        "scoring": {"in_process": True},  # as TRL does, so that the process's peak memory is all there is
        "optimizer": {"lr": LR},
        "steps": args.steps,
        "output": str(output / "run"),
    }
    if args.lora:
        recipe["model"]["lora"] = {"rank": args.lora, "alpha": 2 * args.lora}
    if work.distills:
        recipe["teacher"] = {"path": args.teacher, "top_k": 0, **placed}
        recipe["algorithm"] = {"name": "distill", "loss": "reverse_kl", "max_loss": None}
    if work.turns > 1:
        recipe["environment"] = {"respond": respond, "max_turns": work.turns, "in_process": True}
    steps = truestep.train(
        recipe, overrides, rewards=[] if work.distills else [distinct_reward], train_rows=rows
    ).metrics
    assert not any(step.get("no_signal_share") for step in steps), "a skipped group would make the work unequal"
    assert work.turns == 1 or all(step["turns_mean"] == work.turns for step in steps), "an episode ended early"
    return steps


def call_tool_each_turn(model: str) -> dict[str, Any]:
    """Has TRL read every turn as a call of `reply`. Returns the trainer's arguments for that."""
    import transformers
    from trl.trainer import grpo_trainer

    def parse_response(tokenizer: Any, ids: list[int], **_: Any) -> dict[str, Any]:
        turn = tokenizer.decode(ids, skip_special_tokens=True)
        call = {"type": "function", "function": {"name": reply.__name__, "arguments": {"turn": turn}}}
        return {"role": "assistant", "content": turn, "tool_calls": [call]}

    grpo_trainer.parse_response = parse_response
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    assert len(tokenizer.encode(reply(""), add_special_tokens=False)) == REPLY_TOKENS, "a digit must be one token"
    tokenizer.chat_template = TOOL_AS_USER + tokenizer.chat_template
    tokenizer.response_template = {}  # without one, TRL does not call its parser
    return {"processing_class": tokenizer, "tools": [reply]}


def run_trl(args: Namespace, work: Workload, rows: Rows, output: Path, micro_batch: str, mode: str = "") -> Steps:
    """The mode `truestep` changes only the import."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    grpo: Any = import_module("truestep.trl") if mode == "truestep" else trl
    seconds: list[float] = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if args.device != "cpu":
                torch.accelerator.synchronize()
            seconds.append(time.perf_counter() - self.start)

    completions = work.prompts * work.samples
    if mode == "truestep" and work.turns > 1:
        raise ValueError("this workload replaces a part of TRL, which the other import does not have")
    if completions % int(micro_batch) or mode not in (
        "",
        "checkpointing",
        *([] if work.distills else ["continuous", "truestep"]),
    ):
        raise ValueError(f"use a micro-batch that divides {completions}, and a mode that this trainer has")
    settings = {
        "output_dir": str(output),
        "use_cpu": args.device == "cpu",
        "bf16": args.dtype == "bf16",
        "fp16": args.dtype == "fp16",
        "model_init_kwargs": {"dtype": DTYPES[args.dtype] if args.lora else "float32"},  # trained weights are fp32
        "gradient_checkpointing": mode == "checkpointing",
        "per_device_train_batch_size": int(micro_batch),
        "gradient_accumulation_steps": completions // int(micro_batch),
        "max_completion_length": work.new_tokens,
        "top_k": work.top_k,
        "top_p": work.top_p,
        "learning_rate": LR,
        "max_steps": args.steps,
        "shuffle_dataset": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    common = {"train_dataset": datasets.Dataset.from_list(rows), "callbacks": [Stopwatch()]}
    if args.lora:
        common["peft_config"] = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
    if work.distills:
        config = trl.DistillationConfig(beta=1.0, teacher_model_init_kwargs={"dtype": DTYPES[args.dtype]}, **settings)
        trainer = trl.DistillationTrainer(args.model, args.teacher, args=config, **common)
    else:
        page = "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
        small_cache = {page: 32, "num_blocks": 1024, "max_batch_tokens": 512}
        if work.turns > 1:
            common |= call_tool_each_turn(args.model)
            settings["max_tool_calling_iterations"] = work.turns - 1
            settings["generation_kwargs"] = {"max_new_tokens": work.new_tokens}
            settings["max_completion_length"] = 2048  # of a whole episode, and never reached
        config = grpo.GRPOConfig(
            num_generations=work.samples,
            use_transformers_continuous_batching=mode == "continuous",
            transformers_continuous_batching_config=small_cache if args.device == "cpu" else None,
            **settings,
        )
        trainer = grpo.GRPOTrainer(args.model, distinct_reward, args=config, **common)
    trainer.train()
    lines = trainer.state.log_history[: args.steps]
    assert all(line.get("tools/call_frequency", 0) == work.turns - 1 for line in lines), "an episode ended early"
    assert not any(line.get("tools/failure_frequency") for line in lines), "an error took the place of a reply"
    lengths = [line["completions/mean_length"] for line in lines]
    return [{"step_seconds": s, "completion_tokens": n * completions} for s, n in zip(seconds, lengths, strict=True)]
