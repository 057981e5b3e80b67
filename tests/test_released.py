"""What is released keeps its name, its default and its fingerprint. Additions pass; removals and renames do not.

`released.yaml` has the expected values. That stored runs still open is tested in `test_resume.py`.
"""

import importlib
import inspect
import json
import re
import shutil
import sys
from functools import partial, reduce
from pathlib import Path

import pytest
import tiny
import toy
import yaml
from PIL import Image

import truestep

# The only private names here. The public way to each would start servers, or render 2,000 pictures.
from truestep.data.load import load_data
from truestep.recipes.load import load_recipe, recipe_values
from truestep.runs.changes import Settings, find_changes

RELEASED = yaml.safe_load(Path(__file__).with_name("released.yaml").read_text())
STORED = Path(__file__).parent / "stored" / "format-1"
BASE = str(STORED / "base")
ROWS = [row | {"data_source": "openai/gsm8k", "chosen": "7", "rejected": "8"} for row in toy.ROWS]
SHORT = {"steps": 1, "rollout": {"max_new_tokens": 3}}


def missing(names, found):
    return [name for name in names.split() if name not in found]


def flat(value, prefix=""):
    """By dotted key. Lists of sections are numbered, as in an override."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return {prefix[:-1]: value}
    return {key: leaf for name, item in value.items() for key, leaf in flat(item, f"{prefix}{name}.").items()}


def record(file):
    return json.loads(file.read_text())


def assert_takes(function, parameters):
    """Every call that the released signature allows still means the same."""
    released, now = inspect.signature(eval(f"lambda {parameters}: None")), inspect.signature(function)
    bare = {name: parameter.replace(annotation=parameter.empty) for name, parameter in now.parameters.items()}
    assert {name: bare.get(name) for name in released.parameters} == dict(released.parameters)
    by_place = [name for name, p in released.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert list(bare)[: len(by_place)] == by_place
    now.bind(**{name: None for name, p in released.parameters.items() if p.default is p.empty})


@pytest.mark.parametrize(("path", "parameters"), RELEASED["functions"].items())
def test_functions_keep_their_place_and_signature(path, parameters):
    module, _, name = path.rpartition(".")
    assert name in importlib.import_module(module).__all__
    assert_takes(getattr(importlib.import_module(module), name), parameters)


def test_errors_are_caught_as_before():
    assert issubclass(truestep.UserError, Exception) and issubclass(truestep.RunFailed, Exception)
    assert issubclass(truestep.Interrupted, BaseException) and not issubclass(truestep.Interrupted, Exception)


def test_the_parts_keep_their_methods_and_records(tmp_path):
    parts = truestep.build(toy.recipe(BASE, tmp_path), rewards=[toy.low_ids], train_rows=ROWS)
    for path, parameters in RELEASED["parts"].items():
        assert_takes(reduce(getattr, path.split("."), parts), parameters)

    (prompt,) = parts.prompts(ROWS[:1])
    request = truestep.Request(prompt, 2, (0, 1))
    assert (request.prompt, request.samples, request.seed) == (prompt, 2, (0, 1))
    assert parts.tokenizer.decode(prompt.ids) == prompt.text
    (group,) = parts.sampler.collect(parts.sampler.submit([request], parts.recipe.rollout))
    (examples,) = parts.algorithm.examples([group], [[0, 1]])
    loss, outputs = parts.engine.forward_backward(examples, parts.algorithm.loss(examples))
    assert isinstance(loss, float) and parts.engine.step(0.1) > 0
    for rollout, output in zip(group, outputs, strict=True):
        assert rollout.finish_reason in ("stop", "length")
        assert len(rollout.ids) == len(rollout.logprobs) == len(rollout.support.tolist()) == len(output.logprobs)


@pytest.mark.parametrize(("command", "flags"), RELEASED["commands"].items())
def test_commands_keep_their_flags(run, command, flags):
    options = run(command, "--help").partition("Options:")[2]
    assert missing(f"{flags} --help", re.findall(r"(?:^  |, )(--?[\w-]+)", options, re.M)) == []


def test_bundled_recipes_keep_their_names(run):
    assert missing(RELEASED["bundled_recipes"], [line.split()[0] for line in run("recipes").splitlines()]) == []


@pytest.mark.parametrize("case", RELEASED["defaults"], ids=lambda case: str(case["given"]))
def test_recipe_keys_keep_their_defaults(case):
    found, expected = flat(recipe_values(load_recipe(case["given"]))), flat(case["gives"])
    assert {key: found.get(key, "no such key") for key in expected} == expected


def test_a_run_is_named_after_its_recipe():
    assert [load_recipe(recipe).output for recipe in ({}, "quickstart")] == [
        str(Path.cwd() / "runs" / name) for name in ("run", "quickstart")
    ]


@pytest.mark.parametrize("case", RELEASED["choices"], ids=lambda case: case["key"])
def test_recipe_keys_keep_their_choices(case):
    for choice in case["values"]:
        assert flat(recipe_values(load_recipe(case.get("given", {}), {case["key"]: choice})))[case["key"]] == choice


@pytest.mark.parametrize(("advantage", "loss"), RELEASED["advantages_and_losses"])
def test_advantages_and_losses_keep_their_names(tmp_path, advantage, loss):
    parts = truestep.build(toy.recipe(BASE, tmp_path, algorithm={"advantage": advantage, "loss": loss}))
    assert (parts.recipe.algorithm.advantage, parts.recipe.algorithm.loss) == (advantage, loss)


@pytest.mark.parametrize("case", RELEASED["on_resume"], ids=lambda case: str(case["given"]))
def test_the_same_keys_may_change_on_resume(case):
    def changes(word):
        old, new = (Settings(load_recipe(case["given"], words), {}) for words in ([], [word]))
        assert recipe_values(old.recipe) != recipe_values(new.recipe), word
        return [change.key for change in find_changes(old, new)]

    assert [word for word in case["free"].split() if changes(word)] == []
    assert [word for word in case["needs_allowing"].split() if word.partition("=")[0] not in changes(word)] == []


@pytest.mark.parametrize(("task", "expected"), RELEASED["task_fingerprints"].items())
def test_tasks_keep_their_names_and_fingerprints(task, expected):
    data = load_recipe({"data": {"train": {"task": task}, "eval": {"task": task}}}).data
    assert load_data(data, 0).fingerprints == expected


def test_rows_of_every_shape_keep_their_fingerprint():
    rows = [
        {"question": "Où?", "answer": 7, "tags": {"b", "a"}, "raw": b"\0", "nested": {"share": 0.5, "none": None}},
        {"problem": "Which?", "solution": "red", "image": Image.new("RGB", (4, 3), "red")},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "completion": "Ho"},
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]},
        {"prompt": "Hi", "chosen": "Ho", "rejected": "No"},
        {"text": "Once upon a time"},
    ]
    assert load_data(load_recipe({}).data, 0, rows, rows[:2]).fingerprints == RELEASED["row_fingerprints"]


def test_the_stored_recipe_writes_every_file_and_key_that_it_wrote_then(tmp_path):
    def layout(run):
        found = set()
        for file in run.rglob("*"):
            name, keys = str(file.relative_to(run)), []
            if file.suffix == ".jsonl":
                keys = [key for line in toy.lines(file) for key in flat(line)]
            elif file.name in ("run.json", "manifest.json", "truestep.json", "model.safetensors.index.json"):
                keys = flat(record(file))
            found |= {name, *(f"{name}: {key}" for key in keys)}
        return found

    result = truestep.train(STORED / "recipe.yaml", {"output": str(tmp_path), "scoring.in_process": True})
    released = layout(STORED / "run")
    assert "run.json: features.shared_prompts" in released
    assert released - layout(result.path) == set()
    assert (result.path / "report.html").is_file()


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """A run with the options that add a metric or a stored key, and what the user's functions were given."""
    folder, given = tmp_path_factory.mktemp("everything"), {}

    def batch(**arguments):
        given["batch"] = arguments
        arguments["log_metric"]("logged", 1)
        arguments["log_extra"]("noted", arguments["texts"])
        return toy.low_ids(arguments["completion_ids"])

    def single(solution_str, **arguments):
        given["single"] = arguments
        return {"score": len(solution_str), "acc": True}

    def loss(tokens, config):
        given["tokens"], given["config"] = tokens, config
        return -tokens.advantages * tokens.ratio

    names, kwargs = RELEASED["reward_fingerprints"], {"regex_format": {"pattern": "7"}}
    rewards = [{"fn": getattr(truestep.rewards, name), "kwargs": kwargs.get(name, {})} for name in names]
    rewards += [{"fn": name, "kwargs": kwargs.get(name, {})} for name in names]
    own = eval("lambda texts, scale=2: [scale * len(text) for text in texts]")  # as text, which no tool rewrites
    rewards += [own, partial(own, scale=3)]
    sections = SHORT | {
        "rewards": [*rewards, batch, single],
        "rows": ROWS,
        "algorithm": {"loss": loss, "importance_weights": "token", "kl_coef": 0.1},
        "data": {"eval": {name: toy.write_rows(folder / f"{name}.jsonl", ROWS[:2]) for name in ("one", "two")}},
        "log": {"supports": True},
    }
    toy.train(BASE, folder / "run", **sections)
    changed = {"steps": 2, "eval": {"samples": 2}, "allow_change": ["eval"]}
    return toy.train(BASE, folder / "run", **sections | changed), given


def test_a_sampling_run_keeps_its_metrics_and_stored_keys(everything):
    result, _ = everything
    assert missing(RELEASED["metrics"]["grpo"], result.metrics[-1]) == []
    assert [name for name in RELEASED["reward_fingerprints"] if f"reward_mean/{name}_2" not in result.metrics[-1]] == []
    assert missing(RELEASED["sample_fields"], toy.samples(result)[0]) == []
    assert (result.path / "samples/eval-000002-one.jsonl").is_file()


def test_a_run_in_fp16_keeps_its_metrics_and_stored_keys(tmp_path):
    result = toy.train(BASE, tmp_path, model={"dtype": "fp16"}, **SHORT)
    assert missing(RELEASED["metrics"]["fp16"], result.metrics[-1]) == []
    assert missing(RELEASED["features"], record(tmp_path / "run.json")["features"]) == []
    state = record(tmp_path / "checkpoints/step-000001/manifest.json")["state"]
    assert state["loss_scale"] == [result.metrics[-1]["loss_scale"], 1]


def test_a_mixture_of_experts_keeps_its_metrics(tmp_path):
    algorithm = {"router_aux_coef": 0.01, "reject": {"token_k2": 1}}
    result = toy.train(tiny.save_model(tmp_path / "base", "qwen3_moe"), tmp_path / "run", algorithm=algorithm, steps=1)
    assert missing(RELEASED["metrics"]["experts"], result.metrics[-1]) == []


def test_ppo_keeps_its_metrics_and_stored_keys(tmp_path):
    result = toy.train(BASE, tmp_path, algorithm={"name": "ppo", "reward_kl_coef": 0.1}, **SHORT)
    assert missing(RELEASED["metrics"]["ppo"], result.metrics[-1]) == []
    assert list(record(tmp_path / "checkpoints/step-000001/manifest.json")["state"]["companions"]) == [
        "critic",
        "kl_penalty",
    ]


def test_a_users_functions_are_given_the_same_names(everything):
    given = everything[1] | {"trainer_state": everything[1]["batch"]["trainer_state"]}
    for name, expected in RELEASED["given"].items():
        assert missing(expected, given[name] if isinstance(given[name], dict) else dir(given[name])) == []


def test_built_in_rewards_are_stored_under_their_names(everything):
    stored, names = record(everything[0].path / "run.json"), list(RELEASED["reward_fingerprints"])
    functions = [reward["fn"] for reward in stored["recipe"]["rewards"]]
    assert functions[: 2 * len(names)] == [*(f"<in memory> {name}" for name in names), *names]
    # So that a release may improve a reward that a recipe names, and runs with it still resume.
    assert not {f"rewards.{functions.index(name)}.fn" for name in names} & stored["fingerprints"].keys()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="they hash bytecode, and were taken with Python 3.11")
def test_functions_from_python_keep_their_fingerprints(everything):
    """A built-in reward's covers its docstring and the names that its body uses."""
    found, names = record(everything[0].path / "run.json")["fingerprints"], RELEASED["reward_fingerprints"]
    assert {name: found[f"rewards.{index}.fn"] for index, name in enumerate(names)} == names
    own = [found[f"rewards.{index}.fn"] for index in (2 * len(names), 2 * len(names) + 1)]
    assert own == RELEASED["own_function_fingerprints"]


def test_distillation_keeps_its_metrics_and_knows_a_checkpoint_by_the_same_fingerprint(tmp_path):
    teacher = shutil.copytree(STORED / "run", tmp_path / "teacher")
    (teacher / "recipe.yaml").write_text((teacher / "recipe.yaml").read_text().replace("/stored/base", BASE))
    sections = {"teacher": {"path": f"{teacher}@2"}, "algorithm": {"name": "distill"}}
    result = toy.train(BASE, tmp_path / "run", eval_rows=ROWS[:2], **SHORT, **sections)
    assert missing(RELEASED["metrics"]["distill"], result.metrics[-1]) == []
    assert "teacher_logprobs" in toy.samples(result)[0]
    assert record(result.path / "run.json")["fingerprints"]["teacher.path"] == RELEASED["checkpoint_fingerprint"]


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_supervised_runs_keep_their_metrics(tmp_path, name):
    result = toy.train(BASE, tmp_path, [], ROWS, ROWS[:2], algorithm={"name": name}, steps=1)
    assert missing(RELEASED["metrics"][name], result.metrics[-1]) == []
