"""What rows mean: the text that the model gets and is trained on, under both reading versions."""

import json
from functools import cache

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from tiny import CHATML, make_tokenizer

from truestep.data.config import DataConfig
from truestep.data.lengths import drop_overlong
from truestep.data.load import load_data, shared_rows
from truestep.data.render import Renderer
from truestep.errors import UserError

KEPT = "data.reading_version is 1"
TURNS = "{% for m in messages %}<{{ m.role }}>BODY<|im_end|>{% endfor %}"
TURNS += "{% if add_generation_prompt %}<assistant>OPENS{% endif %}"
CALLS = "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.port }}){% endfor %}"
TOOLS = "{% for tool in tools or [] %}<tool>{{ tool.function | tojson }}{% endfor %}"


def template(body="{{ m.content }}", opens=""):
    return TURNS.replace("BODY", body).replace("OPENS", opens)


PLAIN = template()
FULL = TOOLS + template("{{ m.content }}" + CALLS, opens="{% if brief %}!{% endif %}")
NO_SYSTEM = template("{{ m.content if m.role != 'system' else '' }}")
ANSWER = "{{ m.content.rpartition('</think>')[2] }}"
OPENS_AND_DROPS = template(ANSWER, opens="<think>")  # as DeepSeek-R1's
KEEPS_THE_LAST = template(  # as Qwen3's
    "{% if loop.last and m.role == 'assistant' %}<think>"
    "{{ m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '') }}</think>{% endif %}"
    + ANSWER
)
TOOL = {"name": "tide", "description": "Times."}
LISTED = f"<tool>{json.dumps(TOOL)}"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def said(*turns):
    return [{"from": speaker, "value": value} for speaker, value in zip(turns[::2], turns[1::2], strict=True)]


tokenizer_with = cache(make_tokenizer)


def shown(rows, chat=PLAIN, kind="demonstration", adds_bos=False, **config):
    """The first row's sequence, with each trained run in brackets and `|` for the end token."""
    data = DataConfig(**config)
    renderer = Renderer(tokenizer_with(chat, adds_bos), data, "it takes no images")
    row, decode = load_data(data, 0, [rows] if isinstance(rows, dict) else rows).train[0], renderer.tokenizer.decode
    if kind == "prompt":
        text = decode(renderer.prompt(row).ids)
    else:
        reply = renderer.replies(row, kind)[0]
        tokens = (
            f"⟦{decode(id)}⟧" if trained else decode(id) for id, trained in zip(reply.ids, reply.trained, strict=True)
        )
        text = decode(reply.prompt.ids) + "".join(tokens).replace("⟧⟦", "")
    renderer.report()
    return text.replace("<|im_end|>", "|")


ALPACA = {"instruction": "Shout.", "input": "hi", "output": "HI"}
SHOUT = "<user>Shout.\n\nhi|<assistant>"
Q = "<user>Q|<assistant>"


@pytest.mark.parametrize(
    ("row", "config", "prompt", "reply"),
    [
        (ALPACA, {}, SHOUT, "HI"),
        (ALPACA | {"input": ""}, {}, "<user>Shout.|<assistant>", "HI"),
        ({"Instruction": "Shout.", "Context": "hi", "Response": "HI"}, {}, SHOUT, "HI"),
        ({"input": "Q", "output": "A"}, {}, Q, "A"),
        (ALPACA | {"system": "S", "history": [["a", "b"]]}, {}, f"<system>S|<user>a|<assistant>b|{SHOUT}", "HI"),
        (ALPACA, {"columns": {"prompt": "instruction", "completion": "input"}}, "<user>Shout.|<assistant>", "hi"),
        ({"conversations": said("system", "S", "human", "Q", "gpt", "A")}, {}, f"<system>S|{Q}", "A"),
        ({"talk": json.dumps(said("human", "Q", "gpt", "A"))}, {"columns": {"messages": "talk"}}, Q, "A"),
        ({"question": "Q", "system": None, "tools": "[]", "answer": "A"}, {"system": "S"}, f"<system>S|{Q}", "A"),
        ({"prompt": "Q", "completion": {"a": [1, None]}}, {}, Q, '{"a": [1, null]}'),
        ({"prompt": "Q", "completion": [{"role": "chef"}]}, {}, Q, '[{"role": "chef"}]'),
        ({"prompt": "Q", "completion": False}, {}, Q, "false"),
        ({"text": "Q", "output": "A"}, {"prompt": "{text}"}, Q, "A"),
    ],
)
def test_a_shape_gives_its_reply_to_train_and_its_prompt_alone_to_sample_from(row, config, prompt, reply, caplog):
    assert shown(row, **config) == f"{prompt}⟦{reply}|⟧"
    assert shown(row, kind="prompt", **config) == prompt
    assert not caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": said("human", "Q"), "chosen": said("gpt", "A")[0], "rejected": said("gpt", "B")[0]},
        {"instruction": "Q", "chosen": "A", "rejected": "B"},
    ],
)
def test_preferences_follow_alpacas_and_sharegpts_prompts(row):
    assert shown(row, kind="preference") == f"{Q}⟦A|⟧"


CALLING = said(
    "human", "Q", "function_call", '{"name": "tide", "arguments": {"port": "X"}}', "observation", "6", "gpt", "A"
)
OPENAI_CALL = assistant("", tool_calls=[{"function": {"name": "tide", "arguments": '{"port": "X"}'}}])


def test_tool_calls_are_trained_and_their_results_are_not():
    expected = f"{LISTED}{Q}⟦tide(X)|⟧<tool>6|<assistant>⟦A|⟧"
    assert shown({"conversations": CALLING, "tools": json.dumps([TOOL])}, FULL) == expected
    assert shown({"messages": [user("Q"), OPENAI_CALL]}, FULL) == f"{Q}⟦tide(X)|⟧"
    takes_text = template("{{ m.content }}" + CALLS.replace("arguments.port", "arguments + ''"))  # as DeepSeek-V3's
    assert shown({"conversations": CALLING[:2]}, takes_text) == Q + '⟦tide({"port": "X"})|⟧'


THINKS_TWICE = {"messages": [user("Q"), assistant("<think>a</think>A"), user("Q"), assistant("<think>b</think>B")]}
WEIGHTED = [user("Q"), assistant("A", weight=0), user("Q"), assistant("B", weight=1.0)]
AFTER_A_CALL = {"prompt": [user("Q"), OPENAI_CALL, {"role": "tool", "content": "6"}]}
QA = {"prompt": "Q", "completion": "A"}


@pytest.mark.parametrize(
    ("row", "options", "then", "now"),
    [
        (
            ALPACA,
            {"columns": {"question": "instruction", "completion": "output"}},
            "<user>Shout.|<assistant>⟦HI|⟧",
            f"{SHOUT}⟦HI|⟧",
        ),
        (ALPACA | {"text": "Shout. hi HI"}, {}, "S⟦hout. hi HI|⟧", f"{SHOUT}⟦HI|⟧"),
        (QA | {"System": "Own"}, {"system": "S"}, f"<system>S|{Q}⟦A|⟧", f"<system>Own|{Q}⟦A|⟧"),
        (QA | {"system": "S"}, {"chat": None}, "Q⟦A|⟧", "S\n\nQ⟦A|⟧"),
        (QA | {"tools": [{"type": "function", "function": TOOL}]}, {"chat": FULL}, f"{Q}⟦A|⟧", f"{LISTED}{Q}⟦A|⟧"),
        (
            QA | {"chat_template_kwargs": '{"brief": true}'},
            {"chat": FULL, "kind": "prompt", "template_kwargs": {"brief": False}},
            Q,
            f"{Q}!",
        ),
        (
            {"prompt": "<user>Q<|im_end|><assistant><think>", "completion": "<think>A<|im_end|>"},
            {},
            f"<user>{Q}<think>|<assistant>⟦<think>A||⟧",
            f"{Q}<think>⟦A|⟧",
        ),
        *(
            (
                {"prompt": f"{bos}<user>Q<|im_end|><assistant>"},
                {"chat": "{{ bos_token }}" + PLAIN, "adds_bos": True, "kind": "prompt"},
                f"<|bos|><user>{bos}{Q}|<assistant>",
                f"<|bos|>{Q}",
            )
            for bos in ("", "<|bos|>")
        ),
        (
            THINKS_TWICE,
            {"chat": KEEPS_THE_LAST},
            f"{Q}⟦A|⟧{Q}⟦<think>b</think>B|⟧",
            f"{Q}⟦<think>a</think>A|⟧{Q}⟦<think>b</think>B|⟧",
        ),
        ({"messages": WEIGHTED}, {}, f"{Q}⟦A|⟧{Q}⟦B|⟧", f"{Q}A|{Q}⟦B|⟧"),
        (
            {"messages": [*WEIGHTED[2:], *WEIGHTED, user("Q"), assistant("C", loss=False)]},
            {"system": "S"},
            f"<system>S|{Q}⟦B|⟧{Q}⟦A|⟧{Q}⟦B|⟧{Q}⟦C|⟧",
            f"<system>S|{Q}⟦B|⟧{Q}A|{Q}⟦B|⟧",
        ),
        (
            AFTER_A_CALL,
            {"chat": FULL, "kind": "prompt"},
            f"{Q}tide()|<tool>6|<assistant>",
            f"{Q}tide(X)|<tool>6|<assistant>",
        ),
        (QA | {"completion": "<think>a</think>A"}, {"chat": template(ANSWER)}, f"{Q}⟦A|⟧", f"{Q}⟦<think>a</think>A|⟧"),
        (QA | {"completion": [assistant("A", thinking="a")]}, {}, f"{Q}⟦A|⟧", f"{Q}⟦<think>\na\n</think>\n\nA|⟧"),
    ],
)
def test_a_new_run_reads_the_row_rightly_and_an_old_one_as_it_did_with_a_word(row, options, then, now, caplog):
    assert shown(row, **options) == now
    assert KEPT not in caplog.text
    assert shown(row, reading_version=1, **options) == then
    assert "row 1: in a new run" in caplog.text


def test_columns_for_the_template_leave_the_fingerprint_as_it_was():
    rows = [QA | {"System": "S", "tools": json.dumps([TOOL])}, {"text": "Once", "input": "web"}]
    then, now = (load_data(DataConfig(reading_version=version), 0, rows).fingerprints for version in (1, 2))
    assert then == now


@pytest.mark.parametrize(
    ("chat", "reply", "expected"),
    [
        (OPENS_AND_DROPS, assistant("<think>a</think>A"), "<think>⟦a</think>A|⟧"),
        (OPENS_AND_DROPS, assistant("a</think>A"), "<think>⟦a</think>A|⟧"),
        (OPENS_AND_DROPS, assistant("A", reasoning_content="a"), "<think>⟦\na\n</think>\n\nA|⟧"),
        (KEEPS_THE_LAST, assistant("A", thinking="a"), "⟦<think>a</think>A|⟧"),
    ],
)
def test_reasoning_is_trained_as_the_model_would_write_it(chat, reply, expected, caplog):
    assert shown({"messages": [user("Q"), reply]}, chat) == Q + expected
    assert not caplog.text


@pytest.mark.parametrize(
    ("row", "options", "warning"),
    [
        (QA | {"system": "Be brief."}, {"chat": NO_SYSTEM}, "ignores the system message"),
        (QA | {"system": "Be brief."}, {"chat": template("{{ m.content | replace('brief', 'short') }}")}, None),
        (QA | {"tools": [TOOL]}, {}, "ignores the row's tools"),
        (QA | {"tools": [TOOL]}, {"chat_template": False}, "tools column is left out"),
        (QA | {"tools": "hammer, saw"}, {}, "'tools' is not a list of JSON schemas"),
        (QA | {"chat_template_kwargs": {"brief": False}}, {}, "'brief' of chat_template_kwargs is never used"),
        (QA | {"prompt": [{"role": "system", "content": "a"}, user("Q")], "system": "b"}, {}, "column is left out"),
        (QA | {"prompt": "<|start|>user Q"}, {}, "data.chat_template=false"),
        (QA | {"prompt": "<p>What is <|im_start|> for?"}, {"chat": CHATML}, None),
        (QA, {"chat": OPENS_AND_DROPS}, "the reply has none"),
        (THINKS_TWICE, {"chat": OPENS_AND_DROPS}, "later turns see reasoning"),
        (AFTER_A_CALL, {"kind": "prompt"}, "truestep writes them as Python"),
        ({"messages": [user("Q"), assistant("A", weight=0.5)]}, {}, "neither 0 nor 1"),
        (QA | {"hint": None}, {"prompt": "{prompt}{hint}"}, "column 'hint' is empty"),
    ],
)
def test_what_does_not_reach_the_model_is_named_once(row, options, warning, caplog):
    shown(row, **options)
    assert [warning in text and "row 1: " in text for text in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (
            {"conversations": CALLING},
            {"chat": template("{{ tools }}{{ m.content }}")},
            "leaves out the assistant's call",
        ),
        (QA | {"completion": "A B"}, {"chat": template("{{ m.content.split()[0] }}")}, "leaves out a part of"),
        (THINKS_TWICE, {"chat": template(ANSWER, opens="<think></think>")}, "enable_thinking"),
        ({"conversations": said("human", "Q", "bard", "A")}, {}, "message 2 has the role 'bard'"),
        ({"messages": WEIGHTED[:2]}, {}, "every assistant turn is marked"),
        ({"conversations": "Hello"}, {}, "column 'conversations' is 'Hello'. Give a list"),
        ({"input": None, "output": "A"}, {}, "column 'input' is empty"),
        (QA, {"prompt": "{image} {prompt}"}, "Write <image>"),
        (ALPACA | {"history": ["a"]}, {}, "column 'history'"),
        (QA | {"chat_template_kwargs": {"tokenize": True}}, {}, "'tokenize', which is no variable"),
        ({"question": "Q", "answer": ["a", "b"]}, {}, "several right answers"),
        ({"language": "x"}, {"prompt": "To {langauge}"}, "Did you mean 'language'"),
        (QA, {"chat": "{% for %}"}, "not valid Jinja"),
    ],
)
def test_what_cannot_be_meant_is_refused_by_row(row, options, message):
    with pytest.raises(UserError, match=f"^the training rows, row 1: (?!the training).*{message}"):
        shown(row, **options)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("To {Target language}: {text}", "To French: {answer} \\1"),
        ("{target_language} {nums}", "French [3, 8]"),
        (r'{nums} \boxed{} \boxed{answer} \frac{a}{b} x^{2} {"a": {"b": {answer}}}', None),
        (r"\boxed{{{answer}}} {{text}} {{}}", r"\boxed{7} {text} {}"),
    ],
)
def test_a_prompt_template_fills_in_columns_and_leaves_other_braces(prompt, expected):
    expected = expected or r'[3, 8] \boxed{} \boxed{answer} \frac{a}{b} x^{2} {"a": {"b": 7}}'
    row = {"Target language": "French", "text": "{answer} \\1", "nums": [3, 8], "answer": 7}
    assert shown(row, kind="prompt", prompt=prompt) == f"<user>{expected}|<assistant>"


@pytest.mark.parametrize(("prompt", "is_named"), [(r"{a}\n\nGo.", True), (r"{a}\neq 0", False), ("{a}\n{a}", False)])
def test_a_line_break_that_stayed_two_characters_is_named(prompt, is_named, caplog):
    shown({"a": "Q"}, kind="prompt", prompt=prompt)
    assert ("two characters" in caplog.text) == is_named


@pytest.mark.parametrize(
    ("content", "config"),
    [
        ("Instruction,\nInstruction,Input,Output\nShout.,hi,HI\n", {}),
        ("To do,On what,completion\nShout.,hi,HI\n", {"prompt": "{to do}\n\n{On what}"}),
    ],
)
def test_a_tables_header_is_found_by_these_columns(tmp_path, content, config):
    (tmp_path / "rows.csv").write_text(content)
    assert shown(None, train=str(tmp_path / "rows.csv"), **config) == f"{SHOUT}⟦HI|⟧"


def test_the_null_keys_that_parquet_adds_to_a_reply_are_not_trained(tmp_path):
    rows = [{"prompt": "Q", "completion": reply} for reply in ({"a": 1}, {"b": 2})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows")
    assert shown(None, train=str(tmp_path / "rows")) == f'{Q}⟦{{"a": 1}}|⟧'


def split(prompts, **config):
    rows = [{"question": prompt, "number": number} for number, prompt in enumerate(prompts)]
    data = load_data(DataConfig(eval=0.25, **config), 3, rows)
    train, held = ([row.columns["number"] for row in rows] for rows in (data.train, data.eval["eval"]))
    assert sorted(train + held) == list(range(len(prompts)))
    return held, shared_rows(data)


def test_a_held_out_fraction_takes_whole_prompts_each_once_before_any_copy():
    prompts = sorted("abcdefgh" * 5)
    held, shared = split(prompts)
    assert (len(held), shared, len({prompts[number] for number in held[:2]})) == (10, 0, 2)
    held, shared = split("a" * 30 + "bcdefghijk")
    assert (sorted(held), shared) == (list(range(30, 40)), 0)


def test_a_prompt_with_far_more_copies_than_the_fraction_is_named(caplog):
    rows = [{"question": prompt} for prompt in "ab" * 50]
    assert len(load_data(DataConfig(eval=0.05), 0, rows).eval["eval"]) == 50
    assert "50 of 100 rows are held out" in caplog.text


def test_the_split_is_as_released_without_copies_with_one_prompt_and_in_an_old_run(caplog):
    released = np.random.RandomState(np.random.MT19937((3, 0, 1))).permutation(40)[:10].tolist()
    assert split(list(map(str, range(40))))[0] == split("a" * 40)[0] == released
    assert not caplog.text
    assert split("abcdefgh" * 5, reading_version=1)[0] == released
    assert "in a new run, a prompt is held out with all its copies" in caplog.text


def test_a_huge_row_is_dropped_untokenized_and_a_long_one_that_fits_is_kept(monkeypatch, caplog):
    tokenizer = make_tokenizer(PLAIN)
    tokenizer.add_tokens(["y" * 1000])
    renderer, sizes = Renderer(tokenizer, DataConfig(), "it takes no images"), []
    encode = renderer._encode
    monkeypatch.setattr(renderer, "_encode", lambda texts: sizes.extend(map(len, texts)) or encode(texts))
    rows = load_data(DataConfig(), 0, [{"prompt": "x" * 2**21}, {"prompt": "y" * 200_000}]).train
    fits = len("<user>|<assistant>") + 200
    kept, lengths = drop_overlong(rows, renderer, 2000, "prompt")
    assert ([row.prompt[0] for row in kept], lengths.longest_kept) == (["y"], fits)
    assert lengths.longest == pytest.approx(2**21, rel=0.01) and "to about" in caplog.text
    assert sum(sizes) < 2**19
    assert len(drop_overlong(rows, renderer, fits, "prompt")[0]) == 1
