"""Where a completion's answer is, and what a reference means. Each case has a right value and a tempting wrong one."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reward_batches import score

from truestep import rewards
from truestep.records import Row
from truestep.rewards import symbolic
from truestep.rewards.records import Sample

HARMONY = "<|channel|>analysis<|message|>Maybe \\boxed{5}.<|end|><|start|>assistant<|channel|>final<|message|>"


def scores(reward, texts, references):
    return reward(completions=texts, answer=references)


@pytest.mark.parametrize("reward", [rewards.gsm8k, rewards.math])
@pytest.mark.parametrize(
    "text",
    [
        "<think>Each side is $s=5$.</think>\n<answer>20</answer>",
        "<think>It may be \\boxed{5}.</think>\nThe perimeter is 20.",
        "<think>So \\boxed{5}. No, I mis-added.</think> \\boxed{20}",
        "#### 5</think>It is 20.",
        "<think>a</think>\\boxed{5}<think>Again.</think>20",
        "<reasoning>#### 5</reasoning><answer>\n20\n</answer>",
        "[THINK]\\boxed{5}[/THINK]20",
        "<|channel>thought\n\\boxed{5}<channel|>20",
        HARMONY + "20",
        "<answer>5</answer> or rather <answer>20</answer>, with sides of 5",
        "\\boxed{5} for a side. <answer>20",
        "<answer>With sides of 5 it is 20</answer>",
        "<answer>It is <|begin_of_box|>20<|end_of_box|> for sides of 5.</answer>",
        "It is 20<|reserved_special_token_5|>",
        "It is 20<unused5>",
        "So \\boxed{5}. No, I mis-added: \\boxed{20}",
        "The final answer is $5$. I hope so. No: \\boxed{20}",
        "#### 5\nNo: \\boxed{20}",
        "\\boxed{20}, \\boxed{20}",
        "\\boxed{5}\n#### 20",
        "#### 20 (4 * 5)",
        "Sure! 20",
        "The answer is (B) 20!",
        "The answer is about $20 and he has $5 left.",
        '{"answer": 20, "side": 5}',
        "With sides of 5, the answer is <<4*5=20>>20.",
        "#### 5. Add the sides\nThat makes 20.",
        "So $\\boxed 20$ for sides of 5",
        "The answer is 20 for sides of 5.",
        "The answer is **20** meters. Each side is 5.",
        "The answer is\n\\[\n20\n\\]\nfor sides of 5.",
        "**Answer:** 20\n\nEach side is 5.",
        "The answer is 5. Wait, that is one side, so 20.",
        "The answer is 5 times 4, which is 20.",
        "The answer is 20. With sides of 5, the answer is correct.",
        "The answer is 5. That answer is wrong, it is 20",
        "The answer is 20. There is no mistake in step 5.",
        "The answer is 20 when x = 5.",
        "The answer is 20 because 20 / 4 = 5.",
        "The answer is 20 more apples than the 5 pears.",
        "The answer is 2 + 3 = 5 a side.\nAll sides make 20.",
        "The answer is 5 + 15, which equals 20.",
        "The answer is 4 x 5 = 20 dollars.",
        "The answer is a total of 20.",
        "The answer is:\n- 20",
        "The answer is C. 20",
        "The answer is $20/day.",
        "The answer is 20 \N{PARTY POPPER}",
        "#### 20: that is 4 * 5",
        '#### "20"',
        "Sides of 5 make 20. #### N",
        "Sides of 5 make 20. The answer is \\boxed{",
        "Answer: 5 meters on 4 sides make 20.",
        "Answer: Each side is 5. All sides make 20.",
        "Answer: s = 5\nSo all sides make 20.",
        "Answer:\n1. A side is 5\n2. So 20",
        "The answer is 20. It is a square.\nA side is 5.",
        "Answer: 20 meters in all\nExplanation: a side is 5.",
        "Answer: 20 meters in all\n\nA side is 5.",
        "She sells 5 eggs and makes \\$20.",
        "<answer>20</answer><reasoning>Sides of 5.</reasoning>",
        "<think>5</think>\n20\n</think>",
        "<solution>A side is 5.</solution> \\boxed{20}",
        "\\boxed{5} <SOLUTION>20</SOLUTION>",
    ],
)
def test_the_final_answer_is_graded_and_not_the_way_there(reward, text):
    assert scores(reward, [text, text], [20, 5]) == [1, 0]


@pytest.mark.parametrize("text", ["If the answer is 5, one side is all. So 20", "The sides are (5,20)"])
def test_a_supposition_is_no_answer_and_a_pair_no_decimal(text):
    assert scores(rewards.gsm8k, [text, text], [20, 5]) == [1, 0]


@pytest.mark.parametrize("reward", [rewards.gsm8k, rewards.math])
def test_a_thought_or_a_list_of_guesses_is_no_answer(reward):
    texts = [
        "<think>It may be \\boxed{20}, though I should check",
        "<think><answer>20</answer>",
        "<think>20</think>",
        "[THINK]20",
        "<|channel|>analysis<|message|>20",
        "<think>a</think>20<think>But",
        "<answer>5 or 20</answer>",
        "$\\boxed{5}$ or $\\boxed{20}$",
    ]
    assert scores(reward, texts, [20] * len(texts)) == [0] * len(texts)


def test_markers_spoil_no_answer():
    texts = ["<|begin_of_box|>Paris<|end_of_box|>", HARMONY + "Paris", "[THINK][/THINK]Paris", "<b>Paris</b>"]
    assert scores(rewards.exact_match, texts, ["Paris"] * 4) == [1, 1, 1, 0]
    assert scores(rewards.exact_match, ["<answer>a</answer>", "a"], ["<answer>a</answer>"] * 2) == [1, 0]
    marked = "#### <|begin_of_box|>4<|end_of_box|>"
    assert scores(rewards.gsm8k_strict, [marked], [4]) == rewards.gsm8k_format([marked]) == [1]
    assert rewards.by_data_source(["Answer: 4<|im_start|>"], ["math_dapo"], answer=[4]) == [1]


def test_verls_rules_still_look_inside_a_thought():
    texts, sources = ["<think>#### 4", "<think>\\boxed{4}"], ["openai/gsm8k", "lighteval/MATH"]
    assert rewards.by_data_source(texts, sources, answer=[4, 4]) == [1, 1]


@pytest.mark.parametrize("reward", [rewards.gsm8k, rewards.math])
@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("2,5", "2.5", "5"),
        ("0,125", "1/8", "125"),
        ("1,234", "1234", "1.234"),
        ("1.234", "1.234", "1234"),
        ("1 234", "1234", "234"),
        ("1\N{NARROW NO-BREAK SPACE}234,5", "1234.5", "5"),
        ("1.234,50 €", "1234.5", "50"),
        ("1.234.567", "1,234,567", "567"),
        ("1'234.5", "1234.5", "234.5"),
        ("Rs. 12,34,567", "1234567", "567"),
        ("11,\\! 111,\\! 100", "11111100", "100"),
        ("2.5", "2{,}5", "25"),
        ("\N{EN DASH}5", "-5", "5"),
        ("- 27", "\N{MINUS SIGN}27", "27"),
        ("4.5e3", "4500", "4.5"),
        ("3.9E+26", "3.9 \\times 10^{26}", "3.9 \\times 10^{25}"),
        ("6.4 \\times 10^{-19}", "6.4e-19", "2.0 \\times 10^{-19}"),
        (6.4e-19, "6.4 \N{MULTIPLICATION SIGN} 10⁻¹⁹", "3 \\times 10^{-9}"),
        ("10^{-20}", "1e-20", "10^{-21}"),
        ("0.0000002", "2e-7", "0.0000001"),
        (0, "0.0", "0.0000001"),
        ("2 1/2", "2.5", "1/2"),
        ("2½", "\\frac52", "2"),
        ("\\frac { 7 } { 2 }", "3.5", "2"),
        ("12,5 %", "12.5\\%", "5"),
        ("9 (apples)", "9", "0"),
        ("3 (times)", "3", "0"),
        ("15 cm²", "15\\text{ cm}^2", "2"),
        ("$1.5 million", "1,500,000", "1.5 \\text{ billion}"),
        ("$x = 5$", "5", "-5"),
        ("0.333333333333333", "\\frac{1}{3}", "0.333"),
        (0.1 + 0.2, "0.3", "0.31"),
        (np.float32(0.1), "0.1", "0.11"),
        ("1234567890.5", "1234567890.50", "1234567890"),
        ("Half of 48 is 24.\n#### 1 024", "1024", "24"),
        ("Of the 3 roots, $\\boxed{\\frac{1}{4}}$ is below 1.", "0.25", "1"),
        ("It takes $12$ hours.", "12", "1"),
        ("The steady current is 2.5 amps.", "2.5", "5"),
    ],
)
def test_a_reference_is_read_whole(reward, reference, right, wrong):
    assert scores(reward, [f"\\boxed{{{right}}}", f"\\boxed{{{wrong}}}"], [reference] * 2) == [1, 0]


@pytest.mark.parametrize("reward", [rewards.gsm8k, rewards.math])
def test_or_not_at_all(reward):
    references = [
        "n/a",
        "#DIV/0!",
        "-",
        "NaN",
        "see above",
        "see note 5",
        "000 plus 5?",
        "#### 5 to 6",
        "5)",
        "2\frac15",
    ]
    assert scores(reward, ["5"] * len(references), references) == [None] * len(references)


def test_gsm8k_takes_no_number_out_of_a_formula():
    references = ["5x", "5k", "5 pi", "4 or 5", "4-5", "3:05", "1/2/5", "1,2,5", "\\sqrt{5}", "2^5", "<5", "5 thirds"]
    assert scores(rewards.gsm8k, ["5"] * len(references), references) == [None] * len(references)


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("1,2", "So $x=\\boxed{2}$ or $x=\\boxed{1}$.", "\\boxed{2}"),
        ("2e-1", "\\boxed{-1 + 2e}", "\\boxed{2e}"),
        ("2 xy", "\\boxed{2yx}", "\\boxed{2}"),
        ("x + 2 t", "\\boxed{2t+x}", "\\boxed{x+2}"),
        ("a^2 + 2ab", "\\boxed{2ab + a^2}", "\\boxed{a^2+2}"),
        ("5", "\\boxed{5m}", "\\boxed{6m}"),
        ("2+3m", "\\boxed{3m+2}", "\\boxed{5}"),
        ("2\\sqrt{3} m", "\\boxed{\\sqrt{12}}", "\\boxed{2}"),
        ("B", "The answer is B because 5 is odd.", "The answer is A because B is odd."),
        ("x=5", "\\boxed{5}", "\\boxed{y=5}"),
        ("50\\%", "\\boxed{0.5}", "\\boxed{5}"),
        ("12.5\\%", "\\boxed{\\frac{25}{2}}\\%", "\\boxed{0.125\\%}"),
        ("No solution", "\\boxed{\\text{no solution}}", "\\boxed{0}"),
        ("does not exist", "\\boxed{does not exist}", "\\boxed{0}"),
        ("52_8", "\\boxed{52_{8}}", "\\boxed{52_7}"),
        ("\\left\\{x\\right.", "\\boxed{\\left\\{x\\right.}", "\\boxed{y}"),
        ("x^2+1", "#### 1+x^2", "#### x^2"),
        ("\\frac{1}{2^{99}}", "\\boxed{2^{-99}}", "\\boxed{2^{-98}}"),
        ("\\frac{1}{30000}", "\\boxed{0.0000333333}", "\\boxed{0.000033}"),
        ("(1.5e-9, 2)", "\\boxed{(0.0000000015, 2)}", "\\boxed{(0.0000000025, 2)}"),
        ("4.5e33", "\\boxed{L = 4.5 \\times 10^{33}}", "\\boxed{L = 4.6 \\times 10^{33}}"),
        ("4.5e33", "It shines with 4.5e33 ergs.", "It shines with 4.5 ergs."),
    ],
)
def test_math_tells_formulas_apart(reference, right, wrong):
    assert scores(rewards.math, [right, wrong], [reference] * 2) == [1, 0]


def test_a_reference_that_only_its_own_spelling_can_match_is_named_once(caplog):
    symbolic._warn_of_unparsed.cache_clear()
    assert scores(rewards.math, ["\\boxed{x \\oplus}", "\\boxed{x}", "\\boxed{y}"], ["x \\oplus"] * 3) == [1, 0, 0]
    assert scores(rewards.math, ["\\boxed{y}"], ["x + 1"]) == [0]
    assert caplog.text.count("cannot parse the reference") == 1 and "oplus" in caplog.text


@pytest.mark.parametrize(
    ("reward", "text", "opened", "unopened"),
    [
        ("think_format", "a</think>7", 1, 0),
        ("think_format", "<think>a</think>7", 1, 1),
        ("by_data_source", "Perhaps 7", 0, 1),
        ("geo3k", "a</think>\\boxed{7}", 1, 0.9),
    ],
)
def test_built_in_rewards_know_of_a_thought_that_the_prompt_opened(reward, text, opened, unopened):
    row = Row("Q", {"answer": "7", "data_source": "numina_cn_k12"})
    samples = [Sample(row, text, [1], 0, opening) for opening in ("<think>", "")]
    assert score(samples, reward, in_process=True).totals == [opened, unopened]


@given(st.integers(-(10**15), 10**15), st.sampled_from([",.", ".,", " ,", " .", "'."]))
def test_every_style_of_grouping_gives_the_same_amount(cents, signs):
    plain = f"{'-' * (cents < 0)}{abs(cents) // 100}.{abs(cents) % 100:02}"
    styled = f"{'-' * (cents < 0)}{abs(cents) // 100:,}".replace(",", signs[0]) + signs[1] + plain[-2:]
    assert scores(rewards.gsm8k, [plain, f"It costs {styled} in all.", plain + "1"], [styled, plain, styled]) == [
        1,
        1,
        0,
    ]
