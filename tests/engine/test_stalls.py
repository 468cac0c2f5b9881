"""An env that is slow, stuck or crashing says where it is."""

import ctypes
import os
import signal
import threading
import time
from functools import partial

import pytest
from envs import Counter, action_for, counters
from support import vector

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
        ctypes.PyDLL(None).usleep(int(1e6 * left))


class Dawdler(Counter):
    def __init__(self, slow):
        self.slow = slow
        super().__init__()

    def enter(self, method):
        dawdle_with_the_gil(0.9 * (method == self.slow))


@pytest.mark.parametrize(
    ("method", "what"),
    [("build", "building it"), ("reset", "reset()"), ("step", "step()"), ("call", "the call")],
)
def test_a_stall_is_reported_once(method, what, impatient, caplog):
    with vector([Counter, partial(Dawdler, method)], context="fork") as envs:
        for _ in range(2):
            envs.reset()
            envs.step([0, 0])
            if method == "call":
                envs.set_attr("enter", [print, lambda _: dawdle_with_the_gil(0.9)])
                envs.call("enter", "")
                envs.set_attr("enter", len)
    (report,) = [record for record in caplog.records if "env 1" in record.getMessage()]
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


class Crasher(Counter):
    def step(self, action):
        os.abort() if action else ctypes.string_at(0)


@pytest.mark.parametrize(("action", "ending"), [(0, "SIGSEGV"), (1, "SIGABRT")])
def test_a_crash_carries_the_stack(action, ending, context):
    with vector([Crasher] * 2, context=context) as envs:
        envs.reset()
        with pytest.raises(shmvec.WorkerDiedError, match=rf"(?s){ending}.*stalls.py.* in step"):
            envs.step([action] * 2)


class Hasty(Counter):
    """Like a client in C that takes an interrupted wait for its simulator's answer."""

    def __init__(self, own_handler):
        if own_handler:
            signal.signal(signal.SIGWINCH, lambda *_: None)
        super().__init__()

    def step(self, action):
        ctypes.CDLL(None).poll(None, 0, 1_000_000 * int(action))
        return super().step(0)


@pytest.mark.parametrize("own_handler", [False, True])
def test_a_step_that_the_request_for_its_stack_cuts_short_is_no_result(own_handler):
    with vector([partial(Hasty, own_handler)], step_timeout=0.3, max_restarts=100) as envs:
        for _ in range(3):
            envs.reset()
            observations, rewards, _, truncations, infos = envs.step([1])
            assert (observations[0, 1], rewards[0], truncations[0]) == (0, 0, True)
            assert "EnvTimeoutError" in infos["restart_cause"][0]


def test_ctrl_c_while_the_stack_is_awaited_does_not_save_the_step(monkeypatch):
    def interrupted(group, worker):
        stack(group, worker)
        raise KeyboardInterrupt

    stack = KeptProcesses.stack
    monkeypatch.setattr(KeptProcesses, "stack", interrupted)
    with vector([partial(Hasty, True)], step_timeout=0.3) as envs:
        envs.reset()
        with pytest.raises(KeyboardInterrupt):
            envs.step([1])
        with pytest.raises(shmvec.EnvTimeoutError):
            envs.step_wait()
