"""Shares the rows of a vector env out among its batched envs."""

import contextlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec.engine import REPEAT, Batching, Description, Reset, check_count, checked_seed
from shmvec.fronts import conventions

MAX_ROWS = 1 << 24


class Batches:
    """The batched envs of one vector env. `spans` has the slice of each one's rows."""

    def __init__(self, batchings: list[Batching]) -> None:
        self._batchings = batchings
        self.sizes = [int(each.rows) for each in batchings]
        self.spans = [slice(*ends) for ends in pairwise(accumulate(self.sizes, initial=0))]
        self.rows = sum(self.sizes)
        if self.rows > MAX_ROWS:
            raise ValueError(f"the batches may have {MAX_ROWS} rows in all, not {self.rows}")

    @classmethod
    def among(cls, envs: Sequence[Description], autoreset: AutoresetMode) -> "Batches | None":
        """Returns None if all envs are single. Raises ValueError for what cannot be joined."""
        found = {env: each.batching for env, each in enumerate(envs) if each.batching}
        if singles := found and [env for env in range(len(envs)) if env not in found]:
            raise ValueError(
                f"env {min(found)} is a batch and env {singles[0]} is a single env. The two cannot "
                "be mixed, since a batch resets its own rows. Put the single envs into a batch too"
            )
        modes = {each.autoreset.value for each in found.values()}
        for env, each in found.items():
            check_count(f"the num_envs of env {env}", each.rows, 1)
            if each.autoreset != autoreset:
                own = each.autoreset.value
                remedy = f'pass autoreset_mode="{own}"'
                raise ValueError(
                    f"env {env} is a {each.name} that resets its rows in the mode {own}, and not "
                    f"{autoreset.value}: "
                    + (remedy if len(modes) == 1 else "give all batches one autoreset_mode")
                )
        return cls(list(found.values())) if found else None

    def resets(self, seed: Any, options: conventions.ResetOptions) -> dict[int, Any]:
        """Returns each batch's command for the arguments of Gymnasium's `reset`."""
        mask, options = conventions.split_reset_mask(options, self.rows)
        if isinstance(options, list | tuple | np.ndarray):
            conventions.resets([None] * self.rows, options)  # which checks them
        commands: dict[int, Any] = dict.fromkeys(range(len(self.spans)), REPEAT)
        for env, (span, seeds) in enumerate(zip(self.spans, self._seeds(seed), strict=True)):
            keywords = {"options": _options_for(env, span, options)}
            if not mask[span].any():
                continue
            if not mask[span].all():
                self._check_takes_mask(env)
                keywords["mask"] = mask[span]
            if isinstance(seeds, list):
                keywords["seeds"], seeds = seeds, next(each for each in seeds if each is not None)
            commands[env] = Reset(seeds, keywords)
        return commands

    def _seeds(self, seed: Any) -> list[Any]:
        """Each batch gets None or an integer wherever that says the same, and otherwise a list."""
        if np.ndim(seed) == 0:
            firsts = [span.start for span in self.spans]
            return list(map(checked_seed, firsts, conventions.seeds(seed, firsts)))
        rows = range(self.rows)
        seeds = list(map(checked_seed, rows, conventions.seeds(seed, rows)))
        return [
            own[0] if own == conventions.seeds(own[0], range(len(own))) else own
            for own in (seeds[span] for span in self.spans)
        ]

    def _check_takes_mask(self, env: int) -> None:
        if not self._batchings[env].takes_mask:
            span, name = self.spans[env], self._batchings[env].name
            raise ValueError(
                f"reset_mask has only some of the rows {span.start} to {span.stop - 1}. Those are "
                f'a {name}, whose code does not read options["reset_mask"], so it would reset them '
                "all. If it does obey the mask, give it the attribute supports_reset_mask = True"
            )


def _options_for(env: int, span: slice, options: Any) -> Any:
    if not isinstance(options, list | tuple | np.ndarray):
        return options
    first, *others = options[span]
    with contextlib.suppress(ValueError):  # options that hold arrays cannot be compared
        if all(each is first or each == first for each in others):
            return first
    raise ValueError(f"the rows of env {env} have unlike options, and a batch takes one dict")
