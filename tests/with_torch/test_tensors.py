from functools import partial

import gymnasium
import pytest
import torch

import shmvec
from shmvec.cli import main
from shmvec.recording import Dataset, Recorder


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


def push(observations):
    return torch.ones(len(observations), 1, requires_grad=True) * 1


def test_the_recorder_takes_tensors_from_a_policy(tmp_path):
    policy = f"{__name__}:push"
    assert (
        main(["record", "Pendulum-v1", str(tmp_path / "a"), "--steps", "9", "--policy", policy])
        == 0
    )
    assert all(episode.actions.all() for episode in Dataset(tmp_path / "a"))
    with Recorder(shmvec.make_vec("CartPole-v1", 2), tmp_path / "b") as envs:
        envs.step([0, 0], extras={"value": push(envs.reset()[0]).bfloat16()})
    assert Dataset(tmp_path / "b")[0].extras["value"].tolist() == [[1]]


def test_a_rollouts_policy_may_return_tensors_that_need_a_gradient():
    layer = torch.nn.Linear(3, 1)
    with shmvec.make_vec("Pendulum-v1", 3) as envs:
        envs.reset(seed=0)
        rollout = envs.rollout(lambda rows, _: layer(torch.from_numpy(rows)), 6)
    expected = layer(torch.from_numpy(rollout.observations[:-1])).detach().numpy()
    assert abs(rollout.actions - expected).max() < 1e-5


def test_a_network_resumes_with_other_batches_until_its_weights_change(tmp_path):
    def greedy(observations, rows):
        return network(torch.from_numpy(observations).float())

    def sampling(observations, rows):
        return torch.distributions.Normal(greedy(observations, rows), 0.3).sample()

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(17, 64), torch.nn.Tanh(), torch.nn.Linear(64, 6))
    tasks = {"run": partial(gymnasium.make, "HalfCheetah-v5", max_episode_steps=200)}
    trials = [("run", seed) for seed in range(8)]
    for policy in greedy, sampling:
        run = partial(shmvec.evaluate_suite, tasks, policy, trials, out=tmp_path / policy.__name__)
        first, state = run(), torch.get_rng_state()
        assert run(num_envs=3).returns.tolist() == first.returns.tolist()
        assert torch.equal(torch.get_rng_state(), state)
        network[2].weight.data *= 1.05
        with pytest.raises(ValueError, match="the policy's action"):
            run()
