"""Gymnasium's three functions and ours, in every mix."""

import itertools
import multiprocessing
from collections import OrderedDict

import numpy as np
import pytest
from envs import SPACES, UNSIZED_SPACES
from gymnasium import spaces
from gymnasium.vector import utils
from support import assert_same

import shmvec
from shmvec import legacy

MIXED = {name: SPACES[name] for name in SPACES.keys() - {"half", "empty", "one_of", "nested"}} | {
    "one_of": spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    "nested": spaces.Dict(a=spaces.Tuple([spaces.Text(4), spaces.Box(0, 1, (2, 3))])),
}


def round_trip(space, values, creator, writer, reader):
    memory = creator.create_shared_memory(space, len(values))
    for index, value in enumerate(values):
        writer.write_to_shared_memory(space, index, value, memory)
    return reader.read_from_shared_memory(space, memory, len(values))


@pytest.mark.parametrize("name", sorted(MIXED))
def test_mixes_with_gymnasium(name):
    space = MIXED[name]
    values = [space.sample() for _ in range(3)]
    want = round_trip(space, values, utils, utils, utils)
    for modules in itertools.product([utils, shmvec], repeat=3):
        assert_same(round_trip(space, values, *modules), want)


@pytest.mark.parametrize("name", ["half", "empty", "one_of", "nested"])
def test_spaces_that_some_versions_of_gymnasium_get_wrong(name):
    space = SPACES[name]
    values = [space.sample() for _ in range(3)]
    want = utils.concatenate(space, values, utils.create_empty_array(space, 3))
    assert_same(round_trip(space, values, shmvec, shmvec, shmvec), want)


def test_bad_input_writes_nothing():
    space = spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 255, (1,), np.uint8)])
    memory = shmvec.create_shared_memory(space, 2)
    with pytest.raises(ValueError, match=r"value\[1\] holds 300"):
        shmvec.write_to_shared_memory(space, 0, (1, [300]), memory)
    for index in (-1, 2):
        with pytest.raises(IndexError):
            shmvec.write_to_shared_memory(space, index, (1, [1]), memory)
    assert not shmvec.read_from_shared_memory(space, memory, 2)[0].any()
    with pytest.raises(MemoryError):
        shmvec.create_shared_memory(space, 2**50)
    with pytest.raises(TypeError):
        shmvec.create_shared_memory(UNSIZED_SPACES["graph"])


def test_registrations_with_gymnasium_keep_working():
    class Negated(spaces.Box):
        pass

    @utils.write_to_shared_memory.register(Negated)
    def _(space, index, value, shared_memory):
        shared_memory[index] = -value[0]

    space = spaces.Dict(a=Negated(-9, 9, (1,)))
    assert round_trip(space, [{"a": [3]}], shmvec, shmvec, shmvec)["a"] == -3


def test_legacy_order_across_processes(context):
    ctx = multiprocessing.get_context(context)
    space = spaces.Dict(a=spaces.Tuple([spaces.Dict(b=spaces.Discrete(9))]))
    memory = legacy.create_shared_memory(space, 2, ctx)
    batch = legacy.read_from_shared_memory(memory, space, 2)
    arguments = 1, {"a": ({"b": 7},)}, memory, space
    process = ctx.Process(target=legacy.write_to_shared_memory, args=arguments)
    process.start()
    process.join()
    process.close()
    assert type(memory) is OrderedDict
    assert_same(batch, OrderedDict(a=(OrderedDict(b=np.array([0, 7])),)))
