from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep.errors import UserError
from truestep.recipes.load import dump_recipe, load_recipe
from truestep.recipes.recipe import Recipe
from truestep.recipes.schema import all_keys

DISTILL = {"algorithm": {"name": "distill", "beta": 0.3}, "teacher": {"path": "org/big"}}


def test_a_mapping_merges_into_its_section():
    recipe = load_recipe({"rollout": {"top_k": 5, "top_p": 0.9}}, ["rollout={top_k: 7, temperature: 0.5}"])
    assert (recipe.rollout.top_k, recipe.rollout.top_p, recipe.rollout.temperature) == (7, 0.9, 0.5)


def test_a_mapping_replaces_its_section_only_if_it_changes_the_name():
    written = {"algorithm": {"kl_coef": 0.1}}
    assert load_recipe(written, ["algorithm={name: grpo}"]).algorithm.kl_coef == 0.1
    replaced = load_recipe(written, ["algorithm={name: dapo}"]).algorithm
    assert (replaced.kl_coef, replaced.clip_high) == (0, 0.28)


def test_that_holds_for_a_teacher_too():
    written = {"algorithm": {"name": "distill"}, "teacher": {"path": "org/a", "top_k": 5}}
    assert load_recipe(written, ["teacher={name: local, path: org/b}"]).teacher.top_k == 5
    assert load_recipe(written, ["teacher={name: vllm, path: org/b}"]).teacher.top_k == 64


def test_a_dotted_name_keeps_what_was_written_and_says_where_that_hides_a_default(caplog):
    algorithm = load_recipe({"algorithm": {"kl_coef": 0.1, "clip_high": 0.2}}, ["algorithm.name=dapo"]).algorithm
    assert (algorithm.kl_coef, algorithm.clip_high, algorithm.dual_clip) == (0.1, 0.2, 10)
    assert "clip_high=0.2 (dapo has 0.28)" in caplog.text


def test_a_key_that_the_new_algorithm_lacks_shows_the_mapping_form():
    with pytest.raises(UserError, match=r"algorithm.beta .*algorithm=\{name: dapo\}"):
        load_recipe(DISTILL, ["algorithm.name=dapo", "teacher=null"])


def test_a_loaded_recipe_takes_overrides_as_its_file_would():
    dapo = load_recipe({"algorithm": {"name": "dapo", "kl_coef": 0.1}})
    assert load_recipe(dapo) == dapo
    assert load_recipe(dapo, ["algorithm.name=grpo"]) == load_recipe({"algorithm": {"kl_coef": 0.1}})


def test_another_data_source_replaces_the_old_one_and_a_split_merges():
    written = {"data": {"train": {"hub": "org/set", "config": "main"}}}
    assert load_recipe(written, ["data.train.split=test"]).data.train.config == "main"
    assert load_recipe(written, ["data.train={split: test}"]).data.train.config == "main"
    assert load_recipe(written, ["data.train={hub: org/other}"]).data.train.config is None
    assert load_recipe(written, ["data.train={task: arithmetic}"]).data.train.task == "arithmetic"
    assert load_recipe(written, ["data.train.task=arithmetic"]).data.train.task == "arithmetic"


def test_steps_and_epochs_replace_each_other():
    assert load_recipe({"steps": 5}, ["epochs=2"]).steps is None
    assert load_recipe({"epochs": 2, "steps": None}, ["steps=5"]).epochs is None
    with pytest.raises(UserError, match="not both"):
        load_recipe({}, ["steps=5", "epochs=2"])


def test_list_items_and_null_sections_can_be_reached():
    words = ["rewards=gsm8k", "rewards.0.weight=2", "rewards[1]=math", "model.lora.rank=8", "teacher.0.top_k=3"]
    recipe = load_recipe(DISTILL, words)
    assert [(reward.fn, reward.weight) for reward in recipe.rewards] == [("gsm8k", 2), ("math", 1)]
    assert (recipe.model.lora.rank, recipe.model.lora.alpha) == (8, 64)
    assert [(teacher.path, teacher.top_k) for teacher in recipe.teachers] == [("org/big", 3)]
    assert recipe.rollout.samples_per_prompt == 1
    assert load_recipe(recipe, ["optimizer.betas.1=0.95"]).optimizer.betas == (0.9, 0.95)


def test_python_values_pass_through_and_the_source_is_not_changed():
    def reward(completions): ...

    marker, source = object(), {"rollout": {"top_k": 5}}
    overrides = {"rewards": [reward], "rewards.0.kwargs.grader": marker, "rollout.top_k": 6, "output": Path("out")}
    recipe = load_recipe(source, overrides)
    assert (recipe.rewards[0].fn, recipe.rewards[0].kwargs) == (reward, {"grader": marker})
    assert recipe.output == str(Path.cwd() / "out")
    assert source == {"rollout": {"top_k": 5}}
    assert "<in memory> reward" in dump_recipe(recipe)


@pytest.mark.parametrize(
    "text", ["Answer: briefly", "After #### x", "{a}", "[x", "no", "007", "a=b", "'a' or 'b'", "- a", "*a", "\\boxed{}"]
)
def test_text_on_the_command_line_is_taken_as_typed(text):
    assert load_recipe({}, [f"data.system={text}"]).data.system == text


def test_quotes_on_the_command_line_are_yamls():
    recipe = load_recipe({}, ['data.system="a\\nb"', "data.instruction='null'", "rollout.stop=####"])
    assert (recipe.data.system, recipe.data.instruction, recipe.rollout.stop) == ("a\nb", "null", ["####"])


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        *((f"rollout.{kind}_penalty=1.2", "mask cannot reproduce") for kind in ("repetition", "presence", "frequency")),
        ("rollout.logit_bias={5: 1}", "mask cannot reproduce"),
        ("rollout.logits_processors=[a]", "mask cannot reproduce"),
        ("rollout.temperature=0", "greedy"),
        ("algorithm.name=gae", "algorithm.name=ppo"),
        ("algorithm.lam=0.9", "only of ppo"),
        ("algorithm.advantage=gae", "critic"),
        ("critic.lr=1", "grpo uses no critic"),
        ("reward_model.path=a", "one of the rewards"),
        ("model.load_in_4bit=true", "quantize=nf4"),
        ("model.dtype=int8", "quantize=nf4"),
        ("rollout.multi_turn=true", "Did you mean environment"),
        ("rollout.tools=[a]", "Did you mean environment.tools"),
        ("sampler.name=sglang", "SGLang"),
        ("sampler={url: x, name: vllm}", "http://HOST:PORT"),
        ("steps", "key=value"),
        ("rollout..top_k=1", "no key"),
        ("rewards.3.weight=1", "counted from 0"),
        ("rewards.weight=1", "rewards.0.weight"),
        ("output=", "output is empty"),
    ],
)
def test_a_refused_override_gives_its_reason(word, reason):
    with pytest.raises(UserError, match=reason):
        load_recipe({"rewards": ["gsm8k", "math"]}, [word])


@given(st.floats(0, 1e9), st.integers(0, 2**63), st.sampled_from(["{!r}", "{:.17e}", "{:.17E}"]))
def test_numbers_are_read_exactly(lr, seed, spelling):
    recipe = load_recipe({}, [f"optimizer.lr={spelling.format(lr)}", f"seed={seed}"])
    assert (recipe.optimizer.lr, recipe.seed) == (lr, seed)


PARTS = st.sampled_from(["0", "1", "name", "hub", "path", "x", "", "²", "٣"])
KEYS = st.builds(
    lambda key, more: ".".join([*key, *more]),
    st.sampled_from(sorted(set(all_keys(Recipe)))),
    st.lists(PARTS, max_size=2),
)
WORDS = ["1", "0.5", "-1", "true", "null", "no", "a", "{}", "[]", "[1, a]", "[[]]", "{name: dpo}", "{name: [a]}", "~x"]
WORDS += ["{name: 1}", "{hub: 1}", "{1: 2}", "{fn: {}}", "9" * 5000, "a" * 5000, "1e999", "\0", "\udcff", "{a: \udcff}"]
PYTHON_VALUES = st.sampled_from([1, 0.5, True, None, "a", b"a", (), (1, 2), [None], {1: 2}, {"name": None}, print, {1}])


@settings(max_examples=400)
@given(
    st.sampled_from([{}, DISTILL | {"rewards": "gsm8k", "data": {"train": ["a"], "eval": {"a": "b"}}}]),
    st.lists(st.builds("{}={}".format, KEYS, st.sampled_from(WORDS) | st.text(max_size=8)), max_size=2)
    | st.dictionaries(KEYS, PYTHON_VALUES, max_size=2),
)
def test_any_override_gives_a_sound_recipe_or_a_user_error(source, overrides):
    try:
        recipe = load_recipe(source, overrides)
    except UserError as error:
        assert "pydantic" not in str(error)
    else:
        assert load_recipe(recipe) == recipe
