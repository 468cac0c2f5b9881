import tracemalloc
from functools import partial

import gymnasium
import minari
import numpy as np
import pytest
from diaries import STORABLE, Diarist, layouts, record
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from support import assert_same

import shmvec
from shmvec.recording import (
    Dataset,
    Recorder,
    episodes_layout,
    read_episodes,
    to_minari,
    writer,
)

pytestmark = pytest.mark.filterwarnings("ignore:`.*` is set to None")


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@layouts
@pytest.mark.parametrize("name", STORABLE)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow(keep=5)
def test_minari_loads_equal_arrays(name, layout, tmp_path):
    record(SyncVectorEnv([partial(Diarist, STORABLE[name])] * 2), tmp_path / "in", layout=layout)
    to_minari(tmp_path / "in", "test/export-v0")
    dataset = minari.load_dataset("test/export-v0")
    assert dataset.observation_space == STORABLE[name]
    for theirs, ours in zip(dataset, read_episodes(tmp_path / "in"), strict=True):
        for field in ("observations", "actions", "rewards"):
            np.testing.assert_equal(getattr(theirs, field), getattr(ours, field))
        assert theirs.terminations.tolist() == [False] * (len(ours) - 1) + [ours.terminated]
        assert theirs.truncations[-1] == ours.truncated


def roll(envs, path, steps, **options):
    with Recorder(envs, path, "episodes", **options) as recorder:
        recorder.reset(seed=0)
        for _ in range(steps):
            recorder.step(recorder.action_space.sample())


def test_the_env_can_be_recovered_and_infos_come_along(tmp_path):
    wrappers = [gymnasium.wrappers.RecordEpisodeStatistics]
    envs = shmvec.make_vec("Pendulum-v1", 2, wrappers=wrappers, g=3.0, max_episode_steps=5)
    roll(envs, tmp_path / "in", 5, infos=["episode"])
    for dataset in (to_minari(tmp_path / "in", "a-v0"), minari.load_dataset("a-v0")):
        env = dataset.recover_environment()
        assert type(env) is wrappers[0] and env.unwrapped.g == 3 and env.spec.max_episode_steps == 5
        ends = dataset[1].infos["episode"]
        assert ends["_r"].tolist() == [False] * 5 + [True] and np.isnan(ends["r"][:5]).all()
        assert ends["r"][5] == pytest.approx(dataset[1].rewards.sum())


def test_an_id_without_a_version_leaves_nothing(tmp_path):
    roll(shmvec.make_vec("CartPole-v1"), tmp_path / "in", 5)
    with pytest.raises(ValueError, match="cartpole-v0"):
        to_minari(tmp_path / "in", "cartpole")
    assert minari.list_local_datasets() == {}


def test_a_spec_that_json_cannot_hold_is_not_passed_off_as_the_envs(tmp_path):
    wrappers = [lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: -reward)]
    roll(shmvec.make_vec("CartPole-v1", wrappers=wrappers), tmp_path / "in", 5)
    with pytest.warns(UserWarning) as caught:
        assert to_minari(tmp_path / "in", "a-v0").env_spec is None
    assert "hold what JSON cannot" in str(caught[0].message)


def scaled(env):
    return gymnasium.wrappers.RescaleAction(env, np.float32([0]), np.float32([1]))


@pytest.mark.parametrize(
    ("wrap", "exact"),
    [
        (scaled, False),
        (partial(shmvec.wrappers.ClipObservation, low=np.float32([-1, -1, -1]), high=None), False),
        (partial(gymnasium.wrappers.ReshapeObservation, shape=(3, 1)), False),
        (gymnasium.Wrapper, False),
        (partial(shmvec.wrappers.ClipObservation, low=[-1, -1, 0], high=0.5), True),
        (partial(gymnasium.wrappers.FrameStackObservation, stack_size=2), True),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_exact_spec_recovers_the_same_env(wrap, exact, tmp_path):
    roll(shmvec.make_vec("Pendulum-v1", wrappers=[wrap]), tmp_path / "in", 5)
    assert Dataset(tmp_path / "in").runs[0]["spec_is_exact"] == exact
    exported = to_minari(tmp_path / "in", "a-v0")
    assert (exported.env_spec is not None) == exact
    if exact:
        env, episode = exported.recover_environment(), exported[0]
        again = [env.reset(seed=0)[0], *(env.step(action)[0] for action in episode.actions)]
        assert_same(np.array(again), episode.observations)


def test_reference_scores_are_kept(tmp_path):
    roll(shmvec.make_vec("CartPole-v1"), tmp_path / "in", 5)
    to_minari(tmp_path / "in", "a-v0", ref_min_score=0, ref_max_score=np.float32(500))
    assert minari.get_normalized_score(minari.load_dataset("a-v0"), np.array([250.0])) == 0.5
    with pytest.raises(ValueError, match="give env="):
        to_minari(tmp_path / "in", "b-v0", expert_policy=lambda observation: 0)


def test_a_failed_export_can_be_tried_again_and_harms_no_other(tmp_path):
    roll(shmvec.make_vec("CartPole-v1"), tmp_path / "in", 5)
    with pytest.raises(gymnasium.error.NameNotFound):
        to_minari(tmp_path / "in", "a-v0", env="Misspelt-v0")
    to_minari(tmp_path / "in", "a-v0")
    with pytest.raises(ValueError, match="already exists"):
        to_minari(tmp_path / "in", "a-v0")
    assert minari.load_dataset("a-v0").total_steps == 5


class Screen(gymnasium.Env):
    """Frames of 64 KiB, which differ and compress well."""

    observation_space = spaces.Box(0, 255, (256, 256), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.steps += 1
        return np.full((256, 256), self.steps % 256, np.uint8), 0.0, self.steps > 300, False, {}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_images_are_compressed_and_few_are_held_at_a_time(tmp_path, monkeypatch):
    def peak(job):
        tracemalloc.start()
        job()
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest / (300 << 16)  # in episodes

    monkeypatch.setattr(episodes_layout, "_WAITING_BYTES", 8 << 20)
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 4 << 20)
    roll(SyncVectorEnv([Screen]), tmp_path / "for its imports", 1)
    assert peak(lambda: roll(SyncVectorEnv([Screen] * 8), tmp_path / "in", 300)) < 3
    assert peak(lambda: sum(map(len, read_episodes(tmp_path / "in")))) < 1.5
    assert peak(lambda: to_minari(tmp_path / "in", "a-v0")) < 3
    frames = minari.load_dataset("a-v0")[7].observations
    assert (frames == (np.arange(1, 302) % 256)[:, None, None]).all()
    assert next(tmp_path.rglob("*.hdf5")).stat().st_size < 8 * frames.nbytes / 50
