"""What `check` and the start of a run say of the rows' references."""

import pytest
from reward_batches import scorer

from truestep.records import Row


def rows_of(values, column="answer", **others):
    return [Row("Q", {column: value, **others}, f"rows.csv, line {line}") for line, value in enumerate(values, 2)]


@pytest.fixture
def warnings(caplog):
    def check(rows, *rewards):
        caplog.clear()
        with scorer(*rewards, in_process=True) as scoring:
            scoring.check_every_row(iter(rows))
        return [record.getMessage() for record in caplog.records]

    return check


@pytest.mark.parametrize(
    ("reward", "count", "first"),
    [
        ("gsm8k", 4, "line 7, with 'x+1'"),
        ("gsm8k_strict", 5, "line 6, with '2,5'"),
        ("by_data_source", 5, "line 6, with '2,5'"),
        ("math", 3, "line 8"),
        ("geo3k", 3, "line 8"),
        ("exact_match", 1, "line 8"),
    ],
)
def test_every_grader_counts_the_references_that_it_cannot_read(warnings, reward, count, first):
    rows = rows_of(
        [1, "2", "a\n#### 3", ["?", "4"], "2,5", "x+1", "", "n/a", "000 plus 5?"], data_source="openai/gsm8k"
    )
    (warning,) = warnings(rows, reward)
    assert warning.startswith(f"{reward} finds no reference in {count} of 9 rows (the first: rows.csv, {first}).")
    assert warnings(rows[:4], reward) == []


def test_a_number_with_two_readings_is_named_only_among_decimal_commas(warnings):
    (warning,) = warnings(rows_of(["2,5", "7", "1,250", "3.500"]), "gsm8k")
    assert "2 of 4 rows (the first: rows.csv, line 4, with '1,250')" in warning
    assert warnings(rows_of(["2.5", "1,250", "3.500"]), "gsm8k") == []
    assert warnings(rows_of(["2.5", "1,2", "1,250"]), "math") == []


def test_hostile_references_are_never_evaluated(warnings):
    hostile = ["9^{9^{9^{9^9}}}", "1e999999999", *(piece * 30_000 for piece in ("(", "\\boxed{", "$a", "1,", "\\["))]
    assert "in 5 of 7 rows" in warnings(rows_of(hostile), "math")[0]


def test_blanks_in_the_reference_of_a_users_reward_are_counted(warnings):
    def trl(texts, label, hint): ...
    def sole(texts, capital): ...
    def verl(solution_str, ground_truth): ...
    def blind(texts, **columns): ...

    for reward, column in ((trl, "label"), (sole, "capital"), (verl, "answer")):
        (warning,) = warnings(rows_of([0, " ", None, "a"], column, hint=None), reward, blind)
        assert "blank in 2 of 4 rows (the first: rows.csv, line 3)" in warning


def test_a_missing_column_is_left_to_the_error_that_names_it(warnings):
    assert warnings(rows_of(["4"], "other"), "gsm8k", lambda texts, label: []) == []


def test_the_trial_skips_blank_rows_and_shows_what_it_read():
    with scorer("gsm8k", in_process=True) as scoring:
        (line,) = scoring.try_on(rows_of([None] * 4 + ["2,5", "1 234", "n/a", "\N{EN DASH}5"]))
    assert line == "gsm8k: 1, 1, None, 1 on reference answers, which it reads as 2.5; 1234; nothing; -5"


def test_the_trial_says_why_a_strict_grader_gives_bare_answers_nothing():
    with scorer("gsm8k_strict", in_process=True) as scoring:
        (bare,), (marked,) = (scoring.try_on(rows_of([answer])) for answer in ("4", "#### 4"))
    assert bare == "gsm8k_strict: 0 on reference answers, which lack the format that it asks for"
    assert marked == "gsm8k_strict: 1 on reference answers"


def test_the_trial_takes_its_answers_from_the_column_that_the_reward_reads(caplog):
    def same(texts, label):
        return [text == each for text, each in zip(texts, label, strict=True)]

    def never(texts, label):
        return [0] * len(texts)

    with scorer(same, never, in_process=True) as scoring:
        lines = scoring.try_on(rows_of(["spam", "ham"], "label"))
    assert lines == ["same: 1, 1 on the column 'label'", "never: 0, 0 on the column 'label'"]
    assert [record.getMessage().split("'")[1] for record in caplog.records] == ["never"]
