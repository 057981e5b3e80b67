"""What a recipe's plan makes of its columns and its chat template."""

import shutil
from contextlib import nullcontext

import pytest
import toy
import transformers
from tiny_vision import picture, save_vision_model

import truestep
from truestep.data.config import DataConfig
from truestep.data.load import load_data
from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.models.config import PretrainedConfig
from truestep.recipes.load import load_recipe
from truestep.rewards.scorer import Scorer
from truestep.training.checks.plan import plan_data
from truestep.training.checks.renderers import Renderers
from truestep.training.checks.unused import check_mapped_are_used, check_replies_are_meant, warn_of_unused

OWN = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
OWN += "{{ 'assistant: ' * add_generation_prompt }}"
LABELLED, QA = {"text": "Fine film.", "label": "good"}, {"question": "Q", "answer": "A"}
AVOIDED = {"prompt": "Q", "completion": "A", "label": False}
SFT = {"algorithm": {"name": "sft"}}


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return transformers.AutoTokenizer.from_pretrained(tiny_llama)


def check(tokenizer, row, data, sections):
    recipe = load_recipe({"data": data, **sections})
    rows, renderer = load_data(recipe.data, 0, [row]).train, Renderer(tokenizer, recipe.data, "it takes no images")
    renderer.measure(list(rows), recipe.algorithm.row_kind)
    check_replies_are_meant(recipe, rows)
    warn_of_unused(recipe, Renderers(renderer, {}, {}, None), list(rows))
    check_mapped_are_used(recipe, [rows])


@pytest.mark.parametrize(
    ("row", "columns", "sections", "message"),
    [
        (LABELLED, {"completion": "label"}, SFT, "row 1: .*{prompt: text, completion: label}"),
        (LABELLED, {"prompt": "text"}, SFT, "'label' would go unused"),
        ({"text": "Is 5 odd?", "answer": 5}, {}, SFT, "'answer' would go unused"),
        (AVOIDED, {}, SFT, "'label' is false.*{label: label}"),
        (AVOIDED | {"label": "FALSE"}, {}, SFT, "'label' is false"),
        ({"prompt": "Q", "text": "A"}, {}, SFT, "{prompt: prompt, completion: text}"),
        ({"prompt": "Q", "completion": "A", "gold": "B"}, {"answer": "gold"}, SFT, "columns.answer: 'gold' would"),
        (QA | {"worked": "B"}, {"completion": "worked"}, {"rewards": ["gsm8k"]}, "columns.completion: 'worked'"),
    ],
)
def test_an_unused_column_stops_a_new_run_and_is_named_to_an_old_one(
    tokenizer, row, columns, sections, message, caplog
):
    with pytest.raises(UserError, match=message):
        check(tokenizer, row, {"columns": columns}, sections)
    check(tokenizer, row, {"columns": columns, "reading_version": 1}, sections)
    assert "A new run refuses this" in caplog.text


@pytest.mark.parametrize(
    ("row", "data", "sections", "warning"),
    [
        (LABELLED, {"columns": {"prompt": "text", "completion": "label"}}, SFT, None),
        (LABELLED, {"columns": {"text": "text"}}, SFT, None),
        (LABELLED, {"prompt": "Rate: {review}", "columns": {"review": "text", "completion": "label"}}, SFT, None),
        ({"text": "Two and three make 5.</s>", "answer": 5}, {}, SFT, None),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "Q I A"}, {}, SFT, None),
        ({"talk": [{"from": "human", "value": "Q"}]}, {"columns": {"conversations": "talk"}}, {}, None),
        ({"prompt": "Q", "completion": "A", "g": "B"}, {"columns": {"answer": "g"}}, SFT | {"rewards": ["math"]}, None),
        (QA | {"context": "C", "x": 1}, {"columns": {"tests": "x"}}, {"rewards": [toy.low_ids]}, None),
        (QA | {"context": "C"}, {}, {"rewards": ["gsm8k"]}, "'context' is not in the prompt"),
        (QA | {"choices": {"text": ["A", "B"]}}, {}, {"rewards": ["gsm8k"]}, "'choices' is not in the prompt"),
        ({"question": "A or B?", "options": ["A", "B"], "answer": "A"}, {}, SFT, None),
        (AVOIDED | {"label": True}, {}, SFT, None),
        (AVOIDED, {"columns": {"label": "label"}}, SFT, None),
        ({"prompt": "Q", "label": False}, {"columns": {"completion": "label"}}, SFT, None),
        (QA | {"solution": "Because."}, {}, SFT, "'answer' is trained, and 'solution' is not"),
        ({"text": "Once"}, {"system": "S"}, SFT, "data.system reaches no row"),
        ({"text": "Once"}, {"instruction": "I"}, SFT, "data.instruction reaches no row"),
        (QA, {"system": "S", "instruction": "I"}, SFT, None),
    ],
)
def test_used_columns_pass_and_doubtful_ones_warn(tokenizer, row, data, sections, warning, caplog):
    check(tokenizer, row, data, sections)
    assert [warning in text for text in caplog.messages] == [True] * bool(warning)


def test_training_refuses_an_unused_column_before_it_writes_anything(tiny_llama, tmp_path):
    for row, columns in [(LABELLED, {}), (QA | {"completion": "B", "gold": "C"}, {"answer": "gold"})]:
        with pytest.raises(UserError, match="would go unused"):
            toy.train(tiny_llama, tmp_path / "run", [], [row], data={"columns": columns}, **SFT)
    assert not (tmp_path / "run").exists()


SUM = {"question": "Q", "answer": "7"}


@pytest.mark.parametrize(
    ("algorithm", "held_out", "with_replies"),
    [
        ("sft", [SUM, SUM | {"completion": "x" * 5000}], 1),
        ("sft", [SUM | {"completion": "x" * 3000}], 0),  # more than the model takes
        ("sft", [{"question": "Q", "text": "A passage", "solution": "7"}], 0),
        ("dpo", [SUM], 0),
    ],
)
def test_rewards_get_every_held_out_prompt_whatever_its_reply_and_no_training_row(
    tiny_llama, algorithm, held_out, with_replies, caplog
):
    recipe = load_recipe(toy.recipe(tiny_llama, "run", algorithm={"name": algorithm}, rewards=["gsm8k"]))
    data = load_data(recipe.data, 0, [{"question": "R", "completion": "a", "chosen": "a", "rejected": "b"}], held_out)
    with Scorer(recipe.rewards, recipe.scoring) as scorer:
        plan = plan_data(recipe, data, scorer)
    assert (len(plan.data.eval["eval"]), len(plan.with_replies["eval"])) == (len(held_out), with_replies)
    assert "the training rows" not in caplog.text


@pytest.mark.parametrize(("version", "system"), [(1, ""), (2, "system: S<|im_end|>")])
def test_a_loop_of_ones_own_gets_prompts_by_the_recipes_templates_and_version(tiny_llama, closing, version, system):
    overrides = [f"data.chat_template={OWN}", "data.prompt={a} #1: {b}", f"data.reading_version={version}"]
    parts = closing(truestep.build({"model": {"path": tiny_llama}}, overrides))
    (prompt,) = parts.prompts([{"a": "A", "b": 2, "system": "S"}])
    assert prompt.text == f"{system}user: A #1: 2<|im_end|>assistant: "


def test_an_own_template_trains_a_base_model_is_exported_and_may_move_but_not_change(tiny_llama, tmp_path):
    base = shutil.copytree(tiny_llama, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    recipe, rows = (
        tmp_path / "recipe.yaml",
        [{"messages": [{"role": role, "content": "a"} for role in ("user", "assistant")]}],
    )
    recipe.write_text(
        f"{{model: {{path: {base}}}, data: {{chat_template: a.jinja}}, algorithm: {{name: sft}}, "
        "steps: 1, output: run}"
    )
    for name, text in [("a", OWN), ("moved", OWN), ("edited", f"#{OWN}")]:
        (tmp_path / f"{name}.jinja").write_text(text)
        overrides = {} if name == "a" else {"data.chat_template": str(tmp_path / f"{name}.jinja")}
        with pytest.raises(UserError, match=r"data\.chat_template") if name == "edited" else nullcontext():
            truestep.train(recipe, overrides, train_rows=rows)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    assert (
        exported.apply_chat_template(rows[0]["messages"], tokenize=False) == "user: a<|im_end|>assistant: a<|im_end|>"
    )


def test_a_teacher_keeps_its_template_and_gets_the_rows_system_message(tiny_llama):
    sections = {"model": {"path": tiny_llama}, "teacher": {"path": tiny_llama}, "algorithm": {"name": "distill"}}
    recipe = load_recipe(sections | {"data": {"chat_template": OWN}})
    renderers, (row,) = Renderers.load(recipe), load_data(recipe.data, 0, [QA | {"system": "S"}]).train
    assert renderers.student.prompt(row).text == "system: S<|im_end|>user: Q<|im_end|>assistant: "
    assert renderers.teachers[0].prompt(row).text.startswith("<|im_start|>system\nS<|im_end|>")


def test_an_own_template_replaces_a_processors_and_is_saved_with_it(tmp_path):
    model = PretrainedConfig(path=save_vision_model(tmp_path / "model", "idefics3"))
    own = "Own:{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
    renderer = Renderer.load(model, DataConfig(chat_template=own))
    (row,) = load_data(DataConfig(), 0, [{"question": "Q", "image": picture(8, 8)}]).train
    assert renderer.prompt(row).text == "Own:<image>Q"
    renderer.save(tmp_path / "saved")
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "saved").chat_template == own


def test_a_quoted_flag_stays_a_flag_and_a_missing_template_is_named():
    assert load_recipe({"data": {"chat_template": "false"}}).data.chat_template is False
    with pytest.raises(UserError, match=r"data\.chat_template: .*absent\.jinja cannot be read"):
        load_data(load_recipe({}, ["data.chat_template=absent.jinja"]).data, 0, [QA])
