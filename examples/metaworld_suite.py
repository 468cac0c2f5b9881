"""Evaluates Meta-World's scripted experts on its ten tasks, with a camera and chunks of actions.

    pip install "mujoco==3.3.*" scipy imageio && pip install --no-deps "metaworld==3.1.*"
    MUJOCO_GL=osmesa python examples/metaworld_suite.py --out eval --videos failures

The experts read the state and ignore the image. A learned policy would take their place.
"""

import argparse
import warnings
from functools import partial
from typing import Any

import gymnasium
import mujoco
import numpy as np
from metaworld.env_dict import MT10_V3
from metaworld.policies import ENV_POLICY_MAP

import shmvec

CHUNK, MAX_STEPS, PIXELS = 8, 200, 128
HAND_SPEED = 0.01  # metres that an action of 1 moves the hand's target in a step

warnings.filterwarnings("ignore", "Constant.s. may be too high")  # the env clips those actions


class StartFromSeed(gymnasium.Wrapper):
    """Draws the objects and the goal from the seed, which Meta-World's own `reset` ignores."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        env._set_task_called = env.seeded_rand_vec = True
        env._freeze_rand_vec = env._partially_observable = False
        del env.sawyer_observation_space  # the cached space would clip the goal to zero

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.env.np_random = np.random.default_rng(seed)
        result = self.env.reset()
        # Without this call, the first frame would show the previous episode's goal.
        mujoco.mj_forward(self.env.model, self.env.data)
        return result


def make_env(task: str) -> gymnasium.Env:
    camera = {
        "render_mode": "rgb_array",
        "camera_name": "corner",
        "width": PIXELS,
        "height": PIXELS,
    }
    return StartFromSeed(MT10_V3[task](**camera))


def look(env: gymnasium.Env, state: np.ndarray) -> dict[str, np.ndarray]:
    return {"image": env.render(), "state": state}


def plan(task: str, state: np.ndarray) -> np.ndarray:
    """A chunk of the expert's actions. Each assumes that the hand has moved as the last told it."""
    expert, state, actions = ENV_POLICY_MAP[task](), state.copy(), []
    for _ in range(CHUNK):
        actions.append(np.clip(expert.get_action(state.copy()), -1, 1))
        state[:3] += HAND_SPEED * actions[-1][:3]
    return np.array(actions)


def evaluate(episodes: int, tasks: dict[str, Any], **options: Any) -> shmvec.SuiteEvaluation:
    trials = [shmvec.Trial(task, seed) for task in tasks for seed in range(episodes)]

    def policy(observations: dict[str, np.ndarray], rows: shmvec.Rows) -> np.ndarray:
        pairs = zip(rows.trials, observations["state"], strict=True)
        return np.array([plan(trials[trial].task, state) for trial, state in pairs])

    rules = {"max_steps": MAX_STEPS, "success": "success", "chunk": CHUNK, "observe": look}
    return shmvec.evaluate_suite(tasks, policy, trials, **rules | options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=10, help="for each task")
    parser.add_argument("--num-envs", type=int, default=8)
    parser.add_argument("--out")
    parser.add_argument("--videos", choices=["failures", "all"])
    tasks = {task: partial(make_env, task) for task in MT10_V3}
    print(evaluate(tasks=tasks, **vars(parser.parse_args())))
