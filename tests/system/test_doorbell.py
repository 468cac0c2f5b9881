import multiprocessing
import pickle
import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest
from gymnasium import spaces
from support import interrupter, start_script

import shmvec
from shmvec import Doorbell, SharedBuffer


def test_rings_are_counted_and_consumed():
    with Doorbell(40) as bell:
        for channel in (1, 1, 33):
            bell.ring(channel)
        assert not bell.wait(0, timeout=0.01)
        assert not bell.wait_all([0, 1, 33], timeout=0)
        assert bell.wait_any() == [1, 33]
        assert bell.wait_all([1, 1]) and bell.wait_any(timeout=0) == []
        with pytest.raises(IndexError):
            bell.ring(40)
        with pytest.raises(TypeError, match="timeout=1"):
            bell.wait(1.0)
        with pytest.raises(ValueError, match="no channel"):
            bell.wait_any([])
    with pytest.raises(ValueError, match="closed"):
        bell.ring()


def double(pipe):
    buffer, bell = pipe.recv()
    for _ in range(500):
        bell.wait(0)
        buffer.write(1, 2 * buffer.read_row(0))
        bell.ring(1)


def test_both_reach_a_running_process(context):
    ctx = multiprocessing.get_context(context)
    ours, theirs = ctx.Pipe()
    process = ctx.Process(target=double, args=(theirs,))
    process.start()
    with ours, theirs, SharedBuffer(spaces.Discrete(9999), 2) as buffer, Doorbell(2) as bell:
        ours.send((buffer, bell))
        for i in range(500):
            buffer.write(0, i)
            bell.ring(0)
            assert bell.wait(1) and buffer.read_row(1) == 2 * i
    process.join()


def test_ctrl_c_ends_a_wait():
    with Doorbell() as bell, interrupter() as interrupt, pytest.raises(KeyboardInterrupt):
        interrupt(0.05)
        bell.wait()


@pytest.mark.slow
def test_cython_code_can_cimport_the_writer(tmp_path):
    (tmp_path / "fast_env.pyx").write_text(
        "from shmvec.native.buffer cimport Buffer\n"
        "def fill(Buffer buffer):\n"
        "    buffer.write_row(1, 7)\n"
    )
    (tmp_path / "setup.py").write_text(
        "import numpy, setuptools, shmvec, Cython.Build\n"
        "extension = setuptools.Extension('fast_env', ['fast_env.pyx'],"
        " include_dirs=[numpy.get_include()])\n"
        "setuptools.setup(ext_modules=Cython.Build.cythonize(extension,"
        f" include_path=[{str(Path(shmvec.__file__).parents[1])!r}]))\n"
    )
    use = (
        "import fast_env, gymnasium, shmvec\n"
        "buffer = shmvec.SharedBuffer(gymnasium.spaces.Discrete(9), 2)\n"
        "fast_env.fill(buffer)\n"
        "print(buffer.read())"
    )
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "-i"], cwd=tmp_path, check=True)
    assert subprocess.check_output([sys.executable, "-c", use], cwd=tmp_path) == b"[0 7]\n"


def test_an_unrelated_process_attaches_by_name(tmp_path):
    source = """
        from multiprocessing import resource_tracker, shared_memory
        import shmvec
        memory = shared_memory.SharedMemory(sys.argv[1])
        if sys.platform != "win32":  # which has no resource tracker
            resource_tracker.unregister(memory._name, "shared_memory")
        with shmvec.Doorbell(2, memory) as bell:
            memory.close()
            for _ in range(200):
                assert bell.wait(0, timeout=30)
                bell.ring(1)
    """
    memory = SharedMemory(create=True, size=Doorbell.required_nbytes(2))
    try:
        with Doorbell(2, memory) as bell:
            bell.ring(0)  # before the other has attached
            with start_script(tmp_path, source, memory.name) as process:
                for _ in range(200):
                    assert bell.wait(1, timeout=30)
                    bell.ring(0)
                assert process.wait() == 0
    finally:
        memory.close()
        memory.unlink()


def test_over_a_plain_buffer():
    memory = memoryview(bytearray(Doorbell.required_nbytes(3) + 4))
    with Doorbell(3, memory) as first, Doorbell(3, memory) as second:
        first.ring(2)
        assert second.wait_any(timeout=5) == [2] and not first.wait(2, timeout=0.01)
        with pytest.raises(TypeError, match="plain buffer"):
            pickle.dumps(first)
    with pytest.raises(ValueError, match="are needed"):
        Doorbell(4, memory)
    with pytest.raises(ValueError, match="multiple of 4"):
        Doorbell(3, memory[1:])
    with pytest.raises(TypeError, match="attach by name"):
        Doorbell(3, "psm_name")
