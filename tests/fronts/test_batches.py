"""Factories that return vector envs. Two SyncVectorEnvs of 3 and 2 envs must equal one of 5."""

import copy
import os
import sys
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from batching import Arena, by_key, check_side_by_side, syncs
from envs import SPACES, UNSIZED_SPACES, Sampler
from gymnasium.vector import SyncVectorEnv
from model_fronts import FAULT_ACTIONS, STEPS, Ledger
from support import QUICKEST, assert_same, eventually, gone, sigkill

import shmvec
from shmvec.system.resources import usable_cpus

ALL_SPACES = SPACES | UNSIZED_SPACES
CARTPOLES = partial(gymnasium.make_vec, "CartPole-v1")
vector = partial(shmvec.ShmVectorEnv, context=QUICKEST)
modes = pytest.mark.parametrize("mode", ["NextStep", "SameStep"])


class Quiet(Sampler):
    def step(self, action):
        *results, info = super().step(action)
        return *results, info | {"action": repr(action)}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("space", ALL_SPACES)
def test_two_batches_equal_one(space, mode):
    make, got, want = partial(Sampler, ALL_SPACES[space]), [], []
    with (
        vector(syncs(make, [3, 2], mode), autoreset_mode=mode) as envs,
        closing(SyncVectorEnv([make] * 5, autoreset_mode=mode)) as oracle,
    ):
        assert envs.num_envs == 5 and envs.observation_space == oracle.observation_space
        for each, results in (envs, got), (oracle, want):
            each.action_space.seed(0)
            results.append(each.reset(seed=3, options={"level": 1}))
            for _ in range(15):
                results.append(step := each.step(each.action_space.sample()))
                if mode == "Disabled" and (ended := step[2] | step[3]).any():
                    results.append(each.reset(options={"reset_mask": ended}))
            results.append(each.reset(seed=[9, None, 2, 5, 6]))
    assert_same(by_key(tuple(got)), by_key(tuple(want)))


@pytest.mark.parametrize("options", [{}, {"num_workers": 0}, {"num_workers": 2}], ids=str)
def test_numpy_cartpole_equals_its_batches_side_by_side(options, context):
    env_fns = [
        partial(CARTPOLES, size) for size in (5, 1, 6000)
    ]  # the last would outgrow a mailbox
    assert check_side_by_side(env_fns, context=context, **options) > 1000


def test_a_batch_may_reuse_its_arrays_and_have_other_dtypes():
    with vector([partial(Arena, 2), partial(Arena, 1)]) as envs:
        envs.reset(seed=10)
        steps = [envs.step(actions) for actions in ([[0], [1], [2]], np.uint8([2, 1, 0]), (1,) * 3)]
        assert [each.shape for each in envs.apply(lambda batch: batch.actions)] == [(2,), (1,)]
        assert envs.valid.tolist() == [False, True, False]
        assert envs.stats()["episodes"].tolist() == [2, 1]
    assert_same(steps[0][:2], (np.float32([[1, 10], [1, 10], [1, 12]]), np.float64([0, 1, 2])))
    assert [step[2].tolist() for step in steps] == [[0, 0, 0], [1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("columns", [2, 4, 11, 17])
def test_transposed_observations_and_infos_beyond_a_tray(columns):
    class Wide(Arena):
        single_observation_space = gymnasium.spaces.Box(0, 999, (columns,))

        def reset(self, **_):
            return np.asfortranarray(want), {"map": np.full((5, 9000), shmvec.env_index())}

    want = np.arange(5 * columns, dtype=np.float32).reshape(5, columns)
    with vector([partial(Wide, 5)] * 2) as envs:
        observations, infos = envs.reset()
    assert_same(observations, np.tile(want, (2, 1)))
    assert infos["map"].sum(1).tolist() == [0] * 5 + [9000] * 5


def test_infos_that_differ_between_batches():
    first = {"n": np.int32([1, 2]), "fps": 30, "names": ["a", "b"], "deep": {"x": np.ones(2)}}
    first |= {"both": np.arange(2), "shape": np.ones((2, 2)), "table": np.arange(3)}
    second = {"n": np.float32([0.5]), "_n": np.array([False]), "both": np.arange(1), "deep": [7]}
    second |= {"shape": np.ones((1, 3))}
    with vector([partial(Arena, 2, first.copy), partial(Arena, 1, second.copy)]) as envs:
        envs.reset()
        infos = envs.step([0] * 3)[4]
    assert infos["n"].tolist() == [1, 2, 0.5] and infos["fps"].tolist() == [30, 30, 0]
    assert infos["names"].tolist() == ["a", "b", None] and infos["both"].tolist() == [0, 1, 0]
    assert infos["deep"].tolist() == [{"x": 1}, {"x": 1}, 7]
    assert [len(each) for each in (*infos["shape"], *infos["table"][:2])] == [2, 2, 3, 3, 3]
    masks = {key: infos[key].tolist() for key in infos if key[0] == "_"}
    assert masks == {key: [True, True, False] for key in ("_n", "_fps", "_names", "_table")}


def test_an_array_of_the_whole_batch_is_not_split_by_chance():
    with vector(
        [partial(Arena, size, partial(dict, wind=np.arange(3))) for size in (3, 2)]
    ) as envs:
        envs.reset()
        assert_same(list(envs.step([0] * 5)[4]["wind"]), [np.arange(3)] * 5)


def test_keys_without_masks_have_that_of_their_dict():
    def make():
        return gymnasium.wrappers.vector.RecordEpisodeStatistics(Arena(3))

    with vector([make] * 2) as envs:
        envs.reset()
        rollout = envs.rollout(lambda _, rows: np.ones(len(rows), int), 7)
        assert list(envs.step([1] * 6)[4]["episode"]) == ["r", "l", "t"]
    assert_same(rollout.infos["episode"]["_r"], rollout.terminations)


def test_transitions_need_a_same_step_batchs_last_observations():
    class Forgetful(Arena):
        autoreset_mode = "SameStep"

    with vector([partial(Forgetful, 2)], autoreset_mode="SameStep") as envs:
        envs.reset()
        with pytest.raises(ValueError, match="last observation is unknown"):
            envs.rollout(lambda _, rows: rows.env_ids, 3).transitions()


def test_no_python_runs_for_each_row():
    def calls(size):
        info = partial(dict, score=np.ones(size))
        with shmvec.ShmVectorEnv([partial(Arena, size, info)] * 2, num_workers=0) as envs:
            envs.reset()
            events, actions = [], np.zeros(2 * size, int)
            sys.setprofile(lambda *event: events.append(event[1]))
            try:
                envs.step(actions)
            finally:
                sys.setprofile(None)
        return len(events)

    assert calls(5000) < calls(50) + 500


def test_calls_work_by_row_and_apply_gets_the_batch():
    make = partial(gymnasium.make, "FrozenLake-v1", render_mode="ansi")
    with vector(syncs(make, [3, 2])) as envs:
        envs.reset(seed=4)
        envs.set_attr("s", [0, 1, 2, 3, 4])
        envs.set_attr("level", 9)
        assert envs.get_attr("s") == (0, 1, 2, 3, 4) and envs.np_random_seed == (4, 5, 6, 7, 8)
        envs.call_async("get_wrapper_attr", "level")
        assert envs.call_wait() == (9,) * 5 and len(set(envs.render())) == 5
        assert envs.apply(lambda batch: (batch.num_envs, shmvec.env_index())) == ((3, 0), (2, 1))
        with pytest.raises(ValueError, match="got 2 values of 's' for 5 envs"):
            envs.set_attr("s", [0, 1])
    with vector([partial(CARTPOLES, 2)] * 2) as envs:
        for call in partial(envs.get_attr, "gravity"), partial(envs.set_attr, "gravity", 1):
            with pytest.raises(AttributeError, match=r"no 'gravity' of their own\. apply"):
                call()
        assert envs.apply(getattr, "gravity", indices=1) == (9.8,)


def test_a_wrapper_around_a_batch_has_its_attributes_for_all_rows():
    with vector([lambda: gymnasium.wrappers.vector.NormalizeReward(Arena(2))] * 2) as envs:
        envs.set_attr("gamma", 0.5)
        assert envs.apply(getattr, "gamma") == (0.5,) * 2 and envs.get_attr("gamma") == (0.5,) * 4
        with pytest.raises(ValueError, match="NormalizeReward has one 'gamma' for all"):
            envs.set_attr("gamma", [1, 2, 3, 4])


def mask_in(options):
    return (options or {}).get("reset_mask", ...)


class Obedient(Arena):
    def reset(self, *, seed=None, options=None):
        self.state[mask_in(options)] = 0
        return self.state, {}


def test_a_mask_is_only_given_to_a_batch_that_reads_it():
    with vector([partial(Arena, 2), partial(Obedient, 2)]) as envs:
        envs.reset()
        envs.step([0] * 4)
        with pytest.raises(ValueError, match=r"rows 0 to 1.*supports_reset_mask"):
            envs.reset(options={"reset_mask": np.array([1, 0, 1, 1], bool)})
        for mask in [0, 0, 0, 1], [1, 1, 0, 1]:
            observations, _ = envs.reset(options={"reset_mask": np.array(mask, bool)})
            assert (observations[:, 0] == 0).tolist() == mask


def test_a_list_of_options_must_be_alike_within_a_batch():
    with vector(syncs(partial(Sampler, SPACES["vector"]), [2, 1])) as envs:
        infos = envs.reset(options=[{"a": 1}, {"a": 1}, None])[1]
        assert infos["options"].tolist() == ["{'a': 1}", "{'a': 1}", "None"]
        with pytest.raises(ValueError, match="rows of env 0 have unlike options"):
            envs.reset(options=[{"a": 1}, None, None])


@pytest.mark.parametrize(
    ("env_fns", "options", "message"),
    [
        (syncs(Ledger, [2], "SameStep"), {}, 'pass autoreset_mode="SameStep"'),
        ([CARTPOLES], {"autoreset_mode": "Disabled"}, 'pass autoreset_mode="NextStep"'),
        (syncs(Ledger, [2]) + syncs(Ledger, [2], "SameStep"), {}, "all batches one autoreset"),
        ([Ledger, *syncs(Ledger, [2])], {}, "env 1 is a batch and env 0 is a single env"),
        ([CARTPOLES] * 2, {"reset_ahead": True}, "a batched env resets its own rows"),
    ],
)
def test_what_cannot_be_joined_is_refused_at_the_start(env_fns, options, message):
    with pytest.raises(ValueError, match=message):
        vector(env_fns, **options)


def test_bad_results_and_actions_are_named():
    with vector([partial(Arena, 2)] * 2) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="actions has length 2, expected 4"):
            envs.step([0, 0])
        envs.apply(setattr, "state", np.zeros((2, 3)), indices=1)
        with pytest.raises(ValueError, match=r"observation has shape \(2, 3\), expected \(2, 2\)"):
            envs.step([0] * 4)


@modes
@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_a_crash_truncates_its_own_batch(fault, mode):
    with vector(syncs(Ledger, [3, 2], mode), autoreset_mode=mode, max_restarts=1) as envs:
        envs.set_attr("gain", [1, 2, 3, 4, 5])
        envs.reset(seed=0)
        last = envs.step([1] * 5)[0]
        seen, rewards, terminated, truncated, infos = envs.step([1] * 4 + [FAULT_ACTIONS[fault]])
        lost = [False] * 3 + [True] * 2
        assert truncated.tolist() == infos["_restarted"].tolist() == (~envs.valid).tolist() == lost
        assert rewards.tolist() == [1, 2, 3, 0, 0] and not terminated.any()
        assert_same(np.stack(infos.get("final_obs", seen)[3:]), last[3:])
        if mode == "NextStep":
            seen = envs.step([0] * 5)[0]
        assert not seen[3:, STEPS].any() and envs.step([1] * 5)[1].tolist() == [1, 2, 3, 4, 5]


def test_a_restarted_batch_must_be_reset_whole():
    with vector(syncs(Ledger, [2, 2]), max_restarts=5) as envs:
        envs.reset()
        sigkill(pid := envs.worker_pids[1])
        eventually(lambda: gone(pid))
        with pytest.raises(ValueError, match="all of its 2 rows must be reset together"):
            envs.reset(options={"reset_mask": np.arange(4) == 3})
        envs.reset()
        assert envs.step([1] * 4)[1].all()


def test_vector_rewards():
    class Pairs(Arena):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, np.outer(rewards, [1, -1]), *rest

    with vector([partial(Pairs, 2), partial(Pairs, 1)], reward_shape=2) as envs:
        envs.reset()
        want = np.float32([[0, 0], [1, -1], [2, -2]])
        assert_same(envs.step([0, 1, 2])[1], want)
        assert_same(envs.rollout(lambda _, rows: rows.env_ids, 1).rewards[0], want)


def rollouts_of(env_fns, mode, totals):
    """Returns the rollouts, and what the policy was told for each env and step."""
    told = {}

    def policy(observations, rows):
        rows.keep(env=rows.env_ids)
        has_luck = rows.infos.get("_luck", np.zeros(len(rows), bool))
        for place, env in enumerate(rows.env_ids):
            luck = has_luck[place] and rows.infos["luck"][place]
            told.setdefault(env, []).append((rows.starts[place], luck))
        return copy.deepcopy(observations)

    with vector(env_fns, autoreset_mode=mode) as envs:
        envs.reset(seed=0)
        return [envs.rollout(policy, 6, total_steps=total) for total in totals], told


@modes
@pytest.mark.parametrize("space", ["vector", "nested", "text"])
def test_rollouts_equal_those_of_single_envs(space, mode):
    make = partial(Quiet, SPACES[space])
    got, want = (
        rollouts_of(each, mode, [None] * 2) for each in (syncs(make, [3, 2], mode), [make] * 5)
    )
    assert got[1] == want[1]
    for ours, theirs in zip(got[0], want[0], strict=True):
        assert_same(by_key(vars(ours)), by_key(vars(theirs)))
        assert_same(ours.transitions(), theirs.transitions())


@modes
def test_rollouts_with_a_total_lose_and_repeat_nothing(mode):
    make = partial(Quiet, SPACES["nested"])
    rollouts, told = rollouts_of(syncs(make, [2] * 3, mode), mode, [2, 10, 4, 8, None])
    wholes, expected = rollouts_of([make] * 6, mode, [None] * 4)
    assert [each.lengths.sum() for each in rollouts] == [2, 10, 4, 8, 36]
    for env in range(6):
        got, want = (
            [r for each in found for r in each.rewards[: each.lengths[env], env]]
            for found in (rollouts, wholes)
        )
        assert got == want[: len(got)] and told[env] == expected[env][: len(got)]


@pytest.mark.parametrize(("sizes", "count"), [([2, 2], 3), ([2, 1], 2)])
@pytest.mark.parametrize("name", ["total_steps", "batch_size"])
def test_a_count_that_would_split_a_batch_is_refused(name, sizes, count):
    with vector(syncs(Ledger, sizes)) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=f"{name} is {count}, but a batched env steps all"):
            envs.rollout(lambda _, rows: rows.steps, 4, **{name: count})
        assert not envs.stats()["steps"].any()


gymnasium.register("Arena-v0", vector_entry_point="batching:Arena")


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        (("Arena-v0", 5, None, {"num_workers": 2}), (3, 2)),
        (("Arena-v0", 5, None, {"num_workers": 2, "caller_steps": True}), (2, 2, 1)),
        (("Arena-v0", 5, None, {"num_workers": 0}), (5,)),
        (("Arena-v0", 1), (1,)),
        (("CartPole-v1", 2 * usable_cpus(), "vector_entry_point"), (2,) * usable_cpus()),
    ],
)
def test_make_vec_splits_the_rows(arguments, sizes):
    with shmvec.make_vec(*arguments) as envs, shmvec.make_vec(envs.spec) as again:
        for each in envs, again:
            assert each.apply(getattr, "num_envs") == sizes and len(each.reset()[0]) == sum(sizes)
        assert len(set(envs.worker_pids)) == len(sizes)
        assert (os.getpid() in envs.worker_pids) == (len(envs.processes) < len(sizes))


def test_what_make_vec_cannot_split():
    with pytest.raises(gymnasium.error.Error, match="FrozenLake-v1 has no vector_entry_point"):
        shmvec.make_vec("FrozenLake-v1", 2, "vector_entry_point")
    with pytest.raises(ValueError, match="wrappers needs single envs"):
        shmvec.make_vec("Arena-v0", 2, wrappers=[gymnasium.wrappers.FlattenObservation])
    with pytest.raises(ValueError, match="every batch would get the same seed"):
        shmvec.make_vec("Arena-v0", 2, vector_kwargs={"num_workers": 2}, seed=1)
