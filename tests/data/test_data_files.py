import csv
import datetime
import gzip
import io
import json
import pickle
from contextlib import suppress

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from truestep.data import csv_files, json_files, rowset
from truestep.data.config import DataConfig
from truestep.data.load import load_data
from truestep.data.text_files import find_encoding
from truestep.errors import UserError

PAIRS = [('Janet’s café, "open";\nhow much is €2?', "007"), ("Ten times 100?", "1,000")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=PAIRS, header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **({"lineterminator": "\n"} | dialect)).writerows([header, *rows])
    return text.getvalue()


def workbook(rows, formats=()):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for cell, number_format in dict(formats).items():
        book.active[cell].number_format = number_format
    book.save(file)
    return file.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(name, content, **config):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(load_data(DataConfig(train=str(folder / name), **config), seed=0).train)

    return read


def pairs(rows):
    return [(row.bare_prompt, row.columns["answer"]) for row in rows]


SAVED_FORMS = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(keepends=True)),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "unmarked-utf16.jsonl": JSONL.encode("utf-16-be"),
    "crlf-and-blanks.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": json.dumps({name: {i: row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}),
    "by-column.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "clean.csv": table(),
    "windows.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "titled.csv": "Question\nExported today, 2 rows\n\n" + table([PAIRS[0], ("", ""), (), PAIRS[1]]),
    "titled_and_joined.csv": "Maths, week 3\n" + table(PAIRS[:1]) + "\n" + table(PAIRS[1:]),
    "capitals.csv": table(header=("Question ", "ANSWER")),
    "indexed.csv": table([(i, *pair) for i, pair in enumerate(PAIRS)], ("", "question", "answer")),
    "joined.csv": table(PAIRS[:1]) + "\ufeff" + table(PAIRS[1:]),
    "totalled.csv": table([*PAIRS, ("Total", "1007")]),
    "packed.csv.gz": gzip.compress(table().encode("utf-8-sig")),
    "clean.parquet": parquet(ROWS),
    "titled.xlsx": workbook([["My problems"], [], ["Question", "Answer"], PAIRS[0], [], PAIRS[1]]),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_a_file_gives_the_same_rows_however_it_was_saved(read, name):
    assert pairs(read(name, SAVED_FORMS[name])) == PAIRS


def test_messages_are_the_same_from_every_format_and_lose_the_nulls_that_arrow_adds(read):
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}], "name": "rules"},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "It's?"}]},
    ]
    files = {
        "m.jsonl": json.dumps({"prompt": messages}),
        "string.jsonl": json.dumps({"prompt": json.dumps(messages)}),
        "m.parquet": parquet([{"prompt": messages}]),
        "m.csv": table([[json.dumps(messages), "1"]], ["prompt", "answer"]),
        "pandas.csv": table([[repr(messages), "1"]], ["prompt", "answer"]),
    }
    for name, content in files.items():
        assert [row.prompt for row in read(name, content)] == [messages], name


def test_verl_rows_keep_their_nested_columns_as_plain_values(read):
    columns = {
        "data_source": "openai/gsm8k",
        "reward_model": {"style": "rule", "ground_truth": "072"},
        "extra_info": {"index": 3, "tags": ["a", "b"]},
    }
    (row,) = read("verl.parquet", parquet([{"prompt": [{"role": "user", "content": "Hi"}]} | columns]))
    assert pickle.loads(pickle.dumps(row.columns)) == columns
    assert type(row.columns["extra_info"]["tags"]) is list


def test_a_spreadsheets_numbers_read_as_they_were_typed(read):
    typed = [(7, "000", "007"), (1000, "#,##0", "1,000"), (0.5, "0%", "50%"), (2.5, "0.00", "2.50")]
    typed += [(3.14159, "0.00", "3.14159"), (0.1 + 0.2, "General", "0.3"), (-18, "General", "-18")]
    formats = {f"B{number}": number_format for number, (_, number_format, _) in enumerate(typed, 2)}
    rows = read("numbers.xlsx", workbook([["question", "answer"], *(["q", value] for value, _, _ in typed)], formats))
    assert [row.columns["answer"] for row in rows] == [text for _, _, text in typed]


def test_a_table_of_one_column_keeps_its_commas(read):
    assert [row.bare_prompt for row in read("one.csv", "question\nAdd 1, 2 and 3\n")] == ["Add 1, 2 and 3"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Janet’s ducks"),
        ("cp1252", "Jürgen hat zwölf Äpfel"),
        ("gbk", "一共多少"),
        ("gb18030", "小明有十六个鸡蛋，𠮷田有三个。一共多少个？"),
    ],
)
def test_western_and_chinese_files_are_read_with_a_warning_that_shows_a_line(read, caplog, encoding, text):
    assert pairs(read("page.csv", table([("Fine", "0"), (text, "1")]).encode(encoding)))[1] == (text, "1")
    [warning] = caplog.messages
    assert f"Line 3 has '{text},1'" in warning and "data.encoding" in warning


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Сколько будет"),
        ("cp1250", "Ile było jabłek"),
        ("big5", "一共有多少個"),
        ("shift_jis", r"いくつですか \frac{1}{2}"),
        ("gb2312", "一共多少―"),
    ],
)
def test_a_named_code_page_is_used_exactly_and_only_where_the_file_is_not_unicode(read, encoding, text):
    for saved_as in (encoding, "utf-8", "utf-16"):
        assert pairs(read("page.csv", table([(text, "1")]).encode(saved_as), encoding=encoding)) == [(text, "1")]


def test_the_whole_file_decides_its_encoding(read):
    rows = [("x" * 1000, "0")] * 300 + [("café", "1")]
    for encoding in ("utf-8", "cp1252"):
        assert pairs(read("late.csv", table(rows).encode(encoding))) == rows


@pytest.mark.parametrize("text", ["Plain", "\x1b[32mGreen\x1b[0m", "一共多少", "<meta charset=gbk> 一共多少"])
def test_utf8_gets_no_warning(read, caplog, text):
    assert pairs(read("quiet.csv", table([(text, "1")]))) == [(text, "1")]
    assert caplog.messages == []


MISTAKES = {
    "broken.jsonl": (JSONL + '{"question": "x" "answer": 1}\n' + JSONL, "line 3: this is not valid JSON"),
    "cut.jsonl": (JSONL + '{"question": "x', "line 3: this is not valid JSON"),
    "cut.json": (json.dumps(ROWS)[:-1], "never closed"),
    "twice.jsonl": ('{"question": "x", "answer": 1, "answer": 2}', "line 1: the key 'answer' occurs twice"),
    "half.jsonl": (JSONL + '{"question": "\\ud83d"}', "line 3: .* half of a character"),
    "bytes.jsonl": (JSONL.encode("cp1252") + b'{"question": "\x81 "}', r"line 3: .*neither Unicode.*data\.encoding"),
    "deep.jsonl": ('{"question": "x", "more": ' + "[" * 5000 + "]" * 5000 + "}", "line 1"),
    "strings.json": ('["one", "two"]', r"row 1 \(line 1\): a row must have named columns"),
    "empty.jsonl": ("\n", "there are no rows"),
    "unquoted.csv": (table() + "Twice 500?,1,000\n", "line 5: there are 3 cells"),
    "unclosed.csv": ('question,answer\n"Open,1\nNext,2\n', "line 2: the quotes do not pair up"),
    "footer.csv": (table() + "2 rows exported\n", "line 5: '2 rows exported' is one cell"),
    "twice.csv": ("question,answer,answer\na,1,2\n", "two columns are called 'answer'"),
    "kinds.csv": ("id,kind,query\n1,riddle,a\n2,question,b\n3,riddle,c\n", r"\['id', 'kind', 'query'\].*data\.columns"),
    "kinds.xlsx": (
        workbook([["kind", "query"], ["text", "a"], ["riddle", "b"]]),
        r"\['kind', 'query'\].*data\.columns",
    ),
    "gaps.csv": ("id,kind,query\n1,riddle,\n\n2,question,b\n", r"\['id', 'kind', 'query'\].*is a title"),
    "unnamed.csv": ("task;gold\na;1\n", r"\['task', 'gold'\].*data\.columns"),
    "numpy.csv": (table([["[{'role': 'user', 'content': 'a'}\n {'role': 'user'}]", 1]]), "line 2: column 'question'"),
    "dated.xlsx": (workbook([["question", "answer"], ["q", datetime.datetime(2024, 3, 4)]]), "row 2: .*as text"),
    "cut.xlsx": (SAVED_FORMS["titled.xlsx"][:200], "not a readable .xlsx"),
    "cut.parquet": (parquet(ROWS)[:-20], "damaged"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "damaged"),
    "rows.pkl": (pickle.dumps(ROWS, protocol=4), "is a pickle"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_faulty_file_is_refused_with_the_place_and_the_cause(read, name):
    content, message = MISTAKES[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_missing_file_is_refused_with_its_likely_name(tmp_path):
    (tmp_path / "train.jsonl").write_text(JSONL)
    with pytest.raises(UserError, match=r"data\.train: there is no file .* Did you mean 'train\.jsonl'"):
        load_data(DataConfig(train=str(tmp_path / "trian.jsonl")), 0)


@pytest.mark.parametrize(("name", "module"), [("j.jsonl", json_files), ("c.csv", csv_files), ("p.parquet", rowset)])
def test_a_row_over_the_byte_limit_is_refused(read, monkeypatch, name, module):
    monkeypatch.setattr(module, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(json_files, "_CHUNK", 100)
    rows = [{"question": "short"}, {"question": "long " * 1000}]
    content = {"j": "\n".join(map(json.dumps, rows)), "c": table([[row["question"], 1] for row in rows])}
    with pytest.raises(UserError, match=r"(line|row) [23]: the row is over the limit"):
        read(name, content.get(name[0]) or parquet(rows))


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff\x1a"), max_size=12)
WRITTEN = st.lists(st.tuples(TEXT.map("Q: {}".format), TEXT.filter(bool)), min_size=1, max_size=4)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])


@given(WRITTEN, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), ENCODINGS)
def test_any_table_reads_back_as_it_was_written(read, written, delimiter, newline, encoding):
    content = table(written, delimiter=delimiter, lineterminator=newline).encode(encoding)
    assert pairs(read("any.csv", content)) == written


@given(WRITTEN, st.sampled_from([None, 2]), st.booleans(), st.integers(1, 40), ENCODINGS)
def test_any_json_reads_back_wherever_the_window_ends(read, written, indent, as_list, window, encoding):
    rows = [{"question": question, "answer": answer, "n": [1.5e3, None, True]} for question, answer in written]
    values = [rows] if as_list else rows
    content = "\n".join(json.dumps(value, indent=indent, ensure_ascii=bool(window % 2)) for value in values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK", window)
        assert pairs(read("any.json", content.encode(encoding))) == written


@pytest.mark.parametrize(
    "name", ["clean.jsonl", "list.json", "clean.csv", "unicode.txt", "packed.csv.gz", "clean.parquet"]
)
@given(place=st.floats(0, 1), removed=st.integers(0, 30), inserted=st.binary(max_size=4))
def test_a_damaged_file_gives_rows_or_a_user_error(read, name, place, removed, inserted):
    content = SAVED_FORMS[name] if isinstance(SAVED_FORMS[name], bytes) else SAVED_FORMS[name].encode()
    cut = int(place * len(content))
    with suppress(UserError):
        rows = read(name, content[:cut] + inserted + content[cut + removed :])
        assert rows and all(row.bare_prompt.strip() and name in row.origin for row in rows)


def test_utf16_that_is_taken_for_a_code_page_is_warned_of_though_no_byte_is_over_127(monkeypatch, caplog):
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "cp1252"})
    find_encoding("नमन,".encode("utf-16-le"), "rows.csv")
    assert "Line 1 has '(\\t.\\t(\\t,\\x00'" in caplog.text and "data.encoding" in caplog.text
