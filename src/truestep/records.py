"""The records that flow through a step: Prompt -> Rollout -> Example -> Scores. Their tensors are flat and on the CPU.

Shapes, here and throughout the package, are written in brackets:
    P  tokens of a prompt          T  tokens of a completion      N  tokens of a pass or a chunk
    V  ids in the vocabulary       S  ids in supports             K  candidate ids per token
    H  hidden size                 D  size of an attention head   R  rows being decoded
    G  prompts being decoded       B  sequences                   A  axes of a position
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Tensor  # [P] int64, with image placeholders expanded
    text: str = ""  # as rendered, with special tokens and one placeholder per image
    vision: Mapping[str, Tensor] = field(default_factory=dict)  # the image processor's outputs; none is per token


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    samples: int
    seed: tuple[int, ...]  # with a sample's index, all that its random numbers depend on

    def __post_init__(self) -> None:
        if self.samples < 1 or not len(self.prompt.ids):
            raise ValueError("a request needs a prompt of at least one token, and at least one sample")


@dataclass(frozen=True, eq=False)
class Support:
    """The ids that each token of a completion was drawn from."""

    ids: Tensor  # [S] int32, all tokens' supports end to end
    offsets: Tensor  # [T + 1] int64

    @property
    def sizes(self) -> Tensor:  # [T]
        return self.offsets.diff()

    def tolist(self) -> list[list[int]]:
        return [ids.tolist() for ids in self.ids.split(self.sizes.tolist())]


@dataclass(frozen=True, eq=False)
class Rollout:
    prompt: Prompt
    ids: Tensor  # [T] int64, with the stop id if one ended it
    logprobs: Tensor  # [T] under the distribution that was sampled: after temperature, over the support
    support: Support | None  # None when sampling did not truncate
    finish_reason: FinishReason
    weight_version: int = 0


@dataclass(frozen=True, eq=False)
class TeacherScores:
    """What a teacher makes of one completion. Log-probs are over the whole vocabulary."""

    logprobs: Tensor  # [T] of the sampled ids
    top_ids: Tensor | None = None  # [T, K]
    top_logprobs: Tensor | None = None  # [T, K]
    tail_logprobs: Tensor | None = None  # [T] of all other ids together
    all_logprobs: Callable[[slice], Tensor] | None = None  # some of the tokens -> [tokens, V], computed when asked


class SampledFrom(NamedTuple):
    temperature: float = 1.0
    support: bytes = b""  # int32 ids; empty for the whole vocabulary


class Targets(NamedTuple):
    """Any ids to score at each token of an example, each token under a distribution of its own."""

    ids: Tensor  # [T, K]; with a support, K is 1
    distributions: Sequence[SampledFrom]  # [T]


@dataclass(frozen=True, eq=False)
class Example:
    """A sequence to learn from. Examples that hold the same `Prompt` object form a group, and compute it once."""

    prompt: Prompt
    ids: Tensor  # [T] int64
    trained: Tensor  # [T] bool; the other tokens are context only
    support: Support | None = None
    advantages: Tensor | None = None  # [T]
    sampler_logprobs: Tensor | None = None  # [T]
    old_logprobs: Tensor | None = None  # [T] the trainer's at the step's start; None: the current ones, detached
    reference_logprobs: Tensor | None = None  # [T]
    teacher: TeacherScores | None = None
    targets: Targets | None = None

    @classmethod
    def of(cls, prompt: Prompt, ids: Tensor) -> "Example":
        return cls(prompt, ids, trained=torch.ones_like(ids, dtype=torch.bool))

    @classmethod
    def from_rollout(cls, rollout: Rollout, advantage: float = 0.0) -> "Example":
        return cls(
            prompt=rollout.prompt,
            ids=rollout.ids,
            trained=torch.ones_like(rollout.ids, dtype=torch.bool),
            support=rollout.support,
            advantages=torch.full_like(rollout.logprobs, advantage),
            sampler_logprobs=rollout.logprobs,
        )


@dataclass(frozen=True)
class Needs:
    """What a loss wants to know about each token. Nothing else is computed."""

    temperature: float = 1.0
    replay: bool = False  # normalise over each token's support
    entropy: bool = False
    teacher: bool = False  # also log-probs over the vocabulary: of the token, and of the teacher's top ids
    divergence: Callable[[Tensor, Tensor], Tensor] | None = None  # student and teacher log-probs [N, V] -> [N]
    whole_groups: bool = False  # the loss compares a group's examples, so no pass may part them
    targets: bool = False  # in place of all of the above, log-probs [T, K] of each example's `targets`, on the CPU


@dataclass(frozen=True, eq=False)
class Scores:
    """What the trainer makes of one example. A loss sees them on the device."""

    logprobs: Tensor  # [T] under the distribution that was sampled
    entropy: Tensor | None = None  # [T] of that distribution
    vocabulary_logprobs: Tensor | None = None  # [T]
    top_logprobs: Tensor | None = None  # [T, K] of the teacher's top ids
    tail_logprobs: Tensor | None = None  # [T] of all other ids together
    divergence: Tensor | None = None  # [T]

    @classmethod
    def split(cls, fields: Mapping[str, Tensor], lengths: list[int]) -> "list[Scores]":
        """From the fields of several examples, end to end."""
        parts = {name: values.split(lengths) for name, values in fields.items()}
        return [cls(**{name: views[index] for name, views in parts.items()}) for index in range(len(lengths))]

    def detach(self) -> "Scores":
        return Scores(**{name: tensor.detach() for name, tensor in vars(self).items() if tensor is not None})
