"""`Rollout` and `Transitions`: what a rollout gives the user."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shmvec.spaces.tree import map_leaves


class Transitions(NamedTuple):
    """What `Rollout.transitions` returns. Each array has one entry for each transition.

    The fields are `observations`, `actions`, `rewards`, `next_observations`, `terminations`,
    `truncations` and `extras`. At an episode's end, `next_observations` has its last observation.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    next_observations: Any
    terminations: np.ndarray
    truncations: np.ndarray
    extras: dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Rollout:
    """What `ShmVectorEnv.rollout` returns. Its arrays are indexed by step and then by env.

    The arrays never change later. Their memory is reused or freed when you drop the last of them,
    so a training loop needs the memory of two rollouts. Dicts and Tuples keep their structure, and
    a space that is no array, such as Text, has an array of objects.

    With `total_steps`, env e has `lengths[e]` entries, and its last observation is
    `observations[lengths[e], e]`. The rest is padding: zeros, or None for such observations and for
    infos that are objects. Padding takes no memory until you write to it or copy it.

    Attributes:
        observations: One more step than the actions. `actions[t]` was chosen on `observations[t]`,
            and led to `observations[t + 1]`.
        actions: In the dtype that the policy gave.
        rewards: As `step` gives them.
        terminations: As `step` gives them.
        truncations: As `step` gives them.
        infos: A column for each key, with Gymnasium's mask `_key`. A key that no step had is
            missing. Arrays of 1 KiB or more that under a quarter of the steps have are kept in an
            array of objects, which has None for the other steps.
        restarted: With `max_restarts`, True where the env failed and took no step. Such an entry
            only truncates the episode.
        extras: What the policy has stored with `rows.keep`, by name, indexed like the actions.
        valid: True for the real transitions. It is False for a next-step autoreset, for an entry
            that is `restarted`, and for padding.
        starts: True for each episode's first observation. It has one more step, as those do.
        lengths: For each env, the number of its entries.
        carried: For each env, whether its first action was chosen during an earlier rollout.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    infos: dict[str, Any]
    restarted: np.ndarray
    extras: dict[str, np.ndarray]
    valid: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    carried: np.ndarray
    _is_same_step: bool = field(repr=False)

    def transitions(self) -> Transitions:
        """Returns copies of the valid entries, flat: env 0's in order of time, then env 1's, ...

        Both autoreset modes give what a plain loop over each env would. To bring another array `x`
        into the same order, use `x.swapaxes(0, 1)[rollout.valid.T]`.
        """
        envs, steps = np.nonzero(self.valid.T)
        fields = self.observations, self.actions, self.rewards, self.terminations, self.truncations
        *first, terminated, truncated, extras = map_leaves(
            lambda each: each[steps, envs], (*fields, self.extras)
        )
        following = map_leaves(lambda each: each[steps + 1, envs], self.observations)
        for row in np.flatnonzero(terminated | truncated) if self._is_same_step else ():
            _set_row(following, row, final_observation(self.infos, (steps[row], envs[row])))
        return Transitions(*first, following, terminated, truncated, extras)  # type: ignore[call-arg]


def final_observation(infos: dict[str, Any], place: Any) -> Any:
    """Returns the last observation of an episode that a same-step autoreset has followed."""
    if "final_obs" not in infos or infos["final_obs"][place] is None:
        raise ValueError(
            'a vector env has reset a row in the same step, but given no infos["final_obs"], '
            "so the episode's last observation is unknown"
        )
    return infos["final_obs"][place]


def _set_row(batch: Any, row: Any, value: Any) -> None:
    if isinstance(batch, np.ndarray):
        batch[row] = value if batch.dtype == object else np.reshape(value, batch.shape[1:])
    else:
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            _set_row(batch[key], row, value[key])
