"""Every test ends with a check for leaked processes, descriptors and shared memory."""

import collections
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import time

import pytest
from hypothesis import HealthCheck, settings
from leaks import keep_in_sight, resources

START_METHODS = sorted(multiprocessing.get_all_start_methods())

pytest.register_assert_rewrite("batching", "model", "rolling", "support")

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


def pytest_runtest_setup(item):
    for mark in item.iter_markers("linux"):
        if sys.platform != "linux":
            pytest.skip(f"only Linux has {mark.args[0]}")
    for mark in item.iter_markers("posix"):
        if sys.platform == "win32":
            pytest.skip(f"Windows has no {mark.args[0]}")
    for value in getattr(getattr(item, "callspec", None), "params", {}).values():
        method = value.get("context") if type(value) is dict else value
        if type(method) is str and method in {"fork", "forkserver"} - {*START_METHODS}:
            pytest.skip(f"this system has no {method}")


@pytest.fixture(scope="session", autouse=True)
def helpers_of_multiprocessing(tmp_path_factory):
    """These live as long as the interpreter, so they start before anything is counted."""
    keep_in_sight(tmp_path_factory.mktemp("temp"))
    if "forkserver" in START_METHODS:
        from multiprocessing import forkserver, resource_sharer, resource_tracker

        resource_tracker.ensure_running()
        forkserver.set_forkserver_preload(["shmvec"])
        forkserver.ensure_running()
        os.close(resource_sharer.DupFd(0).detach())


@pytest.fixture(scope="session", autouse=True)
def ctrl_c():
    """A shell's background job starts with SIGINT ignored, and so would the tests' scripts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_leaks(helpers_of_multiprocessing):
    before = resources()
    yield
    deadline = time.monotonic() + 3
    while (leaked := resources() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    assert not leaked


@pytest.fixture(params=START_METHODS)
def context(request):
    return request.param


@pytest.fixture(params=[None, 2], ids=["isolated", "packed"])
def setup(request, context):
    """Every start method, with one env per worker and with two."""
    return {"context": context, "num_workers": request.param}
