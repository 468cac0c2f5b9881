"""Which envs share a process by default, and what is said when a shared one fails."""

import gc
import os
import weakref
from functools import partial

import gymnasium
import minigrid.wrappers
import numpy as np
import pytest
import worlds
from envs import Counter, action_for, counters, push_right
from gymnasium import VectorizeMode, wrappers
from support import assert_same, vector

import shmvec
from shmvec.cli import main
from shmvec.diagnostics.comparing import digest
from shmvec.fronts.sharing import INDEPENDENT
from shmvec.recording import Dataset
from shmvec.system.resources import usable_cpus

ENVS = usable_cpus() + 1


def plain_episode(seed):
    env = worlds.Walk()
    return np.array([env.reset(seed=seed)[0], *(env.step(1)[0] for _ in range(worlds.LENGTH))])


@pytest.mark.parametrize("name", ["Tenant", "Emulator", "Clocked"])
def test_one_world_for_each_process_gives_a_plain_loops_data(name, tmp_path):
    want = np.array([plain_episode(seed) for seed in range(ENVS)])
    with shmvec.make_vec(f"{name}-v0", ENVS) as envs:
        first = envs.reset(seed=0)[0]
        rest = [envs.step([1] * ENVS)[0] for _ in range(worlds.LENGTH)]
    assert_same(np.stack([first, *rest], 1), want)

    result = shmvec.evaluate(getattr(worlds, name), push_right, range(ENVS), num_envs=ENVS)
    assert result.returns.tolist() == [sum(episode[1:, 0].tolist()) for episode in want]

    options = f"--episodes {ENVS} --num-envs {ENVS} --seed 0 --policy envs:push_right".split()
    assert main(["record", f"worlds:{name}-v0", str(tmp_path), *options]) == 0
    episodes = sorted(Dataset(tmp_path), key=lambda episode: int(episode.id.split("-")[1]))
    assert_same(np.array([episode.observations for episode in episodes]), want)


def processes(*arguments, **keywords):
    with shmvec.make_vec(*arguments, **keywords) as envs, shmvec.make_vec(envs.spec) as again:
        (count,) = {len(set(each.worker_pids) - {os.getpid()}) for each in (envs, again)}
    return count


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, ENVS - 1),
        ({"wrappers": [wrappers.TimeAwareObservation, shmvec.wrappers.NormalizeReward]}, ENVS - 1),
        ({"wrappers": [partial(wrappers.ClipReward, max_reward=1)]}, ENVS - 1),
        ({"render_mode": None}, ENVS - 1),
        ({"render_mode": "rgb_array"}, ENVS),
        ({"wrappers": [lambda env: env]}, ENVS),
        ({"wrappers": [partial(wrappers.TransformReward, func=lambda reward: reward)]}, ENVS),
        ({"vectorization_mode": "async"}, ENVS),
        ({"vectorization_mode": VectorizeMode.ASYNC}, ENVS),
        ({"vectorization_mode": "Sync"}, 0),
        ({"vectorization_mode": "async", "vector_kwargs": {"num_workers": 1}}, 1),
        ({"render_mode": "rgb_array", "vector_kwargs": {"num_workers": 1}}, 1),
    ],
)
def test_how_many_processes_make_vec_starts(keywords, expected):
    assert processes("CartPole-v1", ENVS, **keywords) == expected


def test_the_code_decides_and_not_the_name():
    spec = gymnasium.spec("CartPole-v1")
    assert processes(type(spec)("CartPole-v1", "worlds:Walk"), ENVS) == ENVS
    assert processes(type(spec)("Mine-v0", spec.entry_point), ENVS) == ENVS - 1
    filmed = type(spec)("Mine-v0", spec.entry_point, kwargs={"render_mode": "rgb_array"})
    assert processes(filmed, ENVS) == ENVS


def test_what_make_vec_cannot_do():
    with pytest.raises(ValueError, match="contradicts num_workers=2"):
        shmvec.make_vec("CartPole-v1", 2, "sync", {"num_workers": 2})
    with pytest.raises(ValueError, match="vectorization_mode must be"):
        shmvec.make_vec("CartPole-v1", 2, "parallel")
    with pytest.raises(gymnasium.error.Error, match="has only a vector_entry_point"):
        shmvec.make_vec("VectorOnly-v0", 2, "async")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["CartPole-v1"], "auto"),
        (["CartPole-v1", "--env-kwargs", "render_mode=rgb_array"], None),
        (["CartPole-v1", "--num-workers", "None"], None),
        (["worlds:Walk"], None),
        (["worlds:Walk", "--num-workers", "AUTO"], "auto"),
        (["worlds:Walk", "--num-workers", "0"], 0),
    ],
)
def test_the_workers_of_the_record_command(arguments, expected, tmp_path, monkeypatch):
    def spy(env_fns, num_workers):
        chosen.append(num_workers)
        return vector(env_fns, num_workers=num_workers)

    chosen = []
    monkeypatch.setattr("shmvec.cli.record.ShmVectorEnv", spy)
    assert main(["record", *arguments, str(tmp_path), "--steps", "2"]) == 0
    assert chosen == [expected]


# Unlike envs of each family side by side, twice each, and the wrappers that fit them.
FAMILIES = {
    "gymnasium": [
        ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1"),
        ("Blackjack-v1", "FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1"),
        ("LunarLander-v3", "BipedalWalker-v3"),
        ("HalfCheetah-v5", "Ant-v5", "Reacher-v5", "Swimmer-v5", "Humanoid-v5"),
    ],
    "ale_py": [("ale_py:ALE/Pong-v5", "ale_py:ALE/Breakout-v5", "ale_py:ALE/Seaquest-v5")],
    "minigrid": [
        ("MiniGrid-DoorKey-5x5-v0", "MiniGrid-Dynamic-Obstacles-5x5-v0", "BabyAI-GoToLocal-v0")
    ],
}


class Checksummed(gymnasium.Wrapper):
    """Gives envs of any spaces the same ones: it acts at random, and reports all in its info."""

    def __init__(self, env_id):
        env = gymnasium.make(env_id, max_episode_steps=15)
        if env_id.startswith("MiniGrid"):
            env = minigrid.wrappers.ImgObsWrapper(minigrid.wrappers.RGBImgPartialObsWrapper(env))
        super().__init__(shmvec.wrappers.NormalizeReward(wrappers.TimeLimit(env, 99)))
        self.observation_space = self.action_space = gymnasium.spaces.Discrete(1)
        env.action_space.seed(0)

    def reset(self, **arguments):
        return 0, {"digest": [digest(self.env.reset(**arguments)[0])]}

    def step(self, action):
        observation, *outcome, _ = self.env.step(self.env.action_space.sample())
        return 0, *outcome, {"digest": [digest(observation)]}


@pytest.mark.parametrize("ids", [ids for each in FAMILIES.values() for ids in each], ids=str)
@pytest.mark.slow(keep=2)
def test_the_packages_on_the_list_are_independent(ids):
    assert {*FAMILIES, "shmvec"} == set(INDEPENDENT)
    runs = []
    for num_workers in (None, 1):
        with vector(
            [partial(Checksummed, each) for each in ids * 2], num_workers=num_workers
        ) as envs:
            runs.append([envs.reset(seed=0), *(envs.step([0] * envs.num_envs) for _ in range(40))])
    assert_same(*runs)


@pytest.mark.parametrize("num_workers", [None, 1])
def test_a_failure_in_a_shared_process_names_the_remedy(num_workers):
    def check(error):
        text = "\n".join([str(error), *getattr(error, "__notes__", [])])
        assert ("num_workers=None" in text) == bool(num_workers)

    with pytest.raises(KeyError) as caught:
        vector(counters(faults={"build": "raise"}), num_workers=num_workers)
    check(caught.value)
    for fault in ("block", "abort"):
        with vector(counters(), num_workers=num_workers, step_timeout=0.5) as envs:
            envs.reset()
            with pytest.raises(shmvec.ShmvecError) as caught:
                envs.step(action_for(fault, 1))
        check(caught.value)


@pytest.mark.parametrize("num_workers", [None, "auto"])
@pytest.mark.parametrize("render_mode", [None, "rgb_array"])
def test_one_warning_when_a_shared_worker_renders(num_workers, render_mode, caplog):
    options = {"render_mode": render_mode, "vector_kwargs": {"num_workers": num_workers}}
    with shmvec.make_vec("CartPole-v1", ENVS, **options) as envs:
        envs.reset()
        for _ in range(2 * bool(render_mode)):
            envs.render()
    assert caplog.text.count("num_workers=None") == bool(num_workers and render_mode)


INSTANCES = weakref.WeakSet()


class Cyclic(Counter):
    def __init__(self):
        gc.disable()
        self.predecessors, self.cycle = len(INSTANCES), self
        INSTANCES.add(self)
        super().__init__()


@pytest.mark.parametrize("num_workers", [None, 0])
def test_a_failed_env_is_gone_before_the_new_one_is_built(num_workers):
    gc.collect()
    try:
        with vector([Cyclic], num_workers=num_workers, max_restarts=1) as envs:
            envs.reset()
            assert envs.step(action_for("raise", 0, 1))[4]["restarted"].all()
            assert envs.get_attr("predecessors") == (0,)
    finally:
        gc.enable()
