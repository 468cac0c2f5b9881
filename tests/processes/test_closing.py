"""Envs that take long to close, block, or leave things open. Time limits here are promises."""

import gzip
import os
import sqlite3
import sys
import threading
import time
from contextlib import closing
from functools import partial

import psutil
import pytest
from envs import Counter, action_for, counters, events, program_pids
from support import eventually, gone, interrupter, run_script, vector

import shmvec
from shmvec.processes import kept

pytestmark = pytest.mark.filterwarnings("ignore:close")


class Ledger(Counter):
    """SQLite refuses any thread but the one that connected."""

    def __init__(self, file):
        super().__init__()
        self.database = sqlite3.connect(file)
        self.database.execute("create table notes (text)")
        self.database.execute("insert into notes values ('kept')")

    def close(self):
        time.sleep(0.8)
        self.database.commit()


def test_the_timeout_is_for_each_env_and_one_warning_names_it(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(kept, "_SLOW_CLOSE", 1.1)
    files = [tmp_path / f"{env}.db" for env in range(4)]
    vector([partial(Ledger, file) for file in files], num_workers=1, close_timeout=2).close()
    for file in files:
        with closing(sqlite3.connect(file)) as database:
            assert database.execute("select * from notes").fetchall() == [("kept",)]
    assert len(caplog.records) == 1 and "close() is waiting for env " in caplog.text


def test_a_reset_that_ctrl_c_has_left_under_way_gets_close_timeout(tmp_path, caplog):
    class Loading(Counter):
        def reset(self, **keywords):
            time.sleep(6.5)
            return super().reset(**keywords)

    with (
        pytest.raises(KeyboardInterrupt),
        interrupter() as interrupt,
        vector([partial(Loading, 0, tmp_path)]) as envs,
    ):
        interrupt(0.3)
        envs.reset()
    assert "close" in events(tmp_path, 0) and "killed" not in caplog.text
    assert "close() is waiting for the worker of env 0" in caplog.text


def test_a_step_under_way_keeps_its_own_timeout(tmp_path, caplog):
    with vector(counters(2, tmp_path), num_workers=1, step_timeout=0.5) as envs:
        envs.reset()
        envs.step_async(action_for("block", 0, 2))
        eventually(lambda: "step" in events(tmp_path, 0))
    assert "within 0.5 s" in caplog.text and "close" in events(tmp_path, 1)


@pytest.mark.parametrize("method", ["close", "step"])
def test_another_thread_closes_the_rest_if_the_main_one_never_returns(method, tmp_path):
    env_fns = counters(3, tmp_path, 0, {method: "block in C without the GIL"})
    with vector(env_fns, num_workers=1, close_timeout=0.5) as envs:
        envs.reset()
        envs.step_async([0] * 3)
        eventually(lambda: "step" in events(tmp_path, 0))
    assert [events(tmp_path, env)[-2:] for env in (1, 2)] == [["close", "atexit"]] * 2


def test_a_timeout_for_close_bounds_the_whole(tmp_path):
    with vector(
        [lambda: Counter(faults={"close": "slow"})] * 20, num_workers=1, context="fork"
    ) as envs:
        start = time.monotonic()
        envs.close(timeout=1)
        assert 1 <= time.monotonic() - start < 4 and gone(envs.worker_pids[0])


def test_within_that_bound_a_blocked_env_costs_the_others_nothing(tmp_path, caplog):
    vector(counters(2, tmp_path, 0, {"close": "block"}), num_workers=1).close(timeout=1)
    assert "while closing env 0" in caplog.text
    assert events(tmp_path, 1) == ["build", "close", "atexit"]


def test_ctrl_c_during_close_kills_at_once(tmp_path):
    envs = vector(counters(4, tmp_path, faults={"close": "block"}, programs=True), num_workers=2)
    with interrupter() as interrupt, pytest.raises(KeyboardInterrupt):
        interrupt(0.3)
        envs.close()
    assert envs.closed and all(map(gone, [*envs.worker_pids, *program_pids(tmp_path)]))


@pytest.mark.posix("zombies")
def test_a_burst_of_ctrl_c_during_close_leaves_no_zombie(tmp_path):
    source = """
        import contextlib, os, signal, threading, time, traceback, psutil, shmvec
        from envs import Counter
        def interrupt(number, frame):
            if any(each.f_code.co_name == "close" for each, _ in traceback.walk_stack(frame)):
                raise KeyboardInterrupt
        def press():
            for _ in range(200):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.0005)
        signal.signal(signal.SIGINT, interrupt)
        for _ in range(3):
            blocking = lambda: Counter(faults={"close": "block"})
            envs = shmvec.ShmVectorEnv([blocking] * 2, context="fork")
            (presser := threading.Timer(0.1, press)).start()
            with contextlib.suppress(KeyboardInterrupt):
                envs.close()
            presser.join()
            assert not psutil.Process().children()
    """
    run_script(tmp_path, source)


@pytest.mark.posix("faulthandler.register")
def test_closing_leaves_the_handlers_of_signals_as_they_were(tmp_path):
    source = """
        import faulthandler, signal, shmvec
        from envs import Counter
        signal.signal(signal.SIGUSR1, handler := lambda *_: print("handled"))
        faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
        shmvec.ShmVectorEnv([Counter], context="fork").close()
        assert signal.getsignal(signal.SIGUSR1) is handler
        signal.raise_signal(signal.SIGUSR1)
    """
    assert "most recent call first" in (out := run_script(tmp_path, source)) and "handled" in out


class Careless(Counter):
    shared = None

    def __init__(self, folder):
        super().__init__()
        self.folder, self.cycle = folder, self
        self.log = (folder / "log").open("w")
        Careless.shared = gzip.open(folder / "log.gz", "wt")  # noqa: SIM115
        for file in (self.log, self.shared):
            file.write("written")
        self.late = threading.Timer(0.2, (folder / "thread").touch)

    def close(self):
        self.late.start()

    def __del__(self):
        (self.folder / "finalized").touch()


def test_files_are_flushed_and_finalizers_and_threads_run(context, tmp_path):
    vector([partial(Careless, tmp_path)], context=context).close()
    assert (tmp_path / "log").read_text() == "written"
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"written"
    assert (tmp_path / "finalized").exists() and (tmp_path / "thread").exists()


def test_a_thread_has_as_long_to_finish_as_an_env_has_to_close(tmp_path):
    class Uploading(Counter):
        def close(self):
            threading.Timer(1.5, (tmp_path / "uploaded").touch).start()

    vector([Uploading], context="fork").close()
    assert (tmp_path / "uploaded").exists()


def test_the_callers_buffers_are_not_written_twice(tmp_path):
    with (tmp_path / "log").open("w") as file:
        file.write("once")
        vector([Counter], context="fork").close()
    assert (tmp_path / "log").read_text() == "once"


class Quitter(Counter):
    def step(self, action):
        threading.Thread(target=time.sleep, args=(1000,)).start()
        sys.exit(3)


def test_an_env_exits_while_its_thread_runs(context):
    with vector([Quitter], context=context) as envs:
        envs.reset()
        with pytest.raises(shmvec.WorkerDiedError, match="code 3"):
            envs.step([0])


@pytest.mark.parametrize("setting", ["SIGCHLD SIG_IGN", "SIGPIPE SIG_DFL"])
def test_the_keeper_dies_whatever_the_caller_does_with_signals(setting, tmp_path):
    source = """
        import signal, psutil, pytest, shmvec
        from envs import counters
        signal.signal(*(getattr(signal, name) for name in sys.argv[1].split()))
        with shmvec.ShmVectorEnv(counters(), context="fork") as envs:
            psutil.Process(envs.worker_pids[0]).parent().kill()
            with pytest.raises(shmvec.WorkerDiedError):
                while True:
                    envs.reset()
    """
    run_script(tmp_path, source, setting)


class Daemonizer(Counter):
    def __init__(self):
        super().__init__()
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.setsid()
            if os.fork() == 0:
                os.write(writer, b"%d" % os.getpid())
                time.sleep(1000)
            os._exit(0)
        os.waitpid(child, 0)
        self.helper = int(os.read(reader, 20))


@pytest.mark.slow(keep=1)
def test_a_detached_helper_that_never_called_exec_ends_with_its_worker(context):
    with vector([Daemonizer] * 2, context=context, max_restarts=1) as envs:
        envs.reset()
        helpers = envs.get_attr("helper")
        envs.step(action_for("exit", 0, 2))
        eventually(lambda: gone(helpers[0]))
        assert not gone(helpers[1])


@pytest.mark.timeout(240)
@pytest.mark.slow
def test_a_sweep_of_many_vector_envs_stays_flat():
    used = []
    for run in range(200):
        with vector(counters(2), num_workers=run % 3, context="fork") as envs:
            envs.reset(seed=run)
            envs.step([0, 0])
        used.append((psutil.Process().num_fds(), psutil.Process().memory_info().rss >> 20))
    assert used[-1][0] == used[20][0] and used[-1][1] <= used[20][1] + 4


def test_the_others_close_on_their_own_thread_while_an_env_sleeps(tmp_path):
    env_fns = [partial(Counter, faults={"close": "block"}), partial(Ledger, tmp_path / "db")]
    vector(env_fns, num_workers=1).close(timeout=3)
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        assert database.execute("select * from notes").fetchall() == [("kept",)]


def test_an_env_that_is_stuck_in_c_holds_up_nobody_past_half_of_the_bound(tmp_path):
    env_fns = counters(1, tmp_path, 0, {"close": "block in C without the GIL"})
    slow = [partial(Counter, env, tmp_path, {"close": "slow"}) for env in (1, 2)]
    vector(env_fns + slow, num_workers=1).close(timeout=4)
    assert [events(tmp_path, env) for env in (1, 2)] == [["build", "close", "atexit"]] * 2
