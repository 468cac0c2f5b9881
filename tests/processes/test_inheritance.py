"""A worker frees nothing of the caller's, writes nothing twice, and loses nothing of its own."""

import bz2
import errno
import gc
import gzip
import importlib
import logging
import logging.handlers
import lzma
import multiprocessing
import os
import queue
import sys
import tempfile
import threading
import time
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from envs import Counter, action_for
from gymnasium.spaces import Box
from support import eventually, run_script, start_script, vector

import shmvec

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


class Writer(Counter):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def step(self, action):
        self.write(f"step {self.seed} {self.steps}")
        return super().step(action)

    def close(self):
        self.write(f"close {self.seed}")


def run_writers(make_write, steps):
    with vector([lambda: Writer(make_write())] * 2, context="fork") as envs:
        envs.reset(seed=0)
        for _ in range(steps):
            envs.step([0, 0])
    return [f"step {env} {step}" for env in (0, 1) for step in range(steps)] + [
        "close 0",
        "close 1",
    ]


@pytest.mark.parametrize("mode", ["w", "a", "w+", "wb", "w+b"])
def test_an_env_writes_to_a_file_of_the_callers(mode, tmp_path):
    with (tmp_path / "log").open(mode) as file:
        write = (
            (lambda line: file.write(f"{line}\n".encode()))
            if "b" in mode
            else partial(print, file=file)
        )
        write("first")
        expected = run_writers(lambda: write, 900)
        write("last")
    first, *lines, last = (tmp_path / "log").read_text().splitlines()
    assert (first, sorted(lines), last) == ("first", sorted(expected), "last")


def test_an_env_writes_to_a_pipe_of_the_callers():
    reader, writer = os.pipe()
    with open(reader) as received:
        with open(writer, "w") as file:
            print("first", file=file)
            expected = run_writers(lambda: partial(print, file=file), 3)
        assert sorted(received.read().splitlines()) == sorted(["first", *expected])


def test_a_file_that_the_main_module_opens_under_forkserver(tmp_path):
    """From Python 3.13 the forkserver imports the script too, and writes a header of its own."""
    source = """
        import os, shmvec
        from envs import Counter
        log = open("log", "a")
        print(f"header-{os.getpid()}", file=log)
        def note(env):
            print("line", file=sys.modules["__main__"].log)
        if __name__ == "__main__":
            with shmvec.ShmVectorEnv([Counter] * 2, context="forkserver") as envs:
                envs.apply(note)
    """
    run_script(tmp_path, source, cwd=tmp_path)
    *headers, first, second = sorted((tmp_path / "log").read_text().split())
    assert (first, second) == ("line", "line") and len(set(headers)) == len(headers) in (1, 2)


@pytest.mark.parametrize("whose", ["the env's", "the caller's"])
def test_log_records_that_are_held_in_memory(whose, tmp_path):
    def make_write():
        target = logging.FileHandler(tmp_path / "log")
        logger.addHandler(logging.handlers.MemoryHandler(1000, target=target))
        return logger.warning

    logger = logging.Logger("held")
    if whose == "the env's":
        expected = run_writers(make_write, 3)
    else:
        make_write()("first")
        expected = ["first", *run_writers(lambda: logger.warning, 3)]
        (handler,) = logger.handlers
        target = handler.target
        handler.close(), target.close()
    assert sorted((tmp_path / "log").read_text().splitlines()) == sorted(expected)


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue, multiprocessing.Queue])
def test_log_records_that_go_through_a_queue(kind, tmp_path):
    logger, target, records = (
        logging.Logger("queued"),
        logging.FileHandler(tmp_path / "log"),
        kind(),
    )
    logger.addHandler(logging.handlers.QueueHandler(records))
    (listener := logging.handlers.QueueListener(records, target)).start()
    logger.warning("first")
    expected = run_writers(lambda: logger.warning, 3)
    listener.stop(), target.close()
    if kind is multiprocessing.Queue:
        records.close(), records.join_thread()
    assert sorted((tmp_path / "log").read_text().splitlines()) == sorted(["first", *expected])


@pytest.mark.parametrize("exists", [False, True])
def test_a_log_file_that_is_opened_at_its_first_record(exists, tmp_path):
    if exists:
        (tmp_path / "log").write_text("of the last run\n")
    logger, handler = logging.Logger("late"), logging.FileHandler(tmp_path / "log", "w", delay=True)
    logger.addHandler(handler)
    vector([Counter], context="fork").close()
    assert (tmp_path / "log").exists() == exists
    expected = run_writers(lambda: logger.warning, 3)
    logger.warning("last"), handler.close()
    assert sorted((tmp_path / "log").read_text().splitlines()) == sorted(["last", *expected])


def test_a_thread_of_the_callers_writes_all_the_while(tmp_path):
    def write():
        while not done.is_set():
            file.write(b"%d\n" % len(written))
            written.append(None)

    done, written = threading.Event(), []
    with (tmp_path / "log").open("wb", buffering=64) as file:
        (thread := threading.Thread(target=write)).start()
        try:
            for _ in range(3):
                vector([Counter] * 2, context="fork").close()
        finally:
            done.set()
            thread.join()
    assert list(map(int, (tmp_path / "log").read_text().split())) == list(range(len(written)))


@pytest.mark.linux("/proc")
def test_a_worker_keeps_no_memory_of_another_vector_env():
    def segments(envs):
        files = Path(f"/proc/{envs.worker_pids[0]}/fd").iterdir()
        return sum("shmvec" in os.readlink(file) for file in files)

    with vector([Counter], context="fork") as first, vector([Counter], context="fork") as second:
        assert segments(second) == segments(first)


# Files that the envs read.

DATA = np.arange(1 << 15, dtype=np.int32)
OPENERS = {
    "buffered": lambda path: path.open("rb"),
    "raw": lambda path: path.open("rb", buffering=0),
    "for update": lambda path: path.open("r+b"),
    "compressed": lambda path: gzip.GzipFile(path.with_suffix(".gz")),
}


def numbers_from(file, count=3000):
    return np.frombuffer(file.read(4 * count), np.int32).tolist()


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
def test_each_env_reads_an_open_file_as_if_it_were_its_own(opener, tmp_path, monkeypatch):
    DATA.tofile(path := tmp_path / "data")
    path.with_suffix(".gz").write_bytes(gzip.compress(DATA.tobytes(), 0))
    with opener(path) as file:
        monkeypatch.setattr(Counter, "file", file, raising=False)
        numbers_from(file, 7)
        path.unlink()
        with vector([Counter] * 3, context="fork", max_restarts=1) as envs:
            envs.reset()
            assert numbers_from(file) == list(range(7, 3007))
            first = envs.apply(lambda env: numbers_from(env.file))
            envs.step(action_for("exit", 1, 3))
            second = envs.apply(lambda env: numbers_from(env.file))
        assert numbers_from(file) == list(range(3007, 6007))
    assert first == (list(range(7, 3007)),) * 3
    assert second == (list(range(3007, 6007)), first[0], list(range(3007, 6007)))


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_file_for_update_keeps_its_place_and_seeks_rightly(method, tmp_path):
    source = """
        import shmvec
        from envs import Counter
        data = open("data", "r+b")
        data.read(2)
        def read(env):
            data = sys.modules["__main__"].data
            return data.read(2), data.seek(5), data.read(2)
        if __name__ == "__main__":
            with shmvec.ShmVectorEnv([Counter] * 2, context=sys.argv[1]) as envs:
                assert envs.apply(read) == ((b"cd", 5, b"fg"),) * 2, envs.apply(read)
    """
    (tmp_path / "data").write_bytes(b"abcdefghijklmnop")
    run_script(tmp_path, source, method, cwd=tmp_path)


@pytest.mark.parametrize("buffering", [-1, 0])
def test_envs_seek_in_a_file_that_the_caller_has_just_written(buffering, monkeypatch):
    with tempfile.TemporaryFile(buffering=buffering) as file:
        file.write(DATA.tobytes())
        monkeypatch.setattr(Counter, "file", file, raising=False)
        with vector([Counter] * 3, context="fork") as envs:
            envs.apply(lambda env: env.file.seek(40))
            read = envs.apply(lambda env: numbers_from(env.file))
        assert read == (list(range(10, 3010)),) * 3 and file.tell() == DATA.nbytes


def test_a_file_past_the_limit_on_descriptors_is_never_read_wrongly(tmp_path):
    source = """
        import os, resource, shmvec
        os.dup2(os.open(__file__, os.O_RDONLY), 300)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with shmvec.make_vec("CartPole-v1", 2, vector_kwargs={"context": "fork"}) as envs:
            print(envs.reset()[0].shape)
            try:
                envs.apply(lambda env: os.read(300, 5))
            except OSError as error:
                print(error.errno, os.lseek(300, 0, os.SEEK_CUR))
    """
    assert run_script(tmp_path, source) == f"(2, 4)\n{errno.EBADF} 0\n"


def test_a_file_that_the_main_module_reads_under_forkserver(tmp_path):
    source = """
        import shmvec
        from envs import Counter
        data = open("data", "rb", buffering=0)
        def read(env):
            return sys.modules["__main__"].data.read(2)
        if __name__ == "__main__":
            for _ in range(2):
                with shmvec.ShmVectorEnv([Counter] * 2, context="forkserver") as envs:
                    assert envs.apply(read) == (b"ab", b"ab")
    """
    (tmp_path / "data").write_bytes(b"abcdefgh")
    run_script(tmp_path, source, cwd=tmp_path)


# Compressed streams.

WRITERS = {
    "log": lambda stream, logger: logger.warning,
    "print": lambda stream, logger: partial(print, file=stream),
    "bound": lambda stream, logger: partial(write_bytes, stream.buffer.write),
    "unfreeze": lambda stream, logger: lambda line: gc.unfreeze(),
}


def write_bytes(write, line):
    write(line.encode() + os.urandom(50_000))


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("library", [gzip, lzma, bz2])
def test_a_compressed_stream_keeps_the_callers_lines(library, writer, tmp_path, caplog, capfd):
    logger = logging.Logger("compressed")
    with library.open(tmp_path / "log", "wt") as stream:
        logger.addHandler(logging.StreamHandler(stream))
        logger.warning("first")
        stream.write("pending\n")
        write = WRITERS[writer](stream, logger)
        run_writers(lambda: write, 3)
        logger.warning("last")
    assert library.decompress((tmp_path / "log").read_bytes()) == b"first\npending\nlast\n"
    report = f"what an env wrote to {tmp_path / 'log'} is not in it"
    assert caplog.text.count(report) == 2 * (writer != "unfreeze")
    assert writer == "bound" or capfd.readouterr().err.count(report) == caplog.text.count(report)


def test_an_env_cannot_add_to_the_callers_zip_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("first", "kept")
        with pytest.raises(OSError, match="several writers"):
            run_writers(lambda: partial(archive.writestr, "env"), 1)
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        assert archive.namelist() == ["first"] and archive.read("first") == b"kept"


# The caller's threads.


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


# shmvec's own memory.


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
