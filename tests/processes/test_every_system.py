"""The guarantees about processes, in a form that Windows can run too. Each uses spawn."""

import multiprocessing
import subprocess
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest
from envs import Counter, action_for, counters, events
from gymnasium import spaces
from support import eventually, gone, run_script, sigkill, start_script, vector

import shmvec

SCRIPT = """
    import time, shmvec
    from envs import action_for, counters
    if __name__ == "__main__":
        options = {"context": "spawn", "num_workers": 1, "close_timeout": 2}
        envs = shmvec.ShmVectorEnv(counters(2, sys.argv[1]), **options)
        envs.reset()
        print(envs.worker_pids[0], flush=True)
        envs.step(action_for(sys.argv[2], 1, 2))
        time.sleep(1000)
"""


@pytest.mark.parametrize("fault", ["slow", "block"])
def test_envs_are_closed_when_the_caller_is_killed(fault, tmp_path):
    with start_script(tmp_path, SCRIPT, tmp_path, fault) as caller:
        worker = int(caller.stdout.readline())
        eventually(lambda: "step" in events(tmp_path, 1))
        children = psutil.Process(caller.pid).children()  # as a job runner ends a job
        for pid in (caller.pid, *(child.pid for child in children)):
            sigkill(pid)
        eventually(lambda: gone(worker), 20)
    assert "close" in events(tmp_path, 0) and (fault == "block" or "close" in events(tmp_path, 1))


class Launching(Counter):
    def launch(self):
        options = {"start_new_session": True, "creationflags": 0x8 * (sys.platform == "win32")}
        self.program = subprocess.Popen(
            [sys.executable, "-Sc", "import time; time.sleep(99)"], **options
        )
        return self.program.pid


@pytest.mark.parametrize("ending", ["close", "worker", "keeper"])
def test_an_envs_detached_program_ends_with_it(ending):
    with vector([Launching], context="spawn") as envs:
        (program,), (worker,) = envs.call("launch"), envs.worker_pids
        assert not gone(program)
        if ending != "close":
            sigkill(worker if ending == "worker" else psutil.Process(worker).ppid())
            eventually(lambda: gone(program) and gone(worker))
            with pytest.raises(shmvec.WorkerDiedError):
                envs.reset()
    assert gone(program) and gone(worker)


def test_a_worker_that_holds_the_gil_is_killed_by_close():
    envs = vector([Counter], context="spawn", close_timeout=0.5)
    envs.reset()
    envs.step_async(action_for("block in C", 0, 1))
    time.sleep(0.2)
    with pytest.warns(UserWarning, match="pending"):
        envs.close()
    assert gone(envs.worker_pids[0])


def test_a_restart_gets_the_factorys_lock_and_pipe_again():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with (
        ours,
        theirs,
        vector([partial(Telling, context.Lock(), theirs)], context=context, max_restarts=1) as envs,
    ):
        envs.reset()
        assert envs.step(action_for("exit", 0, 1))[3].all()
        envs.step([0])
        assert [ours.recv(), ours.recv()] == ["built"] * 2


class Telling(Counter):
    def __init__(self, lock, pipe):
        super().__init__()
        with lock:
            pipe.send("built")


def answer(buffer, bell, pipe):
    with pipe.recv() as second:
        bell.wait(0)
        second.write(0, buffer.read()[0] + 1)
        bell.ring(1)


def test_buffers_and_doorbells_travel_as_arguments_and_through_pipes():
    context, space = multiprocessing.get_context("spawn"), spaces.Box(0, 9, (3,))
    ours, theirs = context.Pipe()
    first, second = shmvec.SharedBuffer(space, 1), shmvec.SharedBuffer(space, 1)
    with ours, theirs, first, second, shmvec.Doorbell(2) as bell:
        (process := context.Process(target=answer, args=(first, bell, theirs))).start()
        ours.send(second)
        first.write(0, np.arange(3))
        bell.ring(0)
        assert bell.wait(1, timeout=50) and second.read().tolist() == [[1, 2, 3]]
        process.join()
        process.close()


def test_a_script_without_its_guard_is_told_so(tmp_path):
    source = """
        import shmvec
        from envs import Counter
        try:
            shmvec.ShmVectorEnv([Counter], context="spawn")
        except shmvec.WorkerDiedError as error:
            print(error)
    """
    assert "__main__" in run_script(tmp_path, source)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_more_workers_than_one_wait_takes():
    with vector(counters(66), context="spawn", max_restarts=1) as envs:
        assert envs.reset(seed=0)[0][:, 0].tolist() == list(range(66))
        time.sleep(0.1)  # so that they sleep, and have to be woken
        assert envs.step(action_for("exit", 65, 66))[3].tolist() == [False] * 65 + [True]
        assert not envs.step([0] * 66)[3].any()


@pytest.mark.skipif(sys.platform != "win32", reason="test_errors.py does this with a signal")
def test_ctrl_c_on_a_console_reaches_only_the_caller(tmp_path):
    source = """
        import ctypes, signal, time, pytest, shmvec
        from envs import counters
        if __name__ == "__main__":
            kernel = ctypes.WinDLL("kernel32")
            kernel.SetConsoleCtrlHandler(None, False)  # whatever started this may ignore Ctrl-C
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with shmvec.ShmVectorEnv(counters(2)) as envs:
                with pytest.raises(KeyboardInterrupt):
                    kernel.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
                    time.sleep(10)
                time.sleep(0.5)
                envs.reset()
                print(envs.step([0, 0])[1])
    """
    assert run_script(tmp_path, source, creationflags=subprocess.CREATE_NO_WINDOW) == "[1. 1.]\n"
