"""`env_index`, by which an env's code learns which env it is."""

import contextlib
from collections.abc import Iterator

from shmvec.native.worker_loop import running_env, set_running_env

# The envs that this process holds, if it is a worker's. If there is only one, all threads are its.
_held: list[int] = []


def env_index(default: int | None = None) -> int:
    """Returns the number of the env that is being built or called.

    Call it in a factory or in an env's methods, to choose a port, a GPU or a file. It counts from
    0, and is the env's row in a batch. No two live envs of one vector env, pool or evaluation have
    the same number:

    - A restarted env has the number of the one that it replaces.
    - With `reset_ahead` and n rows, the second env of row i has the number n + i.
    - In an evaluation it is below `num_envs`, and is the env's entry in `rows.env_ids`.

    Raises `RuntimeError` outside an env of shmvec's. It also does so on a thread that an env has
    started, if that env shares its process. With a `default`, it returns that instead, so the same
    factory also works without shmvec.
    """
    if (index := running_env()) >= 0:
        return index
    if is_alone():
        return _held[0]
    if default is not None:
        return default
    raise RuntimeError(
        "env_index() only works while shmvec builds or calls an env. Call it inside the factory, "
        "and keep the number for the env's own threads"
    )


def is_alone() -> bool:
    """Whether this process is a worker's that holds one env."""
    return len(_held) == 1


def note_held(envs: list[int]) -> None:
    """Says which envs this new process is for. It forgets any env that it was forked from."""
    set_running_env(-1)
    _held[:] = envs


@contextlib.contextmanager
def running_as(index: int) -> Iterator[None]:
    """Makes `env_index()` give `index` on this thread, for code outside the worker's loop."""
    outer = running_env()
    set_running_env(index)
    try:
        yield
    finally:
        set_running_env(outer)
