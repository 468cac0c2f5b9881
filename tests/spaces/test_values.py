"""Values as envs and users really write them, and the corrections to Gymnasium's results."""

import collections
import copy
import threading
from contextlib import closing, suppress
from functools import partial

import numpy as np
import pytest
from envs import SPACES, Colour, Counter, Sampler, Scripted, counters
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from strategies import DISGUISES, scaled
from support import QUICKEST, assert_same, vector

import shmvec

CAMERA = spaces.Dict(cam=spaces.Box(0, 255, (2, 3), np.uint8))
PICTURE = np.arange(6, dtype=np.uint8).reshape(2, 3)


def step_once(env_fns, **options):
    with vector(env_fns, num_workers=2, **options) as envs:
        envs.reset()
        return envs.step([0] * len(env_fns))


def merged(*values):
    return step_once([partial(Scripted, info={"x": value}) for value in values])[4]["x"]


def objects(*values):
    array = np.empty(len(values), object)
    for i, value in enumerate(values):
        array[i] = value
    return array


def test_observations_in_disguise():
    env_fns = [
        partial(Scripted, CAMERA, {"cam": how(PICTURE), "more": 0}) for how in DISGUISES.values()
    ]
    assert_same(step_once(env_fns)[0], {"cam": np.stack([PICTURE] * len(env_fns))})


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            {"observation": {"cam": PICTURE.T}},
            r"observation\['cam'\] has shape \(3, 2\), expected \(2, 3\)",
        ),
        ({"observation": {"cam": PICTURE + 0.9}}, r"observation\['cam'\] holds 0.9"),
        ({"observation": {}}, r"observation\['cam'\] is missing"),
        ({"reward": None}, "reward is None"),
        ({"reward": "1"}, "reward is '1'"),
        ({"reward": [1, 2]}, r"reward has shape \(2,\)"),
        ({"done": None}, "terminated is None"),
        ({"info": [1]}, "info is a list"),
        ({"info": {"a": {"b": threading.Lock()}}}, r"info\['a'\]\['b'\] cannot be pickled"),
    ],
)
def test_bad_results_name_the_env_and_the_leaf(bad, message, mode):
    good = partial(Scripted, CAMERA, observation={"cam": PICTURE}, done=True)
    env_fns = [good, good, partial(good, **bad)]  # one holds a lock, which only fork passes on
    if "pickled" in message and QUICKEST != "fork":
        pytest.skip("without a fork, a factory cannot hold what cannot be pickled")
    with vector(env_fns, autoreset_mode=mode, context=QUICKEST) as envs:
        envs.reset()
        with pytest.raises((ValueError, shmvec.TransportError), match=f"^env 2: {message}"):
            envs.step([0, 0, 0])
        assert envs.reset()[0] in envs.observation_space


def test_rewards_and_flags_of_any_numeric_type():
    pairs = [
        (np.float32(0.5), np.bool_(True)),
        (np.array([2]), np.array([False])),
        (3, 1),
        ([4.0], 0.0),
    ]
    result = step_once([partial(Scripted, reward=reward, done=done) for reward, done in pairs])
    assert_same(result[1:3], (np.array([0.5, 2, 3, 4]), np.array([True, False, True, False])))


@pytest.mark.parametrize(
    ("values", "want"),
    [
        ((0, 2.75), np.array([0, 2.75])),
        ((2.75, 0), np.array([2.75, 0])),
        ((1, 2.0), np.array([1, 2])),
        ((True, 5), np.array([1, 5])),
        ((np.uint8(1), -300), np.array([1, -300])),
        ((np.float32(1), 0.1), np.array([1, 0.1])),
        ((np.float32(1), np.nan), np.float32([1, np.nan])),
        ((np.array([1, 2]), [0.5, 1]), np.array([[1, 2], [0.5, 1]])),
        ((np.array(["a"]), np.array(["abc"])), np.array([["a"], ["abc"]])),
        ((2**60 + 1, 0.5), objects(2**60 + 1, 0.5)),
        ((1, 2**70), objects(1, 2**70)),
        ((1.0, None), objects(1.0, None)),
        ((1, "2"), objects(1, "2")),
        ((np.zeros(2), np.zeros(3)), objects(np.zeros(2), np.zeros(3))),
        ((np.zeros(2), 1.0), objects(np.zeros(2), 1.0)),
        (({"a": 1}, 2), objects({"a": 1}, 2)),
        (("\ud800", (1, [2])), objects("\ud800", (1, [2]))),
    ],
    ids=ascii,
)
def test_infos_are_promoted_and_never_truncated(values, want):
    assert_same(merged(*values), want)


class Restless(Counter):
    """Its info's keys, types and size change on every step."""

    def step(self, action):
        *result, _ = super().step(action)
        kinds = [1, 2.5, "text", np.ones(self.steps * 3000), collections.OrderedDict({3: True})]
        keys = self.np_random.permutation(5)[:3]
        return *result, {f"{self.steps % 7}/{k}": kinds[(k + self.steps) % 5] for k in keys}


def test_infos_that_keep_changing():
    with (
        vector([Restless] * 4, num_workers=2) as envs,
        closing(SyncVectorEnv([Restless] * 4)) as oracle,
    ):
        assert_same(envs.reset(seed=0), oracle.reset(seed=0))
        for _ in range(60):
            assert_same(envs.step([0] * 4), oracle.step([0] * 4))


def test_an_info_that_contains_itself():
    info = {}
    info["a"] = info["b"] = info
    with pytest.raises(shmvec.TransportError, match="nested more than 64"):
        step_once([partial(Scripted, info=info)])


class Thrifty(Counter):
    frame = np.zeros(256, int)

    def observe(self):
        self.frame[:] = self.steps
        return self.frame


def test_final_obs_is_taken_before_the_reset_reuses_it():
    observations, *_, infos = step_once([partial(Thrifty, length=1)], autoreset_mode="same_step")
    assert (observations[0, 0], infos["final_obs"][0][0]) == (0, 1)


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (SPACES["vector"], np.linspace(0, 1, 10).reshape(2, 5)),
        (SPACES["vector"], np.arange(10, dtype=">f4").reshape(2, 5)),
        (SPACES["vector"], np.arange(10, dtype=np.int8).reshape(5, 2).T),
        (SPACES["vector"], [[0.1] * 5, np.ones(5)]),
        (SPACES["discrete"], [1, np.int8(2)]),
        (SPACES["discrete"], np.float32([1, 2])),
        (SPACES["discrete"], np.array([[1], [2]])),
        (SPACES["discrete"], range(2)),
        (spaces.Tuple([SPACES["discrete"]] * 3), np.ones((3, 2), int)),
        (spaces.Dict(a=SPACES["discrete"]), collections.OrderedDict(b=0, a=(1, 2))),
    ],
)
def test_envs_get_the_action_that_sync_gives_them(space, actions):
    env_fns = [partial(Sampler, space)] * 2
    with vector(env_fns) as envs, closing(SyncVectorEnv(env_fns)) as oracle:
        assert_same(envs.reset(seed=0), oracle.reset(seed=0))
        assert_same(envs.step(actions), oracle.step(actions))


class Paired(Counter):
    action_space = spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (3,))]))

    def step(self, action):
        self.actions = [*getattr(self, "actions", []), action]
        return super().step(0)


@pytest.mark.parametrize(
    "actions",
    [
        None,
        {},
        {"a": ([0, 0],)},
        {"a": ([0], np.zeros((2, 3)))},
        {"a": (0, np.zeros((2, 3)))},
        {"a": ([0, 0], np.zeros((3, 3)))},
        {"a": ([0, 0], np.zeros((2, 4)))},
        {"a": ([0, 0], [[0, 0, 0], [0, 0]])},
        {"a": ([0, None], np.zeros((2, 3)))},
        {"a": ("01", np.zeros((2, 3)))},
    ],
    ids=str,
)
def test_bad_actions_step_no_env(actions):
    with vector([Paired] * 2, num_workers=1) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="actions"):
            envs.step(actions)
        assert envs.step(envs.action_space.sample())[1].tolist() == [1, 1]


def test_envs_may_keep_their_actions():
    with vector([Paired]) as envs:
        envs.reset()
        for i in range(3):
            envs.step({"a": ([0], np.full((1, 3), i))})
        assert [action["a"][1][0] for action in envs.get_attr("actions")[0]] == [0, 1, 2]


def test_reset_leaves_no_autoreset_pending():
    with vector(counters(2, length=1)) as envs:
        envs.reset()
        assert envs.step([0, 0])[2].all()
        envs.reset(options={"reset_mask": np.array([True, False])})
        assert envs.step([0, 0])[1].tolist() == [1, 0]


def test_reset_arguments():
    options = {"reset_mask": np.array([False, True]), "level": 3}
    before = copy.deepcopy(options)
    with vector(counters(2)) as envs:
        assert envs.reset(seed=np.int32(5))[0][:, 0].tolist() == [5, 6]
        observations, infos = envs.reset(seed=np.array([8, 9]), options=options)
    assert observations[:, 0].tolist() == [5, 9]
    assert infos["options"]["level"].tolist() == [0, 3]
    assert_same(options, before)


class Shade(Colour):
    pass


def test_a_registered_space_needs_no_pickle(context):
    shmvec.register_space(
        Shade,
        storage=lambda space: spaces.Discrete(9),
        encode=lambda space, value: sum(1 for _ in value),
        decode=lambda space, stored: f"{stored} colours",
    )
    env_fn = lambda: Scripted(Shade(), (c for c in "rg"))  # noqa: E731
    assert step_once([env_fn], context=context)[0] == ("2 colours",)


@pytest.mark.parametrize("field", ["observation", "reward", "done"])
def test_a_masked_result_is_no_zero(field):
    with pytest.raises(ValueError, match="masked"):
        step_once([partial(Scripted, **{field: np.ma.masked})])


def test_a_masked_info_is_no_zero():
    assert np.ma.is_masked(merged(1.0, np.ma.masked)[1])


class Scaling(Scripted):
    def step(self, action):
        return 0, 0.0, False, False, {"x": scaled([2, 4])}


def test_a_dtype_from_outside_numpy_in_an_info_or_an_action():
    with vector([Scaling], num_workers=0) as envs:
        envs.reset()
        with suppress(shmvec.TransportError):
            assert envs.step([0])[4]["x"][0].astype(float).tolist() == [2, 4]
        with pytest.raises((ValueError, shmvec.TransportError)):
            envs.step(scaled([[0, 1]]))


@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Dict(a=spaces.Discrete(2))])
@pytest.mark.parametrize("kind", [TypeError, ValueError])
def test_a_scalar_for_the_whole_batch(space, kind):
    with vector([partial(Sampler, space)], num_workers=0) as envs, pytest.raises(kind):
        envs.step(0)
