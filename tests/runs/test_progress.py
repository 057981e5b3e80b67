import io
import logging
import re
import sys
import unicodedata
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truestep.messages import plain, show_logs
from truestep.runs import progress
from truestep.runs.progress import Progress

STEP = {
    "step": 1,
    "loss": 0.001,
    "reward_mean": 0.4375,
    "reward_std": 0.496,
    "no_signal_share": 0.25,
    "logp_diff_choice_abs_mean": 3.5e-6,
    "completion_tokens": 3000,
    "step_seconds": 2.0,
}
logger = logging.getLogger("truestep.anything")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@contextmanager
def unconfigured_logging():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger(), "handlers", [])
        yield


def attach_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "stderr", Terminal())
    return sys.stderr


@given(st.text(st.characters(categories=["Cc", "Cf", "Cs", "Zl", "Zp", "Ll"])))
def test_plain_text_holds_no_control_and_can_be_encoded(text):
    safe = plain(text)
    assert safe.encode().decode() == plain(safe) == safe
    for character in set(safe) - {"\n", "\t"}:
        assert unicodedata.category(character) != "Cc"
        assert unicodedata.bidirectional(character) not in {"LRE", "RLE", "LRO", "RLO", "LRI", "RLI", "FSI"}


def test_plain_shows_codes_and_keeps_ordinary_text():
    assert plain("\x1b[2J\r\x9b\u202e\ud800") == r"\x1b[2J\r\x9b\u202e\ud800"
    assert plain("a\tb\nc \\boxed{é} 中 👩‍🔬") == "a\tb\nc \\boxed{é} 中 👩‍🔬"


def test_a_supervised_run_with_rewards_shows_both_scores(capsys):
    scores = {"eval_reward_mean": 0.5, "eval_reward_stderr": 0.1, "eval_loss": 1.25, "eval_loss_stderr": 0.2}
    Progress(1, 0).show({"step": 1, "loss": 1.5} | scores)
    assert capsys.readouterr().err.splitlines() == [
        "step 1/1  loss 1.5",
        "eval at step 1  reward 0.500 +/- 0.100  loss 1.250 +/- 0.200",
    ]


def test_a_pipe_gets_one_plain_line_per_step_and_per_evaluation(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(progress, "monotonic", iter([0, 30, 40, 50]).__next__)
    with Progress(10, 0) as display:
        display.show({"step": 0, "eval_reward_mean": 0.25, "eval_reward_stderr": 0.04, "eval_rows": 128})
        display.phase("sampling")
        display.show(STEP)
        display.show({"step": 2, "reward_mean": None, "eval_reward_mean": 0.5, "eval_reward_mean/set/\x1b[2J": 0.75})
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        "eval at step 0  reward 0.250 +/- 0.040  128 rows",
        "step 1/10  reward 0.438  spread 0.496  no signal 25%  log-prob gap 3.5e-06  1,500 tokens/s  1m 30s left",
        "step 2/10  1m 20s left",
        r"eval at step 2  reward 0.500  \x1b[2J 0.750",
    ]


def test_a_resumed_run_estimates_from_its_own_steps(capsys, monkeypatch):
    monkeypatch.setattr(progress, "monotonic", iter([0, 1, 61]).__next__)
    with Progress(200, 100) as display:
        display.show({"step": 100, "loss": 2.0})
        display.show({"step": 101, "loss": 1.5})
    assert capsys.readouterr().err == "step 101/200  loss 1.5  1h 39m left\n"


def test_distillation_shows_its_loss_beside_a_reward(capsys):
    with Progress(1, 0) as display:
        display.show({"step": 1, "loss": 0.75, "divergence": 0.75, "reward_mean": 0.5})
    assert capsys.readouterr().err == "step 1/1  loss 0.75  reward 0.500\n"


def test_a_terminal_gets_a_live_display_with_warnings_above_it(monkeypatch, capsys):
    terminal = attach_terminal(monkeypatch)
    with unconfigured_logging(), show_logs(), Progress(10, 0) as display:
        display.show(STEP)
        display.phase("updating")
        display.show(STEP | {"step": 2})
        logger.warning("[bold]%s[/nothing]", "\x1b]0;title\x07")
        print("a result")
    written = terminal.getvalue()
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", written)
    below = text.split(r"warning: [bold]\x1b]0;title\x07[/nothing]" + "\n")[1]
    assert re.match(r"step 2/10 .* left +updating *\nreward 0.438  spread 0.496  no signal 25%", below)
    assert text.endswith("step 2/10  reward 0.438  spread 0.496  no signal 25%  log-prob gap 3.5e-06  1,500 tokens/s\n")
    assert "\x1b" not in text
    assert written.rindex("\x1b[?25h") > written.rindex("\x1b[?25l")
    assert capsys.readouterr().out == "a result\n"


def test_an_error_gives_the_terminal_back(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    with pytest.raises(KeyboardInterrupt), Progress(10, 0):
        raise KeyboardInterrupt
    assert sys.stderr is terminal
    assert "\x1b[?25h" in terminal.getvalue()


def test_a_closed_pipe_does_not_end_the_run(monkeypatch):
    attempts = []

    class ClosedPipe(io.StringIO):
        def write(self, text):
            attempts.append(text)
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", ClosedPipe())
    with Progress(2, 0) as display:
        display.show(STEP)
        display.show(STEP | {"step": 2})
    assert len(attempts) == 2


def test_nested_show_logs_prints_each_record_once_and_cleans_up(capsys):
    with unconfigured_logging():
        with show_logs():
            with show_logs():
                logger.info("inner")
                logger.debug("hidden")
            logger.warning("outer")
        logger.info("afterwards")
    assert capsys.readouterr().err == "inner\nwarning: outer\n"
    package = logging.getLogger("truestep")
    assert (package.handlers, package.level, package.propagate) == ([], logging.NOTSET, True)


def test_show_logs_leaves_configured_logging_alone(capsys, caplog):
    with show_logs():
        logger.warning("mine")
    assert caplog.messages == ["mine"]
    assert capsys.readouterr().err == ""
