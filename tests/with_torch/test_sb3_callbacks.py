"""A callback that touches the envs on a step must find them at that step."""

from contextlib import closing
from functools import partial

import pytest
from sb3_learning import ENVS, STEPS, TOTAL, Diary, Late, learn, normalized
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from shmvec.integrations import sb3

pytestmark = [
    pytest.mark.filterwarnings("error:.*slower loop"),
    pytest.mark.usefixtures("one_thread"),
]

LATE = ENVS * (2 * STEPS + 4)  # in the third rollout


def raise_level(envs):
    envs.set_attr("level", 100)


class Curriculum(callbacks.BaseCallback):
    def _on_step(self):
        if self.num_timesteps == LATE:
            self.change()
        return True

    def change(self):
        raise_level(self.training_env)


class Bound(Curriculum):
    def _on_training_start(self):
        self.change = partial(self.model.get_env().set_attr, "level", 100)


def from_locals(seen, _):
    if seen["self"].num_timesteps == LATE:
        raise_level(seen["env"])
    return True


class Hidden(callbacks.BaseCallback):
    """No reading of its code can tell."""

    def _on_step(self):
        if self.num_timesteps >= self.verbose:
            getattr(self.training_env, "".join(["set", "_attr"]))(
                "level", 100 * (self.num_timesteps >= LATE)
            )
        return True


@pytest.mark.parametrize(
    "make_callback",
    [
        Curriculum,
        Bound,
        Hidden,
        lambda: callbacks.ConvertCallback(from_locals),
        lambda: callbacks.EveryNTimesteps(LATE, Curriculum()),
    ],
)
def test_a_callback_that_touches_the_envs_gets_the_original_loop(make_callback, rollouts):
    diary = Diary()
    with pytest.warns(UserWarning, match="envs on a step .set_attr|level") as caught:
        learn(sb3.A2C, sb3.ShmVecEnv, Late, lambda e: e, "MlpPolicy", [make_callback(), diary])
    raised = [bool((step["rewards"] > 50).all()) for step in diary.steps]
    assert raised.index(True) == LATE // ENVS and len(caught) == 1 and not rollouts


def blank(seen, _):
    seen["new_obs"][:, 0] = 0
    return True


def freeze(seen, _):
    seen["env"].training = seen["self"].num_timesteps < LATE
    return True


def ask_entropy(seen, _):
    return len(seen["self"].policy.action_dist.entropy()) == ENVS


@pytest.mark.parametrize("function", [blank, freeze, ask_entropy])
def test_a_callback_that_reaches_into_the_step_gets_the_original_loop(function, rollouts):
    with pytest.warns(UserWarning, match="move that to _on_rollout_end"):
        model = learn(sb3.A2C, sb3.ShmVecEnv, Late, normalized, "MlpPolicy", function)
    assert model.num_timesteps == TOTAL and not rollouts


def test_a_list_of_callbacks_is_read_again_at_each_learn():
    with closing(sb3.ShmVecEnv([Late] * ENVS)) as envs:
        both = callbacks.CallbackList([])
        model = sb3.A2C("MlpPolicy", envs, n_steps=STEPS).learn(1, both)
        both.callbacks.append(Curriculum())
        with pytest.warns(UserWarning, match="Curriculum may touch"):
            model.learn(1, both)


def test_an_unforeseen_touch_raises_and_the_next_learn_is_right():
    with closing(normalized(sb3.ShmVecEnv([Late] * ENVS))) as envs:
        model, diary = sb3.A2C("MlpPolicy", envs, n_steps=STEPS), Diary()
        with pytest.raises(RuntimeError, match=r"level.*8 steps further on"):
            model.learn(TOTAL, [Hidden(LATE), Diary()])
        assert envs.get_attr("level") == [0] * ENVS
        with pytest.warns(UserWarning, match="has touched the envs"):
            model.learn(TOTAL, [Hidden(LATE), diary])
    raised = [bool((step["original"][1] > 50).all()) for step in diary.steps]
    assert raised.index(True) == LATE // ENVS


def test_an_unforeseen_touch_at_a_rollouts_last_step_is_in_time():
    diary = Diary()
    with pytest.warns(UserWarning, match="has touched the envs") as caught:
        callback = [Hidden(2 * ENVS * STEPS), diary]
        learn(sb3.A2C, sb3.ShmVecEnv, Late, normalized, "MlpPolicy", callback)
    raised = [bool((step["original"][1] > 50).all()) for step in diary.steps]
    assert raised.index(True) == LATE // ENVS and len(caught) == 1


def test_evaluating_on_the_training_envs_gets_the_original_loop():
    envs = make_vec_env("CartPole-v1", 2, vec_env_cls=sb3.ShmVecEnv)
    with closing(envs), pytest.warns(UserWarning, match="EvalCallback may touch"):
        sb3.A2C("MlpPolicy", envs).learn(20, callbacks.EvalCallback(envs))


def test_callbacks_that_leave_the_envs_alone_on_a_step_are_fast(rollouts):
    class Harmless(callbacks.BaseCallback):
        def _on_step(self):
            self.logger.record("step", self.n_calls * self.training_env.num_envs)
            return True

        def _on_rollout_end(self):
            counts.append(self.training_env.get_attr("steps"))

    class Evaluating(callbacks.BaseCallback):
        def _on_step(self):
            return self.n_calls % 20 or evaluate_policy(self.model, other, 1, warn=False)

    counts, other = [], Late()
    learn(sb3.A2C, sb3.ShmVecEnv, Late, lambda e: e, "MlpPolicy", [Harmless(), Evaluating()])
    assert counts == [[STEPS * n] * ENVS for n in (1, 2, 3)] and sum(rollouts) == 2 * ENVS * STEPS
