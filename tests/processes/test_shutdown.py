import gc
import logging
import os
import signal
import subprocess
import tempfile
import threading
import time

import psutil
import pytest
from envs import Counter, action_for, counters, events, program_pids
from support import eventually, gone, run_script, start_script, vector

import shmvec
from shmvec.system.resources import usable_cpus


def closed_once(folder, envs):
    return all(
        [e for e in events(folder, env) if e in ("close", "atexit")] == ["close", "atexit"]
        for env in envs
    )


def test_close_is_graceful_and_complete(setup, tmp_path, caplog):
    caplog.set_level(logging.INFO, "shmvec")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        with vector(
            counters(4, tmp_path, faults={"close": "raise"}, programs=True), **setup
        ) as envs:
            envs.close()
            assert all(map(gone, [*envs.worker_pids, *program_pids(tmp_path)]))
        assert bystander.poll() is None
    assert closed_once(tmp_path, range(4)) and len(program_pids(tmp_path)) == 8
    assert "env 2 raised in close()" in caplog.text and "no such joint" in caplog.text
    assert caplog.text.count("exited with code 0") == len(set(envs.worker_pids))


@pytest.mark.parametrize("method", ["close", "step"])
def test_a_blocked_env_is_killed_and_the_others_close(setup, method, tmp_path, caplog):
    env_fns = counters(4, tmp_path, faults={method: "block"}, programs=True)
    with vector(env_fns, close_timeout=1, **setup) as envs:
        envs.reset()
        envs.step_async([0] * 4)
        eventually(lambda: "step" in events(tmp_path, 2))
        start = time.monotonic()
        with pytest.warns(UserWarning, match="pending"):
            envs.close()
        assert 1 <= time.monotonic() - start < 2
    assert closed_once(tmp_path, [0, 1, 3]) and all(map(gone, program_pids(tmp_path)))
    assert (
        f"(pid {envs.worker_pids[2]}) did not exit within 1 s and was killed by SIGKILL"
        in caplog.text
    )


def test_programs_get_sigterm_and_then_sigkill(tmp_path):
    class Launcher(Counter):
        def __init__(self):
            script = f"trap 'touch {tmp_path}/told' TERM; echo; while :; do sleep 0.01; done"
            self.program = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, env={})
            self.pid = self.program.stdout.readline() and self.program.pid

        def close(self):
            pass

    with vector([Launcher]) as envs:
        (pid,) = envs.get_attr("pid")
    eventually(lambda: gone(pid))
    assert (tmp_path / "told").exists() or shmvec.system.platform.PORTABLE


def test_workers_close_side_by_side(caplog):
    with vector([lambda: Counter(faults={"close": "slow"})] * 8, close_timeout=2):
        pass
    assert not caplog.text


def test_terminate_does_not_wait():
    with vector(counters(faults={"close": "block in C"}), close_timeout=1000) as envs:
        envs.close(terminate=True)
        assert all(map(gone, envs.worker_pids))


def test_a_dropped_vector_env_closes(tmp_path):
    shmvec.ShmVectorEnv(counters(2, tmp_path))
    gc.collect()
    assert closed_once(tmp_path, range(2))


def test_workers_outlive_the_thread_that_made_them():
    made = []
    thread = threading.Thread(target=lambda: made.append(shmvec.ShmVectorEnv(counters())))
    thread.start()
    thread.join()
    time.sleep(0.3)
    assert made[0].reset(seed=1)[0][:, 0].tolist() == [1, 2, 3, 4]
    made.pop().close()


CALLER = """
    import atexit, os, time, shmvec
    from envs import action_for, counters
    if __name__ == "__main__":
        setup, folder, ending = eval(sys.argv[1]), sys.argv[2], sys.argv[3]
        atexit.register(print, "the caller's handler")
        envs = shmvec.ShmVectorEnv(counters(4, folder, programs=True), close_timeout=1, **setup)
        envs.reset()
        if ending == "stuck":
            envs.step_async(action_for("block in C", 0))
            time.sleep(0.2)
        print(*envs.worker_pids, flush=True)
        if ending == "raise":
            raise RuntimeError
        if ending != "return":
            time.sleep(1000)
"""


@pytest.mark.parametrize("ending", ["return", "raise", "SIGINT", "SIGTERM", "SIGKILL", "stuck"])
def test_the_caller_ends_without_close(setup, ending, tmp_path):
    with start_script(tmp_path, CALLER, setup, tmp_path, ending, start_new_session=True) as caller:
        workers = [int(pid) for pid in caller.stdout.readline().split()]
        if ending not in ("return", "raise"):
            os.killpg(caller.pid, getattr(signal, ending, signal.SIGKILL))
        out = caller.stdout.read()
    eventually(lambda: all(map(gone, workers + program_pids(tmp_path))))
    assert out.count("the caller's handler") == (ending in ("return", "raise", "SIGINT"))
    assert closed_once(tmp_path, [2, 3] if ending == "stuck" else range(4))


def test_a_killed_caller_leaves_no_folder_of_its_forkserver(tmp_path):
    with tempfile.TemporaryDirectory() as temporary:  # a socket's path must be short
        arguments = {"context": "forkserver"}, tmp_path, "wait"
        environment = os.environ | {"TMPDIR": temporary}
        with start_script(tmp_path, CALLER, *arguments, env=environment) as caller:
            assert caller.stdout.readline() and os.listdir(temporary)
        eventually(lambda: not os.listdir(temporary))


def test_the_callers_finalizers_stay_the_callers(tmp_path):
    source = """
        import weakref, shmvec
        from envs import Counter
        class Client:
            def __del__(self):
                print("destroyed")
        class Tidy(Counter):
            def __init__(self):
                weakref.finalize(Tidy, print, "the env's")
        weakref.finalize(Client, lambda client: print("the caller's"), Client())
        shmvec.ShmVectorEnv([Tidy], context="fork").close()
    """
    assert run_script(tmp_path, source).splitlines() == ["the env's", "the caller's", "destroyed"]


def test_what_the_callers_exit_handlers_own_is_not_freed(tmp_path):
    source = """
        import atexit, os, tempfile, shmvec
        from envs import Counter
        folder = tempfile.TemporaryDirectory()
        atexit.register(folder.cleanup)
        folder = folder.name
        shmvec.ShmVectorEnv([Counter], context="fork").close()
        print(os.path.exists(folder))
    """
    assert run_script(tmp_path, source).strip() == "True"


def test_the_caller_is_killed_along_with_its_children(tmp_path):
    with start_script(tmp_path, CALLER, {"context": "fork"}, tmp_path, "wait") as caller:
        workers = [int(pid) for pid in caller.stdout.readline().split()]
        for process in [*psutil.Process(caller.pid).children(), caller]:
            process.kill()
    eventually(lambda: all(map(gone, workers + program_pids(tmp_path))))
    assert closed_once(tmp_path, range(4))


@pytest.mark.parametrize("victims", [[0], [1], [0, 1]], ids=["keeper", "guard", "both"])
@pytest.mark.filterwarnings("ignore:close")
def test_the_keeper_is_killed(setup, victims, tmp_path):
    with vector(counters(4, tmp_path, programs=True), close_timeout=0.3, **setup) as envs:
        envs.reset()
        parents = psutil.Process(envs.worker_pids[0]).parents()
        envs.step_async(action_for("block in C", 0))
        for victim in victims:
            parents[victim].suspend()
        for victim in victims:
            parents[victim].kill()
        with pytest.raises(shmvec.WorkerDiedError):
            envs.step_wait()
    eventually(lambda: all(map(gone, [*envs.worker_pids, *program_pids(tmp_path)])))


def test_idle_workers_sleep():
    with vector(counters(8)) as envs:
        envs.reset()
        for _ in range(200):
            envs.step([0] * 8)
        time.sleep(0.1)
        family = {*envs.worker_pids, psutil.Process(envs.worker_pids[0]).ppid()}

        def wakeups():
            return sum(sum(psutil.Process(pid).num_ctx_switches()) for pid in family)

        def in_a_second():
            before = wakeups()
            time.sleep(1)
            return wakeups() - before

        # On a busy machine, the workers may still be on their way to sleep in the first second.
        assert in_a_second() < 30 or in_a_second() < 30


@pytest.mark.parametrize("user", [None, "2"])
def test_threads_are_shared_out(context, user, tmp_path):
    source = """
        import os, shmvec, threadpoolctl
        from envs import Counter
        class Threaded(Counter):
            def threads(self):
                pools = threadpoolctl.threadpool_info()
                return max(pool["num_threads"] for pool in pools), os.environ["OMP_NUM_THREADS"]
        if __name__ == "__main__":
            print(shmvec.ShmVectorEnv([Threaded] * 2, context=sys.argv[1]).call("threads")[0])
    """
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    out = run_script(
        tmp_path, source, context, env=environment | ({"OMP_NUM_THREADS": user} if user else {})
    )
    limit = int(user or max(1, usable_cpus() // 2))
    assert out.strip() == repr((min(limit, usable_cpus()), str(limit)))
