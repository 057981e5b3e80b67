import pytest
from browser import CHROMIUM, Browser
from test_report import evaluation, make_run, page_data, sample, steps
from test_report_browser import HOSTILE, SHOWN, choose, tip

from truestep.runs.report.findings import comparisons
from truestep.runs.report.reading import read_runs

CALL = {"type": "function", "function": {"name": "boss", "arguments": {"name": "Zoë"}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "assistant", "content": "An example."},
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Whose boss?"}]},
    {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [CALL]},
    {"role": "tool", "name": "boss", "content": "Al"},
    {"role": "assistant", "content": "It is Al"},
    {"role": "tool", "name": "submit", "content": "Done."},
]
STRETCHES = (["boss", "(Zoë)"], ["<tool>", "Al"], ["It", " is", " Al"])


def branch(*stretches, episode=0, **fields):
    """The model's tokens and the environment's take turns, the model's first."""
    tokens = [token for stretch in stretches for token in stretch]
    trained = [1 - index % 2 for index, stretch in enumerate(stretches) for _ in stretch]
    logprobs = [-1.0 - index if mark else None for index, mark in enumerate(trained)]
    about = {"messages": MESSAGES, "prompt_messages": 3, "turns": 2, "end_reason": "done", "logprobs": logprobs}
    return sample(tokens, episode=episode, trained=trained, **about | fields)


def shown_file(tmp_path, *lines):
    return page_data(tmp_path, make_run(tmp_path / "run", samples={"step-000001": lines}))["samples"][0]["files"][0]


def shown_episodes(tmp_path, *lines):
    return [one["episode"] for one in shown_file(tmp_path, *lines)["groups"][0]["samples"]]


def labelled(turns):
    return [(turn["label"], turn["text"]) for turn in turns]


def test_an_episode_is_shown_as_its_messages_and_its_tokens_are_split_by_the_mask(tmp_path):
    [episode] = shown_episodes(tmp_path, branch(*STRETCHES))
    assert labelled(episode["messages"]) == [
        ("Prompt: user", "[image]\nWhose boss?"),
        ("Model, turn 1", '[reasoning] Ask. [end of reasoning]\n[call] boss {"name": "Zoë"}'),
        ("Tool boss", "Al"),
        ("Model, turn 2", "It is Al"),
        ("Tool submit", "Done."),
    ]
    assert [(turn["label"], turn["text"], turn["per_token"]) for turn in episode["sequence"]] == [
        ("Model, turn 1: trained", "boss(Zoë)", {"logprobs": [-1, -2]}),
        ("Environment: not trained", "<tool>Al", {}),
        ("Model, turn 2: trained", "It is Al", {"logprobs": [-5, -6, -7]}),
    ]


def test_an_episode_counts_once_however_many_branches_it_has(tmp_path):
    failed = branch(episode=2, reward=None, end_reason="failed", messages=None)
    [group] = shown_file(tmp_path, *[branch(["a"])] * 20, branch(["b"], episode=1, reward=0.0), failed)["groups"]
    assert (group["size"], group["reward"], [one["reward"] for one in group["samples"]]) == (3, 0.5, [1, 0, None])


def test_branches_are_labelled_and_other_prompts_than_the_groups_are_shown(tmp_path):
    lines = [branch(["a"]), branch(["b"], prompt="rewritten"), branch(["c"], episode=1, prompt="its own")]
    assert [labelled(episode["sequence"]) for episode in shown_episodes(tmp_path, *lines)] == [
        [
            ("Branch 1 of 2 · Model, turn 1: trained", "a"),
            ("Branch 2 of 2 · Prompt: not trained", "rewritten"),
            ("Branch 2 of 2 · Model, turn 2: trained", "b"),
        ],
        [("Prompt: not trained", "its own"), ("Model, turn 1: trained", "c")],
    ]


@pytest.mark.parametrize(("logprobs", "is_greedy"), [([0.0, None], True), ([None, None], False), ([-1, None], False)])
def test_nulls_say_nothing_of_greedy_decoding(tmp_path, logprobs, is_greedy):
    assert shown_file(tmp_path, branch(["a"], ["b"], logprobs=logprobs))["is_greedy"] == is_greedy


def test_a_long_reply_loses_its_middle_and_the_models_turns_stay_whole(tmp_path):
    lines = [branch(["a"] * 5000, [" reply"] * 20_000, ["b"], episode=index) for index in range(16)]
    call, reply, answer = shown_episodes(tmp_path, *lines)[0]["sequence"]
    assert (len(call["tokens"]), answer["tokens"]) == (5000, ["b"]) and "characters left out" in reply["text"]


@pytest.mark.parametrize(("branches", "turns", "length"), [(1, 2, 5000), (1, 1000, 1), (40, 1, 200)])
def test_long_episodes_give_a_small_page(tmp_path, branches, turns, length):
    messages = [{"role": "tool", "name": "read", "content": "text " * 4 * length}] * 2 * turns
    about = {"messages": messages, "prompt": "long " * 1000}
    stretches = [[" word"] * length] * 2 * turns
    lines = [
        branch(*stretches, group=g, episode=e, **about) for g in range(4) for e in range(4) for _ in range(branches)
    ]
    run = make_run(tmp_path / "run", samples={"step-000001": lines})
    for step in range(2, 13):
        (run / "samples" / f"step-{step:06}.jsonl").hardlink_to(run / "samples" / "step-000001.jsonl")
    assert len(str(page_data(tmp_path, run)["samples"])) < 6e6


def test_episode_metrics_get_titled_curves(tmp_path):
    names = ["turns_mean", "tool_calls_mean", "tool_error_share", "failed_episode_share"]
    names += ["eval_turns_mean", "eval_tool_calls_mean"]
    charts = page_data(tmp_path, make_run(tmp_path / "run", steps(2, **dict.fromkeys(names, 0.5))))["charts"]
    assert [chart["metric"] for chart in charts if chart["title"] != chart["metric"]] == names


@pytest.mark.parametrize(
    ("ours", "theirs", "compares"),
    [
        (({"factory": "a.py:Game"}, None), ({"factory": "b.py:Game"}, None), False),
        (({"factory": "a.py:Game"}, "x"), ({"factory": "a.py:Game"}, "y"), False),
        (({"factory": "a.py:Game"}, "x"), ({"factory": "b.py:Game"}, "x"), True),
        (({"openenv": {"server": "http://a"}}, None), ({"openenv": {"server": "http://b"}}, None), False),
        (({"verifiers": {"env": {"id": "a"}}}, None), ({"verifiers": {"env": {"id": "b"}}}, None), False),
        ((None, None), ({"tools": [], "factory": None, "max_turns": 8}, None), True),
    ],
)
def test_runs_are_compared_only_in_the_same_environment(tmp_path, ours, theirs, compares):
    runs = []
    for name, (environment, fingerprint) in {"a": ours, "b": theirs}.items():
        recipe = {"rewards": [], "environment": environment}
        fingerprints = fingerprint and {"environment.factory": fingerprint}
        runs.append(make_run(tmp_path / name, [evaluation(9, 0.5, 0.04)], recipe, fingerprints=fingerprints))
    [finding] = comparisons(read_runs(runs))
    assert ("within noise" if compares else "scored in other environments") in finding.text


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium, chromium-browser or google-chrome on PATH")
def test_the_page_underlines_trained_tokens_and_keeps_replies_as_text(tmp_path):
    failure = {"reward": None, "end_reason": "failed", "turns": 1, "extras": {"environment/error": HOSTILE}}
    replies = {"messages": [{"role": "tool", "name": "<img src=x>", "content": HOSTILE}], "prompt_messages": 0}
    shown_file(tmp_path, branch(*STRETCHES), branch(["x"], [HOSTILE], episode=1, prompt="Maze", **failure, **replies))
    page = Browser(tmp_path / "profile")
    try:
        page.open(tmp_path / "report.html")
        page.click("#extreme")
        assert tip(page) == ['" Al"', "-7"]
        underlined = "all('.text').filter((node) => getComputedStyle(node).textDecorationLine === 'underline')"
        for shade in ("Log-prob", "Nothing"):
            choose(page, "shade", shade)
            assert page(f"{underlined}.map((node) => node.textContent)") == ["boss(Zoë)", "It is Al", "x"]
        assert page.texts(".row:last-child .score > *") == ["no reward", "1 turn", "end: failed"]
        assert page.texts(".row:last-child :is(.environment .text, .detail)") == [SHOWN] * 3
        assert page("[window.obeyed ?? null, all('body img, body a, main script').length, troubles]") == [None, 0, []]
        page("byId('find').value = 'maze'; showSamples()")
        assert len(page.texts("#groups label")) == 1
    finally:
        page.close()


@pytest.mark.parametrize("field", ["thinking", "reasoning"])
def test_a_thought_is_shown_under_any_templates_name_for_it(tmp_path, field):
    messages = [*MESSAGES[:3], {"role": "assistant", "content": "Al", field: "Ask."}]
    [episode] = shown_episodes(tmp_path, branch(["Al"], messages=messages))
    assert labelled(episode["messages"])[1] == ("Model, turn 1", "[reasoning] Ask. [end of reasoning]\nAl")
