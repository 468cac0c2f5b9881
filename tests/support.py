"""Strict comparison, and running a vector env beside SyncVectorEnv."""

import copy
import gc
import inspect
import os
import queue
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import shmvec
from shmvec.system.host import host
from shmvec.system.platform import PORTABLE

ROOT = Path(__file__).parents[1]
# Under qemu a snapshot is refused, because of the emulator's own thread. A copy would abort there.
CAN_SNAPSHOT = sys.platform == "linux" and not PORTABLE and "UNDER_QEMU" not in os.environ
QUICKEST = "spawn" if sys.platform == "win32" else "fork"  # where the start method is no matter
sigkill = host.kill


def assert_same(got, want, path="result"):
    """Equal in type, dtype, shape, key order and value."""
    assert type(got) is type(want), f"{path}: {type(got)} is not {type(want)}"
    if isinstance(want, dict):
        assert list(got) == list(want), path
        for key in want:
            assert_same(got[key], want[key], f"{path}[{key!r}]")
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), path
        if want.dtype == object:
            assert_same(list(got.flat), list(want.flat), path)
        else:
            np.testing.assert_array_equal(got, want, err_msg=path)
    elif isinstance(want, tuple | list):
        assert len(got) == len(want), path
        for i, (a, b) in enumerate(zip(got, want, strict=True)):
            assert_same(a, b, f"{path}[{i}]")
    else:
        assert got == want, path


def assert_identical(got, want):
    """As `assert_same`, and floats have the same bits, those of NaN and -0.0 included."""

    def bits(value):
        if isinstance(value, dict):
            return type(value), {key: bits(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return type(value), [bits(item) for item in value]
        if not isinstance(value, np.ndarray | np.generic | float):
            return value
        array = np.asarray(value)
        if array.dtype in (object, np.longdouble):  # the latter has bytes of padding
            return type(value), array.shape, repr(array.tolist())
        return type(value), str(array.dtype), array.shape, array.tobytes()

    assert_same(bits(got), bits(want))


def vector(env_fns, **options):
    return shmvec.ShmVectorEnv(env_fns, **options)


def check_parity(env_fns, steps=20, autoreset_mode=AutoresetMode.NEXT_STEP, **options):
    """Results are compared at the end, which also shows that none changed in the meantime."""
    with (
        closing(SyncVectorEnv(env_fns, autoreset_mode=autoreset_mode)) as oracle,
        vector(env_fns, autoreset_mode=autoreset_mode, **options) as envs,
    ):
        assert envs.observation_space == oracle.observation_space
        assert envs.action_space == oracle.action_space
        oracle.action_space.seed(1)
        got, want = [envs.reset(seed=7)], [oracle.reset(seed=7)]
        for _ in range(steps):
            actions = oracle.action_space.sample()
            got.append(envs.step(actions))
            want.append(copy.deepcopy(oracle.step(actions)))
            ended = want[-1][2] | want[-1][3]
            if autoreset_mode == AutoresetMode.DISABLED and ended.any():
                got.append(envs.reset(options={"reset_mask": ended}))
                want.append(copy.deepcopy(oracle.reset(options={"reset_mask": ended})))
    assert_same(got, want)
    return want


def check_snapshots(make, steps=70):
    """Copies go on as the original did, past an episode's end, and with seeds they part ways."""

    def play():
        found = [envs.step([action] * 2) for action in actions]
        assert any(each[2].any() or each[3].any() for each in found)
        seen = [each[0]["image"] if type(each[0]) is dict else each[0] for each in found]
        return [
            (np.stack(seen)[:, row], np.stack([each[1][row] for each in found])) for row in (0, 1)
        ]

    with vector([make] * 2) as envs:
        envs.single_action_space.seed(0)
        actions = [envs.single_action_space.sample() for _ in range(steps)]
        envs.reset(seed=0)
        for action in actions[:20]:
            envs.step([action] * 2)
        snapshot, (want, _) = envs.snapshot(0), play()
        envs.restore(snapshot)
        assert_same(play(), [want, want])
        seeded, again = ((envs.restore(snapshot, seed=1), play())[1] for _ in range(2))
        assert_same(seeded, again)
        assert not np.array_equal(seeded[0][0], seeded[1][0])


def check_documented(public):
    assert public.__doc__
    ours = [cls for cls in getattr(public, "__mro__", ()) if cls.__module__.startswith("shmvec")]
    for name in {name for cls in ours for name in vars(cls) if name[0] != "_"}:
        member = getattr(public, name)
        if inspect.isroutine(member) or isinstance(member, property):
            assert member.__doc__, name
        if callable(member) and inspect.isroutine(member):
            inspect.signature(member)


def check_defaults(front):
    """Each front has the defaults that the manual gives for ShmVectorEnv's options."""
    defaults = dict.fromkeys(["num_workers", "context", "step_timeout", "reset_timeout"])
    defaults |= {"close_timeout": 60, "max_restarts": 0, "caller_steps": False}
    defaults |= {"max_concurrency": None, "reward_shape": None, "reset_ahead": False}
    taken = {p.name: p.default for p in inspect.signature(front).parameters.values()}
    assert len(shared := taken.keys() & defaults.keys()) > 4
    assert {name: taken[name] for name in shared} == {name: defaults[name] for name in shared}
    assert str(inspect.signature(front.close)) == str(inspect.signature(shmvec.AsyncPool.close))


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def press_ctrl_c():
    """For this process. On Windows, `os.kill` would end it."""
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        os.kill(os.getpid(), signal.SIGINT)


@contextmanager
def interrupter():
    """Gives a function that sends this process SIGINT after a delay.

    A Timer would not do: an interrupt inside its start() breaks a lock. Nor may the garbage
    collector run, since Python drops an exception that is raised in one of its callbacks.
    """
    delays = queue.SimpleQueue()

    def send():
        while (delay := delays.get()) is not None:
            time.sleep(delay)
            press_ctrl_c()

    thread = threading.Thread(target=send)
    thread.start()
    gc.disable()
    try:
        yield delays.put
    finally:
        gc.enable()
        delays.put(None)
        thread.join()


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_script(folder, source):
    script = folder / "script.py"
    prelude = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    script.write_text(prelude + textwrap.dedent(source))
    return script


@contextmanager
def start_script(folder, source, *arguments, prefix=(), **options):
    script = write_script(folder, source)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*prefix, sys.executable, script, *map(str, arguments)]
    with subprocess.Popen(command, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()  # or a failed test would wait for it


def run_script(folder, source, *arguments, **options):
    with start_script(folder, source, *arguments, **options) as process:
        out, err = process.communicate()
    assert process.returncode == 0, err
    return out


def run_page(page, folder, prelude=""):
    """Runs a page's Python blocks as one program, as if typed into an interpreter."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    environment = os.environ | {"MINARI_DATASETS_PATH": str(folder / "minari")}
    command = [sys.executable, "-c", "\n".join([prelude, *blocks])]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert blocks and result.returncode == 0, result.stderr
