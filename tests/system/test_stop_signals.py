import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from truestep.errors import Interrupted
from truestep.system.signals import StopSignals

pytestmark = pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])


def test_a_signal_raises_and_the_old_handler_comes_back(stop):
    before = signal.getsignal(stop)
    with pytest.raises(Interrupted, match=stop.name), StopSignals():
        signal.raise_signal(stop)
    assert signal.getsignal(stop) is before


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


def test_a_second_signal_raises_at_once(stop):
    reached = []
    with pytest.raises(Interrupted), StopSignals() as signals, signals.deferred():
        for count in (1, 2):
            signal.raise_signal(stop)
            reached.append(count)
    assert reached == [1]


def test_off_the_main_thread_handlers_are_left_alone(stop):
    def handler_inside():
        with StopSignals() as signals, signals.deferred():
            return signal.getsignal(stop)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_inside).result() is signal.getsignal(stop)
