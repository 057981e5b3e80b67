"""The page as a reader uses it: with a mouse, with the keyboard alone, and with a finger."""

import re
from pathlib import Path

import pytest
from browser import CHROMIUM, Browser
from test_report import evaluation, make_run, sample, steps

from truestep.runs.report import write_report
from truestep.runs.status import Status

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium, chromium-browser or google-chrome on PATH")

MARKUP = '<img src=x onerror="window.obeyed=1"><a href="x">&amp;<!--<script>'
HOSTILE = MARKUP + "</script><script>window.obeyed=1</script>\x1b[31m\u202e\ud800"
SHOWN = MARKUP + r"</script><script>window.obeyed=1</script>\x1b[31m\u202e\ud800"
TEMPLATE = "<|system|>\nYou are a calculator, and a brief one at that.\n<|user|>\n{}<|end|>\n<|assistant|>\n"
HELD_OUT, REWARD, NO_SIGNAL, GAP, RATE = (f"[data-chart='{index}']" for index in (0, 1, 2, 3, 6))


def group(number, question, *rewards):
    numbers = {"logprobs": [0.0, -5.0, -10.0, -1.0], "support_sizes": [1, 8, 64, 2], "advantage": 0.5}
    about = {"group": number, "prompt": TEMPLATE.format(question)}
    return [sample(["It", " is", "\n", "4"], reward=reward, **about, **numbers) for reward in rewards]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def overlay(browser, tmp_path_factory):
    """A run of 20 steps, and a failed one of 4 whose every text is hostile. Loading is slow, so tests share it."""
    folder = tmp_path_factory.mktemp("overlay")
    others = dict.fromkeys(["entropy_mean", "loss", "step_seconds"], 0.5)
    gap = {"logp_diff_choice_abs_mean": lambda s: 3e-6 + s * 1e-7}
    lines = steps(20, reward_mean=lambda s: s / 100, no_signal_share=0.25, lr=4e-6, **gap, **others)
    lines[1] |= evaluation(2, 0.25, 0.03)
    lines[19] |= evaluation(20, 0.75, 0.03)
    samples = {
        "step-000001": group(0, "What is 1 + 1?", 0.0) + group(1, "Name a bird.", 1.0),
        "step-000020": group(0, "What is 2 + 2?", 0.0, 1.0) + group(1, "What is 3 + 1?", 1.0),
        "eval-000020": [sample(["held", " out"], logprobs=[0.0, 0.0], support_sizes=[1, 1])],
    }
    long = make_run(folder / "long", lines, {"algorithm": {"importance_weights": "token"}}, samples=samples)
    lines = steps(4, reward_mean=lambda s: s / 10, **{HOSTILE: 0.5})
    lines[2] |= evaluation(3, 0.5, 0.03)
    numbers = {"logprobs": [0.0, -2.0], "support_sizes": [1, 8], "teacher_logprobs": [-3.0, -2.0]}
    row = sample([HOSTILE, "4"], prompt=HOSTILE, origin=HOSTILE, rewards={HOSTILE: 1, "b": None}, **numbers)
    samples = {"step-000001": [row], f"eval-000003-{MARKUP}": [sample(["held", " out"])]}
    short = make_run(folder / MARKUP, lines, {"model": {"path": HOSTILE}, HOSTILE: [HOSTILE]}, samples=samples)
    write_report([long, short], folder / "report.html", Status("failed", 20, HOSTILE))
    return folder / "report.html"


@pytest.fixture
def page(browser, overlay):
    browser.pretend()
    if not browser("location.href").startswith(overlay.as_uri()):
        browser.open(overlay)
    browser("all('details').forEach((details) => (details.open = false)); byId('find').value = ''")
    browser("[...place.keys()].forEach((key) => place.delete(key)); showSamples(); hideTip()")
    yield browser
    assert browser("troubles") == []


def tip(page):
    """Its heading and its values."""
    return page.texts("#tip strong, #tip b")


def at_step(page, chart, step, first=1, last=20):
    return page.spot(f"{chart} .area", (1 + 30 * (step - first) / (last - first)) / 32)


def ticks(page, chart, axis):
    return page.texts(f"{chart} .{axis}tick text")


def choose(page, menu, label):
    page(f"byId('{menu}').selectedIndex = {page.texts(f'#{menu} option').index(label)}")
    page(f"byId('{menu}').dispatchEvent(new Event('input'))")


def strengths(page):
    """Of the first sample's shading."""
    colours = page("[...all('.row + .row')[0].querySelectorAll('.token')].map((token) => token.style.background)")
    return [float(re.findall(r"[\d.]+", colour)[3]) for colour in colours]


def test_folded_curves_are_drawn_on_demand_and_nothing_is_fetched(page):
    assert len(page.texts(".js-plotly-plot")) == 8
    page.click("#more summary")
    page.settle()
    assert page("all('.plot').map((plot) => plot.querySelectorAll('.trace').length)") == [2, 2, *[1] * 7, 2]
    assert page("performance.getEntriesByType('resource').length") == 0


@pytest.mark.parametrize(
    ("chart", "place", "shown"),
    [
        (REWARD, (4,), ["Step 4", "0.04", "0.4"]),
        (REWARD, (5,), ["Step 5", "0.05", "–"]),
        (HELD_OUT, (2, 2), ["Step 2", "0.25 ± 0.059", "–"]),
        (HELD_OUT, (3, 2), ["Step 3", "–", "0.5 ± 0.059"]),
        (NO_SIGNAL, (7,), ["Step 7", "25%"]),
        (RATE, (20,), ["Step 20", "4e-6"]),
    ],
)
def test_the_tooltip_gives_each_runs_value_at_that_very_step(page, chart, place, shown):
    page.mouse("Moved", at_step(page, chart, *place))
    assert tip(page) == shown


def test_the_cursor_stands_on_the_point_that_is_drawn(page):
    page.mouse("Moved", at_step(page, REWARD, 4))
    assert page.spot(f"{REWARD} .cursor")["x"] == pytest.approx(page.spot(f"{REWARD} .point:last-child")["x"], abs=1.5)


def test_a_tiny_constant_is_drawn_at_its_value(page):
    [tick] = [index for index, text in enumerate(ticks(page, RATE, "y")) if text == "4e−6"]
    middle = "(node) => node.getBoundingClientRect().top + node.getBoundingClientRect().height / 2"
    line, *labels = page(f'[...all("{RATE} .js-line"), ...all("{RATE} .ytick text")].map({middle})')
    assert line == pytest.approx(labels[tick], abs=3)


def test_a_zoomed_chart_keeps_its_labels_and_whole_steps(page):
    page.drag(at_step(page, GAP, 5), at_step(page, GAP, 7))
    assert (ticks(page, GAP, "x"), ticks(page, GAP, "y")) == (["5", "6", "7"], ["1e−6", "1e−5"])
    page.mouse("Moved", at_step(page, GAP, 6, 5, 7))
    assert tip(page) == ["Step 6", "3.6e-6"]
    page.click(f"{GAP} .reset")
    assert ticks(page, GAP, "x") == ["5", "10", "15", "20"]


def test_the_keyboard_reads_and_zooms_a_curve_and_opens_its_table(page):
    page(f'all("{HELD_OUT} .tabulate")[0].focus()')
    page.press("Tab", "End")
    assert tip(page) == ["Step 20", "0.2", "–"]
    page.press("Home", "ArrowRight", "ArrowRight", "ArrowLeft", "+")
    assert (tip(page), ticks(page, REWARD, "x")) == (["Step 2", "0.02", "0.2"], ["2", "4", "6"])
    page.press("-", "Escape")
    assert tip(page) == []
    page.press("Tab", "Enter")
    cells = page.texts(f"{REWARD} td")
    assert (cells[9:15], len(cells)) == (["4", "0.04", "0.4", "5", "0.05", "–"], 60)
    page.press("Enter")


def test_the_keyboard_chooses_a_group_and_reads_its_tokens(page):
    page("byId('find').focus()")
    page.press("Tab", "ArrowDown")
    assert page.texts(".prompt .text") == [TEMPLATE.format("What is 3 + 1?")]
    page.press("Tab", "Tab", "ArrowRight")
    assert tip(page) == ['" is"', "-5", "8"]


def test_the_least_likely_token_stands_out_though_it_is_a_line_break(page):
    assert strengths(page) == pytest.approx([0, 0.325, 0.65, 0.065], abs=0.005)
    assert page.texts(".extreme") == ["\n"] and page("all('.extreme')[0].getClientRects()[0].width") > 5
    page.click("#extreme")
    assert tip(page) == [r'"\n"', "-10", "64"]


def test_greedy_samples_are_not_shaded(page):
    choose(page, "file", "Evaluation at step 20")
    assert (page.texts(".token"), page.texts("#shown .text")[1]) == ([], "held out")
    assert "Greedy" in page.texts("#scale")[0]


def test_advantages_are_explained(page):
    assert page.texts(".score span")[1] == "advantage +0.5" and page("byId('advantage').checkVisibility()")


def test_hostile_text_stays_text(page):
    choose(page, "run", MARKUP)
    assert page.texts("#shown .text") == [SHOWN, SHOWN + "4"]
    page.mouse("Moved", page.spot(".token"))
    assert "<img" in tip(page)[0]
    page.mouse("Moved", at_step(page, REWARD, 2))
    assert page.texts("#tip div > span") == page.texts("h1") == ["long", MARKUP]
    assert page.texts(".detail")[1] == SHOWN and SHOWN in page.texts(".title")
    assert page("[window.obeyed ?? null, all('body img, body a, main script').length]") == [None, 0]


def test_tokens_are_shaded_by_the_chosen_figure(page):
    choose(page, "run", MARKUP)
    shaded = {}
    for label in page.texts("#shade option"):
        choose(page, "shade", label)
        shaded[label] = [strength > 0 for strength in strengths(page)]
    assert shaded == {
        "Teacher disagreement": [True, False],
        "Log-prob": [False, True],
        "Teacher log-prob": [True, True],
        "Support size": [False, True],
        "Nothing": [],
    }


def test_the_page_follows_the_readers_scheme(page):
    for dark in (False, True):
        page.pretend(dark=dark)
        colours = page("[getComputedStyle(document.body).background, getComputedStyle(all('h1')[0]).color]")
        ground, ink = (int(re.search(r"\d+", colour)[0]) for colour in colours)
        assert (ground < 50, ink > 200) == (dark, dark)


def test_a_finger_scrolls_over_a_chart_and_taps_for_numbers(page):
    page.pretend(phone=True)
    spot = at_step(page, REWARD, 4)
    before, axis = page("scrollY"), page(f'all("{REWARD} .plot")[0].layout.xaxis.range')
    page.swipe(spot, right=30, down=-150)
    assert page("scrollY") > before + 50 and page(f'all("{REWARD} .plot")[0].layout.xaxis.range') == axis
    page.tap(at_step(page, REWARD, 19))
    assert tip(page) == ["Step 19", "0.19", "–"]
    box = page("tip.getBoundingClientRect().toJSON()")  # beside a long name
    assert box["left"] >= 0 and box["right"] <= 390 and box["top"] >= 0
    page.tap(page.spot(".token:nth-child(2)"))
    assert tip(page) == ['" is"', "-5", "8"]


def test_on_a_phone_settings_keep_their_names_whole(page):
    page.pretend(phone=True)
    page("byId('settings').open = true")
    name = "all('#settings td').find((cell) => cell.textContent === 'algorithm.importance_weights')"
    assert page(f"{name}.offsetHeight") < 25 and page("document.documentElement.scrollWidth") == 390


def test_groups_show_their_prompts_by_reward_and_a_found_one_outlasts_a_reload(page):
    assert page.texts("#groups b, #groups bdi") == ["1", "What is 3 + 1?", "0.5", "What is 2 + 2?"]
    page("byId('find').focus()")
    page.press(*"what")
    assert page.texts("#groups small") == ["Step 1, group 0", "Step 20, group 1", "Step 20, group 0"]
    page.click("#groups label")
    choose(page, "shade", "Support size")
    scrolled = page("scrollY")
    page.reload()
    assert page.texts(".prompt .text") == [TEMPLATE.format("What is 1 + 1?")]
    assert page("[byId('find').value, byId('file').value, byId('shade').value]") == ["what", "Step 1", "support"]
    assert page("scrollY") == pytest.approx(scrolled, abs=2) and scrolled > 300


def test_a_thinned_curve_names_the_step_whose_value_it_lends(page):
    curve = "{run: 0, points: [[1, 0.1], [9, 0.9]], margins: [], thinned: true}"
    assert page(f"[7, 9, 10].map((step) => textAt({{curves: [{curve}]}}, 0, step))") == ["0.9 at step 9", "0.9", "–"]


def test_a_page_left_behind_stops_saying_that_the_run_goes_on(browser, tmp_path):
    page = tmp_path / "report.html"
    write_report(
        [make_run(tmp_path / "run"), Path(__file__).parents[1] / "stored/format-1/run"], page, Status("running", 8)
    )
    browser.open(page)
    assert browser.texts(".state") == ["Running at step 0 of 8", "Running at step 2 of 8"]
    assert browser.texts("#verdict li")[0] == "No step has finished yet."
    assert browser.texts("#coverage") == ["This run has no samples."]
    choose(browser, "run", "format-1/run")
    assert len(browser.texts("#shown .row")) == 4
    browser("Date.now = () => Number(written) + 3600e3; doubtRunning()")
    assert browser.texts(".state")[0] == "Last heard of at step 0 of 8"
    assert f"not been rewritten since {browser.texts('#written')[0]}" in browser.texts(".detail")[0]
    assert browser("troubles") == []
