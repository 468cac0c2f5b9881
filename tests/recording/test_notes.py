"""Infos and extras stay with their transitions."""

import gymnasium
import numpy as np
import pytest
from diaries import layouts
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import shmvec
from shmvec.recording import Dataset, Recorder, episodes_layout, read_episodes


class Reporter(gymnasium.Env):
    """Its observation counts all of its steps and resets, and its infos follow from that."""

    observation_space = spaces.Box(0, np.inf, ())
    action_space = spaces.Discrete(2)
    count = 0
    override = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count += 1
        return np.float32(self.count), {"always": -1.0}

    def step(self, action):
        self.count += 1
        ended = bool(self.np_random.random() < 0.15)
        return np.float32(self.count), 0.0, ended, False, self.override or info_at(self.count)


def info_at(count):
    info = {"always": count / 2, "ignored": object(), "flag": np.bool_(count % 2)}
    if count % 3 == 0:
        info |= {"text": f"é{count}", "deep": {"grid": np.full((2, 3), count, np.int16)}}
    return info | ({"late": count} if count > 40 else {})


@layouts
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("cls", [SyncVectorEnv, shmvec.ShmVectorEnv])
def test_they_are_aligned(cls, mode, layout, tmp_path, small_chunks, monkeypatch):
    monkeypatch.setattr(episodes_layout, "_ROW_BYTES", 2000)
    names, memory = ["always", "flag", "text", "deep", "late", "never"], np.zeros((3, 2, 2), "f2")
    envs = Recorder(cls([Reporter] * 3, autoreset_mode=mode), tmp_path, layout, infos=names)
    with pytest.warns(UserWarning, match=r"had these infos: \['never'\]"), envs:
        observations, _ = envs.reset(seed=0)
        for _ in range(70):
            memory[:] = observations[:, None, None]  # the same array each time
            extras = {"logp": (-observations).tolist(), "memory": memory}
            observations, _, ended, *_ = envs.step([0] * 3, extras=extras)
            if mode == AutoresetMode.DISABLED and ended.any():
                observations, _ = envs.reset(options={"reset_mask": ended})
    dataset = Dataset(tmp_path)
    assert len(dataset) > 15
    for episode in dataset:
        before, infos = episode.observations[:-1], episode.infos
        assert episode.extras["logp"].tolist() == (-before).tolist()
        assert episode.extras["memory"].tolist() == [[[count] * 2] * 2 for count in before]
        assert episode.extras["memory"].dtype == np.float16 and list(infos) == names
        expected = [info_at(int(count)) for count in episode.observations[1:]]
        for name in set(names) - {"deep"}:
            assert infos[name].tolist() == [info.get(name) for info in expected]
        if has := [info["deep"]["grid"] for info in expected if "deep" in info]:
            grids = infos["deep"]["grid"]
            assert grids.shape == (len(episode), 2, 3) and grids.dtype == np.int16
            assert grids.compressed().tolist() == np.ravel(has).tolist()


@layouts
@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"logp": np.zeros((2, 1))}, r"'logp'\] has changed from float64 of shape \(\) to"),
        ({"logp": [1, 2]}, r"'logp'\] has changed .* to int64.*give a float"),
        ({"logp": ["a", 0.5]}, r"'logp'\] must be numbers or a string"),
        ({"logp": ["a", "b"]}, r"'logp'\] has changed .* to a string"),
        ({"logp": np.zeros(3)}, r"'logp'\] must be an array with a row for each of 2"),
        ({"logp": [[1.0], [1.0, 2.0]]}, r"'logp'\] cannot be read"),
        ({"logp": [None, 1.0]}, r"'logp'\] must be numbers"),
        ({"logp": np.zeros(2), "value": np.zeros(2)}, r"'value'\] is new"),
        (None, r"'logp'\] is missing"),
    ],
)
def test_a_bad_extra_steps_nothing(extras, message, layout, tmp_path):
    with Recorder(SyncVectorEnv([Reporter] * 2), tmp_path, layout) as envs:
        envs.reset(seed=0)
        envs.step([0, 0], {"logp": np.ones(2)})
        with pytest.raises(ValueError, match=message):
            envs.step([0, 0], extras)
        envs.step([0, 0], {"logp": np.full(2, 2, ">f4")})
    for episode in Dataset(tmp_path):
        assert episode.observations.tolist() == [1, 2, 3]
        assert episode.extras["logp"].tolist() == [1, 2]


@layouts
@pytest.mark.parametrize("value", [1, "text", np.zeros(2), {"inner": 1.0}, {1, 2}])
def test_an_info_that_changes_is_named_and_the_rest_stays_whole(value, layout, tmp_path):
    with Recorder(SyncVectorEnv([Reporter]), tmp_path, layout, infos="always") as envs:
        envs.reset(seed=0)
        envs.step([0])
        envs.set_attr("override", {"always": value})
        with pytest.raises(ValueError, match=r"infos\['always'\]"):
            envs.step([0])
    (episode,) = read_episodes(tmp_path)
    assert episode.infos["always"].tolist() == [1.0] and episode.unfinished


@pytest.mark.parametrize("name", ["obs", "t", "_hidden", "", 3])
def test_names_that_an_extra_cannot_have(name, tmp_path):
    with Recorder(SyncVectorEnv([Reporter]), tmp_path) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=rf"extras\[{name!r}\] needs"):
            envs.step([0], {name: [0.0]})
        envs.step([0], {"a.b/c": [5.0]})
    assert Dataset(tmp_path)[0].extras == {"a.b/c": [5.0]}
