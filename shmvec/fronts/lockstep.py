"""The base of the fronts whose envs all take each command together, as in Gymnasium."""

import contextlib
import warnings
from collections.abc import Mapping
from itertools import chain
from typing import Any

from gymnasium.error import ClosedEnvironmentError

from shmvec.compat.batches import VectorBatch
from shmvec.engine import REPEAT, Call, Restart, checked_seed
from shmvec.fronts import conventions
from shmvec.fronts.batches import Batches
from shmvec.fronts.front import Front

_COMMANDS: Any = ("step", "reset", "call")


class Lockstep(Front):
    closed = True  # until the constructor has started the engine
    _announced = False  # a *_async() call is pending, so reset() must not drop it
    _observations: Any = None  # the last batch, which may hold a slot
    _restarts: Mapping[int, Restart] = {}  # by row of the last step's batch
    _batches: Batches | None = None  # None if the envs are single

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls the method `name` of every env, and returns the results.

        If the attribute is not callable, its value is returned. With `reset_ahead`, a method that
        returns None is then called on the row's other env too.
        """
        return self._flattened(self._engine.call(self._calls(name, args, kwargs)))

    def render(self) -> tuple[Any, ...]:
        """Calls each env's `render()`, and returns the results."""
        return self.call("render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns each env's attribute, from whichever wrapper has it. A method is called."""
        return self._flattened(self._engine.call(self._calls(name, (), {}, may_set=False)))

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each env. A list or tuple holds one value for each.

        A restarted env gets its value again.
        """
        each, count, batches = isinstance(values, list | tuple), len(self.env_fns), self._batches
        if each and len(values) != (rows := batches.rows if batches else count):
            raise ValueError(f"got {len(values)} values of {name!r} for {rows} envs")
        if each and batches:
            values = [values[span] for span in batches.spans]
        setter = VectorBatch.set_attr if batches else conventions.set_attr
        calls = [
            Call(name, setter, (name, value), replay_key=name)
            for value in (values if each else [values])
        ]
        self._engine.call(dict(enumerate(calls if each else calls * count)))

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Does the work of `close`. As in Gymnasium, a subclass may extend it."""
        pending, self._observations, self.closed = [], None, True
        with contextlib.suppress(ClosedEnvironmentError):
            commands = () if self._engine.in_rollout() else _COMMANDS
            pending = list(filter(self._engine.find, commands))
        self._engine.close(0 if terminate else timeout)
        for name in pending:
            warnings.warn(f"close() was called while a call to {name} was pending", stacklevel=4)

    def _end(self, timeout: float | None) -> None:
        if not self.closed:
            self.close_extras() if timeout is None else self.close_extras(timeout=timeout)

    def _send_resets(self, seed: Any, options: conventions.ResetOptions) -> None:
        # The arguments are checked first, so that a refused reset drops no pending step.
        commands = (self._batches.resets if self._batches else self._resets)(seed, options)
        if not self._announced:
            self._engine.cancel()
        self._engine.send(commands)

    def _resets(self, seed: Any, options: conventions.ResetOptions) -> dict[int, Any]:
        seeds = conventions.seeds(seed, range(len(self.env_fns)))
        seeds = [checked_seed(env, each) for env, each in enumerate(seeds)]
        mask, options = conventions.split_reset_mask(options, len(seeds))
        resets = conventions.resets(seeds, options)
        return {env: resets[env] if on else REPEAT for env, on in enumerate(mask)}

    def _calls(self, name: str, args: Any, kwargs: Any, may_set: bool = True) -> dict[int, Call]:
        conventions.check_callable_name(name)
        may_set &= name != "render"
        function = VectorBatch.call if self._batches else conventions.call
        call = Call(name, function, (name, args, kwargs), is_method=may_set)
        return dict.fromkeys(range(len(self.env_fns)), call)

    def _flattened(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(chain.from_iterable(results)) if self._batches else results


def lost_rows(envs: Any) -> list[int]:
    """The rows of a vector env's last step that stand in for a step which a restart has lost."""
    restarts = envs.unwrapped._restarts if isinstance(envs.unwrapped, Lockstep) else {}
    return [row for row, restart in restarts.items() if restart.lost]
