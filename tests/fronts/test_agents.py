"""PettingZoo's envs give what a plain loop over them gives."""

import copy
import inspect
import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
from agents import ALIKE, PLAIN, UNLIKE, Crowd, Loop, real
from gymnasium import spaces
from gymnasium.vector.utils import iterate
from support import assert_same, check_defaults, check_documented

import shmvec
from shmvec.cli import main
from shmvec.integrations.pettingzoo import AgentVectorEnv, ParallelVectorEnv

MODES = ["NextStep", "SameStep", "Disabled"]
FRONTS = [ParallelVectorEnv, AgentVectorEnv]


def sample(envs):
    if isinstance(envs, AgentVectorEnv):
        return envs.action_space.sample()
    return {agent: envs.action_space(agent).sample() for agent in envs.possible_agents}


def unordered(value):
    """Gymnasium's order of info keys, and the type of a scalar's zero, are beside the point."""
    if isinstance(value, dict):
        return {key: unordered(value[key]) for key in sorted(value, key=repr)}
    if isinstance(value, tuple | list):
        return [unordered(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return unordered(list(value))
    return value


def check_by_agent(make, mode, steps, **options):
    loop, got, want, ends = Loop([make] * 3, mode), [], [], 0

    def note(result, parts):
        assert all(list(part) == loop.agents for part in result)
        got.append((result, envs.present, envs.alive))
        want.append(
            copy.deepcopy(([loop.by_agent()[p] for p in parts], loop.present(), loop.alive()))
        )

    with ParallelVectorEnv([make] * 3, autoreset_mode=mode, **options) as envs:
        for seed, agent in enumerate(loop.agents):
            assert envs.single_observation_space(agent) == loop.first.observation_space(agent)
            assert envs.single_action_space(agent) == loop.first.action_space(agent)
            envs.action_space(agent).seed(seed)
        loop.reset(5)
        note(envs.reset(seed=5), (0, 4))
        for _ in range(steps):
            actions = sample(envs)
            rows = {a: list(iterate(envs.action_space(a), actions[a])) for a in actions}
            loop.step([{agent: rows[agent][i] for agent in rows} for i in range(3)])
            note(envs.step(actions), range(5))
            ends += sum(flags.sum() for part in got[-1][0][2:4] for flags in part.values())
            ended = ~np.any(list(envs.alive.values()), axis=0)
            if mode == "Disabled" and ended.any():
                loop.reset(mask=ended)
                note(envs.reset(options={"reset_mask": ended}), (0, 4))
    assert_same(unordered(got), unordered(want))  # only now: nothing has changed since
    assert ends


def check_by_row(make, mode, steps, **options):
    loop = Loop([make] * 3, mode, black_death=True)
    with AgentVectorEnv([make] * 3, autoreset_mode=mode, **options) as envs:
        assert envs.num_envs == 3 * len(loop.agents)
        envs.action_space.seed(0)
        loop.reset(5)
        got, want = [envs.reset(seed=5)], [loop.by_row()[::4]]
        for _ in range(steps):
            actions = sample(envs)
            loop.step(loop.split_rows(actions))
            got.append(envs.step(actions))
            want.append(copy.deepcopy(loop.by_row()))
            if mode == "Disabled" and (ended := got[-1][2] | got[-1][3]).any():
                loop.reset(mask=ended[:: len(loop.agents)])
                got.append(envs.reset(options={"reset_mask": ended}))
                want.append(copy.deepcopy(loop.by_row()[::4]))
    assert_same(unordered(got), unordered(want))
    assert any(len(result) == 5 and (result[2] | result[3]).any() for result in got)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("workers", [0, 2])
def test_agents_that_come_and_go(mode, workers):
    check_by_agent(Crowd, mode, 60, num_workers=workers)
    check_by_row(partial(Crowd, ALIKE), mode, 60, num_workers=workers)


def test_every_start_method(context):
    check_by_agent(lambda: Crowd(), "SameStep", 10, context=context, num_workers=1)


def test_so_many_agents_that_their_flags_are_views():
    make = partial(Crowd, dict.fromkeys(range(300), PLAIN["x"]), lambda env, _: env.agents.clear())
    check_by_agent(make, "SameStep", 2, num_workers=1)
    check_by_row(make, "SameStep", 3, num_workers=1)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("name", ["simple_spread", "simple_tag", "knights_archers_zombies"])
@pytest.mark.slow(keep=1)
def test_real_envs(name, mode):
    steps = 170 if name.startswith("knights") else 20
    check_by_agent(partial(real, name), mode, steps, num_workers=2)
    if name != "simple_tag":
        check_by_row(partial(real, name), mode, steps, num_workers=2)


def test_large_observations_are_not_copied():
    cast = dict.fromkeys("ab", UNLIKE[7])
    with ParallelVectorEnv([partial(Crowd, cast)] * 2) as envs:
        assert not envs.reset(seed=0)[0]["a"].flags.owndata
    with AgentVectorEnv([partial(Crowd, cast)] * 2) as envs:
        rows = envs.reset(seed=0)[0]
        assert rows.shape == (4, 40, 40) and not rows.base.flags.owndata


def test_an_absent_agents_text_is_none():
    cast = dict.fromkeys("abcdef", (spaces.Text(5), spaces.Discrete(2)))
    with ParallelVectorEnv([partial(Crowd, cast)] * 2) as envs:
        observations, _ = envs.reset(seed=0)
        assert observations["a"] == (None, None)
        for agent, texts in observations.items():
            assert [isinstance(text, str) for text in texts] == envs.present[agent].tolist()
    with pytest.raises(TypeError, match=r"env 0, agent 'a'.*is a Text"):
        AgentVectorEnv([partial(Crowd, cast)])


@pytest.mark.parametrize("front", FRONTS)
def test_reaching_into_wrapped_envs(front):
    with front([partial(real, "simple_spread")] * 2) as envs:
        envs.reset(seed=3)
        plain = real("simple_spread")
        plain.reset(seed=4)
        assert_same(envs.state()[1], plain.state())
        assert envs.get_attr("max_cycles") == (7, 7)
        envs.set_attr("max_cycles", [1, 9])  # it is the innermost env's
        truncations = envs.step(sample(envs))[3]
        ended = truncations["agent_0"] if front is ParallelVectorEnv else truncations[::3]
        assert ended.tolist() == [True, False]
        with pytest.raises(AttributeError, match="nothing"):
            envs.call("nothing")
    with front([partial(Crowd, PLAIN)] * 2) as envs:
        envs.reset(options=[None, {}])
        assert envs.apply(type, indices=1) == (Crowd,)
        assert envs.stats()["resets"].tolist() == [1, 1]
        assert [frame.shape for frame in envs.render()] == [(2, 2, 3)] * 2
    assert envs.closed


def test_gymnasiums_vector_wrappers_work_on_rows():
    envs = AgentVectorEnv([partial(real, "simple_spread")] * 2)
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset(seed=0)
    results = [envs.step(envs.action_space.sample()) for _ in range(7)]
    envs.close()
    np.testing.assert_allclose(results[-1][4]["episode"]["r"], sum(each[1] for each in results))


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("fault", ["raise", "segfault", "block"])
def test_a_restart_truncates_the_live_agents(fault, mode):
    options = {"max_restarts": 1, "step_timeout": 1.5, "autoreset_mode": mode}
    with ParallelVectorEnv([Crowd] * 2, **options) as envs:
        last, *_ = envs.reset(seed=1)
        while not any(envs.present[a][1] > envs.alive[a][1] for a in envs.alive) or not any(
            alive[1] for alive in envs.alive.values()
        ):
            last, *_ = envs.step(sample(envs))
        alive = envs.alive
        envs.set_attr("fault", [None, fault])
        observations, rewards, terminations, truncations, infos = envs.step(sample(envs))
        for agent in envs.possible_agents:
            assert (rewards[agent][1], terminations[agent][1]) == (0, False)
            assert truncations[agent][1] == alive[agent][1]
            assert infos[agent]["restarted"].tolist() == [False, True]
        if mode == "NextStep":
            assert_same(
                {a: row[1] for a, row in envs.present.items()}, {a: alive[a][1] for a in alive}
            )
            assert_same(observations[7][1], last[7][1] * alive[7][1])
            assert_same(observations["abe"][1], last["abe"][1] * alive["abe"][1])
            envs.step(sample(envs))
        assert any(row[1] for row in envs.alive.values())


def test_a_restart_ends_every_row_of_its_env():
    env_fns = [partial(Crowd, PLAIN), partial(Crowd, PLAIN, lambda *_: 1 / 0)]
    with AgentVectorEnv(env_fns, max_restarts=1) as envs:
        before, _ = envs.reset(seed=0)
        after, rewards, terminations, truncations, infos = envs.step(sample(envs))
    assert_same(after[3:], before[3:])
    assert_same(truncations[3:], before[3:].any(axis=1))
    assert (terminations ^ truncations)[3:].all() and not rewards[3:].any()
    assert infos["restarted"].tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _, r: r[1].update(ghost=r[1].popitem()[1]), "a reward for agent 'ghost'"),
        (lambda _, r: r[3].update(ghost=r[3].popitem()[1]), "a truncation for agent 'ghost'"),
        (lambda env, _: env.agents.append("ghost"), "agent 'ghost'"),
        (lambda _, r: r[0].clear(), "no observation for live agent '[xyz]'"),
        (lambda _, r: r[0].update(dict.fromkeys(r[0])), "no observation for live agent '[xyz]'"),
        (lambda _, r: r[0].update(y=[1, 2]), r"'y'.* has shape \(2,\)"),
        (lambda _, r: r[1].update(y="much"), "agent 'y': the reward"),
        (lambda _, r: r[4].update(y=3), "agent 'y': the info"),
    ],
)
def test_a_bad_result_names_the_env_and_the_agent(front, edit, message):
    env_fns = [partial(Crowd, PLAIN), partial(Crowd, PLAIN, edit)]
    with front(env_fns, num_workers=0, max_restarts=9) as envs:  # a restart would hide it
        envs.reset(seed=0)
        with pytest.raises(ValueError, match=f"env 1.*{message}"):
            envs.step(sample(envs))


def add_common(env, result):
    for part, value in zip(result, ["sky", 9.0, not env.agents, False, 0], strict=True):
        part["__all__"] = value
    result[4].update(common={"steps": env.steps}, __all__=2 * env.steps)


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_keys_that_are_no_agents(front, mode):
    with (
        front([partial(Crowd, PLAIN, add_common)], autoreset_mode=mode) as envs,
        front([partial(Crowd, PLAIN)], autoreset_mode=mode) as plain,
    ):
        envs.reset(seed=0), plain.reset(seed=0)
        for steps in itertools.count(1):
            actions = sample(envs)
            *got, infos = envs.step(actions)
            assert_same(got, list(plain.step(actions)[:4]))
            infos = infos.get("final_info", infos)
            assert set(infos["common"]["steps"]) == {steps} and set(infos["__all__"]) == {2 * steps}
            if envs.stats()["episodes"][0]:
                break


def test_an_episode_ends_when_all_agents_are_flagged_but_still_listed():
    def flag_all(env, result):
        env.agents = list(result[0])
        result[2].update(dict.fromkeys(env.agents, True))

    with ParallelVectorEnv([partial(Crowd, PLAIN, flag_all)], num_workers=0) as envs:
        with pytest.raises(gymnasium.error.ResetNeeded):
            envs.step(sample(envs))
        envs.reset(seed=0)
        envs.step(sample(envs))
        assert not np.any(list(envs.alive.values()))
        envs.step(sample(envs))
        assert envs.stats()["resets"] == 2


def test_the_classes_for_one_agent_point_to_those_for_many(capsys):
    for start in (shmvec.ShmVectorEnv, lambda env_fns: shmvec.EnvManager(env_fns).launch()):
        with pytest.raises(TypeError, match="needs ParallelVectorEnv"):
            start([Crowd])
    assert main(["check", "agents:Crowd"]) == 1
    assert "needs ParallelVectorEnv" in capsys.readouterr().out


def turn_based():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.env()


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (turn_based, TypeError, "env 1 is turn-based.*'agent_0'"),
        (partial(gymnasium.make, "CartPole-v1"), TypeError, "env 1 .* not a ParallelEnv"),
        (partial(Crowd, {**PLAIN, "w": PLAIN["x"]}), ValueError, "env 1 has agent 'w'.*no agent"),
        (partial(Crowd, dict.fromkeys("xzy", PLAIN["x"])), ValueError, "env 1 has agent 'z'"),
        (partial(Crowd, dict.fromkeys("xyz", UNLIKE[7])), ValueError, "env 1, agent 'x': obs"),
        (Crowd(), TypeError, r"env_fns\[1\]"),
    ],
)
def test_envs_that_do_not_fit(front, second, error, message):
    with pytest.raises(error, match=message):
        front([partial(Crowd, PLAIN), second], num_workers=1)


def test_rows_need_equal_spaces():
    with pytest.raises(ValueError, match=r"env 0.*'adversary_0'.*'agent_0'"):
        AgentVectorEnv([partial(real, "simple_tag")])


def test_only_live_agents_need_actions():
    with ParallelVectorEnv([partial(Crowd, PLAIN | {7: UNLIKE[7]})] * 2, num_workers=0) as envs:
        envs.reset(seed=0)
        for _ in range(30):
            actions, live = {}, envs.alive
            for agent, batch in sample(envs).items():
                rows = iterate(envs.action_space(agent), batch)
                if live[agent].any():
                    actions[agent] = [
                        a if x else None for a, x in zip(rows, live[agent], strict=True)
                    ]
            if actions:
                steps, missing = envs.state(), next(iter(actions))
                with pytest.raises(ValueError, match="no action for live agent") as caught:
                    envs.step({**actions, missing: None})
                assert f"env {live[missing].argmax()} " in str(caught.value)
                assert repr(missing) in str(caught.value)
                assert_same(envs.state(), steps)
            infos = envs.step(actions)[4]
            for agent, rows in actions.items():
                for env in np.flatnonzero(live[agent]):
                    assert_same(infos[agent]["action"][env], [rows[env]])
        with pytest.raises(ValueError, match="agent 'ghost'"):
            envs.step({**sample(envs), "ghost": [0, 0]})
        with pytest.raises(ValueError, match=r"actions\['x'\] has length 3"):
            envs.step({**sample(envs), "x": [0, 0, 0]})


def test_bad_rows():
    with AgentVectorEnv([partial(Crowd, PLAIN)] * 2, num_workers=0) as envs:
        envs.reset(seed=0)
        with pytest.raises(ValueError, match=r"shape \(2,\), expected \(6,\)"):
            envs.step([0, 0])
        with pytest.raises(ValueError, match="env 1 has no action for agent 'y'"):
            envs.step([0, 0, 0, 0, None, 0])
        with pytest.raises(ValueError, match="env 1, but not agent 'z'"):
            envs.reset(options={"reset_mask": np.arange(6) < 5})


@pytest.mark.parametrize("front", FRONTS)
def test_docstrings_and_defaults(front):
    check_documented(front)
    check_defaults(front)
    assert "num_workers" in inspect.signature(front).parameters


def test_a_turn_based_env_or_a_vector_env_is_named_with_what_to_use():
    from mpe2 import simple_v3

    with pytest.raises(TypeError, match=r"turn-based \(AEC\).*aec_to_parallel"):
        shmvec.ShmVectorEnv([simple_v3.env])
    with pytest.raises(TypeError, match="CartPoleVectorEnv is a vector env already"):
        shmvec.AsyncPool([lambda: gymnasium.make_vec("CartPole-v1", 2)], 1)
