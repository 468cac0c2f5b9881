"""Each compiled wrapper beside its parent, on the same scripted env."""

import copy
import itertools
import pickle
import sys
import types
import warnings
from functools import partial

import cloudpickle
import cv2
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import InvalidBound
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from strategies import DISGUISES, DTYPES, disguised, nested_spaces, shapes
from support import assert_identical

from shmvec import wrappers
from shmvec.native.images import plan_shrinker

many = settings(max_examples=200)
disguises = st.sampled_from(["clean"] * 6 + list(DISGUISES))
dtypes = st.sampled_from(["f4", "f8"] * 6 + DTYPES)
ODD = [0.0, -0.0, 1.0, -1.0, np.nan, np.inf, -np.inf, 1e-42, 1e-200, 1e38, 1e200]
floats = st.one_of(*[st.floats(-20, 20)] * 4, st.sampled_from(ODD))
KINDS = [float] * 4 + [np.float64, np.float32, np.float16, np.array, lambda x: np.array([x])]
INTEGERS = [int] * 4 + [np.int64, np.int32, np.int8, bool]


def quietly(function, *arguments):
    with np.errstate(all="ignore"):
        return function(*arguments)


numbers = st.one_of(
    st.builds(quietly, st.sampled_from(KINDS), floats),
    st.builds(quietly, st.sampled_from(INTEGERS), st.integers(-3, 3)),
    st.sampled_from([100_000, -(2**53) - 1, 2**70]),
)


def values(shape):
    def convert(array, dtype, how):
        return DISGUISES[how](np.asarray(quietly(array.astype, dtype)))

    return st.builds(convert, arrays(float, shape, elements=floats), dtypes, disguises)


def box(shape, dtype="f4"):
    return spaces.Box(-np.inf, np.inf, shape, np.dtype(dtype).type)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class Script(gymnasium.Env):
    """Gives the observations, rewards and flags in turn, and the action as its info."""

    def __init__(self, space, observations, rewards=(1.0,), flags=(False,), actions=None):
        self.observation_space, self.action_space = space, actions or box((2,))
        self.script, self.turn = (observations, rewards, flags), 0

    def reset(self, *, seed=None, options=None):
        return self.step(None)[0], {}

    def step(self, action):
        self.turn += 1
        parts = [part[(self.turn - 1) % len(part)] for part in self.script]
        return *parts, False, {"action": action}


def outcome(function, *arguments):
    """The result or the error, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*arguments)
        except Exception as error:
            result = type(error), str(error)
    return result, sorted({str(warning.message) for warning in caught})


def state(env):
    found = {name: vars(value).copy() for name, value in vars(env).items() if name.endswith("rms")}
    return found, getattr(env, "discounted_reward", None), list(getattr(env, "obs_queue", ()))


def check_equal(name, make, moves, *arguments, **keywords):
    """A move is an action, or a function of the wrapper. Nothing is compared before the end."""
    histories = []
    for module in (wrappers, gymnasium.wrappers):
        env, _ = outcome(partial(getattr(module, name), make(), *arguments, **keywords))
        history = [env]
        if isinstance(env, gymnasium.Env):
            history = [repr(env.observation_space), repr(env.action_space), outcome(env.reset)]
            for move in moves:
                history.append(outcome(move, env) if callable(move) else outcome(env.step, move))
                history.append(state(env))
        histories.append(history)
    assert_identical(*histories)


def freeze(env):
    env.update_running_mean = not env.update_running_mean


def reset(env):
    return env.reset()


def loading(attribute, dtype, count):
    def load(env):
        statistics = getattr(env, attribute)
        statistics.mean = np.asarray(statistics.mean).astype(dtype)
        statistics.var, statistics.count = np.asarray(statistics.var).astype(dtype), count

    return load


def moves(attribute):
    counts = st.sampled_from([0, 7, 1e9, 1e39, np.float64(3.5), np.float32(3.5), np.array(2.0)])
    loads = st.builds(loading, st.just(attribute), st.sampled_from(["f4", "f8"]), counts)
    return st.lists(
        st.one_of(*[st.none()] * 5, st.sampled_from([freeze, reset]), loads), min_size=5
    )


epsilons = st.sampled_from([1e-8] * 4 + [0.3, 1, 0.0, 1e-50, np.float64(1e-4), np.float32(1e-4)])


@many
@given(st.data(), shapes, moves("obs_rms"), epsilons)
def test_normalize_observation(data, shape, moves, epsilon):
    observations = data.draw(st.lists(values(shape), min_size=1, max_size=4))
    check_equal("NormalizeObservation", partial(Script, box(shape), observations), moves, epsilon)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("stored", ["f4", "f8"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_normalize_observation_rounds_alike_over_a_long_run(dtype, stored, frozen):
    observations = list(np.random.default_rng(0).uniform(0, 100, (150, 19)).astype(dtype))
    moves = [None, loading("obs_rms", stored, 2.0001), *[freeze] * frozen, *[None] * 150]
    check_equal("NormalizeObservation", partial(Script, box((19,)), observations), moves)


@many
@given(
    st.lists(numbers, min_size=1, max_size=5),
    st.lists(st.sampled_from([False, False, True, np.True_, np.False_, 0, 1]), min_size=1),
    moves("return_rms"),
    st.sampled_from([0.99, 0.99, 0, 1, 1.5, np.float32(0.9), np.float64(0.9)]),
    epsilons,
)
def test_normalize_reward(rewards, flags, moves, gamma, epsilon):
    make = partial(Script, box(()), [0.0], rewards, flags)
    check_equal("NormalizeReward", make, moves, gamma=gamma, epsilon=epsilon)


def test_normalize_reward_rounds_alike_over_a_long_run():
    rewards = np.random.default_rng(0).normal(1, 5, 1000).tolist()
    make = partial(Script, box(()), [0.0], rewards, [False] * 60 + [True])
    check_equal("NormalizeReward", make, [None] * 1000)


def test_numpy_errors_are_raised_when_asked_for():
    observations = [np.array([value], np.float32) for value in (1, 1e-30, 3e38, 2)]
    with np.errstate(all="raise"):
        check_equal("NormalizeObservation", partial(Script, box((1,)), observations), [None] * 4)


@settings(max_examples=600)
@given(st.lists(numbers, min_size=4, max_size=4), st.none() | numbers, st.none() | numbers)
def test_clip_reward(rewards, low, high):
    check_equal("ClipReward", partial(Script, box(()), [0.0], rewards), [None] * 4, low, high)


@many
@given(st.data(), shapes, st.sampled_from(["f4", "f8", "f2"]))
def test_clip_action(data, shape, dtype):
    limits = st.sampled_from([-np.inf, -2.5, -1, -0.0, 0.0, 0.1, 1, np.inf])
    low, high = np.sort(
        data.draw(arrays(dtype, (2, *shape), elements=limits.map(np.dtype(dtype).type))), 0
    )
    space = box(shape, dtype)
    space.low, space.high = np.asarray(low), np.asarray(high)
    actions = data.draw(st.lists(values(shape) | values((1,)), min_size=3, max_size=3))
    check_equal("ClipAction", partial(Script, box(()), [0.0], actions=space), actions)


def test_spaces_that_change_are_followed():
    def narrow(env):
        env.unwrapped.action_space = spaces.Box(-1, 1, (2,))
        env.unwrapped.observation_space = box((2,), "f8")

    def edit(env):
        env.unwrapped.action_space.high[0] = 0.5

    def make():
        return gymnasium.Wrapper(Script(box((2,)), [np.ones(2, "f4")]))

    action = np.full(2, 3, "f4")
    for name in ("ClipAction", "FlattenObservation"):
        check_equal(name, make, [action, narrow, action, edit, action])


@settings(max_examples=400)
@given(st.data(), shapes)
def test_clip_observation(data, shape):
    low, high = (data.draw(st.one_of(st.none(), numbers, numbers, values(shape))) for _ in "lh")
    value = data.draw(values(shape))
    env, _ = outcome(wrappers.ClipObservation, Script(box(shape), [value]), low, high)
    if isinstance(env, tuple):
        assert env[0] is InvalidBound, env
    else:
        assert_identical(outcome(env.observation, value), outcome(np.clip, value, low, high))


@pytest.mark.parametrize("space", [box((3,)), box((3,), "f8"), image(3), box(())])
@pytest.mark.parametrize("bounds", [(-10, 10), (0.5, None), (None, np.float64(3)), (2, 2)])
def test_clip_observation_stays_in_its_space(space, bounds):
    if space.dtype == np.uint8 and bounds[0] == -10:
        bounds = 0, 10
    env = wrappers.ClipObservation(Script(space, [space.sample() * 20]), *bounds)
    observation = np.asarray(env.reset()[0])
    assert observation in env.observation_space and observation.dtype == env.observation_space.dtype
    assert pickle.loads(pickle.dumps(env)).observation_space == env.observation_space


@pytest.mark.parametrize("bounds", [(None, None), (1, -1), (np.nan, 1), (0, [1, 2]), ("a", 1)])
def test_clip_observation_refuses_bad_bounds(bounds):
    with pytest.raises(InvalidBound, match=r"low|high"):
        wrappers.ClipObservation(Script(box((3,)), []), *bounds)
    with pytest.raises(TypeError, match="Discrete"):
        wrappers.ClipObservation(Script(spaces.Discrete(2), []), 0, 1)


OTHER_SPACES = st.sampled_from(
    [
        spaces.Sequence(box((2,))),
        spaces.Sequence(box((2,)), stack=True),
        spaces.Dict(a=spaces.Graph(box((2,)), None), b=box((2,))),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, -1], [0, 2]]),
        spaces.MultiDiscrete([2, 3], np.int8),
        spaces.Tuple([image(2), spaces.Tuple([spaces.MultiBinary(2), box((1,), "f2")])]),
    ]
)
DAMAGE = [
    lambda value: value,
    lambda value: value,
    lambda value: value + 4,
    lambda value: value * 1.5,
    lambda value: value[1:],
    lambda value: dict(list(value.items())[1:]),
    lambda value: {**value, "more": 1},
    lambda value: np.asarray(value).view(np.ma.MaskedArray),
    int,
    lambda value: None,
]


@st.composite
def scripts(draw):
    space = draw(st.one_of(nested_spaces, nested_spaces, OTHER_SPACES))
    space.seed(draw(st.integers(0, 99)))
    observations = [space.sample() for _ in range(4)]
    for change in (partial(disguised, space, how=draw(disguises)), draw(st.sampled_from(DAMAGE))):
        changed, _ = outcome(change, space.sample())
        observations.append(changed)
    return partial(Script, space, observations)


@many
@given(scripts())
def test_flatten_observation(make):
    check_equal("FlattenObservation", make, [None] * 6)


@many
@given(scripts(), st.integers(0, 4), st.sampled_from(["reset", "zero", "custom"]))
def test_frame_stack(make, size, padding):
    padding = make.args[1][0] if padding == "custom" else padding
    moves = [None, None, reset, *[None] * 8]
    check_equal("FrameStackObservation", make, moves, size, padding_type=padding)


@pytest.mark.parametrize("name", ["FlattenObservation", "FrameStackObservation", "ClipReward"])
def test_a_result_is_not_the_envs_own_array(name):
    reused = np.zeros(3, "f4")
    arguments = {"FrameStackObservation": (1,), "ClipReward": (-1, 1)}.get(name, ())
    env = getattr(wrappers, name)(Script(box((3,)), [reused], [reused]), *arguments)
    assert not np.shares_memory(env.step(None)[name == "ClipReward"], reused)


def frames(shape, how, seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (2, *shape), np.uint8)
    return [DISGUISES[how](frame) for frame in (noise[0], noise[1] // 128 * 255)]


@given(st.integers(1, 30), st.integers(1, 30), st.booleans(), disguises)
def test_grayscale(height, width, keep_dim, how):
    shape = height, width, 3
    more = frames((height, width + 2, 4), "clean")[0]
    observations = [*frames(shape, how), more[:, :width, :3], more[:, :width, 2::-1], more]
    make = partial(Script, image(*shape), observations)
    check_equal("GrayscaleObservation", make, [None] * 4, keep_dim)


def test_grayscale_of_every_colour():
    plane = np.moveaxis(np.indices((1, 256, 256), np.uint8)[:, 0], 0, -1).copy()
    env = Script(image(256, 256, 3), [])
    ours, theirs = wrappers.GrayscaleObservation(env), gymnasium.wrappers.GrayscaleObservation(env)
    for red in range(256):
        plane[..., 0] = red
        expected = theirs.observation(plane)
        assert (ours.observation(plane) == expected).all()
        assert (ours.observation(plane[::-1, ::-1]) == expected[::-1, ::-1]).all()


sizes = st.tuples(st.integers(1, 90), st.integers(1, 90))
channels = st.sampled_from([(), (), (1,), (2,), (3,), (4,), (5,)])


@many
@given(sizes, st.tuples(*[st.floats(0.15, 1.1)] * 2), channels, disguises)
def test_resize(size, factors, channels, how):
    shape = *size, *channels
    target = tuple(max(1, round(n * factor)) for n, factor in zip(size, factors, strict=True))
    make = partial(Script, image(*shape), [*frames(shape, how), *frames((9, 9), "clean")])
    check_equal("ResizeObservation", make, [None] * 3, target)


@many
@given(sizes, st.tuples(*[st.floats(0.25, 1)] * 2), channels)
def test_the_shrinker_needs_no_second_opinion(size, factors, channels):
    """The wrapper drops a shrinker that disagrees with OpenCV, which would hide a fault."""
    shape = size[0], size[1] + 16, *channels
    target = tuple(max(1, round(n * factor)) for n, factor in zip(shape, factors, strict=False))
    if shrinker := plan_shrinker(shape, target):
        for frame in frames(shape, "clean", seed=1):
            expected = cv2.resize(frame, target[::-1], interpolation=cv2.INTER_AREA)
            assert shrinker(frame).tobytes() == expected.tobytes()


NESTED = spaces.Dict(
    a=spaces.Tuple([box((2, 2)), spaces.Discrete(3)]),
    b=spaces.MultiDiscrete([2, 3]),
    c=spaces.MultiBinary(2),
)
USUAL = [
    *(("NormalizeObservation", space, ()) for space in (box((3,)), box((3,), "f8"), image(2, 2))),
    *(("FlattenObservation", space, ()) for space in (box((3,)), NESTED)),
    *(("FrameStackObservation", space, (4,)) for space in (image(8, 8), NESTED)),
    ("NormalizeReward", box((3,)), (0.9,)),
    ("GrayscaleObservation", image(8, 8, 3), (True,)),
    ("ResizeObservation", image(210, 160), ((84, 84),)),
    ("ResizeObservation", image(210, 160, 3), ((84, 84),)),
    ("ClipAction", box((3,)), ()),
    ("ClipReward", box((3,)), (-1, 1)),
    ("ClipObservation", box((3,)), (-1.0, 1.0)),
]


def sampled(space):
    space.seed(0)
    return Script(space, [space.sample() for _ in range(3)], [0.5, 3, np.float64(-2)])


@pytest.mark.parametrize(("name", "space", "arguments"), USUAL)
def test_usual_steps_run_no_python_but_the_wrappers(name, space, arguments):
    """Otherwise the tests above might compare Gymnasium with itself."""
    env = getattr(wrappers, name)(sampled(space), *arguments)
    env.reset()
    called = set()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_name))
    try:
        for dtype in ("f4", "f8", "f4"):
            env.step(np.zeros(2, dtype))
    finally:
        sys.setprofile(None)
    assert called <= {
        "step",
        "observation",
        "action",
        "reward",
        "_resize",
        "<listcomp>",
        "gc_callback",
    }


@pytest.mark.parametrize(("name", "space", "arguments"), USUAL)
def test_copies_and_specs_carry_on_alike(name, space, arguments):
    spec = gymnasium.envs.registration.EnvSpec("Script-v0", partial(sampled, space))
    env = getattr(wrappers, name)(gymnasium.make(spec, disable_env_checker=True), *arguments)
    rebuilt = gymnasium.make(env.spec)
    assert type(rebuilt) is type(env) and rebuilt.spec.additional_wrappers[0].name == name
    assert env.spec.additional_wrappers[0].entry_point == f"shmvec.wrappers:{name}"
    if parent := getattr(gymnasium.wrappers, name, None):
        theirs = parent(env.env, *arguments)
        assert env.spec.additional_wrappers[0].kwargs == theirs.spec.additional_wrappers[0].kwargs
        assert type(outcome(pickle.dumps, env)[0]) is type(outcome(pickle.dumps, theirs)[0])
    env.reset(), rebuilt.reset()
    twins = [rebuilt, copy.deepcopy(env), pickle.loads(cloudpickle.dumps(env))]
    expected = [env.step(np.ones(2)) for _ in range(3)]
    for twin in twins:
        assert_identical([twin.step(np.ones(2)) for _ in range(3)], expected)


def test_statistics_can_be_shared_between_envs():
    results = []
    for module in (wrappers, gymnasium.wrappers):
        pair = [module.NormalizeObservation(sampled(box((3,)))) for _ in "ab"]
        pair[1].obs_rms = pair[0].obs_rms
        results.append([env.step(None) for env in itertools.islice(itertools.cycle(pair), 7)])
    assert_identical(*results)


@pytest.mark.parametrize("method", ["update", "update_from_moments"])
@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(
    ("name", "attribute"), [("NormalizeObservation", "obs_rms"), ("NormalizeReward", "return_rms")]
)
def test_statistics_whose_method_is_replaced(name, attribute, on_class, method, monkeypatch):
    results = []
    for module in (wrappers, gymnasium.wrappers):
        env = getattr(module, name)(sampled(box((3,))))
        statistics = getattr(env, attribute)
        monkeypatch.setattr(type(statistics) if on_class else statistics, method, lambda *_: None)
        results.append([env.step(None) for _ in range(4)] + [statistics.count])
    assert_identical(*results)


@pytest.mark.parametrize("of_parent", [False, True])
@pytest.mark.parametrize(("name", "space", "arguments"), USUAL[:-1])
def test_a_class_that_is_mixed_in_behind_has_its_say(name, space, arguments, of_parent):
    class Mixin(getattr(gymnasium.wrappers, name) if of_parent else gymnasium.Wrapper):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + 1, *rest

        def observation(self, observation):
            return super().observation(observation)[::-1]

    results = []
    for base in (getattr(wrappers, name), getattr(gymnasium.wrappers, name)):
        bases = [Mixin] if issubclass(Mixin, base) else [base, Mixin]
        env = types.new_class("Mixed", tuple(bases))(sampled(space), *arguments)
        results.append([env.reset(), *(env.step(np.ones(2)) for _ in range(3))])
    assert_identical(*results)
