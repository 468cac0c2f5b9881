"""A rollout's random numbers, and the actions that follow from them.

Timing decides which envs share a call of the policy. So the numbers belong to a step and an env,
and not to a call. They come from torch's global generator, which a model's `seed` sets.
"""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common import distributions

from shmvec.native.choices import choose

Places = tuple[np.ndarray, np.ndarray]  # for each row, its step and its env


class Noise:
    """The random numbers of `steps` steps of each env, for one kind of distribution.

    `draw` turns the outputs of the policy's last layer into actions. `sample` does the same for a
    distribution that the policy has built, and stands in for that distribution's own method.
    """

    method = "sample"  # the distribution's method that draws

    def __init__(self, model: Any, steps: int) -> None:
        self.policy, self.shape = model.policy, (steps, model.n_envs)
        self.distribution = model.policy.action_dist

    def draw(self, outputs: np.ndarray, places: Places) -> np.ndarray:
        raise NotImplementedError

    def sample(self, places: Places, *arguments: Any) -> torch.Tensor:
        logits = self._logits()
        actions = self.draw(logits.float().cpu().numpy(), places)
        return torch.as_tensor(actions, device=logits.device)

    def log_probs(self, outputs: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return self.distribution.proba_distribution(outputs).log_prob(actions)

    def _logits(self) -> torch.Tensor:
        return self.distribution.distribution.logits


class GaussianNoise(Noise):
    def __init__(self, model: Any, steps: int) -> None:
        super().__init__(model, steps)
        self.normals = torch.randn(*self.shape, self.distribution.action_dim).numpy()
        self.scaled: np.ndarray | None = None

    def draw(self, outputs: np.ndarray, places: Places) -> np.ndarray:
        if self.scaled is None:
            self.scaled = self.normals * self.policy.log_std.exp().cpu().numpy()
        return _without_nan(outputs + self.scaled[places])

    def sample(self, places: Places, *arguments: Any) -> torch.Tensor:
        normal = self.distribution.distribution
        return normal.loc + normal.scale * torch.as_tensor(self.normals[places]).to(normal.loc)

    def log_probs(self, outputs: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return self.distribution.proba_distribution(outputs, self.policy.log_std).log_prob(actions)


class CategoricalNoise(Noise):
    def __init__(self, model: Any, steps: int) -> None:
        super().__init__(model, steps)
        self.sizes = (self.distribution.action_dim,)
        self.uniforms = torch.rand(self.shape, dtype=torch.float64).numpy()

    def draw(self, outputs: np.ndarray, places: Places) -> np.ndarray:
        return choose(outputs, self.uniforms[places], self.sizes)[:, 0]


class MultiCategoricalNoise(Noise):
    def __init__(self, model: Any, steps: int) -> None:
        super().__init__(model, steps)
        self.sizes = tuple(map(int, self.distribution.action_dims))
        self.uniforms = torch.rand(*self.shape, len(self.sizes), dtype=torch.float64).numpy()

    def draw(self, outputs: np.ndarray, places: Places) -> np.ndarray:
        return choose(outputs, self.uniforms[places], self.sizes)

    def _logits(self) -> torch.Tensor:
        return torch.cat([each.logits for each in self.distribution.distribution], 1)


class BernoulliNoise(Noise):
    def __init__(self, model: Any, steps: int) -> None:
        super().__init__(model, steps)
        uniforms = torch.rand(*self.shape, self.distribution.action_dims, dtype=torch.float64)
        self.thresholds = uniforms.logit().numpy()

    def draw(self, outputs: np.ndarray, places: Places) -> np.ndarray:
        return (_without_nan(outputs) > self.thresholds[places]).astype(np.float32)


class StateDependentNoise(Noise):
    """For gSDE, where each env keeps a random matrix for `sde_sample_freq` steps, its *period*.

    The matrices are large, so those of a period are drawn when the first env reaches it, and
    dropped when the last has left it.
    """

    method = "get_noise"

    def __init__(self, model: Any, steps: int) -> None:
        super().__init__(model, steps)
        self.period = model.sde_sample_freq if model.sde_sample_freq > 0 else steps
        self.matrices = {0: self.distribution.exploration_matrices.detach()}

    def sample(self, places: Places, *arguments: Any) -> torch.Tensor:
        periods = (places[0] // self.period).tolist()
        if (newest := max(periods)) not in self.matrices:
            self.matrices[newest] = self.distribution.weights_dist.sample((len(periods),))
            self.matrices = {key: self.matrices[key] for key in range(min(periods), newest + 1)}
        chosen = torch.stack([self.matrices[period][env] for env, period in enumerate(periods)])
        return torch.bmm(arguments[0][:, None], chosen)[:, 0]


NOISES: dict[type, type[Noise]] = {
    distributions.DiagGaussianDistribution: GaussianNoise,
    distributions.CategoricalDistribution: CategoricalNoise,
    distributions.MultiCategoricalDistribution: MultiCategoricalNoise,
    distributions.BernoulliDistribution: BernoulliNoise,
    distributions.StateDependentNoiseDistribution: StateDependentNoise,
}


def _without_nan(values: np.ndarray) -> np.ndarray:
    """As with torch's distributions, a policy that has diverged raises before any env steps."""
    if np.count_nonzero(values != values):
        raise ValueError("the policy's outputs have invalid values: NaN")
    return values
