"""SyncVectorEnv is the oracle."""

from functools import partial

import pytest
from envs import SPACES, UNSIZED_SPACES, Sampler
from gymnasium.vector import AutoresetMode
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import nested_spaces
from support import check_parity

ALL = SPACES | UNSIZED_SPACES
WORKERS = [
    {"num_workers": None},
    {"num_workers": 0},
    {"num_workers": 1},
    {"num_workers": 3},
    {"num_workers": 99},
    {"num_workers": "auto"},
    {"num_workers": 2, "caller_steps": True},
    {"num_workers": 3, "caller_steps": True, "max_concurrency": 1},
    {"max_concurrency": 2},
    {"copy": False, "shared_memory": False, "daemon": False, "max_restarts": 1},
]


def samplers(space, n=5):
    return [partial(Sampler, space)] * n


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", ALL)
def test_spaces(name, mode):
    results = check_parity(samplers(ALL[name]), autoreset_mode=mode, num_workers=2)
    assert any(result[2].any() for result in results if len(result) == 5)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("options", WORKERS, ids=str)
@pytest.mark.slow(keep=3)
def test_workers(options, mode):
    check_parity(samplers(ALL["nested"]), autoreset_mode=mode, **options)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("num_workers", [None, 2])
def test_start_methods(context, num_workers, mode):
    env_fns = samplers(ALL["mixed"], 3)
    check_parity(env_fns, autoreset_mode=mode, context=context, num_workers=num_workers)


def test_more_workers_than_one_bell_has_seats():
    check_parity(samplers(ALL["vector"], 70), steps=5, num_workers=35)


@settings(max_examples=30)
@given(nested_spaces, st.sampled_from(AutoresetMode), st.sampled_from([0, 2]))
@pytest.mark.slow
def test_random_spaces(space, mode, num_workers):
    check_parity(samplers(space, 3), steps=6, autoreset_mode=mode, num_workers=num_workers)
