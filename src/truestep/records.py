"""The records that flow through a step: Row -> Prompt -> Rollout -> ForwardOutput. Tensors are flat and on the CPU.

Shapes, here and throughout the package, are written in brackets:
    P  tokens of a prompt          T  tokens of a completion      N  tokens of a micro-batch or a chunk
    V  ids in the vocabulary       S  ids in supports             K  candidate ids per token
    H  hidden size                 D  size of an attention head   R  sequences being decoded
    G  prompts being decoded       B  sequences                   A  axes of a position
    L  layers with a router        E  experts in such a layer, of which a token takes K
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:  # reward workers read rows, and start without torch
    import numpy as np
    from PIL.Image import Image
    from torch import Tensor

Item = TypeVar("Item")
Message = dict[str, Any]
RawRow = tuple[str, Any]  # a row's origin and what a reader found there, before its shape is checked
FinishReason = Literal["stop", "length"]
EndReason = Literal["answered", "done", "max_turns", "max_tokens", "failed"]
_DERIVED: Any = None  # a default that follows from other fields


class Drawing(Protocol):
    @property
    def size(self) -> tuple[int, int]: ...

    def draw(self) -> Image: ...


@dataclass(frozen=True)
class ImageRef:
    """An image that is decoded only when a prompt needs its pixels."""

    source: Path | bytes | Drawing = field(repr=False)
    digest: str  # of the content


@dataclass(frozen=True)
class Row:
    prompt: str | list[Message]
    """As TRL's rewards get it: a string if the row's `prompt` column is one, else messages (none for bare `text`)."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Every other column but the images, under our names."""
    origin: str = "a row"
    """Where a person finds it, such as `train.jsonl, line 12`."""
    images: tuple[ImageRef, ...] = ()
    from_question: bool = False
    """The one message in `prompt` was made from a plain `question` or `problem`."""
    prompt_columns: tuple[str, ...] = ("prompt",)
    """Those that `prompt` is made of."""
    system: str = ""
    template_kwargs: Mapping[str, Any] | None = None
    """The row's own variables of the chat template, with its `tools`."""
    null_filled: bool = False
    """It comes from Arrow, which gives a mapping the keys of all the others in its column, with nulls."""

    @property
    def bare_prompt(self) -> str | list[Message]:
        """The prompt as it was written: a question is a string again."""
        return self.prompt[0]["content"] if self.from_question and isinstance(self.prompt, list) else self.prompt


class Unexpanded(NamedTuple):
    ids: Tensor  # with one placeholder per image
    widths: Tensor  # how many tokens each of them becomes


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Tensor  # [P] int64, with image placeholders expanded
    text: str = ""  # as rendered, with special tokens and one placeholder per image
    vision: Mapping[str, Tensor] = field(default_factory=dict)  # the image processor's outputs; none is per token
    row: Row = field(default_factory=lambda: Row(""))  # what it was rendered from, with the images
    unexpanded: Unexpanded | None = None  # in an episode with images, whose ids its text would not give again
    beyond_text: int = 0  # ids at its end that `text` lacks

    def followed_by(self, ids: Tensor) -> Prompt:
        import torch

        bare = self.unexpanded
        bare = bare and Unexpanded(torch.cat([bare.ids, ids]), torch.cat([bare.widths, torch.ones_like(ids)]))
        return replace(self, ids=torch.cat([self.ids, ids]), unexpanded=bare, beyond_text=self.beyond_text + len(ids))


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    samples: int
    seed: tuple[int, ...]  # with a sample's index, all that its random numbers depend on

    def __post_init__(self) -> None:
        if self.samples < 1 or not len(self.prompt.ids):
            raise ValueError("a request needs a prompt of at least one token, and at least one sample")


@dataclass(frozen=True)
class Turn(Request):
    """Asks for one turn of an episode. Its prompt is all that came before."""

    episode: int
    max_new_tokens: int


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
class Routes:
    """The experts that the sampler chose for each token that it read: all of a sequence but the last."""

    experts: Tensor  # [tokens, L, K], uint8 for up to 256 experts
    before: Routes | None = None  # of the tokens before those, so that a group holds its prompt's once

    def __len__(self) -> int:
        return len(self.experts) + len(self.before or ())

    def whole(self) -> Tensor:
        import torch

        return torch.cat([self.before.whole(), self.experts]) if self.before else self.experts

    def continued(self, longer: Routes) -> Routes:
        """These, and then the further tokens' of `longer`."""
        import torch

        return Routes(torch.cat([self.experts, longer.whole()[len(self) :]]), self.before)

    @cached_property
    def digests(self) -> np.ndarray:
        """[tokens] of 32 bits, which differ where two tokens' experts do, in whatever order those stand."""
        import numpy as np

        experts = self.experts.numpy()
        keys = np.random.default_rng(0).integers(2**32, size=(int(experts.max(initial=0)) + 1, experts.shape[1]))
        own = keys.astype(np.uint32)[experts, np.arange(experts.shape[1])[:, None]].sum((1, 2), dtype=np.uint32)
        return np.concatenate([self.before.digests, own]) if self.before else own


@dataclass(eq=False)
class RouterTally:
    """Sums that an engine keeps of its routers' choices, by their kind and the router's place among the L."""

    sums: dict[tuple[str, int], Tensor] = field(default_factory=dict)

    def add(self, kind: str, place: int, values: Tensor) -> None:
        self.sums[kind, place] = self.sums[kind, place] + values if (kind, place) in self.sums else values


@dataclass(frozen=True, eq=False)
class TeacherOutput:
    """What a teacher makes of one completion. Log-probs are over the whole vocabulary."""

    logprobs: Tensor  # [T] of the sampled ids
    top_ids: Tensor | None = None  # [T, K]
    top_logprobs: Tensor | None = None  # [T, K]
    tail_logprobs: Tensor | None = None  # [T] of all other ids together
    all_logprobs: Callable[[slice], Tensor] | None = None  # some of the tokens -> [tokens, V], computed when asked
    taught: Tensor | None = None  # [T] bool, where it has nothing to say of some tokens
    chunks: Tensor | None = None  # [T] rising. With another tokenizer, a chunk's tokens share its log-prob evenly
    context: str = ""  # what it saw and the student did not


class Importance(NamedTuple):
    weights: Tensor  # [T], trainer over sampler
    mean: float  # that they are divided by


class SampledFrom(NamedTuple):
    temperature: float = 1.0
    support: bytes = b""  # int32 ids; empty for the whole vocabulary


class Targets(NamedTuple):
    """Any ids whose log-probs are wanted at each token of a rollout, each token under a distribution of its own."""

    ids: Tensor  # [T, K]; with a support, K is 1
    distributions: Sequence[SampledFrom]  # [T]


@dataclass(frozen=True)
class Observation:
    """What a tool or `respond` may return in place of a bare reply."""

    content: Any = None
    """The reply, in any form that it could have had alone."""
    reward: float | None = None
    """For this turn. An episode's are added to its reward."""
    done: bool = False
    """True ends the episode."""


@dataclass(frozen=True, eq=False)
class Transcript:
    """A sequence as the model read it, and which of its tokens the model wrote. It ends with one of those."""

    prompt: Prompt  # the part that has all the images, so it may hold earlier turns
    ids: Tensor  # that follow it
    sampled: Tensor  # bool, for the prompt's ids and those
    routes: Routes | None = None

    @property
    def places(self) -> Tensor:
        """Of the sampled tokens."""
        return self.sampled.nonzero()[:, 0]

    @property
    def start(self) -> int:
        """Of its first turn."""
        return int(self.places[0])

    @property
    def completion_ids(self) -> Tensor:
        """From there on, the environment's too."""
        return self.ids.new_tensor([*self.prompt.ids[self.start :].tolist(), *self.ids.tolist()])


@dataclass(frozen=True)
class VerlView:
    """What verl's loop hands to a reward function."""

    response: str  # all that follows the prompt, replies included
    extra_info: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Episode:
    number: int  # in its group
    transcripts: Sequence[Transcript]  # more than one where the chat template rewrites history
    turn_lengths: Sequence[int]
    messages: list[Message]
    prompt_messages: int  # how many of them came before the first turn
    end_reason: EndReason
    tool_calls: int = 0
    turn_reward: float | None = None  # the sum of those that were given
    outcomes: Mapping[str, Any] = field(default_factory=dict)  # by name, of the rewards that read its environment
    error: str = ""  # why it failed
    unread: Sequence[Message] = ()  # the replies to its last turn, where a limit ended it
    verl: VerlView | None = None


@dataclass(frozen=True, eq=False)
class Rollout:
    """What there is to learn from: a sample, an episode, or a reply in the data. Each stage of a step fills its fields.

    An episode's tokens are the model's turns, end to end. What stood between them is only in its transcripts.
    """

    prompt: Prompt
    ids: Tensor  # [T] int64, with the stop id if one ended it

    logprobs: Tensor = _DERIVED  # [T] the sampler's, after temperature and over the support; empty if not sampled
    support: Support | None = None  # None when sampling did not truncate
    finish_reason: FinishReason = "stop"
    weight_version: int = 0  # the step whose weights drew its oldest token
    group: int = 0  # a group's rollouts are compared with each other, and computed together
    trained: Tensor = _DERIVED  # [T] bool, by default all; the other tokens are context only

    text: str = ""  # as rewards read it
    reward: float | None = None  # the weighted sum. None: unscored
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # by name, unweighted
    extras: Mapping[str, Any] = field(default_factory=dict)  # what the rewards logged
    teacher: TeacherOutput | None = None

    values: Tensor | None = None  # [T] the critic's at the step's start, of the state before each token
    kl_penalties: Tensor | None = None  # [T] taken from the reward

    advantages: Tensor | None = None  # [T]
    returns: Tensor | None = None  # [T] the values plus the advantages before whitening
    old_logprobs: Tensor | None = None  # [T] the trainer's at the step's start; None: the current ones, detached
    reference_logprobs: Tensor | None = None  # [T]
    targets: Targets | None = None
    episode: Episode | None = None
    importance: Importance | None = None  # where it takes a whole step to find them
    routes: Routes | None = None  # of a mixture of experts. An episode's are in its transcripts
    versions: Tensor | None = None  # [T], where later weights drew some of its tokens

    def __post_init__(self) -> None:
        if self.logprobs is _DERIVED:
            object.__setattr__(self, "logprobs", self.ids[:0].double())
        if self.trained is _DERIVED:
            object.__setattr__(self, "trained", self.ids >= 0)

    @property
    def transcripts(self) -> Sequence[Transcript]:
        if self.episode:
            return self.episode.transcripts
        sampled = self.trained.new_zeros(len(self.prompt.ids) + len(self.ids))
        sampled[len(self.prompt.ids) :] = True
        fit = len(self.routes or ()) == len(sampled) - 1  # a loop of one's own may have replaced the ids
        return [Transcript(self.prompt, self.ids, sampled, self.routes if fit else None)]

    @property
    def token_versions(self) -> Tensor:  # [T]
        return self.ids.new_full(self.ids.shape, self.weight_version) if self.versions is None else self.versions

    @property
    def has_routes(self) -> bool:
        return (self.episode.transcripts[0] if self.episode else self).routes is not None

    def routing_freely(self) -> Rollout:
        """For other weights than those that sampled it: a reference's or a teacher's."""
        if not (self.episode and self.has_routes):
            return replace(self, routes=None) if self.routes else self
        transcripts = [replace(transcript, routes=None) for transcript in self.episode.transcripts]
        return replace(self, episode=replace(self.episode, transcripts=transcripts))

    @property
    def has_images(self) -> bool:
        return bool((self.episode.transcripts[-1] if self.episode else self).prompt.vision)

    @property
    def error(self) -> str:
        return self.episode.error if self.episode else ""

    @property
    def turn_lengths(self) -> Sequence[int]:
        return self.episode.turn_lengths if self.episode else [len(self.ids)]


Group = list[Rollout]


def flat(groups: Iterable[Group]) -> list[Rollout]:
    return [rollout for group in groups for rollout in group]


def regrouped(items: Iterable[Item], like: Iterable[Group]) -> list[list[Item]]:
    """Undoes `flat`, for rollouts or for anything that there is one of for each."""
    remaining = iter(items)
    return [list(islice(remaining, len(group))) for group in like]


def numbered(groups: Iterable[Group], first: int = 0) -> list[Group]:
    return [[replace(rollout, group=number) for rollout in group] for number, group in enumerate(groups, first)]


@dataclass(frozen=True)
class ForwardOptions:
    """What a loss wants to know about each token. Nothing else is computed."""

    temperature: float = 1.0
    replay: bool = False  # normalise over each token's support
    entropy: bool = False
    teacher: bool = False  # also log-probs over the vocabulary: of the token, and of the teacher's top ids
    divergence: Callable[[Tensor, Tensor], Tensor] | None = None  # student and teacher log-probs [N, V] -> [N]
    whole_groups: bool = False  # the loss compares a group's rollouts, so no micro-batch may part them
    targets: bool = False  # in place of all of the above, log-probs [T, K] of each rollout's `targets`, on the CPU
    values: bool = False  # of a critic: its values take the place of `logprobs`, and there is nothing else
    router_weights: tuple[float, float] = (0, 0)  # of each sequence's auxiliary loss and z loss, which an engine adds
    router_tally: RouterTally | None = None


@dataclass(frozen=True, eq=False)
class ForwardOutput:
    """What the trainer makes of one rollout. A loss sees them on the device."""

    logprobs: Tensor  # [T] under the distribution that was sampled
    entropy: Tensor | None = None  # [T] of that distribution
    vocabulary_logprobs: Tensor | None = None  # [T]
    top_logprobs: Tensor | None = None  # [T, K] of the teacher's top ids
    tail_logprobs: Tensor | None = None  # [T] of all other ids together
    divergence: Tensor | None = None  # [T]

    @classmethod
    def split(cls, fields: Mapping[str, Tensor], lengths: list[int]) -> list[ForwardOutput]:
        """From the fields of several rollouts, end to end."""
        parts = {name: values.split(lengths) for name, values in fields.items()}
        return [cls(**{name: views[index] for name, views in parts.items()}) for index in range(len(lengths))]

    def detach(self) -> ForwardOutput:
        return ForwardOutput(**{name: tensor.detach() for name, tensor in vars(self).items() if tensor is not None})
