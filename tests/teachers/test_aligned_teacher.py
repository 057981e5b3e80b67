"""A teacher with another tokenizer, against both models' own forward, each on its own spelling."""

import math
import re
from contextlib import closing
from itertools import accumulate, pairwise

import naive
import playground
import pytest
import tiny
import torch
import toy
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

import truestep
from truestep.records import Prompt, Rollout
from truestep.teachers.chunks import chunks_of
from truestep.teachers.spelling import Spelling

K1 = {"name": "distill", "loss": "k1", "policy_gradient": True, "min_logprob": None, "max_loss": None}
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m['content'] }}]{% endfor %}"
TEXTS = ["abc the cab", " 1234 é😀 naïve\n\n日本語", "Type </s> or <|endoftext|>.", "\n"]


def byte_fallback_tokenizer(*steps):
    """As Llama 2's: a space is `▁`, one is put first, and what has no token is spelled in bytes."""
    merges = [("b", "c"), ("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "c"), ("▁c", "a")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abctheé", *map("".join, merges)]
    core = Tokenizer(
        models.BPE({token: at for at, token in enumerate(tokens)}, merges, unk_token="<unk>", byte_fallback=True)
    )
    core.normalizer = normalizers.Sequence([*steps, normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    specials = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **specials, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("other"), tokenizer=byte_fallback_tokenizer(), seed=1)


def taught(parts, ids):
    (prompt,) = parts.prompts([{"question": "Well?"}])
    return parts.teacher.score([[Rollout(prompt, torch.tensor(ids), torch.zeros(len(ids)).double())]])[0][0]


def teachers_logprobs(path, prompt, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    ids = tokenizer.convert_tokens_to_ids(tokens)
    rollout = Rollout(
        Prompt(tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids[0]), torch.tensor(ids)
    )
    return naive.distribution(naive.load(path), rollout).detach(), ids


def test_each_token_of_a_chunk_gets_minus_the_chunks_log_ratio(build, tiny_llama, other):
    parts = build(tiny_llama, teacher={"path": other, "align": "bytes"}, algorithm=K1)
    rollout = taught(parts, [*parts.tokenizer.encode("abc theé😀"), tiny.EOS])
    tokens = ["a", "bc", "▁the", "é", "<0xF0>", "<0x9F>", "<0x98>", "<0x80>", "</s>"]
    distribution, ids = teachers_logprobs(other, "<s>[Well?]", tokens)
    theirs, student = distribution[range(len(ids)), ids], naive.load(tiny_llama)
    # ab|c against a|bc, four bytes against one word, two against é, the emoji byte by byte, and the two ends.
    sizes = [(2, 2), (4, 1), (2, 1), *[(1, 1)] * 5]
    ours = naive.logprobs(student, rollout).split([n for n, _ in sizes])
    ratios = [(x.sum() - y.sum()).detach() for x, y in zip(ours, theirs.split([n for _, n in sizes]), strict=True)]
    (sum(ratio * x.sum() for ratio, x in zip(ratios, ours, strict=True)) / len(rollout.ids)).backward()
    (group,) = parts.algorithm.advantages([[rollout]])
    naive.assert_same_gradients(naive.backward(parts, group)[1], naive.gradients(student))
    assert parts.update([group], 1)["divergence"] == pytest.approx(sum(ratios).item() / len(rollout.ids), rel=1e-4)


def test_the_teachers_likeliest_tokens_become_the_students_that_begin_them(build, tiny_llama, other):
    parts = build(tiny_llama, teacher={"path": other, "align": "bytes", "top_k": 300}, algorithm={"name": "distill"})
    scores, ids_of = taught(parts, parts.tokenizer.encode(" the")).teacher, parts.tokenizer.convert_tokens_to_ids
    (distribution,), _ = teachers_logprobs(other, "<s>[Well?]", ["▁the"])
    mass = dict(
        zip(
            byte_fallback_tokenizer().convert_ids_to_tokens(range(len(distribution))),
            distribution.exp().tolist(),
            strict=True,
        )
    )
    first, second = (
        dict(zip(scores.top_ids[at].tolist(), scores.top_logprobs[at].exp().tolist(), strict=True)) for at in (0, 1)
    )
    assert first[ids_of("Ġ")] == pytest.approx(sum(mass[x] for x in ("▁", "▁the", "▁c", "▁ca", "<0x20>")), rel=1e-4)
    assert first[tiny.EOS] == pytest.approx(mass["</s>"], rel=1e-4)
    assert second[ids_of("t")] / second[ids_of("c")] == pytest.approx(
        mass["▁the"] / (mass["▁c"] + mass["▁ca"]), rel=1e-4
    )
    totals = scores.top_logprobs.exp().sum(1) + scores.tail_logprobs.exp()
    assert totals.tolist() == pytest.approx([1] * 4, abs=1e-5)


def test_bytes_that_are_no_utf8_are_passed_over_and_the_rest_is_taught(build, tiny_llama, other):
    parts = build(tiny_llama, teacher={"path": other, "align": "bytes"}, algorithm=K1)
    half = parts.tokenizer.encode("é")[:1]
    rollout = taught(parts, [*half, *parts.tokenizer.encode("é1"), *half, tiny.EOS])
    assert rollout.teacher.taught.tolist() == [False, True, True, True, False, True]
    distribution, ids = teachers_logprobs(other, "<s>[Well?]", ["<0x3F>", "é", "<0x31>", "<0x3F>", "</s>"])
    assert rollout.teacher.logprobs.sum().item() == pytest.approx(
        sum(distribution[at, ids[at]].item() for at in (1, 2, 4)), rel=1e-5
    )


def test_what_does_not_fit_the_teachers_context_is_passed_over(build, tiny_llama, tmp_path):
    short = tiny.save_model(tmp_path, tokenizer=byte_fallback_tokenizer(), max_position_embeddings=12)
    parts = build(tiny_llama, teacher={"path": short, "align": "bytes"}, algorithm=K1)
    room = 12 - len(byte_fallback_tokenizer().encode("<s>[Well?]"))
    assert taught(parts, parts.tokenizer.encode("123456789")).teacher.taught.tolist() == [True] * room + [False] * (
        9 - room
    )


@pytest.mark.parametrize("algorithm", [K1, {"name": "distill"}])
def test_with_equal_tokenizers_nothing_changes(tiny_llama, tmp_path, algorithm):
    teacher = tiny.save_model(tmp_path / "teacher", seed=1)
    runs = [
        toy.train(tiny_llama, tmp_path / align, teacher={"path": teacher, "align": align}, algorithm=algorithm, steps=1)
        for align in ("ids", "bytes")
    ]
    assert toy.without_times(runs[0].path) == toy.without_times(runs[1].path) and runs[0].metrics[0]["grad_norm"]


@pytest.mark.parametrize("algorithm", [K1, {"name": "distill"}])
@pytest.mark.slow
def test_a_run_counts_what_is_passed_over_and_resumes(tiny_llama, other, tmp_path, algorithm):
    run = toy.assert_resumes_exactly(
        tiny_llama, tmp_path, teacher={"path": other, "align": "bytes"}, algorithm=algorithm
    )
    logged = [value for line in toy.samples(run) for value in line["teacher_logprobs"]]
    assert 0 < run.metrics[1]["untaught_share"] == logged.count(None) / len(logged) < 1
    assert all(math.isfinite(line["eval_divergence"]) for line in run.metrics) and run.metrics[1]["grad_norm"]


def test_a_served_teacher_is_aligned_as_a_local_one(build, serve, tiny_llama, other):
    ids, teacher = [*tiny.make_tokenizer().encode("abc theé"), tiny.EOS], {"path": other, "align": "bytes"}
    served = teacher | {"name": "vllm", "url": serve(other).url}
    ours, theirs = (taught(build(tiny_llama, teacher=one, algorithm=K1), ids).teacher for one in (teacher, served))
    torch.testing.assert_close(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0)


@given(st.data(), st.binary(max_size=12), st.binary(max_size=3), st.binary(max_size=3), st.binary(max_size=12))
def test_chunks_cover_both_sides_and_those_that_are_taught_spell_the_same(data, head, ours, theirs, tail):
    def cut(text):
        cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))) | {0, len(text)})
        return [text[start:end] for start, end in pairwise(cuts)]

    one, two = cut(head + ours + tail), cut(head + theirs + tail)
    chunks = chunks_of(one, two)
    assert [at for chunk in chunks for at in chunk.ours] == list(range(len(one)))
    assert not one or [at for chunk in chunks for at in chunk.theirs] == list(range(len(two)))
    for chunk in chunks:
        assert chunk.is_same == (b"".join(one[at] for at in chunk.ours) == b"".join(two[at] for at in chunk.theirs))
    if ours == theirs:
        assert len(chunks) == len({*accumulate(map(len, one))} & {*accumulate(map(len, two))})


def test_a_tokenizer_that_alters_text_is_refused(build, tiny_llama, tmp_path):
    path = tiny.save_model(tmp_path, tokenizer=byte_fallback_tokenizer(normalizers.Lowercase()))
    with pytest.raises(truestep.UserError, match="alters text"):
        build(tiny_llama, teacher={"path": path, "align": "bytes"}, algorithm=K1)
    with pytest.raises(truestep.UserError, match=r"or set teacher\.align=bytes"):
        build(tiny_llama, teacher={"path": path}, algorithm=K1)


def test_check_says_whether_the_loss_is_exact(run, tiny_llama, other):
    words = ["check", "distill-quickstart", f"model.path={tiny_llama}", f"teacher.path={other}", "teacher.align=bytes"]
    assert "aligned on bytes. With that, forward_kl_topk is approximate" in run(*words, "scoring.in_process=true")
    assert "Set teacher.top_k above 0" in run(*words, "teacher.top_k=0", "algorithm.loss=jsd", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_real_tokenizers_give_the_log_ratio_of_the_two_spellings(build, published, tmp_path, name):
    ours, theirs = map(
        transformers.AutoTokenizer.from_pretrained, published("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    )
    student, teacher = (tiny.save_model(tmp_path / x, tokenizer=y) for x, y in (("student", ours), ("teacher", theirs)))
    parts, module = build(student, teacher={"path": teacher, "align": "bytes"}, algorithm=K1), naive.load(teacher)
    assert ours.eos_token != theirs.eos_token and len(ours.encode("😀日本語")) > 4
    for text in TEXTS:
        rollout = taught(parts, [*ours.encode(text, split_special_tokens=True), ours.eos_token_id])
        ids = torch.tensor([*theirs.encode(text, split_special_tokens=True), theirs.eos_token_id])
        prompt = Prompt(torch.tensor(theirs.encode(f"{theirs.bos_token}User: Well?\n\nAssistant:\n")))
        expected = naive.logprobs(module, Rollout(prompt, ids)).sum().item()
        assert rollout.teacher.taught.all() and rollout.teacher.logprobs.sum().item() == pytest.approx(
            expected, rel=1e-5
        )
    assert taught(parts, ours.encode("x 1234")).teacher.chunks.tolist()[:3] == [0, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FacebookAI/xlm-roberta-base", "google/flan-t5-small"])
def test_real_tokenizers_that_alter_text_are_refused(published, name):
    with pytest.raises(truestep.UserError, match=re.escape("alters text")):
        Spelling(transformers.AutoTokenizer.from_pretrained(*published(name)))


@pytest.mark.parametrize("align", [{}, {"align": "bytes"}])
def test_a_student_without_a_template_plays_in_that_of_a_teacher_with_its_tokenizer(tmp_path, align):
    student = tiny.save_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(chat_template=None))
    teacher = tiny.save_model(tmp_path / "chat", tokenizer=tiny.make_tokenizer())
    recipe = {"model": {"path": student}, "teacher": {"path": teacher} | align, "algorithm": {"name": "distill"}}
    recipe |= {"environment": {"respond": playground.chat}, "rollout": {"max_new_tokens": 4}}
    with closing(truestep.build(recipe, train_rows=[{"prompt": "a", "question": "a"}])) as parts:
        rollout = parts.rollouts.generate(parts.data.take(1), 1)[0][0]
    chat = tiny.make_tokenizer().apply_chat_template([{"role": "user", "content": "a"}], add_generation_prompt=True)
    assert rollout.prompt.ids.tolist() == chat["input_ids"] and len(rollout.turn_lengths) > 1
