"""Moments at which two ideas of an env's state could part."""

import os
import signal
import sys
from functools import partial

import numpy as np
import psutil
import pytest
from envs import Counter, action_for, counters, events
from gymnasium.error import ClosedEnvironmentError
from support import run_script, vector

import shmvec


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_env_that_ends_while_another_raises_is_not_stepped_again(num_workers):
    env_fns = [partial(Counter, length=1), Counter]
    with vector(env_fns, autoreset_mode="Disabled", num_workers=num_workers) as envs:
        envs.reset()
        with pytest.raises(KeyError):
            envs.step(action_for("raise", 1, 2))
        with pytest.raises(AssertionError, match="env 0 has ended"):
            envs.step([0, 0])


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_manager_keeps_the_seed_of_a_reset_that_fails(fault, tmp_path):
    env_fns = counters(1, tmp_path, 0, {"reset": fault}, times=1)
    with shmvec.EnvManager(env_fns, max_retry=2, retry_type="renew") as manager:
        manager.launch({0: {"seed": 5}})
        assert manager.ready_obs[0][0] == 5


def test_ready_obs_offers_no_busy_env_after_a_failed_step():
    with shmvec.EnvManager(counters(3, faulty=None)) as manager:
        manager.launch()
        slow, bad = action_for("slow", 0, 1)[0], action_for("raise", 0, 1)[0]
        with pytest.raises(KeyError):
            manager.step({0: slow, 1: bad})
        assert list(manager.ready_obs) == [2]
        assert manager.step({})[0].reward == 1


class Forker(Counter):
    def step(self, action):
        if (child := os.fork()) == 0:
            self.steps = 100
            sys.exit(7) if self.leaving == "exit" else None
        else:
            self.code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return super().step(0)


@pytest.mark.parametrize(("leaving", "code"), [("exit", 7), ("return", 1)])
@pytest.mark.posix("fork")
def test_an_envs_forked_child_never_answers(leaving, code, tmp_path):
    with vector([partial(Forker, i, tmp_path) for i in range(2)], num_workers=1) as envs:
        envs.set_attr("leaving", leaving)
        envs.reset()
        assert [envs.step([0, 0])[1].tolist() for _ in range(2)] == [[1, 1], [2, 2]]
        assert envs.get_attr("code") == (code, code) and "close" not in events(tmp_path, 1)


@pytest.mark.posix("fork")
def test_the_forked_child_of_an_env_in_the_caller_never_answers(tmp_path):
    source = """
        import os, shmvec
        from envs import Counter
        class Forker(Counter):
            def step(self, action):
                os.wait() if os.fork() else sys.exit()
                return super().step(0)
        with shmvec.ShmVectorEnv([Forker] * 2, num_workers=0) as envs:
            envs.reset()
            print([envs.step([0, 0])[1].tolist() for _ in range(2)])
    """
    assert run_script(tmp_path, source) == "[[1.0, 1.0], [2.0, 2.0]]\n"


@pytest.mark.posix("fork")
def test_threads_that_fork_at_once(tmp_path):
    source = """
        import concurrent.futures.thread, logging, os, threading  # two hooks that take locks
        meeting = threading.Barrier(2)
        os.register_at_fork(before=lambda: armed and meeting.wait())  # runs after shmvec's hook
        armed = False

        import shmvec
        from envs import counters
        envs = shmvec.ShmVectorEnv(counters(), num_workers=0)
        envs.reset()
        batch, children = envs.step([0] * 4)[0], []
        reader, writer = os.pipe()

        def fork():
            if (child := os.fork()) == 0:
                os.read(reader, 1)
                os._exit(int(batch[0, 1]))
            children.append(child)

        armed, threads = True, [threading.Thread(target=fork) for _ in "ab"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        for _ in range(4):
            batch = envs.step([0] * 4)[0]
        os.write(writer, b"ab")
        print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
    """
    assert run_script(tmp_path, source) == "[1, 1]\n"


@pytest.mark.filterwarnings("ignore:close")
def test_a_handler_closes_during_a_step_in_the_caller(tmp_path):
    files = []

    def handler(*_):
        envs.close()
        files.extend((tmp_path / str(i)).open("wb") for i in range(20))  # in the freed places

    class Signalled(Counter):
        def step(self, action):
            signal.raise_signal(signal.SIGTERM)
            return *super().step(0)[:4], {"long": np.zeros(100_000)}

    previous = signal.signal(signal.SIGTERM, handler)
    with vector([Signalled] * 2, num_workers=0) as envs, pytest.raises(ClosedEnvironmentError):
        envs.reset()
        envs.step([0, 0])
    signal.signal(signal.SIGTERM, previous)
    for file in files:
        file.close()
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [0] * 20


def spilled_bytes():
    folder = f"/proc/{os.getpid()}/fd"
    paths = [os.path.join(folder, name) for name in os.listdir(folder)]
    return sum(
        512 * os.stat(p).st_blocks for p in paths if os.path.isfile(p) and not os.stat(p).st_nlink
    )


@pytest.mark.parametrize("max_restarts", [0, 1])
@pytest.mark.slow(keep=1)
@pytest.mark.linux("/proc")
def test_the_memory_of_a_large_call_is_given_back(max_restarts):
    size = 64 << 20
    with vector(counters(2), max_restarts=max_restarts) as envs:
        before = psutil.Process().memory_info().rss + spilled_bytes()
        envs.set_attr("ballast", b"x" * size)
        assert len(envs.get_attr("ballast")[1]) == size
        kept = psutil.Process().memory_info().rss + spilled_bytes() - before
    assert round(kept / size) == max_restarts
