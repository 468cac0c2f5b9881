"""What ParallelVectorEnv and AgentVectorEnv share: the options, the start and closing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec.compat.building import Builder
from shmvec.engine import Description, Engine, NumWorkers, Options, Setup
from shmvec.fronts import conventions
from shmvec.fronts.lockstep import Lockstep
from shmvec.integrations.pettingzoo.roster import Roster

_Roster = TypeVar("_Roster", bound=Roster)


class AgentFront(Lockstep, Generic[_Roster]):
    _adapter: type
    _roster_type: type[_Roster]

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        context: Any = Options.context,
        max_concurrency: int | None = Options.max_concurrency,
        num_workers: NumWorkers = Options.num_workers,
        caller_steps: bool = Options.caller_steps,
        step_timeout: float | None = Options.step_timeout,
        reset_timeout: float | None = Options.reset_timeout,
        close_timeout: float = Options.close_timeout,
        max_restarts: int = Options.max_restarts,
    ) -> None:
        self.env_fns = list(env_fns)
        self.autoreset_mode = conventions.autoreset_mode(autoreset_mode)
        self._engine = Engine(
            self.env_fns, Options.among(locals()), Builder(self._adapter), self._set_up
        )
        self.closed = False

    def state(self) -> Any:
        """Returns what each env's `state()` gives, stacked with one row for each env."""
        return _stacked(self.call("state"))

    def _set_up(self, descriptions: list[Description]) -> Setup:
        self.metadata = {**descriptions[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = descriptions[0].render_mode
        self._roster = self._roster_type(descriptions)
        self.possible_agents = list(self._roster.agents)
        self._describe()
        return self._roster.setup(self.autoreset_mode)

    def _batch(self) -> Any:
        """Waits for all envs, and returns the engine's batch."""
        self._engine.wait()
        return self._engine.take()

    def _describe(self) -> None:
        """Sets the attributes that follow from the roster."""
        raise NotImplementedError


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Mapping):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(map(_stacked, zip(*values, strict=True)))
    return np.stack(values)
