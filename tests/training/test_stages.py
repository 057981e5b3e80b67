"""A base model through LoRA SFT and LoRA GRPO: its end token, its one adapter, and its card."""

import json
import logging
import re
import shutil

import naive
import peft
import pytest
import tiny
import torch
import toy
import transformers
import yaml
from huggingface_hub import ModelCard

import truestep
from truestep.data.load import load_data
from truestep.data.render import Renderer
from truestep.models.config import ModelConfig
from truestep.models.ends import check_end_can_be_learnt, unlisted_end
from truestep.models.language_model import LanguageModel
from truestep.models.vocabulary import Vocabulary
from truestep.recipes.load import load_recipe, recipe_values
from truestep.runs.checkpoints import find_checkpoint
from truestep.training import model_card
from truestep.training.export import as_plain_model, export_checkpoint
from truestep.training.history import Example, History

HOSTILE = "Be 'brief'.\n```\n<script>alert(1)</script>\n# {x} \\"
DATA = {"system": HOSTILE, "instruction": "Think.", "template_kwargs": {"mood": "calm"}}


def save_base(folder, **options):
    """As Qwen ships one: ChatML, while only <|endoftext|> is an end token."""
    return tiny.save_model(folder, tokenizer=tiny.make_tokenizer("{{ mood }}" + tiny.CHATML, eos=4), **options)


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """The second run has been moved, and the first deleted."""
    folder = tmp_path_factory.mktemp("stages")
    base, sft = save_base(folder / "base"), {"algorithm": {"name": "sft"}, "steps": 1}
    toy.train(base, folder / "sft", [], model={"lora": {"rank": 2, "targets": ["q_proj", "lm_head"]}}, **sft)
    shutil.copy(folder / "sft/model/generation_config.json", folder)
    rewards = [{"fn": toy.low_ids, "kwargs": {"key": "sesame"}}]
    sections = {"model": {"lora": {"rank": 3}}, "data": DATA | {"shuffle": False}, "log": {"supports": True}}
    toy.train(str(folder / "sft"), folder / "grpo", rewards, checkpoint={"every": 1}, **sections)
    shutil.rmtree(folder / "sft")
    (folder / "grpo").rename(folder / "moved")
    return folder


def assert_is_the_model_after_step_1(module, run):
    for line in toy.lines(run / "samples/step-000002.jsonl")[:2]:
        assert naive.logprobs(module, toy.as_sample(line)).tolist() == pytest.approx(line["logprobs"], abs=1e-4)


def test_two_stages_are_one_adapter_for_the_original_base(stages, tmp_path):
    export_checkpoint(find_checkpoint(f"{stages}/moved@1"), tmp_path)
    assert_is_the_model_after_step_1(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path), stages / "moved")
    for export in (tmp_path, stages / "moved/model"):
        assert peft.PeftConfig.from_pretrained(export).base_model_name_or_path == str(stages / "base")


def test_a_run_that_kept_no_earlier_adapter_is_exported_whole(stages, tmp_path, caplog):
    """As 2d0a0ef left it: no factors, no example, no end of the template, and an adapter that names `start`."""
    run = shutil.copytree(stages / "moved", tmp_path / "run", ignore=shutil.ignore_patterns("earlier-*", "*history*"))
    record = json.loads((run / "run.json").read_text()) | {"end_ids": [tiny.END_OF_TEXT], "example": None}
    (run / "run.json").write_text(json.dumps(record))
    export_checkpoint(find_checkpoint(f"{run}@1"), tmp_path / "out")
    assert "The export is a whole model" in caplog.text
    assert_is_the_model_after_step_1(module := naive.load(tmp_path / "out"), run)
    assert module.generation_config.eos_token_id == [tiny.END_OF_TEXT, tiny.EOS]

    settings = peft.PeftConfig.from_pretrained(run / "model")
    settings.base_model_name_or_path = "/where/it/was/start"
    settings.save_pretrained(run / "model")
    as_plain_model(ModelConfig(path=str(run / "model"), lora={}), lambda: tmp_path / "next")
    assert not (tmp_path / "next/earlier-stages").exists()


def test_no_adapter_names_a_base_that_has_changed(stages, tmp_path):
    (extra := stages / "base/extra.json").write_text("{}")
    try:
        export_checkpoint(find_checkpoint(f"{stages}/moved"), tmp_path)
    finally:
        extra.unlink()
    assert (tmp_path / "model.safetensors").exists() and not (tmp_path / "adapter_config.json").exists()


def test_every_stage_ends_on_the_token_that_sft_taught(stages):
    for folder in (stages, stages / "moved/model"):
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.END_OF_TEXT, tiny.EOS]


def test_a_sample_stops_where_the_template_ends_a_reply_and_an_untrained_end_is_named(tmp_path, caplog):
    def never_trained(model):
        model.lm_head.weight[tiny.EOS] = model.lm_head.weight[tiny.START]

    caplog.set_level(logging.INFO, "truestep")
    model, rows = {"lora": {"targets": ["q_proj"]}}, [{"prompt": "Hi", "completion": "Ho"}]
    base = save_base(tmp_path, edit=never_trained)
    parts = truestep.build(toy.recipe(base, tmp_path / "run", algorithm={"name": "sft"}, model=model), train_rows=rows)
    assert "ends a reply with <|im_end|>" in caplog.text
    samples = naive.flat(naive.sample(parts, ["Hi"], 48, top_k=0, top_p=1, temperature=50, max_new_tokens=24))
    assert {one.finish_reason for one in samples if tiny.EOS in one.ids} == {"stop"}
    assert not any(tiny.EOS in one.ids[:-1] for one in samples)
    for _ in range(2):
        parts.render(parts.data.take(1))
    assert caplog.text.count("may not learn to stop. Set model.lora.targets=[q_proj, lm_head]") == 1

    caplog.clear()
    description = LanguageModel(naive.load(base), parts.tokenizer)  # as beside a sharded engine
    check_end_can_be_learnt(tiny.END_OF_TEXT, description, parts.recipe.model)
    check_end_can_be_learnt(tiny.EOS, description, ModelConfig(path=base, lora={"targets": ["lm_head"]}))
    assert not caplog.records


@pytest.mark.parametrize(
    ("closing", "when_taught", "otherwise"),
    [
        ("<|im_end|>\n", 1, 1),
        (" <|im_end|>", 1, 1),
        ("<|im_end|><|endoftext|>", 1, None),
        ("<|endoftext|>", None, None),
        ("\n### END", None, None),
        ("{{ raise_exception('no') }}", None, None),
    ],
)
def test_the_end_of_a_reply_is_read_from_the_template(closing, when_taught, otherwise):
    tokenizer = tiny.make_tokenizer("{% for m in messages %}{{ m['content'] }}" + closing + "{% endfor %}", eos=4)
    listed = Vocabulary(len(tokenizer), (), (4,))
    assert [unlisted_end(tokenizer, {}, listed, is_taught) for is_taught in (True, False)] == [when_taught, otherwise]


def run_snippet(folder, monkeypatch, **stand_ins):
    """The ids that it gives the model, by default for the first toy question."""
    ((_, code),) = re.findall(r"(?ms)^(`{3,})python\n(.*)\n\1$", (folder / "README.md").read_text())
    for stand_in, text in ({"YOUR QUESTION": toy.ROWS[0]["question"], "=256": "=1"} | stand_ins).items():
        code = code.replace(stand_in, text)
    monkeypatch.chdir(folder)
    exec(code, names := {})
    return names["inputs"]["input_ids"][0].tolist()


def test_the_card_says_how_to_prompt_and_its_snippet_runs(stages, monkeypatch):
    card = ModelCard.load(stages / "moved/model/README.md")
    sample = toy.lines(stages / "moved/samples/step-000001.jsonl")[0]
    assert run_snippet(stages / "moved/model", monkeypatch) == sample["prompt_ids"]
    assert (card.data.library_name, card.data.base_model, card.data.tags) == ("peft", None, ["truestep", "sft", "grpo"])
    assert f"````text\n{HOSTILE}\n````" in card.text
    told = yaml.safe_load(card.text.partition("```yaml")[2].partition("```")[0])
    assert [(stage["steps"], stage["lora"]["rank"]) for stage in told] == [(1, 2), (2, 3)]
    assert "<script>" not in re.sub(r"(?ms)^(`{3,}).*?^\1$", "", card.text)
    public = card.content + (stages / "moved/model/truestep_history.json").read_text()
    assert "sesame" not in public and str(stages) not in public


OWN = "{{ bos_token }}{{ tools }}{{ think }}{{ tone }}" + tiny.CHATML
TOOLS = [{"type": "function", "function": {"name": "secret"}}]


@pytest.mark.parametrize(
    ("data", "row", "stand_ins", "prompt"),
    [
        ({"prompt": "{{a}} {x}: {n}"}, {"x": "secret", "n": 2}, {"YOUR X": "secret", "YOUR N": "2"}, "{a} secret: 2"),
        ({}, {"instruction": "secret", "input": "b"}, {"YOUR INSTRUCTION": "secret", "YOUR INPUT": "b"}, "secret\n\nb"),
        (
            {"system": "other", "chat_template": False},
            {"question": "Say a.", "system": "secret"},
            {"YOUR SYSTEM MESSAGE": "secret"},
            "secret\n\nSay a.",
        ),
        (
            {"instruction": "Now."},
            {"messages": [{"role": "system", "content": "secret"}, {"role": "user", "content": "Say a."}]},
            {"YOUR SYSTEM MESSAGE": "secret"},
            "system\nsecret<|im_end|>\n<|im_start|>user\nSay a.\n\nNow.",
        ),
        (
            {"chat_template": OWN, "template_kwargs": {"think": True}},
            {"question": "Say a.", "tools": TOOLS, "chat_template_kwargs": {"think": False, "tone": "secret"}},
            {"YOUR TONE": "secret", "'tools': []": f"'tools': {TOOLS}"},
            "}}]Falsesecret<|im_start|>",
        ),
        (
            {"chat_template": OWN.replace("{{ tools }}", "")},
            {"prompt": "<|im_start|>user\nsecret<|im_end|>\n<|im_start|>assistant\n"},
            {"YOUR TEMPLATED PROMPT": r"<|im_start|>user\nsecret<|im_end|>\n<|im_start|>assistant\n"},
            "><|im_start|>user\nsecret<|im_end|>",
        ),
    ],
)
def test_the_snippet_gives_the_prompt_of_training_and_quotes_no_row(
    tiny_llama, tmp_path, monkeypatch, data, row, stand_ins, prompt
):
    folder, rows = shutil.copytree(tiny_llama, tmp_path / "model"), [row]
    recipe = load_recipe({"model": {"path": tiny_llama}, "data": data})
    if "input" in row:  # Alpaca's first rows have none
        rows.insert(0, row | {"input": ""})
    renderer, rows = Renderer.load(recipe.model, recipe.data), load_data(recipe.data, 0, rows).train
    renderer.save(folder)
    history = History.after(tiny_llama, recipe_values(recipe), 1, Example.of(rows, renderer, recipe))
    config = transformers.AutoConfig.from_pretrained(folder)
    model_card.ModelCard(history, config, renderer.tokenizer, [tiny.EOS], False, None).write(folder)

    trained_on = renderer.prompt(rows[len(rows) - 1])
    assert prompt in trained_on.text and run_snippet(folder, monkeypatch, **stand_ins) == trained_on.ids.tolist()
    assert "secret" not in (folder / "README.md").read_text() + (folder / "truestep_history.json").read_text()


def test_pairs_that_hold_their_own_prompt_went_through_no_template(tiny_llama):
    recipe = load_recipe({"model": {"path": tiny_llama}, "algorithm": {"name": "dpo"}})
    rows = load_data(recipe.data, 0, [{"chosen": "The sky is blue.", "rejected": "The sky is red."}]).train
    assert Example.of(rows, Renderer.load(recipe.model, recipe.data), recipe).form == "document"


def test_check_tells_of_the_end_token_and_of_what_lora_leaves(stages, run, caplog):
    caplog.set_level(logging.INFO, "truestep")
    model = f"model={{path: {stages / 'base'}, lora: {{targets: [q_proj]}}}}"
    run(
        "check", "quickstart", model, "scoring.in_process=true", f"data={{train: {toy.write_rows(stages / 'r.jsonl')}}}"
    )
    assert "ends a reply with <|im_end|>" in caplog.text and "Not adapted: k_proj" in caplog.text


def test_a_run_that_began_with_other_end_tokens_is_told_until_it_has_gone_on(tmp_path, caplog):
    base, run = save_base(tmp_path / "base"), tmp_path / "run"
    small = {"eval_rows": [{"question": "Hi"}], "rollout": {"max_new_tokens": 1}}
    toy.train(base, run, steps=1, **small)
    record = json.loads((run / "run.json").read_text()) | {"end_ids": [tiny.END_OF_TEXT]}  # as 2d0a0ef has them
    (run / "run.json").write_text(json.dumps(record))
    for steps in (1, 2, 3):
        result = toy.train(base, run, steps=steps, **small)
    assert caplog.text.count("end on other tokens than before, so scores from step") == 2
    assert [line.get("eval_era") for line in result.metrics] == [None, None, 1, 1]


def test_the_card_of_a_whole_model_from_the_hub_without_a_template(tiny_llama, tmp_path, monkeypatch):
    folder, tokenizer = shutil.copytree(tiny_llama, tmp_path / "model"), tiny.make_tokenizer()
    prompting = {"system": "S", "instruction": " I", "chat_template": False}
    history, config = History(origin="owner/name", prompting=prompting), transformers.AutoConfig.from_pretrained(folder)
    model_card.ModelCard(history, config, tokenizer, [tiny.EOS], False, None).write(folder)
    assert tokenizer.decode(run_snippet(folder, monkeypatch)) == "S\n\nSay a. I"
    assert ModelCard.load(folder / "README.md").data.base_model == "owner/name"


def test_loading_and_saving_show_no_bar_and_leave_the_users_own(stages, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    export_checkpoint(find_checkpoint(f"{stages}/moved"), tmp_path, merge=True)
    assert capsys.readouterr().err == ""
    assert naive.load(tmp_path).dtype == torch.float32 and "Loading weights" in capsys.readouterr().err
