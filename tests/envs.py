"""Envs for the tests. They live in a module so that spawned workers can import them."""

import atexit
import copy
import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import shmvec


class Colour(gymnasium.Space):
    """A space that neither Gymnasium nor shmvec knows."""

    def sample(self, mask=None, probability=None):
        return {"red", "green", f"grey{self.np_random.integers(100)}"}

    def contains(self, x):
        return isinstance(x, set)

    def __eq__(self, other):
        return type(other) is type(self)


SPACES = {
    "vector": spaces.Box(-1, 1, (5,)),
    "scalar": spaces.Box(-1, 1, (), np.float64),
    "empty": spaces.Box(0, 1, (0, 3)),
    "half": spaces.Box(-1, 1, (3,), np.float16),
    "bools": spaces.Box(0, 1, (2, 2), np.bool_),
    "image": spaces.Box(0, 255, (110, 100, 3), np.uint8),
    "discrete": spaces.Discrete(5, start=-2),
    "multi_discrete": spaces.MultiDiscrete([[3, 4], [5, 6]], np.int32),
    "multi_binary": spaces.MultiBinary([2, 3]),
    "text": spaces.Text(8, min_length=0, charset="abé😀\0"),
    "one_of": spaces.OneOf([spaces.Discrete(3), spaces.Dict(a=spaces.Box(0, 1, (2,)))]),
    "nested": spaces.Dict(
        {
            "camera": spaces.Box(0, 255, (32, 32, 3), np.uint8),
            "arm": spaces.Tuple([spaces.Discrete(4), spaces.Dict(q=spaces.Box(-1, 1, (7,)))]),
            "say": spaces.Tuple(
                [spaces.Text(5), spaces.OneOf([spaces.Text(3), spaces.Discrete(2)])]
            ),
        }
    ),
}
UNSIZED_SPACES = {
    "sequence": spaces.Sequence(spaces.Box(0, 1, (2,))),
    "stacked_sequence": spaces.Sequence(spaces.Discrete(4), stack=True),
    "graph": spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    "custom": Colour(),
    "mixed": spaces.Dict(image=spaces.Box(0, 255, (40, 40), np.uint8), colour=Colour()),
}


class Sampler(gymnasium.Env):
    """Observes random samples, ends at random, and reports the exact action that it got."""

    def __init__(self, space):
        self.observation_space = copy.deepcopy(space)
        self.action_space = copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {"fresh": True, "options": repr(options)}

    def step(self, action):
        luck = self.np_random.random()
        info = {"action": [action], "luck": luck, "inner": {"pair": np.float32([luck, 1])}}
        if luck > 0.5:
            info |= {"count": 3, "flag": np.bool_(True), "half": np.float16(luck), "none": None}
        return self.observation_space.sample(), luck, luck < 0.15, luck > 0.85, info


class Scripted(gymnasium.Env):
    """Returns what it is told to, from step()."""

    def __init__(self, space=SPACES["discrete"], observation=0, reward=0.0, done=False, info=None):
        self.observation_space = space
        self.action_space = spaces.Discrete(2)
        self.result = observation, reward, done, False, {} if info is None else info

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.result


class Stubborn(Exception):
    """Pickles, but cannot be rebuilt."""

    def __init__(self, what, where):
        super().__init__(f"{what} at {where}")


def _raise(error):
    raise error


# What a message says of each crash. Windows ends an abort with 3, or with 0xC0000409.
SEGFAULT, ABORT = "SIGSEGV", "SIGABRT"
if sys.platform == "win32":
    SEGFAULT, ABORT = "access violation", "(code 3|abort)"


SLEEP = ["sleep", "1000"]
if sys.platform == "win32":
    SLEEP = [sys.executable, "-Sc", "import time; time.sleep(1000)"]


def _segfault():
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # pygame's handler would turn it into an abort
    read_null()


def read_null():
    """On Windows, ctypes would turn that into an exception."""
    faulthandler._raise_exception(-0x3FFFFFFB) if sys.platform == "win32" else ctypes.string_at(0)


def sleep_in_c(seconds, library=ctypes.PyDLL):
    """With PyDLL it holds the GIL."""
    if sys.platform == "win32":
        return library("kernel32").Sleep(int(1e3 * seconds))
    return library(None).usleep(int(1e6 * seconds))


def _block_in_c(library):
    """No signal ends this wait."""
    if sys.platform == "win32":
        return sleep_in_c(1000, library)
    mutex = ctypes.create_string_buffer(64)
    library(None).pthread_mutex_init(mutex, None)
    for _ in range(2):
        library(None).pthread_mutex_lock(mutex)


FAULTS = {
    "raise": lambda: _raise(KeyError("no such joint")),
    "stubborn": lambda: _raise(Stubborn("jam", "elbow")),
    "unpicklable": lambda: _raise(ValueError("has a lambda", lambda: 0)),
    "segfault": _segfault,
    "abort": os.abort,
    "exit": lambda: os._exit(3),
    "sys.exit": lambda: _raise(SystemExit(4)),
    "block": lambda: time.sleep(1000),
    "block in C": lambda: _block_in_c(ctypes.PyDLL),
    "slow": lambda: time.sleep(0.5),
    "block in C without the GIL": lambda: _block_in_c(ctypes.CDLL),
}


class Counter(gymnasium.Env):
    """Observes [seed, steps, ...]. The action picks a fault: see `action_for`.

    With a `folder`, it logs what happens to it there, and a fault in `faults` ({method: name})
    strikes `times` times over all of its incarnations.
    """

    observation_space = spaces.Box(-1, 2**40, (256,), np.int64)
    action_space = spaces.Discrete(len(FAULTS) + 1)
    gain = 1

    def __init__(self, index=0, folder=None, faults=None, times=1000, length=1000, programs=False):
        self.log = folder and Path(folder, f"env{index}")
        self.faults, self.times, self.length = faults or {}, times, length
        self.seed, self.steps = -1, 0
        self.enter("build")
        if folder:
            atexit.register(self.note, "atexit")
        if programs:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self.programs = [
                subprocess.Popen(SLEEP, start_new_session=detached, **quiet)
                for detached in (False, True)
            ]
            Path(folder, f"programs{index}").write_text(" ".join(str(p.pid) for p in self.programs))

    def note(self, event):
        if self.log and self.log.parent.exists():
            with self.log.open("a") as file:
                print(event, file=file)

    def enter(self, method):
        self.note(method)
        if method in self.faults and (not self.log or self.events().count(method) <= self.times):
            FAULTS[self.faults[method]]()

    def events(self):
        return self.log.read_text().split()

    def observe(self):
        return np.array([self.seed] + [self.steps] * 255)

    def reset(self, *, seed=None, options=None):
        self.enter("reset")
        super().reset(seed=seed)
        self.seed, self.steps = self.seed if seed is None else seed, 0
        return self.observe(), {"options": options} if options else {}

    def step(self, action):
        self.enter("step")
        if action:
            list(FAULTS.values())[action - 1]()
        self.steps += 1
        return self.observe(), self.gain * self.steps, self.steps == self.length, False, {}

    def close(self):
        self.enter("close")


def push_right(observations):
    return np.ones(len(observations), int)


def action_for(fault, env, n=4):
    actions = np.zeros(n, int)
    actions[env] = 1 + list(FAULTS).index(fault)
    return actions


def counters(n=4, folder=None, faulty=2, faults=None, **options):
    return [
        partial(Counter, i, folder, faults if i == faulty else None, **options) for i in range(n)
    ]


def events(folder, env):
    return Path(folder, f"env{env}").read_text().split()


def program_pids(folder):
    return [int(pid) for file in Path(folder).glob("programs*") for pid in file.read_text().split()]


class Unseeded(Scripted):
    def __init__(self):
        super().__init__(spaces.Box(0, 1, (2,)))

    def reset(self, *, seed=None, options=None):
        return np.random.random(2), {}

    def step(self, action):
        return np.random.random(2), 0, False, False, {}


class Communal(Scripted):
    steps = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        Communal.steps += 1
        return 0, Communal.steps, False, False, {}


class Hashed(Scripted):
    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, int("".join(set("123456"))), False, False, {}


class Steady(Scripted):
    def reset(self, *, seed=None, options=None):
        return self.result[0], {}


class SlowReset(Counter):
    action_space = spaces.Discrete(1)

    def __init__(self):
        super().__init__(length=50)

    def reset(self, **arguments):
        time.sleep(0.1)
        return super().reset(**arguments)


def noisy():
    os.write(1, b"a banner\n")
    return Steady()


out_of_bounds = partial(Steady, spaces.Dict({"[red]": spaces.Box(0, 1, (1,))}), {"[red]": [2]})
misshapen = partial(Steady, spaces.Box(0, 1, (1,)), [0, 0])
chatty = partial(Steady, info={"a": {"tags": {"x"}}})
raising = partial(Counter, faults={"reset": "raise"})
hanging = partial(Counter, faults={"reset": "block"})


def layered(start=0):
    time.sleep(start)
    env = shmvec.wrappers.NormalizeObservation(Sampler(spaces.Box(-1, 1, (2,))))
    env = gymnasium.wrappers.NormalizeReward(env)
    env = gymnasium.wrappers.TransformReward(env, lambda reward: time.sleep(0.02) or reward)
    return gymnasium.wrappers.TransformObservation(env, lambda each: np.clip(each, -1, 1), None)


def renderer():
    """As with OpenGL, a process that was forked from one that has built it cannot build it."""
    assert os.environ.setdefault("RENDERING_PROCESS", str(os.getpid())) == str(os.getpid())
    return gymnasium.make("CartPole-v1")


class Writer(Counter):
    """Passes a line to `write` at each step, and when it is closed."""

    def __init__(self, write):
        super().__init__()
        self.write = write

    def step(self, action):
        self.write(f"step {self.seed} {self.steps}")
        return super().step(action)

    def close(self):
        self.write(f"close {self.seed}")
