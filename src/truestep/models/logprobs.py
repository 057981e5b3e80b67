"""Log-probs of completions, from hidden states. They stay on the device."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truestep.models.chunks import Chunk, HeadSizes, logprobs_in_chunks, picked_row_size
from truestep.models.language_model import LanguageModel
from truestep.models.values import values_of
from truestep.models.vocabulary import IMPOSSIBLE
from truestep.records import ForwardOptions, ForwardOutput, Prompt, Rollout, Support
from truestep.system.devices import is_cpu, send

_CACHED_LOGITS = 2**18


class LogprobHead:
    """`forward` is written in the methods after it, which a head that is split by vocabulary overrides."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._vocabulary = model, model.vocabulary

    def forward(self, hidden: Tensor, rollouts: Sequence[Rollout], options: ForwardOptions) -> list[ForwardOutput]:
        """hidden: [N, H]"""
        if options.targets:
            return self._forward_targets(hidden, rollouts)
        if options.values:
            return ForwardOutput.split({"logprobs": self.values(hidden)[:, 0]}, [len(one.ids) for one in rollouts])
        sizes = self.sizes(picked_row_size(hidden.shape[1]))
        return logprobs_in_chunks(
            partial(self._forward_chunk, options), hidden, rollouts, options, sizes, self._vocabulary.size
        )

    def _forward_chunk(self, options: ForwardOptions, chunk: Chunk, hidden: Tensor) -> dict[str, Tensor]:
        supports, temperature = chunk.supports, options.temperature
        if supports and chunk.picks:
            sampled, logprobs = supports.replay(self.picked_logits(hidden, supports.ids(), chunk.among) / temperature)
        elif supports:
            logits = self.logits(hidden, temperature)
            sampled, logprobs = supports.replay(self.pick(logits, supports.ids()))
        else:
            sampled = self.log_softmax(self.logits(hidden, temperature))
            logprobs = self.pick(sampled, chunk.ids).squeeze(1)
        outputs = {"logprobs": logprobs}
        if options.entropy:
            entropy = -(sampled.exp() * sampled).sum(1)
            outputs["entropy"] = entropy if supports else self.summed(entropy)  # every rank holds a whole support
        if options.teacher:
            whole = self.pooled(self.log_softmax(logits) if supports else sampled)
            outputs["vocabulary_logprobs"] = self.pick(whole, self._vocabulary.pool_ids(chunk.ids))[:, 0]
            if chunk.top_ids is not None:
                outputs["top_logprobs"] = self.pick(whole, chunk.top_ids)
                outputs["tail_logprobs"] = self.tail(whole, chunk.top_ids)
            if options.divergence:
                outputs["divergence"] = self.divergence(options.divergence, whole, chunk.teacher_logprobs())
        return outputs

    def _forward_targets(self, hidden: Tensor, rollouts: Sequence[Rollout]) -> list[ForwardOutput]:
        """Tokens whose distributions are of one kind are computed together, as one rollout."""
        targets = [rollout.targets for rollout in rollouts if rollout.targets]
        width = max(own.ids.shape[1] for own in targets)
        ids = torch.cat([F.pad(own.ids, (0, width - own.ids.shape[1])) for own in targets]).squeeze(1)
        distributions = [one for own in targets for one in own.distributions]
        kinds, parts = defaultdict(list), []
        for row, one in enumerate(distributions):
            kinds[one.temperature, bool(one.support)].append(row)
        for (temperature, replay), rows in kinds.items():
            support = _joined([distributions[row].support for row in rows]) if replay else None
            rollout = Rollout(Prompt(ids[:0]), ids[rows], support=support)
            states = hidden if len(kinds) == 1 else hidden[rows]
            parts.append(self.forward(states, [rollout], ForwardOptions(temperature, replay))[0].logprobs)
        logprobs = torch.cat(parts).cpu()[torch.tensor([row for rows in kinds.values() for row in rows]).argsort()]
        split = logprobs.view(-1, width).split([len(rollout.ids) for rollout in rollouts])
        return [ForwardOutput(values[:, : own.ids.shape[1]]) for values, own in zip(split, targets, strict=True)]

    def sizes(self, picked_row: int) -> HeadSizes:
        size = self._vocabulary.size
        return HeadSizes(self._model.tokens_per_chunk(size) * size, size, picked_row if self._model.head else None)

    def logits(self, hidden: Tensor, temperature: float) -> Tensor:
        return self._model.logits(temperature)(hidden)

    def picked_logits(self, hidden: Tensor, ids: Tensor, among: Tensor | None) -> Tensor:
        assert self._model.head
        return self._model.head.picked(hidden, ids, among)

    def values(self, hidden: Tensor) -> Tensor:
        return values_of(hidden, self._model.module.get_output_embeddings().weight)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def pooled(self, logprobs: Tensor) -> Tensor:
        return self._vocabulary.pool_logprobs(logprobs)

    def pick(self, values: Tensor, ids: Tensor) -> Tensor:
        return values.gather(1, ids)

    def tail(self, logprobs: Tensor, ids: Tensor) -> Tensor:
        """[N, V], [N, K] -> [N], of all other ids together."""
        return logprobs.scatter(1, ids, IMPOSSIBLE).logsumexp(1)

    def summed(self, over_own_ids: Tensor) -> Tensor:
        return over_own_ids

    def divergence(self, function: Callable[[Tensor, Tensor], Tensor], student: Tensor, teacher: Tensor) -> Tensor:
        return _InBlocks.apply(function, student, teacher) if is_cpu(student.device) else function(student, teacher)


class _InBlocks(torch.autograd.Function):
    """A function of each row, a few rows at a time: its many temporaries then stay in a CPU's cache."""

    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor, Tensor], Tensor], student: Tensor, teacher: Tensor) -> Tensor:
        ctx.function, ctx.rows = function, max(1, _CACHED_LOGITS // student.shape[1])
        ctx.save_for_backward(student, teacher)
        return torch.cat(list(map(function, student.split(ctx.rows), teacher.split(ctx.rows))))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None]:
        student, teacher = ctx.saved_tensors
        to_student = torch.empty_like(student)
        blocks = (x.split(ctx.rows) for x in (student.detach(), teacher, gradients[0], to_student))
        for own, taught, to_values, to_own in zip(*blocks, strict=True):
            with torch.enable_grad():
                values = ctx.function(own.requires_grad_(), taught)
            to_own.copy_(*torch.autograd.grad(values, own, to_values))
        return None, to_student, None


def cut_for_head(model: LanguageModel, rollouts: Sequence[Rollout], options: ForwardOptions) -> list[list[Rollout]]:
    """Runs of rollouts whose logits fit in one chunk each. Where there are no such runs, all rollouts in one."""
    room = model.tokens_per_chunk(model.vocabulary.size)
    is_narrow = options.values or (options.replay and not options.teacher and model.head)
    if is_narrow or options.targets or options.whole_groups or any(len(rollout.ids) > room for rollout in rollouts):
        return [list(rollouts)]
    runs: list[list[Rollout]] = [[]]
    for rollout in rollouts:
        if sum(len(member.ids) for member in (*runs[-1], rollout)) > room:
            runs.append([])
        runs[-1].append(rollout)
    return runs


def top_k_logprobs(
    model: LanguageModel, hidden: Tensor, ids: Tensor, temperature: float, k: int, support: Support | None = None
) -> dict[str, Tensor]:
    """[N, H], [N] -> the fields of `TeacherOutput`, with the model's own `k` likeliest ids of each support."""
    head, size, chunks = LogprobHead(model), model.vocabulary.size, []
    ids, room = model.vocabulary.pool_ids(send(ids[:, None], hidden.device)), model.tokens_per_chunk(size)
    for rows in (slice(start, start + room) for start in range(0, len(ids), room)):
        logits = head.logits(hidden[rows], temperature)
        logprobs = head.pooled((_within(logits, support, rows) if support else logits).log_softmax(1))
        chunks.append(chunk := {"logprobs": head.pick(logprobs, ids[rows])[:, 0]})
        if k:
            chunk["top_logprobs"], chunk["top_ids"] = logprobs.topk(min(k, size))
            chunk["tail_logprobs"] = head.tail(logprobs, chunk["top_ids"])
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _within(logits: Tensor, support: Support, rows: slice) -> Tensor:
    offsets, allowed = support.offsets[rows.start : rows.stop + 1], torch.zeros(logits.shape, dtype=torch.bool)
    allowed[torch.repeat_interleave(offsets.diff()), support.ids[offsets[0] : offsets[-1]]] = True
    return torch.where(send(allowed, logits.device), logits, IMPOSSIBLE)


def _joined(supports: list[bytes]) -> Support:
    ids = torch.frombuffer(bytearray().join(supports), dtype=torch.int32)
    return Support(ids, torch.tensor([0, *map(len, supports)]).cumsum(0) // ids.itemsize)
