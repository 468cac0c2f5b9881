"""Envs that raise, die and block. Time limits here are promises, not benchmarks."""

import multiprocessing
import os
import signal
import threading
import time
import traceback

import pytest
from envs import ABORT, SEGFAULT, Counter, action_for, counters, events
from gymnasium.error import ClosedEnvironmentError
from support import QUICKEST, eventually, gone, interrupter, run_script, start_script, vector

import shmvec

STILL = [0] * 4


def story(error):
    return "".join(traceback.format_exception(error))


def test_exceptions_keep_their_type_and_workers_live_on(setup):
    with vector(counters(), **setup) as envs:
        envs.reset()
        pids = envs.worker_pids
        with pytest.raises(KeyError, match="no such joint") as caught:
            envs.step(action_for("raise", 2))
        assert "in env 2" in story(caught.value) and "envs.py" in story(caught.value)
        for fault, text in [("stubborn", "Stubborn: jam at elbow"), ("unpicklable", "ValueError")]:
            with pytest.raises(shmvec.EnvError, match=f"env 1: .*{text}") as caught:
                envs.step(action_for(fault, 1))
            assert "in step" in story(caught.value)
        with pytest.raises(AttributeError, match="typo"):
            envs.get_attr("typo")
        envs.set_attr("generator", lambda: (i for i in "ab"))
        with pytest.raises(shmvec.TransportError, match=r"env \d: 'generator' cannot be pickled"):
            envs.get_attr("generator")
        envs.reset()
        assert envs.step(STILL)[1].tolist() == [1] * 4
        assert envs.worker_pids == pids


def test_in_process_exceptions_keep_their_frames():
    with vector(counters(faults={"reset": "raise"}), num_workers=0) as envs:
        with pytest.raises(KeyError) as caught:
            envs.reset()
        assert "enter" in [entry.name for entry in caught.traceback]


def test_a_failed_constructor_closes_the_others(setup, tmp_path):
    with pytest.raises(KeyError) as caught:
        shmvec.ShmVectorEnv(counters(4, tmp_path, 3, {"build": "raise"}), **setup)
    assert "in env 3" in story(caught.value)
    for env in range(3):
        if (tmp_path / f"env{env}").exists():  # it may not have been built at all
            assert events(tmp_path, env) == ["build", "close", "atexit"]


@pytest.mark.parametrize(
    ("fault", "ending"),
    [("segfault", SEGFAULT), ("abort", ABORT), ("exit", "code 3"), ("sys.exit", "code 4")],
)
def test_a_busy_worker_dies(setup, fault, ending):
    with vector(counters(), close_timeout=0.1, **setup) as envs:
        envs.reset()
        start = time.monotonic()
        with pytest.raises(
            shmvec.WorkerDiedError, match=f"env 3: .*{envs.worker_pids[3]}.*{ending}"
        ):
            envs.step(action_for(fault, 3) + action_for("block", 0))
        assert time.monotonic() - start < 1


@pytest.mark.parametrize("name", ["SIGKILL", "SIGINT", "SIGTERM"])
@pytest.mark.posix("signals between processes")
def test_an_idle_worker_is_killed(setup, name):
    with vector(counters(), **setup) as envs:
        envs.reset()
        os.kill(envs.worker_pids[2], getattr(signal, name))
        eventually(lambda: gone(envs.worker_pids[2]))
        for call in (lambda: envs.step(STILL), envs.reset, envs.render):
            with pytest.raises(shmvec.WorkerDiedError, match=f"env 2.*{name}"):
                call()


def test_a_constructor_crashes():
    with pytest.raises(shmvec.WorkerDiedError, match=f"env 2: .*{SEGFAULT}"):
        shmvec.ShmVectorEnv(counters(faults={"build": "segfault"}))


class Parent(Counter):
    def step(self, action):
        child = multiprocessing.get_context(QUICKEST).Process(
            target=time.sleep, args=(1000 * int(action),)
        )
        child.start()
        if not action:
            child.join()
        return *super().step(action)[:4], {"code": child.exitcode}


def test_an_env_has_children_of_its_own(context):
    with vector([Parent], context=context) as envs:
        envs.reset()
        assert envs.step([0])[4]["code"] == [0]
        with pytest.raises(shmvec.WorkerDiedError):  # although the child holds all that it held
            envs.step(action_for("exit", 0, 1))


@pytest.mark.parametrize("method", ["step", "reset"])
def test_a_blocked_env_times_out(setup, method):
    env_fns = counters(faulty=3, faults={method: "block in C"})
    with vector(env_fns, **{f"{method}_timeout": 0.3}, **setup) as envs:
        with pytest.raises(multiprocessing.TimeoutError, match=f"env 3: {method}") as caught:
            envs.reset()
            envs.step(STILL)
        assert type(caught.value) is shmvec.EnvTimeoutError
        assert gone(envs.worker_pids[3])


@pytest.mark.posix("signals between processes")
def test_a_stopped_worker_times_out():
    with vector(counters(), step_timeout=0.3) as envs:
        envs.reset()
        os.kill(envs.worker_pids[1], signal.SIGSTOP)
        with pytest.raises(shmvec.EnvTimeoutError, match="env 1"):
            envs.step(STILL)


def test_timeouts_count_per_env_and_per_method():
    env_fns = counters(3, faulty=0, faults={"reset": "slow"}, length=1)
    with vector(env_fns, num_workers=1, step_timeout=0.3, reset_timeout=5) as envs:
        envs.reset()
        envs.step([0] * 3)
        assert not envs.step([0] * 3)[1].any()  # the slow autoreset is a reset
    with vector(counters(3, faults={}), num_workers=1, step_timeout=1) as envs:
        envs.reset()
        assert envs.step(action_for("slow", [0, 1, 2], 3))[1].all()


def test_an_expired_wait_can_be_repeated(setup):
    with vector(counters(), **setup) as envs:
        envs.reset()
        envs.step_async(action_for("slow", 2))
        for timeout in (0, 0.05):
            with pytest.raises(multiprocessing.TimeoutError):
                envs.step_wait(timeout)
        with pytest.raises(Exception, match="pending"):
            envs.reset()
        assert envs.step_wait(10)[1].tolist() == [1] * 4
        assert envs.step(STILL)[0][:, 1].tolist() == [2] * 4


@pytest.mark.parametrize("num_workers", [0, 2])
def test_ctrl_c_at_any_moment(num_workers):
    with vector(counters(), num_workers=num_workers) as envs, interrupter() as interrupt:
        for attempt in range(150):
            assert envs.reset(seed=attempt)[0][:, :2].tolist() == [
                [attempt + i, 0] for i in range(4)
            ]
            with pytest.raises(KeyboardInterrupt):
                interrupt(attempt * 1e-5)
                while True:
                    envs.step(STILL)
        envs.reset()


def test_a_signal_handler_closes_the_envs_during_a_step():
    with vector(counters(), close_timeout=0.1) as envs:
        envs.reset()
        previous = signal.signal(signal.SIGTERM, lambda *_: envs.close())
        threading.Timer(0.1, signal.raise_signal, [signal.SIGTERM]).start()
        with pytest.raises(ClosedEnvironmentError), pytest.warns(UserWarning, match="pending"):
            envs.step(action_for("block", 0))
        signal.signal(signal.SIGTERM, previous)


@pytest.mark.slow(keep=1)
@pytest.mark.posix("signals between processes")
def test_ctrl_c_from_a_terminal_spares_the_workers(setup, tmp_path):
    source = """
        import shmvec
        from envs import action_for, counters
        if __name__ == "__main__":
            envs = shmvec.ShmVectorEnv(counters(4, sys.argv[2]), **eval(sys.argv[1]))
            envs.reset()
            try:
                while True:
                    envs.step(action_for("slow", 2))
            except KeyboardInterrupt:
                envs.reset()
                print(envs.step([0] * 4)[1])
    """
    with start_script(tmp_path, source, setup, tmp_path, start_new_session=True) as caller:
        eventually(lambda: (tmp_path / "env2").exists() and "step" in events(tmp_path, 2), 30)
        os.killpg(caller.pid, signal.SIGINT)
        assert caller.communicate() == ("[1. 1. 1. 1.]\n", "")


@pytest.mark.posix("fork")
def test_ctrl_c_during_the_fork_is_not_lost(tmp_path):
    source = """
        import os, signal, threading, psutil, pytest, shmvec
        from envs import Counter

        def ctrl_c():
            if os.getpid() == caller:
                signal.pthread_kill(threading.get_ident(), signal.SIGINT)

        caller = os.getpid()
        os.register_at_fork(after_in_parent=ctrl_c)  # Python drops what such a hook raises
        with pytest.raises(KeyboardInterrupt):
            shmvec.ShmVectorEnv([Counter], context="fork")
        print(psutil.Process().children(), signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """
    assert run_script(tmp_path, source) == "[] set()\n"
