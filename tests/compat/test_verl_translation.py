"""What verl's arguments become, and that none is dropped without a word."""

import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toy
from on_policy import advantages_of, algorithm
from verl_scripts import ASCEND, DISTILL, GRPO, LOSS, TEACHER, translated, words

from truestep.compat.verl.arguments import Arguments
from truestep.compat.verl.fitting import fitted
from truestep.compat.verl.keys import KEYS
from truestep.compat.verl.translate import translate
from truestep.errors import UserError
from truestep.recipes.load import load_recipe, recipe_values

MEGATRON, PPO = "model_engine=megatron", "algorithm.adv_estimator=gae"
OWN_OPTIONS = "@actor.megatron.override_transformer_config"
CORRECTION = "algorithm.rollout_correction"
DAPO = "reward.reward_manager.name=dapo +reward.reward_kwargs={max_resp_len:100,overlong_buffer_cfg:{enable:True}}"
OVERLONG = f"{DAPO} +reward.reward_kwargs.overlong_buffer_cfg={{len:20,penalty_factor:0.5}}"
WITH_REWARDS = f"{DISTILL} {LOSS}.use_task_rewards=True"
TWO_TEACHERS = """
    distillation.enabled=True distillation.nnodes=1 distillation.teacher_key=subject
    +distillation.teacher_models.a={key:sums,model_path:some/a,num_replicas:2,inference:{tensor_model_parallel_size:1}}
    +distillation.teacher_models.b={key:shapes,model_path:some/b,num_replicas:1}
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def flat(value, prefix=""):
    if not isinstance(value, dict) or not value:
        return {prefix[:-1]: value}
    return {key: leaf for name, item in value.items() for key, leaf in flat(item, f"{prefix}{name}.").items()}


def values_of(recipe):
    return flat(recipe_values(recipe))


def differences(one, other):
    one, other = values_of(one), values_of(other)
    return {key for key in one | other if one.get(key, ...) != other.get(key, ...)}


def write_rows(path="train.parquet", count=640, **columns):
    pq.write_table(pa.table({"prompt": ["a"] * count} | columns), path)


@pytest.mark.parametrize("name", ASCEND)
def test_the_ascend_scripts_become_the_bundled_recipes(name):
    # The bundled ones read the hub's rows in place of verl's files, and keep fewer checkpoints.
    files = ("data.train", "data.eval", "data.instruction", "rewards", "output", "checkpoint.keep_last")
    recipe, bundled = translate(words(ASCEND[name]), has_vllm=True).recipe, load_recipe(name)
    different = {key for key in differences(recipe, bundled) if not key.startswith(files)}
    own = {"checkpoint.every", "sampler.install"}  # its script saves none, and has vLLM beside the trainer
    assert different == (own if name == "grpo-qwen3-8b-ascend" else set())
    assert [reward.fn for reward in recipe.rewards] == ["by_data_source"]


@pytest.mark.parametrize("name", ["distill-gsm8k", "distill-geo3k"])
def test_a_megatron_recipe_only_changes_where_its_namesake_computes(name):
    one, many = load_recipe(name), load_recipe(f"{name}-megatron")
    assert {key.partition(".")[0] for key in differences(one, many)} == {"engine", "sampler", "teacher", "output"}
    assert (one.teacher.path, one.teacher.top_k) == (many.teacher.path, many.teacher.top_k)


def test_what_a_script_leaves_out_has_verls_default_and_not_ours(tmp_path):
    values = values_of(translate(["algorithm.adv_estimator=grpo", *words("@rollout.n=2")], has_vllm=True).recipe)
    expected = {
        **{"rollout.prompts_per_step": 1024, "rollout.max_new_tokens": 512, "data.max_prompt_tokens": 512},
        **{"algorithm.updates_per_step": 4, "algorithm.dual_clip": 3, "algorithm.kl_coef": 0},
        **{"optimizer.weight_decay": 0.01, "sampler.tensor_parallel": 2, "sampler.colocate": True},
        **{"epochs": 30, "steps": None, "checkpoint.every": 0, "output": f"{tmp_path}/checkpoints/verl_examples/gsm8k"},
        **{"log.trackers": [], "engine.data_parallel": "auto", "data.eval": None},
    }
    assert {key: values[key] for key in expected} == expected


CHANGES = {
    "@actor.use_kl_loss=True @actor.kl_loss_type=low_var_kl+": {
        "algorithm.kl_coef": 0.001,
        "algorithm.kl_estimator": "k3+",
    },
    "@actor.kl_loss_coef=0.5 @actor.clip_ratio=0.5 algorithm.gamma=0.5 critic.optim.lr=1": {},
    "@actor.clip_ratio=0.5 @actor.clip_ratio_high=null": {"algorithm.clip_high": 0.5},
    "@actor.ppo_mini_batch_size=64 @actor.ppo_epochs=3 @actor.entropy_coeff=0.01": {
        "algorithm.updates_per_step": 1,
        "algorithm.epochs_per_step": 3,
        "algorithm.entropy_coef": 0.01,
    },
    "algorithm.norm_adv_by_std_in_grpo=False": {"algorithm.name": "dr_grpo", "algorithm.advantage": "centered"},
    "algorithm.adv_estimator=rloo": {"algorithm.name": "rloo", "algorithm.advantage": "leave_one_out"},
    "algorithm.adv_estimator=reinforce_plus_plus_baseline": {
        "algorithm.name": "reinforce_pp",
        "algorithm.advantage": "centered",
        "algorithm.whiten": True,
    },
    "@rollout.n=1": {"rollout.samples_per_prompt": 1, "algorithm.advantage": "reward"},
    "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0": {},
    "algorithm.use_kl_in_reward=True algorithm.kl_penalty=low_var_kl algorithm.kl_ctrl.type=adaptive": {
        "algorithm.reward_kl_coef": 0.001,
        "algorithm.reward_kl_estimator": "k3",
        "algorithm.reward_kl_target": 0.1,
    },
    "@actor.policy_loss.loss_mode=gspo @actor.loss_agg_mode=token-mean": {
        "algorithm.name": "gspo",
        "algorithm.loss": "gspo",
        "algorithm.dual_clip": None,
        "algorithm.aggregation": "seq-mean-token-mean",
    },
    "@actor.policy_loss.loss_mode=cispo": {
        "algorithm.name": "cispo",
        "algorithm.loss": "cispo",
        "algorithm.dual_clip": None,
    },
    "@actor.policy_loss.loss_mode=sapo @actor.tau_neg=2 +@actor.policy_loss.tau_pos=3": {
        "algorithm.name": "sapo",
        "algorithm.loss": "sapo",
        "algorithm.dual_clip": None,
        "algorithm.aggregation": "seq-mean-token-mean",
        "algorithm.tau_negative": 2,
    },
    "@actor.loss_agg_mode=seq-mean-token-sum-norm @actor.loss_scale_factor=1": {
        "algorithm.aggregation": "seq-mean-token-sum"
    },
    "algorithm.filter_groups={enable:True,metric:acc}": {"algorithm.name": "dapo", "algorithm.resample_attempts": 20},
    f"{OVERLONG} reward.reward_manager.name=naive": {},
    f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=0.5_4.0": {
        "algorithm.importance_weights": "token",
        "algorithm.importance_band": [0.5, 4.0],
    },
    f"{CORRECTION}.rollout_is=sequence {CORRECTION}.rollout_is_threshold=3": {
        "algorithm.importance_weights": "sequence",
        "algorithm.importance_cap": 3,
    },
    f"{CORRECTION}.rollout_is=token @rollout.calculate_log_probs=False": {},
    f"{CORRECTION}.rollout_is=token {CORRECTION}.bypass_mode=True": {"algorithm.old_logprobs": "sampler"},
    "@rollout.top_p=0.9": {"rollout.top_p": 0.9, "rollout.replay": False},
    "@rollout.response_length=50 @rollout.prompt_length=60": {
        "rollout.max_new_tokens": 50,
        "data.max_prompt_tokens": 60,
    },
    "@model.lora_rank=8 @model.exclude_modules=.*visual.*": {
        "model.lora.rank": 8,
        "model.lora.alpha": 16,
        "model.lora.targets": "all-linear",
        "model.freeze_vision": True,
    },
    "data.prompt_key=q data.image_key=pictures +data.apply_chat_template_kwargs.enable_thinking=False": {
        "data.columns.prompt": "q",
        "data.columns.images": "pictures",
        "data.template_kwargs.enable_thinking": False,
    },
    "@actor.grad_clip=0.5 @actor.optim.betas=[0.8,0.9] +@actor.optim.override_optimizer_config.eps=1e-5": {
        "optimizer.max_grad_norm": 0.5,
        "optimizer.betas": [0.8, 0.9],
        "optimizer.eps": 1e-5,
    },
    "model_engine=veomni": {"optimizer.schedule": "cosine"},
    "@actor.fsdp_config.param_offload=True @actor.fsdp_config.optimizer_offload=True": {},
    "@actor.fsdp_config.offload_policy=True": {"engine.offload": True},
    "trainer.nnodes=2": {"engine.data_parallel": 16, "cluster.nodes": 2, "cluster.address": "auto"},
    """--config-name ppo_megatron_trainer.yaml @actor.megatron.tensor_model_parallel_size=2
    @actor.megatron.context_parallel_size=1 +@actor.megatron.override_transformer_config.recompute_method=uniform
    +@actor.megatron.override_transformer_config.num_layers_in_last_pipeline_stage=3""": {
        "engine.name": "megatron",
        "engine.tensor_parallel": 2,
        "engine.data_parallel": 4,
        "engine.options.num_layers_in_last_pipeline_stage": 3,
    },
    "@rollout.enforce_eager=True +@rollout.engine_kwargs.vllm={compilation_config:{mode:0},async_scheduling:False}": {
        "sampler.args": ["--enforce-eager", '--compilation-config={"mode": 0}']
    },
    "trainer.logger=[console,wandb,swanlab] trainer.test_freq=5 @rollout.val_kwargs.n=2 data.seed=7": {
        "log.trackers": ["wandb"],
        "eval.every": 5,
        "eval.samples": 2,
        "seed": 7,
    },
    "trainer.total_training_steps=50 trainer.save_freq=20": {
        "steps": 50,
        "epochs": None,
        "checkpoint.every": 20,
        "checkpoint.keep_last": 3,
    },
    "@actor.ppo_mini_batch_size=${data.train_batch_size}": {"algorithm.updates_per_step": 1},
    "algorithm.filter_groups=null algorithm.rollout_correction=null reward_model.enable=False": {},
}


@pytest.mark.parametrize("text", CHANGES)
def test_arguments_change_these_keys_and_no_others(text):
    before, after = values_of(translated().recipe), values_of(translated(text).recipe)
    before |= {"model.lora.dora": False, "model.lora.rslora": False, "model.lora.modules_to_save": []}
    assert {key: value for key, value in after.items() if before.get(key, ...) != value} == CHANGES[text]


def test_a_script_that_names_no_estimator_is_ppo_with_verls_defaults():
    recipe = translate(words("@model.path=some/model critic.model.path=some/model @model.lora_rank=4"), True).recipe
    expected = {"name": "ppo", "gamma": 1, "lam": 1, "whiten": True, "dual_clip": 3, "reward_kl_coef": 0}
    assert {key: getattr(recipe.algorithm, key) for key in expected} == expected
    assert dict(recipe.critic) == {
        "path": None,
        "revision": None,
        "lora": None,
        "lr": 1e-5,
        "warmup_steps": 0,
        "clip": 0.5,
    }


def test_the_critics_keys_are_applied_ignored_or_noticed():
    result = translated(f"""
        {PPO} algorithm.gamma=0.9 algorithm.lam=0.8 trainer.critic_warmup=3 critic.model.path=some/critic
        critic.optim.lr=2e-5 critic.cliprange_value=0.2 critic.model.lora_rank=8 critic.fsdp.param_offload=True
        critic.use_dynamic_bsz=True critic.optim.weight_decay=0.5 critic.optim.lr_warmup_steps=5
    """)
    algorithm, critic = result.recipe.algorithm, result.recipe.critic
    assert (algorithm.gamma, algorithm.lam, critic.warmup_steps, critic.lr, critic.clip) == (0.9, 0.8, 2, 2e-5, 0.2)
    assert (critic.path, critic.lora.rank, critic.lora.alpha) == ("some/critic", 8, 16)
    assert result.ignored["the critic is laid out as the actor is"] == ["critic.fsdp.param_offload"]
    noticed = [notice.partition("=")[0] for notice in result.notices if "not applied" in notice]
    assert noticed == ["critic.optim.weight_decay", "critic.optim.lr_warmup_steps"]


def test_a_reward_model_takes_the_place_of_the_rules_with_its_last_logit():
    (reward,) = translated("reward_model.enable=True reward_model.model.path=some/rm").recipe.rewards
    assert (reward.model, reward.label) == ("some/rm", -1)


@pytest.mark.parametrize(("devices", "name"), [(1, "adamw_8bit"), (2, "adamw")])
def test_8_bit_moments_are_for_one_device(devices, name):
    given = "@actor.optim.optimizer=AdamW8bit @actor.optim.optimizer_impl=bitsandbytes.optim"
    result = translated(f"{given} trainer.n_gpus_per_node={devices} @rollout.tensor_model_parallel_size=1")
    assert result.recipe.optimizer.name == name and ("stay in fp32" in str(result.notices)) == (devices == 2)


def test_distillation_takes_its_loss_from_its_own_keys():
    actor = "@actor.use_kl_loss=True @actor.entropy_coeff=0.1 @actor.clip_ratio_high=0.3 @actor.clip_ratio_c=9"
    actor += f" {LOSS}.distillation_loss_coef=0.5"
    alone = translated(f"{DISTILL} {actor} {LOSS}.use_policy_gradient=True {LOSS}.loss_mode=kl").recipe
    expected = {"loss": "k1", "clip_high": 0.2, "dual_clip": 3, "min_logprob": None, "max_loss": None}
    expected |= {"kl_coef": 0, "entropy_coef": 0, "reward_coef": 0, "distill_coef": 1}
    assert alone.algorithm.model_dump(include=set(expected)) == expected
    assert alone.teacher.top_k == 32

    both = translated(f"{WITH_REWARDS} {actor}").recipe.algorithm
    expected |= {"loss": "k3", "clip_high": 0.3, "dual_clip": 9}
    expected |= {"kl_coef": 0.001, "entropy_coef": 0.1, "reward_coef": 1, "distill_coef": 0.5}
    assert both.model_dump(include=set(expected)) == expected


def test_named_teachers_serve_their_rows_from_devices_of_their_own():
    result = translated(f"{TWO_TEACHERS} {TEACHER}.model_path=some/dropped")
    assert [(t.path, t.serves, t.column, t.devices, t.tensor_parallel) for t in result.recipe.teachers] == [
        ("some/a", ["sums"], "subject", [8, 9], 1),
        ("some/b", ["shapes"], "subject", [10, 11], 2),
    ]
    assert "some/dropped: as in verl, this teacher is dropped" in str(result.notices)


def test_a_teacher_may_run_its_own_code_where_the_student_may():
    trusting = translated(f"{DISTILL} actor_rollout_ref.model.trust_remote_code=True").recipe
    assert (trusting.teacher.trust_remote_code, translated(DISTILL).recipe.teacher.trust_remote_code) == (True, False)


def test_teachers_that_do_not_fit_on_the_trainers_nodes_get_their_own():
    script = words(f"{GRPO} {TWO_TEACHERS}")
    assert translate(script, has_vllm=True, accelerators=12).recipe.teachers[-1].devices == [10, 11]
    recipe = translate(script, has_vllm=True, accelerators=8).recipe
    assert [(teacher.nodes, teacher.devices) for teacher in recipe.teachers] == [(1, [0, 1]), (1, [2, 3])]
    assert recipe.cluster.address == "auto"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@actor.ulysses_sequence_parallel_size=2", {"engine.context_parallel": 2}),
        (
            f"{MEGATRON} trainer.n_gpus_per_node=8 @actor.megatron.context_parallel_size=2 "
            "@actor.megatron.expert_model_parallel_size=4",
            {"engine.context_parallel": 2, "engine.expert_parallel": 4, "engine.data_parallel": 4},
        ),
        (
            f"{MEGATRON} @model.lora.rank=8 @model.lora.target_modules=[linear_fc1]",
            {"model.lora.rank": 8, "model.lora.alpha": 32, "model.lora.targets": ["gate_proj", "up_proj"]},
        ),
        (
            f"{MEGATRON} +{OWN_OPTIONS}={{moe_router_load_balancing_type:seq_aux_loss,moe_aux_loss_coeff:0.01}}",
            {"algorithm.router_aux_coef": 0.01},
        ),
        (f"{MEGATRON} +{OWN_OPTIONS}.moe_aux_loss_coeff=0.01", {"algorithm.router_aux_coef": 0}),
        ("trainer.nnodes=2 @rollout.tensor_model_parallel_size=16", {"sampler.tensor_parallel": 16}),
        ("+@model.override_config.rope_theta=5", {"model.override_config.rope_theta": 5}),
        (
            "+@model.override_config={model_config:{rope_theta:5},moe_config:{freeze_moe_router:False}}",
            {"model.override_config.rope_theta": 5},
        ),
        (
            f"{CORRECTION}.rollout_rs=seq_mean_k3 {CORRECTION}.rollout_rs_threshold=0.01",
            {"algorithm.reject.seq_mean_k3": 0.01},
        ),
        (
            f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_batch_normalize=True",
            {"algorithm.importance_normalize": True},
        ),
    ],
)
def test_splits_routers_overrides_and_corrections_arrive(text, expected):
    values = values_of(translated(text).recipe)
    assert {key: values.get(key) for key in expected} == expected


@pytest.mark.parametrize("start", ["model", "run", "adapter"])
def test_a_layout_that_the_model_cannot_take_is_fitted_to_it_with_a_notice(tiny_llama, tmp_path, start):
    run = start == "model" or toy.train(tiny_llama, tmp_path / "run", steps=1, model={"lora": {"rank": 2}}).path
    path = tiny_llama if start == "model" else run if start == "run" else run / "model"
    text = f"{MEGATRON} @model.path={path} trainer.n_gpus_per_node=8 @actor.megatron.tensor_model_parallel_size=4"
    recipe, (notice,) = fitted(translated(text).recipe)
    assert (recipe.engine.tensor_parallel, recipe.engine.data_parallel, recipe.model.path) == (2, 4, str(path))
    assert "2 key-value heads. So the run takes" in notice and "engine.tensor_parallel=2" in notice


def test_without_vllm_the_sampler_and_the_teacher_are_built_in_and_a_notice_says_so():
    result = translated(f"{DISTILL} @rollout.tensor_model_parallel_size=3", has_vllm=False)
    assert (result.recipe.sampler.name, result.recipe.teacher.name) == ("builtin", "local")
    assert "vLLM is not installed, here or on PATH, so the built-in sampler is used." in result.notices
    assert "actor_rollout_ref.rollout.tensor_model_parallel_size" in str(result.ignored)


def test_on_a_cpu_each_model_has_one_server():
    recipe = translate(words(f"{GRPO} {DISTILL}"), has_vllm=True, accelerators=0).recipe
    assert [(server.devices, server.tensor_parallel) for server in recipe.servers] == [([], 1), ([], 1)]


@pytest.mark.parametrize("prefix", ["reward.", ""])
def test_a_reward_function_is_found_under_its_old_key_too(prefix, tmp_path):
    (reward,) = translated(f"+{prefix}custom_reward_function={{path:mine.py,reward_kwargs:{{a:1}}}}").recipe.rewards
    assert (reward.fn, reward.kwargs, reward.form) == (f"{tmp_path}/mine.py:compute_score", {"a": 1}, "verl")
    (reward,) = translated(f"+{prefix}custom_reward_function={{path:pkg://my/rewards,name:f}}").recipe.rewards
    assert reward.fn == "my.rewards:f"


@pytest.mark.parametrize("end", [20, 60, 100, 110, 130])
def test_the_length_penalty_is_verls_at_every_length(end):
    recipe = translated(f"{OVERLONG} +reward.reward_kwargs.max_resp_len={end}").recipe
    lengths, settings = range(1, 101), dict(recipe.algorithm) | {"advantage": "reward"}
    ours = advantages_of(algorithm(max_new_tokens=recipe.rollout.max_new_tokens, **settings), [[0] * 100], [lengths])
    assert ours == pytest.approx([min(0, -0.5 * (length - (end - 20)) / 20) for length in lengths])


@pytest.mark.parametrize(
    "text",
    [
        "@actor.optim.lr_scheduler_type=cosine @actor.optim.min_lr_ratio=0.1",
        f"{MEGATRON} @actor.optim.lr_decay_style=cosine @actor.optim.min_lr=1e-7",
    ],
)
def test_a_run_ends_with_its_epochs_while_its_schedule_spans_its_steps(text):
    write_rows(count=650)
    length = "trainer.total_epochs=4 trainer.total_training_steps=50 @actor.optim.lr_warmup_steps_ratio=0.1"
    recipe = translated(f"{text} {length}").recipe
    assert (recipe.steps, recipe.optimizer.warmup_steps) == (40, 5)
    verls = [1e-6 * (0.55 + 0.45 * math.cos(math.pi * (done - 5) / 45)) for done in range(5, 40)]
    assert [recipe.optimizer.lr_at(step) for step in range(6, 41)] == pytest.approx(verls, rel=1e-9, abs=0)


def test_a_warm_up_ratio_counts_the_rows_of_the_files():
    write_rows()
    text = (
        "data.train_files=[train.parquet,train.parquet] trainer.total_epochs=5 @actor.optim.lr_warmup_steps_ratio=.25"
    )
    assert translated(text).recipe.optimizer.warmup_steps == 25


def test_variables_and_other_keys_are_filled_in(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIAL", "b")
    text = "trainer.project_name=${oc.env:ABSENT_VARIABLE,a} trainer.experiment_name=${oc.env:TRIAL}-${@rollout.n}"
    result = translated(text)
    assert result.recipe.output == f"{tmp_path}/checkpoints/a/b-4"
    assert result.environment == {"WANDB_PROJECT": "a", "WANDB_NAME": "b-4"}


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("@rollout.name=sglang", "vLLM takes the place of sglang"),
        ("@rollout.top_k=20", "whole vocabulary"),
        ("@rollout.val_kwargs={temperature:1,top_p:0.7}", "top_p=0.7: evaluation samples with"),
        ("@rollout.max_model_len=300", "max_model_len=300: not applied"),
        ("data.filter_overlong_prompts=False", "dropped and counted"),
        ("@actor.ppo_mini_batch_size=24", "dealt evenly to 3 updates"),
        ("@actor.loss_agg_mode=seq-mean-token-sum-norm", "divided by the response limit, 100"),
        ("@actor.optim.lr_warmup_steps=3", "one ahead"),
        (f"{MEGATRON} @actor.optim.betas=[0.9,0.98]", "verl does not hand it to Megatron"),
        (f"{DISTILL} {LOSS}.log_prob_min_clamp=-10", "floors both log-probs of k3"),
        ("trainer.save_freq=5", "last two checkpoints"),
        ("trainer.logger=mlflow", "nothing is sent to mlflow"),
        ("data.seed=1 @rollout.seed=2", "one seed"),
    ],
)
def test_a_difference_from_verl_gets_a_notice(text, notice):
    assert notice not in str(translated().notices)
    assert notice in str(translated(text).notices)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("algorithm.adv_estimator=gae critic.enable=False", "gae needs a critic"),
        ("algorithm.adv_estimator=gae +critic.optim.muon=1", "this key of the critic is unknown"),
        ("trainer.critic_warmup=2", "no critic to warm up"),
        ("algorithm.adv_estimator=remax", "not built in"),
        ("@actor.policy_loss.loss_mode=geo_mean", "not built in"),
        ("algorithm.adv_estimator=reinforce_plus_plus algorithm.gamma=0.9", "not discounted"),
        (f"{MEGATRON} +{OWN_OPTIONS}.moe_expert_capacity_factor=1.5", "every token reaches"),
        (f"{MEGATRON} @model.lora_rank=8", "would train all weights.*model.lora.rank"),
        ("@model.lora.rank=8", "would train all weights.*model.lora_rank"),
        (f"{MEGATRON} @actor.megatron.dtype=float8", "bfloat16, float16 or float32"),
        (f"{MEGATRON} @actor.megatron.tensor_model_parallel_size=3 trainer.n_gpus_per_node=8", "replicas of 3"),
        ("@rollout.tensor_model_parallel_size=16", "fill some of trainer.nnodes"),
        ("@model.lora_rank=8 @model.exclude_modules=[o_proj]", "only the vision tower"),
        ("+@rollout.multi_turn.interaction_config_path=a.yaml", "environment.respond"),
        ("@rollout.agent.default_agent_loop=mine", "only tool_agent"),
        ("reward.custom_reward_function.path=a.py reward_model.enable=True", "give it to a recipe as a judge"),
        ("reward.reward_manager.name=batch", "once for each sample"),
        ("+@ref.model.path=other", "always the starting model"),
        ("+@model.override_config.moe_config.freeze_moe_router=True", "routers are trained"),
        ("@actor.optim.optimizer=muon", "AdamW"),
        ("@actor.optim.lr_warmup_steps_ratio=0.1", "length is not known"),
        ("data.train_max_samples=100", "smaller file"),
        ("@actor.policy_loss.loss_mode=gspo @actor.use_kl_loss=True @actor.loss_agg_mode=token-mean", "not to gspo"),
        ("@actor.loss_agg_mode=seq-mean-token-sum-norm @actor.loss_scale_factor=7", "Set it to 100"),
        (f"{CORRECTION}.rollout_rs=token_k1 {CORRECTION}.rollout_rs_threshold=wide", "a number or a band"),
        (f"{CORRECTION}.bypass_mode=True {CORRECTION}.loss_type=reinforce", "only ppo_clip"),
        (f"{WITH_REWARDS} {CORRECTION}.rollout_is=token", "direct distillation loss"),
        (f"{DISTILL} {LOSS}.use_policy_gradient=True @actor.clip_ratio_c=9 {LOSS}.use_task_rewards=True", "same clip"),
        (f"{DISTILL} {LOSS}.loss_mode=k1", "ignores the teacher"),
        (f"{DISTILL} {TEACHER}.model_path=null", "needs it"),
        ("--config-name=mine", "YAML files of your own"),
        ("--config-path=/my/config", "YAML files of your own"),
        ("model_engine=torchtitan", "engine is not supported"),
        ("trainer.resume_mode=resume_path", "Use auto"),
        ("@actor.optim.lrr=1", "unknown.*Write actor_rollout_ref.actor.optim.lr "),
        ("+@actor.use_new_loss=False", "unknown"),
        ("+@rollout.min_p=0.1", "unknown"),
        ("+algorithm.something=null", "unknown"),
        ("data.train_batch_size=many", "valid integer"),
        ("@rollout.temperature=0", "greater than 0"),
    ],
)
def test_a_refusal_names_the_argument_and_the_cause(text, message):
    with pytest.raises(UserError, match=message) as refusal:
        translated(text)
    assert words(text)[-1].lstrip("+").partition("=")[0] + "=" in str(refusal.value)


def test_all_refusals_come_in_one_message_and_a_default_is_called_one():
    with pytest.raises(UserError, match=r"(?s)model_path=null \(the default\).*ignore_eos=true.*my.key=1"):
        translate(words("reward.reward_model.enable=True @rollout.ignore_eos=True +my.key=1"), has_vllm=True)


@pytest.mark.parametrize("value", ["${trainer.project_name}", "${now:%Y}", "${oc.env:ABSENT_VARIABLE}"])
def test_a_reference_without_a_value_is_refused(value):
    with pytest.raises(UserError, match=r"\$\{"):
        translated(f"trainer.project_name={value}")


def test_videos_and_agents_in_the_rows_are_refused_but_their_empty_columns_are_not():
    write_rows(count=2, videos=[[], None], agent_name=["single_turn_agent", None])
    assert translated().recipe.data.train.endswith("train.parquet")
    for column, cells in {"videos": [[], ["a.mp4"]], "agent_name": [None, "my_agent"]}.items():
        write_rows("test.parquet", count=2, **{column: cells})
        with pytest.raises(UserError, match=f"val_files=test.parquet: rows .* the (column ')?{column}"):
            translated()


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [("latest_checkpointed_iteration.txt", "", "verl's checkpoints"), ("run.json", "disable", "never overwritten")],
)
def test_a_folder_that_verl_would_treat_otherwise_is_refused(tmp_path, file, text, message):
    text = f"trainer.default_local_dir=. trainer.resume_mode={text or 'auto'}"
    assert translated(text).recipe.output == str(tmp_path)
    (tmp_path / file).touch()
    with pytest.raises(UserError, match=message):
        translated(text)


# Settings under which each key has a say. A key that is in KEYS and that no code reads would be listed as harmless.
SETTINGS = [
    "@rollout.multi_turn.tool_config_path=tools.yaml @rollout.agent.default_agent_loop=tool_agent",
    "trainer.save_freq=5 trainer.total_training_steps=9 @actor.use_kl_loss=True @model.lora_rank=4",
    f"{CORRECTION}.rollout_is=token @actor.loss_agg_mode=seq-mean-token-sum-norm @actor.clip_ratio_low=null {OVERLONG}",
    f"{CORRECTION}.bypass_mode=True algorithm.filter_groups.enable=True algorithm.adv_estimator=reinforce_plus_plus",
    "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0 reward.custom_reward_function.path=mine.py",
    "@actor.policy_loss.loss_mode=sapo @rollout.val_kwargs.temperature=1 @actor.optim.lr_scheduler_type=cosine",
    f"{MEGATRON} @actor.optim.lr_decay_style=cosine @actor.megatron.tensor_model_parallel_size=2",
    "model_engine=mindspeed @actor.mindspeed.tensor_model_parallel_size=2",
    "model_engine=veomni reward.reward_model.enable=True reward.reward_model.model_path=some/rm",
    f"{PPO} algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive critic.model.lora_rank=2",
    f"{PPO} {MEGATRON} critic.model.lora.rank=2 critic.ppo_epochs=2 critic.ppo_mini_batch_size=2",
    f"{PPO} critic.loss_agg_mode=token-sum",
    f"{MEGATRON} @model.lora.rank=4 {CORRECTION}.rollout_rs=token_k2 {CORRECTION}.rollout_rs_threshold=1",
    f"{WITH_REWARDS} {LOSS}.use_policy_gradient=True {LOSS}.clip_ratio_low=null",
]
ONLY_OF_NAMED_TEACHERS = {f"{TEACHER}.{key}" for key in ("key", "num_replicas", "inference.data_parallel_size")} | {
    "distillation.teacher_key",
}
NEVER_READ = {"actor_rollout_ref.rollout.data_parallel_size"}  # every server is one replica


def test_every_key_of_the_table_is_read_under_some_settings(monkeypatch):
    read, original = set(), Arguments.__getitem__
    monkeypatch.setattr(Arguments, "__getitem__", lambda self, key: read.add(key) or original(self, key))
    monkeypatch.setattr(Arguments, "given", lambda self, key: read.add(key) or (key in self and self[key]) or None)
    for text in [*SETTINGS, "@actor.grad_clip=2"]:
        translated(text)
    assert set(KEYS) - read == ONLY_OF_NAMED_TEACHERS | NEVER_READ


def test_each_argument_of_a_script_either_counts_or_is_listed_as_ignored():
    given = words(ASCEND["distill-geo3k-megatron"] + GRPO.replace("@rollout.n=4", "") + " trainer.nnodes=1")
    result = translate(given, has_vllm=True)
    ignored = {key for keys in result.ignored.values() for key in keys}
    assert {"data.truncation", "trainer.balance_batch", "actor_rollout_ref.actor.use_kl_loss"} <= ignored
    assert not ignored & {"data.shuffle", "actor_rollout_ref.actor.optim.lr", f"{LOSS}.loss_mode"}
    without = [word for word in given if word.lstrip("+").partition("=")[0] not in ignored]
    assert translate(without, has_vllm=True).recipe == result.recipe
