"""However a job ends, what is on disk is what the envs did, up to the last few seconds."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest
import support
from diaries import layouts
from envs import Counter
from gymnasium.vector import SyncVectorEnv
from support import eventually, interrupter, start_script

from shmvec.recording import Dataset, Recorder, files, read_episodes, writer
from shmvec.system.host import host

LENGTH = 7


class Witness(gymnasium.Env):
    """Observes how many steps it has taken, and writes the time of each to a file."""

    observation_space = gymnasium.spaces.Box(0, 2**40, (1,), np.int64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, hangs_at=None):
        self.steps, self.hangs_at = 0, hangs_at

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.log = os.open(
                f"witness{seed}", os.O_CREAT | os.O_WRONLY | getattr(os, "O_BINARY", 0)
            )
        return np.array([self.steps]), {}

    def step(self, action):
        time.sleep(1000 if self.steps == self.hangs_at else 0.002)
        self.steps += 1
        os.write(self.log, np.float64(time.monotonic()).tobytes())
        return np.array([self.steps]), self.steps, self.steps % LENGTH == 0, False, {}


def taken(folder, env):
    file = folder / f"witness{env}"
    return np.fromfile(file) if file.exists() else np.zeros(0)


def kept(folder, env):
    """How many of the env's steps are on disk. They must be its first ones, and right."""
    episodes = [e for e in read_episodes(folder / "data") if e.id.split("-")[1] == str(env)]
    for number, episode in enumerate(episodes):
        counts = LENGTH * number + np.arange(len(episode) + 1)
        assert episode.observations[:, 0].tolist() == counts.tolist()
        assert episode.rewards.tolist() == counts[1:].tolist()
        assert episode.terminated == (len(episode) == LENGTH) != episode.unfinished
    assert all(episode.terminated for episode in episodes[:-1])
    return sum(map(len, episodes))


SCRIPT = """
    import time, shmvec
    from shmvec.recording import Recorder, writer
    from recording.test_endings import Witness
    from support import QUICKEST
    del __file__  # so that spawned workers do not run this script again
    writer.SAVE_SECONDS = float(sys.argv[2])
    plain = shmvec.ShmVectorEnv([Witness] * 2, context=QUICKEST)
    with Recorder(plain, "data", sys.argv[1]) as envs:
        envs.reset(seed=0)
        for _ in range(int(sys.argv[3])):
            envs.step([0, 0])
        time.sleep(1000)
"""


def press_ctrl_c(process, chance):
    for _ in range(chance.randint(2, 8)):
        process.send_signal(signal.SIGINT)
        time.sleep(chance.uniform(0, 0.15) ** chance.choice([1, 2]))


@layouts
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "ending",
    [
        "SIGKILL",
        "SIGTERM",
        pytest.param("Ctrl-C", marks=pytest.mark.posix("signals between processes")),
        pytest.param("full disk", marks=pytest.mark.linux("prlimit")),
    ],
)
@pytest.mark.slow(keep=2)
def test_a_script_ends_at_a_random_moment(ending, seed, layout, tmp_path):
    chance = random.Random(f"{ending} {seed} {layout}")
    with start_script(tmp_path, SCRIPT, layout, 0.05, 10**9, cwd=tmp_path) as job:
        eventually(lambda: any(tmp_path.rglob("*.parquet")), 40)
        time.sleep(chance.uniform(0, 0.5))
        saved = [kept(tmp_path, env) for env in range(2)]
        if ending == "Ctrl-C":
            press_ctrl_c(job, chance)
        elif ending == "full disk":
            psutil.Process(job.pid).rlimit(psutil.RLIMIT_FSIZE, [chance.randrange(2000)] * 2)
        else:
            job.kill() if ending == "SIGKILL" else job.terminate()
        errors = job.communicate()[1]
    assert job.returncode != 0 and (ending != "full disk" or str(tmp_path / "data") in errors)
    assert Dataset(tmp_path / "data").runs[0]["closed"] == (ending == "Ctrl-C")
    for env in range(2):
        least = len(taken(tmp_path, env)) - 1 if ending == "Ctrl-C" else saved[env]
        assert least <= kept(tmp_path, env) <= len(taken(tmp_path, env))


@layouts
@pytest.mark.slow(keep=1)
def test_steps_are_saved_within_10_seconds_though_no_more_come(layout, tmp_path):
    arguments = layout, writer.SAVE_SECONDS, LENGTH + 4  # one of the calls is a reset
    with start_script(tmp_path, SCRIPT, *arguments, cwd=tmp_path):
        eventually(lambda: len(taken(tmp_path, 1)) == LENGTH + 3, 40)
        expected = LENGTH + 3 * (layout == "steps")
        eventually(lambda: kept(tmp_path, 1) == expected, 10)


@layouts
@pytest.mark.parametrize("ending", ["SIGTERM", "SIGINT", "SIGTERM in a hang"])
@pytest.mark.slow(keep=1)
@pytest.mark.posix("signals between processes")
def test_the_command_loses_nothing(ending, layout, tmp_path):
    chance, number = random.Random(ending + layout), getattr(signal, ending.split()[0])
    command = [sys.executable, "-m", "shmvec", "record", "recording.test_endings:Witness", "data"]
    command += f"--steps 1000000 --num-envs 2 --seed 0 --layout {layout}".split()
    command += ["--env-kwargs", "hangs_at=20"] * ("hang" in ending)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as job:
        try:
            eventually(lambda: len(taken(tmp_path, 1)) >= 20, 40)
            while job.poll() is None:
                time.sleep(chance.uniform(0, 0.02))
                job.send_signal(number)
        finally:
            job.kill()
    assert job.returncode in (128 + number, -number)  # the latter if one came as it was exiting
    assert [kept(tmp_path, env) for env in (0, 1)] == [len(taken(tmp_path, env)) for env in (0, 1)]


def test_no_interrupt_hangs_a_flush_or_cuts_the_next_one_short(tmp_path, small_chunks):
    chance, steps = random.Random(0), 0
    with Recorder(SyncVectorEnv([Counter]), tmp_path) as envs, interrupter() as interrupt:
        envs.reset()
        for _ in range(30):
            for _ in range(30):
                envs.step([0])
            with pytest.raises(KeyboardInterrupt):
                interrupt(chance.uniform(0, 0.003))
                while True:
                    envs.flush()
            envs.step([0])
            envs.flush()
            steps += 31
            assert sum(Dataset(tmp_path).lengths) == steps


def test_close_writes_everything_before_it_lets_ctrl_c_through(tmp_path, monkeypatch):
    def slow(path):
        for _ in range(3):
            support.press_ctrl_c()
            time.sleep(0.05)
        monkeypatch.undo()

    envs = Recorder(SyncVectorEnv([Counter]), tmp_path)
    envs.reset(), envs.step([0])
    monkeypatch.setattr(files, "sync_folder", lambda path: time.sleep(0.1) or slow(path))
    with pytest.raises(KeyboardInterrupt):
        envs.close()
    assert len(Dataset(tmp_path)) == 1 and envs.env.closed


@pytest.mark.parametrize("place", ["script", "process"])
@pytest.mark.slow(keep=1)
@pytest.mark.posix("limit on file size")
def test_a_failed_write_at_exit_fails_the_job(place, tmp_path):
    source = """
        import atexit, multiprocessing, resource, gymnasium
        atexit.register(print, "handlers ran")
        from shmvec.recording import Recorder
        from envs import Counter
        def job():
            global envs
            envs = Recorder(gymnasium.vector.SyncVectorEnv([Counter]), "data")
            envs.reset(), envs.step([0])
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        if sys.argv[1] == "script":
            job()
        else:
            (process := multiprocessing.get_context("fork").Process(target=job)).start()
            process.join()
            sys.exit(process.exitcode)
    """
    with start_script(tmp_path, source, place, cwd=tmp_path) as job:
        out, errors = job.communicate()
    assert job.returncode == 1 and str(tmp_path / "data") in errors and "handlers ran" in out


@layouts
def test_saves_lengthen_one_file_and_a_reader_keeps_its_view(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writer, "SAVE_SECONDS", 0.01)
    with Recorder(SyncVectorEnv([Witness] * 2), "data", layout) as envs:
        envs.reset(seed=0)
        views = []
        for episodes in range(1, 9):
            for _ in range(LENGTH + 1):
                envs.step([0, 0])
            eventually(lambda n=episodes: kept(tmp_path, 0) == kept(tmp_path, 1) == LENGTH * n)
            views.append((dataset := Dataset("data"), [e.rewards.tolist() for e in dataset[:]]))
    for dataset, rewards in views:
        assert [episode.rewards.tolist() for episode in dataset[:]] == rewards
    assert len(list(envs.run_path.glob("*.parquet"))) == 1
    for env in envs.unwrapped.envs:
        os.close(env.log)


@layouts
def test_a_reader_that_keeps_a_file_open_costs_no_step(layout, tmp_path, monkeypatch):
    def replace(source, target, seconds):
        if target in held:
            raise PermissionError
        os.replace(source, target)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(writer, "SAVE_SECONDS", 0.01)
    if sys.platform != "win32":  # where the system itself refuses
        monkeypatch.setattr(host, "replace", replace)
    held = set()
    with (
        contextlib.ExitStack() as stack,
        Recorder(SyncVectorEnv([Witness]), "data", layout) as envs,
    ):
        envs.reset(seed=0)
        stack.callback(os.close, envs.unwrapped.envs[0].log)
        for episodes in range(1, 5):
            for _ in range(LENGTH + 1 + 2 * (episodes == 1)):  # so that files end in mid-episode
                envs.step([0])
            eventually(lambda n=episodes: kept(tmp_path, 0) >= LENGTH * n)
            held.add(last := max(envs.run_path.glob("*.parquet")))
            stack.enter_context(last.open("rb"))
    assert kept(tmp_path, 0) == len(taken(tmp_path, 0)) == 4 * LENGTH + 2
    assert len(held) == 4 and Dataset("data").runs[0]["closed"]
    assert not list(envs.run_path.glob(files.DRAFTS))
