"""What ParallelVectorEnv and AgentVectorEnv share: the options, reaching into envs, and closing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec.engine import Description, NumWorkers, Options
from shmvec.fronts import applying
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.integrations.pettingzoo.adapters import factories
from shmvec.integrations.pettingzoo.roster import Roster, RowRoster

_Roster = TypeVar("_Roster", bound=Roster)
_Self = TypeVar("_Self")


class _AdaptedEnvs(ShmVectorEnv):
    """Its batches are the adapters', with a list of infos."""

    def __init__(self, roster: type[Roster], env_fns: Any, **options: Any) -> None:
        self.roster: Any = roster
        super().__init__(factories(env_fns, rows=roster is RowRoster), **options)

    def _attach(self, descriptions: list[Description]) -> None:
        self.metadata = {**descriptions[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = descriptions[0].render_mode
        self.roster = self.roster(descriptions)
        self.roster.attach(self._engine, self.autoreset_mode)


class AgentFront(Generic[_Roster]):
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
        options = {name: value for name, value in locals().items() if name != "self"}
        self.closed = True  # until there is something to close
        self._envs = envs = _AdaptedEnvs(self._roster_type, **options)
        self._roster: _Roster = envs.roster
        self.possible_agents = list(self._roster.agents)
        self.autoreset_mode = envs.autoreset_mode
        self.metadata = envs.metadata
        self.render_mode = envs.render_mode
        self._describe()
        self.closed = False

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """For each env, the process that holds it."""
        return self._envs.worker_pids

    def state(self) -> Any:
        """What each env's `state()` returns, stacked: one row for each env."""
        return _stacked(self.call("state"))

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute `name`; if it is callable, the result of calling it."""
        return self._envs.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's attribute `name`, from whichever wrapper has it. A method is called."""
        return self._envs.get_attr(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets it where `get_attr` finds it, and again after a restart. A list has one per env."""
        self._envs.set_attr(name, values)

    def apply(
        self, fn: Callable[..., Any], /, *args: Any, indices: Any = None, persist: bool = False
    ) -> tuple[Any, ...]:
        """Runs `fn(env, *args)` where each env lives, as ShmVectorEnv's does."""
        call = applying.call_of(fn, args, persist, wrapped=True)
        return applying.apply(self._envs._engine, call, indices)

    def stats(self) -> dict[str, np.ndarray]:
        """What each env has done so far, as in ShmVectorEnv."""
        return self._envs.stats()

    def render(self) -> tuple[Any, ...]:
        """What each env's `render()` returns."""
        return self._envs.render()

    def close(self, **options: Any) -> None:
        """Closes the envs and ends the workers. Takes ShmVectorEnv's `timeout` and `terminate`."""
        if not self.closed:
            self._envs.close(**options)
            self.closed = True

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _describe(self) -> None:
        """Sets the attributes that follow from the roster."""
        raise NotImplementedError


def _stacked(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Mapping):
        return {key: _stacked([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(map(_stacked, zip(*values, strict=True)))
    return np.stack(values)
