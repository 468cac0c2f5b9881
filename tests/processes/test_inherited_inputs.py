"""Each worker reads the caller's open files from a place of its own."""

import errno
import gzip
import os
import tempfile

import numpy as np
import pytest
from envs import Counter, action_for
from support import run_script, vector

DATA = np.arange(1 << 15, dtype=np.int32)
OPENERS = {
    "buffered": lambda path: path.open("rb"),
    "raw": lambda path: path.open("rb", buffering=0),
    "for update": lambda path: path.open("r+b"),
    "compressed": lambda path: gzip.GzipFile(path.with_suffix(".gz")),
}


def numbers_from(file, count=3000):
    return np.frombuffer(file.read(4 * count), np.int32).tolist()


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
def test_each_env_reads_an_open_file_as_if_it_were_its_own(opener, tmp_path, monkeypatch):
    DATA.tofile(path := tmp_path / "data")
    path.with_suffix(".gz").write_bytes(gzip.compress(DATA.tobytes(), 0))
    with opener(path) as file:
        monkeypatch.setattr(Counter, "file", file, raising=False)
        numbers_from(file, 7)
        path.unlink()
        with vector([Counter] * 3, context="fork", max_restarts=1) as envs:
            envs.reset()
            assert numbers_from(file) == list(range(7, 3007))
            first = envs.apply(lambda env: numbers_from(env.file))
            envs.step(action_for("exit", 1, 3))
            second = envs.apply(lambda env: numbers_from(env.file))
        assert numbers_from(file) == list(range(3007, 6007))
    assert first == (list(range(7, 3007)),) * 3
    assert second == (list(range(3007, 6007)), first[0], list(range(3007, 6007)))


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_file_for_update_keeps_its_place_and_seeks_rightly(method, tmp_path):
    source = """
        import shmvec
        from envs import Counter
        data = open("data", "r+b")
        data.read(2)
        def read(env):
            data = sys.modules["__main__"].data
            return data.read(2), data.seek(5), data.read(2)
        if __name__ == "__main__":
            with shmvec.ShmVectorEnv([Counter] * 2, context=sys.argv[1]) as envs:
                assert envs.apply(read) == ((b"cd", 5, b"fg"),) * 2, envs.apply(read)
    """
    (tmp_path / "data").write_bytes(b"abcdefghijklmnop")
    run_script(tmp_path, source, method, cwd=tmp_path)


@pytest.mark.parametrize("buffering", [-1, 0])
def test_envs_seek_in_a_file_that_the_caller_has_just_written(buffering, monkeypatch):
    with tempfile.TemporaryFile(buffering=buffering) as file:
        file.write(DATA.tobytes())
        monkeypatch.setattr(Counter, "file", file, raising=False)
        with vector([Counter] * 3, context="fork") as envs:
            envs.apply(lambda env: env.file.seek(40))
            read = envs.apply(lambda env: numbers_from(env.file))
        assert read == (list(range(10, 3010)),) * 3 and file.tell() == DATA.nbytes


def test_a_file_past_the_limit_on_descriptors_is_never_read_wrongly(tmp_path):
    source = """
        import os, resource, shmvec
        os.dup2(os.open(__file__, os.O_RDONLY), 300)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with shmvec.make_vec("CartPole-v1", 2, vector_kwargs={"context": "fork"}) as envs:
            print(envs.reset()[0].shape)
            try:
                envs.apply(lambda env: os.read(300, 5))
            except OSError as error:
                print(error.errno, os.lseek(300, 0, os.SEEK_CUR))
    """
    assert run_script(tmp_path, source) == f"(2, 4)\n{errno.EBADF} 0\n"


def test_a_file_that_the_main_module_reads_under_forkserver(tmp_path):
    source = """
        import shmvec
        from envs import Counter
        data = open("data", "rb", buffering=0)
        def read(env):
            return sys.modules["__main__"].data.read(2)
        if __name__ == "__main__":
            for _ in range(2):
                with shmvec.ShmVectorEnv([Counter] * 2, context="forkserver") as envs:
                    assert envs.apply(read) == (b"ab", b"ab")
    """
    (tmp_path / "data").write_bytes(b"abcdefgh")
    run_script(tmp_path, source, cwd=tmp_path)


def test_each_env_goes_on_listing_the_callers_folder_from_its_own_place(tmp_path):
    for number in range(3000):  # which is more than the C library reads at once
        (tmp_path / f"level{number}").touch()

    def make():
        env = Counter()
        env.names = [each.name for each in left]
        return env

    with os.scandir(tmp_path) as left:
        next(left)
        with vector([make] * 2, context="fork") as envs:
            assert envs.get_attr("names") == ([each.name for each in left],) * 2
