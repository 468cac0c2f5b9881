"""A worker frees nothing of the caller's, writes nothing twice, and loses nothing of its own."""

import logging
import logging.handlers
import os
import threading
from functools import partial
from pathlib import Path

import pytest
from envs import Counter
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
    source = """
        import shmvec
        from envs import Counter
        log = open("log", "a")
        print("header", file=log)
        def note(env):
            print("line", file=sys.modules["__main__"].log)
        if __name__ == "__main__":
            with shmvec.ShmVectorEnv([Counter] * 2, context="forkserver") as envs:
                envs.apply(note)
    """
    run_script(tmp_path, source, cwd=tmp_path)
    assert sorted((tmp_path / "log").read_text().split()) == ["header", "line", "line"]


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
