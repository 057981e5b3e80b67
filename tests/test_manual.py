"""What the manual shows is run, at a tiny size. The benchmarks are not, and what needs a server is only read."""

import re
import runpy
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import toy
import yaml
from manual import PAGES, ROOT, blocks

import truestep
from truestep.recipes.load import bundled_names, dump_recipe, load_recipe
from truestep.service.settings import load_settings

# These need ranks, servers or accelerators, which their own tests start. Here their settings are only read.
ONLY_READ = {"ascend.md", "experts.md", "scaling.md", "megatron.md", "vllm.md", "migrating.md", "reward-models.md"}
ONLY_READ |= {"agent-programs.md"}
ONLY_READ |= {"environments.md"}
# The benchmarks are too long, and the tutorial has tests of its own.
RUN_HERE = [page for page in PAGES if page not in ("results.md", "tutorial.md")]
SMALL = {
    "rollout.prompts_per_step": 4,
    "rollout.samples_per_prompt": 2,
    "rollout.max_new_tokens": 4,
    "eval.max_rows": 2,
    "model.device": "cpu",
    "scoring.in_process": True,
}


def commands(page):
    """The words after each `truestep`."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    split = [[word for word in shlex.split(line, comments=True) if word != "..."] for line in lines]
    return [words[words.index("truestep") + 1 :] for words in split if "truestep" in words]


def shrunk(recipe, model, **keys):
    return dump_recipe(load_recipe(recipe, SMALL | {"model.path": model, "steps": 1} | keys))


@pytest.fixture(scope="module")
def finished_run(tiny_llama, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished") / "run"
    keys = {"model.path": tiny_llama, "model.lora.rank": 2, "checkpoint.keep_best": 1, "steps": 1, "output": output}
    return truestep.train("quickstart", SMALL | keys).path


@pytest.mark.parametrize("page", [page for page in RUN_HERE if commands(page)])
def test_the_commands_run(run, page, tiny_llama, finished_run, tmp_path):
    for name in ("my", "quickstart", "lr-low", "lr-high", "agent-quickstart"):
        shutil.copytree(finished_run, tmp_path / "runs" / name)
    Path("questions.csv").write_text("question,answer\n" + "".join(f"What is {n}?,{n}\n" for n in range(20)))
    for name in ("my", "next"):
        Path(f"{name}.yaml").write_text(shrunk("quickstart", tiny_llama, output=f"new/{name}"))

    for command, *words in commands(page):
        if command == "serve":
            aliases = [word for flag, word in pairwise(words) if flag == "--alias"]
            load_settings(words[0], [word for word in words if "=" in word and word not in aliases], aliases)
        elif command == "selftest":  # it has tests of its own
            assert "--device" in run(command, *words, "--help")
        elif command == "verl":
            assert yaml.safe_load(run(command, "--print", *words))["rollout"]["samples_per_prompt"] == 5
        elif page in ONLY_READ:
            load_recipe(words[0] if words[0] in bundled_names() else "quickstart", words[1:])
        elif command == "recipes":
            Path(words[-1]).write_text(run(command, words[0]))
            Path(words[-1]).write_text(shrunk(words[-1], tiny_llama, output="new/my"))
        else:
            if words[0] in bundled_names():
                Path("bundled.yaml").write_text(shrunk(words[0], tiny_llama, output="new/bundled"))
                words[0] = "bundled.yaml"
            run(command, *(re.sub(r"^steps=\d+", "steps=2", word) for word in words))
            shutil.rmtree("out", ignore_errors=True)
            if page != "runs.md":  # there, each command goes on from the one before
                shutil.rmtree("new", ignore_errors=True)
            elif "steps=200" in words:
                Path("my.yaml").write_text(shrunk("my.yaml", tiny_llama, steps=3))


@pytest.mark.parametrize(
    ("page", "text"),
    [(page, text) for page in RUN_HERE for text in blocks(page, "yaml")],
    ids=lambda text: text.split()[0],
)
def test_the_recipes_train(run, page, text, tiny_llama):
    shown = yaml.safe_load(text)
    if "teacher" in shown:
        shown.setdefault("algorithm", {"name": "distill"})
    if page in ONLY_READ or {"mcp", "verl"} & set(shown.get("environment", ())):
        load_recipe(shown)
        return
    rows = [
        {"task": f"Say {n}.", "solution": "7"}
        if "columns" in shown.get("data", {})
        else {"question": f"Say {n}.", "answer": "7", "completion": "7", "limit": 9, "data_source": "openai/gsm8k"}
        for n in range(40)
    ]
    shutil.copy(ROOT / "examples/new_algorithm.py", "mine.py")
    Path("my_rewards.py").write_text("\n".join(blocks("rewards.md", "python")))
    Path("tools.py").write_text("\n".join(blocks("agents.md", "python")))
    shown["data"] = shown.get("data", {}) | {"train": toy.write_rows(Path("rows.jsonl"), rows)}
    teachers = shown.get("teacher", [])
    for teacher in teachers if isinstance(teachers, list) else [teachers]:
        teacher |= {"path": tiny_llama} if "path" in teacher else {}
    if shown.get("algorithm", {}).get("name") != "sft":
        shown["rewards"] = [r for r in shown.get("rewards", ["gsm8k"]) if not str(r).startswith("trl.")]
    shown.pop("epochs", None)
    Path("shown.yaml").write_text(shrunk(shown, tiny_llama, output="run"))
    run("train", "shown.yaml")
    assert toy.lines(Path("run/metrics.jsonl"))[-1]["step"] == 1


def test_the_python_page_trains(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, names = truestep.train, {}
    monkeypatch.setattr(
        truestep, "train", lambda recipe, **given: train(recipe, SMALL | {"model.path": tiny_llama}, **given)
    )
    exec(blocks("python.md", "python")[0], names)
    assert len(names["result"].metrics) == 10


def test_the_built_in_reward_gives_what_the_manual_shows():
    (block,) = [block for block in blocks("graders.md", "python") if "from truestep.rewards import gsm8k" in block]
    *setup, last = block.strip().splitlines()
    exec("\n".join(setup), names := {})
    call, shown = last.rsplit("  # ", 1)
    assert str(eval(call, names)) == shown


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in PAGES["README.md"].read_text()
    ] == []


def test_every_public_name_is_in_the_manual():
    built_in = PAGES["graders.md"].read_text().partition("## Built-in rewards")[2].partition("\n##")[0]
    for package, text in ((truestep, PAGES["python.md"].read_text()), (truestep.rewards, built_in)):
        rows = re.findall(r"^\| `(\w+)[`(]", text, re.M)
        assert [name for name in package.__all__ if not getattr(package, name) or name not in rows] == []


def test_the_manuals_tables_of_keys_are_current():
    writer = runpy.run_path(str(ROOT / "docs/write_keys.py"))
    for page, text in writer["pages"]().items():
        assert page.read_text() == text, "run python docs/write_keys.py"


def test_the_page_of_trls_scripts_trains(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("trl.md", "python")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_llama), {})
    assert len(toy.lines(Path("runs/brief/metrics.jsonl"))) == 2 and Path("runs/brief/model.safetensors").is_file()
