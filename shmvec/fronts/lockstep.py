"""The base of the fronts whose envs all take each command together, as in Gymnasium."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from gymnasium.error import ClosedEnvironmentError

from shmvec.engine import REPEAT, Call, Restart, results_of_calls
from shmvec.fronts import conventions
from shmvec.fronts.front import Front

_COMMANDS: Any = ("step", "reset", "call")


class Lockstep(Front):
    closed = True  # until the constructor has started the engine
    _announced = False  # a *_async() call is pending, so reset() must not drop it
    _observations: Any = None  # the last batch, which may hold a slot
    _restarts: Mapping[int, Restart] = {}  # by row of the last step's batch

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls the method `name` of every env, and returns the results.

        If the attribute is not callable, its value is returned.
        """
        self._send_call(name, args, kwargs)
        return self._results()

    def render(self) -> tuple[Any, ...]:
        """Calls each env's `render()`, and returns the results."""
        return self.call("render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Returns each env's attribute, from whichever wrapper has it. A method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each env. A list or tuple holds one value for each.

        A restarted env gets its value again.
        """
        each, count = isinstance(values, list | tuple), len(self.env_fns)
        if each and len(values) != count:
            raise ValueError(f"got {len(values)} values of {name!r} for {count} envs")
        calls = [
            Call(name, conventions.set_attr, (name, value), replay_key=name)
            for value in (values if each else [values])
        ]
        self._engine.send(dict(enumerate(calls if each else calls * count)))
        self._results()

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Closes the envs and ends the workers. Call it as `close(timeout=None, terminate=False)`.

        Args:
            timeout: Replaces `close_timeout`, and also bounds the whole call, to within 0.6 s.
                After half of that time, a worker gives up on a slow env and closes its others.
            terminate: Kills the workers at once, as Ctrl-C during `close()` does.
        """
        pending, self._observations, self.closed = [], None, True
        with contextlib.suppress(ClosedEnvironmentError):
            pending = list(filter(self._engine.find, _COMMANDS))
        self._engine.close(0 if terminate else timeout)
        for name in pending:
            warnings.warn(f"close() was called while a call to {name} was pending", stacklevel=3)

    def _send_resets(self, seed: Any, options: conventions.ResetOptions) -> None:
        seeds = conventions.seeds(seed, range(len(self.env_fns)))
        mask, options = conventions.split_reset_mask(options, len(seeds))
        resets = conventions.resets(seeds, options)
        if not self._announced:
            self._engine.cancel()
        self._engine.send({env: resets[env] if on else REPEAT for env, on in enumerate(mask)})

    def _send_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        conventions.check_callable_name(name)
        call = Call(name, conventions.call, (name, args, kwargs))
        self._engine.send(dict.fromkeys(range(len(self.env_fns)), call))

    def _results(self) -> tuple[Any, ...]:
        return results_of_calls(self._engine, list(range(len(self.env_fns))))


def lost_rows(envs: Any) -> list[int]:
    """The rows of a vector env's last step that stand in for a step which a restart has lost."""
    restarts = envs.unwrapped._restarts if isinstance(envs.unwrapped, Lockstep) else {}
    return [row for row, restart in restarts.items() if restart.lost]
