"""The copies of a snapshot must not disturb each other's files."""

import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest
from model_fronts import Ledger
from support import (
    CAN_SNAPSHOT,
    eventually,
    vector,
)

import shmvec
from shmvec import SnapshotError

pytestmark = pytest.mark.skipif(not CAN_SNAPSHOT, reason="snapshots need Linux")


class Clerk(Ledger):
    """Reads its rewards, logs its actions, and keeps their sum in a file."""

    def __init__(self, folder):
        super().__init__()
        self.rewards = open(folder / "rewards", "rb", buffering=0)  # noqa: SIM115
        self.log = open(folder / f"log{shmvec.env_index()}", "w")  # noqa: SIM115
        self.sum = open(folder / f"sum{shmvec.env_index()}", "w+")  # noqa: SIM115
        self.reader = os.open(self.sum.name, os.O_RDONLY)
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


def test_each_copy_has_its_own_place_in_its_files(tmp_path):
    (tmp_path / "rewards").write_bytes(bytes(range(9)))
    with vector([partial(Clerk, tmp_path)] * 3) as envs:
        envs.reset(seed=0)
        envs.step([1, 7, 8])
        snapshot = envs.snapshot(0)
        envs.step([2, 7, 8])
        envs.restore(snapshot, [1, 2])
        _, rewards, *_, infos = envs.step([3, 4, 5])
        assert rewards.tolist() == [2, 1, 1] and infos["sum"].tolist() == [6, 5, 6]
        with pytest.raises(OSError, match="would write over the others' data"):
            envs.apply(lambda env: env.log.seek(0), indices=1)
        envs.restore(snapshot)
        assert envs.step([6, 6, 6])[4]["sum"].tolist() == [7] * 3
        assert sorted((tmp_path / "closed").read_text()) == ["1", "2"]  # the envs without copies
    assert sorted((tmp_path / "log0").read_text().split()) == list("12345666")
    assert (tmp_path / "log1").read_text() == "7\n7\n"


def save(path, text):
    Path(path).write_text(text)


def save_through_another_name(path, text):
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write(text)
    os.replace(file.name, path)


def remove_and_save(path, text):
    Path(path).unlink(missing_ok=True)
    Path(path).write_text(text)


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


@pytest.mark.parametrize("write", [save, save_through_another_name, remove_and_save])
@pytest.mark.parametrize("writer", ["original, before", "original", "copy", "copy, appending"])
def test_no_copy_writes_over_a_file_that_another_has_written(write, writer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to(tmp_path)
    first, row = append if "appending" in writer else write, int("copy" in writer)
    with vector([Ledger] * 3, context="fork") as envs:
        envs.reset()
        if "before" in writer:
            envs.apply(lambda env: first("score", "first"), indices=row)
        envs.restore(snapshot := envs.snapshot(0), [1, 2])
        if "before" not in writer:
            envs.apply(lambda env: first("score", "first"), indices=row)
        for other, path in (1 - row, "./score"), (2, tmp_path / "link" / "score"):
            with pytest.raises(SnapshotError, match=r"also writes .*score.*os\.getpid"):
                envs.apply(lambda env, path=path: write(path, "other"), indices=other)
        assert Path("score").read_text() == "first"
        envs.apply(lambda env: write("score", "second"), indices=row)
        envs.restore(snapshot)
        with pytest.raises(SnapshotError, match="also writes"):
            envs.apply(lambda env: write("score", "later"), indices=row)
        envs.apply(lambda env: [write(f"score{os.getpid()}", text) for text in ("old", "own")])
    texts = [each.read_text() for each in sorted(tmp_path.glob("score*"))]
    assert texts == ["second", "own", "own", "own"]


def test_the_envs_folder_stays_until_its_last_copy_closes(tmp_path):
    class Scratching(Ledger):
        def __init__(self):
            super().__init__()
            self.folder = tempfile.mkdtemp(dir=tmp_path)

        def close(self):
            shutil.rmtree(self.folder)

    with vector([Scratching, Ledger, Ledger]) as envs:
        envs.reset()
        with envs.snapshot(0) as snapshot, envs.snapshot(1) as other:
            envs.restore(snapshot, [1, 2])
            envs.apply(lambda env: save(f"{env.folder}/{os.getpid()}", "own"))
            with pytest.raises(SnapshotError, match="also writes"):
                envs.apply(Scratching.close, indices=1)
            assert len(list(tmp_path.glob("*/*"))) == 3
            snapshot.close()
            envs.restore(other)
        eventually(lambda: not list(tmp_path.iterdir()))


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
        save(os.devnull, (tmp_path / "log").read_text())

    with vector([Ledger] * 3) as envs:
        envs.reset()
        envs.restore(envs.snapshot(0), [1, 2])
        envs.apply(use)
    assert (tmp_path / "log").read_text() == "line\n" * 3
