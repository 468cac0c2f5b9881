"""Nothing that was returned ever changes, although large leaves are views."""

import os

import numpy as np
import pytest
from envs import counters
from gymnasium.error import ClosedEnvironmentError
from support import vector

from shmvec.native.slots import LEASABLE_SLOTS

STILL = [0] * 4


@pytest.mark.parametrize("copy", [True, False])
def test_a_training_loop_gets_writable_views(copy):
    with vector(counters(), num_workers=2, copy=copy) as envs:
        observations, _ = envs.reset()
        addresses = set()
        for _ in range(20):
            observations = envs.step(STILL)[0]
            assert observations.flags.writeable and not observations.flags.owndata
            addresses.add(observations.ctypes.data)
    assert len(addresses) == 2


@pytest.mark.parametrize(
    "hold", [lambda a: a, lambda a: a[1:, 3:].T, memoryview, np.from_dlpack], ids=range(4)
)
def test_whatever_is_kept_stays_intact_and_memory_is_bounded(hold):
    with vector(counters(), num_workers=2) as envs:
        envs.reset()
        kept, views = [], 0
        for _ in range(30):
            observations = envs.step(STILL)[0]
            views += not observations.flags.owndata
            kept.append(hold(observations))
    del envs, observations
    assert [np.asarray(item)[-1, -1] for item in kept] == list(range(1, 31))
    assert views <= LEASABLE_SLOTS + 1


def test_a_slot_freed_during_a_step_is_not_mixed_up():
    with vector(counters()) as envs:
        envs.reset()
        kept = [envs.step(STILL)[0] for _ in range(3)]
        for step in range(4, 20):
            envs.step_async(STILL)
            del kept[step % 2]
            kept.append(envs.step_wait()[0])
            assert kept[-1][0, 1] == step
            assert len({int(batch[0, 1]) for batch in kept}) == 3


def test_a_masked_reset_ignores_the_users_edits():
    with vector(counters()) as envs:
        envs.reset()
        envs.step(STILL)[0][:] = 99
        observations, _ = envs.reset(options={"reset_mask": np.arange(4) == 0})
    assert observations[:, 1].tolist() == [0, 1, 1, 1]


@pytest.mark.posix("fork")
def test_a_forked_child_keeps_its_batch_and_leaves_the_workers_alone():
    with vector(counters()) as envs:
        envs.reset()
        observations = envs.step(STILL)[0]
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            code = 1
            try:
                os.read(reader, 1)
                assert (observations[:, 1] == 1).all()
                with pytest.raises(ClosedEnvironmentError, match="forked"):
                    envs.step(STILL)
                envs.close()
                code = 0
            finally:
                os._exit(code)
        for _ in range(5):
            observations = envs.step(STILL)[0]
        os.write(writer, b"x")
        os.close(reader)
        os.close(writer)
        assert os.waitpid(child, 0)[1] == 0
        assert (envs.step(STILL)[0][:, 1] == 7).all()
