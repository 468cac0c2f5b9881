"""AgentVecEnv gives a plain loop's results, in Stable-Baselines3's form."""

from contextlib import closing
from functools import partial

import numpy as np
import pytest
from agents import PLAIN, Crowd, Loop, real
from stable_baselines3.common.monitor import Monitor
from support import assert_same, check_documented

from shmvec.integrations.sb3 import AgentVecEnv


@pytest.mark.parametrize("make", [partial(Crowd, PLAIN), partial(real, "simple_spread")])
def test_results(make):
    loop, ends = Loop([make] * 2, "SameStep", black_death=True), 0
    with closing(AgentVecEnv([make] * 2, num_workers=1)) as envs:
        assert envs.seed(5) == [5, 5, 5, 6, 6, 6]
        loop.reset(5)
        assert_same(envs.reset(), loop.by_row()[0])
        for actions in np.random.default_rng(0).integers(4, size=(40, 6)):
            loop.step(loop.split_rows(actions))
            observations, rewards, terminations, truncations, want = loop.by_row()
            *got, infos = envs.step(actions)
            assert_same(got, [observations, rewards.astype(np.float32), terminations | truncations])
            assert len({id(info) for info in infos}) == 6
            for row, info in enumerate(infos):
                assert info["TimeLimit.truncated"] == (truncations[row] and not terminations[row])
                assert ("terminal_observation" in info) == got[2][row]
                if got[2][row]:
                    assert_same(info["terminal_observation"], want["final_obs"][row])
                    ends += 1
        assert envs.stats()["steps"].tolist() == [40, 40]
    assert ends


def test_indices_name_rows_and_a_call_runs_once_in_each_env():
    with closing(AgentVecEnv([partial(Crowd, PLAIN)] * 2)) as envs:
        envs.set_options([{"env": row // 3} for row in range(6)])
        envs.reset()
        assert {info.get("options") for info in envs.reset_infos[3:]} - {None} == {"{'env': 1}"}
        envs.set_attr("gain", [], indices=4)
        assert envs.get_attr("gain") == [1, 1, 1, [], [], []]
        assert envs.apply(type, indices=[5]) == (Crowd,)
        draws = envs.env_method("observe", "x", indices=[0, 1])
        assert draws[0] is draws[1]
        assert len(envs.get_images()) == 2 and envs.render().ndim == 3
        assert envs.env_is_wrapped(Monitor) == [False] * 6
        assert envs.has_attr("cast") and not envs.has_attr("nothing")


def test_options_for_any_row_reach_its_env():
    with closing(AgentVecEnv([partial(Crowd, PLAIN)])) as envs:
        envs.set_options([{}, {"level": 1}, {}])
        envs.reset()
        assert {info.get("options") for info in envs.reset_infos} - {None} == {"{'level': 1}"}
        envs.set_options([{"level": 1}, {"level": 2}, {}])
        with pytest.raises(ValueError, match="rows of env 0 have unlike options"):
            envs.reset()


MASKS = np.eye(3, 4, dtype=bool)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (MASKS, MASKS),
        (MASKS.tolist(), MASKS),
        (MASKS.ravel(), MASKS),
        (MASKS[0], MASKS[[0, 0, 0]]),
        ({"z": MASKS[2], "x": MASKS[0]}, [MASKS[0], np.ones(4, bool), MASKS[2]]),
        (MASKS[:2], None),
    ],
)
def test_each_row_gets_its_own_action_mask(given, expected):
    with closing(AgentVecEnv([partial(Crowd, PLAIN)] * 2, num_workers=0)) as envs:
        envs.set_attr("action_masks", lambda: given)
        if expected is None:
            with pytest.raises(ValueError, match=r"env 0: action_masks.. has shape \(2, 4\)"):
                envs.env_method("action_masks")
        else:
            assert_same(envs.env_method("action_masks"), [*expected, *expected])
            assert_same(envs.env_method("action_masks", indices=[5]), [expected[2]])


def test_docstrings():
    check_documented(AgentVecEnv)
