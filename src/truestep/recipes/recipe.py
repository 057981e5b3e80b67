"""A recipe: everything that decides a run. Each section's config stands beside the code that it configures."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from truestep.algorithms.config import AlgorithmConfig, PolicyConfig, config_class
from truestep.config import RolloutConfig, Section
from truestep.data.config import DataConfig
from truestep.engines.config import EngineConfig, OptimizerConfig
from truestep.environments.config import EnvironmentConfig
from truestep.models.config import CriticConfig, ModelConfig, PretrainedConfig, ValueModelConfig
from truestep.recipes.sections import CheckpointConfig, ClusterConfig, EvalConfig, LogConfig
from truestep.rewards.config import AnyRewardConfig, RewardConfig, RewardModelConfig, ScoringConfig
from truestep.samplers.config import AnySamplerConfig, SamplerConfig, Served, VllmSamplerConfig
from truestep.servers.config import ServerConfig
from truestep.teachers.config import AnyTeacherConfig, SelfTeacherConfig, TeacherConfig


class Recipe(Section):
    model: ModelConfig = ModelConfig()
    teacher: AnyTeacherConfig | list[AnyTeacherConfig] | None = None
    critic: CriticConfig | None = None
    data: DataConfig = DataConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    rewards: list[AnyRewardConfig] = Field(default_factory=list)
    scoring: ScoringConfig = ScoringConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = PolicyConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    engine: EngineConfig = EngineConfig()
    sampler: AnySamplerConfig = SamplerConfig()
    cluster: ClusterConfig = ClusterConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    steps: PositiveInt | None = 100
    """The length of the run. A step samples, scores and updates."""
    epochs: PositiveFloat | None = None
    """The length of the run in passes through the data, in place of `steps`."""
    seed: NonNegativeInt = 0
    """Decides the held-out rows, the order of the data, the samples and a new adapter's first weights."""
    output: str = "runs/run"
    """The run folder: `runs/NAME` by default, NAME being the recipe's."""

    @property
    def teachers(self) -> list[TeacherConfig | SelfTeacherConfig]:
        return self.teacher[:] if isinstance(self.teacher, list) else [self.teacher] if self.teacher else []

    @property
    def teacher_models(self) -> dict[int, TeacherConfig]:
        """Those that are not the model itself, by their places in `teachers`."""
        return {index: teacher for index, teacher in enumerate(self.teachers) if isinstance(teacher, TeacherConfig)}

    @property
    def value_model(self) -> ValueModelConfig | None:
        return self.critic.beside(self.model) if self.critic else None

    @property
    def has_eval(self) -> bool:
        return self.data.eval is not None or bool(self.environment.verifiers and self.environment.verifiers.eval)

    @property
    def reward_functions(self) -> dict[int, RewardConfig]:
        """By their places in `rewards`."""
        return {index: reward for index, reward in enumerate(self.rewards) if isinstance(reward, RewardConfig)}

    @property
    def reward_models(self) -> dict[str, PretrainedConfig]:
        rewards = enumerate(self.rewards)
        return {f"rewards.{index}": one.pretrained for index, one in rewards if isinstance(one, RewardModelConfig)}

    @property
    def models(self) -> dict[str, PretrainedConfig]:
        """Each that has a path of its own, by the key of its section."""
        return self.language_models | self.reward_models

    @property
    def language_models(self) -> dict[str, PretrainedConfig]:
        is_alone = len(self.teachers) == 1
        teachers = {"teacher" if is_alone else f"teacher.{index}": one for index, one in self.teacher_models.items()}
        critic = {"critic": self.critic.beside(self.model)} if self.critic and self.critic.path else {}
        return {"model": self.model, **teachers, **critic}

    def with_revisions(self, revisions: Mapping[str, str | None]) -> Self:
        """By the keys of `models`."""

        def revised(key: str, section: Any) -> Any:
            if isinstance(section, list):
                return [revised(f"{key}.{index}", one) for index, one in enumerate(section)]
            key = key if key in revisions else key.removesuffix(".0")
            return section.model_copy(update={"revision": revisions[key]}) if key in revisions else section

        return self.model_copy(
            update={key: revised(key, getattr(self, key)) for key in ("model", "teacher", "critic", "rewards")}
        )

    @property
    def samples(self) -> bool:
        return self.algorithm.samples

    @property
    def needs_sampler(self) -> bool:
        """SFT and DPO sample only where an evaluation has rewards to give."""
        return self.samples or bool(self.rewards)

    @property
    def samples_in_process(self) -> bool:
        return self.needs_sampler and not self.vllm_sampler

    @property
    def vllm_sampler(self) -> VllmSamplerConfig | None:
        """None also where nothing is sampled."""
        return self.sampler if self.needs_sampler and isinstance(self.sampler, VllmSamplerConfig) else None

    @property
    def served(self) -> Served:
        longest = self.data.max_prompt_tokens + self.environment.room(self.rollout.max_new_tokens)
        return Served(self.model, self.rollout, longest, self.reserved_accelerators)

    @property
    def servers(self) -> list[ServerConfig]:
        return [config for config in (self.vllm_sampler, *self.teachers) if isinstance(config, ServerConfig)]

    @property
    def reserved_accelerators(self) -> list[int]:
        """The indices on each node that servers take, and ranks leave free."""
        apart = [config for config in self.servers if not (getattr(config, "colocate", False) or config.nodes)]
        return sorted({index for config in apart for index in config.devices})

    @model_validator(mode="before")
    @classmethod
    def _apply_dependent_defaults(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        algorithm, rollout = value.get("algorithm"), value.get("rollout", {})
        if config_class(algorithm or {}).uses_teacher and isinstance(rollout, dict):
            value = value | {"rollout": {"samples_per_prompt": 1} | rollout}
        if config_class(algorithm or {}).uses_critic and value.get("critic") is None:
            value = value | {"critic": {}}
        if _is_stale_and_uncorrected(value):
            value = value | {"algorithm": (algorithm or {}) | {"importance_weights": "token"}}
        return {"steps": None} | value if value.get("epochs") is not None else value

    @model_validator(mode="after")
    def _check_sections_against_each_other(self) -> "Recipe":
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either steps or epochs, and not both")
        if self.algorithm.uses_teacher and not self.teachers:
            raise ValueError(f"algorithm.name is {self.algorithm.name}, which needs a teacher; set teacher.path")
        if self.teachers and not self.algorithm.uses_teacher:
            raise ValueError(f"{self.algorithm.name} uses no teacher; set algorithm.name=distill, or remove teacher")
        if self.critic and not self.algorithm.uses_critic:
            raise ValueError(f"{self.algorithm.name} uses no critic; set algorithm.name=ppo, or critic=null")
        if self.environment.plays and any(teacher.prompt == "own" for teacher in self.teacher_models.values()):
            raise ValueError(
                "a teacher reads an episode as the student did; with an environment, remove teacher.prompt"
            )
        return self


def _is_stale_and_uncorrected(recipe: dict[str, Any]) -> bool:
    sampler, algorithm = recipe.get("sampler"), recipe.get("algorithm", {})
    if not isinstance(sampler, dict) or not isinstance(algorithm, dict) or config_class(algorithm).row_kind != "prompt":
        return False
    is_corrected = algorithm.get("importance_weights") or algorithm.get("old_logprobs") == "sampler"
    return bool(sampler.get("max_staleness")) and not is_corrected
