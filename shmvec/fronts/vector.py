"""ShmVectorEnv: Gymnasium's AsyncVectorEnv interface on the engine."""

import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.error import NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from shmvec.engine import Batch, Call, Description, Engine, NumWorkers, Options, Shape
from shmvec.fronts import applying, conventions


class ShmVectorEnv(VectorEnv):
    """Steps envs in worker processes, through shared memory, with SyncVectorEnv's results.

    What it returns never changes later. Use it from one thread at a time, and close it or use it
    in a `with` block: `close_extras` describes `close`. `processes` has a handle for each worker.

    Args:
        env_fns: For each env, a function that makes it.
        shared_memory, copy, daemon: AsyncVectorEnv's; they have no effect here.
        context: "fork", "forkserver", "spawn" or a multiprocessing context.
        worker: Must be None.
        observation_mode: "same", "different" or (batched space, single space).
        autoreset_mode: An AutoresetMode, or "NextStep", "SameStep" or "Disabled".
        max_concurrency: How many workers may step or reset at once.
        num_workers: How many processes share the envs: None for one each, "auto" for one per
            CPU, 0 for none. Only share envs that keep no state in their process.
        caller_steps: Whether this process also takes a share of the envs.
        step_timeout, reset_timeout: Seconds for one env, after which its worker is killed.
        close_timeout: Seconds for each env's own `close()`.
        max_restarts: How often each env may be built anew after it raises, dies or times out.
            Its episode is then truncated, with `infos["restarted"]`.
        reward_shape: That of one env's reward, if it is a vector. Rewards are then float32, as in
            MO-Gymnasium, and there is a `reward_space`.

    With no restart left, any method raises an env's own exception, WorkerDiedError or
    EnvTimeoutError. A result that does not fit its space is a ValueError, and a value that cannot
    be sent a TransportError.
    """

    _build_timeout: float | None = None  # only the commands limit the first start

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env]],
        shared_memory: bool = True,
        copy: bool = True,
        context: Any = Options.context,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space, Space] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = Options.max_concurrency,
        *,
        num_workers: NumWorkers = Options.num_workers,
        caller_steps: bool = Options.caller_steps,
        step_timeout: float | None = Options.step_timeout,
        reset_timeout: float | None = Options.reset_timeout,
        close_timeout: float = Options.close_timeout,
        max_restarts: int = Options.max_restarts,
        reward_shape: Shape = Options.reward_shape,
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
        self._announced = False  # the user knows of the pending call, so reset() may not drop it
        self._observations: Any = None

        options = Options.among(locals(), build_timeout=self._build_timeout)
        self._engine = engine = Engine(self.env_fns, options)
        with engine.open() as descriptions:
            self._attach(descriptions)
            if reward_shape is not None:
                self.reward_space = self._reward_space(reward_shape)
        self.processes = engine.processes
        self.closed = False

    @property
    def worker_pids(self) -> tuple[int, ...]:
        """For each env, the process that holds it."""
        return self._engine.worker_pids

    @property
    def observations(self) -> Any:
        """The batch that was returned last."""
        if self._observations is None:
            return create_empty_array(self.single_observation_space, self.num_envs)
        return self._observations

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's generator."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    def reset(
        self, *, seed: Any = None, options: conventions.ResetOptions = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the envs, and returns their observations and infos.

        An integer `seed` gives env i the seed `seed + i`; a sequence has one for each env.
        `options` go to every env, except for "reset_mask": a bool array of the envs to reset.
        A list has one dict or None for each env.
        A call that Ctrl-C has interrupted is finished and dropped first.
        """
        self._send_resets(seed, options)
        return self.reset_wait()

    def reset_async(self, seed: Any = None, options: conventions.ResetOptions = None) -> None:
        """Starts a `reset`. Raises AlreadyPendingCallError if another call is pending."""
        self._send_resets(seed, options)
        self._announced = True

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """The result of `reset_async`. `timeout` is as in `step_wait`."""
        self._wait("reset", timeout)
        self._observations, *_, infos = self._engine.take()
        return self._observations, infos

    def step(self, actions: Any) -> Batch:
        """Steps each env with its row of `actions`.

        Returns observations, rewards, terminations, truncations and infos. Actions of the wrong
        length, shape or structure are a ValueError, and no env steps.
        """
        batch = self._engine.step_and_take(actions)
        self._observations = batch[0]
        return batch

    def step_async(self, actions: Any) -> None:
        """Starts a `step`. Raises AlreadyPendingCallError if another call is pending."""
        self._engine.step(actions)
        self._announced = True

    def step_wait(self, timeout: float | None = None) -> Batch:
        """The result of `step_async`, or NoAsyncCallError if there was none.

        After `timeout` seconds it raises multiprocessing.TimeoutError, and the call stays pending.
        """
        self._wait("step", timeout)
        batch = self._engine.take()
        self._observations = batch[0]
        return batch

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's attribute `name`; if it is callable, the result of calling it."""
        self._send_call(name, args, kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Starts a `call`. Raises AlreadyPendingCallError if another call is pending."""
        self._send_call(name, args, kwargs)
        self._announced = True

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The result of `call_async`. `timeout` is as in `step_wait`."""
        self._wait("call", timeout)
        return tuple(self._engine.take_results())

    def render(self) -> tuple[Any, ...]:
        """What each env's `render()` returns."""
        return self.call("render")

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's attribute `name`, from whichever wrapper has it. A method is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each env. A list or tuple holds one value for each.

        A restarted env gets its value again.
        """
        each = isinstance(values, list | tuple)
        if each and len(values) != self.num_envs:
            raise ValueError(f"got {len(values)} values of {name!r} for {self.num_envs} envs")
        calls = [
            Call(name, conventions.set_attr, (name, value), replay_key=name)
            for value in (values if each else [values])
        ]
        self._engine.call(dict(enumerate(calls if each else calls * self.num_envs)))
        self.call_wait()

    def apply(
        self, fn: Callable[..., Any], /, *args: Any, indices: Any = None, persist: bool = False
    ) -> tuple[Any, ...]:
        """Runs `fn(env, *args)` where each env lives, and returns the results.

        `indices` is an env's number, several in the order wanted, or None for all. With a bad one
        nothing runs, and it raises ValueError. With `persist`, a restarted env gets the call again,
        unless a later call has replaced it. That is one of the same function, with the same strings
        before the last argument: `apply(setattr, "a", 1)` only replaces an earlier value of "a".
        """
        return applying.apply(self._engine, applying.call_of(fn, args, persist), indices)

    def stats(self) -> dict[str, np.ndarray]:
        """What each env has done so far, as arrays with one entry for each.

        They count its "steps", ended "episodes", "resets" and "restarts", and the "step_seconds"
        and "reset_seconds" that it took. It asks no env, so it works at any time.
        """
        return self._engine.stats()

    def __enter__(self) -> "ShmVectorEnv":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """What `close(timeout=None, terminate=False)` does: closes the envs and ends the workers.

        `timeout` replaces `close_timeout`, and also bounds the whole. `terminate` kills the
        workers without waiting, and so does Ctrl-C.
        """
        pending = None if self._engine.closed else self._engine.pending
        self._observations, self.closed = None, True
        self._engine.close(0 if terminate else timeout)
        if pending is not None:
            warnings.warn(f"close() was called while a call to {pending} was pending", stacklevel=3)

    def _attach(self, descriptions: list[Description]) -> None:
        first = descriptions[0]
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self.observation_space, self.single_observation_space = conventions.observation_spaces(
            descriptions, self.observation_mode
        )
        self.single_action_space = conventions.action_space(descriptions)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        spaces = self.single_observation_space, self.single_action_space
        self._engine.attach(*spaces, self.autoreset_mode, lockstep=True)

    def _reward_space(self, shape: Shape) -> Space:
        return self.apply(conventions.reward_space, shape, indices=0)[0]

    def _send_resets(self, seed: Any, options: conventions.ResetOptions) -> None:
        seeds = conventions.seeds(seed, range(self.num_envs))
        mask, options = conventions.split_reset_mask(options, self.num_envs)
        resets = conventions.resets(seeds, options)
        if not self._announced:
            self._engine.cancel()
        self._engine.reset(
            {env: resets[env] if chosen else None for env, chosen in enumerate(mask)}
        )

    def _send_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        conventions.check_callable_name(name)
        call = Call(name, conventions.call, (name, args, kwargs))
        self._engine.call(dict.fromkeys(range(self.num_envs), call))

    def _wait(self, name: str, timeout: float | None) -> None:
        if self._engine.pending != name:
            raise NoAsyncCallError(f"{name}_wait() needs a call to {name}_async() first", name)
        self._announced = False
        if not self._engine.wait(timeout=timeout):
            self._announced = True
            raise multiprocessing.TimeoutError(
                f"{name}_wait() timed out after {timeout} s; the call is still pending"
            )
