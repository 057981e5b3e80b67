import html
import json
import os
import re
import shutil
import subprocess

import pytest
from test_report import evaluation, make_run, sample, steps

from truestep.runs.report import write_report

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs chromium, chromium-browser or google-chrome on PATH")

MARKUP = '<img src=x onerror="window.obeyed=1"><a href="x">&amp;<!--<script>'
HOSTILE = MARKUP + "</script><script>window.obeyed=1</script>\x1b[31m\u202e\ud800"
SHOWN = MARKUP + r"</script><script>window.obeyed=1</script>\x1b[31m\u202e\ud800"

# Uses the page as a reader would, and leaves what it saw in an attribute.
READER = """<script>
const troubles = [];
addEventListener("error", (event) => troubles.push(event.message));
addEventListener("unhandledrejection", (event) => troubles.push(String(event.reason)));
addEventListener("securitypolicyviolation", (event) => troubles.push(event.blockedURI));
addEventListener("load", async () => {
  const all = (selector) => [...document.querySelectorAll(selector)];
  const texts = (selector) => all(selector).map((node) => node.textContent);
  const pause = () => new Promise((resolve) => setTimeout(resolve, 500));
  const choose = (id, label) => {
    const menu = document.getElementById(id);
    menu.selectedIndex = [...menu.options].findIndex((option) => option.label === label);
    menu.dispatchEvent(new Event("change"));
  };
  await pause();
  const seen = {drawnAtFirst: all(".js-plotly-plot").length, shades: {}, coverage: texts("#coverage")};
  all("details").forEach((details) => (details.open = true));
  await pause();
  seen.traces = all(".plot").map((plot) => plot.querySelectorAll(".scatterlayer .trace").length);
  if (seen.traces.length) Plotly.Fx.hover(all(".plot")[1], {xval: 3});
  await pause();
  for (const label of texts("#shade option")) {
    choose("shade", label);
    seen.shades[label] = all("#shown .text span").map((token) => token.style.background);
    seen["text by " + label] = texts("#shown .text");
  }
  if (texts("#file option").length > 1) choose("file", texts("#file option").at(-1));
  Object.assign(seen, {
    troubles, obeyed: window.obeyed ?? null, foreign: all("main img, main a, main script").length,
    requests: performance.getEntriesByType("resource").length, names: texts("h1"), captions: texts("figcaption"),
    verdict: texts("#verdict li"), hover: texts(".hoverlayer text"), lastFile: texts("#shown .text"),
  });
  document.body.dataset.seen = JSON.stringify(seen);
});
</script>"""


def open_in_browser(runs, folder):
    page = folder / "report.html"
    write_report(runs, page)
    page.write_text(page.read_text("utf-8").replace("<title>", READER + "<title>", 1), "utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *(f"--user-data-dir={folder / 'profile'}", "--virtual-time-budget=20000", "--dump-dom"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    dom = subprocess.run([BROWSER, *flags, page.as_uri()], capture_output=True, check=True, timeout=300).stdout
    return json.loads(html.unescape(re.search(r'<body data-seen="([^"]*)"', dom.decode())[1]))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    metrics = dict.fromkeys(["reward_mean", "loss", "grad_norm", "entropy_mean", "lr", HOSTILE], 0.5)
    lines = [evaluation(0, 0.25, 0.03), *steps(5, **metrics), evaluation(6, 0.75, 0.03)]
    numbers = {"logprobs": [0.0, -2.0], "support_sizes": [1, 8], "teacher_logprobs": [-3.0, -2.0]}
    row = sample([HOSTILE, "4"], prompt=HOSTILE, origin=HOSTILE, rewards={HOSTILE: 1, "b": None}, **numbers)
    samples = {"step-000001": [row], f"eval-000006-{MARKUP}": [sample(["held", " out"])]}
    hostile = make_run(folder / MARKUP, lines, {"model": {"path": HOSTILE}, HOSTILE: [HOSTILE]}, samples=samples)
    return open_in_browser([hostile, make_run(folder / "other", steps(5, reward_mean=0.25))], folder)


def test_the_page_runs_without_an_error_or_a_request(seen):
    assert (seen["troubles"], seen["requests"]) == ([], 0)
    assert seen["verdict"][0].startswith("Held-out reward rose from 0.250")


def test_runs_are_overlaid_and_folded_curves_are_drawn_on_demand(seen):
    assert seen["drawnAtFirst"] == 6
    assert seen["traces"] == [1, 2, 1, 1, 1, 1, 1, 1]


def test_hostile_text_stays_text(seen):
    assert (seen["obeyed"], seen["foreign"]) == (None, 0)
    assert seen["names"] == [MARKUP, "other"]
    assert SHOWN in seen["captions"]
    assert seen["text by Log-prob"] == seen["text by Nothing"] == [SHOWN, SHOWN + "4"]
    assert any(label.startswith(MARKUP) for label in seen["hover"])


def test_tokens_are_shaded_by_the_chosen_figure(seen):
    shaded = {label: [not colour.endswith(", 0)") for colour in colours] for label, colours in seen["shades"].items()}
    assert shaded == {
        "Teacher disagreement": [True, False],
        "Log-prob": [False, True],
        "Support size": [False, True],
        "Nothing": [],
    }


def test_choosing_a_step_shows_its_samples(seen):
    assert seen["lastFile"] == ["2 + 2?", "held out"]


def test_a_run_that_has_only_just_started_has_a_page(tmp_path):
    seen = open_in_browser([make_run(tmp_path / "run")], tmp_path)
    assert (seen["troubles"], seen["traces"]) == ([], [])
    assert seen["verdict"] + seen["coverage"] == ["No step has finished yet.", "This run has no samples."]
