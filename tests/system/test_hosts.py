"""Hosts that lack something, refuse something or set low limits."""

import multiprocessing
import os
import re
import subprocess
import sys

import pytest
from envs import counters, program_pids
from support import gone, run_script, start_script, vector

import shmvec


def job(context=None):
    with vector(counters(), context=context, max_restarts=1) as envs:
        envs.reset(seed=0)
        envs.set_attr("ballast", bytes(100_000))
        envs.processes[0].kill()
        envs.processes[0].join()
        return envs.step([0] * 4)[1].tolist(), [len(b) for b in envs.get_attr("ballast")]


DONE = [0, 1, 1, 1], [100_000] * 4


@pytest.mark.linux("memfd_create")
def test_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert job("fork") == DONE


@pytest.mark.parametrize("refusal", ["prctl EINVAL", "memfd_create ENOSYS", "memfd_create EPERM"])
@pytest.mark.slow(keep=1)
@pytest.mark.linux("seccomp")
def test_a_refused_system_call(refusal, context, tmp_path):
    source = """
    import errno, shmvec
    from envs import action_for, counters, program_pids
    from seccomp import FAIL, intercept
    from support import eventually, gone
    if __name__ == "__main__":
        context, folder, name, code = sys.argv[1:]
        intercept(name, FAIL | getattr(errno, code))
        env_fns = counters(2, folder, programs=True)
        with shmvec.ShmVectorEnv(env_fns, context=context, max_restarts=1) as envs:
            envs.reset()
            first = program_pids(folder)
            print(envs.step(action_for("exit", 0, 2))[3])
            eventually(lambda: sum(map(gone, first)) == 2)
    """
    out = run_script(tmp_path, source, context, tmp_path, *refusal.split())
    assert out == "[ True False]\n" and all(map(gone, program_pids(tmp_path)))


@pytest.mark.slow(keep=1)
def test_a_daemonic_caller(context):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(job, [context]) == DONE
        pool.close()
        pool.join()


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
@pytest.mark.slow(keep=2)
def test_closed_standard_streams(closed, context, tmp_path):
    source = """
        import contextlib, os, pathlib, gymnasium, shmvec
        from envs import Counter

        def log():
            for descriptor in (0, 1, 2):
                with contextlib.suppress(OSError):
                    os.write(descriptor, b"a library's log line" * 5000)

        class Noisy(Counter):
            def step(self, action):
                log()
                return super().step(action)

        if __name__ == "__main__":
            buffer, bell = shmvec.SharedBuffer(gymnasium.spaces.Discrete(2), 1), shmvec.Doorbell()
            with shmvec.ShmVectorEnv([Noisy] * 2, context=sys.argv[1]) as envs:
                envs.reset()
                for _ in range(3):
                    log()
                    rewards = envs.step([0, 0])[1]
            result = rewards.tolist(), buffer.read().tolist(), bell.wait(timeout=0)
            pathlib.Path(sys.argv[2]).write_text(repr(result))
    """
    shell = ["sh", "-c", f'exec "$@" <>/dev/null >/dev/null 2>&1 {closed}', "sh"]
    run_script(tmp_path, source, context, tmp_path / "result", prefix=shell)
    assert (tmp_path / "result").read_text() == "([3.0, 3.0], [0], False)"


@pytest.mark.slow
def test_the_command_without_standard_output():
    command = ["sh", "-c", 'exec "$@" >&-', "sh", sys.executable, "-m", "shmvec"]
    assert subprocess.run([*command, "check", "CartPole-v1"]).returncode == 0


@pytest.mark.slow(keep=1)
def test_a_limit_on_file_size(context, tmp_path):
    source = """
        import functools, resource, numpy as np, pytest, shmvec
        from envs import Scripted
        from gymnasium.spaces import Box

        def envs_of(size):
            env_fn = functools.partial(Scripted, Box(0, 1, (size,), np.uint8), np.ones(size, "u1"))
            return shmvec.ShmVectorEnv([env_fn] * 4, num_workers=2, context=sys.argv[1])

        if __name__ == "__main__":
            resource.setrlimit(resource.RLIMIT_FSIZE, (8 << 20, 8 << 20))
            with envs_of(400_000) as envs:  # there is no room for all of the slots
                envs.reset()
                assert all(envs.step([0] * 4)[0].all() for _ in range(3))
                for size in range(100_000, 1_900_000, 200_000):
                    envs.set_attr("ballast", [bytes([env]) * size for env in range(4)])
                    assert envs.get_attr("ballast")[3] == b"\\3" * size
                with pytest.raises(OSError, match="ulimit -f.* 8388608 bytes"):
                    envs.set_attr("ballast", bytes(9 << 20))
                envs.set_attr("grow", functools.partial(bytes, 9 << 20))
                with pytest.raises(OSError, match=r"env \\d.*ulimit -f"):
                    envs.call("grow")
                assert len(envs.get_attr("ballast")[0]) == size
            with pytest.raises(OSError, match="ulimit -f"):
                envs_of(3_000_000)
            with pytest.raises(OSError, match="ulimit -f"):
                shmvec.SharedBuffer(Box(0, 1, (1 << 20,)), 4)
    """
    run_script(tmp_path, source, context)


# Raises a limit one by one until the job works, and prints what each attempt gave.
SWEEP = """
    import gc, multiprocessing.forkserver, os, resource, psutil, shmvec
    from envs import counters
    from support import eventually

    def attempt():
        try:
            with shmvec.ShmVectorEnv(counters(3), context=sys.argv[1]) as envs:
                envs.reset()
                return "works"
        except (OSError, shmvec.WorkerDiedError) as error:
            return " ".join(str(error).split())

    def sweep(kind, used):
        before = set(psutil.Process().children(recursive=True)), psutil.Process().num_fds()
        original, outcome = resource.getrlimit(kind), None
        for limit in range(used, used + 64):
            resource.setrlimit(kind, (limit, original[1]))
            outcome = attempt()
            resource.setrlimit(kind, original)
            print(outcome)
            gc.collect()
            eventually(lambda: set(psutil.Process().children(recursive=True)) <= before[0])
            assert psutil.Process().num_fds() == before[1]
            if outcome == "works":
                break
"""


def check_sweep(out, limit):
    *failures, last = out.splitlines()
    assert len(failures) > 2 and last == "works"
    assert [line for line in failures if not re.search(rf"{limit}`\) is \d+", line)] == []


@pytest.mark.slow(keep=1)
def test_a_limit_on_descriptors(context, tmp_path):
    source = """
    if __name__ == "__main__":
        assert attempt() == "works"  # multiprocessing's own helpers start and stay
        sweep(resource.RLIMIT_NOFILE, psutil.Process().num_fds() - 1)
    """
    check_sweep(run_script(tmp_path, SWEEP + source, context), "ulimit -n")


@pytest.mark.linux("namespaces")
def test_a_limit_on_processes(tmp_path):
    source = """
    import ctypes
    assert attempt() == "works"  # the fork ends OpenBLAS's threads
    # The limit counts all processes of a user, and does not apply to root.
    if os.getuid() == 0:
        os.setresuid(user := 1_000_000 + os.getpid(), user, 0)
        ctypes.CDLL(None).setfsuid(0)  # Python's own files stay readable
    else:
        CLONE_NEWUSER = 0x10000000
        assert ctypes.CDLL(None).unshare(CLONE_NEWUSER) == 0
    sweep(resource.RLIMIT_NPROC, 1)
    """
    check_sweep(run_script(tmp_path, SWEEP + source, "fork"), "ulimit -u")


def test_closing_without_a_free_descriptor(tmp_path):
    source = """
        import contextlib, os, resource, psutil, shmvec
        from envs import counters
        envs = shmvec.ShmVectorEnv(counters(), context="fork")
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        with contextlib.suppress(OSError):
            while last := os.open(os.devnull, os.O_RDONLY):
                pass
        envs.close()
        os.closerange(last - 10, last)
        print(psutil.Process().children())
    """
    assert run_script(tmp_path, source) == "[]\n"


def test_more_workers_than_descriptors(tmp_path):
    source = """
        import resource, shmvec
        from envs import Counter
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        with shmvec.ShmVectorEnv([Counter] * 50, context="fork") as envs:
            print(len(envs.reset()[0]))
    """
    with start_script(tmp_path, source) as caller:
        out, err = caller.communicate()
    assert "ulimit -n" in err if shmvec.system.platform.PORTABLE else out == "50\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_missing_main_guard_is_explained(method, tmp_path):
    source = """
        import shmvec
        shmvec.make_vec("CartPole-v1", vector_kwargs={"context": sys.argv[1]})
    """
    with start_script(tmp_path, source, method) as caller:
        assert '__name__ == "__main__"' in caller.communicate()[1].splitlines()[-1]


def test_a_script_from_standard_input(context):
    source = f"""if True:
        import gymnasium, shmvec
        class Own(gymnasium.Env):
            observation_space = action_space = gymnasium.spaces.Discrete(9)
            def reset(self, seed=None, options=None):
                return seed, {{}}
        with shmvec.ShmVectorEnv([Own] * 2, context={context!r}) as envs:
            print(envs.reset(seed=3)[0])
    """
    result = subprocess.run([sys.executable, "-"], input=source, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[3 4]\n", "")


def test_a_working_directory_that_is_gone(context, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    if context == "fork":
        assert job(context) == DONE
    else:
        with pytest.raises(FileNotFoundError, match="working directory"):
            job(context)


def test_a_forkserver_that_dies(tmp_path):
    (tmp_path / "fatal.py").write_text("import os, time\ntime.sleep(0.2)\nos._exit(1)")
    source = """
        import multiprocessing, pytest, shmvec
        multiprocessing.set_forkserver_preload(["fatal"])
        with pytest.raises(shmvec.WorkerDiedError, match="could not start.*ulimit -u"):
            shmvec.make_vec("CartPole-v1", vector_kwargs={"context": "forkserver"})
    """
    run_script(tmp_path, source, cwd=tmp_path)


@pytest.mark.linux("a limit on address space that holds")
def test_a_limit_on_address_space(tmp_path):
    source = """
        import functools, resource, numpy as np, psutil, pytest, shmvec
        from envs import Steady
        from gymnasium.spaces import Box

        size = 2 << 20
        env_fn = functools.partial(Steady, Box(0, 1, (size,), np.uint8), np.ones(size, "u1"))
        limit = psutil.Process().memory_info().vms + 12 * 16 * size  # the spaces take 4 batches
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        with shmvec.ShmVectorEnv([env_fn] * 16, num_workers=1, context="fork") as envs:
            envs.reset()
            assert all(envs.step([0] * 16)[0].all() for _ in range(3))
        with pytest.raises(OSError, match=f"ulimit -v.* {limit} bytes"):
            shmvec.SharedBuffer(Box(0, 1, (size,), np.uint8), 200)
    """
    # Each thread would take address space too, by an amount that depends on the machine.
    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"), "1")
    run_script(tmp_path, source, env=os.environ | one_thread)


def test_large_spaces_arrive_exactly_and_constant_ones_take_no_room(tmp_path):
    source = """
        import functools, resource, numpy as np, shmvec
        from envs import Scripted
        from gymnasium.spaces import Box, Dict
        from support import assert_identical

        low = np.zeros(2000)
        low[-1] = -0.0
        space = Dict(image=Box(1, 9, (600, 500, 3), np.uint8), odd=Box(low, np.inf, dtype="f8"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))
        env_fns = [functools.partial(Scripted, space, space.sample())] * 2
        with shmvec.ShmVectorEnv(env_fns, context="fork") as envs:
            for key, got in envs.single_observation_space.items():
                for name in ("low", "high", "bounded_below", "bounded_above"):
                    assert_identical(getattr(got, name), getattr(space[key], name))
    """
    run_script(tmp_path, source)
