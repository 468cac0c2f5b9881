"""adapt, and the one error for an env that needs it."""

import copy
import pickle
import random
import types
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from old_style import (
    Benchmark,
    DeepMinds,
    HalfPorted,
    OldCartPole,
    Robot,
    ThreeQuartersPorted,
    gym_space,
)
from support import assert_same, check_parity, vector

import shmvec
from shmvec import adapt, cli

BOUNDS = spaces.Box(-1, 1, (2,), np.float64)


def robot():
    return adapt(Robot())


def benchmark():
    return adapt(Benchmark(), action_space=BOUNDS)


def test_the_spaces_are_inferred():
    env = robot()
    assert env.action_space == BOUNDS and list(env.observation_space) == ["place", "image", "angle"]
    assert env.observation_space["image"] == spaces.Box(0, 255, (2, 2, 3), np.uint8)
    assert env.reset()[0] in env.observation_space
    assert env.step(env.action_space.sample())[0] in env.observation_space
    assert not hasattr(env.original, "observation_space")


def test_a_given_space_spares_the_reset():
    env = adapt(Robot(), observation_space=(space := robot().observation_space))
    assert env.observation_space is space and not hasattr(env, "timestep")


def test_the_old_gyms_env_equals_gymnasiums():
    env, plain = adapt(OldCartPole()), gymnasium.make("CartPole-v1", max_episode_steps=12)
    assert (env.observation_space, env.action_space) == (
        plain.observation_space,
        plain.action_space,
    )
    ends = set()
    for seed in range(6):
        np.random.seed(0)
        assert_same(env.reset(seed=seed), plain.reset(seed=seed))
        assert np.random.random() == np.random.RandomState(0).random()
        for step in range(12):
            got, want = env.step(action := step * seed % 2), plain.step(action)
            assert_same(got[:4], (*want[:3], want[3] and not want[2]))
            if any(got[2:4]):
                break
        ends.add(got[2:4])
    assert ends == {(True, False), (False, True)}
    check_parity([lambda: adapt(OldCartPole())] * 2, steps=30)


@pytest.mark.parametrize("make", [robot, benchmark])
def test_an_episode_follows_from_its_seed(make):
    result = shmvec.evaluate(make, lambda batch: 0 * batch["place"], [3, 4, 3], num_envs=2)
    assert result.returns[0] == 4 * np.random.default_rng(3).random() == result.returns[2]
    assert result.returns[1] != result.returns[0]


@pytest.mark.parametrize(
    ("make", "action", "length", "flags"),
    [
        (robot, 1, 4, (False, True)),
        (benchmark, 0, 4, (False, True)),
        (benchmark, 1, 2, (True, False)),
    ],
)
def test_a_horizon_is_a_time_limit(make, action, length, flags):
    env = make()
    env.reset(seed=0)
    got = [env.step(np.full(2, action))[2:4] for _ in range(length)]
    assert got == [(False, False)] * (length - 1) + [flags]


@pytest.mark.parametrize(("discount", "flags"), [(0.0, (True, False)), (1.0, (False, True))])
def test_a_discount_tells_which_end_it_is(discount, flags):
    env = HalfPorted()
    env.step = lambda action: (0, 0, True, {"discount": discount})
    assert adapt(env).step(0)[2:4] == flags


def test_the_envs_own_methods_and_options_are_reached():
    with vector([lambda: gymnasium.wrappers.TimeLimit(robot(), 9)] * 2) as envs:
        envs.set_attr("gain", [2.0, 3.0])
        assert envs.call("describe", "gain") == ("gain 2.0", "gain 3.0")
        assert envs.apply(lambda env: env.unwrapped.describe("is")) == ("is 2.0", "is 3.0")
        assert envs.apply(lambda env: type(env.unwrapped.original)) == (Robot, Robot)
        assert envs.reset(options={"start": [0, 1]})[0]["place"].tolist() == [[0, 1]] * 2
        assert envs.step(np.ones((2, 2)))[1].tolist() == [2, 3]
        with pytest.raises(TypeError, match="goal"):
            envs.reset(options={"goal": 1})


class OldWrapper:
    """As in the old Gym: it passes on reading, but not writing, and nothing that is private."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, **keywords):
        return self.env.reset(**keywords)


def test_attributes_and_keywords_pass_through_the_envs_own_wrappers():
    env = adapt(OldWrapper(OldWrapper(inner := gymnasium.make("Pendulum-v1").unwrapped)))
    env.set_wrapper_attr("g", 0.0)
    assert inner.g == 0
    want = gymnasium.make("Pendulum-v1").reset(seed=1, options={"x_init": 0.1})[0]
    assert_same(env.reset(seed=1, options={"x_init": 0.1})[0], want)
    assert_same(env.get_wrapper_attr("_get_obs")(), want)


def test_spaces_of_its_own_design_and_a_seed_without_effect():
    class Crafted:
        action_space, observation_space = types.SimpleNamespace(n=17), "a box"
        reset, step = HalfPorted.reset, HalfPorted.step

    env = adapt(Crafted())
    assert env.action_space == spaces.Discrete(17) and env.observation_space.shape == ()
    with pytest.warns(UserWarning, match="no effect on the reset of a Crafted"):
        env.reset(seed=0)


def test_it_can_be_copied_and_closed():
    env = robot()
    for other in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        other.close()
        assert other.original.closed and not env.closed


def test_results_that_are_already_new_pass_through():
    env, plain = adapt(gymnasium.make("CartPole-v1")), gymnasium.make("CartPole-v1")
    options = {"low": 0, "high": 0.01}
    assert_same(env.reset(seed=1, options=options), plain.reset(seed=1, options=options))
    assert_same(env.step(1), plain.step(1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(adapt, Robot), "needs an env"),
        (partial(adapt, Benchmark()), "action_space="),
        (partial(adapt, Robot(), action_space=gym_space("Graph")), "Graph, which is no known"),
        (partial(adapt, DeepMinds()), "Shimmy"),
    ],
)
def test_what_cannot_be_adapted(make, message):
    with pytest.raises(TypeError, match=message):
        make()


FRONTS = {
    "vector": lambda make: vector([make]),
    "in the caller": lambda make: vector([make], num_workers=0),
    "pool": lambda make: shmvec.AsyncPool([make]),
    "manager": lambda make: shmvec.EnvManager([make]).launch(),
    "evaluate": lambda make: shmvec.evaluate(make, lambda batch: batch, [0]),
}


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("make", [Robot, Benchmark, OldCartPole, HalfPorted, DeepMinds])
def test_a_factory_of_such_an_env_is_told_the_remedy(make, front):
    with pytest.raises(TypeError, match="Shimmy" if make is DeepMinds else r"shmvec\.adapt\(env\)"):
        FRONTS[front](make)


def test_so_is_one_whose_step_shows_it():
    with pytest.raises(ValueError, match=r"not 4 values.*shmvec\.adapt"):
        FRONTS["evaluate"](ThreeQuartersPorted)
    with vector([ThreeQuartersPorted]) as envs, pytest.raises(ValueError, match=r"shmvec\.adapt"):
        envs.reset(), envs.step([0])


@pytest.mark.parametrize("command", ["check", "bench"])
def test_and_so_is_a_command(command, capsys):
    assert cli.main([command, "old_style:Robot"]) == 2
    assert "shmvec.adapt(env)" in (error := capsys.readouterr().err) and error.count("\n") == 1


class Base:
    def seed(self, seed=None):
        """The old Gym's Env has this."""
        return


class Dice(Base):
    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 1, (2,), np.float64)

    def reset(self):
        return np.array([np.random.random(), random.random()])

    def step(self, action):
        return np.array([np.random.random(), random.random()]), 0.0, False, {}


class DiceInSteps(Dice):
    def reset(self):
        return np.zeros(2)


class DiceWithAGenerator(Dice):
    def seed(self, seed=None):
        self.unused = np.random.default_rng(seed)


@pytest.mark.filterwarnings("ignore:the seed has had no effect")
@pytest.mark.parametrize("kind", [Dice, DiceInSteps, DiceWithAGenerator])
def test_a_seed_method_that_misses_the_global_generators(kind):
    env = shmvec.adapt(kind())
    first, other, again = ([env.reset(seed=seed)[0], env.step(0)[0]] for seed in (1, 2, 1))
    assert_same(again, first)
    assert (first[1] != other[1]).all()


def test_an_env_that_seeds_itself_leaves_the_global_generators_alone():
    env = shmvec.adapt(OldCartPole())
    np.random.seed(3), random.seed(3)
    env.reset(seed=0)
    assert np.random.random() == np.random.RandomState(3).random()
    assert random.random() == random.Random(3).random()


def test_render_is_given_its_mode_through_wrappers():
    class Painter(Dice):
        def render(self, mode="human"):
            return {"rgb_array": np.zeros((2, 2, 3), np.uint8), "ansi": "text"}.get(mode)

    class Wrapper(Dice):
        env = Painter()

        def render(self, *arguments, **keywords):
            return self.env.render(*arguments, **keywords)

    with vector([lambda: shmvec.adapt(Wrapper())]) as envs:
        assert envs.render()[0].shape == (2, 2, 3)
        assert envs.call("render", mode="ansi") == envs.call("render", "ansi") == ("text",)


@pytest.mark.parametrize(("discount", "truncated"), [(0.15, False), (0, False), (1.0, True)])
def test_only_a_discount_of_one_is_a_time_limit(discount, truncated):
    class Shop(Dice):
        def step(self, action):
            return np.zeros(2), 0.0, True, {"discount": discount}

    assert shmvec.adapt(Shop()).step(0)[2:4] == (not truncated, truncated)


def test_a_key_that_an_inferred_space_lacks_gets_one_warning():
    class Growing(Dice):
        observation_space = None

        def reset(self):
            return {"arm": {"angle": 0.0}}

        def step(self, action):
            return {"arm": {"angle": 0.0, "force": 1.0}}, 0.0, False, {}

    env = shmvec.adapt(Growing())
    with pytest.warns(UserWarning, match=r"observation\['arm'\]\['force'\]") as caught:
        env.step(0), env.step(0)
    assert len(caught) == 1


def test_an_explicit_time_limit_flag_wins_over_a_discount_of_one():
    class Shop(Dice):
        def step(self, action):
            return np.zeros(2), 0.0, True, {"discount": 1.0, "TimeLimit.truncated": False}

    assert shmvec.adapt(Shop()).step(0)[2:4] == (True, False)


def test_an_env_whose_reset_takes_a_seed_that_only_its_seed_method_uses():
    class HalfWay(Dice):
        def seed(self, seed=None):
            self.generator = np.random.default_rng(seed)

        def reset(self, seed=None):
            return self.generator.random(2)

    assert_same(shmvec.adapt(HalfWay()).reset(seed=4)[0], np.random.default_rng(4).random(2))


def test_an_env_that_seeds_its_reset_but_steps_by_the_global_generators():
    class Drifting(DiceInSteps):
        def seed(self, seed=None):
            self.generator = np.random.default_rng(seed)

    with vector([lambda: shmvec.adapt(Drifting())] * 2) as envs:
        first, again = ((envs.reset(seed=1), envs.step([0, 0]))[1][0] for _ in "ab")
        assert_same(again, first)
        assert (first[0] != first[1]).all()
