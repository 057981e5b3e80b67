"""TRL 1.20's `GRPOConfig`, with its defaults, and with the fields of earlier releases that scripts still pass."""

import math
import os
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from transformers import TrainingArguments

from truestep.compat.trl.fields import SET_ASIDE
from truestep.system.devices import best_device_type

_PLUGINS = {"ACCELERATE_USE_DEEPSPEED": "deepspeed", "ACCELERATE_USE_FSDP": "fsdp"}
_UNSET: tuple[Any, ...] = (None, False, "", "no", [])  # as parsers and `dataclasses.replace` spell it
_A_FLAG = {"nargs": "?", "const": True}  # on a command line, as in earlier releases


@dataclass
class GRPOConfig(TrainingArguments):
    _VALID_DICT_FIELDS = [  # noqa: RUF012
        *TrainingArguments._VALID_DICT_FIELDS,
        *("model_init_kwargs", "generation_kwargs", "chat_template_kwargs", "transformers_continuous_batching_config"),
    ]

    learning_rate: float = 1e-6
    logging_steps: float = 10
    bf16: bool | None = field(default=None, metadata=_A_FLAG)
    gradient_checkpointing: bool | None = field(default=None, metadata=_A_FLAG)
    remove_unused_columns: bool | None = False

    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = False
    cast_lm_head_to_fp32: bool = False

    num_generations: int = 8
    num_generations_eval: int | None = None
    max_completion_length: int | None = 512
    ds3_gather_for_generation: bool = True
    shuffle_dataset: bool = True
    pad_to_multiple_of: int | str | None = "auto"
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    generation_kwargs: dict[str, Any] | str | None = None
    chat_template_kwargs: dict[str, Any] | str | None = None
    repetition_penalty: float = 1.0
    cache_implementation: str | None = None
    max_tool_calling_iterations: int | None = None
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: dict[str, Any] | str | None = None
    use_transformers_paged: bool = False

    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None

    reward_weights: list[float] | None = None
    multi_objective_aggregation: str = "sum_then_normalize"
    scale_rewards: str = "group"
    loss_type: str = "dapo"
    num_iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    sapo_temperature_neg: float = 1.05
    sapo_temperature_pos: float = 1.0
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    importance_sampling_level: str = "token"
    mask_truncated_completions: bool = False
    off_policy_mask_threshold: float | None = None
    top_entropy_quantile: float = 1.0
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2

    log_completions: bool = False
    log_multimodal: bool = True
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    log_completions_hub_repo: str | None = None

    # Of earlier releases, and of Unsloth's copy.
    warmup_ratio: float | None = None
    max_prompt_length: int | None = None
    evaluation_strategy: str | None = None
    no_cuda: bool = False
    wandb_log_unique_prompts: bool = False
    vllm_sampling_params: dict[str, Any] | str | None = None
    overwrite_output_dir: bool = False
    logging_dir: str | None = None
    save_safetensors: bool = True
    group_by_length: bool = False
    use_liger_loss: bool = False
    unsloth_num_chunks: int = -1
    vllm_device: str | None = None
    vllm_dtype: str | None = None
    vllm_max_model_len: int | None = None
    vllm_enable_prefix_caching: bool | None = None
    vllm_guided_decoding_regex: str | None = None

    truestep_overrides: list[str] | None = None
    """`key=value` words for the recipe keys that TRL has no field for, such as `rollout.replay=false`."""

    def __post_init__(self) -> None:
        defaults = {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields(self)}
        self._given: dict[str, Any] = {
            name: value
            for name, value in vars(self).items()
            if value != defaults[name] and not (value in _UNSET and defaults[name] in _UNSET and name in SET_ASIDE)
        }
        for variable, name in _PLUGINS.items():
            if os.environ.get(variable, "").lower() == "true":  # by `accelerate launch`
                self._given[name], os.environ[variable] = True, "false"
        self.set_aside()
        if self.evaluation_strategy:
            self.eval_strategy = self.evaluation_strategy
        is_one_of_several = int(os.environ.get("WORLD_SIZE", 1)) > 1  # on CPUs, accelerate joins them only if told
        if self.no_cuda or (is_one_of_several and best_device_type() == "cpu"):
            self.use_cpu = True

        # The live model computes nothing in training, so transformers must neither demand a GPU for it, nor wrap it.
        bf16, fp16, self.bf16, self.fp16 = self.bf16, bool(vars(self)["fp16"]), False, False
        super().__post_init__()
        self.bf16, self.fp16, self.mixed_precision = not fp16 if bf16 is None else bf16, fp16, "no"
        self.gradient_checkpointing = self.gradient_checkpointing or "gradient_checkpointing" not in self._given

        self.fill_in()
        at_once = self.per_device_train_batch_size * self.world_size
        self.steps_per_generation = self.steps_per_generation or (
            (self.generation_batch_size or 0) // max(1, at_once) or self.gradient_accumulation_steps
        )
        self.generation_batch_size = self.generation_batch_size or at_once * self.steps_per_generation
        self._known: dict[str, Any] = {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def fill_in(self) -> None:
        if isinstance(self.scale_rewards, bool):
            self.settle(scale_rewards="group" if self.scale_rewards else "none")
        if self.loss_type == "cispo" and self.epsilon_high is None:
            self.settle(epsilon_high=5.0)

    def given(self) -> dict[str, Any]:
        """What the script has set, in the constructor or since."""
        self.changed()
        return dict(self._given)

    def changed(self) -> list[str]:
        """The fields that the script has set since the last call."""
        now, known = {name: value for name, value in vars(self).items() if not name.startswith("_")}, self._known
        new = {name: value for name, value in now.items() if known.get(name, MISSING) is not value}
        self._given, self._known = self._given | new, now
        return list(new)

    def settle(self, **values: Any) -> None:
        """Sets fields that follow from others, which does not count as the script's doing."""
        self.__dict__.update(values)
        vars(self).get("_known", {}).update(values)

    def set_aside(self) -> None:
        """Turns off what transformers would act on, though it has no meaning here."""
        self.settle(**{name: off for name, off in SET_ASIDE.items() if name in self._given})

    def get_warmup_steps(self, num_training_steps: int) -> int:
        return super().get_warmup_steps(num_training_steps) or math.ceil(num_training_steps * (self.warmup_ratio or 0))
