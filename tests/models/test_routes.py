"""Route replay, against each family's own forward with its routers overridden by hand."""

import gc
import weakref
from dataclasses import replace

import naive
import pytest
import tiny
import torch
import toy
import transformers
from fake_vllm import GENERATE, FakeVllm
from on_policy import naive_loss
from tiny_vision import picture, save_vision_model

import truestep
from truestep.errors import UserError
from truestep.models import routing
from truestep.models.packing import hidden_states, micro_batch_tokens, pack_rollouts
from truestep.records import ForwardOptions, Routes

ROLLOUT = {"max_new_tokens": 9, "temperature": 0.7, "top_k": 30, "top_p": 0.9, "stop_ids": toy.STOP_IDS}
ROWS = ["one question", "one other question"]
QWEN = tiny.FAMILIES["qwen3_moe"]
DEEPSEEK = tiny.FAMILIES["deepseek_v3"]
SHARED = {"shared_expert_intermediate_size": 16}
EVERY_FAMILY = {
    "qwen3_moe": {},
    "mixtral": {},
    "deepseek_v3": {},
    "deepseek_v2": DEEPSEEK | {"topk_method": "group_limited_greedy"},
    "qwen2_moe": QWEN | SHARED,
    "olmoe": QWEN | {"num_key_value_heads": 4},
    "glm4_moe": tiny.FAMILIES["llama"] | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": tiny.FAMILIES["mixtral"],
    "qwen3_5_moe_text": tiny.FAMILIES["qwen3_5_text"] | QWEN | SHARED,
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3_moe", num_experts=8)


def examples_of(parts, rows=ROWS):
    groups = naive.sample(parts, rows)
    return naive.flat(parts.algorithm.examples(groups, [[0, 1, 3]] * len(groups)))


def own_routes(module, rollout):
    with naive.seen_by_experts(module) as seen:
        naive.logits(module, rollout.prompt, rollout.ids)
    return torch.stack(seen, dim=1)[:-1].sort().values


def backward_along_routes(module, examples):
    tokens = sum(len(example.ids) for example in examples)
    for example in examples:
        with naive.along(module, example.routes):
            (naive_loss(module, [example]) * len(example.ids) / tokens).backward()
    return naive.gradients(module)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_sampler_records_what_the_experts_got_and_the_trainer_gives_them_what_it_is_given(tmp_path, family):
    path = tiny.save_model(tmp_path, family, **EVERY_FAMILY[family])
    parts, own = naive.build(path, rollout=ROLLOUT | {"replay_routes": True}), naive.load(path)
    examples = examples_of(parts)
    for example in examples:
        assert example.routes.experts.dtype == torch.uint8
        assert torch.equal(example.routes.whole().long().sort().values, own_routes(own, example))
    assert examples[0].routes.before is examples[2].routes.before

    forced, *_ = naive.with_random_routes(examples, parts.model.routers.experts)
    weights = []
    experts = next(part for name, part in parts.model.module.named_modules() if name.endswith(".experts"))
    with naive.seen_by_experts(parts.model.module) as seen:
        experts.register_forward_pre_hook(lambda _, args: weights.append(args[-1]))
        parts.engine.forward([forced], ForwardOptions())
    assert torch.equal(torch.stack(seen, dim=1), forced.routes.whole().long())
    assert weights[0].min() > 0  # also for an expert in a group that the router had ruled out


@pytest.mark.parametrize(
    ("family", "recomputes"), [("qwen3_moe", False), ("qwen3_moe", True), ("mixtral", False), ("deepseek_v3", True)]
)
def test_forced_routes_give_the_gradient_of_those_experts_and_of_the_router(tmp_path, family, recomputes):
    path = tiny.save_model(tmp_path, family)
    parts = naive.build(path, rollout=ROLLOUT, engine={"gradient_checkpointing": recomputes})
    examples = naive.with_random_routes(examples_of(parts), parts.model.routers.experts)
    expected = backward_along_routes(naive.load(path), examples)
    assert all(gradient.any() for name, gradient in expected.items() if name.endswith("gate.weight"))
    naive.assert_same_gradients(naive.backward(parts, examples)[1], expected)


def test_samples_that_disagree_on_an_images_routes_each_get_their_own(tmp_path):
    path = save_vision_model(tmp_path, "qwen3_vl_moe", image_side=3, **tiny.EXPERTS)
    parts, own = naive.build(path, rollout=ROLLOUT), naive.load(path)
    examples = examples_of(parts, [{"question": "<image>?", "images": [picture(48, 24, 1)]}])
    examples = naive.with_random_routes(examples, parts.model.routers.experts)
    for example, output in zip(examples, parts.engine.forward(examples, parts.algorithm.options), strict=True):
        with naive.routed(own, lambda place, _, last, e=example: torch.cat([e.routes.whole()[:, place], last[-1:]])):
            assert torch.allclose(output.logprobs.double(), naive.logprobs(own, example, 0.7), atol=1e-4)


def test_tokens_are_shared_as_far_as_their_experts_are_the_same_in_any_order(path):
    parts = naive.build(path, rollout=ROLLOUT)
    (first, *_), module = examples_of(parts), parts.model.module
    whole = first.routes.whole()
    other = whole.clone()
    other[5, 1] = (other[5, 1] + 1) % 8
    for routes, size in ((whole.flip(2), len(whole)), (other, 2 * len(whole) - 5)):
        pair = [first, replace(first, routes=Routes(routes))]
        assert len(pack_rollouts(module, pair)[0]) == micro_batch_tokens(pair, shared=True) == size
    longer = replace(first, ids=first.ids.repeat(2))
    assert torch.equal(hidden_states(parts.model, [longer]), hidden_states(parts.model, [longer.routing_freely()]))


def test_replay_closes_most_of_the_gap_in_bf16(tmp_path):
    sizes = {"num_hidden_layers": 8, "num_experts": 32, "num_experts_per_tok": 4, "hidden_size": 64}
    path = tiny.save_model(tmp_path, "qwen3_moe", norm_topk_prob=True, **sizes)
    parts = naive.build(path, model={"dtype": "bf16"}, rollout={"max_new_tokens": 32}, steps=1, optimizer={"lr": 0})
    groups = parts.algorithm.examples(naive.sample(parts, ROWS, 4), [range(4)] * 2)
    replayed = parts.update(groups, 1)
    free = parts.update([[rollout.routing_freely() for rollout in group] for group in groups], 1)
    assert 0 < replayed["route_mismatch_share"] < 0.1 and "route_mismatch_share" not in free
    assert replayed["logp_diff_abs_max"] < free["logp_diff_abs_max"] / 2
    assert replayed["logp_diff_abs_mean"] < free["logp_diff_abs_mean"]


def test_the_metrics_count_the_sampled_tokens_choices(path):
    parts, own = naive.build(path, rollout=ROLLOUT, steps=1, engine={"tokens_per_pass": 40}), naive.load(path)
    examples = naive.with_random_routes(examples_of(parts), experts=6)
    loads, mismatches = torch.zeros(2, 8), 0
    for example in examples:
        first, taken = len(example.prompt.ids) - 1, example.routes.whole().long()

        def choose(place, _, chosen, taken=taken, first=first):
            nonlocal mismatches
            for given, preferred in zip(taken[first:, place].tolist(), chosen[first:].tolist(), strict=False):
                loads[place, given] += 1
                mismatches += len(set(given) - set(preferred))
            return torch.cat([taken[:, place], chosen[-1:]])

        with naive.routed(own, choose):
            naive.logprobs(own, example)
    metrics = parts.update([examples[:3], examples[3:]], 1)
    assert metrics["route_mismatch_share"] == pytest.approx(mismatches / loads.sum().item())
    assert metrics["expert_load_max"] == pytest.approx((loads.amax(1) / loads.mean(1)).mean().item())
    assert metrics["expert_idle_share"] == 0.25


@pytest.mark.parametrize("engine", [{}, {"tokens_per_pass": 30, "gradient_checkpointing": True}], ids=["whole", "cut"])
def test_the_routers_losses_are_each_sequences_own_even_without_an_advantage(path, engine):
    """The auxiliary loss of one layer and one sequence is `transformers`' own, over K."""
    coefs = {"router_aux_coef": 0.3, "router_z_coef": 0.02}
    parts, own = naive.build(path, rollout=ROLLOUT, algorithm=coefs, engine=engine, steps=1), naive.load(path)
    groups = parts.algorithm.examples(naive.sample(parts, ROWS), [[1, 1, 1]] * 2)
    balance, losses = transformers.models.qwen3_moe.modeling_qwen3_moe.load_balancing_loss_func, []
    for example in naive.flat(groups):
        ids = torch.cat([example.prompt.ids, example.ids[:-1]])[None]
        for logits in own(input_ids=ids, output_router_logits=True).router_logits:
            losses.append(torch.stack([balance((logits,), 8, 2) / 2, logits.logsumexp(1).square().mean()]))
    aux, z = torch.stack(losses).sum(0) / 6
    (0.3 * aux + 0.02 * z).backward()
    naive.assert_same_gradients(naive.backward(parts, naive.flat(groups))[1], naive.gradients(own))
    metrics = parts.update(groups, 1)
    assert metrics["updates"] == 1
    assert (metrics["router_aux_loss"], metrics["router_z_loss"]) == pytest.approx((aux.item() / 2, z.item() / 2))


def test_a_recomputed_pass_leaves_nothing_behind(path, monkeypatch):
    made, make = [], routing.Routing.choice
    monkeypatch.setattr(routing.Routing, "choice", lambda *a: made.append(weakref.ref(c := make(*a))) or c)
    parts = naive.build(path, rollout=ROLLOUT, engine={"gradient_checkpointing": True})
    naive.backward(parts, examples_of(parts))
    gc.collect()
    assert made and not any(choice() for choice in made)


def test_a_reference_and_a_teacher_route_freely(path):
    sections = {"algorithm": {"name": "distill", "kl_coef": 0.1}, "teacher": {"path": path}, "rollout": {}}
    parts, own = naive.build(path, **sections | {"rollout": {"max_new_tokens": 5}}), naive.load(path)
    forced = naive.with_random_routes(naive.flat(naive.sample(parts, ROWS[:1])), 8)
    reference, (taught,) = parts.engine.forward(forced, ForwardOptions(), True), parts.teacher.score([forced])
    for rollout, output, scored in zip(forced, reference, taught, strict=True):
        for logprobs in (output.logprobs, scored.teacher.logprobs):
            assert torch.allclose(logprobs.double(), naive.logprobs(own, rollout), atol=1e-4)


def test_an_episode_has_routes_for_every_turn_and_reply(path, tmp_path):
    environment = {"respond": lambda messages: "Go on.", "max_turns": 3, "in_process": True}
    recipe = {"model": {"path": path}, "rollout": ROLLOUT | {"samples_per_prompt": 2, "prompts_per_step": 2}}
    recipe |= {"environment": environment, "steps": 1, "output": str(tmp_path)}
    parts, own = truestep.build(recipe, train_rows=[{"question": row} for row in ROWS]), naive.load(path)
    groups = parts.rollouts.generate(parts.data.take(2), 1)
    for rollout in naive.flat(groups):
        (transcript,) = rollout.transcripts
        assert len(rollout.turn_lengths) == 3 and not rollout.routing_freely().has_routes
        assert torch.equal(transcript.routes.whole().long().sort().values, own_routes(own, transcript))
    assert parts.update(parts.algorithm.examples(groups, [[0, 1]] * 2), 1)["route_mismatch_share"] == 0
    parts.close()


def test_what_cannot_be_had_is_refused_or_warned_of(path, tmp_path, monkeypatch, caplog):
    dense = tiny.save_model(tmp_path)
    for sections in ({"rollout": {"replay_routes": True}}, {"algorithm": {"router_z_coef": 0.1}}):
        with pytest.raises(UserError, match="is a dense model"):
            naive.build(dense, **sections)
    assert not examples_of(naive.build(path, rollout=ROLLOUT | {"replay_routes": False}))[0].has_routes

    monkeypatch.setattr(routing.Choice, "take", lambda self, own: vars(self).update(own=own, taken=own) or own)
    with pytest.raises(UserError, match="its experts ignore the routes"):
        naive.build(path, rollout={"replay_routes": True})
    with pytest.raises(UserError, match="losses cannot be computed"):
        naive.build(path, algorithm={"router_aux_coef": 0.1})
    parts = naive.build(path, model={"dtype": "bf16"}, rollout=ROLLOUT)
    assert "Routes are not replayed" in caplog.text and not examples_of(parts)[0].has_routes


@pytest.fixture
def served(tmp_path):
    """A server that often chooses other experts than the trainer would. Its first layer is dense."""
    path = tiny.save_model(tmp_path / "model", "deepseek_v3")
    fake = FakeVllm(path, routed_experts=True, routes_otherwise=True)
    yield fake
    fake.close()


def test_vllms_routes_are_replayed(served):
    parts = naive.build(served.path, sampler={"name": "vllm", "url": served.url}, rollout=ROLLOUT, steps=1)
    groups = parts.algorithm.examples(naive.sample(parts, ROWS), [[0, 1, 3]] * 2)
    assert groups[0][0].routes.before is groups[0][1].routes.before
    metrics = parts.update(groups, 1)
    assert metrics["logp_diff_abs_max"] < 1e-4 and metrics["route_mismatch_share"] > 0.1
    assert GENERATE in served.routes()
    parts.close()


def test_vllm_is_asked_for_routes_where_it_can_give_them(served, tmp_path):
    served.options.clear()
    sampler = {"name": "vllm", "install": served.program(tmp_path)}
    for args, is_asked in (([], True), (["--no-enable-prefix-caching"], False)):
        naive.build(served.path, sampler=sampler | {"args": args}, rollout=ROLLOUT).close()
        assert ("--enable-return-routed-experts" in served.starts[-1]["words"]) == is_asked
    with pytest.raises(UserError, match="started without --enable-return-routed-experts"):
        naive.build(served.path, sampler={"name": "vllm", "url": served.url}, rollout=ROLLOUT | {"replay_routes": True})
