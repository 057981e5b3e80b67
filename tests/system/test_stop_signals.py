import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from truestep.errors import Interrupted
from truestep.system.signals import StopSignals

REQUESTS = [signal.SIGINT, signal.SIGTERM]
WARNINGS = [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU]
every_signal = pytest.mark.parametrize("stop", REQUESTS + WARNINGS)


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    """The tests themselves may run under `nohup`."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@every_signal
def test_a_signal_raises_and_the_old_handler_comes_back(stop):
    before = signal.getsignal(stop)
    with pytest.raises(Interrupted, match=stop.name), StopSignals(), StopSignals():
        assert callable(signal.getsignal(stop))
        signal.raise_signal(stop)
    assert signal.getsignal(stop) is before


@every_signal
def test_a_deferred_signal_is_raised_once_on_leaving_the_outermost_block(stop, caplog):
    reached = []
    with StopSignals() as signals:
        with pytest.raises(Interrupted), signals.deferred():
            with signals.deferred():
                signal.raise_signal(stop)
            reached.append("outer")
        with signals.deferred():
            reached.append("next")
    assert reached == ["outer", "next"]
    assert stop.name in caplog.text


@pytest.mark.parametrize("stop", REQUESTS)
def test_a_second_request_raises_at_once(stop):
    reached = []
    with pytest.raises(Interrupted), StopSignals() as signals, signals.deferred():
        for count in (1, 2):
            signal.raise_signal(stop)
            reached.append(count)
    assert reached == [1]


@every_signal
def test_off_the_main_thread_handlers_are_left_alone(stop):
    def handler_inside():
        with StopSignals() as signals, signals.deferred():
            return signal.getsignal(stop)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_inside).result() is signal.getsignal(stop)


@pytest.mark.parametrize(
    ("first", "second"),
    [(signal.SIGHUP, signal.SIGHUP), (signal.SIGUSR1, signal.SIGTERM), (signal.SIGTERM, signal.SIGHUP)],
)
@pytest.mark.parametrize("comes_in_an_update", [False, True])
def test_what_a_terminal_or_a_scheduler_sends_next_does_not_cut_the_save_short(first, second, comes_in_an_update):
    reached = []
    with StopSignals() as signals:
        try:
            with signals.deferred() if comes_in_an_update else nullcontext():
                signal.raise_signal(first)
                signal.raise_signal(second)
                reached.append("updated")
        except Interrupted as stop:
            if not comes_in_an_update:
                signal.raise_signal(second)
            reached.append(f"saved after {stop}")
    assert reached == ["updated"] * comes_in_an_update + [f"saved after {first.name}"]


def test_nohup_and_a_programs_own_handler_are_respected():
    heard = []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    before = signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    try:
        with StopSignals():
            signal.raise_signal(signal.SIGHUP)
            signal.raise_signal(signal.SIGUSR1)
    except Interrupted as stop:
        heard.append(stop)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert heard == [signal.SIGUSR1]
