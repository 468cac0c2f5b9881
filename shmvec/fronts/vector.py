"""ShmVectorEnv: Gymnasium's AsyncVectorEnv interface on the engine."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from shmvec.engine.engine import Engine
from shmvec.engine.options import Settings, Workers
from shmvec.fronts import conventions
from shmvec.processes.kept import WorkerProcess

StepResult = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class ShmVectorEnv(VectorEnv):
    """Steps envs in worker processes, through shared memory, with SyncVectorEnv's results.

    The positional arguments are AsyncVectorEnv's. docs/api.md describes the others.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env]],
        shared_memory: bool = True,
        copy: bool = True,
        context: Any = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space, Space] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: Workers = None,
        caller_steps: bool = False,
        step_timeout: float | None = None,
        reset_timeout: float | None = None,
        close_timeout: float = 5.0,
        max_restarts: int = 0,
    ) -> None:
        self.closed = True  # until there is something to close
        if worker is not None:
            raise ValueError(
                "a custom worker is not supported: shmvec's workers run a compiled loop over "
                "shared memory, not AsyncVectorEnv's pipe protocol; use an env wrapper instead"
            )
        self.env_fns = list(env_fns)
        self.shared_memory = shared_memory
        self.copy = copy
        self.context = context
        self.daemon = daemon
        self.worker = worker
        self.observation_mode = conventions.observation_mode(observation_mode)
        self.autoreset_mode = conventions.autoreset_mode(autoreset_mode)
        self.max_concurrency = max_concurrency
        self.num_envs = len(self.env_fns)
        self.parent_pipes: list[Any] = []  # there are none
        self.error_queue = None

        settings = Settings(
            num_workers=num_workers,
            caller_steps=caller_steps,
            context=context,
            step_timeout=step_timeout,
            reset_timeout=reset_timeout,
            close_timeout=close_timeout,
            max_restarts=max_restarts,
            max_concurrency=max_concurrency,
        )
        self._engine = engine = Engine(self.env_fns, settings)
        with engine.closing_on_error():
            descriptions = engine.start()
            first = descriptions[0]
            self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
            self.render_mode = first.render_mode
            self.observation_space, self.single_observation_space = conventions.observation_spaces(
                descriptions, self.observation_mode
            )
            self.single_action_space = conventions.action_space(descriptions)
            self.action_space = batch_space(self.single_action_space, self.num_envs)
            self._lockstep = engine.attach_in_lockstep(
                self.single_observation_space, self.single_action_space, self.autoreset_mode
            )
        self.processes = [WorkerProcess(engine.crew, w) for w in range(engine.crew.processes)]
        self.closed = False

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """For each env, the process that holds it."""
        return self._engine.worker_pids

    @property
    def observations(self) -> Any:
        """The batch that was returned last."""
        if self._lockstep.observations is None:
            return create_empty_array(self.single_observation_space, self.num_envs)
        return self._lockstep.observations

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._send_resets(seed, options, announce=False)
        return self.reset_wait()

    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        self._send_resets(seed, options, announce=True)

    def _send_resets(self, seed: Any, options: dict[str, Any] | None, *, announce: bool) -> None:
        seeds = conventions.seeds(seed, range(self.num_envs))
        mask, options = conventions.split_reset_mask(options, self.num_envs)
        resets = {
            env: {"seed": seeds[env], "options": options} for env in np.flatnonzero(mask).tolist()
        }
        repeats = np.flatnonzero(~mask).tolist()
        self._lockstep.send("reset", announce, self._engine.send_resets, resets, repeats)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        observations, *_, infos = self._lockstep.collect("reset", timeout)
        return observations, infos

    def step(self, actions: Any) -> StepResult:
        return self._lockstep.step(actions)

    def step_async(self, actions: Any) -> None:
        self._lockstep.send_steps(actions)

    def step_wait(self, timeout: float | None = None) -> StepResult:
        return self._lockstep.collect("step", timeout)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute `name`; if it is callable, the result of calling it."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        conventions.check_callable_name(name)
        arguments = dict.fromkeys(range(self.num_envs), (name, args, kwargs))
        self._send_calls(name, conventions.call, arguments)

    def _send_calls(self, name: str, function: Callable[..., Any], arguments: Any) -> None:
        self._lockstep.send("call", True, self._engine.send_calls, repr(name), function, arguments)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        self._lockstep.wait("call", timeout)
        return tuple(self._engine.take_results(range(self.num_envs)))

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each env. A list or tuple holds one value for each."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"got {len(values)} values of {name!r} for {self.num_envs} envs")
        arguments = {env: (name, value) for env, value in enumerate(values)}
        self._send_calls(name, conventions.set_attr, arguments)
        self.call_wait()
        self._engine.remember_call(name, arguments)

    def __enter__(self) -> "ShmVectorEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """`timeout` replaces `close_timeout`. `terminate` kills the workers without waiting."""
        pending = self._lockstep.pending
        self._engine.close(0 if terminate else timeout)
        self.closed = True
        if pending is not None:
            warnings.warn(f"close() was called while a call to {pending} was pending", stacklevel=3)
