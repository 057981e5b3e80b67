"""Puts the page together."""

import colorsys
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from truestep.messages import duration, plain
from truestep.runs.report.curves import MAX_CHARTS, MAX_POINTS, charted_metrics, charts
from truestep.runs.report.findings import comparisons, findings
from truestep.runs.report.reading import Run
from truestep.runs.report.samples import select_samples
from truestep.runs.report.standing import standing
from truestep.runs.status import Status

if TYPE_CHECKING:
    from jinja2 import Template

_COLOURS = ("#3b7be8", "#e07b26", "#1b9a77", "#b04fb5", "#c9a100", "#2aa5c7", "#d1495b", "#7d879b")
_LONGEST_SETTING = 500


def render(runs: Sequence[Run], statuses: Sequence[Status]) -> str:
    data: dict[str, Any] = {
        "runs": [{"name": run.name, "colour": _colour(index)} for index, run in enumerate(runs)],
        "charts": charts(runs),
        "samples": select_samples(runs),
    }
    return _template().render(
        runs=[
            label | {"summary": _summary(run), "standing": standing(run, status), "findings": findings(run)}
            for run, status, label in zip(runs, statuses, data["runs"], strict=True)
        ],
        written=datetime.now(UTC).replace(microsecond=0),
        comparisons=comparisons(runs),
        charts=data["charts"],
        charts_left_out=max(len(charted_metrics(runs)) - MAX_CHARTS, 0),
        thinned=any(len(points) > MAX_POINTS for run in runs for points in run.series.values()),
        settings=_settings(runs),
        # Inside a script element, only `<` can end the element or change how it is parsed.
        data=json.dumps(data, default=vars, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


@cache
def _template() -> "Template":
    from jinja2 import Environment, StrictUndefined

    def asset(name: str) -> str:
        return files(__package__).joinpath(name).read_text(encoding="utf-8")

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    script = "\n".join(map(asset, ("page.js", "curves.js", "samples.js")))
    assets = {"style": asset("page.css"), "script": script, "plotly": _plotly_script()}
    return environment.from_string(asset("page.html"), globals=assets)


def _plotly_script() -> str:
    """Empty without plotly: the rest of the page needs none."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        return ""
    return get_plotlyjs()


def _colour(index: int) -> str:
    """After the chosen ones, hues a golden angle apart, which never repeat."""
    if index < len(_COLOURS):
        return _COLOURS[index]
    turns = index - len(_COLOURS)
    channels = colorsys.hls_to_rgb((0.25 + 0.381966 * turns) % 1, (0.42, 0.7)[turns % 2], 0.7)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def _summary(run: Run) -> list[str]:
    seconds = sum(run.values("step_seconds"))
    parts = [
        run.settings.get("algorithm.name"),
        run.settings.get("model.path"),
        f"{duration(seconds)} of training" if seconds else None,
        run.facts.get("device"),
        run.facts.get("dtype"),
    ]
    return [plain(str(part)) for part in parts if part]


def _settings(runs: Sequence[Run]) -> list[tuple[str, list[str], bool]]:
    """Each key, its value in each run, and whether those differ. The differences come first."""
    tables = [{**run.settings, **{k: v for k, v in run.facts.items() if k.startswith("features.")}} for run in runs]
    rows = []
    for key in dict.fromkeys(key for table in tables for key in table):
        values = [_setting_text(table[key]) if key in table else "" for table in tables]
        rows.append((plain(key), [_shorten(value) for value in values], len(set(values)) > 1))
    return sorted(rows, key=lambda row: not row[2])


def _setting_text(value: Any) -> str:
    return plain(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True))


def _shorten(text: str) -> str:
    return text if len(text) <= _LONGEST_SETTING else text[:_LONGEST_SETTING] + "…"
