"""Writing and reading, on heap memory between canaries so that sanitizers see every overrun."""

import decimal
import pickle
from collections import OrderedDict
from contextlib import nullcontext

import numpy as np
import pytest
from envs import SPACES, UNSIZED_SPACES, Colour
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given
from hypothesis import strategies as st
from strategies import DISGUISES, disguised, nested_spaces, scaled
from support import assert_same

import shmvec
from shmvec import SharedBuffer


def batch_of(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


def on_heap(space, n):
    return SharedBuffer(space, n, np.zeros(SharedBuffer.required_nbytes(space, n), np.uint8))


@given(nested_spaces, st.integers(1, 4), st.sampled_from(list(DISGUISES)), st.integers(0, 9))
def test_any_space_in_any_disguise(space, n, how, seed):
    space.seed(seed)
    values = [space.sample() for _ in range(n)]
    memory = np.full(SharedBuffer.required_nbytes(space, n) + 6, 0xA5, np.uint8)
    buffer = SharedBuffer(space, n, memory[3:-3])
    for index in reversed(range(n)):
        buffer.write(index, disguised(space, values[index], how))
    assert_same(buffer.read(), batch_of(space, values))
    assert_same(buffer.read_row(n - 1), values[-1])
    assert_same(buffer.gather([n - 1, 0, 0]), batch_of(space, [values[-1], values[0], values[0]]))
    assert {*memory[:3], *memory[-3:]} == {0xA5}


@pytest.mark.parametrize("name", SPACES)
def test_batch_writes(name):
    space = SPACES[name]
    values = [space.sample() for _ in range(42)]
    buffer = on_heap(space, 40)
    buffer.write_batch(batch_of(space, values[:40]))
    buffer.write_batch(batch_of(space, values[40:]), np.array([7, 3]))
    values[7], values[3] = values[40:]
    assert_same(buffer.read(), batch_of(space, values[:40]))


def test_a_batch_may_be_a_view_of_the_buffer():
    buffer = on_heap(spaces.Box(0, 9, (2,), int), 3)
    buffer.write_batch([[0, 1], [2, 3], [4, 5]])
    buffer.write_batch(buffer.read()[::-1])
    assert buffer.read().tolist() == [[4, 5], [2, 3], [0, 1]]


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return np.array([1, 2])


@pytest.mark.parametrize(
    ("dtype", "value", "stored"),
    [
        ("u1", [255.0, 0.0], [255, 0]),
        ("u1", np.array([True, False]), [1, 0]),
        ("i1", np.array([-128, 127]), [-128, 127]),
        ("u8", [2**64 - 1, 1], [2**64 - 1, 1]),
        ("i8", [2**62 + 1, 1.0], [2**62 + 1, 1]),
        ("?", [0, 1.0], [False, True]),
        ("f4", [decimal.Decimal("0.5"), 2**70], [0.5, 2.0**70]),
        ("f4", ArrayLike(), [1, 2]),
        ("f8", range(2), [0, 1]),
    ],
)
def test_other_types_that_hold_the_same_value(dtype, value, stored):
    buffer = on_heap(spaces.Box(0, 1, (2,), np.dtype(dtype)), 1)
    buffer.write(0, value)
    assert buffer.read()[0].tolist() == stored


BAD_NUMBERS = [300, -1, 0.9, np.nan, np.inf, 2**70, np.uint64(256), np.float32(256), None, "7", 1j]


@pytest.mark.parametrize("bad", BAD_NUMBERS, ids=repr)
@pytest.mark.parametrize("wrap", [lambda x: [1, x], lambda x: np.array([1, x])])
def test_bad_numbers_are_refused_and_nothing_is_written(bad, wrap):
    buffer = on_heap(spaces.Dict(a=spaces.Discrete(9), b=spaces.Box(0, 255, (2,), np.uint8)), 1)
    with pytest.raises(ValueError, match=r"value\['b'\]"):
        buffer.write(0, {"a": 5, "b": wrap(bad)})
    assert buffer.read()["a"] == 0


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), r"shape \(3, 2\), expected \(2, 3\)"),
        (spaces.Box(0, 1, (2, 3)), np.zeros(6, np.float32), r"shape \(6,\)"),
        (spaces.Box(0, 1, (2, 3)), 0.0, r"shape \(\)"),
        (spaces.Box(0, 1, (2,)), [[1], [1, 2]], "cannot be read as an array"),
        (spaces.Box(0, 1, (2,)), [1, None], "None"),
        (spaces.Discrete(2), 2**63, "cannot represent"),
        (spaces.Discrete(2), float(2**63), "cannot represent"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, r"value\['a'\] is missing"),
        (spaces.Dict(a=spaces.Discrete(2)), OrderedDict(), r"value\['a'\] is missing"),
        (spaces.Dict(a=spaces.Discrete(2)), None, "expected a dict"),
        (spaces.Tuple([spaces.Discrete(2)]), (0, 0), "has 2 items, expected 1"),
        (spaces.Tuple([spaces.Text(1)]), "a", "expected a tuple"),
        (spaces.Text(2), "abc", "has 3 characters"),
        (spaces.Text(2), "a!", "'!'"),
        (spaces.Text(2), 5, "expected a string"),
        (SPACES["one_of"], (2, 0), "chooses space 2 of 2"),
        (SPACES["one_of"], 0, r"expected \(index, value\)"),
    ],
)
def test_wrong_structure(space, value, message):
    with pytest.raises(ValueError, match=message):
        on_heap(space, 1).write(0, value)


@pytest.mark.parametrize("index", [-1, 2, 2**70])
def test_index_out_of_range(index):
    buffer = on_heap(spaces.Discrete(5), 2)
    for attempt in (
        lambda: buffer.write(index, 1),
        lambda: buffer.write_batch([1, 1], [0, index]),
        lambda: buffer.read_row(index),
        lambda: buffer.gather([index]),
    ):
        with pytest.raises(IndexError):
            attempt()
    assert not buffer.read().any()


def test_a_mask_is_not_taken_for_indices():
    with pytest.raises(TypeError, match="mask"):
        on_heap(spaces.Discrete(5), 2).gather(np.array([True, False]))


def test_foreign_bytes_are_refused_on_read():
    buffer = SharedBuffer(SPACES["one_of"], 1, bytearray(b"\x7f" * 1024))
    with pytest.raises(ValueError, match="chooses space"):
        buffer.read()


@pytest.mark.parametrize("name", ["sequence", "graph", "custom"])
def test_unsized_spaces_are_refused_with_their_path(name):
    with pytest.raises(TypeError, match=r"value\['a'\]\[0\].*no fixed size"):
        SharedBuffer(spaces.Dict(a=spaces.Tuple([UNSIZED_SPACES[name]])), 1)


def test_limits_on_nesting_and_size():
    deep = wide = spaces.Discrete(2)
    for _ in range(33):
        deep = spaces.Tuple([deep])
    for _ in range(30):
        wide = spaces.Tuple([wide, wide])
    with pytest.raises(ValueError, match="32 levels"):
        SharedBuffer(deep, 1)
    with pytest.raises(ValueError, match="16384 parts"):
        SharedBuffer(wide, 1)


def test_a_registered_space():
    class Shade(Colour):
        pass

    shmvec.register_space(
        Shade,
        storage=lambda space: spaces.Text(20, charset="abcdefghijklmnopqrstuvwxyz "),
        encode=lambda space, value: " ".join(value),
        decode=lambda space, stored: set(stored.split()),
    )
    buffer = on_heap(spaces.Tuple([Shade()]), 2)
    buffer.write(1, [{"red", "blue"}])
    assert buffer.read() == ((set(), {"red", "blue"}),)


@pytest.mark.parametrize("mapped_twice", [False, True])
def test_keys_and_rows_may_be_swapped_in_place(mapped_twice):
    space = spaces.Dict(a=spaces.Box(0, 9, (1,), int), b=spaces.Box(0, 9, (1,), int))
    with SharedBuffer(space, 2) as buffer:
        buffer.write_batch({"a": [[1], [2]], "b": [[3], [4]]})
        with pickle.loads(pickle.dumps(buffer)) if mapped_twice else nullcontext(buffer) as other:
            views = other.read()
        buffer.write_batch({"a": views["b"][::-1], "b": list(views["a"])})
        assert_same(buffer.read(), {"a": np.array([[4], [3]]), "b": np.array([[1], [2]])})
        buffer.write(0, {"a": views["b"][0], "b": views["a"][0]})
        assert_same(buffer.read_row(0), {"a": np.array([1]), "b": np.array([4])})


def test_an_encoder_may_reuse_its_array():
    class Level(spaces.Space):
        pass

    scratch = np.zeros(1, np.float32)
    shmvec.register_space(
        Level,
        storage=lambda space: spaces.Box(0, 9, (1,)),
        encode=lambda space, value: scratch.fill(value) or scratch,
        decode=lambda space, stored: stored.item(),
    )
    buffer = on_heap(spaces.Tuple([Level(), Level()]), 2)
    buffer.write_batch(([1, 2], [3, 4]))
    assert buffer.read() == ((1, 2), (3, 4))


@pytest.mark.parametrize(
    "memory",
    [np.full(64, None), np.zeros(64, [("a", "O")]), memoryview(np.full(64, None))],
    ids=["array", "field", "view"],
)
def test_memory_that_holds_objects_is_refused(memory):
    with pytest.raises(TypeError, match="Python objects"):
        SharedBuffer(spaces.Discrete(2), 1, memory)


@pytest.mark.parametrize("dtype", ["f8", ">f8", "i4"])
def test_a_dtype_from_outside_numpy(dtype):
    buffer = on_heap(spaces.Box(0, 9, (2,), np.dtype(dtype)), 1)
    with pytest.raises(ValueError, match=r"expected \S+ numbers"):
        buffer.write(0, scaled([2, 4]))
    assert buffer.read().tolist() == [[0, 0]]


@pytest.mark.parametrize(
    "value", [np.ma.array([1, 2], mask=[0, 1]), [1, np.ma.masked], [np.ma.array([1, 2], mask=True)]]
)
def test_masked_values_are_refused(value):
    buffer = on_heap(spaces.Box(0, 9, (2,)), 1)
    with pytest.raises(ValueError, match="masked"):
        buffer.write(0, value)
    buffer.write(0, np.ma.array([1, 2]))
    assert buffer.read().tolist() == [[1, 2]]
