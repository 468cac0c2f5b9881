"""The copies of a snapshot all append to their original's logs."""

import contextlib
import logging.handlers
import os
import time
from pathlib import Path

import numpy as np
import pytest
from families import append, family, read, save
from support import CAN_SNAPSHOT, eventually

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
        env.logger.addHandler(logging.handlers.MemoryHandler(9, target=logging.FileHandler("log")))
        env.logger.warning("before")

    with family(start) as (envs, _):
        envs.apply(lambda env: env.logger.warning("after"))
    assert read("log").split() == ["before", "after", "after", "after"]


def test_a_copy_that_waits_too_long_for_a_log_fails_and_tears_nothing():
    def add(env):
        from shmvec.processes.posix.snapshots import logs

        logs._PATIENCE = 0.1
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
        env.log = open("log", "a" if os.path.exists("log") else "w")  # noqa: SIM115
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
