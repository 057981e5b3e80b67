"""verl's keys for a run's length and its optimizer."""

from dataclasses import dataclass

from truestep.compat.ledger import RecipeKeys
from truestep.compat.verl.arguments import Arguments
from truestep.compat.verl.keys import ACTOR, KEYS, OPTIM
from truestep.compat.verl.lacking import OPTIMIZER

_OVERRIDES = f"{OPTIM}.override_optimizer_config"


@dataclass(frozen=True)
class Length:
    section: RecipeKeys
    """`steps` or `epochs`."""
    steps: int | None
    """What verl's schedules take as the whole, if that can be known."""


def length(verl: Arguments, rows: int | None) -> Length:
    """verl stops at `total_training_steps` or after `total_epochs`, whichever comes first."""
    steps, epochs = verl["trainer.total_training_steps"], verl["trainer.total_epochs"]
    steps_in_epochs = rows and rows // verl["data.train_batch_size"] * epochs
    if steps is None:
        return Length({"epochs": epochs}, steps_in_epochs or None)
    if steps_in_epochs and steps_in_epochs < steps:
        verl.notice("trainer.total_epochs", f"as in verl, it ends the run at step {steps_in_epochs} of {steps}")
        return Length({"steps": steps_in_epochs}, steps)
    if rows is None and "trainer.total_epochs" in verl:
        verl.notice("trainer.total_epochs", f"the rows cannot be counted here, so the run has all {steps} steps")
    return Length({"steps": steps}, steps)


def optimizer(verl: Arguments, backend: str, run: Length) -> RecipeKeys:
    section = {"lr": verl[f"{OPTIM}.lr"], "weight_decay": verl[f"{OPTIM}.weight_decay"]}
    section |= {"name": _name(verl), "max_grad_norm": _max_grad_norm(verl) or None, "betas": _betas(verl, backend)}
    if eps := verl[f"{_OVERRIDES}.eps"] or verl[f"{_OVERRIDES}.adam_eps"]:
        section["eps"] = eps
    section |= _decay(verl, backend)
    whole = section.get("schedule_steps") or run.steps
    if section["schedule"] != "constant" and "steps" in run.section:
        section["schedule_steps"] = whole
    return section | {"warmup_steps": _warmup_steps(verl, backend, whole)}


def _name(verl: Arguments) -> str:
    name, library = verl[key := f"{OPTIM}.optimizer"].lower(), verl[other := f"{OPTIM}.optimizer_impl"]
    if name not in ("adamw", "adam", "adamw8bit"):
        verl.refuse(key, OPTIMIZER)
    elif library not in (("bitsandbytes.optim", "torchao.optim") if name == "adamw8bit" else (KEYS[other].default,)):
        verl.refuse(other, OPTIMIZER)
    if name != "adamw8bit":
        return "adamw"
    if (
        verl["trainer.n_gpus_per_node"] * verl["trainer.nnodes"] == 1
        and not verl[f"{ACTOR}.fsdp_config.offload_policy"]
    ):
        return "adamw_8bit"
    verl.notice(key, "on several devices or with offloading, the moments stay in fp32")
    return "adamw"


def _max_grad_norm(verl: Arguments) -> float:
    key, old_key = f"{OPTIM}.clip_grad", f"{ACTOR}.grad_clip"
    if key in verl or old_key not in verl:
        return verl[key]
    if verl[old_key] != verl[key]:
        verl.notice(old_key, f"applied as in earlier releases of verl; later ones only read {key}")
    return verl[old_key]


def _betas(verl: Arguments, backend: str) -> list[float]:
    key = f"{OPTIM}.betas"
    betas, overrides = verl[key], [verl[f"{_OVERRIDES}.adam_beta{number}"] for number in (1, 2)]
    if backend == "megatron" and betas != KEYS[key].default:
        verl.notice(key, "applied, although verl does not hand it to Megatron. For verl's behaviour, remove it")
    return [beta if override is None else override for beta, override in zip(betas, overrides, strict=True)]


def _decay(verl: Arguments, backend: str) -> RecipeKeys:
    if backend == "dp":
        schedule = verl[f"{OPTIM}.warmup_style"] or verl[f"{OPTIM}.lr_scheduler_type"]
    elif backend == "veomni":
        schedule = verl.given(f"{OPTIM}.lr_scheduler_type") or "cosine"
    else:
        schedule = verl[f"{OPTIM}.lr_decay_style"]
    section = {"schedule": schedule}
    if backend in ("megatron", "mindspeed") and (steps := verl[f"{OPTIM}.lr_decay_steps"]):
        section["schedule_steps"] = steps
    if schedule == "constant":
        return section
    if backend == "dp":
        return section | {"min_lr": verl[f"{OPTIM}.lr"] * (verl[f"{OPTIM}.min_lr_ratio"] or 0)}
    return section | {"min_lr": verl[f"{OPTIM}.{'lr_min' if backend == 'veomni' else 'min_lr'}"]}


def _warmup_steps(verl: Arguments, backend: str, whole: int | None) -> int:
    key = f"{OPTIM}.lr_warmup_steps"
    steps = 0 if backend == "veomni" else max(0, verl[key] or 0)  # VeOmni only reads the ratio
    if not steps:
        key = f"{OPTIM}.lr_warmup_steps_ratio"
        if verl[key] and whole is None:
            reason = "the run's length is not known without its parquet files. Set trainer.total_training_steps"
            verl.refuse(key, reason)
        steps = int((verl[key] or 0) * (whole or 0))
    if steps:
        verl.notice(key, f"the {steps} steps of warm-up are one ahead of verl's, whose first has a rate of 0")
    return steps
