"""With the real RLlib: its env runners on shmvec, and its offline reader on recordings."""

import os
from functools import partial

import gymnasium
import msgpack
import msgpack_numpy
import numpy as np
import pytest
import ray
import tree
from diaries import STORABLE, Diarist, record
from envs import Counter, Sampler, program_pids
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
from support import eventually, gone, run_script

from shmvec.cli import main
from shmvec.integrations.ray import register_env
from shmvec.recording import Recorder, episodes_layout, read_episodes, writer

pytestmark = [
    pytest.mark.usefixtures("cluster"),
    pytest.mark.timeout(240),
    pytest.mark.filterwarnings("ignore"),
]


def test_ppo_trains_and_every_env_is_cleaned_up(tmp_path):
    class Simulated(gymnasium.Wrapper):
        def __init__(self, config):
            super().__init__(gymnasium.make("CartPole-v1"))
            self.simulator = Counter(os.getpid(), config["folder"], programs=True)

        def close(self):
            self.simulator.close()

    register_env("simulated", Simulated)
    algorithm = (
        PPOConfig()
        .environment("simulated", env_config={"folder": str(tmp_path)})
        .env_runners(
            num_env_runners=1,
            num_envs_per_env_runner=3,
            gym_env_vectorize_mode="vector_entry_point",
        )
        .training(train_batch_size_per_learner=300, minibatch_size=100, num_epochs=1)
        .build_algo()
    )
    result = algorithm.train()
    algorithm.stop()
    assert result["env_runners"]["num_env_steps_sampled"] >= 300
    eventually(lambda: all(map(gone, program_pids(tmp_path))), 20)
    logs = [log.read_text().split() for log in tmp_path.glob("env*")]
    assert len(logs) >= 3 and all(log == ["build", "close", "atexit"] for log in logs)


def offline(path, layout):
    env = gymnasium.make("CartPole-v1")
    return (
        BCConfig()
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .offline_data(
            input_=[str(path)],
            input_read_episodes=layout == "episodes",
            input_read_batch_size=32 if layout == "episodes" else None,
            input_compress_columns=[],
            dataset_num_iters_per_learner=1,
            map_batches_kwargs={"concurrency": 1},
        )
        .training(train_batch_size_per_learner=32)
    )


def test_100_episodes_are_100_rows(tmp_path):
    main(["record", "CartPole-v1", str(tmp_path), "--episodes", "100", "--layout", "episodes"])
    rows = OfflineData(offline(tmp_path, "episodes")).data.take_all()
    states = [msgpack.unpackb(row["item"], object_hook=msgpack_numpy.decode) for row in rows]
    theirs = {episode.id_: episode for episode in map(SingleAgentEpisode.from_state, states)}
    assert len(rows) == len(theirs) == 100
    for ours in read_episodes(tmp_path):
        assert np.array_equal(theirs[ours.id].get_observations(), ours.observations)
        assert theirs[ours.id].get_return() == len(ours) and theirs[ours.id].is_terminated


@pytest.mark.parametrize(
    "options", [{"compression": None}, {"compress_columns": ["obs", "new_obs"]}]
)
@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, (4,)),
        spaces.Box(0, 255, (5, 4, 3), np.uint8),
        spaces.Dict(a=spaces.Box(0, 1, (2,))),
    ],
    ids=["vector", "image", "dict"],
)
@pytest.mark.slow(keep=2)
def test_100_steps_are_100_rows(space, options, tmp_path):
    envs = SyncVectorEnv([partial(Sampler, space)] * 4, autoreset_mode="SameStep")
    with Recorder(envs, tmp_path, **options) as recorder:
        recorder.reset(seed=0)
        for _ in range(25):
            recorder.step(recorder.action_space.sample())
    batch = OfflineData(offline(tmp_path, "steps")).data.take_batch(1000)
    assert len(batch["obs"]) == 100
    first = batch["new_obs"][0]
    assert np.shape(first["a"]) == (2,) if isinstance(first, dict) else first.shape == space.shape


@pytest.mark.parametrize("layout", ["steps", "episodes"])
@pytest.mark.slow(keep=1)
def test_bc_trains_on_extras_late_infos_and_split_episodes(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_CHUNK_ROWS", 16)
    monkeypatch.setattr(episodes_layout, "_ROW_BYTES", 2000)
    wrappers = [gymnasium.wrappers.RecordEpisodeStatistics]
    envs = gymnasium.make_vec("CartPole-v1", 4, "sync", wrappers=wrappers)
    with Recorder(envs, tmp_path, layout, infos=["episode"]) as recorder:
        observations, _ = recorder.reset(seed=0)
        for _ in range(250):
            extras = {"logp": observations[:, 0], "memory": observations.reshape(4, 2, 2)}
            observations = recorder.step(envs.action_space.sample(), extras)[0]
    ours = list(read_episodes(tmp_path))
    assert any(episode.unfinished for episode in ours)
    config = offline(tmp_path, layout)
    batch = OfflineData(config).data.take_batch(2000)
    if layout == "steps":
        reader = object.__new__(OfflinePreLearner)
        reader.config = config
        theirs = reader._map_to_episodes(batch)["episodes"]
    else:
        states = [msgpack.unpackb(item, object_hook=msgpack_numpy.decode) for item in batch["item"]]
        theirs = list(map(SingleAgentEpisode.from_state, states))
        assert len({each.id_ for each in theirs}) == len(theirs) > len(ours)
    assert sum(map(len, theirs)) == sum(map(len, ours))
    for each in theirs:
        assert each.extra_model_outputs.keys() == {"logp", "memory"}
        first = each.get_observations(0)
        assert each.get_extra_model_outputs("logp", 0) == first[0]
        assert np.array_equal(each.get_extra_model_outputs("memory", 0), first.reshape(2, 2))
    algorithm = offline(tmp_path, layout).build_algo()
    result = algorithm.train()
    algorithm.stop()
    assert result["learners"]["default_policy"]["policy_loss"] > 0


def flat(value):
    return np.concatenate([np.ravel(leaf).astype(object) for leaf in tree.flatten(value)]).tolist()


@pytest.mark.parametrize("layout", ["steps", "episodes"])
@pytest.mark.parametrize("name", STORABLE)
@pytest.mark.slow(keep=3)
def test_rllib_reads_every_kind_of_space(name, layout, tmp_path):
    space = STORABLE[name]
    diaries = record(SyncVectorEnv([partial(Diarist, space)] * 2), tmp_path, 12, layout=layout)
    config = offline(tmp_path, layout)
    batch = OfflineData(config).data.take_batch(1000)
    if layout == "steps":
        reader = object.__new__(OfflinePreLearner)
        reader.config = config
        theirs = reader._map_to_episodes(batch, to_numpy=True)["episodes"]
    else:
        states = [msgpack.unpackb(item, object_hook=msgpack_numpy.decode) for item in batch["item"]]
        theirs = list(map(SingleAgentEpisode.from_state, states))
    got = [
        (each.get_observations(t), each.get_actions(t), each.get_observations(t + 1))
        for each in theirs
        for t in range(len(each))
    ]
    pages = [page for diary in diaries for page in diary]
    want = [
        (page["observations"][t], action, page["observations"][t + 1])
        for page in pages
        for t, action in enumerate(page["actions"])
    ]
    assert sorted(map(flat, got)) == sorted(map(flat, want))
    assert all(np.asarray(leaf).dtype != object for leaf in tree.flatten(got))


class Flatten(ConnectorV2):
    """What a user needs for any observation but a vector or an image, whoever has recorded it."""

    def recompute_output_observation_space(self, observation_space, action_space):
        return spaces.Box(-np.inf, np.inf, (len(flat(observation_space.sample())),))

    def __call__(self, *, batch, episodes, **_):
        for episode in self.single_agent_episode_iterator(episodes):
            rows = [flat(episode.get_observations(t)) for t in range(len(episode))]
            self.add_n_batch_items(batch, "obs", np.float32(rows), len(episode), episode)
        return batch


@pytest.mark.parametrize(
    ("name", "layout"), [("blackjack", "episodes"), ("bools", "steps"), ("cameras", "steps")]
)
@pytest.mark.slow
def test_bc_trains_on_nested_observations_and_float64_actions(name, layout, tmp_path):
    def make():
        env = Sampler(STORABLE[name])
        env.action_space = spaces.Box(-1, 1, (2,))
        return env

    with Recorder(SyncVectorEnv([make] * 4), tmp_path, layout) as envs:
        envs.reset(seed=0)
        for actions in np.random.default_rng(0).uniform(-1, 1, (60, 4, 2)):
            envs.step(actions)
    config = offline(tmp_path, layout).environment(
        observation_space=STORABLE[name], action_space=make().action_space
    )
    config.env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    config.training(learner_connector=lambda *spaces: Flatten(*spaces))
    algorithm = config.build_algo()
    result = algorithm.train()
    algorithm.stop()
    assert result["learners"]["default_policy"]["policy_loss"] > 0


def test_a_script_needs_no_guard_and_envs_know_their_place(tmp_path):
    source = """
        import gymnasium, pathlib, ray
        from ray.rllib.algorithms.ppo import PPOConfig
        from shmvec.integrations.ray import register_env
        print("the script runs", flush=True)
        def creator(config):
            name = f"place {config.worker_index} {config.vector_index}"
            pathlib.Path(config["folder"], name).touch()
            return gymnasium.make("CartPole-v1")
        ray.init(address=sys.argv[2])
        register_env("placed", creator, num_workers=1)
        config = PPOConfig().environment("placed", env_config={"folder": sys.argv[1]})
        config.env_runners(
            num_env_runners=1, num_envs_per_env_runner=2, create_env_on_local_worker=True,
            gym_env_vectorize_mode="vector_entry_point",
        ).build_algo().stop()
    """
    out = run_script(tmp_path, source, tmp_path, ray.get_runtime_context().gcs_address)
    assert out.count("the script runs") == 1
    places = sorted(file.name for file in tmp_path.glob("place *"))
    assert places == ["place 0 0", "place 0 1", "place 1 0", "place 1 1"]
