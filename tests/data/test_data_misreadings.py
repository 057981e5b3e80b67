"""Files that parse, and yet could be read as something that their author did not mean."""

import datetime
import io
import json
import re
import zipfile

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from truestep.data.config import DataConfig
from truestep.data.load import load_data
from truestep.errors import UserError


def sheet(*rows, header=("question", "answer"), merged=(), formats=(), hidden=(), stored=()):
    """`stored` replaces parts of the XML, to give what other programs than openpyxl write."""
    book, saved, edited = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in (header, *rows):
        book.active.append(row)
    for area in merged:
        book.active.merge_cells(area)
    for cell, number_format in dict(formats).items():
        book.active[cell].number_format = number_format
    for number in hidden:
        book.active.row_dimensions[number].hidden = True
    book.save(saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(edited, "w") as target:
        for part in source.namelist():
            xml = source.read(part).decode().replace("<v></v>", "<v/>").replace("<v />", "<v/>")
            for old, new in dict(stored).items():
                xml = xml.replace(old, new)
            target.writestr(part, xml)
    return edited.getvalue()


def formatted(value, number_format):
    return sheet(("a?", value), formats={"B2": number_format})


@pytest.fixture
def read(tmp_path):
    def read(name, content, **config):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = load_data(DataConfig(train=str(tmp_path / name), **config), seed=0).train
        return [(row.bare_prompt, row.columns.get("answer")) for row in rows]

    return read


A, B = ("a?", "1"), ("b?", "2")
CSV = "question,answer\na?,1\n"
EXAMPLES = [{"question": question, "answer": answer} for question, answer in (A, B)]
NOTED = ("question", "answer", "notes")

# The file; its rows; the warning, if any; and its rows under reading version 1.
CORRECTED = {
    "case.csv": (CSV + "Question,ANSWER\nb?,2\n", [A, B], None, [A, ("Question", "ANSWER"), B]),
    "order.csv": (
        CSV + "answer,question\n2,b?\nquestion,answer\na?,1\n",
        [A, B, A],
        "line 3 (and 1 more): the rows below a new header",
        [A, ("answer", "question"), ("2", "b?"), A],
    ),
    "narrower.csv": (
        "question,notes,answer\na?,easy,1\nquestion,answer\nb?,2\n",
        [A, B],
        "line 3: the rows below a new header",
        [A, ("question", None), ("b?", None)],
    ),
    "wider.xlsx": (
        sheet(A, ("my notes", "question", "answer"), ("easy", *B)),
        [A, B],
        "row 3: the rows below a new header",
        [A, ("my notes", "question"), ("easy", "b?")],
    ),
    "table.md": (
        '| question | answer |\n|---|--:|\n|"a"| 1 |\n',
        [('"a"', "1")],
        None,
        [("---", "--:"), ("a", "1")],
    ),
    "ruled.csv": ("question,answer\n--------,------\na?,1\n", [A], None, [("--------", "------"), A]),
    "stray.tsv": (
        'question\tanswer\n"Twas?\t1\nb?\t2\nFeet in 24"\t2\n',
        [('"Twas?', "1"), B, ('Feet in 24"', "2")],
        "line 2: each line is a row",
        [("Twas?\t1\nb?\t2\nFeet in 24", "2")],
    ),
    "swallowed.tsv": (
        'question\tanswer\nSay "hi"\t"hi"\n',
        [('Say "hi"', '"hi"')],
        "line 2: each line is a row",
        [('Say "hi"', "hi")],
    ),
    "examples.json": (
        json.dumps({"prompt": "Solve these.", "examples": EXAMPLES}),
        [A, B],
        "line 1: the rows are those under 'examples'",
        [("Solve these.", None)],
    ),
    "merged.xlsx": (
        sheet(A, ("b?",), ("c?",), ("d?",), merged=["B2:B4"]),
        [A, ("b?", "1"), ("c?", "1"), ("d?", None)],
        None,
        [A, ("b?", None), ("c?", None), ("d?", None)],
    ),
    "heading.xlsx": (
        sheet(A, ("Chapter 2",), B, merged=["A3:B3"]),
        [A, B],
        "row 3: a row that is one cell",
        [A, ("Chapter 2", None), B],
    ),
    "third.xlsx": (formatted(1 / 3, "# ?/?"), [("a?", "1/3")], None, [("a?", "0.333333333333333")]),
    "improper.xlsx": (formatted(-1.5, r"#\ ??/??"), [("a?", "-3/2")], None, [("a?", "-1.5")]),
    "percent.xlsx": (formatted(0.125, r"0.0\ %"), [("a?", "12.5%")], None, [("a?", "0.125")]),
    "sign.xlsx": (formatted(50, '0"%"'), [("a?", "50%")], None, [("a?", "5000%")]),
}


@pytest.mark.parametrize("name", CORRECTED)
def test_a_file_is_read_as_meant_and_an_older_run_keeps_its_rows_and_is_told(read, caplog, name):
    content, rows, warning, older_rows = CORRECTED[name]
    assert read(name, content) == rows
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])
    caplog.clear()
    assert read(name, content, reading_version=1) == older_rows
    assert "in a new run" in caplog.text


def asked(text):
    return '{"question": "fine", "answer": "1"}\n{"question": "' + text + '", "answer": "1"}\n'


# The file; the message; and its last row under reading version 1.
REFUSED = {
    "latex.jsonl": (asked(r"\frac{1}{2}"), r"line 2: JSON reads the \\f of \\frac .* \\u000c", ("\frac{1}{2}", "1")),
    "many.jsonl": (asked(r"2\times3") * 3, r"line 2 \(also line 4, line 6\): ", ("2\times3", "1")),
    "wrapped.json": (r'{"data": [{"question": "a", "answer": "\beta"}]}', r"row 1: .*\\beta", ("a", "\beta")),
    "nested.jsonl": (
        json.dumps({"prompt": r'[{"role": "user", "content": "\boxed{}"}]'}),
        r"line 1: .*\\boxed",
        ("\boxed{}", None),
    ),
    "formula.xlsx": (
        sheet(A, ("c?", "=2+1"), ("b?", "=1+1")),
        r"row 3 \(also row 4\): column 'answer' holds a formula with no",
        ("b?", None),
    ),
    "zeros.xlsx": (sheet(("b?", "=1+1"), stored={"<v/>": "<v>0</v>"}), "row 2: .*formula with no", ("b?", "0")),
    "error.xlsx": (sheet(("#REF!", "1")), "row 2: column 'question' holds the error #REF!", ("#REF!", "1")),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_lost_value_is_refused_except_in_an_older_run(read, caplog, name):
    content, message, older_row = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}, {message}"):
        read(name, content)
    prompt, answer = read(name, content, reading_version=1)[-1]
    assert (prompt if isinstance(prompt, str) else prompt[0]["content"], answer) == older_row
    assert "A new run refuses this" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("root.jsonl", asked(r"\sqrt{2}"), r'line 2: .*"\\sqrt.*each backslash twice'),
        ("under.jsonl", asked(r"\underline{2}"), "line 2: .*each backslash twice"),
        ("error.xlsx", sheet(("a?", "#DIV/0!")), "row 2: column 'answer' holds the error #DIV/0!. Correct its formula"),
    ],
    ids=["sqrt", "underline", "division"],
)
def test_a_refusal_gives_the_remedy_for_its_own_cause(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_a_date_is_refused_in_a_column_that_is_mapped_to_the_answer(read):
    content, columns = sheet(("a?", datetime.datetime(2024, 3, 4)), header=("question", "Gold")), {"answer": "gold"}
    with pytest.raises(UserError, match=r"row 2: .*column 'Gold' into a date"):
        read("date.xlsx", content, columns=columns)
    assert read("date.xlsx", content, columns=columns, reading_version=1) == [("a?", "2024-03-04")]


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


DOUBTED = {
    "shifted.csv": (
        "question,answer,notes\na?,4,easy\nWhat is 1,000 plus 5?,1005\nb?,6\n",
        "line 4: the rows differ .* Line 3 is split within 'What is 1,000 plus 5",
    ),
    "pushed.csv": ("question,answer,notes\na?,4,\nAdd 1, 2,3,\n", "line 3: the rows differ .* Line 3 is split"),
    "stray.csv": ('question,answer\n"Twas?,1\nb?,2\nFeet in 24",2\n', "line 2: a quote opens a cell"),
    "ragged.tsv": ('question\tanswer\tnotes\n"Twas?\t1\nFeet in 24"\t2\n', "line 2: a quote opens a cell"),
    "needless.tsv": ('question\tanswer\nGreet me\t"Hi"\n', "line 2: the quotes around a cell"),
    "renamed.csv": (CSV + "problem,solution\nb?,2\n", "line 3: this looks like a header"),
    "neq.jsonl": (asked(r"Solve it.\nLet $x\neq 0$.\nGo."), r"line 2, at \\neq: "),
    "meant.jsonl": (asked(r"a\u0009imes"), r"line 2, at \\times: "),
    "nu.jsonl": (asked(r"Light.\nIts frequency \nu is 5."), r"line 2, at \\nu: "),
    "tan.jsonl": (asked(r"Find \\(\tan x\\)."), r"line 2, at \\tan: "),
    "cell.csv": ('prompt,n\n"[{""role"": ""user"", ""content"": ""\\sqrt{\\alpha}""}]",1\n', r"line 2, at \\alpha: "),
    "damaged.parquet": (parquet([{"question": "a"}, {"question": "\frac{1}{2}"}]), r"row 2, at \\frac: "),
    "hidden.xlsx": (sheet(A, B, hidden=[3]), "row 3: a hidden row is read"),
    "header.xlsx": (sheet((*A, "one"), merged=["B1:C1"]), "row 2: of the columns under a merged header"),
    "across.xlsx": (sheet(A, header=NOTED, merged=["B2:C2"]), "row 2: a cell that is merged across"),
    "note.xlsx": (sheet((*A, "=1+1"), header=NOTED), "row 2: column 'notes' holds a formula"),
    "long.xlsx": (sheet(("a?", 1.84467440737095e19)), "row 2: .* may have lost its last digits"),
    "date.xlsx": (sheet((datetime.datetime(2024, 3, 4), "1")), "row 2: .*column 'question' into a date"),
}


@pytest.mark.parametrize("name", DOUBTED)
def test_a_doubt_is_named_with_its_row_and_changes_nothing(read, caplog, name):
    content, pattern = DOUBTED[name]
    rows = read(name, content)
    [warning] = caplog.messages
    assert re.search(f"{name}, {pattern}", warning)
    assert read(name, content, reading_version=1) == rows


def test_latex_in_pythons_plain_strings_is_named(caplog):
    rows = [{"question": "a"}, {"prompt": np.array([{"role": "user", "content": "\vec{x}"}])}, {"question": "\theta"}]
    assert len(load_data(DataConfig(), 0, train_rows=rows).train) == 3
    [warning] = caplog.messages
    assert r"row 2, at \vec (and 1 more)" in warning and "raw string" in warning


PLAIN_TEXT = [
    r"\frac{1}{2} \times \nu \neq \boxed{3}",
    "def f(x):\n\tan = 1\n\top = 2\n\text = '.py'\n\treturn an\neq = Eq(x, 2)\nmid = 3",
    "Substitute \nu = x^2, so\n$$\nu = 4\n$$\nand $x$ is\ne^2, or $y$",
    "He has $5 and \ne. she has $6",
    "echo $HOME\ni=$((i + 1))",
    "Fruit:\n\tan apple\n\to a pear\r\nhow many?",
    "page one\fthe next page\flater\fracing",
    "N\bNA\bAM\bME 10%\b\b\beta 0:01",
    "buildscript {\n\text{\n\t\tv = 1\n\t}\n}",
    json.dumps({"steps": "a\nu = 1", "answer": r"\frac{1}{2}"}),
]

# The file, and its rows.
QUIET = {
    "text.jsonl": (
        "\n".join(json.dumps({"question": text}) for text in PLAIN_TEXT),
        [(text, None) for text in PLAIN_TEXT],
    ),
    "shots.json": (json.dumps({"question": "c?", "answer": "3", "examples": EXAMPLES}), [("c?", "3")]),
    "listed.json": (json.dumps([{"prompt": "c?", "examples": EXAMPLES}]), [("c?", None)]),
    "passages.json": (json.dumps({"question": "c?", "passages": [{"text": "Once"}]}), [("c?", None)]),
    "short.csv": ("question,answer,notes\na?,1\nb?,2\n", [A, B]),
    "words.csv": ("question,answer\nanswer,reply\n-,minus\n-,\n", [("answer", "reply"), ("-", "minus"), ("-", None)]),
    "lines.csv": ('question,answer\n"Hi, Bob\nWell?",1\n', [("Hi, Bob\nWell?", "1")]),
    "careful.csv": ('question,answer\n"x,y\nz",1\n"a\nb",2\n', [("x,y\nz", "1"), ("a\nb", "2")]),
    "code.tsv": ('question\tanswer\na?\t"def f():\n\treturn 1"\n', [("a?", "def f():\n\treturn 1")]),
    "excel.tsv": ('question\tanswer\n"Say ""hi"""\t"1,000"\n', [('Say "hi"', "1,000")]),
    "all.tsv": ('"question"\t"answer"\n"a?"\t"1"\n', [A]),
    "inches.tsv": ('question\tanswer\nFeet in 24"\t2\n', [('Feet in 24"', "2")]),
    "speech.tsv": ('question\tanswer\n"Hi" means?\t1\n', [('"Hi" means?', "1")]),
    "bars.md": ("question | answer\n--- | ---\n\\|-1\\| | 1\n", [("|-1|", "1")]),
    "beyond.xlsx": (sheet((*A, "easy"), (None, None, "see below"), B), [A, B]),
    "tall.xlsx": (sheet(A, (), B, merged=["A2:A3", "B2:B3"]), [A, B]),
    "shared.xlsx": (sheet(A, (None, "2"), merged=["A2:A3"]), [A, ("a?", "2")]),
    "calculated.xlsx": (
        sheet(("a?", "=1-1"), ("b?", "=1+1"), stored={"-1</f><v/>": "-1</f><v>0</v>", "+1</f><v/>": "+1</f><v>2</v>"}),
        [("a?", "0"), B],
    ),
    "zero.xlsx": (sheet(("a?", "=1-1"), stored={"<v/>": "<v>0</v>", 'fullCalcOnLoad="1"': ""}), [("a?", "0")]),
    "blank.xlsx": (sheet(("a?", '=""'), stored={'r="B2"': 'r="B2" t="str"'}), [("a?", None)]),
    "pi.xlsx": (formatted(3.14159265358979, "# ?/?"), [("a?", "3.14159265358979")]),
    "round.xlsx": (sheet(("a?", 1e20)), [("a?", "1" + "0" * 20)]),
}


@pytest.mark.parametrize("name", QUIET)
def test_good_files_are_read_with_no_alarm(read, caplog, name):
    content, rows = QUIET[name]
    assert read(name, content) == rows
    assert caplog.messages == []
