"""The oracle is Stable-Baselines3's own loop, on DummyVecEnv, made to take the same actions."""

import gc
import itertools
import os
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from sb3_learning import (
    BOX,
    ENVS,
    IMAGE,
    ROLLOUTS,
    STEPS,
    TOTAL,
    VECTOR,
    Diary,
    Extractor,
    Late,
    learn,
    normalized,
)
from stable_baselines3.common import callbacks, vec_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.policies import ActorCriticPolicy
from support import assert_same, check_documented, run_script

from shmvec.integrations import sb3
from shmvec.native.choices import choose

pytestmark = [
    pytest.mark.filterwarnings("error:.*slower loop"),
    pytest.mark.usefixtures("one_thread"),
]


class TRPO(sb3.RolloutMixin, sb3_contrib.TRPO):
    pass


def assert_close(got, want, path="result"):
    """Floats may differ by a network's rounding. An episode's "t" is the time."""
    if isinstance(want, dict):
        assert got.keys() == want.keys(), path
        for key in want.keys() - {"t"}:
            assert_close(got[key], want[key], f"{path}[{key!r}]")
    elif isinstance(want, list | tuple):
        for place, pair in enumerate(zip(got, want, strict=True)):
            assert_close(*pair, f"{path}[{place}]")
    else:
        assert type(got) is type(want), path
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), path
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, 1e-4, 1e-4, err_msg=path)
        else:
            assert np.array_equal(got, want), path


def check_same_data(make=Late, wrap=lambda envs: envs, policy="MlpPolicy", cls=None, **settings):
    ours, again, theirs = Diary(), Diary(), Diary()
    model = learn(sb3.A2C, cls or sb3.ShmVecEnv, make, wrap, policy, ours, **settings)
    actions = iter([step["actions"] for step in ours.steps])
    oracle = learn(
        stable_baselines3.A2C,
        cls or vec_env.DummyVecEnv,
        make,
        wrap,
        policy,
        theirs,
        actions,
        **settings,
    )
    assert len(ours.steps) == STEPS * ROLLOUTS
    assert any(info["TimeLimit.truncated"] for each in ours.steps[STEPS:] for info in each["infos"])
    assert_close([ours.steps, ours.rollouts], [theirs.steps, theirs.rollouts])
    learn(sb3.A2C, cls or sb3.ShmVecEnv, make, wrap, policy, again, **settings)
    assert_same(*([buffer for buffer, *_ in each.rollouts] for each in (ours, again)))
    return model, oracle


class Tempered(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent):
        return super()._get_action_dist_from_latent(3 * latent)


ACTIONS = {
    "box": BOX,
    "matrix": spaces.Box(-1, 1, (2, 2), np.float64),
    "scalar": spaces.Box(-1, 1, ()),
    "discrete": spaces.Discrete(3),
    "multi": spaces.MultiDiscrete([2, 4]),
    "binary": spaces.MultiBinary(3),
}


@pytest.mark.parametrize("policy", ["MlpPolicy", Tempered])
@pytest.mark.parametrize("actions", ACTIONS)
def test_every_action_space(actions, policy, rollouts):
    check_same_data(partial(Late, VECTOR, ACTIONS[actions]), policy=policy)
    assert min(rollouts) < ENVS


@pytest.mark.parametrize(
    "settings",
    [
        {"use_sde": True},
        {"use_sde": True, "sde_sample_freq": 5, "policy_kwargs": {"squash_output": True}},
        {
            "policy_kwargs": {
                "features_extractor_class": Extractor,
                "share_features_extractor": False,
            }
        },
    ],
)
def test_other_policies(settings, rollouts):
    check_same_data(**settings)
    assert min(rollouts) < ENVS


def stacked(envs):
    return vec_env.VecFrameStack(envs, 3)


WORLDS = {
    "number": (spaces.Discrete(7), "MlpPolicy", vec_env.VecMonitor),
    "normalized": (VECTOR, "MlpPolicy", lambda envs: stacked(normalized(vec_env.VecMonitor(envs)))),
    "stacked first": (VECTOR, "MlpPolicy", lambda envs: normalized(sb3.VecFrameStack(envs, 2))),
    "image": (IMAGE, "CnnPolicy", stacked),
    "dict": (
        spaces.Dict(camera=IMAGE, arm=VECTOR),
        "MultiInputPolicy",
        lambda envs: stacked(vec_env.VecNormalize(envs, norm_obs_keys=["arm"])),
    ),
}


@pytest.mark.parametrize("world", WORLDS)
def test_observations_and_wrappers(world, rollouts):
    space, policy, wrap = WORLDS[world]
    models = check_same_data(partial(Late, space), wrap, policy)
    assert rollouts
    if normalizers := list(filter(None, (each.get_vec_normalize_env() for each in models))):
        got, want = ([each.ret_rms, each.obs_rms] for each in normalizers)
        if world == "dict":
            got[1], want[1] = got[1]["arm"], want[1]["arm"]
        assert round(got[1].count) == TOTAL + ENVS
        assert_close(*([(s.mean, s.var, s.count) for s in each] for each in (got, want)))


@pytest.mark.parametrize("policy", ["MlpPolicy", Tempered])
@pytest.mark.parametrize("actions", ["box", "discrete", "multi", "binary"])
def test_actions_follow_the_policys_distribution(actions, policy):
    class Still(Late):
        def step(self, action):
            return np.ones(5), 0, False, False, {}

    with closing(
        sb3.ShmVecEnv([partial(Still, VECTOR, ACTIONS[actions])] * 16, num_workers=0)
    ) as envs:
        model = sb3.A2C(policy, envs, n_steps=256, seed=0, policy_kwargs={"log_std_init": -1})
        model.policy.action_net.bias.data = torch.linspace(
            -1, 1, model.policy.action_net.out_features
        )
        model.train = lambda: None
        model.learn(2 * 16 * 256)
    got = model.rollout_buffer.actions[1:].astype(float)
    want = model.policy(torch.ones(50_000, 5))[0].detach().reshape(50_000, -1).numpy()
    for statistic in np.mean, np.std:
        np.testing.assert_allclose(statistic(got, (0, 1)), statistic(want, 0), atol=0.05)
    for first, second in (got[1:], got[:-1]), (got[:, 1:], got[:, :-1]):
        assert abs(np.corrcoef(first[..., 0].ravel(), second[..., 0].ravel())[0, 1]) < 0.06


def test_gsde_keeps_each_envs_noise_for_its_period():
    class Still(Late):
        def step(self, action):
            super().step(action)
            return np.ones(5), 0, False, False, {}

    with closing(sb3.ShmVecEnv([Still] * ENVS)) as envs:
        model = sb3.A2C("MlpPolicy", envs, n_steps=STEPS, use_sde=True, sde_sample_freq=4)
        model.train = lambda: None
        periods = model.learn(TOTAL).rollout_buffer.actions.reshape(3, 4, ENVS, 2)
    assert (periods == periods[:, :1]).all() and len(np.unique(periods)) == 3 * ENVS * 2


def test_a_choice_is_never_a_masked_one():
    logits = np.float32([[-np.inf, 0, -np.inf, 1e4, 1e4]] * 2)
    assert choose(logits, np.array([[0, 0], [1 - 2**-53] * 2]), (3, 2)).tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    "algorithm", [partial(sb3.PPO, batch_size=16), partial(TRPO, batch_size=16)]
)
def test_training_repeats_whatever_the_workers(algorithm, rollouts):
    weights = []
    for workers in None, 2, 0:
        with closing(normalized(sb3.ShmVecEnv([Late] * ENVS, num_workers=workers))) as envs:
            model = algorithm("MlpPolicy", envs, n_steps=STEPS, seed=0)
            start = model.policy.parameters_to_vector()
            weights.append(model.learn(TOTAL).policy.parameters_to_vector().tobytes())
    assert len({*weights, start.tobytes()}) == 2 and min(rollouts) < ENVS


def test_a_saved_model_loads_without_shmvec(tmp_path, rollouts):
    with closing(normalized(make_vec_env("CartPole-v1", 2, vec_env_cls=sb3.ShmVecEnv))) as envs:
        saving = callbacks.CheckpointCallback(20, tmp_path, save_vecnormalize=True)
        model = sb3.PPO("MlpPolicy", envs, n_steps=16, batch_size=32).learn(64, saving)
    source = f"""
        import pickle, sys
        sys.modules["shmvec"] = None
        from stable_baselines3 import PPO
        model = PPO.load({str(tmp_path / "rl_model_40_steps")!r})
        with open({str(tmp_path / "rl_model_vecnormalize_40_steps.pkl")!r}, "rb") as file:
            print(model.num_timesteps, sorted(vars(pickle.load(file).obs_rms)))
    """
    assert run_script(tmp_path, source) == "40 ['count', 'mean', 'var']\n" and rollouts
    assert sb3.PPO.load(tmp_path / "rl_model_40_steps").num_timesteps == 40 < model.num_timesteps


def test_evaluation_the_logger_and_the_progress_bar(tmp_path, rollouts):
    make = partial(make_vec_env, "CartPole-v1", vec_env_cls=sb3.ShmVecEnv)
    with closing(normalized(make(2))) as envs, closing(normalized(make(1))) as other:
        stop = callbacks.StopTrainingOnNoModelImprovement(100)
        evaluating = callbacks.EvalCallback(other, None, stop, 1, 40, tmp_path, tmp_path)
        model = sb3.PPO("MlpPolicy", envs, n_steps=32, n_epochs=1)
        model.set_logger(stable_baselines3.common.logger.configure(str(tmp_path), ["csv"]))
        model.learn(256, evaluating, progress_bar=True).logger.close()
    assert evaluating.evaluations_timesteps == [80, 160, 240] and sum(rollouts) == 192
    assert "rollout/ep_rew_mean" in (tmp_path / "progress.csv").read_text()


def test_stopping_early_and_going_on(tmp_path, rollouts):
    def stop(seen, _):
        return seen["self"].num_timesteps != ENVS * (STEPS + 3)

    envs = make_vec_env(Late, ENVS, vec_env_cls=sb3.ShmVecEnv, monitor_dir=str(tmp_path))
    with pytest.warns(UserWarning, match="Monitor"):
        envs = stacked(vec_env.VecMonitor(envs, str(tmp_path / "outer" / "all")))
    with closing(envs):
        model = sb3.A2C("MlpPolicy", envs, n_steps=STEPS, seed=0).learn(TOTAL, stop)
        assert model.num_timesteps == ENVS * (STEPS + 3) and rollouts
        playing, latest = ~model._last_episode_starts, np.stack(envs.get_attr("buffer"))
        assert_same(model._last_obs[playing, -5:], latest[playing])
        model.learn(TOTAL, reset_num_timesteps=False)
    inner, outer = (sorted(load_results(each)["l"]) for each in (tmp_path, tmp_path / "outer"))
    assert inner == outer


@pytest.mark.parametrize("earlier", [0, 1])  # the first rollout is on the original loop
def test_after_ctrl_c_the_next_learn_resets(earlier):
    with closing(sb3.ShmVecEnv([Late] * ENVS)) as envs:
        model, calls = sb3.A2C("MlpPolicy", envs, n_steps=STEPS), itertools.count()

        def interrupt(*_):
            if model._n_updates == earlier and model.rollout_buffer.pos < 6 and next(calls) == 5:
                raise KeyboardInterrupt

        hook = model.policy.action_net.register_forward_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.learn(TOTAL)
        hook.remove()
        model.learn(1, diary := Diary(), reset_num_timesteps=False)
    assert diary.rollouts[0][0]["episode_starts"][0].all()


@pytest.mark.parametrize("actions", ["box", "discrete", "binary"])
def test_a_diverged_policy_raises_before_any_step(actions):
    with closing(sb3.ShmVecEnv([partial(Late, VECTOR, ACTIONS[actions])] * 2)) as envs:
        model = sb3.A2C("MlpPolicy", envs)
        model.policy.action_net.bias.data[0] = np.nan
        with pytest.raises(ValueError, match="invalid values"):
            model.learn(10)
        assert envs.get_attr("steps") == [0, 0]


def test_a_restart_is_bootstrapped_like_a_time_limit(rollouts):
    class Crashing(Late):
        def step(self, action):
            if self.steps == STEPS + 2:
                os._exit(1)
            return super().step(action)

    with closing(sb3.ShmVecEnv([Crashing, Late], max_restarts=1)) as envs:
        model = sb3.A2C("MlpPolicy", envs, n_steps=STEPS)
        model.train = lambda: None
        model.learn(4 * STEPS, diary := Diary())
    info, (buffer, *_) = diary.steps[STEPS + 2]["infos"][0], diary.rollouts[1]
    value = model.policy.predict_values(torch.tensor(info["terminal_observation"][None])).item()
    assert info["restarted"] and buffer["episode_starts"][3, 0] and rollouts
    assert buffer["rewards"][2, 0] == pytest.approx(model.gamma * value)


def test_a_dropped_model_frees_its_envs():
    model = sb3.A2C("MlpPolicy", normalized(sb3.ShmVecEnv([Late] * 2))).learn(30, Diary())
    pid = model.env.worker_pids[0]
    del model
    gc.collect()
    assert not os.path.exists(f"/proc/{pid}")


@pytest.mark.parametrize("name", ["PPO", "A2C", "RolloutMixin", "AtariWrapper"])
def test_documented(name):
    check_documented(getattr(sb3, name))
