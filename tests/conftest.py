"""Every test ends with a check for leaked processes, descriptors and shared memory."""

import collections
import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import time
from multiprocessing import forkserver, resource_sharer, resource_tracker
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

from shmvec.native.syscalls import adopt_orphans

pytest.register_assert_rewrite("model", "rolling", "support")

settings.register_profile(
    "shmvec",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("shmvec")


def pytest_addoption(parser):
    parser.addoption("--walk", type=int, default=120, help="moves in each walk of the model test")
    parser.addoption("--all", action="store_true", help="also slow tests, and every combination")


def pytest_collection_modifyitems(config, items):
    """Without --all, a test runs with each value of each parameter, but not with all pairs."""
    if config.getoption("all"):
        return
    by_test, kept = collections.defaultdict(list), set()
    for item in items:
        by_test[item.nodeid.partition("[")[0]].append(item)
    for cases in by_test.values():
        slow = cases[0].get_closest_marker("slow")
        kept.update(itertools.islice(covering(cases), slow and slow.kwargs.get("keep", 0)))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def covering(cases):
    values = {case: parameter_values(case) for case in cases}
    missing = set().union(*values.values())
    while missing:
        yield (best := max(cases, key=lambda case: len(values[case] & missing)))
        missing -= values[best]


def parameter_values(case):
    """A row of one `parametrize` counts as one value."""
    params = dict(case.callspec.params) if hasattr(case, "callspec") else {}
    values = {"the test itself"}
    for mark in case.iter_markers("parametrize"):
        names = (
            mark.args[0].replace(" ", "").split(",") if type(mark.args[0]) is str else mark.args[0]
        )
        values.add(tuple((name, id(params.pop(name))) for name in names))
    return values | {(name, id(value)) for name, value in params.items()}


@pytest.fixture(scope="session", autouse=True)
def helpers_of_multiprocessing():
    """These live as long as the interpreter, so they start before anything is counted."""
    adopt_orphans()  # a leaked process then stays in sight, however it detached
    resource_tracker.ensure_running()
    forkserver.set_forkserver_preload(["shmvec"])
    forkserver.ensure_running()
    os.close(resource_sharer.DupFd(0).detach())


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A shell's background job starts with SIGINT ignored, and so would the tests' scripts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def processes():
    living = set()
    managed = {child.pid for child in multiprocessing.active_children()}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, ChildProcessError):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.add(f"process {process.pid}")
            elif process.pid not in managed:
                os.waitpid(process.pid, os.WNOHANG)
    return living


def descriptors():
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(entry))
    # multiprocessing keeps the arenas of its Arrays, pym-*, for reuse.
    kinds = ("pipe:", "socket:", "/memfd:", "/dev/shm/", "anon_inode:[pidfd]")
    return {
        name
        for name in found
        if (name.startswith(kinds) or "(deleted)" in name) and "pym-" not in name
    }


def shared_memory():
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {line for line in maps if "shmvec" in line and "(deleted)" in line} | {
        name for name in os.listdir("/dev/shm") if name.startswith("shmvec")
    }


def resources():
    return processes() | descriptors() | shared_memory()


@pytest.fixture(autouse=True)
def no_leaks(helpers_of_multiprocessing):
    before = resources()
    yield
    deadline = time.monotonic() + 3
    while (leaked := resources() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    assert not leaked


@pytest.fixture(params=["fork", "forkserver", "spawn"])
def context(request):
    return request.param


@pytest.fixture(params=[None, 2], ids=["isolated", "packed"])
def setup(request, context):
    """Every start method, with one env per worker and with two."""
    return {"context": context, "num_workers": request.param}
