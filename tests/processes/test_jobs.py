"""A job under a scheduler or a terminal, and what its workers get from the caller."""

import multiprocessing
import os
import signal
import sys
import time
from functools import partial

import numpy as np
import pexpect
import psutil
import pytest
import worlds
from envs import Counter, counters, events
from support import start_script, vector, write_script

import shmvec


def family(pid):
    return [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGINT"])
@pytest.mark.slow(keep=1)
def test_a_scheduler_signals_every_process(name, context, tmp_path):
    source = """
        import signal, shmvec
        from envs import counters
        if __name__ == "__main__":
            options = {"num_workers": 2, "context": sys.argv[1]}
            with shmvec.ShmVectorEnv(counters(4, sys.argv[2], length=0), **options) as envs:
                told = []
                signal.signal(getattr(signal, sys.argv[3]), lambda *_: told.append(True))
                print(envs.reset()[0].shape, flush=True)
                while not told:
                    envs.step([0] * 4)
                sys.stdin.read()
                print(envs.step([0] * 4)[2].sum(), envs.get_attr("gain"))
    """
    with start_script(tmp_path, source, context, tmp_path, name, stdin=-1) as trainer:
        trainer.stdout.readline()
        for process in reversed(family(trainer.pid)[:-1]):  # the workers first
            process.send_signal(getattr(signal, name))
        trainer.send_signal(getattr(signal, name))
        time.sleep(1.2)  # by now a worker would have given up on hearing from its keeper
        assert trainer.communicate("")[0] == "0 (1, 1, 1, 1)\n"
    assert all(events(tmp_path, env)[-2:] == ["close", "atexit"] for env in range(4))


class Tidy(Counter):
    """Has a handler of its own for a while, as many a simulator's client does."""

    def reset(self, **arguments):
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        return super().reset(**arguments)


def test_an_env_that_has_restored_its_handler_is_like_any_other(tmp_path):
    with vector([partial(Tidy, env, tmp_path) for env in range(2)]) as envs:
        envs.reset()
        workers = list(map(psutil.Process, envs.worker_pids))
        for process in (*workers, workers[0].parent()):
            process.terminate()
        time.sleep(1.2)  # by now a worker would have given up on hearing from its keeper
        assert envs.step([0, 0])[1].tolist() == [1, 1]
        workers[1].terminate()
        envs.processes[1].join()
        assert envs.processes[1].exitcode == -signal.SIGTERM
    assert events(tmp_path, 0)[-2:] == ["close", "atexit"]


def test_terminate_ends_one_worker_even_after_a_signal_to_the_job():
    with vector(counters(2)) as envs:
        psutil.Process(envs.worker_pids[0]).parent().terminate()
        envs.processes[0].terminate()
        envs.processes[0].join()
        assert [process.exitcode for process in envs.processes] == [-signal.SIGTERM, None]


def test_the_whole_job_is_suspended(tmp_path):
    source = """
        import pathlib, time, shmvec
        from envs import Counter
        class Waiting(Counter):
            def step(self, action):
                print(flush=True)
                while not pathlib.Path(sys.argv[1], "resumed").exists():
                    time.sleep(0.01)
                return super().step(0)
        with shmvec.ShmVectorEnv([Waiting], step_timeout=1.5, context="fork") as envs:
            envs.reset()
            print(envs.step([0])[1])
    """
    with start_script(tmp_path, source, tmp_path) as trainer:
        trainer.stdout.readline()
        time.sleep(0.1)
        for process in (job := family(trainer.pid)):
            process.suspend()
        time.sleep(2.5)
        for process in reversed(job):
            process.resume()
        time.sleep(0.1)
        (tmp_path / "resumed").touch()
        assert trainer.communicate() == ("[1.]\n", "")


DEBUGGED = """
    import shmvec
    from envs import Counter
    class Puzzling(Counter):
        def step(self, action):
            secret = 40 + self.seed
            breakpoint()
            return super().step(0)
    if __name__ == "__main__":
        with shmvec.ShmVectorEnv([Puzzling] * 2, context=sys.argv[1], step_timeout=1) as envs:
            envs.reset(seed=0)
            print("rewards", envs.step([0, 0])[1], input("the caller asks: "))
"""


@pytest.mark.slow(keep=1)
def test_breakpoints_take_turns_at_the_terminal(context, tmp_path):
    command = [str(write_script(tmp_path, DEBUGGED)), context]
    with pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=40) as terminal:
        secrets = set()
        for way_out in (["continue"], ["return", "next"]):
            terminal.expect_exact("(Pdb) ")
            time.sleep(0.7)  # the two together outlast the timeout
            terminal.sendline("p f'<{secret}>'")
            terminal.expect(r"<(\d+)>")
            secrets.add(terminal.match[1])
            terminal.expect_exact("(Pdb) ")
            terminal.sendline(way_out[0])
            if len(way_out) > 1:
                terminal.expect_exact("(Pdb) ")
                terminal.sendline(way_out[1])
        terminal.expect_exact("the caller asks: ")
        terminal.sendline("fine")
        terminal.expect_exact("rewards [1. 1.] fine")
        terminal.expect(pexpect.EOF)
    assert secrets == {"40", "41"}


def test_a_breakpoint_without_a_terminal(tmp_path):
    with start_script(tmp_path, DEBUGGED, "fork", start_new_session=True) as caller:
        assert "num_workers=0" in caller.communicate()[1]


class Reporter(Counter):
    def __init__(self, queue, pipe, value, array):
        super().__init__()
        self.queue, self.pipe, self.value, self.array = queue, pipe, value, array

    def step(self, action):
        self.queue.put("queued")
        self.pipe.send("piped")
        self.value.value += 1
        self.array[1] += 2
        return super().step(action)


def test_a_factory_may_hold_queues_pipes_and_shared_values(context):
    ctx = multiprocessing.get_context(context)
    queue, (ours, theirs), value, array = ctx.Queue(), ctx.Pipe(), ctx.Value("i"), ctx.Array("d", 2)
    with vector(
        [partial(Reporter, queue, theirs, value, array)], context=ctx, max_restarts=1
    ) as envs:
        for _ in range(2):
            envs.reset()
            envs.step([0])
            assert (queue.get(timeout=20), ours.recv()) == ("queued", "piped")
            time.sleep(0.1)  # a process that is killed while it holds the queue's lock keeps it
            envs.processes[0].terminate()
            envs.processes[0].join()
    assert (value.value, array[:]) == (2, [0, 4])


class Observant(Counter):
    def __init__(self):
        super().__init__()
        self.seen = os.environ.get("MUJOCO_GL"), os.environ.get("PYTEST_VERSION")
        self.draw = np.random.random()


@pytest.mark.slow(keep=2)
def test_the_environment_is_that_at_construction(context, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.delenv("PYTEST_VERSION")
    with vector([Observant], context=context, max_restarts=1) as envs:
        monkeypatch.setenv("MUJOCO_GL", "egl")
        envs.processes[0].kill()
        envs.processes[0].join()
        assert envs.get_attr("seen") == (("osmesa", None),)


def test_vector_envs_that_are_open_at_once_draw_different_numbers():
    runs = []
    for _ in range(2):
        np.random.seed(0)
        with vector([Observant] * 2) as training, vector([Observant] * 2) as evaluation:
            runs.append(training.get_attr("draw") + evaluation.get_attr("draw"))
    assert runs[0] == runs[1] and len(set(runs[0])) == 4
    assert runs[0][:2] == (0.9368950188590753, 0.8943541122466715)  # as every release draws


@pytest.mark.parametrize("seed", [0, 12345])
def test_so_do_those_that_follow_each_other(seed):
    def draws():
        with vector([worlds.Dicey]) as envs:
            return envs.reset(seed=0)[0].item(), envs.step([0])[0].item()

    runs = []
    for _ in range(2):
        np.random.seed(seed)
        numbers = [np.random.normal()]  # this leaves a second one in store
        runs.append([*draws(), *draws(), *draws()])
        numbers += np.random.normal(size=2000).tolist()
        assert numbers == np.random.RandomState(seed).normal(size=2001).tolist()
    assert runs[0] == runs[1] and len(set(runs[0])) == 6


@pytest.mark.parametrize("keys", ["quit\ny\n", "\x03"], ids=["quit", "Ctrl-C"])
def test_leaving_the_debugger_kills_no_worker(keys, tmp_path):
    command = [str(write_script(tmp_path, DEBUGGED)), "fork"]
    with pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=40) as terminal:
        terminal.expect_exact("(Pdb) ")
        terminal.send(keys)
        assert "SIGKILL" not in terminal.read()


def test_ctrl_c_at_the_prompt_of_an_env_with_a_thread(tmp_path):
    source = """
        import threading, time, shmvec
        from envs import Counter
        class Puzzling(Counter):
            def step(self, action):
                threading.Thread(target=time.sleep, args=[99], daemon=True).start()
                breakpoint()
                return super().step(0)
        with shmvec.ShmVectorEnv([lambda: Puzzling(0, sys.argv[1])], context="fork") as envs:
            envs.reset()
            try:
                envs.step([0])
            finally:
                time.sleep(1.5)  # by now the worker would have died of the signal
    """
    command = [str(write_script(tmp_path, source)), str(tmp_path)]
    with pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=40) as terminal:
        terminal.expect_exact("(Pdb) ")
        terminal.sendintr()
        assert "KeyboardInterrupt" in terminal.read()
    assert events(tmp_path, 0)[-2:] == ["close", "atexit"]


def test_a_signal_to_one_worker_is_no_timeout():
    with vector(counters(1), step_timeout=0.3) as envs:
        envs.reset()
        os.kill(envs.worker_pids[0], signal.SIGTERM)
        with pytest.raises(shmvec.WorkerDiedError, match="SIGTERM"):
            envs.step([0])
