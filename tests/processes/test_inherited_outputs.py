"""A worker writes nothing of the caller's twice, and loses nothing of its own."""

import bz2
import gc
import gzip
import logging
import logging.handlers
import lzma
import multiprocessing
import os
import queue
import threading
import zipfile
from functools import partial

import pytest
from envs import Counter, Writer
from support import run_script, vector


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
