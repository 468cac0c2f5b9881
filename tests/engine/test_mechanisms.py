"""Mechanisms that change no result when they work, so that no other test would miss them."""

import bisect
import multiprocessing
import os
import signal
from functools import partial
from unittest import mock

import numpy as np
import pytest
from envs import Counter, Sampler
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from seccomp import TRAP, intercept
from support import QUICKEST, check_parity, vector

from shmvec.engine import Options
from shmvec.system.resources import usable_cpus
from shmvec.worker.calls import STREAMED_BATCH_BYTES


class Watched(Counter):
    """Ends each step on the CPU in its action, and counts its worker's own tries at moving."""

    action_space = spaces.Discrete(4096)
    moves = 0

    def __init__(self):
        super().__init__()
        signal.signal(signal.SIGSYS, lambda *_: setattr(self, "moves", self.moves + 1))
        intercept("sched_setaffinity", TRAP, first_argument=0)

    def step(self, action):
        allowed = os.sched_getaffinity(0)
        for mask in ({int(action)}, allowed):
            os.sched_setaffinity(os.getpid(), mask)
        return super().step(0)


@pytest.mark.linux("workers that move between CPUs")
@pytest.mark.skipif(usable_cpus() < 2, reason="there is no other CPU to move to")
def test_a_worker_leaves_a_crowded_cpu_for_the_callers():
    crowded, callers, *_ = allowed = os.sched_getaffinity(0)
    with vector([Watched] * 2) as envs:
        envs.reset()
        os.sched_setaffinity(0, {callers})
        try:
            for _ in range(300):
                envs.step([crowded] * 2)
        finally:
            os.sched_setaffinity(0, allowed)
        assert sum(envs.get_attr("moves")) > 0


class Meeting(Counter):
    """A step only returns once two envs are in one, and reports the most that it has seen."""

    def __init__(self, pair, everyone, inside):
        super().__init__()
        self.pair, self.everyone, self.inside = pair, everyone, inside

    def step(self, action):
        with self.inside.get_lock():
            self.inside.value += 1
        self.pair.wait(20)
        seen = max(self.inside.value for _ in range(20_000))
        self.pair.wait(20)
        with self.inside.get_lock():
            self.inside.value -= 1
        return *super().step(0)[:4], {"inside": seen}

    def meet(self):
        return self.everyone.wait(20)


def test_max_concurrency_is_reached_and_kept_and_spares_calls():
    context = multiprocessing.get_context(QUICKEST)
    env_fn = partial(Meeting, context.Barrier(2), context.Barrier(6), context.Value("i"))
    with vector([env_fn] * 6, max_concurrency=2, context=context) as envs:
        envs.reset()
        for _ in range(3):
            assert envs.step([0] * 6)[4]["inside"].tolist() == [2] * 6
        assert sorted(envs.call("meet")) == list(range(6))


class Filmed(Sampler):
    def __init__(self, space):
        super().__init__(space)
        self.action_space = spaces.Discrete(2)


def test_a_batch_that_bypasses_the_caches():
    """Rows of odd lengths start and end inside a cache line."""
    sizes = [STREAMED_BATCH_BYTES // 3 + 1, 16384 + 61, 100]
    space = spaces.Tuple([spaces.Box(0, 255, (size,), np.uint8) for size in sizes])
    check_parity([partial(Filmed, space)] * 3, steps=3, num_workers=2)


@given(st.integers(1, 300), st.integers(1, 40))
def test_auto_splits_up_neighbours(envs, cpus):
    with mock.patch("shmvec.engine.options.usable_cpus", lambda: cpus):
        shares, _ = Options("auto").share_out(envs)
    assert sorted(env for share in shares for env in share) == list(range(envs))
    run = -(-envs // cpus // 32)
    for slow in range(envs + 1):
        counts = [bisect.bisect_left(share, slow) for share in shares]
        assert max(counts) - min(counts) <= 2 * run
    assert len(shares[0]) - 1 <= min(map(len, shares)) and max(map(len, shares)) == len(shares[0])


@pytest.mark.parametrize("caller_steps", [False, True])
def test_auto_splits_up_envs_that_alternate(caller_steps):
    with mock.patch("shmvec.engine.options.usable_cpus", lambda: 2):
        check_parity(
            [partial(Sampler, spaces.Discrete(9))] * 7,
            num_workers="auto",
            caller_steps=caller_steps,
        )
        with vector([Counter] * 16, num_workers="auto", caller_steps=caller_steps) as envs:
            pids = envs.worker_pids
    for slow in (pids[:8], pids[-4:], pids[::2], pids[1::4]):
        assert 2 * slow.count(pids[0]) == len(slow)
