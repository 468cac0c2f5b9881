"""A forked process frees nothing of the caller's, and holds no more memory than it needs."""

import multiprocessing
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
from envs import Counter
from gymnasium.spaces import Box
from support import run_script, vector

OWNERS = {
    "atexit": "atexit.register(id, make())",
    "frozen": "atexit.register(id, make()); gc.freeze()",
    "signal handler": "signal.signal(signal.SIGTERM, functools.partial(print, make()))",
    "multiprocessing": "multiprocessing.util.Finalize(None, id, [make()], exitpriority=0)",
    "thread": "threading.Thread(target=hold, daemon=True).start(); made.wait()",
}


@pytest.mark.parametrize("owner", OWNERS)
def test_what_the_caller_owns_stays_untouched(owner, tmp_path):
    source = """
        import atexit, functools, gc, multiprocessing.util, os, signal, tempfile, threading, time
        import shmvec
        from envs import Counter
        def make():
            log = open("log", "w")
            log.write("once")
            return log, tempfile.TemporaryDirectory(dir="."), tempfile.NamedTemporaryFile(dir=".")
        local, made = threading.local(), threading.Event()
        def hold():
            local.held = make()
            made.set()
            time.sleep(99)
        exec(sys.argv[1])
        shmvec.ShmVectorEnv([Counter] * 2, context="fork").close()
        print(sum(name.startswith("tmp") for name in os.listdir()))
    """
    assert run_script(tmp_path, source, OWNERS[owner], cwd=tmp_path) == "2\n"
    assert (tmp_path / "log").read_text() == "once"


@pytest.mark.linux("/proc")
def test_a_worker_keeps_no_memory_of_another_vector_env():
    def segments(envs):
        files = Path(f"/proc/{envs.worker_pids[0]}/fd").iterdir()
        return sum("shmvec" in os.readlink(file) for file in files)

    with vector([Counter], context="fork") as first, vector([Counter], context="fork") as second:
        assert segments(second) == segments(first)


@pytest.mark.linux("memory that is counted by process")
@pytest.mark.parametrize("is_closed", [False, True])
def test_forked_children_share_a_rollout_and_keep_its_values(is_closed):
    def collect(value):
        envs.set_attr("value", value)
        envs.reset()
        return envs.rollout(lambda o, rows: np.zeros(len(rows), int), 63).observations

    def memory(pids):
        return sum(psutil.Process(pid).memory_full_info().pss for pid in pids)

    class Camera(Counter):
        observation_space = Box(0, 255, (1 << 20,), np.uint8)

        def reset(self, **_):
            return np.full(1 << 20, self.value, np.uint8), {}

        def step(self, action):
            return self.reset()[0], 0.0, False, False, {}

    context = multiprocessing.get_context("fork")
    with vector([Camera], context="fork") as envs:
        held, barrier = [collect(1)], context.Barrier(4)
        if is_closed:
            envs.close()

        def read():
            held[0][0, 0, 0] = 9
            is_right = held[0][1:].min() == held[0][1:].max() == 1
            barrier.wait(30), barrier.wait(30)
            os._exit(not (is_right and held[0][1:].min() == held[0][1:].max() == 1))

        pids = [os.getpid(), *(each.pid for each in psutil.Process().children(recursive=True))]
        before, children = memory(pids), [context.Process(target=read) for _ in range(3)]
        for child in children:
            child.start()
        barrier.wait(30)
        assert memory(pids + [child.pid for child in children]) - before < held[0].nbytes
        assert held[0].max() == 1
        held.pop().fill(2)
        assert is_closed or collect(3).min() == collect(3).max() == 3
        barrier.wait(30)
        for child in children:
            child.join()
            assert child.exitcode == 0
            child.close()
