"""Adapters and settings in one batch, on a pretended device, whose graphs hold addresses."""

import copy
from dataclasses import replace

import naive
import pytest
import tiny
import torch
from pretended_gpu import pretended_gpu

from truestep.config import Sampling
from truestep.models.adapter_bank import AdapterBank, Factors
from truestep.models.config import PretrainedConfig
from truestep.models.loading import load_frozen
from truestep.records import Prompt
from truestep.samplers.mixed import OwnRequest, mixed_batch

pytest.importorskip("truestep.models.decoding.paged_kernel")
pytestmark = pytest.mark.cuda


def test_graphs_follow_adapters_that_join_grow_and_leave(tmp_path):
    path = tiny.save_model(tmp_path, head_dim=16, initializer_range=0.1)
    base, adapters, merged = naive.load(path), [], []
    places = [name for name, part in base.named_modules() if isinstance(part, torch.nn.Linear)]
    for rank in (2, 2, 5):
        merged.append(module := copy.deepcopy(base).requires_grad_(False))
        weights = {place: module.get_submodule(place).weight for place in places}
        adapters.append({k: Factors(*(0.2 * torch.randn(rank, n) for n in w.T.shape)) for k, w in weights.items()})
        for place, (down, up) in adapters[-1].items():
            weights[place] += up.T @ down
    prompt, asked = Prompt(torch.arange(10, 17)), []
    # The slot, the samples, their tokens and their temperature. The last keeps the window, and moves only the rows.
    plan = [(0, 3, 150, 0.7), (1, 1, 40, 0.7), (2, 5, 9, 1.2), (1, 2, 5, 0.7)]
    with pretended_gpu():
        model = load_frozen(
            PretrainedConfig(path=path, device="cuda", dtype="fp32", compile=False), tiny.make_tokenizer()
        )
        model.features = replace(model.features, paged_kernel=True, cuda_graphs=True)
        bank = AdapterBank(model, {place: model.module.get_submodule(place) for place in places})
        with mixed_batch(model, bank, 16, 256, 2**24) as (batch, _):
            for number, (slot, samples, tokens, temperature) in enumerate(plan):
                if number == slot:
                    bank.load(slot, adapters[slot])
                sampling = Sampling(max_new_tokens=tokens, temperature=temperature, top_k=12)
                asked.append(batch.queue(OwnRequest(prompt, samples, (number,), sampling, (), slot)))
                batch.work()
            calls = sum(iter(batch.work, False))
    assert model.features.cuda_graphs and model.features.paged_kernel and calls < 30  # so it looked ahead
    for (slot, _, tokens, temperature), group in zip(plan, asked, strict=True):
        for rollout in (future.result() for future in group):
            assert len(rollout.ids) == tokens
            assert torch.allclose(rollout.logprobs, naive.logprobs(merged[slot], rollout, temperature), atol=1e-4)
