"""The copies of a snapshot must not disturb each other's files."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest
from families import append, family, read, save
from model_fronts import Ledger
from support import CAN_SNAPSHOT, eventually, vector

import shmvec
from shmvec import SnapshotError
from shmvec.native.file_calls import hand_over

pytestmark = pytest.mark.skipif(not CAN_SNAPSHOT, reason="snapshots need Linux")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Clerk(Ledger):
    """Reads its rewards, logs its actions, and keeps their sum in a file."""

    def __init__(self, folder, mode):
        super().__init__()
        self.rewards = open(folder / "rewards", "rb", buffering=0)  # noqa: SIM115
        self.log = open(folder / f"log{shmvec.env_index()}", mode)  # noqa: SIM115
        self.sum = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.reader = os.open(f"/proc/self/fd/{self.sum.fileno()}", os.O_RDONLY)
        self.sum.write("000")
        self.folder = folder

    def step(self, action):
        self.log.write(f"{action}\n")
        self.sum.seek(0)
        total = int(os.pread(self.reader, 3, 0)) + action
        self.sum.write(f"{total:03}")
        return self.observe(), self.rewards.read(1)[0], False, False, {"sum": total}

    def close(self):
        with open(self.folder / "closed", "a") as file:
            file.write(str(self.seed))


@pytest.mark.parametrize("mode", ["w", "w+", "a", "a+"])
def test_each_copy_has_its_own_place_in_its_files(mode, tmp_path):
    (tmp_path / "rewards").write_bytes(bytes(range(9)))
    with vector([partial(Clerk, tmp_path, mode)] * 3) as envs:
        envs.reset(seed=0)
        envs.step([1, 7, 8])
        snapshot = envs.snapshot(0)
        envs.step([2, 7, 8])
        envs.restore(snapshot, [1, 2])
        _, rewards, *_, infos = envs.step([3, 4, 5])
        assert rewards.tolist() == [2, 1, 1] and infos["sum"].tolist() == [6, 5, 6]
        for row in 0, 1:
            with pytest.raises(SnapshotError, match=r"log0.*go back.*TemporaryFile"):
                envs.apply(lambda env: env.log.seek(0), indices=row)
            for empty in lambda env: env.log.truncate(0), lambda env: save(env.log.name, ""):
                with pytest.raises(SnapshotError, match=r"may not change .*log0"):
                    envs.apply(empty, indices=row)
        envs.restore(snapshot)
        assert envs.step([6, 6, 6])[4]["sum"].tolist() == [7] * 3
        assert sorted((tmp_path / "closed").read_text()) == list("00012")
    assert sorted((tmp_path / "log0").read_text().split()) == list("12345666")
    assert (tmp_path / "log1").read_text() == "7\n7\n"


@pytest.mark.parametrize("mode", ["r+", "only to write", "to read and append"])
def test_a_named_file_that_is_open_for_update_is_refused(mode):
    flags = os.O_WRONLY if "only" in mode else os.O_RDWR | os.O_APPEND
    hold = partial(open, mode=mode) if mode == "r+" else partial(os.open, flags=flags)
    save("table", "row")
    with vector([Ledger], context="fork") as envs:
        envs.reset()
        envs.apply(lambda env: setattr(env, "file", hold("table")))
        with pytest.raises(SnapshotError, match=r"table.*open for update.*TemporaryFile"):
            envs.snapshot(0)


def save_through_another_name(path, text):
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write(text)
    os.replace(file.name, path)


def remove_and_save(path, text):
    Path(path).unlink(missing_ok=True)
    Path(path).write_text(text)


def save_in_c(path, text):
    """Ignores an error, as `cv2.imwrite` does."""
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    if (file := ctypes.c_void_p(libc.fopen(os.fsencode(path), b"w"))).value:
        libc.fputs(text.encode(), file), libc.fclose(file)


def save_in_a_program(path, text):
    subprocess.run(["sh", "-c", '(printf "$1" > "$0"); true', path, text], start_new_session=True)


def save_on_a_thread(path, text):
    with ThreadPoolExecutor() as pool:
        pool.submit(save, path, text)


def save_in_place(path, text):
    with open(os.open(path, os.O_RDWR | os.O_CREAT), "w") as file:
        file.write(text)
        file.truncate()


WRITES = [save, save_through_another_name, save_in_c, save_in_a_program]


@pytest.mark.parametrize("write", [*WRITES, remove_and_save, save_on_a_thread, save_in_place])
@pytest.mark.parametrize("writer", ["original, before", "original", "copy", "copy, appending"])
def test_no_copy_writes_over_a_file_that_another_has_written(write, writer, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    first, row = append if "appending" in writer else write, int("copy" in writer)
    with family(lambda env: "before" in writer and first("score", "first")) as (envs, snapshot):
        if "before" not in writer:
            envs.apply(lambda env: first("score", "first"), indices=row)
        for other, path in (1 - row, "./score"), (2, tmp_path / "link" / "score"):
            with pytest.raises(SnapshotError, match=r"may not change .*score.*uuid4"):
                envs.apply(lambda env, path=path: write(path, "other"), indices=other)
        assert Path("score").read_text() == "first"
        envs.apply(lambda env: save("score", "second"), indices=row)
        envs.restore(snapshot)
        with pytest.raises(SnapshotError, match="may not change"):
            envs.apply(lambda env: write("score", "later"), indices=row)
        envs.apply(lambda env: [write(f"score{os.getpid()}", text) for text in ("old", "own")])
    texts = [each.read_text() for each in sorted(tmp_path.glob("score*"))]
    assert texts == ["second", "own", "own", "own"]


def test_a_copy_may_replace_the_file_of_an_earlier_run(tmp_path):
    save(tmp_path / "best", "earlier")
    time.sleep(0.05)
    with vector([Ledger]) as envs:
        envs.reset()
        envs.restore(envs.snapshot(0))
        envs.apply(lambda env: save(tmp_path / "best", "now"))
    assert (tmp_path / "best").read_text() == "now"


def test_copies_share_logs_locks_and_devices_that_they_open_later(tmp_path):
    def use(env):
        with open(tmp_path / "cache.lock", "w"), open(tmp_path / "log", "a") as log:
            log.write("line\n")
        with tempfile.TemporaryFile(dir=tmp_path), tempfile.TemporaryDirectory(dir=tmp_path) as own:
            save(f"{own}/scratch", "text")
        with multiprocessing.get_context("fork").Lock():
            save(os.devnull, "text")

    with family() as (envs, _):
        envs.apply(use)
    assert (tmp_path / "log").read_text() == "line\n" * 3


@pytest.mark.parametrize("write", [*WRITES, append])
@pytest.mark.parametrize("is_new", [False, True])
def test_no_copy_reads_what_was_written_after_its_snapshot(write, is_new):
    def read_in_a_log(env):
        with open("level", "a+") as file:
            return file.seek(0), file.read()

    with family(lambda env: is_new or save("level", "one")) as (envs, snapshot):
        assert is_new or envs.apply(lambda env: read("level")) == ("one",) * 3
        envs.apply(lambda env: write("level", "two"), indices=0)
        envs.restore(snapshot, 1)
        for row in 1, 2:
            with pytest.raises(SnapshotError, match=r"not read .*level.*since the snapshot"):
                envs.apply(lambda env: read("level"), indices=row)
        envs.restore(envs.snapshot(0), [1, 2])
        assert envs.apply(lambda env: read("level")) == (read("level"),) * 3
        with pytest.raises(SnapshotError, match=r"level.*go back"):
            envs.apply(read_in_a_log, indices=1)


def repoint(link):
    os.symlink("elsewhere", new := uuid.uuid4().hex)
    os.replace(new, link)


@pytest.mark.parametrize("take", [os.remove, lambda name: os.rename(name, "old"), repoint])
def test_nobody_takes_away_a_file_that_a_living_snapshot_has_inherited(take):
    make = partial(os.symlink, os.devnull) if take is repoint else partial(save, text="saved")
    with vector([Ledger] * 2, context="fork") as envs:
        envs.reset()
        envs.restore(first := envs.snapshot(0), 1)
        envs.apply(lambda env: make("game"), indices=1)
        with envs.snapshot(1), pytest.raises(SnapshotError, match=r"game.*may still look for it"):
            envs.apply(lambda env: take("game"), indices=1)
        assert os.path.exists("game")
        with first, envs.snapshot(0):  # neither has inherited the file
            envs.apply(lambda env: take("game"), indices=1)
        assert not os.path.exists("game")


def test_each_copy_goes_on_listing_a_folder_from_its_own_place():
    for number in range(3000):  # which is more than the C library reads at once
        save(f"level{number}", "")
    with family(lambda env: next(vars(env).setdefault("left", os.scandir())).name) as (envs, _):
        rests = envs.apply(lambda env: [each.name for each in env.left])
    assert len(rests[0]) == 2999 and rests[0] == rests[1] == rests[2]


def test_a_closed_snapshot_without_copies_leaves_the_env_its_files():
    def rewrite(env):
        env.log.seek(0), env.log.write("new"), env.log.close()
        os.rename("log", "log.1")

    with vector([Ledger], context="fork") as envs:
        envs.reset()
        envs.apply(lambda env: setattr(env, "log", open("log", "w")))  # noqa: SIM115
        envs.apply(lambda env: env.log.write("old line"))
        envs.snapshot(0).close()
        envs.apply(rewrite)
    assert read("log.1") == "new line"


def test_a_file_that_copies_have_open_to_read_stays_as_it_is():
    save("level", "one")
    with family(lambda env: setattr(env, "file", open("level"))) as (envs, _):
        with pytest.raises(SnapshotError, match="may not change"):
            envs.apply(lambda env: save("level", "two"), indices=0)
        assert envs.apply(lambda env: env.file.read()) == ("one",) * 3


def test_copies_read_the_callers_files_a_database_and_a_librarys_cache():
    def query(statement, env=None):
        with contextlib.closing(sqlite3.connect("base", isolation_level=None)) as base:
            return base.execute(statement).fetchall()

    query("create table t as select 7")
    with family() as (envs, _):
        for row in 1, 2:
            envs.apply(lambda env: save("step-12.py311.nbi", "made"), indices=row)
        save("settings", "new")
        texts = envs.apply(lambda env: [read(name) for name in ("step-12.py311.nbi", "settings")])
        assert texts == (["made", "new"],) * 3
        for row in range(3):
            assert envs.apply(partial(query, "select * from t"), indices=row) == ([(7,)],)
        with pytest.raises(SnapshotError, match=r"may not change .*base"):
            envs.apply(partial(query, "delete from t"), indices=1)
    assert query("select * from t") == [(7,)]


def test_copies_that_race_for_free_names_each_get_their_own():
    def take_names(env):
        for number in range(1500):  # which is also enough for the keeper to prune its claims
            with contextlib.suppress(FileExistsError), open(f"{number}.txt", "x"):
                save(f"{number}.txt", "taken")
            tempfile.NamedTemporaryFile(dir=".").close()

    with family() as (envs, _):
        envs.apply(take_names)
    assert [each.read_text() for each in Path().iterdir()] == ["taken"] * 1500


def test_a_refusal_fails_a_step_once_and_is_reported_from_close(caplog):
    class Saving(Ledger):
        def step(self, action):
            if action:
                save_in_c("best", "step")
            return super().step(action)

        def close(self):
            if shmvec.env_index():
                save_in_c("best", "close")

    with vector([Saving, Ledger], context="fork") as envs:
        envs.reset()
        envs.step([1, 0])
        envs.restore(snapshot := envs.snapshot(0))
        with pytest.raises(SnapshotError, match="may not change") as caught:
            envs.step([0, 1])
        assert caught.value.env_id == 1
        envs.reset()
        envs.step([0, 0])
        snapshot.close()
    assert Path("best").read_text() == "step" and "may not change" in caplog.text


def test_a_timer_may_bound_a_wait_but_not_repeat():
    def wait(env, interval):
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        with contextlib.suppress(ZeroDivisionError):
            signal.setitimer(signal.ITIMER_REAL, 0.1, interval)
            os.read(os.pipe()[0], 1)
        return "woken"

    with family() as (envs, _):
        assert envs.apply(wait, 0) == ("woken",) * 3
        with pytest.raises(SnapshotError, match="repeating timer"):
            envs.apply(wait, 0.1)


def test_the_keeper_lets_go_of_an_env_whose_copies_have_ended():
    with vector([Ledger] * 2, max_restarts=9) as envs:
        envs.reset()
        keeper = psutil.Process(envs.worker_pids[0]).parent()
        before, other = keeper.num_fds(), envs.snapshot(1)
        envs.snapshot(0).close()
        envs.restore(other)
        eventually(lambda: keeper.num_fds() == before + 1)


def test_a_host_that_cannot_guard_files_refuses_snapshots_unless_told():
    """A process can have only one listener, and some containers have their own."""
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    listen = f"""if 1:
        import contextlib, socket
        from shmvec.native.file_calls import FileCall
        _, (listener,), *_ = socket.recv_fds(socket.socket(fileno={theirs.fileno()}), 1, 1)
        while True:
            with contextlib.suppress(OSError):
                FileCall(listener).answer()
    """
    container = subprocess.Popen([sys.executable, "-c", listen], pass_fds=[theirs.fileno()])
    try:
        with ours, theirs, vector([Ledger], context="fork") as envs:
            envs.reset()
            number = ours.fileno()  # which the forked worker has inherited
            envs.apply(lambda env: hand_over(number))
            with pytest.raises(SnapshotError, match=r"busy.*SHMVEC_UNGUARDED_FILES=1"):
                envs.snapshot(0)
            envs.apply(lambda env: os.environ.update(SHMVEC_UNGUARDED_FILES="1"))
            before, _ = envs.restore(snapshot := envs.snapshot(0))
            envs.step([1])
            assert (envs.restore(snapshot)[0] == before).all()
    finally:
        container.kill()
        container.wait()
