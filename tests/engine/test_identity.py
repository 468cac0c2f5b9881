"""An env knows its number, and gets the caller's functions and classes as they are now."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from envs import Counter, action_for
from support import run_script, vector

import shmvec


class Numbered(Counter):
    """Holds a file that is named after its number, as an env would hold a port."""

    def __init__(self, folder):
        super().__init__()
        self.number = shmvec.env_index()
        self.port = folder / str(self.number)
        self.port.touch(exist_ok=False)

    def reset(self, **keywords):
        assert shmvec.env_index() == self.number
        return super().reset(**keywords)

    def step(self, action):
        assert shmvec.env_index() == self.number
        observation, _, *rest = super().step(action)
        return observation, self.number, *rest

    def close(self):
        assert shmvec.env_index() == self.number
        self.port.unlink()


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 0}, {"caller_steps": True}], ids=str
)
def test_each_env_has_its_rows_number_after_a_restart_too(options, context, tmp_path):
    env_fns = [partial(Numbered, tmp_path)] * 4
    with vector(env_fns, context=context, max_restarts=1, **options) as envs:
        envs.reset()
        envs.step(action_for("raise", 3, 4))
        envs.reset()
        assert envs.step([0] * 4)[1].tolist() == [0, 1, 2, 3]
        assert envs.apply(lambda env: shmvec.env_index()) == (0, 1, 2, 3)
        with pytest.raises(RuntimeError, match="only works while"):
            shmvec.env_index()
    assert not list(tmp_path.iterdir())


def test_spares_have_numbers_of_their_own(tmp_path):
    with vector([partial(Numbered, tmp_path)] * 2, reset_ahead=True):
        assert sorted(file.name for file in tmp_path.iterdir()) == ["0", "1", "2", "3"]


def test_make_vec_and_a_new_process():
    def note(env):
        env.number = shmvec.env_index()
        return env

    options = {"max_restarts": 1}
    with shmvec.make_vec("CartPole-v1", 3, wrappers=[note], vector_kwargs=options) as envs:
        envs.processes[2].kill()
        assert envs.get_attr("number") == (0, 1, 2)


@pytest.mark.parametrize("num_workers", [None, 2])
def test_in_an_evaluation_it_is_the_env_id_of_the_rows(num_workers, tmp_path):
    def policy(observations, rows):
        played_by.update(zip(rows.trials.tolist(), rows.env_ids.tolist(), strict=True))
        return np.zeros(len(rows), int)

    played_by, tasks = {}, dict.fromkeys("abcde", partial(Numbered, tmp_path))
    trials = [(task, seed) for task in tasks for seed in range(2)]
    options = {"num_envs": 4, "max_steps": 1, "num_workers": num_workers, "check_seeds": False}
    result = shmvec.evaluate_suite(tasks, policy, trials, **options)
    assert dict(enumerate(result.returns.tolist())) == played_by


def on_a_thread(env):
    with ThreadPoolExecutor() as pool:
        return pool.submit(shmvec.env_index).result()


def test_an_envs_own_thread_gets_it_only_where_that_is_clear():
    with vector([Counter] * 3, num_workers=2) as envs:
        assert envs.apply(on_a_thread, indices=2) == (2,)
        with pytest.raises(RuntimeError, match="keep the number"):
            envs.apply(on_a_thread, indices=0)


@pytest.mark.parametrize("num_workers", [None, 0])
def test_an_env_that_holds_a_vector_env(num_workers):
    def inner_and_own(env):
        with vector([Counter], num_workers=num_workers) as inner:
            return *inner.apply(lambda env: shmvec.env_index()), shmvec.env_index()

    with vector([Counter] * 2) as envs:
        assert envs.apply(inner_and_own) == ((0, 0), (0, 1))


def test_a_function_that_is_defined_again_arrives_in_its_new_form(context, tmp_path):
    source = """
        import threading, shmvec
        from envs import Counter
        lock = threading.Lock()
        def shaping(): return helper()
        def helper(): return 1
        def locking(): return lock.locked()
        class Shaped(Counter):
            def use(self, function): return function()
            def reset(self, seed=None, options=None):
                return super().reset()[0], {"got": options["function"]()}
        if __name__ == "__main__":
            with shmvec.ShmVectorEnv([Shaped], context=sys.argv[1]) as envs:
                def helper(): return 2
                assert envs.call("use", shaping) == (2,)
                def shaping(): return 3
                envs.set_attr("functions", {"shaping": shaping})
                assert envs.apply(lambda env: env.functions["shaping"]()) == (3,)
                assert envs.get_attr("functions") == ({"shaping": shaping},)
                assert envs.call("use", shaping) == (3,)
                assert envs.reset(options={"function": shaping})[1]["got"] == 3
                assert sys.argv[1] != "fork" or envs.call("use", locking) == (False,)
    """
    run_script(tmp_path, source, context)


@pytest.mark.posix("fork")
def test_a_redefined_helper_arrives_beside_a_lock_and_under_a_cache(tmp_path):
    source = """
        import functools, threading, shmvec
        from envs import Counter
        lock = threading.Lock()
        @functools.lru_cache
        def scale(): return 1
        def helper(): return 1
        def shaping(env):
            with lock:
                return helper() * scale()
        if __name__ == "__main__":
            with shmvec.ShmVectorEnv([Counter], context="fork") as envs:
                def helper(): return 2
                @functools.lru_cache
                def scale(): return 10
                assert envs.apply(shaping) == (20,)
    """
    run_script(tmp_path, source)


def test_a_default_index_serves_outside_an_env():
    with vector([Counter] * 2) as envs:
        assert envs.apply(lambda env: shmvec.env_index(default=7)) == (0, 1)
    assert shmvec.env_index(default=7) == 7


GRID = """
import gymnasium, numpy as np
from envs import Counter

class Reading:
    def __init__(self, load):
        self.load = load

class Grid(Counter):
    def __init__(self, lines=3):
        super().__init__()
        if "Space3" not in globals() or Reading3.lines != lines:
            reading = type("Reading3", (Reading,), {"__module__": __name__, "lines": lines})
            fields = {"__module__": __name__, "reading": reading, "__eq__": lambda *_: True}
            globals().update(Reading3=reading, Space3=type("Space3", (gymnasium.Space,), fields))
        self.observation_space = Space3()

    def reset(self, **keywords):
        return Reading3(0), super().reset(**keywords)[1]

    def step(self, action):
        return Reading3(self.steps + 1), *super().step(action)[1:]
"""


def test_a_class_that_the_constructor_generates(context, tmp_path):
    source = """
        import shmvec, grid
        from envs import action_for
        if __name__ == "__main__":
            with shmvec.ShmVectorEnv([grid.Grid] * 2, context=sys.argv[1], max_restarts=1) as envs:
                envs.reset()
                envs.step([0, 0])
                readings = envs.step(action_for("exit", 0, 2))[0]
                assert [each.load for each in readings] == [1, 2] and readings[0].lines == 3
                assert type(readings[0]) is envs.single_observation_space.reading is grid.Reading3
                assert isinstance(readings[1], grid.Reading)
                assert envs.apply(lambda env, x: type(x) is grid.Reading3, readings[0])[1]
            result = shmvec.evaluate(grid.Grid, lambda batch: [0] * len(batch), [0], max_steps=2)
            assert result.lengths.tolist() == [2]
            with shmvec.ShmVectorEnv([lambda: grid.Grid(5)], context=sys.argv[1]) as envs:
                assert envs.reset()[0][0].lines == 5
    """
    (tmp_path / "grid.py").write_text(GRID)
    run_script(tmp_path, source, context)
