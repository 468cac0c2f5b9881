import multiprocessing
import pickle
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from envs import SPACES
from gymnasium import spaces
from support import assert_same, run_script

from shmvec import SharedBuffer


def test_views_show_later_writes_and_outlive_close():
    with SharedBuffer(spaces.Dict(a=spaces.Box(0, 9, (2,))), 3) as buffer:
        view = buffer.read()["a"]
        buffer.write(1, {"a": [4, 5], "extra": "ignored"})
    with pytest.raises(ValueError, match="closed"):
        buffer.write(0, {"a": [0, 0]})
    del buffer
    assert view.tolist() == [[0, 0], [4, 5], [0, 0]]


def test_another_process_writes(context):
    space = SPACES["nested"]
    value = space.sample()
    with SharedBuffer(space, 2) as buffer:
        process = multiprocessing.get_context(context).Process(target=buffer.write, args=(1, value))
        process.start()
        process.join()
        process.close()
        assert_same(buffer.read_row(1), value)


def test_an_unrelated_process_opens_it_by_name(tmp_path):
    space = spaces.Box(0, 9, (3,))
    memory = SharedMemory(create=True, size=SharedBuffer.required_nbytes(space, 2))
    with SharedBuffer(space, 2, memory) as buffer:
        view = buffer.read()
    source = """
        import gymnasium, shmvec
        from multiprocessing import resource_tracker, shared_memory
        memory = shared_memory.SharedMemory(sys.argv[1])
        if sys.platform != "win32":
            resource_tracker.unregister("/" + memory.name, "shared_memory")
        shmvec.SharedBuffer(gymnasium.spaces.Box(0, 9, (3,)), 2, memory).write(1, [1, 2, 3])
    """
    run_script(tmp_path, source, memory.name)
    memory.close()
    memory.unlink()
    assert view[1].tolist() == [1, 2, 3]


def test_the_documented_layout():
    one_of = spaces.OneOf([spaces.Discrete(9), spaces.Box(0, 9, (1,), np.uint8)])
    space = spaces.Tuple([spaces.Box(0, 9, (20,)), spaces.Text(3), one_of])
    memory = bytearray(SharedBuffer.required_nbytes(space, 2))
    SharedBuffer(space, 2, memory).write(1, (np.full(20, 7), "ab", (1, [5])))
    assert len(memory) == 192 + 4 * 64
    assert np.frombuffer(memory, np.float32, 20, 80).tolist() == [7] * 20
    assert np.frombuffer(memory, np.uint32, 3, 192 + 12).tolist() == [98, 99, 0]
    assert np.frombuffer(memory, np.int64, 2, 256).tolist() == [0, 1]
    assert memory[384:386] == b"\0\5"


def test_unsuitable_memory():
    space = spaces.Box(0, 1, (100,))
    with pytest.raises(ValueError, match="has 10 bytes, but 448 are needed"):
        SharedBuffer(space, 1, bytearray(10))
    with pytest.raises(BufferError):
        SharedBuffer(space, 1, bytes(1000))
    with pytest.raises(TypeError, match="cannot be sent"):
        pickle.dumps(SharedBuffer(space, 1, bytearray(1000)))


def test_larger_than_memory():
    with pytest.raises(MemoryError, match=rf"needs {2**52} bytes of memory, but \d+ are"):
        SharedBuffer(spaces.Box(0, 1, (1024,)), 2**40)


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((3, 2, 2), np.uint8),
        lambda: np.zeros((3, 2, 2), np.uint8, order="F"),
        lambda: np.zeros((6, 2, 2), np.float32)[::2],
    ],
)
def test_gather_into_out(make):
    space = spaces.Dict(
        a=spaces.Box(0, 255, (2, 2), np.uint8), b=spaces.Tuple([spaces.Discrete(9)])
    )
    with SharedBuffer(space, 4) as buffer:
        buffer.write_batch({"a": np.arange(16).reshape(4, 2, 2), "b": ([5, 6, 7, 8],)})
        out, want = {"a": make(), "b": [np.zeros(3, np.int64)]}, buffer.gather([3, 0, 3])
        assert buffer.gather([3, 0, 3], out=out) is out
        assert out["a"].tolist() == want["a"].tolist() and out["b"][0].tolist() == [8, 5, 8]
        buffer.gather([3, 2, 1, 0], out=buffer.read())
        assert buffer.read()["b"][0].tolist() == [8, 7, 6, 5]


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (np.zeros(3, int), ValueError, r"value\[1\] has shape \(3,\), expected \(2,\)"),
        (np.zeros(2, np.int32), ValueError, "cannot hold every int64"),
        (np.zeros(2), ValueError, "cannot hold every int64"),
        (np.zeros(2, object), ValueError, "cannot hold"),
        ([0, 0], TypeError, "not a list"),
        (np.broadcast_to(0, 2), TypeError, "writable"),
        (np.lib.stride_tricks.as_strided(np.zeros(1, int), (2,), (0,)), ValueError, "expanded"),
    ],
)
def test_an_out_that_does_not_fit_is_left_alone(second, error, message):
    with SharedBuffer(spaces.Tuple([spaces.Discrete(9)] * 2), 2) as buffer:
        first = np.full(2, -1)
        with pytest.raises(error, match=message):
            buffer.gather([0, 1], out=(first, second))
        assert first.tolist() == [-1, -1]
    with SharedBuffer(spaces.Text(3), 1) as buffer, pytest.raises(TypeError, match="array"):
        buffer.gather([0], out=np.zeros((1, 3), np.uint32))
