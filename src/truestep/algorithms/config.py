"""The `algorithm` section. A name chooses a config class and, within the GRPO family, a set of defaults."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from truestep.config import Function, Section

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
KlEstimator = Literal["k1", "k2", "k3", "abs", "k1+", "k2+", "k3+", "abs+", "kl", "mse", "low_var_kl"]
Rejection = Literal[
    "token_k1", "token_k2", "token_k3", "seq_sum_k1", "seq_sum_k2", "seq_sum_k3",
    "seq_mean_k1", "seq_mean_k2", "seq_mean_k3", "seq_max_k2", "seq_max_k3",
]  # fmt: skip
ESTIMATORS = ("k1", "k2", "k3", "abs")  # the losses of distillation that estimate the reverse KL
KL_ALIASES = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}  # verl's names

FAMILY: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "centered", "aggregation": "seq-mean-token-sum-norm"},
    "dapo": {"clip_high": 0.28, "dual_clip": 10.0, "resample_attempts": 3, "overlong_penalty": 1.0},
    "gspo": {"loss": "gspo", "clip_low": 3e-4, "clip_high": 4e-4, "aggregation": "seq-mean-token-mean"},
    "cispo": {"loss": "cispo", "clip_low": 10.0},
    "sapo": {"loss": "sapo", "aggregation": "seq-mean-token-mean"},
    "rloo": {"advantage": "leave_one_out"},
    "reinforce_pp": {"advantage": "reward", "whiten": True},
}


class UpdateConfig(Section):
    """Its properties say what an algorithm needs, so that nothing else has to know its name."""

    row_kind: ClassVar[Literal["prompt", "demonstration", "preference"]] = "prompt"
    uses_teacher: ClassVar[bool] = False
    uses_critic: ClassVar[bool] = False

    updates_per_step: PositiveInt = 1
    """The step's groups are split into this many mini-batches, one optimizer update each."""
    epochs_per_step: PositiveInt = 1
    """How often those mini-batches are gone through."""
    router_aux_coef: NonNegativeFloat = 0.0
    """In a mixture of experts, the weight of the loss for an uneven load in each sequence, summed over the layers."""
    router_z_coef: NonNegativeFloat = 0.0
    """The weight of the routers' z loss, which keeps their logits small."""

    @property
    def has_router_losses(self) -> bool:
        return bool(self.router_aux_coef or self.router_z_coef)

    @property
    def samples(self) -> bool:
        return self.row_kind == "prompt"

    @property
    def uses_reference(self) -> bool:
        return False

    @property
    def learns_from_rewards(self) -> bool:
        return False


class OnPolicyConfig(UpdateConfig):
    aggregation: Aggregation = "token-mean"
    """How the tokens' losses become one number. Its denominator is counted over all of an update's micro-batches."""
    advantage: Function = "grpo"
    """How a group's rewards become advantages: `grpo`, `centered`, `leave_one_out`, `reward`, or `file.py:name`."""
    whiten: bool = False
    """True: advantages are then standardised over all of the step's tokens."""
    clip_low: NonNegativeFloat = 0.2
    """The ratio of a token's current probability to its old one is clipped at `1 - clip_low` from below."""
    clip_high: NonNegativeFloat = 0.2
    """That ratio is clipped at `1 + clip_high` from above."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Bounds the ratio of tokens with a negative advantage."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight in the loss of the KL from the starting model, over the support."""
    kl_estimator: KlEstimator = "k3"
    """How that KL is estimated: `k1`, `k2`, `k3` or `abs`, perhaps with a `+`."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus, over the support."""
    old_logprobs: Literal["trainer", "sampler"] = "trainer"
    """What ratios are clipped against. `sampler` saves a forward pass when a step has several updates."""
    importance_weights: Literal["token", "sequence"] | None = None
    """`token` or `sequence`: weights the loss by old over sampler probability, for stale or inexact samples."""
    importance_cap: PositiveFloat = 2.0
    """The largest importance weight. Larger ones are lowered to it."""
    importance_band: tuple[NonNegativeFloat, PositiveFloat] | None = None
    """`[low, high]`: in place of that cap, importance weights outside this range become 0."""
    importance_normalize: bool = False
    """True: the weights are divided by their mean over the step."""
    reject: dict[Rejection, PositiveFloat | tuple[PositiveFloat, PositiveFloat]] = Field(default_factory=dict)
    """Leaves out tokens or sequences on which sampler and trainer differ too much, as in `{token_k1: [0.5, 2]}`."""
    mask_truncated: bool = False
    """True: completions that reached `max_new_tokens` are not trained."""

    @property
    def uses_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def learns_from_rewards(self) -> bool:
        return True

    @property
    def learns_through_sampled_tokens(self) -> bool:
        """And not from whole distributions."""
        return True

    @property
    def corrects_beforehand(self) -> bool:
        """Whether it needs the trainer's log-probs of a whole step before the first update."""
        return self.importance_normalize or bool(self.reject)

    @field_validator("reject")
    @classmethod
    def _check_bounds(cls, limits: dict[str, Any]) -> dict[str, Any]:
        for name, limit in limits.items():
            if not name.endswith("k1") and isinstance(limit, tuple):
                raise ValueError(f"{name} is never negative; give one upper limit")
            if name.endswith("k1") and not (limit[0] < 1 < limit[1] if isinstance(limit, tuple) else limit > 1):
                raise ValueError(f"{name} would reject exact samples; give [low, high] with 1 between them")
        return limits

    @property
    def compares_samples(self) -> bool:
        return self.advantage in ("grpo", "centered", "leave_one_out")


class PolicyConfig(OnPolicyConfig):
    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "sapo", "rloo", "reinforce_pp"] = "grpo"
    """`grpo`, `dr_grpo`, `dapo`, `gspo`, `cispo`, `sapo`, `rloo`, `reinforce_pp`, `ppo`, `distill`, `sft` or `dpo`."""
    loss: Function = "ppo"
    """The loss of each token: `ppo`, `gspo`, `cispo`, `sapo`, or `file.py:name`."""
    tau_positive: PositiveFloat = 1.0
    """SAPO's gate temperature for positive advantages."""
    tau_negative: PositiveFloat = 1.05
    """SAPO's gate temperature for the other advantages."""
    resample_attempts: NonNegativeInt = 0
    """Dynamic sampling: how often, in one step, groups with equal rewards are replaced by new prompts."""
    overlong_penalty: NonNegativeFloat = 0.0
    """Taken from the reward at `max_new_tokens`, rising from 0 over the buffer."""
    overlong_buffer: PositiveInt | None = None
    """The last tokens before `max_new_tokens`, over which that penalty rises. By default a fifth of them all."""
    reward_kl_coef: NonNegativeFloat = 0.0
    """The weight of a KL from the starting model that is taken from each token's reward."""
    reward_kl_estimator: Literal["k1", "k2", "k3", "abs"] = "k1"
    """How that KL is estimated: `k1`, `k2`, `k3` or `abs`."""
    reward_kl_target: PositiveFloat | None = None
    """The coefficient adapts after each step, so that this becomes the mean KL per token. Null: it is fixed."""
    reward_kl_horizon: PositiveInt = 10000
    """The number of samples over which the coefficient changes by about a fifth at the most."""

    @property
    def uses_reference(self) -> bool:
        return self.kl_coef > 0 or self.reward_kl_coef > 0

    @model_validator(mode="after")
    def _check_advantage_and_penalty(self) -> "PolicyConfig":
        if self.advantage == "gae" and not self.uses_critic:
            raise ValueError("the advantage gae needs a critic; set algorithm.name=ppo")
        if self.reward_kl_target and not self.reward_kl_coef:
            raise ValueError("reward_kl_target scales reward_kl_coef, which is 0; set that to a first value")
        return self

    @model_validator(mode="before")
    @classmethod
    def _apply_family_defaults(cls, value: Any) -> Any:
        return FAMILY.get(str(value.get("name")), {}) | value if isinstance(value, dict) else value


class PpoConfig(PolicyConfig):
    uses_critic = True

    name: Literal["ppo"] = "ppo"  # type: ignore[assignment]
    advantage: Literal["gae"] = "gae"
    whiten: bool = True
    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount per trained token."""
    lam: float = Field(default=1.0, ge=0, le=1)
    """GAE's lambda. 1: an advantage is the return less the value. Lower: it leans on the critic's later values."""


class DistillConfig(OnPolicyConfig):
    uses_teacher = True

    name: Literal["distill"] = "distill"
    loss: Literal["forward_kl_topk", "k1", "k2", "k3", "abs", "forward_kl", "reverse_kl", "jsd"] = "forward_kl_topk"
    """`forward_kl_topk`, `forward_kl`, `reverse_kl`, `jsd`, `k1`, `k2`, `k3` or `abs`."""
    policy_gradient: bool = False
    """True: minus the per-token loss is that token's advantage. False: the loss is differentiated directly."""
    min_logprob: Annotated[float, Field(lt=0)] | None = -10.0
    """Floors both sides' log-probs in `forward_kl_topk` and the estimators."""
    max_loss: PositiveFloat | None = 10.0
    """Caps the magnitude of each token's loss."""
    beta: float = Field(default=0.5, ge=0, le=1)
    """The mixing weight of `jsd`, as in GKD: 0 is the forward KL and 1 the reverse."""
    distill_coef: NonNegativeFloat = 1.0
    """The weight of the distillation loss."""
    reward_coef: NonNegativeFloat = 0.0
    """The weight of a GRPO loss on the task reward. 0: rewards are only reported."""

    @property
    def learns_from_rewards(self) -> bool:
        return self.reward_coef > 0

    @property
    def learns_through_sampled_tokens(self) -> bool:
        return self.policy_gradient

    @model_validator(mode="after")
    def _refuse_direct_k1(self) -> "DistillConfig":
        if self.loss == "k1" and not self.policy_gradient:
            raise ValueError("the gradient of k1 ignores the teacher; set algorithm.policy_gradient=true, or use k3")
        return self


class SftConfig(UpdateConfig):
    row_kind = "demonstration"

    name: Literal["sft"] = "sft"


class DpoConfig(UpdateConfig):
    row_kind = "preference"

    name: Literal["dpo"] = "dpo"
    beta: PositiveFloat = 0.1
    """Scales the log-ratios to the starting model. A higher one keeps the model closer to it."""

    @property
    def uses_reference(self) -> bool:
        return True


def config_class(section: Any) -> type[UpdateConfig]:
    """Also of a section that is still to be validated."""
    name = section.get("name") if isinstance(section, dict) else getattr(section, "name", None)
    others: list[type[UpdateConfig]] = [PpoConfig, DistillConfig, SftConfig, DpoConfig]
    return next((kind for kind in others if kind.model_fields["name"].default == name), PolicyConfig)


AlgorithmConfig = Annotated[
    Annotated[PolicyConfig, Tag("PolicyConfig")]
    | Annotated[PpoConfig, Tag("PpoConfig")]
    | Annotated[DistillConfig, Tag("DistillConfig")]
    | Annotated[SftConfig, Tag("SftConfig")]
    | Annotated[DpoConfig, Tag("DpoConfig")],
    Discriminator(lambda section: config_class(section).__name__),
]
