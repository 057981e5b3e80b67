import pytest
import tiny
import torch
import toy

import truestep
from truestep.records import Prompt, Rollout
from truestep.rollouts.texts import CompletionTexts

HARMONY = "<|channel|>analysis<|message|>Four pairs.<|im_start|><|channel|>final<|message|>8"


def marking_tokenizer():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<|channel|>", "<|message|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>"])
    return tokenizer


@pytest.mark.parametrize(
    ("sampled", "keeps_markers", "read"),
    [
        (HARMONY + "<|im_end|>", True, HARMONY),
        ("{pad}<|channel|>a{bos}b", True, "<|channel|>ab"),
        (HARMONY + "<|im_end|>", False, "analysisFour pairs.final8"),
        ("<think>a<|im_start|>b{pad}<|im_end|>", True, "<think>ab"),
    ],
)
def test_rewards_read_the_special_tokens_that_mark_a_reply(sampled, keeps_markers, read):
    tokenizer = marking_tokenizer()
    sampled = sampled.format(pad=tokenizer.pad_token, bos=tokenizer.bos_token)
    ids = torch.tensor(tokenizer.encode(sampled, add_special_tokens=False))
    assert CompletionTexts(tokenizer, {tiny.EOS}, keeps_markers)(Rollout(Prompt(ids[:0]), ids)) == read


def only_channels(model):
    model.lm_head.weight.zero_()
    model.model.norm.weight.fill_(1)
    model.model.embed_tokens.weight[:, 0] = 1000
    model.lm_head.weight[marking_tokenizer().convert_tokens_to_ids("<|channel|>"), 0] = 100


def test_a_run_hands_them_to_its_rewards_and_an_older_run_is_told(tmp_path, caplog):
    path = tiny.save_model(tmp_path / "model", tokenizer=marking_tokenizer(), edit=only_channels)
    rewards = [{"fn": "regex_format", "kwargs": {"pattern": r"^<\|channel\|>"}}]

    def reward(name, **sections):
        return toy.train(path, tmp_path / name, rewards, steps=1, **sections).metrics[0]["reward_mean"]

    assert reward("new") == 1 and reward("hiding", scoring={"special_tokens": False}) == 0
    assert "were hidden" not in caplog.text
    assert reward("old", data={"reading_version": 1}) == 1
    assert caplog.text.count("special tokens such as <|channel|>, which were hidden") == 1


@pytest.mark.parametrize(("ending", "reward"), [("", 1), ("<think>\n", 0), ("<think>\n\n</think>\n\n", 1)])
def test_a_thought_that_the_prompt_opened_and_that_never_closes_is_no_answer(
    tiny_llama, tmp_path, closing, ending, reward
):
    heard = []

    def listener(texts, **_):
        heard.extend(texts)
        return [0] * len(texts)

    rows = [{"prompt": f"What is 3 + 4? {ending}", "answer": "7"}]
    recipe = toy.recipe(tiny_llama, tmp_path, data={"chat_template": False})
    parts = closing(truestep.build(recipe, rewards=["gsm8k", listener], train_rows=rows))
    ids = torch.tensor(parts.tokenizer.encode("Perhaps 7", add_special_tokens=False))
    ((scored,),) = parts.rollouts.score([[Rollout(parts.prompts(rows)[0], ids)]], 1)
    assert scored.rewards["gsm8k"] == reward and heard[-1] == "Perhaps 7"
