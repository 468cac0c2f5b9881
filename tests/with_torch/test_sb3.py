"""DummyVecEnv is the oracle."""

import threading
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from envs import SPACES, Counter, Sampler, action_for, counters, push_right
from gymnasium import spaces
from model import walk
from model_fronts import Front, Row
from rolling import TakingTurns
from stable_baselines3 import A2C, DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, load_results
from support import assert_same, check_defaults, check_documented, run_script

import shmvec
from shmvec.integrations.sb3 import ShmVecEnv

CLASSES = [partial(ShmVecEnv, num_workers=2), vec_env.DummyVecEnv]
IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


class Task(Sampler):
    def __init__(self, space):
        super().__init__(space)
        self.action_space = spaces.Discrete(3)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * action, *rest


TASKS = {
    "vector": ("CartPole-v1", "MlpPolicy"),
    "image": (partial(Task, IMAGE), "CnnPolicy"),
    "dict": (partial(Task, spaces.Dict(camera=IMAGE, arm=SPACES["vector"])), "MultiInputPolicy"),
}
ALGORITHMS = {
    "PPO": partial(PPO, n_steps=16, batch_size=24, n_epochs=2),
    "A2C": A2C,
    "DQN": partial(DQN, learning_starts=24, buffer_size=300, batch_size=8),
}


def check_same_weights(algorithm, policy, env, steps=96):
    weights = []
    for cls in CLASSES:
        with closing(make_vec_env(env, 3, seed=0, vec_env_cls=cls)) as envs:
            model = algorithm(policy, envs, seed=0, device="cpu")
            start = torch.nn.utils.parameters_to_vector(model.policy.parameters()).clone()
            model.learn(steps)
            weights.append(torch.nn.utils.parameters_to_vector(model.policy.parameters()))
    assert torch.equal(*weights) and not torch.equal(weights[1], start)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_same_weights(algorithm, task):
    env, policy = TASKS[task]
    check_same_weights(ALGORITHMS[algorithm], policy, env)


@pytest.mark.parametrize("images", [False, True])
def test_same_weights_with_sac_and_her(images):
    sac = partial(
        SAC, replay_buffer_class=HerReplayBuffer, learning_starts=30, buffer_size=300, batch_size=8
    )
    env = partial(BitFlippingEnv, 4, continuous=True, max_steps=4, image_obs_space=images)
    check_same_weights(sac, "MultiInputPolicy", env, steps=60)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda envs: envs,
        vec_env.VecNormalize,
        partial(vec_env.VecFrameStack, n_stack=3),
        vec_env.VecMonitor,
    ],
)
def test_same_results(wrap):
    runs = []
    space = spaces.Dict(depth=spaces.Box(0, 1, (20, 20)), arm=SPACES["vector"])
    for cls in CLASSES:
        with closing(wrap(cls([partial(Task, space)] * 3))) as envs:
            envs.seed(1)
            envs.set_options([{"level": 2}, {}, {}])
            runs.append([envs.reset(), list(envs.unwrapped.reset_infos)])
            for step in range(20):
                runs[-1] += [envs.step(np.arange(3) * step % 3), list(envs.unwrapped.reset_infos)]
                for info in runs[-1][-2][3]:
                    info.get("episode", {}).pop("t", None)
            runs[-1] += [envs.reset(), list(envs.unwrapped.reset_infos)]
    assert_same(*runs)


def test_attributes_and_methods(context):
    with closing(ShmVecEnv([Counter, Counter, partial(Counter, length=5)], context)) as envs:
        envs.set_attr("gain", 4, indices=-1)
        assert envs.get_attr("gain") == [1, 1, 4] and envs.get_attr("length", [2, 0, 2]) == [
            5,
            1000,
            5,
        ]
        envs.set_attr("make", threading.Lock)
        assert envs.get_attr("make", 0) == [threading.Lock]
        assert envs.has_attr("np_random") and not envs.has_attr("typo")
        assert envs.env_method("has_wrapper_attr", name="gain", indices=[1]) == [True]
        assert envs.env_is_wrapped(Monitor) == [False] * 3


def test_a_restart_looks_like_a_time_limit():
    with closing(ShmVecEnv(counters(), max_restarts=1)) as envs:
        envs.reset()
        envs.step(np.zeros(4, int))
        observations, _, dones, infos = envs.step(action_for("segfault", 1))
    assert dones.tolist() == [False, True, False, False] and observations[1, 1] == 0
    assert infos[1]["TimeLimit.truncated"] and infos[1]["restarted"]
    assert infos[1]["terminal_observation"][1] == 1


def test_a_restart_after_the_caller_has_started_torch_threads(tmp_path):
    source = """
        import shmvec, torch
        from envs import Counter, action_for
        def work():
            torch.set_num_threads(2)
            return torch.ones(1 << 22).exp().sum()
        class Threaded(Counter):
            def observe(self):
                work()
                return super().observe()
        envs = shmvec.ShmVectorEnv([Threaded], context="fork", max_restarts=1, step_timeout=10)
        envs.reset()
        work()
        print(envs.step(action_for("segfault", 0, 1))[3], envs.step([0])[3], envs.step([0])[1])
    """
    assert run_script(tmp_path, source) == "[ True] [False] [1.]\n"


def test_evaluation_and_video(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    scores = []
    for cls in CLASSES:
        make = partial(make_vec_env, "CartPole-v1", 2, seed=0, vec_env_cls=cls)
        with closing(make()) as envs, closing(make()) as others:
            callback = EvalCallback(others, eval_freq=20, n_eval_episodes=2, verbose=0)
            model = A2C("MlpPolicy", envs, seed=0).learn(50, callback)
            scores.append((callback.last_mean_reward, evaluate_policy(model, others, 4)))
    assert scores[0] == scores[1]
    base = ShmVecEnv([partial(gymnasium.make, "CartPole-v1", render_mode="rgb_array")] * 2)
    with closing(vec_env.VecVideoRecorder(base, str(tmp_path), lambda step: step == 0, 3)) as envs:
        envs.reset()
        for _ in range(5):
            envs.step(np.zeros(2, int))
    assert next(tmp_path.glob("*.mp4")).stat().st_size > 1000


def test_docstrings_and_defaults():
    check_documented(ShmVecEnv)
    check_defaults(ShmVecEnv)


class VecEnvFront(Front):
    steps_some = resets_some = False
    mode = "SameStep"

    def open(self, env_fns, restarts, **options):
        return ShmVecEnv(env_fns, "fork", max_restarts=restarts, **options)

    def reset(self, seeds):
        self.envs._seeds = list(seeds.values())
        return dict(enumerate(self.envs.reset()))

    def step(self, actions, impatient):
        results = zip(*self.envs.step(np.array(list(actions.values()))), strict=True)
        return {
            env: Row(
                info.get("terminal_observation", seen), reward, done, "restarted" in info, seen
            )
            for env, (seen, reward, done, info) in enumerate(results)
        }

    def set_gain(self, gain):
        self.envs.set_attr("gain", gain)

    def gains(self):
        return self.envs.get_attr("gain")


@pytest.mark.parametrize("restarts", [True, False], ids=["restarts", "errors"])
@pytest.mark.parametrize("num_workers", [None, 2, 0])
def test_a_random_walk(num_workers, restarts, request):
    walk(VecEnvFront, request, restarts, num_workers=num_workers)


def test_apply():
    with closing(ShmVecEnv(counters(3), max_restarts=1)) as envs:
        envs.reset()
        assert envs.apply(setattr, "gain", 5, indices=[2, 0], persist=True) == (None, None)
        with pytest.raises(IndexError, match="3"):
            envs.apply(setattr, "gain", 9, indices=[1, 3])
        envs.step(action_for("segfault", 2, 3))
        assert envs.apply(lambda env: env.gain, indices=[2, 1]) == (5, 1)


@pytest.mark.parametrize("fault", ["raise", "exit"])
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_a_monitors_file_survives_a_restart(fault, start_method, tmp_path):
    def make():
        return Monitor(Counter(length=2), str(tmp_path / "0"))

    with closing(ShmVecEnv([make], start_method, max_restarts=1)) as envs:
        for gain in (1, 2):
            envs.apply(lambda env, gain: setattr(env.unwrapped, "gain", gain), gain)
            envs.reset()
            for _ in range(4):
                envs.step(np.zeros(1, int))
            if gain == 1:
                envs.step(action_for(fault, 0, 1))
    assert load_results(str(tmp_path))["r"].tolist() == [3, 3, 6, 6]  # in the order of their times


def test_a_monitor_that_only_the_factory_imports_keeps_its_file(tmp_path):
    source = """
        import shmvec
        from envs import Counter, action_for
        def make():
            from stable_baselines3.common.monitor import Monitor
            return Monitor(Counter(length=2), "0")
        with shmvec.ShmVectorEnv([make], max_restarts=1, autoreset_mode="SameStep") as envs:
            envs.reset()
            for actions in [[0]] * 4 + [action_for("exit", 0, 1)] + [[0]] * 2:
                envs.step(actions)
        assert "stable_baselines3" not in sys.modules
    """
    run_script(tmp_path, source, cwd=tmp_path)
    assert load_results(str(tmp_path))["l"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("num_workers", [None, 2])
def test_an_evaluations_monitors_share_their_file(num_workers, tmp_path):
    def make():
        return Monitor(gymnasium.make("CartPole-v1"), str(tmp_path / "eval"))

    options = {"num_envs": 8, "num_workers": num_workers, "check_seeds": False}
    for seeds in range(5), range(24):  # the second call starts the file anew
        result = shmvec.evaluate(make, push_right, seeds, **options)
        assert sorted(load_results(str(tmp_path))["l"]) == sorted(result.lengths)
    trials, policy = [(0, seed) for seed in range(6)], lambda batch, rows: push_right(batch)
    for rows in 6, 6 + 2:  # but a resumed one adds to it
        shmvec.evaluate_suite({0: make}, policy, trials, out=tmp_path / "out", **options)
        assert len(load_results(str(tmp_path))) == rows


def test_record_video_overwrites_no_video_of_the_same_run(tmp_path):
    def make():
        env = gymnasium.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=2)
        return gymnasium.wrappers.RecordVideo(env, str(tmp_path), lambda episode: True)

    for _ in range(2):
        shmvec.evaluate(make, push_right, range(3), num_envs=3, check_seeds=False)
        videos = sorted(file.stem for file in tmp_path.iterdir() if file.stat().st_size > 100)
        assert videos == [f"rl-video-episode-0{end}" for end in ("", "-2", "-3")]


def test_a_shared_worker_gets_its_warning_only_when_it_renders(caplog):
    options = {"vec_env_cls": ShmVecEnv, "vec_env_kwargs": {"num_workers": 1}}
    with closing(make_vec_env("CartPole-v1", 2, **options)) as envs:  # it sets a render mode
        envs.reset()
        assert not caplog.text
        envs.get_images(), envs.get_images()
    assert caplog.text.count("num_workers=None") == 1


def test_evaluate_refuses_single_lives():
    def make():
        return EpisodicLifeEnv(gymnasium.make("ale_py:ALE/Breakout-v5"))

    with pytest.raises(ValueError, match="EpisodicLifeEnv"):
        shmvec.evaluate(make, push_right, range(48), num_envs=3)


def test_reset_ahead_equals_two_plain_envs_taking_turns():
    env_fn = partial(gymnasium.make, "CartPole-v1")
    ours = ShmVecEnv([env_fn] * 3, reset_ahead=True)
    theirs = vec_env.DummyVecEnv([partial(TakingTurns, env_fn)] * 3)
    with closing(ours), closing(theirs):
        ours.seed(5), theirs.seed(5)
        assert_same(ours.reset(), theirs.reset())
        for _ in range(60):
            assert_same(ours.step(np.ones(3, int)), theirs.step(np.ones(3, int)))
        ours.set_attr("level", 2, indices=1)
        assert ours.get_attr("level", 1) == [2] and ours.stats()["episodes"].min() > 3


def test_under_reset_ahead_a_rows_two_monitors_share_their_file(tmp_path):
    options = {"vec_env_cls": ShmVecEnv, "vec_env_kwargs": {"reset_ahead": True}}
    with make_vec_env("CartPole-v1", 2, monitor_dir=str(tmp_path), **options) as envs:
        envs.reset()
        infos = [info for _ in range(60) for info in envs.step(np.ones(2, int))[3]]
    lengths = [info["episode"]["l"] for info in infos if "episode" in info]
    assert sorted(load_results(str(tmp_path))["l"]) == sorted(lengths) and len(lengths) > 8
    assert sorted(each.name for each in tmp_path.iterdir()) == ["0.monitor.csv", "1.monitor.csv"]
