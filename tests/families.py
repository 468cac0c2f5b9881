"""An env with its copies, for the tests of their files."""

import contextlib
from pathlib import Path

from model_fronts import Ledger
from support import vector


@contextlib.contextmanager
def family(before=lambda env: None):
    """Yields three envs, of which rows 1 and 2 are copies of row 0."""
    with vector([Ledger] * 3, context="fork") as envs:
        envs.reset()
        envs.apply(before, indices=0)
        envs.restore(snapshot := envs.snapshot(0), [1, 2])
        yield envs, snapshot


def read(path):
    return Path(path).read_text()


def save(path, text):
    Path(path).write_text(text)


def append(path, text):
    with open(path, "a") as file:
        file.write(text)
