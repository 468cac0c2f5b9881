"""Lets a worker step a Stable-Baselines3 `VecEnv` as a batched env."""

import warnings
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec.engine import BatchedEnv, Batching
from shmvec.native.joins import BY_ROW
from shmvec.spaces.tensors import without_tensors
from shmvec.spaces.tree import map_leaves


class VecEnvBatch(BatchedEnv):
    """Its infos reach the user unchanged.

    A row that has ended sends the info of its reset, with that of the step as "final_info".
    """

    def __init__(self, batch: Any) -> None:
        super().__init__(batch)
        self.observation_space, self.action_space = batch.observation_space, batch.action_space
        self._inner = batch.unwrapped  # a wrapper's `reset_infos` are never filled
        name, mode = type(self._inner).__name__, AutoresetMode.SAME_STEP
        self.batching = Batching(name, batch.num_envs, mode, takes_mask=False)

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            try:
                self.batch.seed(seed)
            except NotImplementedError:  # which must not end a restart, whose seed is shmvec's own
                warnings.warn(f"a {self.batching.name} cannot be seeded", stacklevel=1)
        if options is not None:
            self.batch.set_options(options)
        observations = without_tensors(self.batch.reset())
        return observations, {BY_ROW: tuple(map(self._reset_info, range(self.batching.rows)))}

    def step(self, actions: Any) -> Any:
        *results, infos = self.batch.step(actions)
        observations, rewards, dones = without_tensors(results)
        infos = self.by_row("step", infos, self.batching.rows)
        for row in np.flatnonzero(dones):
            infos[row] = {"final_info": infos[row], **self._reset_info(row)}
        return observations, rewards, dones, np.zeros(len(infos), bool), {BY_ROW: tuple(infos)}

    def with_endings(self, info: dict[str, Any], observations: Any) -> dict[str, Any]:
        rows = (
            {"final_obs": map_leaves(itemgetter(row), observations), "final_info": {}, **own}
            for row, own in enumerate(info[BY_ROW])
        )
        return {BY_ROW: tuple(rows)}

    def call(self, method: str, args: Any, kwargs: dict[str, Any], rows: list[int]) -> list[Any]:
        """Calls one of the VecEnv's methods on `rows`, and returns a result for each."""
        if (method, *args[:1]) == ("get_attr", "render_mode"):  # every VecEnv's constructor asks
            return [self.render_mode] * len(rows)
        function = getattr(self.batch, method)
        if method == "has_attr":
            return [function(*args)] * len(rows)
        if method != "get_images":
            is_whole = rows == list(range(self.batching.rows))
            kwargs = kwargs if is_whole else kwargs | {"indices": rows}
        results = function(*args, **kwargs)
        return [None] * len(rows) if results is None else self.by_row(method, results, len(rows))

    def _reset_info(self, row: Any) -> dict[str, Any]:
        return self._inner.reset_infos[row] if hasattr(self._inner, "reset_infos") else {}
