"""An env that is slow, stuck or crashing says where it is."""

import ctypes
import os
import random
import re
import signal
import sys
import threading
import time
from functools import partial

import pytest
from envs import ABORT, SEGFAULT, Counter, action_for, counters, read_null, sleep_in_c
from support import QUICKEST, vector

import shmvec
from shmvec.engine import watchdog
from shmvec.processes.kept import KeptProcesses


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(watchdog, "_IDLE_INTERVAL", 0.05)


def dawdle_with_the_gil(seconds):
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        sleep_in_c(left)


class Dawdler(Counter):
    def __init__(self, slow):
        self.slow = slow
        super().__init__()

    def enter(self, method):
        dawdle_with_the_gil((3 if method == "build" else 0.9) * (method == self.slow))


@pytest.mark.parametrize(
    ("method", "what"),
    [
        pytest.param("build", "building it", marks=pytest.mark.posix("start as quick as a fork")),
        ("reset", "reset()"),
        ("step", "step()"),
        ("call", "the call"),
    ],
)
def test_a_stall_is_reported_once(method, what, impatient, caplog, monkeypatch):
    if method == "build":  # the wait includes the worker's start, which a busy machine makes long
        monkeypatch.setattr(watchdog, "STALL_SECONDS", 1.5)
    with vector([Counter, partial(Dawdler, method)], context=QUICKEST) as envs:
        for _ in range(2):
            envs.reset()
            envs.step([0, 0])
            if method == "call":
                envs.set_attr("enter", [print, lambda _: dawdle_with_the_gil(0.9)])
                envs.call("enter", "")
                envs.set_attr("enter", len)
    reports = [record for record in caplog.records if "env 1" in record.getMessage()]
    # A slow start takes longer than this test's patience, and is reported too.
    (report,) = [each for each in reports if method == "build" or "building it" not in each.message]
    assert (report.name, report.levelname) == ("shmvec", "WARNING")
    assert f"env 1 (pid {envs.worker_pids[1]}): {what}" in report.getMessage()
    assert "in dawdle_with_the_gil" in report.getMessage()


def test_a_slow_env_that_then_hangs_is_reported_again(impatient, caplog):
    with vector([Counter], step_timeout=3) as envs:
        envs.reset()
        envs.step(action_for("slow", 0, 1))
        with pytest.raises(shmvec.EnvTimeoutError):
            envs.step(action_for("block", 0, 1))
    assert caplog.text.count("step() has taken") == 2


def test_a_timeout_carries_the_stack_and_under_fork_the_remedy(context):
    busy = threading.Event()
    threading.Thread(target=busy.wait).start()
    with vector(counters(), step_timeout=0.3, context=context) as envs:
        busy.set()
        envs.reset()
        with pytest.raises(shmvec.EnvTimeoutError, match=r'envs\.py", line \d+ in step') as caught:
            envs.step(action_for("block in C", 1))
    assert ('context="forkserver"' in str(caught.value)) == (context == "fork")


@pytest.mark.posix("fork")
def test_a_wait_that_no_fork_can_cause_gets_no_advice_on_it():
    busy = threading.Event()
    threading.Thread(target=busy.wait).start()
    with vector(counters(), step_timeout=0.3, context="fork") as envs:
        busy.set()
        envs.reset()
        with pytest.raises(shmvec.EnvTimeoutError) as caught:
            envs.step(action_for("block", 1))
    assert "forkserver" not in str(caught.value)


def test_a_stall_in_a_shared_process_names_the_remedy(impatient, caplog):
    with vector([Counter, partial(Dawdler, "reset")], num_workers=1) as envs:
        envs.reset()
    assert "num_workers=None" in caplog.text


class Crasher(Counter):
    def step(self, action):
        os.abort() if action else read_null()


@pytest.mark.parametrize(("action", "ending"), [(0, SEGFAULT), (1, ABORT)])
def test_a_crash_carries_the_stack(action, ending, context):
    with vector([Crasher] * 2, context=context) as envs:
        envs.reset()
        with pytest.raises(shmvec.WorkerDiedError, match=rf"(?s){ending}.*stalls.py.* in step"):
            envs.step([action] * 2)


class Hasty(Counter):
    """Like a client in C that takes an interrupted wait for its simulator's answer."""

    def __init__(self, library=ctypes.CDLL):
        super().__init__()
        self.signals = []
        if sys.platform == "win32":  # there, a wait that may be interrupted is an alertable one
            self.poll = lambda _, __, ms: library("kernel32").SleepEx(ms, True)
            return
        self.poll = library(None).poll
        for number in (signal.SIGWINCH, signal.SIGURG):
            signal.signal(number, lambda number, _: self.signals.append(number))

    def step(self, action):
        return self.observe(), self.poll(None, 0, int(action)), False, False, {}


@pytest.mark.parametrize("library", [ctypes.CDLL, ctypes.PyDLL], ids=["free GIL", "held GIL"])
def test_a_report_changes_nothing_in_the_env(library, impatient, caplog):
    with vector([partial(Hasty, library)]) as envs:
        envs.reset()
        assert envs.step([2000])[1].tolist() == [0] and envs.get_attr("signals") == ([],)
    assert re.search(r'stalls\.py", line \d+ in step', caplog.text)


class Churning(Counter):
    """Its stack and those of its threads never stand still."""

    def step(self, action):
        def descend(depth):
            return depth and next(descend(depth - 1) for _ in "a")

        def churn():
            while time.monotonic() < end:
                descend(random.randrange(30))

        end = time.monotonic() + 3
        for _ in range(action):
            threading.Thread(target=churn).start()
        churn()
        return super().step(0)


@pytest.mark.parametrize("threads", [3, 60])  # with 60, nobody else gets the GIL for long
def test_the_stack_of_a_running_env_is_the_main_threads(threads):
    with vector([Churning]) as envs:
        envs.reset()
        envs.step_async([threads])
        stacks = [envs.processes[0]._group.stack(0) for _ in range(30)]
        assert envs.step_wait()[1].tolist() == [1]
    assert any("in step" in stack for stack in stacks)
    assert not any("_bootstrap_inner" in stack for stack in stacks)


def test_a_step_that_ends_while_its_stack_is_awaited_is_no_result(monkeypatch):
    monkeypatch.setattr(KeptProcesses, "stack", lambda *_: time.sleep(1) or "")
    with vector([Hasty], step_timeout=0.1, max_restarts=1) as envs:
        envs.reset()
        observations, rewards, _, truncations, infos = envs.step([1000])
        assert (observations[0, 1], rewards[0], truncations[0]) == (0, 0, True)
        assert "EnvTimeoutError" in infos["restart_cause"][0]


def test_ctrl_c_while_the_stack_is_awaited_does_not_save_the_step(monkeypatch):
    def interrupted(group, worker):
        time.sleep(1)
        raise KeyboardInterrupt

    monkeypatch.setattr(KeptProcesses, "stack", interrupted)
    with vector([Hasty], step_timeout=0.1) as envs:
        envs.reset()
        with pytest.raises(KeyboardInterrupt):
            envs.step([1000])
        with pytest.raises(shmvec.EnvTimeoutError):
            envs.step_wait()
