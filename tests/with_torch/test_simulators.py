"""Real simulators that keep one world, or one OpenGL context, for each process."""

import os

import pytest
from support import check_snapshots, run_script

import shmvec

pytestmark = pytest.mark.timeout(240)

OSMESA = os.environ | {"MUJOCO_GL": "osmesa", "LP_NUM_THREADS": "2"}

SIMULATORS = """
import gymnasium, numpy as np

class Ball(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self):
        import pybullet
        self.p = pybullet
        pybullet.connect(pybullet.DIRECT)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.p.resetSimulation()
        self.p.setGravity(0, 0, -10)
        shape = self.p.createCollisionShape(self.p.GEOM_SPHERE, 0.1)
        self.ball = self.p.createMultiBody(1, shape, basePosition=self.np_random.random(3))
        return self.place(), {}

    def step(self, action):
        self.p.applyExternalForce(self.ball, -1, [*action, 0], [0, 0, 0], self.p.LINK_FRAME)
        self.p.stepSimulation()
        return self.place(), self.place().sum(), False, False, {}

    def place(self):
        return np.array(self.p.getBasePositionAndOrientation(self.ball)[0])

class Scenes(gymnasium.Env):
    '''The seed chooses the task.'''
    observation_space = gymnasium.spaces.Box(0, 255, (48, 48, 3), np.uint8)
    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    env = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        task = ["Swimmer-v5", "Reacher-v5"][self.np_random.integers(2)]
        self.close()
        self.env = None
        self.env = scene(task)
        self.env.reset(seed=int(self.np_random.integers(1000)))
        return self.env.render(), {}

    def step(self, action):
        self.env.step(action)
        return (frame := self.env.render()), frame.mean(), False, False, {}

    def close(self):
        if self.env:
            self.env.close()

def scene(task):
    camera = {"lookat": np.zeros(3), "distance": 3.0 if task == "Swimmer-v5" else 0.7}
    size = {"width": 48, "height": 48}
    return gymnasium.make(task, render_mode="rgb_array", default_camera_config=camera, **size)

class Filmed(gymnasium.ObservationWrapper):
    def __init__(self, task):
        super().__init__(scene(task))
        self.observation_space, self.cycle = Scenes.observation_space, self

    def observation(self, observation):
        return self.env.render()

    def step(self, action):
        assert action[0] < 1
        return super().step(action)

def policy(observations):
    return np.sin(observations.reshape(len(observations), -1).sum(1, keepdims=True) * [1, 2]) / 2

def play(env, seed, steps=5):
    observations, total = [env.reset(seed=seed)[0]], 0.0
    for _ in range(steps):
        observation, reward, *_ = env.step(policy(observations[-1][None])[0])
        observations.append(observation)
        total += reward
    return np.array(observations), total

gymnasium.register("Ball-v0", Ball, max_episode_steps=5)
gymnasium.register("Scenes-v0", Scenes, max_episode_steps=5)
"""


def run(folder, source, *arguments):
    (folder / "simulators.py").write_text(SIMULATORS)
    return run_script(folder, source, *arguments, env=OSMESA, cwd=folder).splitlines()[-1]


@pytest.mark.parametrize("env_id", ["Ball-v0", "Scenes-v0"])
def test_the_defaults_give_a_plain_loops_data(env_id, tmp_path):
    source = """
        import subprocess, gymnasium, numpy as np, shmvec
        from shmvec.recording import Dataset
        from simulators import play, policy
        name = "simulators:" + sys.argv[1]
        with shmvec.make_vec(name, 6) as envs:
            got = [envs.reset(seed=0)[0]]
            while len(got) < 6:
                got.append(envs.step(policy(got[-1]))[0])
        result = shmvec.evaluate(lambda: gymnasium.make(name), policy, range(6), num_envs=3)
        options = "--episodes 6 --num-envs 6 --seed 0 --policy simulators:policy --layout episodes"
        command = [sys.executable, "-m", "shmvec", "record", name, "data"]
        subprocess.check_call(command + options.split())
        recorded = [each.observations for each in sorted(Dataset("data"), key=lambda each: each.id)]

        with gymnasium.make(name) as env:
            want, returns = map(np.array, zip(*(play(env, seed) for seed in range(6))))
        assert len(set(returns)) == 6 and want.std() > 0
        found = np.stack(got, 1), result.returns, recorded
        print(*map(np.array_equal, found, [want, returns, want]))
    """
    assert run(tmp_path, source, env_id) == "True True True"


@pytest.mark.parametrize("num_workers", [1, None, 0])
@pytest.mark.parametrize("failing", [1, 0])
@pytest.mark.slow(keep=1)
def test_unlike_scenes_keep_their_pixels_through_a_restart(num_workers, failing, tmp_path):
    source = """
        import functools, gc, numpy as np, shmvec
        from simulators import Filmed
        tasks, failing = ["Swimmer-v5", "Reacher-v5"], int(sys.argv[2])
        actions = np.full((4, 2, 2), 0.5)
        actions[1, failing] = 1
        env_fns = [functools.partial(Filmed, task) for task in tasks]
        with shmvec.ShmVectorEnv(env_fns, num_workers=eval(sys.argv[1]), max_restarts=1) as envs:
            frames = [envs.reset(seed=0)[0], *(envs.step(each)[0] for each in actions)]
            frames += [envs.reset(seed=7)[0], envs.step(actions[0])[0]]
            assert envs.stats()["restarts"].sum() == 1
        for index, env_fn in enumerate(env_fns):
            with env_fn() as env:
                want = [env.reset(seed=index)[0], *(env.step(actions[0, 0])[0] for _ in actions)]
                want += [env.reset(seed=7 + index)[0], env.step(actions[0, 0])[0]]
            del env
            gc.collect()
            same = [np.array_equal(a[index], b) for a, b in zip(frames, want)]
            assert all(same[:2] + same[5:] if index == failing else same), (index, same)
        print(np.array(frames).std(axis=(2, 3, 4)).min() > 1)
    """
    assert run(tmp_path, source, num_workers, failing) == "True"


def test_no_advice_on_opengl_that_was_only_imported(tmp_path):
    source = """
        import mujoco, pytest, shmvec
        from envs import Counter, action_for
        with shmvec.ShmVectorEnv([Counter], step_timeout=0.3, context="fork") as envs:
            envs.reset()
            with pytest.raises(shmvec.EnvTimeoutError) as caught:
                envs.step(action_for("block in C", 0, 1))
        print("OpenGL" in str(caught.value))
    """
    assert run(tmp_path, source) == "False"


@pytest.mark.slow
def test_check_and_bench_say_that_pybullet_needs_a_process_of_its_own(tmp_path):
    source = """
        import subprocess
        for command in ("check", "bench --num-envs 3 --seconds 3"):
            words = [sys.executable, "-m", "shmvec", *command.split(), "simulators:Ball-v0"]
            out = subprocess.check_output(words, text=True)
            assert "needs a process of its own" in out, out
        print(out.splitlines()[-1])
    """
    assert run(tmp_path, source) == 'shmvec.make_vec("simulators:Ball-v0", num_envs=3)'


@pytest.mark.slow
def test_gymnasiums_jax_envs_are_independent(tmp_path):
    source = """
        import numpy as np, shmvec
        for name in ("phys2d/CartPole-v1", "tabular/CliffWalking-v0"):
            runs = []
            for num_workers in (None, 1):
                with shmvec.make_vec(name, 2, vector_kwargs={"num_workers": num_workers}) as envs:
                    envs.action_space.seed(0), envs.reset(seed=0)
                    runs.append([envs.step(envs.action_space.sample())[0] for _ in range(20)])
            assert np.array_equal(*runs)
        print(True)
    """
    assert run(tmp_path, source) == "True"


def test_a_suite_with_cameras_after_the_script_has_rendered(tmp_path):
    source = """
        import gymnasium, numpy as np, pytest, shmvec
        def make():
            return gymnasium.make("Reacher-v5", render_mode="rgb_array", width=32, height=32)
        def run(**options):
            policy = lambda images, rows: np.zeros((len(rows), 2))
            options |= {"observe": lambda env, _: env.render(), "check_seeds": False}
            return shmvec.evaluate_suite({0: make}, policy, [(0, 0)], max_steps=2, **options)
        if __name__ == "__main__":
            (env := make()).reset(), env.render(), env.close()
            with pytest.raises(RuntimeError, match="forkserver"):
                run()
            print(run(context="forkserver").lengths)
    """
    assert run_script(tmp_path, source, env=os.environ | {"MUJOCO_GL": "osmesa"}) == "[2]\n"


USES = {
    "JAX": """
        import jax
        def use():
            return jax.jit(lambda x: x @ x)(jax.numpy.ones((500, 500))).block_until_ready()
    """,
    "OpenGL": """
        import os
        os.environ["MUJOCO_GL"] = "osmesa"
        def use():
            env = gymnasium.make("Hopper-v5", render_mode="rgb_array", width=32, height=32)
            env.reset(), env.render(), kept.append(env)
    """,
}


@pytest.mark.parametrize("has_a_thread", [False, True])
@pytest.mark.parametrize("library", USES)
def test_a_library_that_the_fork_has_broken_is_an_error(library, has_a_thread, tmp_path):
    source = f"""
        import threading, time, gymnasium, pytest, shmvec
        from envs import Counter
        {USES[library]}
        class User(Counter):
            def reset(self, **keywords):
                if {has_a_thread}:
                    threading.Thread(target=time.sleep, args=[99], daemon=True).start()
                use()
        kept, shmvec.engine.watchdog.STUCK_SECONDS = [], 1
        use()
        with shmvec.ShmVectorEnv([User]) as envs, pytest.raises(shmvec.EnvTimeoutError) as caught:
            envs.reset()
        print(caught.value)
    """
    out = run_script(tmp_path, source)
    assert f"had {library} and" in out and 'context="forkserver"' in out


def test_a_snapshot_copies_a_physics_world_and_refuses_an_opengl_context(tmp_path):
    source = """
        import gymnasium, numpy as np, pytest, shmvec, simulators
        with shmvec.ShmVectorEnv([simulators.Ball] * 2) as envs:
            envs.reset(seed=0)
            snapshot, push = envs.snapshot(0), np.ones((2, 2))
            want = [envs.step(push)[0][0] for _ in range(9)]
            envs.restore(snapshot)
            assert np.array_equal([envs.step(push)[0][1] for _ in range(9)], want)
        with shmvec.make_vec("InvertedPendulum-v5", render_mode="rgb_array") as envs:
            envs.reset(seed=0)
            frame = envs.render()
            with pytest.raises(shmvec.SnapshotError, match="its OpenGL context.*set_state"):
                envs.snapshot(0)
            print(np.array_equal(frame, envs.render()))
    """
    assert run(tmp_path, source) == "True"


def test_copies_keep_each_others_checkpoints_pictures_and_videos(tmp_path):
    source = """
        import os, cv2, gymnasium, numpy as np, pytest, shmvec, torch
        def make():
            env = gymnasium.make("InvertedPendulum-v5", render_mode="rgb_array")
            return gymnasium.wrappers.RecordVideo(env, "videos", lambda episode: episode > 0)
        def film(env):
            env.reset(), env.step(np.zeros(1)), env.stop_recording()
        saves = {
            "best.pt": lambda env: torch.save(shmvec.env_index(), "best.pt"),
            "last.png": lambda env: cv2.imwrite("last.png", np.uint8([[shmvec.env_index()]])),
        }
        with shmvec.ShmVectorEnv([make] * 3) as envs:
            envs.reset()
            envs.restore(envs.snapshot(0), [1, 2])
            for name, save in saves.items():
                envs.apply(save, indices=1)
                for row in 0, 2:
                    with pytest.raises(shmvec.SnapshotError, match=f"may not change .*{name}"):
                        envs.apply(save, indices=row)
            envs.apply(film)
        videos = [cv2.VideoCapture(f"videos/{each}") for each in os.listdir("videos")]
        frames = [each.get(cv2.CAP_PROP_FRAME_COUNT) for each in videos]
        print(torch.load("best.pt"), cv2.imread("last.png").max(), frames)
    """
    assert run(tmp_path, source) == "1 1 [2.0, 2.0, 2.0]"


def crafter_as_it_is():
    os.environ["NUMBA_DISABLE_JIT"] = "1"  # compiling would take longer than the test
    import crafter

    return shmvec.adapt(crafter.Env(area=(32, 32), seed=1))


def test_snapshots_of_crafter():
    """Crafter picks from sets of creatures, which shows in its frames after some hundred steps."""
    check_snapshots(crafter_as_it_is, steps=1000)
