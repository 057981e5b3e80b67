"""Hydra's command line. The expected values are those that Hydra 1.3's own parser gives."""

import pytest

from truestep.compat.verl.hydra import read_value, read_words
from truestep.errors import UserError

VALUES = [
    *[("1e-6", 1e-6), ("1_000", 1000), ("-1", -1), ("1.", 1.0), (".5", 0.5), ("2E3", 2000.0)],
    *[("007", "007"), ("0.5_2.0", "0.5_2.0"), ("1.2.3", "1.2.3")],
    *[("True", True), ("FALSE", False), ("Null", None), ("None", "None"), ("no", "no"), ("", "")],
    *[("'1'", "1"), ('"a, b"', "a, b"), (r"'it\'s'", "it's"), (r"'\boxed{}'", r"\boxed{}"), (r"'a\\'", "a\\")],
    *[("a b", "a b"), (r"a\,b\[\=", "a,b[="), ("hdfs://a/b", "hdfs://a/b"), ("${a.b}/c", "${a.b}/c")],
    *[("['a b', \"c\" , d]", ["a b", "c", "d"]), ("[]", []), ("[[1,2],[null]]", [[1, 2], [None]])],
    *[("{a:1,b.c:{d:[x]}}", {"a": 1, "b.c": {"d": ["x"]}}), ("{a: b:c}", {"a": "b:c"}), (r"{a\{*\}:{}}", {"a{*}": {}})],
]


@pytest.mark.parametrize(("text", "value"), VALUES)
def test_values_are_read_as_hydra_reads_them(text, value):
    assert repr(read_value(text)) == repr(value)


@pytest.mark.parametrize("text", ["/home/josé/x", "x=y", "run#1", "~/数据/a.parquet", "100%41", "caf\udce9"])
def test_text_that_hydra_wants_quoted_is_read_without_quotes_too(text):
    assert read_value(text) == read_value(f"'{text}'") == text
    assert read_value(f"{{{text}:[{text},1]}}") == {text: [text, 1]}


def test_the_last_word_wins_and_mappings_merge():
    given = read_words(["a.b=1", "+a.c=2", "++a.b=3", "a={d:{e:4}}", "-cn", "x", "--config-path=y", "f.g=1", "f=null"])
    assert given == {"a.b": 3, "a.c": 2, "a.d.e": 4, "--config-name": "x", "--config-path": "y", "f": None}


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("a=1,2", "sweep"),
        ("a=range(1,3)", "cannot be read"),
        ("a=['x',", "Close each bracket"),
        ("a='x", "cannot be read"),
        ("a={'b':1}", "no quotes around the names"),
        pytest.param("a=" + "[" * 1000 + "]" * 1000, "nested", id="deep"),
        ("~a.b", "cannot be deleted"),
        ("--multirun", "--multirun is not supported"),
        ("b.parquet']", "is not key=value"),
        ("a..b=1", "is not key=value"),
    ],
)
def test_what_cannot_be_read_is_named(word, message):
    with pytest.raises(UserError, match=message):
        read_words([word])


@pytest.mark.parametrize(
    ("text", "value"),
    [("['a',\n 'b']", ["a", "b"]), ("[a, ]", ["a"]), ("{a:1,\n}", {"a": 1}), ("['x,]\ny']", ["x,]\ny"])],
)
def test_a_line_break_between_items_and_a_comma_after_the_last_are_let_through(text, value):
    assert read_value(text) == value
