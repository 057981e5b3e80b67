"""Whole runs on two ranks: the same samples, metrics and weights as on one, and the same end for every rank."""

import os
import signal

import forked
import playground
import programs
import pytest
import torch
import toy
from safetensors.torch import load_file

import truestep
from truestep.data import rowset
from truestep.engines.torch import fsdp
from truestep.runs.checkpoints import list_checkpoints
from truestep.samplers.builtin import BuiltinSampler
from truestep.training import assembly
from truestep.training.update import Learner

TWO = {"data_parallel": 2}
SETTINGS = {
    "rollout": {"prompts_per_step": 3, "stop_ids": toy.STOP_IDS},
    "algorithm": {"kl_coef": 0.1, "updates_per_step": 2},
    "optimizer": {"lr": 1e-3, "eps": 1e-4, "schedule": "linear", "schedule_steps": 5},
    "eval": {"every": 1},
    "eval_rows": toy.ROWS[:3],
}


def by_rank(completion_ids, **_):
    return [float(os.environ.get("RANK", 0))] * len(completion_ids)


def place_in_batch(completion_ids, **_):
    return list(range(len(completion_ids)))


def fails_on_one_row(completion_ids, question, **_):
    if question[0] == "Say be.":
        raise ValueError("no good")
    return toy.low_ids(completion_ids)


def stops_rank_1_in_step_3(completion_ids, trainer_state, **_):
    if trainer_state.global_step == 2 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)
    return toy.low_ids(completion_ids)


def hangs_up(messages):
    raise ConnectionError


def train_each(path, runs):
    """Each run's folder, or its error."""
    results = []
    for output, sections in runs:
        try:
            results.append(toy.train(path, output, **sections).path)
        except (truestep.UserError, truestep.RunFailed, truestep.Interrupted) as error:
            results.append(error)
    return results


def assert_same_run(ours, theirs):
    for line, expected in zip(*(toy.lines(run / "metrics.jsonl") for run in (ours, theirs)), strict=True):
        assert line.keys() == expected.keys()
        for key in (key for key in line if "seconds" not in key):
            assert line[key] == pytest.approx(expected[key], rel=1e-3, abs=2e-5), key
    for file in theirs.glob("samples/*"):
        found, wanted = (toy.lines(run / "samples" / file.name) for run in (ours, theirs))
        assert [(s["completion_ids"], s["reward"]) for s in found] == [
            (s["completion_ids"], s["reward"]) for s in wanted
        ]
    torch.testing.assert_close(
        *(load_file(run / "model/model.safetensors") for run in (ours, theirs)), atol=1e-5, rtol=0
    )


@pytest.mark.slow
def test_a_run_may_move_between_ranks_and_engines_and_stays_the_same_run(tiny_llama, tmp_path):
    whole_batch = {"fn": place_in_batch, "whole_batch": True, "weight": 0.01}
    settings = SETTINGS | {"rewards": [toy.low_ids, whole_batch]}
    toy.train(tiny_llama, tmp_path / "moved", **settings, steps=1)
    engines = {2: TWO, 3: {"name": "megatron", "pipeline_parallel": 2}, 4: {"name": "megatron", "tensor_parallel": 2}}
    legs = [(tmp_path / "moved", settings | {"steps": steps, "engine": engine}) for steps, engine in engines.items()]
    assert forked.on_ranks(2, train_each, tiny_llama, legs)[0] == [tmp_path / "moved"] * 3
    moved = toy.train(tiny_llama, tmp_path / "moved", **settings, steps=5)
    assert_same_run(moved.path, toy.train(tiny_llama, tmp_path / "single", **settings, steps=5).path)


@pytest.mark.slow
def test_demonstrations_and_teachers_give_the_same_run_on_two_ranks(models, tmp_path):
    pairs = [{"prompt": row["question"], "chosen": "yes" * n, "rejected": "no"} for n, row in enumerate(toy.ROWS, 1)]
    runs = {
        "dpo": SETTINGS | {"algorithm": {"name": "dpo"}, "rows": pairs, "eval_rows": pairs[:3]},
        "distill": SETTINGS | {"algorithm": {"name": "distill"}, "teacher": {"path": models["qwen3"], "top_k": 8}},
    }
    spread = [(tmp_path / name, sections | {"engine": TWO}) for name, sections in runs.items()]
    for ours, sections in zip(forked.on_ranks(2, train_each, models["llama"], spread)[0], runs.values(), strict=True):
        theirs = toy.train(models["llama"], tmp_path / f"single-{ours.name}", **sections).path
        assert_same_run(ours, theirs)


@pytest.mark.slow
def test_episodes_give_the_same_run_on_every_engine(tiny_llama, tmp_path):
    environment = {"factory": playground.Counter, "respond": playground.chat}
    settings = SETTINGS | {"environment": environment, "rewards": [playground.low_ids]}
    engines = [TWO, {"name": "megatron", "pipeline_parallel": 2}, {"name": "megatron", "tensor_parallel": 2}]
    runs = [(tmp_path / str(number), settings | {"engine": engine}) for number, engine in enumerate(engines)]
    single = toy.train(tiny_llama, tmp_path / "single", **settings)
    assert single.metrics[1]["turns_mean"] > 2
    for ours in forked.on_ranks(2, train_each, tiny_llama, runs)[0]:
        assert_same_run(ours, single.path)


@pytest.mark.ranks
def test_each_rank_serves_its_own_agents(tiny_llama, tmp_path):
    settings = SETTINGS | {"environment": {"agent": programs.goes_back, "workers": 1}}
    single = toy.train(tiny_llama, tmp_path / "single", **settings)
    assert single.metrics[1]["turns_mean"] == 3
    (ours,) = forked.on_ranks(2, train_each, tiny_llama, [(tmp_path / "two", settings | {"engine": TWO})])[0]
    assert_same_run(ours, single.path)


def sometimes_equal(completion_ids, question, **_):
    return [0.0] * len(question) if len(question[0]) % 2 else toy.low_ids(completion_ids)


def train_noting_what_is_held(path, runs):
    """Also the most groups that this rank was ever given to update."""
    held, update = [], Learner.update
    Learner.update = lambda self, groups, *others: held.append(len(groups)) or update(self, groups, *others)
    return train_each(path, runs), max(held)


@pytest.mark.slow
def test_ranks_hold_only_their_shares_even_empty_ones_and_the_run_stays_the_same(models, tmp_path):
    few = SETTINGS | {"rollout": SETTINGS["rollout"] | {"prompts_per_step": 2}, "eval_rows": toy.ROWS[:2], "steps": 2}
    rewards = [sometimes_equal, {"fn": place_in_batch, "whole_batch": True, "weight": 0}]
    pairs = [{"prompt": row["question"], "completion": "yes" * n} for n, row in enumerate(toy.ROWS, 1)]
    teacher = {"path": models["qwen3"], "top_k": 0}
    runs = {
        "resampled": few | {"algorithm": {"name": "dapo", "whiten": True, "overlong_penalty": 0}, "rewards": rewards},
        "exact": few | {"algorithm": {"name": "distill", "loss": "jsd", "router_aux_coef": 0.1}, "teacher": teacher},
        "sft": few | {"algorithm": {"name": "sft"}, "rows": pairs, "eval_rows": pairs[:2], "rewards": ()},
    }
    split = {"data_parallel": 2, "context_parallel": 2, "expert_parallel": 4}
    spread = [(tmp_path / name, sections | {"engine": split}) for name, sections in runs.items()]
    by_rank = forked.on_ranks(4, train_noting_what_is_held, models["qwen3_moe"], spread)
    assert [held for _, held in by_rank][1:] == [1, 0, 0]
    for ours, sections in zip(by_rank[0][0], runs.values(), strict=True):
        assert_same_run(ours, toy.train(models["qwen3_moe"], tmp_path / f"single-{ours.name}", **sections).path)


def test_every_rank_merges_the_run_that_it_starts_from_and_is_taught_by(tiny_llama, tmp_path):
    first = str(toy.train(tiny_llama, tmp_path / "first", steps=1, model={"lora": {"rank": 2}}).path)
    distilled = {"algorithm": {"name": "distill", "loss": "jsd"}, "teacher": {"path": first, "top_k": 0}}
    runs = [(tmp_path / "second", {"engine": TWO, "steps": 1} | distilled)]
    assert forked.on_ranks(2, train_each, first, runs)[0] == [tmp_path / "second"]


def train_counting_rows_read(path, runs):
    read, append = [], rowset._Spool._append
    rowset._Spool._append = lambda self, row: read.append(row) or append(self, row)
    return train_each(path, runs), len(read)


def test_only_the_first_rank_reads_the_rows(tiny_llama, tmp_path):
    runs = [(tmp_path, {"engine": TWO, "steps": 1})]
    assert forked.on_ranks(2, train_counting_rows_read, tiny_llama, runs) == [
        ([tmp_path], len(toy.ROWS)),
        ([tmp_path], 0),
    ]


def train_without_a_sampler(path, runs):
    BuiltinSampler.load_weights = assembly.load_trainable = None
    return train_each(path, runs)


def test_ranks_that_never_sample_keep_no_copy_of_the_model_for_it(tiny_llama, tmp_path):
    rows = [{"prompt": row["question"], "completion": "yes"} for row in toy.ROWS]
    sft = {"algorithm": {"name": "sft"}, "rewards": (), "rows": rows, "model": {"lora": {"rank": 2}}}
    legs = [(tmp_path / "two", sft | {"engine": TWO, "steps": steps}) for steps in (1, 3)]
    assert forked.on_ranks(2, train_without_a_sampler, tiny_llama, legs)[0] == [tmp_path / "two"] * 2
    expected = [line["loss"] for line in toy.train(tiny_llama, tmp_path / "one", **sft, steps=3).metrics]
    assert [line["loss"] for line in toy.lines(tmp_path / "two/metrics.jsonl")] == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def endings(tiny_llama, tmp_path_factory):
    folder, in_order = tmp_path_factory.mktemp("endings"), {"data": {"shuffle": False}}
    (folder / "taken").mkdir()
    (folder / "taken/thesis.tex").write_text("mine")
    runs = {
        "spread": {"rewards": [by_rank]},
        "contained": in_order | {"rewards": [fails_on_one_row], "scoring": {"max_failure_share": 0.5}},
        "failing": in_order | {"rewards": [fails_on_one_row]},
        "stopped": {"rewards": [stops_rank_1_in_step_3], "steps": 5},
        "broken": {"environment": {"respond": hangs_up, "in_process": True}},
        "taken": {},
        "miscounted": {"engine": {"data_parallel": 4}},
    }
    by_ranks = forked.on_ranks(2, train_each, tiny_llama, [(folder / name, run) for name, run in runs.items()])
    assert list(map(repr, by_ranks[0])) == list(map(repr, by_ranks[1]))
    return dict(zip(runs, by_ranks[0], strict=True)) | {"folder": folder}


def test_each_rank_scores_its_share_of_the_groups(endings):
    assert [line["reward"] for line in toy.lines(endings["spread"] / "samples/step-000001.jsonl")] == [0] * 4 + [1] * 4


def test_an_environment_is_judged_by_the_calls_of_all_ranks(endings):
    assert isinstance(endings["broken"], truestep.RunFailed) and "8 of 8" in str(endings["broken"])


def test_failures_of_rewards_are_counted_over_all_ranks(endings):
    assert toy.lines(endings["contained"] / "metrics.jsonl")[0]["reward_failures"] == 4
    assert isinstance(endings["failing"], truestep.RunFailed) and "no good" in str(endings["failing"])


def test_a_signal_to_one_rank_stops_all_with_the_last_whole_step_saved(endings):
    assert isinstance(endings["stopped"], truestep.Interrupted)
    assert [checkpoint.step for checkpoint in list_checkpoints(endings["folder"] / "stopped", "step")] == [2]


def test_mistakes_reach_every_rank(endings):
    assert isinstance(endings["taken"], truestep.UserError) and os.listdir(endings["folder"] / "taken") == [
        "thesis.tex"
    ]
    assert "2 ranks were started, but the recipe asks for engine.data_parallel 4" in str(endings["miscounted"])


def train_until_the_disk_of_rank_1_is_full(path, output):
    save, calls = fsdp.save_tensors, []

    def failing(*arguments):
        calls.append(1)
        if os.environ["RANK"] == "1" and len(calls) > 2:
            raise OSError(28, "No space left on device")
        save(*arguments)

    fsdp.save_tensors = failing
    return train_each(path, [(output, {"checkpoint": {"every": 1}})])[0]


def test_a_full_disk_on_one_rank_ends_all_with_the_last_checkpoint_intact(tiny_llama, tmp_path):
    for error in forked.on_ranks(2, train_until_the_disk_of_rank_1_is_full, tiny_llama, tmp_path / "run"):
        assert isinstance(error, truestep.RunFailed) and "No space left" in str(error)
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000001"]
    assert len(toy.train(tiny_llama, tmp_path / "run").metrics) == 2


def train_without_memory(path, output):
    def failing(*_):
        raise torch.OutOfMemoryError("out of memory")

    fsdp.FsdpEngine.forward_backward = failing
    return train_each(path, [(output, {"engine": {"offload": True}})])[0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_running_out_of_memory_in_a_sharded_engine_ends_the_run_with_the_remedy(tiny_llama, tmp_path, ranks):
    for error in forked.on_ranks(ranks, train_without_memory, tiny_llama, tmp_path / "run"):
        assert isinstance(error, truestep.RunFailed) and "Lower engine.tokens_per_pass" in str(error)


def train_until_rank_1_cannot_sample(path, output):
    collect = BuiltinSampler.collect

    def failing(sampler, ticket):
        if os.environ["RANK"] == "1" and sampler._version == 1:
            raise torch.OutOfMemoryError("out of memory")
        return collect(sampler, ticket)

    BuiltinSampler.collect = failing
    return train_each(path, [(output, {})])[0]


def test_running_out_of_memory_in_one_ranks_sampler_keeps_the_last_step(tiny_llama, tmp_path):
    for error in forked.on_ranks(2, train_until_rank_1_cannot_sample, tiny_llama, tmp_path):
        assert isinstance(error, truestep.RunFailed) and "Lower sampler.max_rows" in str(error)
    assert os.listdir(tmp_path / "checkpoints") == ["step-000001"]
