"""Episodes that a random model samples freely: the gap, the gradient, and what is computed how often."""

from types import SimpleNamespace

import agents
import naive
import pytest
import tiny
import tiny_vision
import torch
import toy
from PIL import Image
from playground import chat, dawdles
from vllm_helpers import at

import truestep
from truestep.algorithms.policy_losses import POLICY_LOSSES
from truestep.models.language_model import LanguageModel
from truestep.records import ForwardOutput, Prompt, Request, Rollout
from truestep.servers.client import Client, ServerFault

CHAT = {"respond": chat, "in_process": True}
ROLLOUT = {"max_new_tokens": 6, "stop_ids": toy.STOP_IDS, "temperature": 0.8, "top_k": 40, "top_p": 0.95}
ROLLOUT |= {"prompts_per_step": 2, "samples_per_prompt": 3}
SYSTEM = {"system": "You are patient. " * 10}
# A template that keeps only the last of the earlier replies, so that every episode branches.
FORGETFUL = tiny.CHATML.replace("{{ m['content'] }}", "{{ m['content'] if loop.revindex < 3 else '.' }}")


def parts_for(closing, path, environment=CHAT, rows=toy.ROWS, **sections):
    recipe = toy.recipe(path, "unused", **{"rollout": ROLLOUT, "environment": environment} | sections)
    return closing(truestep.build(recipe, rewards=[toy.low_ids], train_rows=rows))


def episodes(parts, step=1):
    return parts.rollouts.score(parts.rollouts.generate(parts.data.take(2), step), step)


def own_logprobs(module, rollout, temperature=0.8):
    """Turn by turn, each after all that it was drawn after, by the model's own forward."""
    supports, found = iter(rollout.support.tolist()), []
    for transcript in rollout.transcripts:
        ids = torch.cat([transcript.prompt.ids, transcript.ids])
        logits = naive.logits(module, Prompt(ids[:1], vision=transcript.prompt.vision), ids[1:]) / temperature
        for place in transcript.places.tolist():
            support = next(supports)
            found.append(logits[place - 1, ids[place]] - logits[place - 1, support].logsumexp(0))
    return torch.stack(found)


def assert_exact_with_the_right_gradient(parts, module):
    rollouts = naive.flat(parts.algorithm.advantages(episodes(parts)))
    assert max(len(rollout.turn_lengths) for rollout in rollouts) > 2
    total = 0
    for rollout in rollouts:
        logprobs = own_logprobs(module, rollout)
        assert (logprobs - rollout.logprobs).abs().mean() < 2e-5
        total = total - (rollout.advantages * (logprobs - logprobs.detach()).exp()).sum()
    (total / sum(len(rollout.ids) for rollout in rollouts)).backward()
    found = naive.backward(parts, rollouts)[1]
    naive.assert_same_gradients(found, {name: g for name, g in naive.gradients(module).items() if name in found})
    return rollouts


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("llama", {"data": SYSTEM}),
        ("llama", {"data": SYSTEM, "engine": {"tokens_per_pass": 300}, "sampler": {"max_rows": 2}}),
        ("llama", {"data": SYSTEM, "engine": {"tokens_per_pass": 300, "gradient_checkpointing": True}}),
        ("llama", {"data": {"chat_template": FORGETFUL}}),
        ("gemma2", {"data": SYSTEM, "engine": {"tokens_per_pass": 300}}),
        ("qwen3_5_text", {}),
    ],
)
def test_the_gradient_is_that_of_the_models_own_forward(closing, tmp_path, family, sections):
    path = tiny.save_model(tmp_path, family)
    rollouts = assert_exact_with_the_right_gradient(parts_for(closing, path, **sections), naive.load(path))
    assert any(len(rollout.transcripts) > 1 for rollout in rollouts) == ("chat_template" in sections.get("data", {}))


def shows(messages, question, **_):
    if len(messages) > 4:
        return None
    image = tiny_vision.picture(16 + 8 * len(messages), 32, seed=len(messages[-1]["content"]))
    return [{"type": "text", "text": "Look <image>"}, {"type": "image", "image": image}]


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
@pytest.mark.parametrize("respond", [shows, chat])
def test_images_in_prompts_and_in_replies(closing, tmp_path, family, respond):
    path = tiny_vision.save_vision_model(tmp_path, family)
    rows = [{"question": "What is it?", "image": tiny_vision.picture(32, 24)}, {"question": "And"}]
    parts = parts_for(closing, path, CHAT | {"respond": respond}, rows)
    rollouts = assert_exact_with_the_right_gradient(parts, naive.load(path))
    images = {len(rollout.transcripts[-1].prompt.row.images) for rollout in rollouts}
    assert images == ({2, 3} if respond is shows else {0, 1})


@pytest.mark.parametrize("size", [(1000, 2), (0, 5)])
def test_an_image_that_the_model_cannot_take_costs_only_its_episode(closing, tmp_path, size):
    def crops(messages, question):
        return Image.new("RGB", size) if question == "Thin" else None

    path, rows = tiny_vision.save_vision_model(tmp_path, "qwen3_vl"), [{"question": "Thin"}, {"question": "None"}]
    rollouts = naive.flat(episodes(parts_for(closing, path, CHAT | {"respond": crops}, rows)))
    assert sorted("image" in rollout.error for rollout in rollouts) == [False] * 3 + [True] * 3


def test_a_teacher_scores_the_sampled_tokens_after_its_own_image_tokens(closing, tmp_path):
    student = tiny_vision.save_vision_model(tmp_path / "student", "qwen3_vl")
    teacher = tiny_vision.save_vision_model(tmp_path / "teacher", "qwen3_vl", seed=1, image_side=3)
    sections = {"teacher": {"path": teacher}, "algorithm": {"name": "distill"}}
    parts = parts_for(closing, student, CHAT | {"respond": shows}, **sections)
    rollout = parts.teacher.score(episodes(parts))[0][0]

    (transcript,), module = rollout.transcripts, naive.load(teacher)
    theirs = parts.plan.renderers.teachers[0].reencode(transcript.prompt)
    assert len(theirs.ids) > len(transcript.prompt.ids)
    allowed = [i for i in range(len(parts.tokenizer)) if i not in parts.model.vocabulary.banned]
    first, *_, last = (Rollout(rollout.prompt, ids) for ids in rollout.ids.split(list(rollout.turn_lengths)))
    expected = [naive.logprobs(module, one, allowed=allowed) for one in (first, Rollout(theirs, last.ids))]
    torch.testing.assert_close(rollout.teacher.logprobs[: len(first.ids)].double(), expected[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(rollout.teacher.logprobs[-len(last.ids) :].double(), expected[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("data", [{}, {"chat_template": FORGETFUL}])
def test_a_served_teacher_agrees_with_a_local_one(closing, serve, tiny_llama, tmp_path, data):
    teacher = tiny.save_model(tmp_path, seed=1)
    sections = {"algorithm": {"name": "distill"}, "data": data}
    local = parts_for(closing, tiny_llama, teacher={"path": teacher}, **sections)
    served = parts_for(closing, tiny_llama, teacher={"path": teacher} | at(serve(teacher)), **sections)
    groups = episodes(local)
    for ours, theirs in zip(*(naive.flat(parts.teacher.score(groups)) for parts in (local, served)), strict=True):
        torch.testing.assert_close(ours.teacher.logprobs.double(), theirs.teacher.logprobs, atol=1e-4, rtol=0)


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each forward pass."""
    sizes, forward = [], LanguageModel.forward
    monkeypatch.setattr(
        LanguageModel, "forward", lambda m, ids, *a, **k: sizes.append(ids.numel()) or forward(m, ids, *a, **k)
    )
    return sizes


def distinct_prefixes(rollouts):
    sequences = [[*one.prompt.ids.tolist(), *one.ids.tolist()[:-1]] for r in rollouts for one in r.transcripts]
    return len({tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))})


@pytest.mark.parametrize("tokens_per_pass", [4096, 400])
def test_a_token_is_computed_once_by_the_sampler_and_once_by_the_trainer(
    closing, tiny_llama, computed, tokens_per_pass
):
    parts = parts_for(closing, tiny_llama, data=SYSTEM, engine={"tokens_per_pass": tokens_per_pass})
    episodes(parts)
    computed.clear()
    rollouts = naive.flat(parts.algorithm.advantages(episodes(parts, step=2)))
    once = distinct_prefixes(rollouts)
    assert once <= sum(computed) <= once + len(rollouts)  # two episodes may draw the same first token
    computed.clear()
    naive.backward(parts, rollouts)
    if tokens_per_pass == 4096:
        assert computed == [once]
    else:  # the system prompt goes first and last, and each pass between them repeats at most a question
        assert len(computed) > 3 and computed[0] == computed[-1] > len(SYSTEM["system"])
        assert once <= sum(computed[:-1]) <= once + 30 * (len(computed) - 3)


def test_a_cache_that_is_too_small_forgets_turns_and_changes_no_result(closing, tiny_llama, computed):
    roomy, tight = (parts_for(closing, tiny_llama, data=SYSTEM) for _ in range(2))
    tight.sampler._sampler._capacity = 320
    expected = naive.flat(episodes(roomy))
    computed.clear()
    found = naive.flat(episodes(tight))
    assert [r.ids.tolist() for r in found] == [r.ids.tolist() for r in expected]
    assert sum(computed) > 1.2 * distinct_prefixes(found)


@pytest.mark.parametrize("loss", POLICY_LOSSES)
def test_every_loss_takes_an_episode_as_one_sequence_of_its_sampled_tokens(closing, tiny_llama, loss):
    sections = {"algorithm": {"loss": loss, "aggregation": "seq-mean-token-mean", "old_logprobs": "sampler"}}
    parts = parts_for(closing, tiny_llama, data={"chat_template": FORGETFUL}, **sections)
    rollouts = naive.flat(parts.algorithm.advantages(episodes(parts)))
    value, gradients = naive.backward(parts, rollouts)

    module, objective = naive.load(tiny_llama), parts.algorithm.loss(rollouts)
    outputs = [ForwardOutput(own_logprobs(module, rollout)) for rollout in rollouts]
    (expected := objective.total(rollouts, outputs)).backward()
    assert value == pytest.approx(expected.item(), abs=1e-5)
    naive.assert_same_gradients(gradients, naive.gradients(module))


@pytest.mark.parametrize(
    "sections",
    [
        {"model": {"lora": {"rank": 2}}, "algorithm": {"name": "dapo", "kl_coef": 0.1, "updates_per_step": 2}},
        {"algorithm": {"name": "distill", "loss": "reverse_kl"}, "teacher": {"top_k": 0}},
    ],
)
def test_a_whole_run_stays_exact_and_evaluates_by_episodes(tiny_llama, tmp_path, sections):
    if "teacher" in sections:
        sections = sections | {"teacher": sections["teacher"] | {"path": tiny.save_model(tmp_path / "teacher", seed=1)}}
    settings = {"environment": CHAT, "rollout": ROLLOUT, "log": {"supports": True}, "eval_rows": toy.ROWS[:3]}
    result = toy.train(tiny_llama, tmp_path / "run", **settings, **sections)
    assert all(line["logp_diff_abs_mean"] < 2e-5 and line["grad_norm"] > 0 for line in result.metrics[1:])
    assert result.metrics[0]["eval_turns_mean"] > 2 and result.metrics[0]["eval_unscored"] == 0
    lines = toy.samples(result)
    agents.assert_logprobs_are_the_models(naive.load(tiny_llama), lines, temperature=0.8)
    assert all([support is not None for support in line["supports"]] == line["trained"] for line in lines)
    assert "not trained" in (result.path / "report.html").read_text()


def test_distillation_makes_up_no_reward_and_evaluates_though_all_episodes_fail(tiny_llama, tmp_path):
    def fails_held_out(messages, question):
        return 1 / 0 if question == "Held out" else None

    sections = {"algorithm": {"name": "distill"}, "teacher": {"path": tiny.save_model(tmp_path / "teacher", seed=1)}}
    sections |= {"environment": CHAT | {"respond": fails_held_out}, "eval_rows": [{"question": "Held out"}]}
    lines = toy.train(tiny_llama, tmp_path / "run", rewards=[], steps=1, **sections).metrics
    assert lines[1]["divergence"] and lines[0]["eval_rows"] == 1
    assert not [name for line in lines for name in line if "reward" in name or "unscored" in name]


@pytest.mark.parametrize("dies", [False, True])
def test_vllm_plays_exact_episodes_and_a_fault_costs_none(serve, tiny_llama, tmp_path, monkeypatch, dies):
    generate, faults = Client.generate, [ServerFault("fell over")] * 2 * dies

    async def failing(client, url, body, *others):
        if faults and body["sampling_params"]["max_tokens"] == 6 and len(body["token_ids"]) > 60:
            raise faults.pop()
        return await generate(client, url, body, *others)

    monkeypatch.setattr(Client, "generate", failing)
    result = toy.train(tiny_llama, tmp_path, environment=CHAT, rollout=ROLLOUT, sampler=at(serve(tiny_llama)))
    assert not faults
    for line in result.metrics:
        assert line["logp_diff_abs_mean"] < 2e-5 and line["turns_mean"] > 2 and line["failed_episode_share"] == 0


@pytest.mark.parametrize("limit", [4, None])
def test_a_sampler_without_a_stream_plays_in_waves(closing, tiny_llama, limit):
    streaming, waving = (parts_for(closing, tiny_llama, CHAT | {"max_tokens": limit}) for _ in range(2))
    inner = waving.sampler._sampler

    def submit(turns, sampling):
        return inner.submit([Request(turn.prompt, turn.samples, turn.seed) for turn in turns], sampling)

    waving.sampler._sampler = SimpleNamespace(submit=submit, collect=inner.collect)
    ours, theirs = ([r.ids.tolist() for r in naive.flat(episodes(parts))] for parts in (streaming, waving))
    assert ours == theirs


def test_on_the_fixed_schedule_a_resume_is_bit_identical_whatever_the_timing(tiny_llama, tmp_path):
    settings = {"environment": {"respond": dawdles, "schedule": "fixed", "workers": 2}, "rollout": ROLLOUT}
    whole = toy.train(tiny_llama, tmp_path / "whole", **settings)
    toy.train(tiny_llama, tmp_path / "resumed", steps=1, **settings)
    resumed = toy.train(tiny_llama, tmp_path / "resumed", **settings)
    assert toy.samples(resumed, 2) == toy.samples(whole, 2)
    torch.testing.assert_close(*(toy.weights(run.path / "model") for run in (whole, resumed)), atol=0, rtol=0)
