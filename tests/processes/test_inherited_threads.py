"""A worker copes with what the caller's other threads were doing at the fork."""

import importlib
import multiprocessing
import sys
import threading
import time
from functools import partial

import pytest
from envs import Counter, Writer
from support import eventually, start_script, vector

import shmvec


@pytest.mark.parametrize("maker", ["pool", "daemon"])
def test_envs_made_on_another_thread_end_as_from_the_main_one(maker, tmp_path):
    source = """
        import atexit, os, threading, shmvec
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from envs import Counter
        class Tidy(Counter):
            def close(self):
                atexit.register(os.write, 1, b"handler ")
                threading.Timer(0.2, os.write, [1, b"thread "]).start()
        def run():
            shmvec.ShmVectorEnv([Tidy], context="fork").close()
        if __name__ == "__main__":
            if sys.argv[1] == "pool":
                with ThreadPoolExecutor() as pool, ProcessPoolExecutor(1) as processes:
                    processes.submit(int).result()
                    pool.submit(run).result()
            else:
                (thread := threading.Thread(target=run, daemon=True)).start()
                thread.join()
    """
    with start_script(tmp_path, source, maker) as process:
        assert process.communicate() == ("thread handler ", "")


@pytest.mark.parametrize("in_time", [True, False])
def test_envs_need_a_module_that_another_thread_is_importing(in_time, tmp_path, monkeypatch):
    def make():
        return Counter(importlib.import_module(name).NUMBER)

    name = f"slow_module_{in_time}"
    (tmp_path / f"{name}.py").write_text("import time\nNUMBER = 0\ntime.sleep(1)\nNUMBER = 7")
    monkeypatch.syspath_prepend(tmp_path)
    if not in_time:
        monkeypatch.setattr("shmvec.processes.posix.inheritance.threads.IMPORT_SECONDS", 0)
    (thread := threading.Thread(target=importlib.import_module, args=[name])).start()
    eventually(lambda: name in sys.modules)
    try:
        if in_time:
            with vector([make], context="fork") as envs:
                assert envs.apply(lambda env: sys.modules[name].NUMBER) == (7,)
        else:
            with pytest.raises(RuntimeError, match=f'{name} cannot be .*context="forkserver"'):
                vector([make], context="fork")
            vector([Counter], context="fork").close()
    finally:
        thread.join()


@pytest.fixture
def held_lock(monkeypatch):
    """A lock that another thread holds throughout the test."""
    monkeypatch.setattr("shmvec.engine.watchdog.STUCK_SECONDS", 0.2)
    lock, done = threading.Lock(), threading.Event()
    (thread := threading.Thread(target=lambda: lock.acquire() and done.wait())).start()
    eventually(lock.locked)
    yield lock
    done.set()
    thread.join()


@pytest.mark.linux("/proc")
def test_a_lock_that_another_thread_held_is_an_error_and_no_restart(held_lock):
    with vector(
        [lambda: Writer(lambda _: held_lock.acquire())], context="fork", max_restarts=9
    ) as envs:
        envs.reset()
        with pytest.raises(shmvec.EnvTimeoutError, match=r'(?s)never.*context="forkserver"'):
            envs.step([0])
        assert not envs.stats()["restarts"].any()


def wait_for_a_sleeping_thread(line):
    (thread := threading.Thread(target=time.sleep, args=[2.5])).start()
    thread.join()


@pytest.mark.linux("/proc")
def test_an_env_that_is_merely_slow_goes_on(held_lock):
    shared = multiprocessing.Semaphore(0)
    waits = [
        lambda line: time.sleep(2.5),
        lambda line: threading.Event().wait(2.5),
        wait_for_a_sleeping_thread,
        lambda line: shared.acquire(),
    ]
    env_fns = [partial(Writer, lambda line, w=w: "step" in line and w(line)) for w in waits]
    with vector(env_fns, context="fork") as envs:
        envs.reset()
        (timer := threading.Timer(2.5, shared.release)).start()
        assert envs.step([0] * 4)[1].shape == (4,)
        timer.join()


def test_a_script_that_starts_a_thread_gets_no_warning_under_spawn(tmp_path):
    source = """
        import threading, time, warnings, shmvec
        from envs import Counter
        warnings.simplefilter("always")
        threading.Thread(target=time.sleep, args=[99], daemon=True).start()
        if __name__ == "__main__":
            shmvec.ShmVectorEnv([Counter], context="spawn").close()
    """
    with start_script(tmp_path, source) as process:
        assert process.communicate() == ("", "") and process.returncode == 0
