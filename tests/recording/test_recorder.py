"""A recording equals the envs' diaries, and survives what it can."""

import gc
import importlib.util
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from diaries import NESTED, STORABLE, Diarist, check, layouts, record
from envs import SPACES, UNSIZED_SPACES, Counter, Sampler, action_for, counters
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import assert_same, check_documented, eventually, run_script, start_script

import shmvec
from shmvec.cli import main
from shmvec.recording import (
    Dataset,
    Recorder,
    episodes_layout,
    read_episodes,
)


@layouts
@pytest.mark.parametrize("name", STORABLE)
@pytest.mark.filterwarnings("ignore:an observation has")
def test_spaces_come_back_exactly(name, layout, tmp_path):
    space = STORABLE[name]
    diaries = record(SyncVectorEnv([partial(Diarist, space)] * 3), tmp_path, layout=layout)
    check(tmp_path, space, diaries)


@layouts
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("cls", [SyncVectorEnv, shmvec.ShmVectorEnv])
def test_autoreset_modes_and_file_boundaries(cls, mode, layout, tmp_path, small_chunks):
    envs = cls([partial(Diarist, NESTED)] * 3, autoreset_mode=mode)
    episodes = check(tmp_path, NESTED, record(envs, tmp_path, 100, layout=layout, rows_per_file=11))
    assert {episode.unfinished for episode in episodes} == {False, True}
    rows = [pq.read_metadata(file).num_rows for file in sorted(tmp_path.rglob("*.parquet"))]
    assert set(rows[:-1]) == {11}
    assert sum(rows) == (sum(map(len, episodes)) if layout == "steps" else len(episodes))


@pytest.mark.parametrize("limit", ["_ROW_BYTES", "_WAITING_BYTES"])
def test_an_episode_too_long_for_one_row(limit, tmp_path, small_chunks, monkeypatch):
    monkeypatch.setattr(episodes_layout, limit, 1)
    envs = SyncVectorEnv([partial(Diarist, NESTED)] * 3)
    episodes = check(tmp_path, NESTED, record(envs, tmp_path, layout="episodes"))
    assert pq.read_table(tmp_path).num_rows > len(episodes)


@layouts
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_failed_step_is_no_transition(mode, layout, tmp_path):
    envs = shmvec.ShmVectorEnv(counters(2), autoreset_mode=mode, max_restarts=1)
    with Recorder(envs, tmp_path, layout) as recorder:
        recorder.reset()
        for step in range(8):
            truncated = recorder.step(action_for("segfault", 1, 2) * (step == 3))[3]
            if mode == AutoresetMode.DISABLED and truncated.any():
                recorder.reset(options={"reset_mask": truncated})
    counts = sorted(episode.observations[:, 1].tolist() for episode in read_episodes(tmp_path))
    after = 3 if mode == AutoresetMode.NEXT_STEP else 4
    assert counts == [[0, 1, 2, 3], list(range(after + 1)), list(range(9))]


class Accountant(Counter):
    """Its reward depends on every bit of the action."""

    action_space = spaces.Dict(force=spaces.Box(-1, 1, (2,)), gear=spaces.Box(0, 9, (), np.uint8))

    def step(self, action):
        observation, _, *rest = super().step(0)
        return observation, np.sin(action["force"]).sum() * int(action["gear"]), *rest


@layouts
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f8", "i4", list])
def test_the_stored_actions_replay_the_episode(dtype, layout, tmp_path):
    forces = np.random.default_rng(0).normal(0, 3, (9, 2, 2))
    with Recorder(
        shmvec.ShmVectorEnv([partial(Accountant, length=4)] * 2), tmp_path, layout
    ) as envs:
        envs.reset()
        for force in forces:
            force = force.tolist() if dtype is list else force.astype(dtype)
            envs.step({"force": force, "gear": [300, -1]})
    for episode in (dataset := Dataset(tmp_path)):
        env, (force, gear) = Accountant(), episode.actions.values()
        rewards = [env.step({"force": f, "gear": g})[1] for f, g in zip(force, gear, strict=True)]
        assert episode.rewards.tolist() == list(map(float, rewards))
    assert len(dataset) == 4


@layouts
def test_actions_that_become_wider_keep_their_values(layout, tmp_path):
    given = [np.full((1, 2), 0.1, dtype) for dtype in ["f4"] * 6 + ["f8", "f4", "f8"]]
    with Recorder(SyncVectorEnv([partial(Accountant, length=4)]), tmp_path, layout) as envs:
        envs.reset()
        for force in given:
            envs.step({"force": force, "gear": [1]})
    first, second = (episode.actions["force"] for episode in read_episodes(tmp_path))
    assert_same([first, second], [np.concatenate(given[:4]), np.concatenate(given[5:])])


def test_errors_leave_no_false_transition(tmp_path):
    with Recorder(shmvec.ShmVectorEnv(counters(2)), tmp_path) as recorder:
        recorder.reset()
        for actions in ([0, 0], [0], [0, 0], action_for("raise", 1, 2), [0, 0], [0, 0]):
            try:
                recorder.step(actions)
            except (ValueError, KeyError):
                continue
    counts = sorted(episode.observations[:, 1].tolist() for episode in read_episodes(tmp_path))
    assert counts == [[0, 1, 2], [0, 1, 2], [3, 4], [4, 5]]


@pytest.mark.parametrize(
    "space", [*UNSIZED_SPACES.values(), SPACES["one_of"], SPACES["text"]], ids=range(7)
)
def test_unstorable_spaces_are_refused(space, tmp_path):
    with pytest.raises(TypeError, match=r"observation\['a'\].* cannot be recorded"):
        Recorder(SyncVectorEnv([partial(Sampler, spaces.Dict(a=space))]), tmp_path)
    assert not list(tmp_path.iterdir())


def test_compression_is_per_column(tmp_path):
    envs = SyncVectorEnv([partial(Diarist, NESTED)])
    record(envs, tmp_path, compression="ZSTD", compress_columns=["obs", "rewards"])
    group = pq.read_metadata(next(tmp_path.rglob("*.parquet"))).row_group(0).to_dict()
    codecs = {(c["path_in_schema"].split(".")[0], c["compression"]) for c in group["columns"]}
    assert {name for name, codec in codecs if codec != "UNCOMPRESSED"} == {"obs", "rewards"}
    assert ("obs", "ZSTD") in codecs and ("obs", "UNCOMPRESSED") not in codecs
    with pytest.raises(ValueError, match="compress_columns"):
        Recorder(envs, tmp_path, compress_columns=["observations"])


def test_runs_never_collide_and_ids_stay_inside_the_folder(tmp_path):
    def run(_):
        envs = SyncVectorEnv([Counter])
        envs.spec = type("Spec", (), {"id": "../ALE/Pong-v5"})
        with Recorder(envs, tmp_path) as recorder:
            return recorder.run_path.relative_to(tmp_path).as_posix()

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(run, range(8))) == [
            f"ale-pong-v5/run-000001-0000{i + 1}" for i in range(8)
        ]


@pytest.mark.slow
def test_memory_stays_flat(tmp_path):
    Recorder(SyncVectorEnv([Counter]), tmp_path).close()  # for its imports
    peaks = []
    for steps in (2000, 20000):
        gc.collect()
        tracemalloc.start()
        with Recorder(SyncVectorEnv([Counter] * 2), tmp_path) as recorder:
            recorder.reset()
            for _ in range(steps):
                recorder.step([0, 0])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0] < 20000 * 2 * 2048


ENDLESS = """
    import shmvec.recording, gymnasium
    from envs import Counter
    envs = gymnasium.vector.SyncVectorEnv([Counter] * 4)
    envs = shmvec.recording.Recorder(envs, sys.argv[1], rows_per_file=300, compression=None)
    envs.reset()
    try:
        for step in range(int(sys.argv[2])):
            envs.step([0] * 4)
            if step == 3000 and len(sys.argv) > 3:  # the disk fills up
                import resource
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    except OSError as error:
        print(error.strerror)
        envs.close()
"""


def test_files_are_whole_after_sigkill(tmp_path):
    with start_script(tmp_path, ENDLESS, tmp_path, 10**9) as process:
        eventually(lambda: len(list(tmp_path.rglob("*.parquet"))) > 5, 30)
        process.kill()
    rows = [pq.read_metadata(file).num_rows for file in sorted(tmp_path.rglob("*.parquet"))]
    assert set(rows[:-1]) == {300} and sum(map(len, read_episodes(tmp_path))) == sum(rows)


@pytest.mark.posix("limit on file size")
def test_a_full_disk_raises_in_the_caller(tmp_path):
    out = run_script(tmp_path, ENDLESS, tmp_path, 10**9, "full")
    assert "File too large" in out and "ulimit -f" in out and str(tmp_path) in out
    assert {file.suffix for file in tmp_path.glob("env/*/*")} == {".parquet", ".json"}
    assert sum(map(len, read_episodes(tmp_path))) > 0


def test_a_recorder_that_is_never_closed_loses_nothing(tmp_path):
    assert importlib.util.find_spec("pandas"), "pyarrow imports it late, which is the danger"
    run_script(tmp_path, ENDLESS, tmp_path, 100)
    assert sum(map(len, read_episodes(tmp_path))) == 400


def test_unwritable_folders(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        Recorder(SyncVectorEnv([Counter]), tmp_path / "file")
    recorder = Recorder(SyncVectorEnv([Counter]), tmp_path)
    recorder.reset()
    recorder.step([0])
    shutil.rmtree(recorder.run_path)
    with pytest.raises(FileNotFoundError):
        recorder.close()
    assert "shmvec-recorder" not in [thread.name for thread in threading.enumerate()]


@layouts
def test_the_command_records_exactly_that_many_steps(layout, tmp_path, capsys):
    assert (
        main(["record", "CartPole-v1", str(tmp_path), "--steps", "1003", "--layout", layout]) == 0
    )
    assert sum(map(len, read_episodes(tmp_path / "cartpole-v1"))) == 1003
    assert "Recorded 1003 steps" in capsys.readouterr().out


def test_the_command_favours_no_short_episodes(tmp_path):
    arguments = [
        "--episodes",
        "50",
        "--num-envs",
        "4",
        "--policy",
        "envs:push_right",
        "--seed",
        "0",
    ]
    assert main(["record", "CartPole-v1", str(tmp_path), *arguments]) == 0
    episodes = list(read_episodes(tmp_path))
    assert all(episode.terminated and episode.actions.all() for episode in episodes)
    assert np.bincount([int(e.id.split("-")[1]) for e in episodes]).tolist() == [12, 12, 13, 13]


@layouts
def test_flush_keeps_every_finished_episode(layout, tmp_path):
    with Recorder(shmvec.ShmVectorEnv([partial(Diarist, NESTED)] * 3), tmp_path, layout) as envs:
        for _ in range(3):
            envs.reset(seed=0)
            for _ in range(15):
                envs.step(envs.action_space.sample())
            envs.flush()
            pages = [page for diary in envs.get_attr("diary") for page in diary]
            finished = sum(any(page.get("flags", ())) for page in pages)
            assert (
                sum(not episode.unfinished for episode in read_episodes(tmp_path)) == finished > 0
            )
    assert sum(map(len, read_episodes(tmp_path))) == sum(len(page["rewards"]) for page in pages)
    with pytest.raises(ValueError, match="closed"):
        envs.flush()


def test_calls_pass_through(tmp_path):
    inner = gymnasium.wrappers.vector.RecordEpisodeStatistics(shmvec.make_vec("CartPole-v1", 2))
    with Recorder(inner, tmp_path) as envs:
        envs.set_attr("length", [1.0, 2.0])
        assert envs.get_attr("length") == envs.call("get_wrapper_attr", "length") == (1.0, 2.0)
        assert envs.apply(lambda env, by: env.unwrapped.length * by, 3, indices=1) == (6.0,)


class Turn(spaces.Space):
    def sample(self):
        return 1j ** int(self.np_random.integers(4))

    def __eq__(self, other):
        return isinstance(other, Turn)


@layouts
@pytest.mark.parametrize("cls", [SyncVectorEnv, shmvec.ShmVectorEnv])
def test_a_registered_space_is_stored_as_its_storage(cls, layout, tmp_path):
    storage = spaces.Dict(x=spaces.Discrete(3, start=-1), y=spaces.Box(-1, 1, ()))
    shmvec.register_space(
        Turn,
        storage=lambda _: storage,
        encode=lambda _, turn: {"x": turn.real, "y": turn.imag},
        decode=lambda _, stored: complex(stored["x"], stored["y"]),
    )
    envs = cls([lambda: Diarist(spaces.Dict(turn=Turn()))], autoreset_mode="SameStep")
    (pages,), dataset = record(envs, tmp_path, layout=layout), Dataset(tmp_path)
    assert dataset.observation_space == spaces.Dict(turn=storage)
    for episode, page in zip(dataset, [page for page in pages if page["rewards"]], strict=True):
        for name in ("observations", "actions"):
            turns = getattr(episode, name)["turn"]
            assert (turns["x"] + 1j * turns["y"]).tolist() == [each["turn"] for each in page[name]]


def test_the_steps_layout_points_images_to_the_other(tmp_path):
    envs = SyncVectorEnv([partial(Sampler, spaces.Box(0, 255, (84, 84), np.uint8))])
    with pytest.warns(UserWarning, match='layout="episodes"'):
        Recorder(envs, tmp_path).close()


@pytest.mark.parametrize("name", shmvec.recording.__all__)
def test_docstrings(name):
    check_documented(getattr(shmvec.recording, name))
