"""The exceptions that shmvec defines. An env's own exceptions keep their types."""

import multiprocessing


class ShmvecError(Exception):
    """The base of the classes below."""


class WorkerDiedError(ShmvecError, RuntimeError):
    """A worker process ended while it held envs."""


class EnvTimeoutError(ShmvecError, multiprocessing.TimeoutError):
    """An env blocked past its timeout, and its worker was killed."""


class EnvError(ShmvecError, RuntimeError):
    """Stands in for an env's exception that could not be pickled or rebuilt."""


class TransportError(ShmvecError, TypeError):
    """A value cannot be sent between processes."""
