"""The thread pools of BLAS, OpenMP and torch, in processes that are forked beside them."""

import os
import sys
from typing import Any

import threadpoolctl

from shmvec.system.resources import usable_cpus

_PAUSE_SOFT = 1  # omp_pause_soft


class ThreadLimits:
    """Made in the caller, and applied in the keeper. The workers inherit the result."""

    def __init__(self, workers: int) -> None:
        chosen = os.environ.get("OMP_NUM_THREADS")
        self._threads = max(1, usable_cpus() // workers) if chosen is None else None
        if chosen and chosen.isdigit() and "RAY_RAYLET_PID" in os.environ:
            self._threads = max(1, int(chosen) // workers)  # Ray sets it, to an actor's CPUs
        self._libraries: Any = None
        self._unsafe: list[Any] = []

    def before_fork(self) -> None:
        """Ends this thread's pool of GNU OpenMP, which the next parallel region starts again.

        A forked process would wait forever for the pool's threads. Other runtimes see to that.
        """
        self._libraries = threadpoolctl.ThreadpoolController()
        for library in self._libraries.select(prefix="libgomp").lib_controllers:
            pause = getattr(library.dynlib, "omp_pause_resource_all", None)  # from GCC 9
            if pause is None or pause(_PAUSE_SOFT) != 0:
                self._unsafe.append(library)

    def apply(self) -> None:
        """Whatever the user has set stays, unless it would hang."""
        libraries, self._libraries = self._libraries, None
        if threads := self._threads:
            limits = {"openmp": threads}
            if not {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
                limits["blas"] = threads
            # These are for libraries that are loaded later. OpenBLAS and MKL follow the first.
            os.environ["OMP_NUM_THREADS"] = str(threads)
            os.environ.setdefault("VECLIB_MAXIMUM_THREADS", str(threads))
            (libraries or threadpoolctl.ThreadpoolController()).limit(limits=limits)
            if (torch := sys.modules.get("torch")) and "MKL_NUM_THREADS" not in os.environ:
                torch.set_num_threads(threads)
        while self._unsafe:
            self._unsafe.pop().set_num_threads(1)  # a team of one needs no pool
