"""Microbenchmarks of create, write and read beside Gymnasium's: pytest bench/test_buffers.py"""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import utils
from workloads import floats, image, nested

import shmvec

SPACES = {"floats": floats(), "nested": nested(), "camera": image(480, 640, 3)}
FUNCTIONS = {"gymnasium": utils, "shmvec": shmvec}
N = 16

pytestmark = [pytest.mark.parametrize("name", SPACES), pytest.mark.benchmark(max_time=0.5)]


@pytest.mark.parametrize("api", ["SharedBuffer", *FUNCTIONS])
def test_create(benchmark, name, api):
    benchmark.group = f"create {name}"
    create = shmvec.SharedBuffer if api == "SharedBuffer" else FUNCTIONS[api].create_shared_memory
    assert benchmark(create, SPACES[name], N) is not None


def prepared(space, api):
    """The calls that write one value to row 3 and read the batch, and what row 3 must then be."""
    value = space.sample()
    if api == "SharedBuffer":
        buffer = shmvec.SharedBuffer(space, N)
        write, read = partial(buffer.write, 3, value), buffer.read
    else:
        module = FUNCTIONS[api]
        memory = module.create_shared_memory(space, N)
        write = partial(module.write_to_shared_memory, space, 3, value, memory)
        read = partial(module.read_from_shared_memory, space, memory, N)
    write()
    return write, read, first_leaf(value)


def first_leaf(tree):
    return tree["arms"][0]["angles"] if isinstance(tree, dict) else tree


@pytest.mark.parametrize("api", ["SharedBuffer", *FUNCTIONS])
def test_write(benchmark, name, api):
    benchmark.group = f"write {name}"
    write, read, expected = prepared(SPACES[name], api)
    benchmark.pedantic(write, rounds=200, iterations=20 if name == "camera" else 200)
    assert np.array_equal(first_leaf(read())[3], expected)


def test_plain_copy(benchmark, name):
    """The floor for a write: the same bytes, copied into a row of an ordinary array."""
    benchmark.group = f"write {name}"
    buffer = shmvec.SharedBuffer(SPACES[name], 1)
    source = np.random.default_rng(0).integers(256, size=buffer.nbytes, dtype=np.uint8)
    target = np.ones((N, buffer.nbytes), np.uint8)[3]
    copy = partial(memoryview(target).__setitem__, slice(None), memoryview(source))
    benchmark.pedantic(copy, rounds=200, iterations=20 if name == "camera" else 200)
    assert np.array_equal(target, source)


@pytest.mark.parametrize("api", ["SharedBuffer", *FUNCTIONS])
def test_read(benchmark, name, api):
    benchmark.group = f"read {name}"
    _, read, expected = prepared(SPACES[name], api)
    assert np.array_equal(first_leaf(benchmark(read))[3], expected)
