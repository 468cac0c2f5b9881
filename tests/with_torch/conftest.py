import pytest
import torch

from shmvec.integrations import sb3


@pytest.fixture
def one_thread():
    torch.set_num_threads(1)


@pytest.fixture
def rollouts(monkeypatch):
    """Has the size of each batch that a policy has got in a rollout of the engine's."""
    sizes, real = [], sb3.ShmVecEnv._rollout

    def counting(self, policy, steps):
        return real(
            self, lambda batch, rows: (sizes.append(len(rows)), policy(batch, rows))[1], steps
        )

    monkeypatch.setattr(sb3.ShmVecEnv, "_rollout", counting)
    return sizes
