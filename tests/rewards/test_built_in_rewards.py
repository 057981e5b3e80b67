import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from truestep import rewards
from truestep.errors import UserError
from truestep.rewards import symbolic
from truestep.rewards.built_in import BUILT_IN

SOLUTION = "Half of 48 is <<48/2=24>>24.\nTogether that is 48+24 = 72.\n#### 72"


def score(reward, text, reference):
    (result,) = reward(completions=[text], answer=[reference])
    return result


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("It costs $1,000.", "1000", "0"),
        ("72.0", 72, 720),
        ("So 72.", SOLUTION, "24"),
        (SOLUTION, 72.0, 48),
        ("It falls to -3", "-3", "3"),
        ("It falls to \N{MINUS SIGN}3", -3, 3),
        ("He loses -$5", -5, 5),
        ("10-3", 3, -3),
        ("(4+6)-3", 3, -3),
        ("x=-3", -3, 3),
        (r"\boxed{1{,}000} in 2 days", "1,000", 2),
        (r"\boxed{1\,000}", 1000, 0),
        (r"\boxed{\$1,\!250.50}", 1250.5, 250.5),
        (r"\boxed{\frac{1}{2}}", 0.5, 2),
        (r"\boxed{-\dfrac12}", "-1/2", 12),
        (r"\boxed{2\frac{1}{2}}", 2.5, 0.5),
        (r"\boxed{5 \text{ m}^2}", 5, 2),
        (r"\boxed{3 + 4 = 7}", 7, 3),
        (r"\boxed{1} no, \boxed{2} and \boxed{3", 2, 3),
        (r"I put it in \boxed{}: 9", 9, 0),
        ("1/2", "0.5", 2),
        ("about .5", 0.5, 5),
        ("That is all.5 remain", 5, 0.5),
        ("50%", 50, 0.5),
        ("1,2,3", 3, 123),
        ("007", 7, 70),
        ("0.0000001", 1e-7, 0),
        ("####72 in 3 days", 72, 3),
        ("#### **$72** in 3 days", 72, 3),
        ("#### 0\nafter 3 days", 0, 3),
        ("\\boxed{5}\n#### 72", 72, 5),
        ("#### Step 1\nAdd them: 72", 72, 1),
        ("#### 1. Add them\n\\boxed{72}", 72, 1),
        ("12345678901234567890", 12345678901234567890, 12345678901234567891),
        pytest.param("9" * 100_000, "9" * 100_000, "9" * 99_999 + "8", id="a huge digit string"),
    ],
)
def test_gsm8k_compares_the_final_number_by_value(text, right, wrong):
    assert (score(rewards.gsm8k, text, right), score(rewards.gsm8k, text, wrong)) == (1.0, 0.0)


@pytest.mark.parametrize("text", ["", "three", "3/0", r"\boxed{2, 3}", r"\boxed{\sqrt{3}}", r"\boxed{2^3}"])
def test_gsm8k_gives_nothing_for_guesses_expressions_or_no_number(text):
    assert score(rewards.gsm8k, text, 3) == 0.0


@given(
    st.integers(-(10**12), 10**12), st.integers(1, 999), st.sampled_from(["So {}.", "#### {} of 3", r"\boxed{{{}}}"])
)
def test_gsm8k_agrees_with_exact_arithmetic(above, below, frame):
    reduced = Fraction(above, below)
    assert score(rewards.gsm8k, frame.format(f"{above:,}/{below}"), str(reduced)) == 1.0
    assert score(rewards.gsm8k, frame.format(f"{above + 1:,}/{below}"), str(reduced)) == 0.0


@given(st.lists(st.sampled_from([*"0123456789,./-$e{}\\ #=^٣²", "####", r"\boxed{", r"\frac{", "}{"])).map("".join))
def test_any_text_gets_a_verdict(text):
    for reward in (rewards.gsm8k, rewards.gsm8k_strict, rewards.boxed_format, rewards.gsm8k_format):
        assert score(reward, text, "1") in (0.0, 1.0)


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("#### 1,000", "1000", 1),
        ("#### 5\n#### 72", SOLUTION, 1),
        ("#### 72", 72, 1),
        ("#### 72.", "72", 0),
        ("#### 72.0", "72", 0),
        ("####72", "72", 0),
        ("#### $72", "72", 0),
        ("72", "72", 0),
        ("#### 72" + " " * 293, "72", 1),
        ("#### 72" + " " * 294, "72", 0),
    ],
)
def test_gsm8k_strict_follows_verls_rule(text, reference, expected):
    assert score(rewards.gsm8k_strict, text, reference) == expected


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (r"So \boxed{\sqrt{75}}.", r"5 \sqrt { 3 }", "5"),
        (r"The answer is $0.5$.", r"Halving gives $\boxed{\frac{1}{2}}$, not 3.", r"\frac{1}{3}"),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", "x^2 + 1"),
        (r"\boxed{80^\circ}", 80, 8),
        ("She has 72 in all.", SOLUTION, "The answer is 24"),
        (r"\boxed{24}", "The answer is 24", SOLUTION),
        (r"\boxed{\text{no solution}}", r"\text{no solution}", "0"),
        (r"5 \sqrt { 3 }", r"5 \sqrt { 3 }", "4"),
    ],
)
def test_math_accepts_equivalent_answers_only(text, right, wrong):
    assert (score(rewards.math, text, right), score(rewards.math, text, wrong)) == (1.0, 0.0)


def test_math_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(score, rewards.math, r"\boxed{0.25}", r"\frac{1}{4}").result() == 1.0


def test_a_time_out_inside_math_verify_is_an_error_and_not_a_zero(monkeypatch):
    import signal

    import math_verify.grader

    symbolic.warm_up()
    monkeypatch.setattr(math_verify.grader, "sympy_expr_eq", lambda *_: signal.raise_signal(signal.SIGALRM))
    with pytest.raises(TimeoutError):
        score(rewards.math, r"\boxed{2}", "3")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>a\nb</think> So \\boxed{5\\sqrt{3}}. Done.", 1.0),
        ("\\boxed{\\sqrt{75}}", 0.9),
        (" <think>a</think>\\boxed{5\\sqrt{3}}", 0.9),
        ("<think>\\boxed{5\\sqrt{3}}</think>", 0.9),
        ("<think>a</think>\\boxed{5}", 0.1),
        ("<think>a</think> $5\\sqrt{3}$", 0.0),
    ],
)
def test_geo3k_weighs_accuracy_and_format(text, expected):
    assert score(rewards.geo3k, text, r"5 \sqrt { 3 }") == pytest.approx(expected)


def test_by_data_source_gives_each_row_its_own_rule():
    cases = [
        ("openai/gsm8k", "#### 4", 1.0),
        ("openai/gsm8k", r"\boxed{4}", 0.0),
        ("hiyouga/geometry3k", r"\boxed{4}", 0.9),
        ("HuggingFaceH4/MATH-500", r"\boxed{4}", 1.0),
        ("lighteval/MATH", "It is 4", 0.0),
        ("numina_cn_k12", "It is 4", 1.0),
        ("math_dapo", "**Answer:** $4$.", 1.0),
        ("aime2024", "Answer: 5", -1.0),
        ("aime2024", r"\boxed{4}", -1.0),
    ]
    sources, texts, expected = zip(*cases, strict=True)
    truth = [{"style": "rule", "ground_truth": "4"}] * len(cases)
    assert rewards.by_data_source(texts, data_source=sources, reward_model=truth) == list(expected)
    with pytest.raises(UserError, match=r"'taco'.*openai/gsm8k"):
        rewards.by_data_source(["4"], data_source=["taco"], reward_model=truth[:1])


def test_exact_match_keeps_the_spelling():
    texts = [" 007\n", "7", "paris", "Paris", "7"]
    references = ["007", "007", "Paris", ["Lutetia", "Paris"], np.int64(7)]
    assert rewards.exact_match(texts, answer=references) == [1, 0, 0, 1, 1]


def test_format_rewards_look_at_the_form_alone():
    texts = [
        "<think>a</think>b",
        "a</think>b",
        "<think><think>a</think>",
        r"\boxed{x}",
        r"\boxed{}",
        "#### 3",
        "#### a",
    ]
    assert rewards.think_format(texts) == [1, 0, 0, 0, 0, 0, 0]
    assert rewards.boxed_format(texts) == [0, 0, 0, 1, 0, 0, 0]
    assert rewards.gsm8k_format(texts) == [0, 0, 0, 0, 0, 1, 0]
    assert rewards.regex_format(["<a>\n</a>", "x<a></a>"], pattern="^<a>.*</a>") == [1, 0]


def test_the_reference_is_the_answer_then_the_solution_then_the_ground_truth():
    columns = {
        "answer": [0, None, "", float("nan")],
        "solution": ["9", "2", None, None],
        "reward_model": [{"ground_truth": "9"}, {"ground_truth": "9"}, {"ground_truth": 3}, None],
    }
    assert rewards.gsm8k(["0", "2", "3", "4"], **columns) == [1, 1, 1, None]


def test_a_reference_without_a_number_does_not_apply():
    assert score(rewards.gsm8k, "Paris", "Paris") is None


def test_completions_may_be_messages():
    plain = [{"role": "assistant", "content": "It is 4"}]
    in_parts = [{"role": "assistant", "content": [{"type": "text", "text": "It is 4"}]}]
    assert rewards.gsm8k(prompts=["a", "b"], completions=[plain, in_parts], answer=[4, 4]) == [1, 1]


@pytest.mark.parametrize("columns", [{}, {"answer": "42"}, {"answer": [4]}, {"answer": 4}])
def test_references_that_do_not_line_up_are_refused(columns):
    with pytest.raises(UserError, match="answer"):
        rewards.gsm8k(["4", "2"], **columns)


def test_the_public_names_are_the_built_ins_and_import_nothing_slow():
    assert {name: getattr(rewards, name) for name in rewards.__all__} == BUILT_IN
    program = "import sys, truestep.rewards.scorer; print({'torch', 'sympy', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
