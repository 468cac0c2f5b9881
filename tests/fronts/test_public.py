"""Every public name can be found, explains itself, and agrees with the others on defaults."""

import inspect

import pytest
from gymnasium import spaces
from support import check_defaults, check_documented

import shmvec
from shmvec.integrations.cleanrl import LegacyInfos
from shmvec.processes.handle import WorkerProcess

PUBLIC = [
    *(getattr(shmvec, name) for name in shmvec.__all__ if name not in ("legacy", "wrappers")),
    *(getattr(shmvec.wrappers, name) for name in shmvec.wrappers.__all__),
    *(getattr(shmvec.legacy, name) for name in shmvec.legacy.__all__),
    LegacyInfos,
    WorkerProcess,
]


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_docstrings_and_signatures(public):
    check_documented(public)


def test_compiled_methods_name_their_arguments():
    with shmvec.SharedBuffer(spaces.Discrete(2), 1) as buffer:
        assert str(inspect.signature(buffer.write_batch)) == "(values, indices=None)"


@pytest.mark.parametrize("front", [shmvec.ShmVectorEnv, shmvec.AsyncPool, shmvec.EnvManager])
def test_defaults_are_those_of_the_options(front):
    check_defaults(front)
