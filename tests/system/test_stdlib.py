"""The standard library's private names still do what shmvec counts on."""

import ctypes
import functools
import logging
import multiprocessing
import os
import pickle
import re
import weakref
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest
from support import eventually, run_script

import shmvec
from shmvec.system import stdlib, stdlib_posix


def exit_if_unmanaged_and_free(code):
    os._exit(code + multiprocessing.current_process().daemon)


def start_and_wait(context):
    process = stdlib_posix.start_unmanaged(context, "child", exit_if_unmanaged_and_free, 7)
    children = multiprocessing.active_children()
    eventually(lambda: process.poll() is not None, 30)
    return children, process.pid > 0, process.poll()


def test_start_unmanaged(context):
    assert start_and_wait(context) == ([], True, 7)


def test_start_unmanaged_in_a_daemon_that_inherited_a_forkserver(context):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(start_and_wait, [context]) == ([], True, 7)


def test_a_forked_process_frees_nothing_that_exit_handlers_own(tmp_path):
    source = """
        import atexit, gc, os
        from shmvec.system import stdlib, stdlib_posix
        class Client:
            def __del__(self):
                print("freed in the", "parent" if os.getpid() == parent else "child", flush=True)
            def close(self):
                pass
        def child():
            stdlib.forget_exit_handlers()
            gc.collect()
        parent = os.getpid()
        atexit.register(Client().close)
        os.waitpid(stdlib_posix.start_unmanaged("fork", "child", child).pid, 0)
    """
    assert "child" not in run_script(tmp_path, source)


def test_exit_handlers_are_forgotten_and_run(tmp_path):
    source = """
        import atexit, os, weakref
        from shmvec.system import stdlib, stdlib_posix
        def register(whose):
            atexit.register(print, whose, "atexit")
            weakref.finalize(register, print, whose, "weakref")
            stdlib.finalizer(register, lambda: print(whose, "finalizer"), 0)
        register("parent's")
        if os.fork() == 0:
            stdlib.forget_exit_handlers()
            register("child's")
            stdlib.run_exit_handlers()
            sys.stdout.flush()
        else:
            os.wait()
        os._exit(0)
    """
    lines = sorted(run_script(tmp_path, source).splitlines())
    assert lines == ["child's atexit", "child's finalizer", "child's weakref"]


def test_what_finalize_watches_and_the_log_handlers_are_found():
    handler = logging.NullHandler()
    finalize = weakref.finalize(handler, int)
    assert handler in stdlib.log_handlers() and finalize.peek() in stdlib.watched_by_finalize()


def test_finalizers_run_once_and_by_priority(tmp_path):
    source = """
        import multiprocessing
        from shmvec.system import stdlib, stdlib_posix
        def child():
            early = stdlib.finalizer(child, lambda: print("early"), 0)
            early(), early()
            stdlib.finalizer(lambda: 0, lambda: print("collected"), 0)
            for priority in (2, 1, 3):
                late = stdlib.finalizer(child, lambda p=priority: print(p), priority)
            print(early.still_active(), late.still_active())
        multiprocessing.get_context("fork").Process(target=child).start()
    """
    assert run_script(tmp_path, source) == "early\ncollected\nFalse True\n3\n2\n1\n"


def test_the_descriptor_of_shared_memory_can_be_passed():
    memory = SharedMemory(create=True, size=4)
    memory.buf[:] = b"abcd"
    ticket = stdlib.duplicate_for_pickle(stdlib.shared_memory_descriptor(memory))
    memory.close()
    memory.unlink()
    with open(pickle.loads(pickle.dumps(ticket)).detach(), "rb") as file:
        assert file.read() == b"abcd"


def test_a_lock_is_pickled_as_if_for_a_new_process():
    lock = multiprocessing.get_context("spawn").Lock()
    with stdlib.as_if_starting_a_process(int):
        copy = pickle.loads(pickle.dumps(lock))
    with lock:
        assert not copy.acquire(block=False)
    with pytest.raises(RuntimeError, match="inheritance"):
        pickle.dumps(lock)


def test_no_other_module_uses_private_names():
    private = (
        r"\b(atexit|logging|weakref|threading|multiprocessing)(\.\w+)*\._[a-z]"
        r"|multiprocessing(\.| import )(util|context|reduction|resource_sharer|forkserver)\b"
    )
    for file in Path(shmvec.__file__).parent.rglob("*.py"):
        assert file.stem.startswith("stdlib") or not re.search(private, file.read_text()), file


def test_threads_are_joined_as_at_exit(tmp_path):
    source = """
        import concurrent.futures, os, time
        from shmvec.system import stdlib, stdlib_posix
        pool = concurrent.futures.ThreadPoolExecutor()
        pool.submit(lambda: time.sleep(0.1) or print("done", flush=True))
        stdlib.join_threads()
        os._exit(0)
    """
    assert run_script(tmp_path, source) == "done\n"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_main_module_can_be_hidden_and_sees_our_environment(method, tmp_path):
    source = """
        import os, time
        from shmvec.system import stdlib, stdlib_posix
        from support import eventually
        def run():
            process = stdlib_posix.start_unmanaged(sys.argv[1], "child", time.sleep, 0)
            eventually(lambda: process.poll() == 0, 30)
        print(os.environ.get("LEVEL"), flush=True)
        if __name__ == "__main__":
            with stdlib.main_module_hidden():
                run()
            os.environ["LEVEL"] = "2"
            run()
    """
    assert run_script(tmp_path, source, method) == "None\n2\n"


def test_reducers_are_those_for_what_processes_share():
    shared = [*multiprocessing.Pipe(), multiprocessing.RawValue("i")]
    assert all(map(stdlib.reducer_for, shared))
    assert not any(map(stdlib.reducer_for, [ctypes.c_int(), functools.partial(print), 1]))
