"""Against a real vLLM, if TRUESTEP_VLLM names its virtual environment. A server takes long to start, so few do."""

from contextlib import closing
from statistics import fmean

import naive
import pytest
import sampler_contract
import tiny_vision
import toy
from playground import chat
from vllm_helpers import OWN, at, started, worst_gap
from vllm_releases import needs_install

import truestep
from truestep.algorithms.config import DistillConfig
from truestep.algorithms.distill import Distillation

SMOL, SMOL_VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
LORA = {"rank": 8, "targets": ["q_proj", "v_proj", "down_proj"]}  # vLLM scores no prompt while a head may be adapted
STORY = "The keeper of the lighthouse counted the ships, wrote their names in a book, and waited for the tide. " * 7
LONG_ROWS = [{"question": f"{STORY}What happened next?"}]  # longer than a block of the cache, and asked every step

pytestmark = [pytest.mark.vllm, needs_install]


def varied(completion_ids, **_):
    return [fmean(token % 7 for token in ids) for ids in completion_ids]


def assert_exact_while_moving(path, output, sampler, rows=LONG_ROWS, lr=2e-5, **model):
    """`kl_mean` shows that a server which had missed the updates would have been caught."""
    sections = {"rollout": {"prompts_per_step": 1, "top_k": 64, "temperature": 0.9}, "algorithm": {"kl_coef": 1e-3}}
    sections |= {"optimizer": {"lr": lr}, "checkpoint": {"every": 0}, "steps": 3, "model": model}
    result = toy.train(path, output, [varied], rows, sampler=sampler, **sections)
    print([(line["logp_diff_abs_max"], line["kl_mean"]) for line in result.metrics])
    assert worst_gap(result) < 5e-4
    assert result.metrics[-1]["kl_mean"] > 0.01
    return result


def assert_same_losses(student, teacher, server_keys, rows, **model):
    """On the same samples, with every kind of loss that a served teacher allows."""
    settings = {"algorithm": {"name": "distill"}, "model": model, "rollout": {"max_new_tokens": 12}}
    local = naive.build(student, teacher=teacher, **settings)
    groups = naive.sample(local, rows, 2)
    with closing(naive.build(student, teacher=teacher | server_keys, **settings)) as served:
        sides = [naive.flat(local.algorithm.advantages(parts.teacher.score(groups))) for parts in (served, local)]
    for name in ("forward_kl_topk", "reverse_kl", "k3"):
        algorithm = Distillation(DistillConfig(loss=name), local.recipe.rollout, 64)
        losses = [
            algorithm.loss(side).total(side, local.engine.forward(side, algorithm.options)).item() for side in sides
        ]
        print(name, losses)
        assert losses[1] > 0.01 and losses[0] == pytest.approx(losses[1], abs=1e-4)


class TestVllmOnItsOwnServer(sampler_contract.SamplerContract):
    @pytest.fixture(scope="class")
    @classmethod
    def parts(cls, tmp_path_factory):
        path = sampler_contract.save_model(tmp_path_factory.mktemp("model"))
        with closing(naive.build(path, rollout=sampler_contract.ROLLOUT, sampler=OWN)) as parts:
            yield parts


class TestSmolLm:
    """In this order, since the last ones leave the server with other weights."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        yield from started(SMOL, tmp_path_factory.mktemp("server"), "--max-logprobs=80", model={"lora": LORA})

    def test_the_teachers_loss_is_the_local_teachers(self, server):
        assert_same_losses("HuggingFaceTB/SmolLM2-135M", {"path": SMOL}, at(server), [*LONG_ROWS, {"question": "Why?"}])

    def test_a_teacher_reads_episodes_as_the_local_one_does(self, server):
        recipe = {"environment": {"respond": chat}, "algorithm": {"name": "distill"}, "rollout": {"max_new_tokens": 6}}
        recipe["model"] = {"path": "HuggingFaceTB/SmolLM2-135M"}
        sides, groups = [], None
        for keys in ({}, at(server)):
            with closing(truestep.build(recipe | {"teacher": {"path": SMOL} | keys}, train_rows=LONG_ROWS)) as parts:
                groups = groups or parts.rollouts.generate(parts.data.take(1), 1)
                sides.append(parts.teacher.score(groups)[0][0].teacher.logprobs.tolist())
        assert len(groups[0][0].turn_lengths) > 1 and sides[0] == pytest.approx(sides[1], abs=5e-4)

    def test_an_adapter_stays_exact(self, server, tmp_path):
        assert_exact_while_moving(SMOL, tmp_path, at(server), lr=5e-4, lora=LORA)

    def test_full_weights_stay_exact(self, server, tmp_path):
        result = assert_exact_while_moving(SMOL, tmp_path, at(server))
        assert len(toy.samples(result)[0]["prompt_ids"]) > 128

    def test_episodes_stay_exact(self, server, tmp_path):
        keys = {"sampler": at(server), "data.eval": None, "rollout.prompts_per_step": 3, "steps": 2}
        result = truestep.train("agent-quickstart", keys | {"output": str(tmp_path)})
        print([(line["logp_diff_abs_mean"], line["tool_calls_mean"]) for line in result.metrics])
        assert all(line["logp_diff_abs_mean"] < 2e-5 and line["tool_calls_mean"] > 1 for line in result.metrics)
        assert result.metrics[0]["grad_norm"] > 0


@pytest.mark.real_model
def test_an_adapter_on_the_head_stays_exact(tmp_path):
    assert_exact_while_moving(SMOL, tmp_path, OWN, lr=5e-4, lora=LORA | {"targets": [*LORA["targets"], "lm_head"]})


@pytest.mark.real_model
def test_images_in_replies_stay_exact(tmp_path):
    def shows(messages):
        return tiny_vision.picture(90, 60, seed=len(messages))

    options = {"processor_kwargs": {"do_image_splitting": False}, "freeze_vision": True}
    settings = {"environment": {"respond": shows, "max_turns": 3, "in_process": True}, "model": options, "steps": 1}
    result = toy.train(SMOL_VISION, tmp_path, [varied], sampler=OWN, rollout={"prompts_per_step": 1}, **settings)
    print(result.metrics)
    assert worst_gap(result) < 5e-4 and result.metrics[0]["environment_tokens"] > 4 * 2 * 64


@pytest.mark.real_model
def test_quickstart_learns_through_vllm(tmp_path):
    first, *_, last = truestep.train("quickstart", {"sampler": OWN, "output": str(tmp_path)}).metrics
    print(first, last)
    assert last["eval_reward_mean"] > first["eval_reward_mean"] + 0.2


@pytest.mark.real_model
def test_images_stay_exact_on_a_colocated_server(tmp_path):
    rows = [{"question": "Describe it.", "image": tiny_vision.picture(90, 60)}]
    options = {"processor_kwargs": {"do_image_splitting": False}, "freeze_vision": True}
    assert_exact_while_moving(SMOL_VISION, tmp_path, OWN | {"colocate": True}, rows, **options)


@pytest.mark.real_model
def test_a_teacher_with_images_gives_the_local_teachers_loss():
    options = {"processor_kwargs": {"do_image_splitting": False}}
    rows = [{"question": "Describe it.", "image": tiny_vision.picture(90, 60)}]
    assert_same_losses(SMOL_VISION, {"path": "HuggingFaceTB/SmolVLM-500M-Instruct"} | options, OWN, rows, **options)
