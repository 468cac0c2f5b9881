from functools import partial

import gymnasium
import pytest
import torch

import shmvec


def test_tensors_as_a_policys_actions_and_as_gathers_target():
    layer = torch.nn.Linear(3, 1)
    make = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5)
    tensors = shmvec.evaluate(make, lambda each: layer(torch.from_numpy(each)), [0, 1])
    arrays = shmvec.evaluate(make, lambda each: layer(torch.tensor(each)).detach().numpy(), [0, 1])
    assert tensors.returns.tolist() == arrays.returns.tolist()

    with shmvec.SharedBuffer(gymnasium.spaces.Box(0, 9, (2,)), 2) as buffer:
        buffer.write_batch([[1, 2], [3, 4]])
        out = torch.zeros(3, 2)
        buffer.gather([1, 0], out=out[1:])
        assert out.tolist() == [[0, 0], [3, 4], [1, 2]]
        with pytest.raises(TypeError, match="cannot be written to"):
            buffer.gather([0, 0, 0], out=out.requires_grad_())
