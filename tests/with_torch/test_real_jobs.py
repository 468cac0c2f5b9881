"""Whole jobs, with the libraries that they use."""

import os
import signal

import moviepy
import pytest
from support import run_script, start_script

pytestmark = pytest.mark.timeout(240)


def frames_in(video):
    with moviepy.VideoFileClip(video) as clip:
        return len(list(clip.iter_frames()))


def test_every_env_of_a_worker_finishes_its_video(tmp_path):
    source = """
        import functools, time, gymnasium, numpy as np, shmvec
        from envs import Counter
        class Filmed(Counter):
            metadata, render_mode = {"render_fps": 10, "render_modes": ["rgb_array"]}, "rgb_array"
            def render(self):
                return np.random.randint(0, 255, (64, 64, 3), np.uint8)
            def close(self):
                time.sleep(1.5)  # together they take more than 5 s
        def make(index):
            return gymnasium.wrappers.RecordVideo(Filmed(), f"{sys.argv[1]}/{index}")
        env_fns = [functools.partial(make, index) for index in range(4)]
        with shmvec.ShmVectorEnv(env_fns, num_workers=1, context="fork") as envs:
            envs.reset()
            for _ in range(19):
                envs.step([0] * 4)
    """
    run_script(tmp_path, source, tmp_path)
    counts = [frames_in(video) for video in tmp_path.glob("*/*.mp4")]
    assert len(counts) == 4 and min(counts) >= 19


@pytest.mark.parametrize("threads", [None, "2"])
def test_workers_use_openmp_after_the_caller_has(threads, tmp_path):
    source = """
        import torch
        from envs import Counter
        from shmvec.integrations.sb3 import ShmVecEnv
        def work():
            torch.set_num_threads(2)
            return (torch.ones(500, 500) @ torch.ones(500, 500)).exp().isinf().sum().item()
        class Learned(Counter):
            def step(self, action):
                return self.observe(), work(), False, False, {}
        work()
        envs = ShmVecEnv([Learned], "fork", step_timeout=30)
        envs.reset()
        print(envs.step([0])[1], work())
    """
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    environment |= {"OMP_NUM_THREADS": threads} if threads else {}
    assert run_script(tmp_path, source, env=environment) == "[250000.] 250000\n"


def test_sb3_with_monitor_evaluation_checkpoints_and_video(tmp_path):
    source = """
        from stable_baselines3 import PPO
        from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
        from stable_baselines3.common.env_util import make_vec_env
        from stable_baselines3.common.vec_env import VecVideoRecorder
        from shmvec.integrations.sb3 import ShmVecEnv

        def make(n, **options):
            options |= {"vec_env_cls": ShmVecEnv, "vec_env_kwargs": {"num_workers": 2}}
            return make_vec_env("CartPole-v1", n, **options)

        if __name__ == "__main__":
            envs = make(4, monitor_dir="monitor")
            model = PPO("MlpPolicy", envs, n_steps=64, seed=0).learn(256)
            judged = VecVideoRecorder(make(2), "video", lambda step: step == 0, video_length=20)
            callbacks = [CheckpointCallback(64, "saved"), EvalCallback(judged, eval_freq=64)]
            model.learn(512, callbacks)
            judged.close(), envs.close()
            PPO.load("saved/rl_model_512_steps")
    """
    run_script(tmp_path, source, cwd=tmp_path, env=os.environ | {"SDL_VIDEODRIVER": "dummy"})
    assert [len(log.read_text().splitlines()) > 3 for log in tmp_path.glob("monitor/*")] == [
        True
    ] * 4
    assert frames_in(next(tmp_path.glob("video/*.mp4"))) >= 20


PIXELS = """
    import gymnasium, numpy as np, shmvec
    from shmvec.engine import watchdog
    def make():
        env = gymnasium.make("InvertedPendulum-v5", render_mode="rgb_array", width=48, height=48)
        env.reset(seed=0)  # the first frame places the camera
        return gymnasium.wrappers.AddRenderObservation(env)
    def film(envs):
        frames = [envs.reset(seed=0)[0], *(envs.step(np.ones((2, 1)))[0] for _ in range(3))]
        envs.close()
        return np.array(frames)
    if __name__ == "__main__":
        context, order = sys.argv[1:]
        watchdog.STALL_SECONDS = 3
        if order.startswith("caller"):
            held = make()
            held.reset()
            if order == "caller has closed":
                held.close()
        got = film(shmvec.ShmVectorEnv([make] * 2, context=context, reset_timeout=30))
        want = film(gymnasium.vector.AsyncVectorEnv([make] * 2, context="spawn"))
        print(got.std() > 1 and np.array_equal(got, want))
"""
OSMESA = os.environ | {"MUJOCO_GL": "osmesa", "LP_NUM_THREADS": "2"}


@pytest.mark.parametrize(
    ("context", "order"), [("fork", "workers first"), ("forkserver", "caller first")]
)
@pytest.mark.slow(keep=2)
def test_mujoco_renders_offscreen(context, order, tmp_path):
    assert run_script(tmp_path, PIXELS, context, order, env=OSMESA) == "True\n"


@pytest.mark.parametrize("order", ["caller first", "caller has closed"])
@pytest.mark.slow(keep=1)
def test_forking_after_opengl_hangs_and_names_the_remedy(order, tmp_path):
    with start_script(tmp_path, PIXELS, "fork", order, env=OSMESA) as caller:
        assert any("OpenGL" in line and 'context="forkserver"' in line for line in caller.stderr)
        caller.send_signal(signal.SIGINT)
        caller.communicate()
