"""robosuite through adapt, and dm_control through Shimmy. Only workers render, as a fork needs."""

from functools import partial

import numpy as np
import pytest
import robosuite
import shimmy
from dm_control import suite
from support import assert_same, check_parity, run_page, vector

import shmvec

pytestmark = pytest.mark.timeout(400)
BLIND = {"has_offscreen_renderer": False, "use_camera_obs": False}


def lift(**options):
    return robosuite.make("Lift", "Panda", horizon=3, **options)


def test_robosuite_gives_what_it_gives_alone():
    actions = np.random.default_rng(0).uniform(-1, 1, (3, 2, 7))
    with vector([lambda: shmvec.adapt(lift(**BLIND))] * 2) as envs:
        first, _ = envs.reset(seed=[5, 6])
        steps = [envs.step(each) for each in actions]
        assert envs.call("_check_success") == (False, False)
        assert envs.apply(lambda env: env.sim.data.time) == pytest.approx([0.15] * 2)
        assert_same(envs.reset(seed=[6, 5])[0]["cube_pos"], first["cube_pos"][::-1])
    assert [step[3].tolist() for step in steps] == [[False] * 2] * 2 + [[True] * 2]
    assert not any(step[2].any() for step in steps)
    plain = lift(**BLIND)
    plain.rng.bit_generator.state = np.random.default_rng(6).bit_generator.state
    want = [plain.reset(), *(plain.step(each[1])[0] for each in actions)]
    for got, row in zip([first, *(step[0] for step in steps)], want, strict=True):
        assert_same({key: got[key][1] for key in got}, dict(row))


def test_robosuite_with_a_camera_passes_the_check_of_the_seeds():
    def policy(observations, rows):
        spreads.append(observations["agentview_image"].std())
        return np.zeros((len(rows), 7))

    spreads, tasks = [], {"lift": lambda: shmvec.adapt(lift(camera_heights=32, camera_widths=32))}
    options = {"success": lambda env: env._check_success(), "num_envs": 2}
    result = shmvec.evaluate_suite(tasks, policy, [("lift", 0), ("lift", 1)], **options)
    assert result.lengths.tolist() == [3, 3] and min(spreads) > 10


def test_each_is_told_its_remedy():
    with pytest.raises(TypeError, match=r"shmvec\.adapt\(env\)"):
        vector([partial(lift, **BLIND)])
    with pytest.raises(TypeError, match="Shimmy"):
        vector([partial(suite.load, "cartpole", "balance")])


def test_dm_control_equals_a_plain_loop():
    def make():
        env = suite.load("cartpole", "swingup", task_kwargs={"time_limit": 0.1})
        return shimmy.DmControlCompatibilityV0(env)

    check_parity([make] * 2, steps=25)


def test_the_manuals_recipes(tmp_path):
    run_page("docs/guides/simulators.md", tmp_path)
