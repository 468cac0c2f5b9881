"""All that a forked worker would otherwise share with the caller, or wait for in vain.

A fork copies the caller's memory and descriptors, but only the thread that forks. So:

- The worker must not free its copies of the caller's objects. A finalizer could delete something of
  the caller's, such as a temporary folder. This module keeps them alive.
- Open files have shared offsets, copied buffers and copied compressors: see `reading` and
  `writing`.
- Log handlers may rely on a thread, or open their file late: see `logs`.
- The other threads are gone, and their locks stay taken: see `threads`.
- Arrays over shmvec's own shared memory need pages of their own. That holds for any fork, also a
  DataLoader's, so csrc/system/ownership.pyx sees to it inside fork() itself.

`Inheritance` has a method for each of the three processes that take part.
"""

import gc
import threading
from logging.handlers import QueueListener
from random import Random
from typing import Any

from gymnasium import Env, Space
from numpy.random import Generator, RandomState

from shmvec.native.heap import objects_with_finalizers
from shmvec.processes.closing import Inherited
from shmvec.processes.posix.inheritance import logs, reading, threads, writing
from shmvec.system.segment import Descriptor
from shmvec.system.stdlib import forget_exit_handlers, watched_by_finalize

RANDOM_SOURCES = Generator, RandomState, Random, Space, Env


class Inheritance(Inherited):
    """Prepares for a fork, and then sets the guard and each worker apart from the caller."""

    def __init__(self) -> None:
        self._kept: list[Any] = []
        self._found: list[Any] = []  # the objects with finalizers, which include all files
        self._ids: set[int] = set()
        self._inputs: list[reading.Input] | None = None
        self._outputs: writing.Outputs | None = None

    def in_caller(self) -> None:
        """Runs just before the caller forks the guard. Under forkserver it does not run."""
        self._find()
        writing.flush_before_fork(self._found)
        logs.share_late_files()
        threads.await_imports()
        self._inputs = reading.find_inputs(self._found)

    def in_guard(self) -> None:
        """Runs in the guard, which all workers descend from."""
        threads.forget_others()
        # The search is made here if `in_caller` has not run, or if it has missed objects because
        # they were frozen.
        if self._inputs is None or gc.get_freeze_count():
            gc.unfreeze()
            self._find()
        gc.freeze()  # collecting the caller's objects would write to their pages, and so copy them
        self._ids = set(map(id, self._found))
        if self._inputs is None:
            self._inputs = reading.find_inputs(self._found)
        self._outputs = writing.Outputs(self._found)
        logs.bypass_queues(self._found)

    def in_worker(self) -> None:
        """Runs in each new process of a worker, before it builds an env."""
        forget_exit_handlers()
        reading.make_own(self._inputs or [], self._found)

    def holds(self, file: Any) -> bool:
        return id(file) in self._ids

    def random_sources(self) -> list[Any]:
        """Returns the objects of RANDOM_SOURCES: those inherited, which are frozen, and others."""
        found = {id(each): each for each in self._found + objects_with_finalizers(RANDOM_SOURCES)}
        return [each for each in found.values() if issubclass(type(each), RANDOM_SOURCES)]

    def finish(self) -> list[str]:
        return self._outputs.finish() if self._outputs else []

    def _find(self) -> None:
        # Descriptors are not kept alive. Those of other engines must be closed here, or their
        # memory would outlive those engines.
        found = objects_with_finalizers(also=(threading.local, QueueListener, *RANDOM_SOURCES))
        self._found = [each for each in found if Descriptor not in type(each).__mro__]
        self._kept += [self._found, watched_by_finalize(), threads.data_of_threads(self._found)]
