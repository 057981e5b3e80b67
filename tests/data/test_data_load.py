import json
import re
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor

from truestep.data.config import DataConfig
from truestep.data.images import open_image
from truestep.data.load import load_data, shared_rows
from truestep.data.order import DataIterator
from truestep.errors import UserError
from truestep.recipes.load import load_recipe

USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


def numbered(count):
    return [{"question": f"q{number}", "answer": str(number)} for number in range(count)]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def one(record, **config):
    return load_data(DataConfig(**config), 0, [record]).train[0]


def answers(rows):
    return [row.columns["answer"] for row in rows]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "Hi"}, "Hi"),
        ({"prompt": [USER]}, [USER]),
        ({"prompt": np.array([USER])}, [USER]),
        ({"question": "Hi"}, [USER]),
        ({"prompt": None, "problem": "Hi"}, [USER]),
        ({"messages": [USER, ASSISTANT, USER, ASSISTANT]}, [USER, ASSISTANT, USER]),
        ({"chosen": [USER, ASSISTANT], "rejected": [USER, ASSISTANT | {"content": "No"}]}, [USER]),
    ],
)
def test_each_row_shape_gives_the_prompt_that_trl_rewards_expect(record, prompt):
    assert one(record).prompt == prompt


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"task": "Hi"}, r"none of the columns \['task'\]"),
        ({"prompt": " "}, "column 'prompt' is empty"),
        ({"prompt": ["Hi"]}, "column 'prompt' is"),
        ({"prompt": [USER, {"role": "guest", "content": "x"}]}, "message 2 has the role 'guest'"),
        ({"prompt": [{"role": "user", "content": [{"type": "video"}]}]}, "Only text and images"),
        ({"chosen": "a"}, "column 'rejected' is missing"),
        ({"chosen": [USER, ASSISTANT], "rejected": [{"text": "No"}]}, "not of the same kind"),
        ({"prompt": "Hi", "image": "absent.png"}, "no image file absent.png"),
        ({"prompt": "Hi", "image": "https://example.invalid/a.png"}, "web address"),
    ],
)
def test_a_row_of_the_wrong_shape_is_refused_at_load(record, message):
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        load_data(DataConfig(), 0, [{"prompt": "fine"}, record])


NAMES = st.sampled_from(["prompt", "Question", "messages", "chosen", "rejected", "text", "images", "extra_info"])
KEYS = st.sampled_from(["role", "content", "type", "text", "image", "bytes"])
LEAVES = st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.sampled_from([USER, ASSISTANT, "user", "{"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=5)


@given(st.dictionaries(NAMES, VALUES, max_size=3))
def test_any_record_gives_a_row_or_an_error_that_names_it(record):
    try:
        prompt = one(record).prompt
    except UserError as error:
        assert "row 1: " in str(error)
    else:
        assert isinstance(prompt, str) or all({"role", "content"} <= message.keys() for message in prompt)


def test_a_renamed_column_keeps_both_names_and_wins_over_a_prompt_column():
    row = one({"Task": "Hi", "gold": "007", "prompt": "unused"}, columns={"question": "task", "answer": "gold"})
    assert row.prompt == [USER]
    assert row.columns == {"Task": "Hi", "question": "Hi", "gold": "007", "answer": "007"}


def test_a_misspelt_rename_is_refused_even_if_our_name_exists():
    with pytest.raises(UserError, match=r"data\.columns\.answer: .*'soluton'.*Did you mean 'solution'"):
        one({"question": "Hi", "answer": "long", "solution": "7"}, columns={"answer": "soluton"})


def test_a_list_of_files_is_joined_and_sets_keep_their_names(tmp_path):
    first, second = write(tmp_path / "a.jsonl", numbered(3)), write(tmp_path / "b.jsonl", numbered(5)[2:])
    data = load_data(DataConfig(train=[first, second], eval={"b": second, "sums": {"task": "arithmetic"}}), 0)
    assert answers(data.train) == list("012234")
    assert data.train[-1].origin == f"{second}, line 3"
    assert answers(data.train.select([5, 0, 1]).select([0, 2])) == ["4", "1"]
    assert {name: len(rows) for name, rows in data.eval.items()} == {"b": 3, "sums": 192}
    assert shared_rows(data) == 3


def test_a_misspelt_key_of_a_hub_source_is_not_taken_for_a_named_set():
    with pytest.raises(UserError, match=r"data\.eval\.split"):
        load_recipe({"data": {"eval": {"hub": "owner/name", "splt": "test"}}})


def test_a_held_out_fraction_is_never_trained_on_and_is_the_same_for_eval_alone():
    config = DataConfig(eval=0.2)
    data = load_data(config, 1, numbered(50))
    held_out = answers(data.eval["eval"])
    assert len(held_out) == 10
    assert sorted(answers(data.train) + held_out) == sorted(map(str, range(50)))
    assert answers(load_data(config, 1, numbered(50), need_train=False).eval["eval"]) == held_out


def test_evaluation_alone_does_not_read_the_training_file():
    data = load_data(DataConfig(train="absent.jsonl"), 0, eval_rows=numbered(2), need_train=False)
    assert (len(data.train), len(data.eval["eval"])) == (0, 2)


def test_the_fingerprint_follows_the_content_of_rows_and_images_and_not_their_place(tmp_path):
    def fingerprint(folder, rows, colour="red"):
        path = write(tmp_path / folder / "rows.jsonl", [row | {"image": "a.bmp"} for row in rows])
        Image.new("RGB", (4, 4), colour).save(tmp_path / folder / "a.bmp")
        return load_data(DataConfig(train=path), 0).fingerprints["data.train"]

    rows = numbered(3)
    original = fingerprint("original", rows)
    assert fingerprint("moved", rows) == original
    changes = [rows[:2], rows[::-1], [*rows[:2], rows[2] | {"answer": "9"}]]
    assert original not in [fingerprint("recoloured", rows, "blue"), *(fingerprint("edited", rows) for rows in changes)]


def test_rows_count_as_shared_only_if_their_images_are_too():
    red, blue = (Image.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    evaluation = [{"prompt": [USER], "image": red}, {"prompt": "Hi", "image": blue}, {"prompt": "Hi"}]
    assert shared_rows(load_data(DataConfig(), 0, [{"question": "Hi", "image": red}], evaluation)) == 1


def test_a_data_set_loads_from_memory_and_through_the_hub_reader(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    images = [[Image.new("RGB", (3, 2), "red")], []]
    features = datasets.Features({"problem": datasets.Value("string"), "pictures": datasets.List(datasets.Image())})
    dataset = datasets.Dataset.from_dict({"problem": ["a", "b"], "pictures": images}, features)
    dataset.to_parquet(tmp_path / "set" / "test.parquet")
    config = DataConfig(eval={"hub": str(tmp_path / "set"), "split": "test"}, columns={"images": "pictures"})
    data = load_data(config, 0, dataset.select([1, 0]))
    assert [row.columns for row in data.train] == [{"problem": "b"}, {"problem": "a"}]
    assert [len(row.images) for row in data.eval["eval"]] == [1, 0]
    assert open_image(data.train[1].images[0]).tobytes() == images[0][0].tobytes()
    with pytest.raises(UserError, match=r"data\.train: .*cannot be loaded"):
        load_data(DataConfig(train={"hub": str(tmp_path / "set"), "split": "absent"}), 0)


def test_rows_are_not_kept_in_memory():
    tracemalloc.start()
    data = load_data(DataConfig(), 0, ({"question": f"{number:2000}"} for number in range(2000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data.train) == 2000
    assert peak < 2000 * 2000 / 5


def test_loading_imports_no_slow_library():
    program = "import sys, truestep.data.load; print(sorted({'torch', 'transformers', 'datasets'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_arithmetic_is_right_and_holds_out_whole_problems_whatever_the_seed():
    def problems(rows):
        found = set()
        for row in rows:
            left, sign, right = re.fullmatch(r"What is (\d+) ([+-]) (\d+)\?", row.columns["question"]).groups()
            assert row.columns["answer"] == str(int(left) + int(sign + right))
            assert int(row.columns["answer"]) >= 0 and max(int(left), int(right)) <= 30
            found.add((sign, *sorted([left, right])))
        return found

    config = DataConfig(train={"task": "arithmetic"}, eval={"task": "arithmetic"})
    data = load_data(config, 0)
    assert len({row.columns["question"] for row in data.eval["eval"]}) == 192
    assert not problems(data.train) & problems(data.eval["eval"])
    assert load_data(config, 5).fingerprints == data.fingerprints


def test_the_shapes_task_draws_what_its_answers_say():
    data = load_data(DataConfig(train={"task": "shapes"}, eval={"task": "shapes"}), 0)
    assert (len(data.train), len(data.eval["eval"]), shared_rows(data)) == (2000, 300, 0)
    for row in data.eval["eval"][:24]:
        question, image = row.columns["question"], open_image(row.images[0])
        colours = {colour for _, colour in image.getcolors()} - {(255, 255, 255)}
        if question.startswith("How many"):
            assert row.columns["answer"] == str(len(colours))
        elif question.startswith("What"):
            words = {question.rstrip("?").split()[4], row.columns["answer"]}
            (colour,) = words & ImageColor.colormap.keys()
            inked = (np.asarray(image) == ImageColor.getrgb(colour)).all(axis=2)
            filled = inked.sum() / (inked.any(axis=0).sum() * inked.any(axis=1).sum())
            share_of_box = {"square": 1, "circle": np.pi / 4, "triangle": 0.5}[(words - {colour}).pop()]
            assert filled == pytest.approx(share_of_box, abs=0.05)


def row_indices(count, start, size, seed, shuffle):
    return DataIterator(range(count), seed, shuffle, start).take(size)


@given(st.integers(1, 12), st.integers(1, 9), st.integers(0, 2**70), st.booleans())
def test_steps_join_into_whole_epochs_wherever_a_run_resumes(count, size, seed, shuffle):
    unbroken = row_indices(count, 0, 3 * count + size, seed, shuffle)
    for start in reversed(range(3 * count)):
        assert row_indices(count, start, size, seed, shuffle) == unbroken[start : start + size]
    for epoch in range(3):
        assert Counter(unbroken[epoch * count : (epoch + 1) * count]) == Counter(range(count))


def test_each_epoch_and_seed_has_its_own_order_unless_shuffling_is_off():
    assert len({tuple(row_indices(20, start, 20, seed, True)) for start in (0, 20) for seed in (0, 1)}) == 4
    assert row_indices(3, 2, 5, 7, False) == [2, 0, 1, 2, 0]


def test_pairs_that_spell_out_one_prompt_are_held_out_together():
    rows = [
        {"chosen": f"Human: What is {n}? Assistant: {good}", "rejected": f"Human: What is {n}? Assistant: Pass"}
        for n in range(8)
        for good in ("Yes", "No", "Maybe")
    ]
    data = load_data(DataConfig(eval=0.25), 0, rows)
    trained, held = ({row.columns["rejected"] for row in part} for part in (data.train, data.eval["eval"]))
    assert len(held) == 2 and trained.isdisjoint(held)
