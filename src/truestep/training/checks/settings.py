"""Settings that are valid one by one, but would waste a run together. Needs no torch, so it answers at once."""

import logging
from itertools import combinations
from urllib.parse import urlsplit

from truestep.algorithms.config import OnPolicyConfig
from truestep.environments.config import EnvironmentConfig
from truestep.errors import UserError
from truestep.recipes.recipe import Recipe
from truestep.servers.config import ServerConfig

logger = logging.getLogger(__name__)

_VLLM_TEMPERATURES = (0.01, 2)


def check_for_training(recipe: Recipe, has_eval: bool) -> None:
    algorithm, rollout = recipe.algorithm, recipe.rollout
    check_teachers(recipe)
    if algorithm.updates_per_step > rollout.prompts_per_step:
        logger.warning(
            f"algorithm.updates_per_step is {algorithm.updates_per_step}, but groups are never split between updates, "
            f"so a step has at most {rollout.prompts_per_step} (rollout.prompts_per_step)."
        )
    if recipe.optimizer.lr == 0:
        logger.warning("optimizer.lr is 0, so the weights will not change.")
    if recipe.steps and recipe.optimizer.warmup_steps > recipe.steps:
        logger.warning("optimizer.warmup_steps is more than steps, so the run ends before it reaches optimizer.lr.")
    if recipe.critic and recipe.critic.lr == 0:
        logger.warning("critic.lr is 0, so the critic's values will not change.")
    if not recipe.environment.plays and recipe.environment.max_turns != EnvironmentConfig().max_turns:
        logger.warning(
            "environment has no tools, factory or respond, so each sample is one turn, whatever max_turns is."
        )
    if recipe.environment.agent and not recipe.needs_sampler:
        logger.warning(f"environment.agent is never run: {algorithm.name} plays episodes only to evaluate `rewards`.")
    if recipe.eval.every and not has_eval:
        raise UserError("eval.every is set, but data.eval is not. Set data.eval, or eval.every=0.")
    if not isinstance(algorithm, OnPolicyConfig):
        if recipe.rewards and not has_eval:
            raise UserError(
                f"rewards: {algorithm.name} samples nothing but held-out rows, so no reward would be used. "
                "Set data.eval, or rewards=[]."
            )
        return
    if algorithm.learns_from_rewards:
        _check_reward_signal(recipe, algorithm)
    if 0 < recipe.log.max_samples < rollout.samples_per_prompt:
        logger.warning("log.max_samples is less than one group (rollout.samples_per_prompt), so no samples are kept.")
    if algorithm.importance_band and not algorithm.importance_weights:
        raise UserError("algorithm.importance_band bounds importance weights. Set algorithm.importance_weights too.")
    if algorithm.importance_normalize and not algorithm.importance_weights:
        raise UserError(
            "algorithm.importance_normalize scales importance weights. Set algorithm.importance_weights too."
        )
    if algorithm.importance_band and not algorithm.importance_band[0] < 1 < algorithm.importance_band[1]:
        raise UserError("algorithm.importance_band would drop exact samples. Give [low, high] with 1 between them.")
    if algorithm.importance_weights and algorithm.old_logprobs == "sampler":
        raise UserError("algorithm.importance_weights would all be 1. Set algorithm.old_logprobs=trainer.")
    if rollout.replay and (rollout.top_k == 1 or rollout.min_p == 1) and algorithm.learns_through_sampled_tokens:
        raise UserError("rollout: with top_k 1 or min_p 1 no token has a choice, so none has a gradient. Widen it.")


def check_for_evaluation(recipe: Recipe, has_eval: bool) -> None:
    check_teachers(recipe)
    if not has_eval:
        raise UserError("data.eval is not set, so there is nothing to score. Give a file: data.eval=test.jsonl.")
    if not recipe.needs_sampler and recipe.algorithm.uses_reference:
        raise UserError(
            "DPO's held-out loss compares a model with the one it started from, so only `train` reports it. "
            "To score this model's samples, name rewards, such as rewards=[gsm8k]."
        )
    if recipe.samples and not (recipe.rewards or recipe.teachers or recipe.environment.plays):
        raise UserError("rewards is empty, so there is nothing to score by. Name one, such as rewards=[gsm8k].")


def check_teachers(recipe: Recipe) -> None:
    teachers = recipe.teachers
    _check_servers(recipe)
    if len({teacher.top_k for teacher in teachers}) > 1:
        raise UserError("teacher: top_k decides the loss, so give every teacher the same one.")
    if teachers and not teachers[0].top_k and getattr(recipe.algorithm, "loss", "") == "forward_kl_topk":
        raise UserError("teacher.top_k: forward_kl_topk needs one above 0. Set it, or use algorithm.loss=forward_kl.")
    served: set[tuple[str, str]] = set()
    for index, teacher in enumerate(teachers if len(teachers) > 1 else ()):
        if not teacher.serves:
            raise UserError(f"teacher.{index}.serves is empty. List the values of '{teacher.column}' that it scores.")
        values = {(teacher.column, str(value)) for value in teacher.serves}
        if twice := served & values:
            raise UserError(f"teacher.{index}.serves: {min(twice)[1]!r} has a teacher already. Keep it in one list.")
        served |= values


def _check_servers(recipe: Recipe) -> None:
    low, high = _VLLM_TEMPERATURES
    for key, temperature in (("rollout", recipe.rollout.temperature), ("eval", recipe.eval.temperature)):
        if recipe.vllm_sampler and temperature and not low <= temperature <= high:
            raise UserError(
                f"{key}.temperature: vLLM samples at {low} to {high}. Change it, or use sampler.name=builtin."
            )
    for one, other in combinations(recipe.servers, 2):
        if urls := set(one.urls) & set(other.urls):
            raise UserError(f"teacher.url: {min(urls)} is named for two models. Give each a server of its own.")
        is_apart = bool(one.nodes) != bool(other.nodes) or (one.nodes and one is recipe.vllm_sampler)
        if (
            not is_apart
            and (shared := set(one.devices) & set(other.devices))
            and not (one.memory_share and other.memory_share)
        ):
            raise UserError(
                f"teacher.devices: two servers would each take all of device {min(shared)}. Give them other devices, "
                "or each a memory_share."
            )
    if any(isinstance(teacher, ServerConfig) and ":" in teacher.device for teacher in recipe.teacher_models.values()):
        raise UserError("teacher.device: a vLLM teacher's accelerators are listed in teacher.devices. Set it to auto.")


def _check_reward_signal(recipe: Recipe, algorithm: OnPolicyConfig) -> None:
    if not (recipe.rewards or recipe.environment.plays):  # an environment may give its own
        raise UserError("rewards is empty, so nothing would be learnt. Name one, such as rewards=[gsm8k].")
    if not (any(reward.weight for reward in recipe.rewards) or recipe.environment.plays):
        raise UserError("rewards: every weight is 0, so nothing would be learnt. Give one a weight.")
    needs_group = algorithm.compares_samples or bool(getattr(algorithm, "resample_attempts", None))
    if needs_group and recipe.rollout.samples_per_prompt == 1:
        raise UserError(
            "rollout.samples_per_prompt is 1, but this algorithm compares a prompt's samples with each other, so "
            "nothing would be learnt. Use 2 or more."
        )
    if (getattr(algorithm, "overlong_buffer", None) or 0) > recipe.rollout.max_new_tokens:
        raise UserError("algorithm.overlong_buffer is longer than rollout.max_new_tokens. Lower it.")


def check_servers_see_weights(recipe: Recipe) -> None:
    """For a loop of one's own, which has no run folder, and would write them to a private one on this machine."""
    config = recipe.vllm_sampler
    if config and not config.folder and (recipe.model.lora or config.transfer != "broadcast"):
        for url in config.urls:
            if urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1"):
                raise UserError(f"The server at {url} must read new weights. Set sampler.folder to one that it sees.")
