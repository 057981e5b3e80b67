"""Of many rows, only those that might be too long are measured, and the same ones are dropped."""

import pytest
import tiny

from truestep.data import lengths
from truestep.data.config import DataConfig
from truestep.data.load import load_data
from truestep.data.render import Renderer
from truestep.errors import UserError
from truestep.models.config import PretrainedConfig

REPEATING = tiny.CHATML.replace("{{ m['content'] }}", "{{ m['content'] * 3 }}")
ROWS = [{"question": "é" * (number % 50 == 7) * (number // 10) + "x" * (1 + number % 9)} for number in range(900)]
ROWS[400] = {"prompt": [{"role": "system", "content": "s"}, *[{"role": "user", "content": "u"}] * 14]}


def dropping(path, rows, monkeypatch, sample, context=float("inf"), **data):
    monkeypatch.setattr(lengths, "_SAMPLE", sample)
    renderer, measured = Renderer.load(PretrainedConfig(path=path), DataConfig(**data)), []
    measure = renderer.measure
    renderer.measure = lambda some, *others: measured.extend(some) or measure(some, *others)
    kept, found = lengths.drop_overlong(load_data(DataConfig(), 0, rows).train, renderer, 120, "prompt", context)
    return [row.origin for row in kept], found, len(measured)


@pytest.mark.parametrize(
    "data", [{}, {"system": "s" * 40}, {"chat_template": REPEATING}], ids=["plain", "system", "x3"]
)
def test_the_same_rows_are_dropped_as_if_all_were_measured(tiny_llama, monkeypatch, data):
    expected, exact, _ = dropping(tiny_llama, ROWS, monkeypatch, 1000, **data)
    kept, found, measured = dropping(tiny_llama, ROWS, monkeypatch, 50, **data)
    assert kept == expected and exact.dropped > 5
    assert exact.longest_kept <= found.longest_kept <= 120 and abs(found.median - exact.median) <= 3
    assert measured == len(ROWS) if "chat_template" in data else measured < 100


def test_a_bound_never_passes_the_models_context_where_the_length_does_not(tiny_llama, monkeypatch):
    rows = [{"question": "ab" * (1 + number % 30)} for number in range(300)]
    assert dropping(tiny_llama, rows, monkeypatch, 10, context=55)[1].longest_kept <= 55


def test_an_odd_row_among_many_is_still_refused(tiny_llama, monkeypatch):
    refusing = "{{ raise_exception('no') if messages[0].role == 'tool' }}" + tiny.CHATML
    rows = [*ROWS, {"prompt": [{"role": "tool", "content": "t"}, {"role": "user", "content": "u"}]}]
    with pytest.raises(UserError, match="row 901"):
        dropping(tiny_llama, rows, monkeypatch, 10, chat_template=refusing)
