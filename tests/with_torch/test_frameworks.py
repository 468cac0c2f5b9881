"""torch, JAX, TorchRL and Jupyter. Those that start threads run in a process of their own."""

import pytest
from support import run_page, run_script


@pytest.mark.parametrize(
    ("module", "take", "address"),
    [
        ("torch", "torch.from_numpy", "held.data_ptr()"),
        ("torch", "torch.from_dlpack", "held.data_ptr()"),
        ("jax", "jax.device_put", "held.unsafe_buffer_pointer()"),
    ],
)
def test_a_batch_is_taken_without_a_copy_and_stays_intact(module, take, address, tmp_path):
    source = f"""
        import numpy as np, shmvec
        from envs import SPACES, Sampler
        envs = shmvec.ShmVectorEnv([lambda: Sampler(SPACES["image"])] * 2, context="fork")
        import {module}
        batch, _ = envs.reset(seed=0)
        held, expected = {take}(batch), batch.copy()
        assert {address} == batch.ctypes.data and not batch.flags.owndata
        del batch
        for _ in range(20):
            envs.step(envs.action_space.sample())
        envs.close()
        print(np.array_equal(held, expected))
    """
    assert run_script(tmp_path, source) == "True\n"


def test_torchrl_collects_the_same_as_on_sync(tmp_path):
    source = """
        import gymnasium, shmvec, torch
        from torchrl.envs import GymWrapper
        torch.multiprocessing.set_start_method("fork", force=True)  # TorchRL chooses spawn
        rollouts = []
        for cls in (shmvec.ShmVectorEnv, gymnasium.vector.SyncVectorEnv):
            env_fns = [lambda: gymnasium.make("Pendulum-v1", max_episode_steps=9)] * 3
            env = GymWrapper(cls(env_fns, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP))
            env.set_seed(0)
            torch.manual_seed(0)
            rollouts.append(env.rollout(30, break_when_any_done=False))
            env.close()
        print(tuple(rollouts[0].shape), (rollouts[0] == rollouts[1]).all())
    """
    assert run_script(tmp_path, source).splitlines()[-1] == "(3, 30) True"


def test_a_jupyter_kernel_with_an_env_defined_in_a_cell(tmp_path):
    source = '''
        import pathlib
        from jupyter_client.manager import KernelManager
        from support import eventually
        stepping = pathlib.Path("stepping")
        manager = KernelManager(transport="ipc", ip=sys.argv[1])
        manager.start_kernel()
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(30)

        def cell(code):
            reply = client.execute_interactive(code, timeout=30)["content"]
            assert reply["status"] == "ok", reply

        cell("""
        import gymnasium, pathlib, shmvec, time
        class Cell(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(9)
            def reset(self, seed=None, options=None):
                print("in a worker")
                return 0, {}
            def step(self, action):
                if action == 4:
                    pathlib.Path("stepping").touch()
                    while pathlib.Path("stepping").exists():
                        time.sleep(0.01)
                return action, 0, False, False, {}
        """)
        for context in ("fork", "forkserver", "spawn"):
            cell(f"envs = shmvec.ShmVectorEnv([Cell] * 2, context={context!r}); _ = envs.reset()")
            # By default, a kernel drops the requests that come just after a failed one.
            client.execute("envs.step([4, 0])", stop_on_error=False)
            eventually(stepping.exists, 30)  # between cells, a kernel ignores SIGINT
            manager.interrupt_kernel()
            assert client.get_shell_msg(timeout=30)["content"]["ename"] == "KeyboardInterrupt"
            stepping.unlink()
            cell("envs.reset(); print('result', envs.step([1, 0])[0]); envs.close()")
        client.stop_channels()
        manager.shutdown_kernel()
    '''
    out = run_script(tmp_path, source, tmp_path / "kernel", cwd=tmp_path)
    assert out.count("result [1 0]") == 3


def test_importing_shmvec_loads_no_optional_library(tmp_path):
    source = """
        import shmvec, shmvec.cli
        print({"torch", "stable_baselines3", "ray", "ding", "pyarrow", "minari"} & set(sys.modules))
        sys.modules["stable_baselines3"] = None
        try:
            import shmvec.integrations.sb3
        except ImportError as error:
            print(error)
    """
    out = run_script(tmp_path, source)
    assert out.startswith("set()") and "shmvec[sb3]" in out


@pytest.mark.timeout(300)  # it imports three trainers, and spawns workers
def test_the_manual(tmp_path):
    run_page("docs/guides/trainers.md", tmp_path)


def test_a_policy_returns_jax_arrays_for_a_discrete_space(tmp_path):
    source = """
        import gymnasium, jax.numpy as jnp, numpy as np, shmvec
        def results(module, join):
            def policy(observations, rows=None):
                return join(module.asarray(observations) % 3)
            make = lambda: gymnasium.make("FrozenLake-v1")
            with shmvec.ShmVectorEnv([make] * 2) as envs:
                envs.reset(seed=0)
                rollout = envs.rollout(policy, 20)
            lengths = shmvec.evaluate(make, policy, range(4)).lengths
            return rollout.observations.tolist(), rollout.actions.tolist(), lengths.tolist()
        assert results(np, np.asarray) == results(jnp, jnp.asarray) == results(jnp, list)
    """
    run_script(tmp_path, source)
