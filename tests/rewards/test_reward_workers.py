"""The rewards here are local functions, which travel by value, so that workers need not import this file."""

import asyncio
import gc
import importlib.util
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import pytest
from reward_batches import batch, score, scorer

from truestep.errors import Interrupted, RunFailed, UserError
from truestep.rewards.results import Answer
from truestep.system.signals import StopSignals

DEADLINE = 1.0


def wait_for(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(autouse=True)
def leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_hang_costs_only_its_sample_and_is_counted_and_named(caplog):
    def reward(texts):
        time.sleep(1000 * ("hang" in texts))
        return [int(text) for text in texts]

    with scorer({"fn": reward, "timeout": DEADLINE}, workers=2) as scoring_run:
        scored = scoring_run.score(batch("1 2", "3 hang 4"), 1, 2)
        assert scoring_run.score(batch("5 6"), 2, 2).totals == [5, 6]
    assert (scored.totals, scored.failed, scored.timed_out) == ([1, 2, 3, None, 4], 1, 1)
    assert "line 2, timed out after 1 s" in caplog.text


def test_a_first_row_that_always_hangs_does_not_stop_the_run():
    def reward(solution_str):
        time.sleep(1000 * (solution_str == "hang"))
        return 1

    scored = score(batch("hang " * 4, *["a b c d"] * 3), {"fn": reward, "timeout": DEADLINE}, workers=2)
    assert scored.totals == [None] * 4 + [1] * 12


@pytest.mark.parametrize("per_sample", [False, True])
def test_a_reward_that_always_hangs_stops_the_run_after_a_few_calls(tmp_path, per_sample):
    def hang():
        Path(tmp_path, str(os.getpid())).touch()
        time.sleep(1000)

    reward = (lambda solution_str: hang()) if per_sample else (lambda texts: hang())
    with pytest.raises(RunFailed, match=r"timed out after 0.2 s.*`timeout`"):
        score(batch(*["a " * 8] * 128), {"fn": reward, "timeout": 0.2}, workers=2)
    assert len(list(tmp_path.iterdir())) <= 12


@pytest.mark.parametrize(
    ("end", "cause"),
    [("os._exit(3)", "exit status 3"), ("os.kill(os.getpid(), 9)", "SIGKILL"), ("raise SystemExit(0)", "SystemExit")],
)
def test_a_crash_costs_only_its_sample(end, cause, caplog):
    def reward(texts):
        if "crash" in texts:
            exec(end, {"os": os})
        return [int(text) for text in texts]

    scored = score(batch("1 crash 2", "3"), reward, workers=1)
    assert (scored.totals, scored.failed, scored.timed_out) == ([1, None, 2, 3], 1, 0)
    assert cause in caplog.text


def test_a_worker_that_a_leak_ends_costs_no_sample(caplog):
    leaked = []

    def reward(solution_str):
        leaked.append(solution_str)
        if len(leaked) == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return int(solution_str)

    assert score(batch("1 2 3 4 5"), reward, workers=1).totals == [1, 2, 3, 4, 5]
    assert "SIGKILL" in caplog.text and "leak" in caplog.text


@pytest.mark.parametrize("in_process", [False, True])
def test_a_forked_child_ends_as_a_script_would_and_never_answers(in_process):
    def forks(solution_str):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        eval(solution_str, {"sys": sys, "signal": signal})
        return 99

    async def forks_later(solution_str):
        await asyncio.sleep(0)
        return forks(solution_str)

    samples = batch("1/0 sys.exit(7) None sys.exit() sys.exit('why') signal.default_int_handler(2,None)")
    scored = score(samples, forks, forks_later, in_process=in_process, workers=1)
    assert scored.by_reward == {"forks": [1, 7, 0, 0, 1, 1], "forks_later": [1, 7, 0, 0, 1, 1]}


def test_a_reply_to_an_earlier_job_is_not_taken_for_the_present_one():
    def reward(solution_str):
        if solution_str == "2":
            (channel,) = (each for each in gc.get_objects() if type(each) is Connection)
            channel.send((1, 0, Answer([99], [{}], [])))
        return int(solution_str)

    assert score(batch("1 2 3"), reward, workers=1).totals == [1, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere an orphan cannot be traced")
def test_a_crash_is_seen_though_a_child_lives_and_an_orphan_in_its_own_session_ends(tmp_path):
    def reward(solution_str):
        if not (child := os.fork()):
            os.setsid()
            time.sleep(30)
        Path(tmp_path, str(child)).touch()
        time.sleep(0.1)
        os._exit(3)

    scored = score(batch("a"), {"fn": reward, "timeout": 20}, max_failure_share=1)
    assert "exit status 3" in scored.extras[0]["reward/error"]
    (child,) = (int(path.name) for path in tmp_path.iterdir())
    give_up = time.monotonic() + 5
    while psutil.pid_exists(child) and is_alive(psutil.Process(child)):
        assert time.monotonic() < give_up


POOLED = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from .prizes import PRIZE

def grade(text):
    return PRIZE * int(text)

def make(method):
    def reward(texts):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            return list(pool.map(grade, texts))
    return reward
"""
POOLED_IN_PROCESS = """
import sys
from reward_batches import batch, score
print(score(batch("1 2"), {"fn": sys.argv[1], "kwargs": {"method": "spawn"}}, in_process=True).totals)
"""


def test_a_pool_of_new_interpreters_takes_a_files_or_a_scripts_own_functions(tmp_path):
    (folder := tmp_path / "my.rewards é").mkdir()
    (folder / "prizes.py").write_text("PRIZE = 3")
    (folder / "code.py").write_text(POOLED)  # named like one of Python's modules
    spec = f"{folder}/code.py:make"
    in_script = types.FunctionType((lambda text: 5 * int(text)).__code__, {"__name__": "__main__"})

    def from_script(texts):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.map(in_script, texts)

    rewards = [{"fn": spec, "name": method, "kwargs": {"method": method}} for method in ("spawn", "forkserver")]
    scored = score(batch("1 2"), *rewards, from_script, workers=1)
    assert scored.by_reward == {"spawn": [3, 6], "forkserver": [3, 6], "from_script": [5, 10]}
    # In a process of its own, since multiprocessing leaves a helper running.
    command = [sys.executable, "-c", POOLED_IN_PROCESS, spec]
    assert subprocess.check_output(command, cwd=Path(__file__).parent, text=True) == "[3.0, 6.0]\n"


def test_a_worker_that_dies_between_steps_costs_nothing():
    with scorer(lambda solution_str: os.getpid(), workers=1) as scoring_run:
        worker = psutil.Process(int(scoring_run.score(batch("a"), 1, 2).totals[0]))
        worker.kill()
        wait_for(lambda: not is_alive(worker))
        assert scoring_run.score(batch("a"), 2, 2).totals[0] not in (None, worker.pid)


def test_a_reward_that_always_raises_stops_the_run_with_its_traceback(caplog):
    def reward(texts):
        raise ConnectionError("the judge is down")

    with pytest.raises(RunFailed, match="the judge is down"):
        score(batch("a b", "c d"), reward, workers=1)
    assert 'raise ConnectionError("the judge is down")' in caplog.text


def test_a_reward_may_use_alarms_print_read_input_and_survive_ctrl_c(capfd):
    def reward(solution_str):
        rang = []
        signal.signal(signal.SIGALRM, lambda *_: rang.append(True))
        signal.raise_signal(signal.SIGALRM)
        signal.raise_signal(signal.SIGINT)
        print("from Python" + sys.stdin.read())
        os.write(1, b"from C")
        return len(rang)

    assert score(batch("a"), reward).totals == [1]
    printed = capfd.readouterr()
    assert (printed.out, printed.err) == ("", "from Python\nfrom C")


def test_groups_are_scored_in_parallel(tmp_path):
    def meet(texts):
        Path(tmp_path, texts[0]).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.01)
        return [len(texts)] * len(texts)

    assert score(batch("a b", "c d e"), meet, workers=2).totals == [2, 2, 3, 3, 3]


def test_async_calls_run_concurrently_on_one_lasting_loop():
    state = {}

    async def meet(solution_str):
        await state.setdefault("barrier", asyncio.Barrier(4)).wait()
        return int(solution_str)

    async def double(texts):
        return [2 * int(text) for text in texts]

    with scorer(meet, double, workers=1) as scoring_run:
        for step in (1, 2):
            assert scoring_run.score(batch("1 2", "3 4"), step, 2).totals == [3, 6, 9, 12]


def test_an_async_call_that_blocks_its_loop_does_not_cost_the_others():
    async def reward(solution_str):
        await asyncio.sleep(0)
        time.sleep(1000 * (solution_str == "hang"))
        return int(solution_str)

    scored = score(batch("1 hang 2 3"), {"fn": reward, "timeout": DEADLINE}, workers=1)
    assert (scored.totals, scored.timed_out) == ([1, None, 2, 3], 1)


def test_results_do_not_depend_on_the_number_of_workers():
    def reward(texts, log_metric):
        log_metric("draw", random.random())
        return [random.random() + hash(text) % 7 + len(texts) / int(text) for text in texts]

    samples = batch("1 2 3", "4 0 5", "1 2 3", "6 7", "8", answer=4)
    one, three = (score(samples, reward, "gsm8k", workers=workers) for workers in (1, 3))
    assert one == three
    assert one.failed == 1 and one.totals[0] != one.totals[6]


def test_a_file_loads_outside_the_deadline_and_later_edits_do_not_reach_the_run(tmp_path):
    (tmp_path / "neighbour_of_reward.py").write_text("PRIZE = 3")
    path = tmp_path / "mine.py"
    path.write_text(
        "import os, threading, time\nfrom neighbour_of_reward import PRIZE\nLOCK = threading.Lock()\n"
        f"time.sleep({1.2 * DEADLINE} * (os.getpid() != {os.getpid()}))\n"
        "def prize(solution_str):\n    with LOCK:\n        return PRIZE"
    )
    with scorer({"fn": f"{path}:prize", "timeout": DEADLINE}) as scoring_run:
        path.write_text("def prize(solution_str): return 0")
        assert scoring_run.score(batch("a"), 1, 1).by_reward == {"prize": [3]}


def test_a_function_from_a_module_that_was_loaded_by_path_reaches_the_workers(tmp_path, monkeypatch):
    (tmp_path / "far.py").write_text("def five(solution_str): return 5")
    spec = importlib.util.spec_from_file_location("loaded_by_path", tmp_path / "far.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert score(batch("a"), module.five).totals == [5]


def test_a_file_that_does_not_load_in_a_worker_is_reported(tmp_path):
    path = tmp_path / "picky.py"
    path.write_text(f"import os\nassert os.getpid() == {os.getpid()}, 'not here'\ndef one(solution_str): return 1")
    with pytest.raises(UserError, match=r"'one' cannot be loaded.*not here.*scoring.in_process"):
        score(batch("a"), f"{path}:one")


def test_what_cannot_be_pickled_runs_in_process_as_the_error_says():
    lock = threading.Lock()

    def reward(solution_str):
        with lock:
            return os.getpid()

    with pytest.raises(UserError, match=r"scoring\.in_process"):
        scorer(reward)
    assert score(batch("a"), reward, in_process=True).totals == [os.getpid()]


def test_closing_flushes_a_file_that_a_reward_keeps_open(tmp_path):
    path = tmp_path / "logs.py"
    path.write_text("LOG = open(__file__ + '.txt', 'a')\ndef note(solution_str): return LOG.write(solution_str)")
    score(batch("a b"), f"{path}:note", workers=1)
    assert (tmp_path / "logs.py.txt").read_text() == "ab"


@pytest.mark.parametrize("in_process", [False, True])
def test_an_interruption_passes_through_and_leaves_no_stale_answer(in_process):
    trainer = os.getpid()

    def interrupt(*_):
        raise Interrupted

    def reward(solution_str):
        if solution_str == "stop":
            os.kill(trainer, signal.SIGUSR1)
            time.sleep(1000)
        return int(solution_str)

    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with scorer(reward, in_process=in_process, workers=1) as scoring_run:
            with pytest.raises(Interrupted):
                scoring_run.score(batch("1 stop 2"), 1, 1)
            assert scoring_run.score(batch("3"), 1, 1).totals == [3]
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("where", ["worker", "own loop", "notebook"])
def test_a_stop_that_reaches_another_thread_ends_the_wait_for_a_reward(tmp_path, where):
    async def reward(solution_str):
        Path(tmp_path, "began").touch()
        await asyncio.sleep(12)
        return 1

    def stop():
        wait_for(Path(tmp_path, "began").exists)
        time.sleep(0.1)
        signal.raise_signal(signal.SIGTERM)
        return stopped.wait(10)

    async def cell():
        score(batch("a"), reward, in_process=True)

    stopped = threading.Event()
    with StopSignals(), ThreadPoolExecutor(1) as other:
        was_heard = other.submit(stop)
        with pytest.raises(Interrupted):
            asyncio.run(cell()) if where == "notebook" else score(batch("a"), reward, in_process=where == "own loop")
        stopped.set()
    assert was_heard.result()


UNGUARDED_SCRIPT = """
import pathlib, re, subprocess
from truestep.records import Row
from truestep.rewards.config import RewardConfig, ScoringConfig
from truestep.rewards.scorer import Scorer
from truestep.rewards.records import Sample

with open("starts", "a") as file:
    file.write("x")

def runaway(solution_str):
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    pathlib.Path("hanging").touch()
    re.match("(a+)+b", "a" * 100)

Scorer([RewardConfig(fn=runaway)], ScoringConfig()).score([Sample(Row("Q"), "a", [1], 0)], 1, 1)
"""


def test_a_script_runs_once_and_its_violent_death_ends_a_runaway_reward_and_its_children(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path) as script:
        try:
            wait_for((tmp_path / "hanging").exists)
            descendants = psutil.Process(script.pid).children(recursive=True)
            assert "sleep" in [process.name() for process in descendants]
        finally:
            script.kill()
    wait_for(lambda: not any(map(is_alive, descendants)))
    assert (tmp_path / "starts").read_text() == "x"
