import json
import math
import random
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from truestep.errors import UserError
from truestep.metrics.significance import Estimate, margin
from truestep.metrics.warning_signs import WarningSigns
from truestep.runs import report
from truestep.runs.logs import json_line
from truestep.runs.report import LiveReport, verdict, write_report
from truestep.runs.report.curves import MAX_POINTS, thin
from truestep.runs.report.findings import comparisons
from truestep.runs.report.reading import read_runs


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def make_run(folder, lines=(), recipe=None, dtype="float32", samples=None, fingerprints=None):
    write_lines(folder / "metrics.jsonl", lines)
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe or {"algorithm": {"name": "grpo"}}))
    facts = {"features": {"shared_prompts": True}, "dtype": dtype, "fingerprints": fingerprints or {}}
    (folder / "run.json").write_text(json.dumps(facts))
    for name, rows in (samples or {}).items():
        write_lines(folder / "samples" / f"{name}.jsonl", rows)
    return folder


def sample(tokens, **fields):
    text = {"prompt": "2 + 2?", "completion": "".join(tokens), "tokens": tokens, "logprobs": [-0.5] * len(tokens)}
    return {"group": 0, "origin": "row 1", "reward": 1.0, "finish_reason": "stop"} | text | fields


def evaluation(step, mean, stderr, kind="reward", rows=128):
    key = "eval_reward_mean" if kind == "reward" else f"eval_{kind}"
    return {"step": step, key: mean, f"eval_{kind}_stderr": stderr, "eval_rows": rows}


def steps(count=40, **metrics):
    """A metric is a constant, or a function of the step."""
    return [{"step": s} | {k: v(s) if callable(v) else v for k, v in metrics.items()} for s in range(1, count + 1)]


def page_data(tmp_path, *runs):
    write_report(runs, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'<script type="application/json" id="data">(.*?)</script>', page)[1])


def test_the_verdict_gives_before_after_and_the_margin(tmp_path):
    run = make_run(tmp_path, [evaluation(0, 0.28, 0.03), evaluation(15, 0.61, 0.04)])
    assert verdict(run) == [
        "Held-out reward rose from 0.280 at step 0 to 0.610 at step 15, on 128 rows: "
        "a change of +0.330 ± 0.099 (95%), beyond noise."
    ]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([evaluation(0, 0.5, 0.03), evaluation(9, 0.59, 0.04)], "no clear change"),
        ([evaluation(0, 0.5, 0.0), evaluation(9, 0.5, 0.0)], "no clear change"),
        ([evaluation(0, 0.5, 0.03), evaluation(9, 0.39, 0.04)], "reward fell"),
        ([evaluation(0, 0.0, 0.0, rows=2), evaluation(9, 1.0, 0.0, rows=2)], "too few to tell"),
        (
            [evaluation(0, 1.133, 0.046, "loss", 9), evaluation(9, 0.01, 0.005, "loss", 9)],
            "on 9 rows: a change of -1.123 ± 0.107 (95%), beyond noise",
        ),
        ([evaluation(0, 0.0, 0.0, rows=9), evaluation(9, 3 / 9, 1 / 6, rows=9)], "no clear change"),
        ([evaluation(0, 0.0, 0.0, rows=9), evaluation(9, 1.0, 0.0, rows=9) | {"eval_unscored": 6}], "too few to tell"),
        ([evaluation(0, 0.2, None), evaluation(9, 0.9, None)], "may be noise"),
        ([evaluation(0, 2.0, 0.1, "divergence"), evaluation(9, 1.0, 0.1, "divergence")], "divergence fell"),
        ([evaluation(0, 2.0, 0.1, "loss"), evaluation(9, 3.0, 0.1, "loss")], "loss rose"),
        ([evaluation(0, 0.5, 0.03)], "0.500 ± 0.059 (95%) at step 0, the only such evaluation"),
        (steps(reward_mean=lambda s: s / 40, loss=0.0), "Training reward rose from 0.075 in the first 5 steps"),
        (steps(loss=lambda s: 50 - s), "Training loss fell"),
        (steps(3, reward_mean=lambda s: s), "too few steps"),
        ([], "No step has finished"),
    ],
)
def test_the_verdict_claims_no_more_than_the_numbers_show(tmp_path, lines, words):
    assert words in verdict(make_run(tmp_path, lines))[0]


def test_noise_is_rarely_called_a_change(tmp_path):
    rng, claims = random.Random(0), 0
    for _ in range(200):
        means = [sum(rng.random() < 0.4 for _ in range(128)) / 128 for _ in range(2)]
        lines = [evaluation(step, mean, math.sqrt(mean * (1 - mean) / 127)) for step, mean in enumerate(means)]
        claims += "beyond noise" in verdict(make_run(tmp_path, lines))[0]
    assert 2 <= claims <= 18


@pytest.mark.parametrize("count", [2, 3, 4, 5, 9, 30, 128, 1001, 50_000])
def test_margins_are_students_and_welchs(count):
    assert margin(Estimate(0, 0.5, count)) == pytest.approx(0.5 * stats.t.ppf(0.975, count - 1), rel=2e-3)
    rng = random.Random(count)
    a, b = ([rng.gauss(0, spread) for _ in range(size)] for spread, size in ((1, min(count + 6, 500)), (3, 12)))
    low, high = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert 1 <= round(margin(Estimate.of(a), Estimate.of(b)) / ((high - low) / 2), 9) < 1.04  # whole degrees


@pytest.mark.parametrize("rows", [6, 9, 15])
def test_few_rows_that_are_right_or_wrong_are_rarely_called_a_change(rows):
    scores = [Estimate.of([1] * right + [0] * (rows - right)) for right in range(rows + 1)]
    claims = [[abs(a.mean - b.mean) > margin(a, b) for a in scores] for b in scores]
    for share in (0.1, 0.3, 0.5):
        chances = stats.binom.pmf(range(rows + 1), rows, share)
        assert chances @ claims @ chances < 0.06


def test_a_supervised_run_with_rewards_is_judged_by_both(tmp_path):
    scores = [(0, 0.1, 2.0), (5, 0.3, 0.5), (9, 0.6, 1.0)]
    lines = [evaluation(step, reward, 0.03) | evaluation(step, loss, 0.03, "loss") for step, reward, loss in scores]
    run = make_run(tmp_path / "run", [line | {"loss": 1.0} for line in lines], {"algorithm": {"name": "sft"}})
    assert [text[:20] for text in verdict(run)] == ["Held-out reward rose", "Held-out loss fell f"]
    assert [chart["metric"] for chart in page_data(tmp_path, run)["charts"][:3]] == [
        "eval_reward_mean",
        "eval_loss",
        "loss",
    ]


def test_scores_of_two_eras_are_neither_compared_nor_joined(tmp_path):
    lines = [evaluation(0, 0.1, 0.03), *(evaluation(step, 0.6, 0.03) | {"eval_era": 1} for step in (5, 9))]
    [said] = verdict(run := make_run(tmp_path / "run", lines))
    assert "no clear change: from 0.600 at step 5" in said and "Earlier scores do not compare" in said
    curves = page_data(tmp_path, run)["charts"][0]["curves"]
    assert [curve["points"] for curve in curves] == [[[0, 0.1]], [[5, 0.6], [9, 0.6]]]


def scored(mean=0.6, rows=128, weight=1.0, fingerprint="a"):
    recipe = {"rewards": [{"fn": "gsm8k", "weight": weight}]}
    return {
        "lines": [evaluation(9, mean, 0.04, rows=rows)],
        "recipe": recipe,
        "fingerprints": {"data.eval": fingerprint},
    }


@pytest.mark.parametrize(
    ("other", "words", "charts"),
    [
        (scored(0.65), "a difference of +0.050 ± 0.111 (95%), within noise.", 1),
        (scored(0.4), "a difference of -0.200 ± 0.111 (95%), beyond noise. The better is a.", 1),
        (scored(fingerprint="b"), "b and a were scored on other rows", 2),
        (scored(rows=64), "b and a were scored on other rows", 2),
        (scored(weight=2.0), "b and a were scored by other rewards", 2),
        ({"lines": steps(2, loss=1.0)}, "no held-out score in common", 1),
    ],
)
def test_runs_are_compared_only_where_they_were_scored_alike(tmp_path, other, words, charts):
    runs = [make_run(tmp_path / "a", **scored()), make_run(tmp_path / "b", **other)]
    [finding] = comparisons(read_runs(runs))
    assert words in finding.text
    assert [chart["metric"] for chart in page_data(tmp_path, *runs)["charts"]].count("eval_reward_mean") == charts
    assert words in (tmp_path / "report.html").read_text()


def test_every_run_has_its_own_colour(tmp_path):
    data = page_data(tmp_path, *(make_run(tmp_path / str(index)) for index in range(20)))
    assert len({run["colour"] for run in data["runs"]}) == 20


def rewarded(no_signal=1.0, **rewards):
    """A step's metrics. Each reward is its mean and its spread."""
    line = {"no_signal_share": no_signal, "updates": int(no_signal < 1), "unscored": 0}
    for suffix, (mean, spread) in {"": (1.0, 0.0), **{f"/{name}": of for name, of in rewards.items()}}.items():
        line |= {f"reward_mean{suffix}": mean, f"reward_std{suffix}": spread}
    return line


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        (rewarded(a=(0.35, 0)), "'a' gave 0.35 to every sample. A constant teaches nothing"),
        (rewarded(a=(0, 0)), "'a' gave 0 to every sample. Either the reward never fires, or the task is too hard."),
        (rewarded(a=(0, 0)) | {"truncated_share": 1}, "too hard. Every completion was cut off. Raise"),
        (rewarded(a=(1, 0), b=(0, 0)), "'a' gave 1 to every sample, and the reward 'b' gave 0 to every sample"),
        (rewarded(a=(0.5, 0.5), b=(1, 0)), "apart. As for the other rewards, each group's rewards were equal"),
        (rewarded(0.25, a=(0.5, 0.5), b=(1, 0)), "the reward 'b' gave 1 to every sample."),
        (rewarded(a=(0.5, 0.5)), "each group's rewards were equal"),
        (rewarded(a=(1, 0)) | {"reward_mean/a": lambda step: step % 2}, "each group's rewards were equal"),
    ],
)
def test_the_log_and_the_first_line_name_the_same_cause(tmp_path, caplog, metrics, words):
    signs = WarningSigns({})
    for line in (lines := steps(8, **metrics)):
        signs.watch(line["step"], line)
    assert words in caplog.messages[-1] and words in verdict(make_run(tmp_path, lines))[0]


def test_a_reward_that_is_only_reported_may_be_constant(tmp_path, caplog):
    lines = steps(8, **rewarded(0.25, a=(0.5, 0.5), b=(1, 0)))
    for signs in (WarningSigns({"b": 0}), WarningSigns({}, learns_from_rewards=False)):
        for line in lines:
            signs.watch(line["step"], line)
    assert caplog.messages == []
    for recipe in ({"rewards": ["a.py:a", {"fn": "a.py:b", "weight": 0.0}]}, {"algorithm": {"name": "distill"}}):
        assert "'b'" not in "".join(verdict(make_run(tmp_path, lines, recipe)))


@pytest.mark.parametrize(("scores", "is_named"), [((0.5, 0.5), True), ((0.0, 1.0), False)])
def test_a_released_runs_samples_tell_a_constant_reward_from_a_constant_mean(tmp_path, scores, is_named):
    lines = steps(2, reward_mean=0.5, no_signal_share=0.0, updates=1, **{"reward_mean/a": 0.5})
    samples = {"step-000001": [sample(["x"], rewards={"a": score}) for score in scores]}
    said = verdict(make_run(tmp_path, lines, samples=samples))[0]
    assert said.startswith("No step learned from the rewards: the reward 'a' gave 0.5") == is_named


def test_a_teacher_goes_on_teaching_when_no_reward_applies(caplog):
    signs = WarningSigns({})
    for step in range(1, 9):
        signs.watch(step, {"divergence": 0.5, "unscored": 8, "no_signal_share": 0.0, "updates": 1})
    assert caplog.messages[-1].startswith("Step 8 learned only from the teacher: no reward applied")


@pytest.mark.parametrize(
    ("prompts", "titles"),
    [
        (["<u>\nWhat is 12 + 3?<e>\n<a>", "<u>\nWhat is 15 + 3?<e>\n<a>"], ["What is 12 + 3?", "What is 15 + 3?"]),
        (["Be brief. " * 900 + "Add 12", "Be brief. " * 900 + "Add 13"], ["12", "13"]),
        (["Hi", "Hi there"], ["Hi", "Hi there"]),
        (["Only\nthis"], ["Only this"]),
    ],
)
def test_a_group_is_listed_by_what_tells_its_prompt_apart(tmp_path, prompts, titles):
    rows = [sample(["x"], group=index, prompt=prompt) for index, prompt in enumerate(prompts)]
    data = page_data(tmp_path, make_run(tmp_path / "run", samples={"step-000001": rows}))
    assert [group["title"] for group in data["samples"][0]["files"][0]["groups"]] == titles


HEALTHY = {
    "reward_mean": 0.5,
    "loss": 0.0,
    "no_signal_share": 0.4,
    "truncated_share": 0.1,
    "masked_share": 0.0,
    "entropy_mean": lambda s: 1 - s / 80,
    "logp_diff_choice_abs_mean": 4e-6,
    "skipped_updates": 0,
    "reward_failures": 0,
    "unscored": 0,
}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"no_signal_share": lambda s: float(s > 30)}, "100% of recent groups had no signal"),
        ({"truncated_share": 0.75}, "75% of recent completions were truncated"),
        ({"masked_share": 0.12}, "12% of the tokens"),
        ({"masked_sequence_share": 0.12}, "12% of the samples"),
        ({"no_signal_share": 0.9, "reward_mean": 0.0}, "the reward never fires"),
        ({"entropy_mean": lambda s: 0.9**s}, "Entropy collapsed"),
        ({"logp_diff_choice_abs_mean": lambda s: 0.2 if s == 7 else 4e-6}, "limit for float32, at step 7"),
        ({"logp_diff_choice_abs_mean": lambda s: s * 2e-5}, "gap is growing"),
        ({"skipped_updates": lambda s: int(s in (3, 9))}, "non-finite gradients in 2 steps (first at step 3)"),
        (
            {"loss": lambda s: json.loads(json_line({"loss": math.nan if s == 5 else 0.0}))["loss"]},
            "loss was not finite at step 5",
        ),
        ({"reward_failures": 1}, "reward function failed"),
        ({"unscored": 2}, "got no reward"),
    ],
)
def test_each_trouble_adds_one_warning_to_a_healthy_run(tmp_path, change, words):
    _, warning = verdict(make_run(tmp_path, steps(**HEALTHY | change)))
    assert words in warning


@pytest.mark.parametrize(("share", "warnings"), [(0.09, 0), (0.11, 1)])
def test_the_log_and_the_report_warn_of_the_same_masked_share(tmp_path, caplog, share, warnings):
    WarningSigns({}).watch(1, {"masked_share": share})
    assert len(caplog.messages) == len(verdict(make_run(tmp_path, steps(masked_share=share)))[1:]) == warnings


def test_a_run_that_peaked_earlier_is_told_so(tmp_path):
    run = make_run(tmp_path, [evaluation(0, 0.3, 0.04), evaluation(15, 0.6, 0.04), evaluation(30, 0.3, 0.04)])
    assert "better at step 15 (0.600)" in verdict(run)[1]


def test_the_gap_is_judged_by_dtype_and_replay(tmp_path):
    lines = steps(logp_diff_choice_abs_mean=0.02)
    assert verdict(make_run(tmp_path, lines, dtype="bfloat16"))[1:] == []
    assert "expected" in verdict(make_run(tmp_path, lines, {"rollout": {"replay": False, "top_p": 0.9}}))[1]
    assert "differ" in verdict(make_run(tmp_path, lines, {"rollout": {"replay": False, "top_p": 1.0}}))[1]


def test_distillation_needs_no_reward_signal(tmp_path):
    recipe = {"algorithm": {"name": "distill", "reward_coef": 0.0}}
    assert verdict(make_run(tmp_path, steps(no_signal_share=1.0), recipe))[1:] == []


@given(st.integers(1, 5000), st.integers(0, 5000))
def test_thinning_keeps_the_ends_and_the_spikes(count, position):
    spikes = {position % count: 9.0, (position + 1) % count: -9.0}
    points = [(step, spikes.get(step, math.sin(step))) for step in range(count)]
    kept = thin(points)
    assert len(kept) <= MAX_POINTS and list(kept) == sorted(kept)
    assert {points[0], points[-1], *spikes.items()} <= set(kept) <= set(points)


def test_a_long_run_gives_a_small_page(tmp_path):
    lines = steps(10_000, reward_mean=math.sin, grad_norm=lambda s: 1e4 if s == 7777 else 1.0)
    group = [sample([" word"] * 4000 + [" end"])] * 20
    run = make_run(tmp_path / "run", lines, samples={f"step-{step:06}": group for step in (1, 10_000)})
    for step in range(2, 300):
        (run / "samples" / f"step-{step:06}.jsonl").hardlink_to(run / "samples" / "step-000001.jsonl")
    data = page_data(tmp_path, run)
    assert (tmp_path / "report.html").stat().st_size < 10e6
    assert [7777, 1e4] in data["charts"][1]["curves"][0]["points"]
    files = data["samples"][0]["files"]
    assert (files[0]["label"], files[-1]["label"], data["samples"][0]["files_on_disk"]) == (
        "Step 1",
        "Step 10,000",
        300,
    )
    shown = files[0]["groups"][0]["samples"][0]
    assert shown["tokens"][-1] == " end" and len(shown["tokens"]) + shown["tokens_left_out"] == 4001


def test_runs_are_overlaid_under_distinct_names_and_any_metric_gets_a_curve(tmp_path):
    first = make_run(tmp_path / "a" / "run", steps(2, mine=3, reward_mean=0.5))
    second = make_run(tmp_path / "b" / "run", steps(1, reward_mean=0.25))
    data = page_data(tmp_path, first, second, first)
    assert [run["name"] for run in data["runs"]] == ["a/run", "b/run"]
    assert [(chart["metric"], [curve["points"] for curve in chart["curves"]]) for chart in data["charts"]] == [
        ("reward_mean", [[[1, 0.5], [2, 0.5]], [[1, 0.25]]]),
        ("mine", [[[1, 3], [2, 3]]]),
    ]


def test_torn_lines_and_values_that_are_no_numbers_are_passed_over(tmp_path):
    values = [1.0, None, math.nan, math.inf, "high", [1], 10**400, 2.0]
    rows = [sample(["a", "b"], logprobs=[-math.inf, -1.0], reward=None)]
    run = make_run(tmp_path / "run", steps(8, loss=lambda s: values[s - 1]), samples={"step-000001": rows})
    for path in (run / "metrics.jsonl", run / "samples" / "step-000001.jsonl"):
        path.write_bytes(path.read_bytes() + b'{"step": 9, "prompt": "\xe4\xb8')
    data = page_data(tmp_path, run)
    assert data["charts"][0]["curves"][0]["points"] == [[1, 1.0], [8, 2.0]]
    [shown] = data["samples"][0]["files"][0]["groups"][0]["samples"]
    assert shown["per_token"] == {"logprobs": [None, -1.0]}


def test_mistaken_paths_are_named(tmp_path):
    with pytest.raises(UserError, match="nowhere is not a run"):
        write_report([tmp_path / "nowhere"], tmp_path / "report.html")
    run = make_run(tmp_path / "run")
    with pytest.raises(UserError, match=r"cannot write .*run"):
        write_report([run], run)
    (run / "recipe.yaml").write_text("steps: [")
    with pytest.raises(UserError, match=r"cannot read .*recipe\.yaml"):
        write_report([run], tmp_path / "report.html")
    assert list(tmp_path.iterdir()) == [run]


def test_a_failed_refresh_keeps_the_old_page_and_warns_once(tmp_path, monkeypatch, caplog):
    live = LiveReport(make_run(tmp_path, steps(loss=1.0)))
    live.refresh()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def fill_disk(path, text, encoding):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_disk)
    monkeypatch.setattr("truestep.runs.report.monotonic", lambda: float("inf"))
    live.refresh()
    live.refresh()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    [warning] = caplog.messages
    assert "No space left" in warning


def test_two_processes_may_write_one_report_at_once(tmp_path, monkeypatch):
    run, write_text = make_run(tmp_path), Path.write_text

    def write_while_another_does(path, text, encoding):
        write_text(path, text, encoding)
        monkeypatch.setattr(Path, "write_text", write_text)
        monkeypatch.setattr(report.os, "getpid", lambda: 0)
        write_report([run], run / "report.html")

    monkeypatch.setattr(Path, "write_text", write_while_another_does)
    write_report([run], run / "report.html")
    assert "</html>" in (run / "report.html").read_text()


def test_a_live_report_takes_two_percent_of_the_time(tmp_path, monkeypatch):
    clock = {"training": 0.0, "reporting": 0.0}
    monkeypatch.setattr(report, "monotonic", lambda: sum(clock.values()))
    monkeypatch.setattr(report, "write_report", lambda *_: clock.update(reporting=clock["reporting"] + 0.5))
    live = LiveReport(tmp_path)
    for _ in range(10_000):
        clock["training"] += 1
        live.refresh()
    assert 0.015 < clock["reporting"] / sum(clock.values()) <= 0.02
