"""The vLLM teacher, on a fake server, against the local one."""

import naive
import pytest
import tiny
import tiny_vision
import torch
import toy
from fake_vllm import GENERATE, Answer
from vllm_helpers import at

import truestep


def both(path, teacher, server, tmp_path, rows=toy.ROWS, **algorithm):
    """The first step's metrics and samples, from the server and from the local teacher."""
    results = [
        toy.train(path, tmp_path / name, [], rows, steps=1, algorithm={"name": "distill"} | algorithm, teacher=config)
        for name, config in (("served", teacher | at(server)), ("local", teacher))
    ]
    served, local = (result.metrics[0] for result in results)
    assert local["grad_norm"] > 0.01
    for key in ("loss", "grad_norm", "teacher_mass", "student_mass"):
        assert served[key] == pytest.approx(local[key], rel=1e-4, abs=1e-5), key
    scores = [torch.tensor([p for line in toy.samples(result) for p in line["teacher_logprobs"]]) for result in results]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "algorithm", [{}, {"loss": "reverse_kl"}, {"loss": "jsd"}, {"loss": "k1", "policy_gradient": True}]
)
def test_its_loss_and_gradient_are_the_local_teachers(serve, tiny_llama, tmp_path, algorithm):
    path = tiny.save_model(tmp_path / "teacher", "qwen2", seed=1)
    both(tiny_llama, {"path": path, "top_k": 16}, serve(path, masks=bool(algorithm)), tmp_path, **algorithm)


def test_end_tokens_are_pooled_and_its_own_template_is_used(serve, tmp_path):
    def likes_to_end(model):
        model.lm_head.bias[[tiny.EOS, tiny.END_OF_TEXT]] += 4

    student = tiny.save_model(tmp_path / "s", "phi", tiny.make_tokenizer(eos=tiny.END_OF_TEXT), edit=likes_to_end)
    path = tiny.save_model(tmp_path / "t", tokenizer=tiny.make_tokenizer("Hear this. " + tiny.CHATML), seed=1)
    both(student, {"path": path, "top_k": 8, "prompt": "own"}, serve(path), tmp_path, loss="k2")


def test_it_sees_images_in_its_own_way(serve, tmp_path):
    student = tiny_vision.save_vision_model(tmp_path / "s", "qwen3_vl")
    path = tiny_vision.save_vision_model(tmp_path / "t", "qwen3_vl", seed=1, image_side=3)
    rows = [{"question": "Which?", "image": tiny_vision.picture(32, 32)}, {"question": "No image."}]
    both(student, {"path": path, "top_k": 16}, serve(path), tmp_path, rows)


def test_padding_rows_never_enter_its_top_k(serve, build, tiny_llama, tmp_path):
    path = tiny.save_model(tmp_path, vocab_size=400, seed=1)
    parts = build(tiny_llama, algorithm={"name": "distill"}, teacher={"path": path, "top_k": 16} | at(serve(path)))
    groups = naive.sample(parts, ["hi"], 1, max_new_tokens=5)
    scores = parts.teacher.score(groups)[0][0].teacher
    assert scores.top_ids.max() < 262 and all(len(set(row)) == 16 for row in scores.top_ids.tolist())
    assert torch.allclose(scores.top_logprobs.exp().sum(1) + scores.tail_logprobs.exp(), torch.ones(()).double())


def test_its_own_server_is_started_and_started_again(serve, tiny_llama, tmp_path):
    path = tiny.save_model(tmp_path / "teacher", seed=1)
    server = serve(path)

    def fail_at_first(route, _):
        if route == GENERATE and len(server.starts) == 1 and server.routes().count(GENERATE) > 2:
            raise Answer(500, "engine dead")

    server.before = fail_at_first
    teacher = {"name": "vllm", "path": path, "top_k": 8, "install": server.program(tmp_path / "venv")}
    result = toy.train(tiny_llama, tmp_path / "run", algorithm={"name": "distill"}, teacher=teacher, steps=1)
    assert len(server.starts) == 2 and "--max-logprobs=24" in server.starts[0]["words"]
    teacher = {"path": path, "top_k": 8}  # where a teacher runs is no change to a run
    resumed = toy.train(tiny_llama, tmp_path / "run", algorithm={"name": "distill"}, teacher=teacher)
    assert resumed.metrics[0] == result.metrics[0]


def test_a_server_that_cannot_teach_is_found_at_the_start(serve, build, tiny_llama, tmp_path, caplog):
    def teach(server):
        build(tiny_llama, algorithm={"name": "distill"}, teacher={"path": tiny_llama} | at(server))

    with pytest.raises(truestep.UserError, match=r"teacher: .*greater than max allowed.*truestep check"):
        teach(serve(tiny_llama, max_logprobs=20))
    used = serve(tiny_llama)
    build(tiny_llama, sampler=at(used))
    with pytest.raises(truestep.UserError, match="a student's weights"):
        teach(used)
    teach(serve(tiny_llama, named="org/another"))
    assert "was started with org/another" in caplog.text
