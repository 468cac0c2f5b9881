"""Limits the workers' thread pools of BLAS, OpenMP and torch, and makes OpenMP safe to fork."""

import os
import sys
from typing import Any

import threadpoolctl

from shmvec.system.resources import usable_cpus

_PAUSE_SOFT = 1  # omp_pause_soft


class ThreadLimits:
    """Gives each worker's thread pools an equal share of the CPUs.

    The limits are chosen in the caller and applied in the keeper. The workers inherit the result.
    """

    def __init__(self, workers: int) -> None:
        chosen = os.environ.get("OMP_NUM_THREADS")
        self._threads = max(1, usable_cpus() // workers) if chosen is None else None
        if chosen and chosen.isdigit() and "RAY_RAYLET_PID" in os.environ:
            # Ray sets OMP_NUM_THREADS to the number of the actor's CPUs, which the workers share.
            self._threads = max(1, int(chosen) // workers)
        self._libraries: Any = None
        self._unsafe: list[Any] = []

    def before_fork(self) -> None:
        """Ends this thread's pool of GNU OpenMP threads. The next parallel region starts a new one.

        Otherwise a forked process would wait forever for the pool's threads. Other OpenMP runtimes
        deal with a fork themselves.
        """
        self._libraries = threadpoolctl.ThreadpoolController()
        for library in self._libraries.select(prefix="libgomp").lib_controllers:
            pause = getattr(library.dynlib, "omp_pause_resource_all", None)  # from GCC 9
            if pause is None or pause(_PAUSE_SOFT) != 0:
                self._unsafe.append(library)

    def apply(self) -> None:
        """Sets the limits in this process.

        A number of threads that the user has set stays, unless it would make the workers hang.
        """
        libraries, self._libraries = self._libraries, None
        if threads := self._threads:
            limits = {"openmp": threads}
            if not {"OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
                limits["blas"] = threads
            # These variables limit the libraries that are loaded later. OpenBLAS and MKL follow
            # OMP_NUM_THREADS too.
            os.environ["OMP_NUM_THREADS"] = str(threads)
            os.environ.setdefault("VECLIB_MAXIMUM_THREADS", str(threads))
            (libraries or threadpoolctl.ThreadpoolController()).limit(limits=limits)
            if (torch := sys.modules.get("torch")) and "MKL_NUM_THREADS" not in os.environ:
                torch.set_num_threads(threads)
        while self._unsafe:
            self._unsafe.pop().set_num_threads(1)  # with one thread, OpenMP does not use its pool
