"""These need RLlib's venv, and only run under .ci/loopback."""

import os
import socket
import time
from pathlib import Path

import psutil
import pytest
import ray
from support import gone

NODE = {"num_gpus": 0, "resources": {"TPU": 0}, "include_dashboard": False}


@pytest.fixture(scope="session", autouse=True)
def only_on_loopback():
    outside = [name for name, stats in psutil.net_if_stats().items() if stats.isup and name != "lo"]
    if outside or not os.environ.get("SHMVEC_LOOPBACK"):
        pytest.exit(f"run these through .ci/loopback; {socket.gethostname()} has {outside}", 2)
    # Actors import the test modules and tests/envs.py.
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, Path(__file__).parents[:2]))


@pytest.fixture
def node_options():
    return dict(NODE)


@pytest.fixture(scope="module")
def cluster():
    ray.init(address="local", num_cpus=6, _node_ip_address="127.0.0.1", **NODE)
    yield
    ray.shutdown()


def holders():
    """The processes that map a segment or belong to an env."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        try:
            marked = any(name.startswith("SHMVEC_WORKER") for name in process.environ())
            if marked or "memfd:shmvec" in Path(f"/proc/{process.pid}/maps").read_text():
                found.add(process.pid)
        except (psutil.Error, OSError):
            continue
    return {pid for pid in found if not gone(pid)}


@pytest.fixture(autouse=True)
def no_leaks(helpers_of_multiprocessing):
    """In place of the general check, since Ray keeps processes and sockets of its own."""
    yield
    deadline = time.monotonic() + 15
    while holders() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not holders()
