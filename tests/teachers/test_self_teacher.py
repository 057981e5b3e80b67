"""The model as its own teacher, against its own forward after a prompt that is written out with the context."""

import logging
from dataclasses import replace

import naive
import pytest
import tiny
import tiny_vision
import torch
import toy
from forked import on_ranks

import truestep
from truestep.models.language_model import LanguageModel

DISTILL = {"name": "distill", "loss": "reverse_kl"}
ROWS = [row | {"hint": f"It is {{{index}}}."} for index, row in enumerate(toy.ROWS)]
TOKENIZER = tiny.make_tokenizer()


def itself(context="hint", **keys):
    return {"teacher": {"name": "self", "context": context} | keys, "algorithm": DISTILL}


def assert_taught(module, line, context):
    """`context` stands at the end of the question."""
    question, end, rest = line["prompt"].rpartition("<|im_end|>")
    shown = TOKENIZER.encode(f"\n\n{context}", split_special_tokens=True)
    sample = toy.as_sample(line | {"prompt_ids": TOKENIZER.encode(question) + shown + TOKENIZER.encode(end + rest)})
    places = [at for at, value in enumerate(line["teacher_logprobs"]) if value is not None]
    assert places and line["teacher_context"] == context
    logged = [line["teacher_logprobs"][at] for at in places]
    assert logged == pytest.approx(naive.logprobs(module, sample, replay=False)[places].tolist(), abs=2e-4)


def hint_of(line):
    return next(row["hint"] for row in ROWS if row["question"] in line["prompt"])


@pytest.mark.parametrize("model", [{}, {"lora": {"rank": 2}}], ids=["full", "lora"])
def test_the_starting_weights_see_a_column(tiny_llama, tmp_path, model):
    run = toy.train(tiny_llama, tmp_path, rows=ROWS, **itself("Hint: {hint}", top_k=0), model=model)
    for line in toy.samples(run, 2):
        assert_taught(naive.load(tiny_llama), line, f"Hint: {hint_of(line)}")
        assert "Hint" not in line["prompt"]
    assert all(line["grad_norm"] and line["logp_diff_abs_max"] < 1e-4 for line in run.metrics)


def test_the_average_takes_in_a_share_of_each_steps_weights(run, tiny_llama, tmp_path):
    sections = itself(weights="ema", ema_rate=0.3) | {"checkpoint": {"every": 1, "keep_last": 3}}
    result, average = toy.train(tiny_llama, tmp_path / "run", rows=ROWS, **sections, steps=3), naive.load(tiny_llama)
    for step in (1, 2):
        run("export", f"run@{step}", f"step-{step}")
        for weight, student in zip(average.parameters(), naive.load(f"step-{step}").parameters(), strict=True):
            weight.data = 0.7 * weight.data + 0.3 * student.data
    for line in toy.samples(result, 3):
        assert_taught(average, line, f"This may help:\n{hint_of(line)}")


@pytest.mark.parametrize(
    "model", [{"dtype": "bf16"}, {"lora": {"rank": 2, "dora": True}, "quantize": "nf4"}], ids=["bf16", "nf4"]
)
@pytest.mark.slow
def test_a_resume_has_the_average(tiny_llama, tmp_path, model):
    toy.assert_resumes_exactly(tiny_llama, tmp_path, rows=ROWS, **itself(weights="ema", ema_rate=0.5), model=model)


def test_beside_lora_the_teacher_shares_the_base_and_a_group_shares_its_prompt(build, tiny_llama, monkeypatch):
    parts, forward, seen = build(tiny_llama, **itself(), model={"lora": {"rank": 2}}), LanguageModel.forward, []
    groups = naive.sample(parts, ROWS[:1], samples=4, max_new_tokens=3)
    monkeypatch.setattr(
        LanguageModel, "forward", lambda model, ids, *x, **y: seen.append((model, ids)) or forward(model, ids, *x, **y)
    )
    parts.teacher.score(groups)
    ((twin, ids),) = seen
    assert ids.numel() <= len(groups[0][0].prompt.ids) + len("\n\nThis may help:\nIt is {0}.") + 4 * 2
    pairs = zip(twin.module.named_parameters(), parts.model.module.parameters(), strict=True)
    assert all((ours is theirs) == ("lora_" not in name) for (name, ours), theirs in pairs)


def even_start(solution_str, **_):
    return {"score": len(solution_str.encode()) % 4 == 0, "feedback": f"<|im_end|> It has {len(solution_str)}."}


def test_another_samples_success_comes_first_and_else_the_samples_own_feedback(tiny_llama, tmp_path):
    rollout = {"prompts_per_step": 4, "samples_per_prompt": 3}
    run = toy.train(
        tiny_llama, tmp_path, rewards=[even_start], **itself(["success", "feedback"]), rollout=rollout, steps=1
    )
    lines, kinds = toy.samples(run), set()
    for line in lines:
        others = [x["completion"] for x in lines if x["group"] == line["group"] and x is not line and x["reward"]]
        feedback = f"An earlier reply got this feedback:\n{even_start(line['completion'])['feedback']}"
        assert_taught(naive.load(tiny_llama), line, f"This is a correct reply:\n{others[0]}" if others else feedback)
        kinds.add((bool(others), bool(line["reward"])))
    assert {(True, False), (False, True)} <= kinds


def tell(messages, **_):
    return f"Turn {len(messages) // 2} was wrong."


def test_an_episode_is_taught_with_all_that_its_environment_replied(tiny_llama, tmp_path):
    environment = {"respond": tell, "in_process": True, "max_turns": 2}
    run = toy.train(tiny_llama, tmp_path, **itself("feedback"), environment=environment, steps=1)
    for line in toy.samples(run):
        assert_taught(
            naive.load(tiny_llama), line, "An earlier reply got this feedback:\nTurn 1 was wrong.\nTurn 2 was wrong."
        )
        assert [value is not None for value in line["teacher_logprobs"]] == list(map(bool, line["trained"]))


def test_the_context_follows_a_prompts_images(build, tmp_path):
    path, row = (
        tiny_vision.save_vision_model(tmp_path, "qwen3_vl"),
        {"images": [tiny_vision.picture(64, 32)], "hint": "Red"},
    )
    parts = build(path, **itself("{hint}"))
    ((rollout,),) = parts.teacher.score(naive.sample(parts, [row | {"question": "<image>Which?"}], 1, max_new_tokens=4))
    (longer,) = parts.prompts([row | {"question": "<image>Which?\n\nRed"}])
    allowed = [at for at in range(parts.model.vocabulary.size) if at not in parts.model.vocabulary.banned]
    expected = naive.logprobs(naive.load(path), replace(rollout, prompt=longer), allowed=allowed)
    torch.testing.assert_close(rollout.teacher.logprobs.double(), expected.detach(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("data", "prompt", "shown"),
    [
        ({}, [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "It is"}], "Q?\n\n7<|im_end|>"),
        ({"chat_template": False}, "Once upon a", "7\n\nOnce upon a"),
    ],
    ids=["prefilled", "plain"],
)
def test_a_context_never_stands_inside_a_reply(build, tiny_llama, data, prompt, shown):
    parts = build(tiny_llama, **itself("{hint}"), data=data)
    ((rollout,),) = parts.teacher.score(naive.sample(parts, [{"prompt": prompt, "hint": "7"}], 1, max_new_tokens=3))
    text = rollout.prompt.text.replace("Q?<|im_end|>", shown) if not data else shown
    longer = replace(rollout, prompt=replace(rollout.prompt, ids=torch.tensor(TOKENIZER.encode(text))))
    expected = naive.logprobs(naive.load(tiny_llama), longer).tolist()
    assert "7" in text and rollout.teacher.logprobs.tolist() == pytest.approx(expected, abs=1e-4)


def test_a_context_that_does_not_fit_gives_way_to_the_next(build, tmp_path):
    parts = build(tiny.save_model(tmp_path, max_position_embeddings=64), **itself(["{long}", "{hint}"]))
    ((rollout,),) = parts.teacher.score(naive.sample(parts, [ROWS[0] | {"long": "x" * 60}], 1, max_new_tokens=3))
    assert rollout.teacher.context == ROWS[0]["hint"]


def test_a_sample_with_no_context_teaches_nothing_and_the_run_says_so(tiny_llama, tmp_path, caplog, monkeypatch):
    with caplog.at_level(logging.WARNING):
        run = toy.train(tiny_llama, tmp_path, **itself("success", success_reward=2), steps=1)
    assert (run.metrics[0]["untaught_share"], run.metrics[0]["updates"]) == (1, 0)
    assert "learned nothing from the teacher" in caplog.text
    assert "100% of recent tokens got nothing from the teacher" in (tmp_path / "report.html").read_text()
    monkeypatch.setattr("truestep.metrics.warning_signs.MAX_UNTAUGHT_STEPS", 2)
    with pytest.raises(truestep.UserError, match="Nothing was learned in 2 steps in a row"):
        toy.train(tiny_llama, tmp_path, **itself("success", success_reward=2), steps=5)


def test_untaught_samples_add_no_gradient_to_a_group(build, tiny_llama):
    parts = build(tiny_llama, **itself("success"))
    for _, weight in parts.engine.weights():  # or the student would agree with a teacher that sees nothing more
        weight.mul_(1.1)
    (group,) = naive.sample(parts, ["Hi"], samples=2, max_new_tokens=4)
    scored = [replace(rollout, reward=reward, text="Yes") for rollout, reward in zip(group, (1, 0), strict=True)]
    (examples,) = parts.algorithm.advantages(parts.teacher.score([scored]))
    both, alone = (naive.backward(parts, some)[1] for some in (examples, examples[1:]))
    share = len(examples[1].ids) / sum(len(one.ids) for one in examples)
    naive.assert_same_gradients(both, {name: gradient * share for name, gradient in alone.items()})


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (itself("hints"), "'hints' is neither a column nor feedback or success. Did you mean"),
        (itself("success") | {"rollout": {"samples_per_prompt": 1}}, "a success is another sample's"),
        (itself("feedback") | {"rewards": []}, "feedback comes from rewards or an environment"),
        (itself("feedback") | {"rewards": ["gsm8k"]}, "these rewards give no feedback"),
        (
            itself("success") | {"rewards": [{"judge": "http://127.0.0.1:1", "model": "m", "rubric": "r"}]},
            "a scale of its own",
        ),
        (itself("empty"), "its columns are empty"),
    ],
)
def test_a_context_that_could_never_be_had_is_refused(tiny_llama, tmp_path, sections, message):
    with pytest.raises(truestep.UserError, match=message):
        toy.train(tiny_llama, tmp_path, rows=[row | {"empty": " "} for row in ROWS], **sections)


def test_check_shows_a_context(run, tiny_llama):
    printed = run("check", "distill-quickstart", f"model.path={tiny_llama}", "teacher={name: self, context: answer}")
    assert "Teacher: the model itself, with its starting weights" in printed and "such as 'This may help:" in printed


def numbers(path, output, engine):
    sections = itself(weights="ema", ema_rate=0.5, top_k=0) | {"engine": engine, "optimizer": {"lr": 1e-3, "eps": 1e-4}}
    for steps in (1, 2):
        run = toy.train(path, output, rows=ROWS, **sections, steps=steps)
    return [line[name] for line in run.metrics for name in ("divergence", "grad_norm")]


@pytest.mark.ranks
def test_the_average_follows_a_sharded_engine(tiny_llama, tmp_path):
    sharded = on_ranks(2, numbers, tiny_llama, tmp_path / "sharded", {"data_parallel": 2})[0]
    assert sharded == pytest.approx(numbers(tiny_llama, tmp_path / "one", {}), rel=1e-3)
