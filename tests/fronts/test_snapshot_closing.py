"""Each copy is closed like any env, and yet takes nothing away that the others need."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from model_fronts import FAULT_ACTIONS, Ledger
from support import CAN_SNAPSHOT, eventually, vector

import shmvec

pytestmark = pytest.mark.skipif(not CAN_SNAPSHOT, reason="snapshots need Linux")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Scratching(Ledger):
    """Each step reads all that the env has made, and makes more."""

    def __init__(self):
        super().__init__()
        self.folder, self.levels = tempfile.mkdtemp(dir="."), []
        self.finalized = [tempfile.TemporaryDirectory(dir=".")]
        self.add_level()

    def add_level(self):
        self.finalized.append(tempfile.NamedTemporaryFile(dir="."))  # noqa: SIM115
        self.levels.append(level := Path(tempfile.mkdtemp(dir=self.folder), "level"))
        level.write_text("1")

    def step(self, action):
        self.add_level()
        assert all(os.path.exists(each.name) for each in self.finalized)
        count = sum(int(level.read_text()) for level in self.levels)
        return *super().step(action)[:4], {"levels": count}

    def close(self):
        shutil.rmtree(self.folder)


def test_temporary_files_stay_while_they_are_needed_and_no_longer(caplog):
    def levels():
        return len(list(Path().glob("*/*/level")))

    with vector([Scratching] * 2, context="fork") as envs:
        envs.reset()
        root = envs.snapshot(0)
        for _ in range(3):
            envs.restore(root)
            assert envs.step([0, 0])[4]["levels"].tolist() == [2, 2] and levels() == 3
        with envs.snapshot(1) as branch:
            envs.restore(root)
            envs.restore(branch, 0)
            assert envs.step([0, 0])[4]["levels"].tolist() == [3, 2]
        envs.restore(root)
        eventually(lambda: levels() == 1)
        envs.step([0, 0])
    assert not os.listdir() and "raised" not in caplog.text


def test_a_restart_of_the_original_leaves_its_folder_to_the_copies():
    with vector([Scratching] * 2, context="fork", max_restarts=1) as envs:
        envs.reset()
        with envs.snapshot(0) as snapshot:
            envs.restore(snapshot, 1)
        assert envs.step([FAULT_ACTIONS["raise"], 0])[3].tolist() == [True, False]
        envs.step([0, 0])
        assert envs.step([0, 0])[4]["levels"].tolist() == [2, 4]
    assert not os.listdir()


def test_a_replaced_row_saves_what_it_has():
    class Saving(Ledger):
        def close(self):
            Path(f"steps{os.getpid()}").write_text(str(self.steps))

    with vector([Saving], context="fork") as envs:
        envs.reset()
        snapshot = envs.snapshot(0)
        for steps in 3, 2:
            for _ in range(steps):
                envs.step([0])
            envs.restore(snapshot)
    assert sorted(each.read_text() for each in Path().iterdir()) == ["0", "2", "3"]


@pytest.mark.parametrize("writer", [0, 1])
def test_nobody_removes_a_file_that_it_takes_for_empty(writer):
    class Tidy(Ledger):
        def __init__(self):
            super().__init__()
            self.log = open(f"log{shmvec.env_index()}", "w")  # noqa: SIM115

        def close(self):
            if not self.log.tell():
                os.remove(self.log.name)

    with vector([Tidy] * 2, context="fork") as envs:
        envs.reset()
        envs.restore(envs.snapshot(0), 1)
        envs.apply(lambda env: print("line", file=env.log, flush=True), indices=writer)
    assert os.listdir() == ["log0"] and Path("log0").read_text() == "line\n"


def test_a_shared_log_goes_with_its_temporary_folder():
    class Logging(Ledger):
        def __init__(self):
            super().__init__()
            self.folder = tempfile.mkdtemp(dir=".")
            self.log = open(f"{self.folder}/log", "w")  # noqa: SIM115

        def close(self):
            subprocess.run(["rm", "-r", self.folder], check=True)  # before the log is flushed

        def step(self, action):
            self.log.write("step\n")
            return super().step(action)

    with vector([Logging] * 3, context="fork") as envs:
        envs.reset()
        for _ in range(6):
            envs.restore(envs.snapshot(0))
            envs.step([0] * 3)
    assert not os.listdir()


@pytest.mark.parametrize("make", [tempfile.NamedTemporaryFile, tempfile.TemporaryDirectory])
def test_an_env_may_replace_a_temporary_file_that_its_snapshot_needs(make):
    def level(env):
        return Path(env.held.name, *["level"] * os.path.isdir(env.held.name))

    def replace(env):
        env.held = make(dir=".")
        with getattr(env.held, "file", None) or level(env).open("wb") as file:
            file.write(b"%d" % shmvec.env_index())

    with vector([Ledger] * 2, context="fork") as envs:
        envs.reset()
        envs.apply(replace, indices=0)
        with envs.snapshot(0) as snapshot:
            for _ in range(2):
                envs.restore(snapshot, 1)
                assert envs.apply(lambda env: level(env).read_text()) == ("0", "0")
                envs.apply(replace)
            envs.restore(envs.snapshot(0), 1)  # this later snapshot has no use for the old file
        eventually(lambda: len(os.listdir()) == 1)
    assert not os.listdir()


def test_a_name_is_free_again_once_a_closing_env_has_removed_it():
    class Rewriting(Ledger):
        def step(self, action):
            Path(f"rows{os.getpid()}").write_text("draft")
            return super().step(action)

        def close(self):
            time.sleep(0.05)  # so that all close at once
            os.remove(name := f"rows{os.getpid()}")
            with open(name, "a") as file:
                file.write("final")
            if not shmvec.env_index():
                shutil.rmtree("out")
                Path("out").mkdir()
                Path("out/new").touch()

    Path("out").mkdir(), Path("out/old").touch()
    with vector([Rewriting, Ledger, Ledger], context="fork") as envs:
        envs.reset()
        envs.restore(envs.snapshot(0), [1, 2])
        envs.step([0] * 3)
    assert [each.read_text() for each in Path().glob("rows*")] == ["final"] * 3
    assert os.listdir("out") == ["new"]


def test_a_restarted_env_keeps_the_folder_that_it_has_taken_over():
    class Working(Ledger):
        def __init__(self):
            super().__init__()
            os.makedirs("work/maps", exist_ok=True)

        def close(self):
            shutil.rmtree("work")

    with vector([Working], context="fork", max_restarts=1) as envs:
        envs.reset()
        with envs.snapshot(0):
            envs.step([FAULT_ACTIONS["raise"]])
            envs.step([0])
        envs.apply(lambda env: Path("other").touch())  # by which the keeper has seen its end
        assert os.listdir("work") == ["maps"]


def test_the_original_saves_under_the_name_that_a_closed_copy_has_taken():
    class Saving(Ledger):
        def close(self):
            if self.steps:
                Path("summary").write_text(str(self.steps))

    with vector([Saving, Ledger], context="fork") as envs:
        envs.reset()
        for _ in range(2):
            envs.restore(envs.snapshot(0), 1)
            envs.step([0, 0])
        envs.apply(lambda env: setattr(env, "steps", 0), indices=1)
    assert [each.read_text() for each in sorted(Path().glob("summary*"))] == ["2", "1"]


def test_a_refusal_explains_an_error_in_close(caplog):
    class Saving(Ledger):
        def close(self):
            Path("result").write_text(str(self.steps))

    with vector([Saving], context="fork") as envs:
        envs.reset()
        snapshot = envs.snapshot(0)
        envs.step([0])
        envs.restore(snapshot)
    assert Path("result").read_text() == "1"
    assert "PermissionError" in caplog.text and "may not change" in caplog.text


def test_a_new_env_in_a_copys_process_may_read_what_the_others_have_written():
    class Resuming(Ledger):
        def __init__(self):
            super().__init__()
            with open("log", "a+") as log:
                log.seek(0)
                self.found = log.read()

    with vector([Resuming] * 2, context="fork", max_restarts=1) as envs:
        envs.reset()
        envs.restore(envs.snapshot(0), 1)
        envs.apply(lambda env: Path("log").write_text("line"), indices=0)
        envs.step([0, FAULT_ACTIONS["raise"]])
        envs.step([0, 0])
        assert envs.get_attr("found") == ("", "line")


def test_copies_log_what_separate_envs_with_their_histories_would():
    """A copy's trace must start with the steps before its snapshot, as each other copy's does."""

    class Tracing(Ledger):
        def __init__(self, name):
            super().__init__()
            self.name, self.rows = name, []

        def step(self, action):
            self.rows.append(f"step {self.steps}: {action}\n")
            return super().step(action)

        def close(self):
            with open(self.name, "a") as file:
                file.writelines(self.rows)

    endings = [], [3], [4, 5], [3]
    for ending in endings:
        with Tracing("want") as env:
            env.reset()
            for action in 1, 2, *ending:
                env.step(action)
    with vector([lambda: Tracing("got")], context="fork") as envs:
        envs.reset()
        envs.step([1]), envs.step([2])
        snapshot = envs.snapshot(0)
        for ending in endings[1:]:
            envs.restore(snapshot)
            for action in ending:
                envs.step([action])
    assert Path("got").read_text() == Path("want").read_text() != ""
