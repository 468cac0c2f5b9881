"""The copies of a snapshot all append to their original's logs."""

# ruff: noqa: SIM115

import bz2
import contextlib
import ctypes
import gc
import gzip
import io
import logging.handlers
import os
import pickle
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from families import append, family, read, save
from model_fronts import FAULT_ACTIONS, Ledger
from support import CAN_SNAPSHOT, eventually, vector

import shmvec
from shmvec import SnapshotError

pytestmark = pytest.mark.skipif(not CAN_SNAPSHOT, reason="snapshots need Linux")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_copies_add_arrays_to_one_log():
    with family(lambda env: setattr(env, "log", open("log", "wb"))) as (envs, _):
        for row in 1, 0, 2, 1:
            envs.apply(lambda env: np.save(env.log, np.full(9, shmvec.env_index())), indices=row)
    with open("log", "rb") as log:
        assert [np.load(log)[0] for _ in range(4)] == [1, 0, 2, 1] and not log.read()


@pytest.mark.parametrize("mode", ["w+", "a+", "ab+"])
@pytest.mark.parametrize("method", ["read", "readline"])
def test_no_copy_reads_the_others_lines_from_a_log_that_it_holds(mode, method):
    with family(lambda env: setattr(env, "log", open("log", mode))) as (envs, _):
        envs.apply(lambda env: append("log", "of the original\n"), indices=0)
        with pytest.raises(SnapshotError, match="log, so none of them can read"):
            envs.apply(lambda env: getattr(env.log, method)(), indices=1)


def test_a_library_that_may_read_its_log_has_it_alone():
    def hold(env):
        env.number = os.open("log", os.O_RDWR | os.O_APPEND | os.O_CREAT)
        os.write(env.number, b"own")

    with family() as (envs, _):
        envs.apply(hold, indices=1)
        for use in hold, lambda env: append("log", "other"):
            with pytest.raises(SnapshotError, match=r"may not change .*log"):
                envs.apply(use, indices=2)
        assert envs.apply(lambda env: os.pread(env.number, 99, 0), indices=1) == (b"own",)


def test_a_record_that_logging_has_buffered_is_written_once():
    def start(env):
        env.logger = logging.getLogger("episodes")
        inner = logging.handlers.MemoryHandler(9, target=logging.FileHandler("log"))
        env.logger.addHandler(logging.handlers.MemoryHandler(9, target=inner))
        env.logger.inner = inner  # or Python frees it at exit before it has flushed
        env.logger.warning("before")

    with family(start) as (envs, _):
        envs.apply(lambda env: env.logger.warning("after"))
    assert read("log").split() == ["before", "after", "after", "after"]


def test_a_copy_that_waits_too_long_for_a_log_fails_and_tears_nothing():
    def add(env):
        from shmvec.processes.posix.snapshots import turns

        turns._PATIENCE = 0.1
        if shmvec.env_index() == 1:
            env.log.write(b"first half, ")
            eventually(Path("tried").exists)
            env.log.write(b"second half")
        else:
            eventually(lambda: os.path.getsize("log"))
            with contextlib.suppress(Exception):
                env.log.write(b"other")
            save("tried", "")

    with (
        family(lambda env: setattr(env, "log", open("log", "wb", buffering=0))) as (envs, _),
        pytest.raises(SnapshotError, match="middle of a record"),
    ):
        envs.apply(add, indices=[1, 2])
    assert read("log") == "first half, second half"


def test_no_copy_appends_to_a_file_that_another_still_writes_in_place():
    def begin(env):
        env.log = open("log", "a" if os.path.exists("log") else "w")
        env.log.write("line\n")

    with family() as (envs, _):
        envs.apply(begin, indices=1)
        with pytest.raises(SnapshotError, match='has it open, and not with "a"'):
            envs.apply(begin, indices=2)
        envs.apply(lambda env: env.log.close(), indices=1)
        envs.apply(begin)
    assert read("log") == "line\n" * 4


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("binary", ["", "b"])
def test_copies_do_not_tear_each_others_records(is_held, binary):
    def add(env):
        with contextlib.nullcontext(env.log) if is_held else open("log", f"a{binary}") as log:
            for part in *[str(shmvec.env_index()) * 9000] * 3, "\n":
                log.write(part.encode() if binary else part)
                time.sleep(0.001)

    with family(lambda env: setattr(env, "log", open("log", f"w{binary}"))) as (envs, _):
        for _ in range(5):
            envs.apply(add)
    assert sorted(read("log").split()) == sorted(row * 27000 for row in "012" * 5)


def add_slowly(write, env):
    for _ in range(4):
        write(env.log, np.full((50, 60), shmvec.env_index(), np.uint8))
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("mode", "write", "load"),
    [
        ("w", partial(np.savetxt, fmt="%d"), np.loadtxt),
        ("ab", lambda log, rows: rows.tofile(log), partial(np.fromfile, dtype=np.uint8)),
    ],
)
def test_a_table_stays_whole(mode, write, load):
    with family(lambda env: setattr(env, "log", open("log", mode))) as (envs, _):
        for _ in range(5):
            envs.apply(partial(add_slowly, write))
    tables = load("log").reshape(15, -1)
    assert (tables == tables[:, :1]).all() and sorted(tables[:, 0]) == sorted([0, 1, 2] * 5)


def test_lines_stay_whole_in_a_binary_log_that_the_env_has_wrapped():
    with family() as (envs, _):
        envs.apply(lambda env: setattr(env, "log", io.TextIOWrapper(open("log", "ab"))))
        for _ in range(5):
            envs.apply(lambda env: print(*[shmvec.env_index()] * 15000, file=env.log))
    rows = np.loadtxt("log")
    assert rows.shape == (15, 15000) and (rows == rows[:, :1]).all()


@pytest.mark.parametrize("mode", ["wb", "ab+"])
def test_tell_gives_the_place_of_the_next_record(mode):
    def add(env):
        place = env.log.tell()
        pickle.dump(shmvec.env_index(), env.log)
        return place

    with family(lambda env: setattr(env, "log", open("log", mode))) as (envs, _):
        places = envs.apply(add) + envs.apply(add)
    assert [pickle.loads(Path("log").read_bytes()[each:]) for each in places] == [0, 1, 2] * 2


@pytest.mark.parametrize("module", [bz2, gzip])
def test_a_compressed_log_takes_only_whole_streams(module):
    noise = os.urandom(1 << 20)

    def add(env):
        with module.open("log", "ab") as log:
            log.write(noise)
            time.sleep(0.05)

    def hold(env):
        env.log = module.open("log", "ab")
        env.log.write(noise)

    with family() as (envs, _):
        envs.apply(add)
        assert module.decompress(Path("log").read_bytes()) == noise * 3
        with pytest.raises(SnapshotError, match="compressed stream"):
            envs.apply(hold, indices=1)


@pytest.mark.parametrize("way", ["line", "flush", "close"])
def test_nobody_waits_for_a_copy_that_has_completed_its_record(way):
    def meet(env):
        if way == "line":
            print("line", file=env.log, flush=True)
        elif way == "flush":
            env.own = open(uuid.uuid4().hex, "ab")
            env.own.write(b"record"), env.own.flush()
        else:
            append(uuid.uuid4().hex, "no line")
        save(f"done{shmvec.env_index()}", "")
        eventually(lambda: len(list(Path().glob("done*"))) == 3)
        return True

    with family(lambda env: setattr(env, "log", open("log", "w"))) as (envs, _):
        assert envs.apply(meet) == (True,) * 3


def test_a_log_with_a_reader_of_its_own_is_refused():
    with (
        pytest.raises(SnapshotError, match="both to write and to read"),
        family(lambda env: vars(env).update(log=open("log", "a"), tail=open("log"))),
    ):
        pass


@pytest.mark.parametrize("fault", ["raise", "exit"])
@pytest.mark.parametrize("way", ["open", "remove", "replace"])
def test_a_restarted_env_does_not_empty_the_log_of_its_copies(fault, way):
    class Logging(Ledger):
        def __init__(self):
            super().__init__()
            name = Path(f"log{shmvec.env_index()}")
            if way == "remove":
                name.unlink(missing_ok=True)
            elif way == "replace":
                save(f"new{name}", ""), os.replace(f"new{name}", name)
            self.log = open(name, "w" if way == "open" else "a", buffering=1)

    def add(env, line):
        print(line, shmvec.env_index(), file=env.log)

    with vector([Logging] * 2, context="fork", max_restarts=1) as envs:
        envs.reset()
        envs.restore(envs.snapshot(0), 1)
        envs.apply(add, "before", indices=1)
        assert envs.step([FAULT_ACTIONS[fault], 0])[3].tolist() == [True, False]
        envs.step([0, 0])
        envs.apply(add, "after")
    (aside,) = Path().glob("log0.copy-*")
    assert (read("log0"), read(aside)) == ("after 0\n", "before 1\nafter 1\n")


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_restarted_env_is_told_why_it_may_not_cut_the_log_of_its_copies(fault):
    with vector([Ledger] * 2, context="fork", max_restarts=1) as envs:
        envs.reset()
        envs.apply(lambda env: setattr(env, "log", open("log", "w", buffering=1)), indices=0)
        envs.restore(envs.snapshot(0), 1)
        envs.apply(lambda env: print("kept", file=env.log), indices=1)
        envs.step([FAULT_ACTIONS[fault], 0])
        envs.step([0, 0])
        with pytest.raises(SnapshotError, match="restarted env may not cut"):
            envs.apply(lambda env: os.truncate("log", 0), indices=0)
    assert read("log") == "kept\n"


@pytest.mark.parametrize("fault", ["raise", "exit"])
@pytest.mark.parametrize("row", [0, 1])
def test_a_restarted_env_takes_turns_with_the_copies_in_its_log(fault, row, context):
    """Row 2 is a copy of `row`'s first env. Before `row` fails, it is a copy of the other row."""

    class Logging(Ledger):
        def __init__(self):
            super().__init__()
            self.log = open(f"log{shmvec.env_index()}", "ab")

    def add(env):
        for part in *[str(shmvec.env_index()) * 9000] * 3, "\n":
            env.log.write(part.encode())
            time.sleep(0.002)

    with vector([Logging] * 3, context=context, max_restarts=1) as envs:
        envs.reset()
        envs.restore(envs.snapshot(row), 2)
        envs.restore(envs.snapshot(1 - row), row)
        assert envs.step([FAULT_ACTIONS[fault] * (each == row) for each in range(3)])[3][row]
        envs.step([0] * 3)
        for _ in range(5):
            envs.apply(add)
    assert sorted(read(f"log{row}").split()) == sorted(each * 27000 for each in f"{row}2" * 5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_gets_one_byte_order_mark(encoding):
    with family(lambda env: setattr(env, "log", open("log", "w", encoding=encoding))) as (envs, _):
        for _ in range(2):
            envs.apply(lambda env: print("line", file=env.log, flush=True))
    assert Path("log").read_bytes() == ("line\n" * 6).encode(encoding)


def test_the_buffers_of_c_code_do_not_tear_its_lines():
    def begin(env):
        env.libc = ctypes.CDLL(None)
        env.libc.fopen.restype = ctypes.c_void_p
        env.log = ctypes.c_void_p(env.libc.fopen(b"log", b"a"))

    with family(begin) as (envs, _):
        for _ in range(9):
            envs.apply(
                lambda env: env.libc.fputs(b"%d" % shmvec.env_index() * 999 + b"\n", env.log)
            )
    assert sorted(read("log").split()) == sorted(row * 999 for row in "012" * 9)


def test_an_env_without_copies_uses_its_files_as_plain_python_does():
    def begin(env):
        env.slots, env.table = open("slots", "wb"), open("table", "wb")

    def use(env):
        env.slots.seek(4), env.slots.write(np.int32(3)), env.slots.close()
        env.table.truncate(9), env.table.write(b"start"), env.table.close()
        write = open("kept", "ab", buffering=0).write
        with open("other", "wb"):
            write(b"record")
        open("dropped", "a").write("text")
        (cycle := [open("cycle", "ab")]).append(cycle), cycle[0].write(b"bytes")
        del cycle
        gc.collect()
        with open("members", "ab") as one, open("members", "ab") as two:
            for file in one, two, one:
                file.write(gzip.compress(b"member", mtime=0)), file.flush()
        return {each.name: each.read_bytes() for each in Path().iterdir()}

    def files(has_snapshot):
        with vector([Ledger], context="fork") as envs:
            envs.reset()
            envs.apply(lambda env: os.chdir(tempfile.mkdtemp(dir=".")) or begin(env))
            if has_snapshot:
                envs.snapshot(0).close()
            return envs.apply(use)

    assert files(True) == files(False)


@pytest.mark.parametrize(
    "write",
    [
        lambda number: os.pwrite(number, b"new", 0),
        lambda number: (os.lseek(number, 0, os.SEEK_SET), os.write(number, b"new")),
    ],
)
def test_a_write_in_place_through_the_descriptor_needs_the_log_alone(write):
    def begin(env):
        env.log = open("log", "wb")
        env.log.write(b"old record")

    with vector([Ledger], context="fork") as envs:
        envs.reset()
        envs.apply(begin)
        with envs.snapshot(0), pytest.raises(SnapshotError, match="all add to"):
            envs.apply(lambda env: write(env.log.fileno()))
        envs.apply(lambda env: write(env.log.fileno()))
    assert read("log") == "new record"
