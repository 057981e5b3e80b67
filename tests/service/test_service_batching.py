"""Samples of several requests and tenants in one batch."""

import threading

import naive
import pytest
import tinker
import tiny
from serving import ANN, BOB, WAIT, ask, assert_close, drawn_logprobs, serving, snapshot, text, trained, wait_until

from truestep.samplers.mixed import MixedBatch
from truestep.service.scheduler import Job, Scheduler
from truestep.service.store import WEIGHTS

EVE = "tml-eve"
SHARED = text(0, 7)

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:fan_in_fan_out")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = tiny.save_model(tmp_path_factory.mktemp("model"), "gemma2")  # whose logits are capped, after the adapter
    overrides = ["service.batch_seeded=true", "service.adapters_on_device=4"]
    with serving(model, tmp_path_factory.mktemp("state"), *overrides, keys=[ANN, BOB, EVE]) as running:
        yield running


@pytest.fixture(scope="module")
def tenants(served):
    """Each one's sampling client, and the model that it stands for."""
    made = [
        trained(served, ANN, 2, 1),
        trained(served, BOB, 8, 2, train_mlp=False, train_unembed=False),
        trained(served, EVE, 3, 3, train_attn=False),
        trained(served, EVE, 2, 4),
    ]
    base = served.client(BOB).create_sampling_client(base_model=served.model).result(WAIT)
    return [*((snapshot(trainer), module) for trainer, module in made), (base, naive.load(served.model))]


@pytest.fixture
def steps(monkeypatch):
    """For each token that is drawn, the slots of the rows."""
    seen, draw = [], MixedBatch._draw

    def watched(batch, states, uniforms):
        seen.append([seq.request.slot for seq in batch._seqs])
        return draw(batch, states, uniforms)

    monkeypatch.setattr(MixedBatch, "_draw", watched)
    return seen


def at_once(served, calls):
    with served.held_up():
        futures = [call() for call in calls]
        wait_until(lambda: sum(map(len, served.service.scheduler._queues.values())) == len(calls))
    return futures


def test_tenants_share_a_batch_and_each_gets_its_own_adapter_and_settings(served, tenants, steps):
    settings = [
        {"samples": 3, "temperature": 0.7, "top_k": 5, "max_tokens": 9},
        {"samples": 1, "max_tokens": 4},
        {"samples": 2, "temperature": 0, "max_tokens": 7},
        {"samples": 2, "temperature": 1.3, "stop": list(range(5, 70)), "max_tokens": 30},
        {"samples": 2, "top_k": 9},
    ]
    calls = [
        lambda sampler=sampler, own=own, seed=seed: ask(sampler, SHARED + text(seed, seed), seed=seed, **own)
        for seed, ((sampler, _), own) in enumerate(zip(tenants, settings, strict=True))
    ]
    together = [future.result(WAIT).sequences for future in at_once(served, calls)]
    assert len(set(steps[0])) == 4 == max(len(set(slots)) for slots in steps)  # the fifth waits for a slot
    for seed, (call, (_, module), own, group) in enumerate(zip(calls, tenants, settings, together, strict=True)):
        for one, alone in zip(group, call().result(WAIT).sequences, strict=True):
            assert (one.tokens, one.stop_reason) == (alone.tokens, alone.stop_reason)
            assert_close(one.logprobs, drawn_logprobs(module, SHARED + text(seed, seed), one.tokens, **own))
    assert [len(group[0].tokens) for group in together[:3]] == [9, 4, 7]
    assert all(one.stop_reason == "stop" and one.tokens[-1] < 70 for one in together[3])


def test_a_request_joins_a_running_batch_and_is_answered_before_its_end(served, tenants, monkeypatch):
    (first, its_module), (second, module) = tenants[:2]
    work, began, answered, rows = MixedBatch.work, threading.Event(), threading.Event(), []

    def paced(batch):
        rows.append(len(batch._seqs))
        if len(rows) == 3:
            began.set()
            wait_until(lambda: served.service.scheduler._queues)
        assert len(rows) != 12 or answered.wait(10)
        return work(batch)

    monkeypatch.setattr(MixedBatch, "work", paced)
    long = ask(first, SHARED, 1, max_tokens=20)
    assert began.wait(WAIT)
    short = ask(second, SHARED, 2, max_tokens=3).result(WAIT).sequences
    answered.set()
    (sequence,) = long.result(WAIT).sequences
    assert max(rows) == 3 and len(rows) == 20
    for one, its in [(sequence, its_module), *((one, module) for one in short)]:
        assert_close(one.logprobs, drawn_logprobs(its, SHARED, one.tokens))


def test_one_at_fault_fails_alone(served, tenants):
    (sampler, module), (other, _) = tenants[:2]
    path = (trainer := served.trainer(EVE)).save_weights_for_sampler("damaged").result(WAIT).path
    damaged = trainer.create_sampling_client(path).result(WAIT)
    (served.folder(path, EVE) / WEIGHTS).write_bytes(b"")
    calls = [lambda: ask(other, SHARED, temperature=1e-45), lambda: ask(damaged, SHARED), lambda: ask(sampler, SHARED)]
    *failing, good = at_once(served, calls)
    for future, message in zip(failing, ["not finite", "is damaged"], strict=True):
        with pytest.raises(tinker.RequestFailedError, match=message):
            future.result(WAIT)
    for one in good.result(WAIT).sequences:
        assert_close(one.logprobs, drawn_logprobs(module, SHARED, one.tokens))


def test_a_seed_is_decoded_alone_unless_that_is_waived_and_a_keys_limits_bound_its_share(
    served, tenants, steps, monkeypatch
):
    def first_rows(*samplers, **params):
        steps.clear()
        calls = [lambda one=one: ask(one, SHARED, max_tokens=1, **params) for one in samplers]
        for future in at_once(served, calls):
            future.result(WAIT)
        return sorted(map(len, steps))

    ann, bob, limits = tenants[0][0], tenants[1][0], vars(served.service.settings.service)
    assert first_rows(ann, bob, seed=1) == [4]
    monkeypatch.setitem(limits, "batch_seeded", False)
    assert first_rows(ann, bob, seed=1) == [2, 2] and first_rows(ann, ann, bob) == [6]
    monkeypatch.setitem(limits, "max_request_tokens", 12)  # their new tokens would fit, but not with their prompts
    assert first_rows(ann, ann, bob) == [2, 4]


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance", "rows"),
    [
        ("gpt2", "fp32", 2e-5, 4),
        ("qwen3_5_text", "fp32", 1e-4, 4),
        ("llama", "bf16", 0.1, 4),
        ("qwen3_moe", "fp32", 2e-5, 2),
    ],
)
def test_other_models_share_a_batch_unless_their_experts_are_adapted(tmp_path, steps, family, dtype, tolerance, rows):
    with serving(tiny.save_model(tmp_path / "model", family), tmp_path / "state", f"model.dtype={dtype}") as served:
        made = [trained(served, ANN, 2, 1), trained(served, BOB, 4, 2)]
        calls = [lambda sampler=sampler: ask(sampler, SHARED) for sampler in [snapshot(one) for one, _ in made]]
        for future, (_, module) in zip(at_once(served, calls), made, strict=True):
            for one in future.result(WAIT).sequences:
                assert_close(one.logprobs, drawn_logprobs(module, SHARED, one.tokens), tolerance)
    assert max(map(len, steps)) == rows


def test_a_batch_that_is_kept_full_lets_another_kind_of_job_in_and_its_tenants_share_its_time():
    now, log = [0], []
    scheduler = Scheduler(tidy=lambda: None, clock=lambda: now[0])

    def decode(turn):
        """Whoever is answered asks again."""
        while turn.jobs:
            now[0] += 1
            log.append("".join(job.tenant for job in turn.jobs))
            if len(log) < 20:
                submit(turn.jobs[0].tenant)
            turn.finish(turn.jobs[0], {})
            turn.more()

    def submit(tenant):
        scheduler.submit(tenant, Job(decode, batch="samples", share=0.5, rows=0.25))

    def train():
        now[0] += 1.2
        log.append("C")
        return {}

    submit("a")
    submit("b")
    for _ in range(2):
        scheduler.submit("c", Job.of(train))
    scheduler.start()
    wait_until(lambda: len(log) >= 12)
    scheduler.stop()
    assert log[:7] == ["ab", "b", "C", "ab", "ba", "a", "C"] and set(log[7:12]) == {"ab", "ba"}


def test_a_request_that_waits_for_a_slot_is_not_passed_by_later_ones(served, tenants, steps, monkeypatch):
    work, later = MixedBatch.work, []

    def asking_again(batch):
        if not later:
            later.append(ask(tenants[0][0], SHARED, 3, max_tokens=2))
            wait_until(lambda: served.service.scheduler._queues)
        return work(batch)

    monkeypatch.setattr(MixedBatch, "work", asking_again)
    for future in at_once(served, [lambda one=one: ask(one, SHARED, 1, max_tokens=4) for one, _ in tenants]):
        future.result(WAIT)
    later[0].result(WAIT)
    assert list(map(len, steps[:4])) == [4] * 4


def test_a_keys_large_sample_is_not_passed_by_its_later_small_ones():
    scheduler, turns = Scheduler(tidy=lambda: None), []

    def decode(turn):
        turns.append([job.request for job in turn.jobs])
        for job in turn.jobs:
            turn.finish(job, {})

    for name, share in [("small", 0.1), ("large", 1), ("later", 0.1)]:
        scheduler.submit("a", last := Job(decode, name, batch="samples", share=share, rows=0.1))
    scheduler.start()
    last.future.result(WAIT)
    scheduler.stop()
    assert turns == [["small"], ["large"], ["later"]]
