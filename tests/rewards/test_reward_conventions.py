import asyncio
import json
from collections.abc import Callable
from functools import partial

import numpy as np
import pytest
from reward_batches import batch, scorer

from truestep.errors import RunFailed, UserError
from truestep.records import Row
from truestep.rewards.records import Sample

CHAT = [{"role": "user", "content": "Q"}]
VERL_ADDS = {"num_turns": 2, "rollout_reward_scores": {}}


def score(samples, *rewards, **scoring):
    with scorer(*rewards, in_process=True, **scoring) as scoring_run:
        return scoring_run.score(samples, step=3, total_steps=10)


class Length:
    def __init__(self, scale=1):
        self.scale = scale

    def __call__(self, completion_ids, **kwargs):
        return [self.scale * len(ids) for ids in completion_ids]


def get_length_reward(scale, **options) -> Callable:
    return Length(float(scale))


@pytest.mark.parametrize(
    ("fn", "kwargs", "totals"),
    [
        (get_length_reward, {"scale": 3}, [3, 6]),
        (partial(get_length_reward, scale=4), {}, [4, 8]),
        (Length, {"scale": 5}, [5, 10]),
        (Length, {}, [1, 2]),
        (lambda scale=6: Length(scale), {}, [6, 12]),
        (lambda texts: lambda solution_str: solution_str in texts, {"texts": ["bb"]}, [0, 1]),
        # These are rewards, though their settings are all given or have defaults.
        (lambda texts=(), scale=1: [scale] * len(texts), {"scale": 7}, [7, 7]),
        (lambda scale, **given: [scale] * len(given["texts"]), {"scale": 8}, [8, 8]),
        (lambda level, scale: [scale * each for each in level], {"scale": 2}, [18, 18]),
        (lambda level=None: list(level), {}, [9, 9]),
        (lambda level=(): list(level), {}, [9, 9]),
    ],
)
def test_a_factory_takes_the_kwargs_and_a_reward_is_not_taken_for_one(fn, kwargs, totals):
    assert score(batch("a bb", level=9), {"fn": fn, "kwargs": kwargs}).totals == totals


def test_a_factory_is_called_once():
    made = []
    score(batch("a", "b"), lambda: made.append(1) or Length())
    assert made == [1]


@pytest.mark.parametrize(
    ("prompt", "reward", "hint"),
    [
        ("Q", lambda completions: [each[0]["content"] for each in completions], "hold strings.*`question`"),
        (CHAT, lambda completions: [each.strip() for each in completions], "hold message lists.*`texts`"),
        (CHAT, lambda completions: [float(each) for each in completions], "hold message lists.*`texts`"),
    ],
)
def test_a_reward_for_the_other_kind_of_completion_is_told_so(prompt, reward, hint):
    with pytest.raises(RunFailed, match=hint):
        score([Sample(Row(prompt), "a", [1], 0)], reward)


def test_a_trl_function_gets_trls_arguments_a_group_at_a_time():
    seen = []

    def spy(**kwargs):
        seen.append(kwargs)
        return [0] * len(kwargs["texts"])

    plain, chat = Row("Q", {"level": 1}), Row(CHAT, {"topic": "sums"})
    score([Sample(plain, "a", [1], 0), Sample(plain, "b", [2, 3], 0), Sample(chat, "c", [4], 1)], spy)
    first, second = seen
    state = first.pop("trainer_state")
    assert (state.global_step, state.max_steps) == (2, 10)
    assert callable(first.pop("log_extra")) and callable(first.pop("log_metric"))
    assert first == {
        "prompts": ["Q", "Q"],
        "completions": ["a", "b"],
        "texts": ["a", "b"],
        "completion_ids": [[1], [2, 3]],
        "level": [1, 1],
        "topic": [None, None],
    }
    assert (second["prompts"], second["completions"]) == ([CHAT], [[{"role": "assistant", "content": "c"}]])


def test_whole_batch_hands_over_all_groups_at_once():
    def size(texts):
        return [len(texts)] * len(texts)

    scored = score(batch("a b", "c"), size, {"fn": size, "whole_batch": True})
    assert scored.by_reward == {"size": [2, 2, 1], "size_2": [3, 3, 3]}


def test_a_verl_function_gets_verls_arguments_and_its_dict_is_logged():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        right = solution_str == ground_truth
        return {"score": right * kwargs["prize"], "acc": np.bool_(right), "seen": (data_source, extra_info, kwargs)}

    columns = {"data_source": "mine", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 0}, "answer": "5"}
    scored = score(batch("4 5 6 7", **columns), {"fn": compute_score, "name": "own", "kwargs": {"prize": 2}})
    assert scored.totals == [2, 0, 0, 0]
    assert scored.metrics == {"own/acc": 0.25}
    assert scored.extras[0] == {"own/acc": True, "own/seen": ["mine", {"index": 0, **VERL_ADDS}, {"prize": 2}]}
    assert columns["extra_info"] == {"index": 0}


def test_a_verl_function_runs_on_plain_rows():
    def compute_score(data_source, solution_str, ground_truth, extra_info):
        return solution_str == ground_truth and not data_source and extra_info == VERL_ADDS

    assert score(batch("007 7", answer="007"), compute_score).totals == [1, 0]


def test_trls_loggers_reach_the_metrics_and_the_samples_as_json():
    def logs(texts, log_extra, log_metric):
        log_metric("size", np.float32(len(texts)))
        log_extra("odd", [{1: float("nan"), "set": {text}} for text in texts])
        return [0] * len(texts)

    scored = score(batch("a b c", "d"), logs)
    assert scored.metrics == {"logs/size": 2}
    assert json.loads(json.dumps(scored.extras, allow_nan=False))[3] == {"logs/odd": {"1": None, "set": "{'d'}"}}


def test_none_does_not_apply_and_the_other_rewards_are_still_summed():
    scored = score(
        batch("a b c d"), lambda texts: [1, None, 0, None], {"fn": lambda texts: [1, 1, None, None], "weight": 0.5}
    )
    assert scored.totals == [1.5, 0.5, 0, None]
    assert scored.by_reward == {"lambda": [1, None, 0, None], "lambda_2": [1, 1, None, None]}
    assert scored.failed == 0


def test_a_step_to_which_no_reward_applies_is_pointed_out(caplog):
    assert score(batch("a b"), lambda solution_str: None).totals == [None, None]
    assert "No reward applies" in caplog.text


def test_no_rewards_or_no_samples_score_nothing():
    assert score(batch("a b")).totals == [None, None]
    assert score([], "gsm8k").by_reward == {"gsm8k": []}


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -np.inf, 10**400])
def test_a_score_that_is_not_finite_leaves_its_sample_unscored(bad):
    scored = score(batch("a b c d"), lambda texts: [1, bad, 0, 1], lambda texts: [1] * 4)
    assert (scored.totals, scored.failed, scored.timed_out) == ([2, None, 1, 2], 1, 0)


@pytest.mark.parametrize(
    "result",
    [(True, False), np.array([1, 0]), np.array([[1.0], [0.0]]), [np.float16(1), np.bool_(False)], iter([1, 0])],
)
def test_numbers_come_in_many_types(result):
    totals = score(batch("a b"), lambda texts: result).totals
    assert totals == [1, 0] and {type(total) for total in totals} == {float}


def test_tensors_are_numbers_too():
    import torch

    whole, singly = torch.tensor([1.0, 0.0], requires_grad=True), [torch.tensor(1), torch.tensor([0.0])]
    assert score(batch("a b"), lambda texts: whole, lambda texts: singly).totals == [2, 0]


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda texts: [1], "1 values for 2 completions"),
        (lambda texts: [1, 2, 3], "whole_batch"),
        (lambda texts: [1, "1"], "the str '1'"),
        (lambda texts: [1, [1, 2]], "the list"),
        (lambda texts: "10", "the str '10'"),
        (lambda texts: 1.0, "the float"),
        (lambda texts: None, "returned None"),
        (lambda **settings: len, "-> Callable"),
        (lambda texts: {0: 1, 1: 0}, "the dict"),
        (lambda solution_str: "1", "the str"),
        (lambda solution_str: 1j, "the complex"),
        (lambda solution_str: {"reward": 1}, "without 'score'"),
    ],
)
def test_a_wrong_type_or_length_is_refused_at_once(reward, cause):
    with pytest.raises(UserError, match=f"'lambda', on line 1, .*{cause}"):
        score(batch("a b"), reward, max_failure_share=1)


def test_an_error_costs_only_its_sample_and_is_shown_once_with_its_row(caplog):
    with scorer(lambda texts: [1 / int(text) for text in texts], in_process=True) as scoring_run:
        for step in (1, 2):
            scored = scoring_run.score(batch("1 2", "4 0 1"), step, 2)
    assert (scored.totals, scored.failed) == ([1, 0.5, 0.25, None, 1], 1)
    assert "ZeroDivisionError" in scored.extras[3]["lambda/error"]
    assert caplog.text.count("Traceback") == 1 and "line 2, raised ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("whole_batch", [False, True])
def test_the_rest_of_a_group_is_still_compared_with_each_other(whole_batch):
    def rank(texts):
        numbers = [int(text) for text in texts]
        return [sorted(numbers).index(number) for number in numbers]

    assert score(batch("30 x 10 20"), {"fn": rank, "whole_batch": whole_batch}).totals == [2, None, 0, 1]


def test_a_reward_that_fails_only_on_whole_groups_is_not_passed_over():
    with pytest.raises(RunFailed, match="ValueError"):
        score(batch("1 2"), lambda texts: [float(" ".join(texts))])


def test_the_run_stops_only_past_the_failure_share():
    def reward(solution_str):
        return 1 / int(solution_str)

    assert score(batch("0 1 1 1"), reward).failed == 1
    with pytest.raises(RunFailed, match=r"2 of 4 samples.*scoring.max_failure_share.*line 1.*ZeroDivisionError"):
        score(batch("0 0 1 1"), reward)


def test_async_rewards_work_inside_a_notebooks_running_loop():
    class Judge:
        async def __call__(self, texts, scale):
            await asyncio.sleep(0)
            return [scale * int(text) for text in texts]

    async def cell():
        return score(batch("1 2", scale=0), partial(Judge(), scale=10)).by_reward

    assert asyncio.run(cell()) == {"Judge": [10, 20]}


def test_a_reward_cannot_alter_the_rows():
    def meddle(prompts, tests):
        prompts[0].pop().clear()
        tests[0]["cases"].clear()
        return [1]

    row = Row([{"role": "user", "content": "Q"}], {"tests": {"cases": [1]}})
    assert score([Sample(row, "a", [1], 0)], meddle).totals == [1]
    assert (row.prompt, row.columns) == (CHAT, {"tests": {"cases": [1]}})


@pytest.mark.parametrize("reward", ["gsm8k", lambda completions, answer: [], lambda solution_str, ground_truth: 0])
def test_a_missing_column_is_refused_with_the_columns_that_there_are(reward):
    samples = batch("a", label="4")
    with scorer(reward) as scoring_run:
        for attempt in (lambda: scoring_run.try_on([samples[0].row]), lambda: scoring_run.score(samples, 1, 1)):
            with pytest.raises(UserError, match=r"'answer'|'ground_truth'") as caught:
                attempt()
            assert "columns are: label." in str(caught.value) and "data.columns" in str(caught.value)


def test_a_step_may_lack_a_column_that_other_rows_have():
    with scorer("gsm8k", lambda tests: [test is None for test in tests], in_process=True) as scoring_run:
        scoring_run.try_on([Row("Q", {"answer": "4"}), Row("Q", {"tests": "x"})])
        assert scoring_run.score(batch("4", answer="4"), 1, 1).totals == [2]


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        (["gsm8"], "Did you mean 'gsm8k'"),
        (["regex_format"], "needs a pattern"),
        ([{"fn": "regex_format", "kwargs": {"pattern": "("}}], "not a regular expression"),
        ([{"fn": "gsm8k", "kwargs": {"tolerance": 1}}], "takes no 'tolerance'"),
        ([{"fn": "gsm8k", "name": "a"}, {"fn": "math", "name": "a"}], "two rewards are named 'a'"),
        ([lambda texts, /: []], "positional-only"),
        ([dict], "is a class"),
        ([get_length_reward], r"rewards\[0\].kwargs.*missing a required argument: 'scale'"),
        ([{"fn": Length, "kwargs": {"scael": 1}}], "Did you mean 'scale'"),
        ([{"fn": get_length_reward, "kwargs": {"scale": "x"}}], "making the reward raised ValueError"),
        ([{"fn": lambda solution_str: 0, "whole_batch": True}], "one sample at a time"),
    ],
)
def test_a_bad_entry_is_refused_before_anything_runs(rewards, message):
    with pytest.raises(UserError, match=message):
        scorer(*rewards)


def test_a_trial_scores_the_rows_own_answers_and_only_warns(caplog):
    def broken(texts):
        raise KeyError("oops")

    def stingy(texts, answer):
        return [0] * len(texts)

    rows = [Row("Q", {"answer": answer}, f"line {answer}") for answer in (4, "5")]
    with scorer("gsm8k", "think_format", broken, stingy, lambda texts: "x", in_process=True) as scoring_run:
        lines = scoring_run.try_on(rows)
    assert [line.split(" on ")[0] for line in lines] == [
        "gsm8k: 1, 1",
        "think_format: 0, 0",
        "broken: failed, failed",
        "stingy: 0, 0",
        "lambda: failed, failed",
    ]
    assert [record.getMessage().split("'")[1] for record in caplog.records] == ["broken", "stingy", "lambda"]


def test_a_trial_uses_verls_worked_solution_and_refuses_an_unknown_data_source():
    columns = {"reward_model": {"ground_truth": "4"}, "extra_info": {"answer": "2+2=4\n#### 4"}}
    known, unknown = (Row("Q", {**columns, "data_source": name}, name) for name in ("openai/gsm8k", "mine"))
    with scorer("by_data_source", in_process=True) as scoring_run:
        assert scoring_run.try_on([known])[0].startswith("by_data_source: 1 ")
        with pytest.raises(UserError, match="mine: by_data_source has no rule"):
            scoring_run.check_every_row([known] * 10 + [unknown])


def test_a_function_that_names_no_argument_gets_the_form_that_the_recipe_gives():
    seen = []
    score(batch("a b", answer="7"), {"fn": lambda *_, **given: seen.append(given) or 1, "form": "verl"})
    assert [(given["solution_str"], given["ground_truth"]) for given in seen] == [("a", "7"), ("b", "7")]
    with pytest.raises(UserError, match="built in"):
        score(batch("a", answer="7"), {"fn": "gsm8k", "form": "verl"})
