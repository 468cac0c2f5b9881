"""ShmVectorEnv: Gymnasium's AsyncVectorEnv interface on the engine."""

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import Env, Space
from gymnasium.error import NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from shmvec.engine import (
    Batch,
    Description,
    NumWorkers,
    Options,
    Request,
    Rollout,
    Rows,
    Setup,
    Shape,
    check_count,
    open_engine,
)
from shmvec.fronts import conventions
from shmvec.fronts.foreign import single_agent
from shmvec.fronts.front import closing_on_error
from shmvec.fronts.lockstep import Lockstep


class ShmVectorEnv(Lockstep, VectorEnv):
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
        reset_ahead: Whether each row has two envs, so that one resets while the other plays. They
            swap at an episode's end. `set_attr` and a persistent `apply` reach both, and other
            calls the one that is playing.

    With no restart left, any method raises an env's own exception, WorkerDiedError or
    EnvTimeoutError. A result that does not fit its space is a ValueError, and a value that cannot
    be sent a TransportError. Each has the number of its env as `env_id`.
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
        reset_ahead: bool = Options.reset_ahead,
    ) -> None:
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

        options = Options.among(locals(), build_timeout=self._build_timeout)
        self._engine = open_engine(self.env_fns, options, single_agent, self._set_up)
        self.processes = self._engine.processes
        self.closed = False
        if reward_shape is not None:
            with closing_on_error(self):
                self.reward_space = self.apply(conventions.reward_space, reward_shape, indices=0)[0]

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
        self._observations, *_, infos, _ = self._engine.take()
        return self._observations, infos

    def step(self, actions: Any) -> Batch:
        """Steps each env with its row of `actions`.

        Returns observations, rewards, terminations, truncations and infos. Actions of the wrong
        length, shape or structure are a ValueError, and no env steps.
        """
        engine = self._engine
        engine.step(actions)
        engine.wait()
        self._observations, rewards, terminated, truncated, infos, self._restarts = engine.take()
        return self._observations, rewards, terminated, truncated, infos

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
        self._observations, self._restarts = batch[0], batch[5]
        return batch[:5]

    def rollout(
        self, policy: Callable[[Any, Rows], Any], steps: int, *, batch_size: int | None = None
    ) -> Rollout:
        """Each env takes `steps` steps at its own pace, while `policy` runs on the ready ones.

        The call is `policy(observations, rows)`, and it returns an action for each row, as arrays
        or tensors. See `Rows`. If it treats each row alone, the results are those of `steps` calls
        of `step`. The rollout starts where the last `reset`, `step` or `rollout` has ended.

        The size of the batches adapts, so that neither the envs nor the policy wait for long. With
        `batch_size`, each has exactly that many rows while that many envs have steps left.

        It raises what `step` would, what the policy raises, and MemoryError at once if the rollout
        cannot fit. Steps that were taken before an error are not returned.
        """
        return self._rollout(policy, steps, batch_size, None)

    def _rollout(self, policy: Any, steps: int, batch_size: int | None, listener: Any) -> Rollout:
        conventions.check_call("a rollout", "policy", policy, "observations", "rows")
        check_count("steps", steps, 1)
        if batch_size is not None:
            check_count("batch_size", batch_size, 1, " or None")
            if batch_size > self.num_envs:
                raise ValueError(f"batch_size is {batch_size}, but there are {self.num_envs} envs")
        if self.autoreset_mode == AutoresetMode.DISABLED:
            raise ValueError("a rollout goes on past an episode's end, and autoreset is disabled")
        request = Request(policy, conventions.policy_actions, int(steps), batch_size, listener)
        rollout, self._observations = self._engine.rollout(request)
        return rollout

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Starts a `call`. Raises AlreadyPendingCallError if another call is pending."""
        self._send_call(name, args, kwargs)
        self._announced = True

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The result of `call_async`. `timeout` is as in `step_wait`."""
        self._wait("call", timeout)
        return self._results()

    def _set_up(self, descriptions: list[Description]) -> Setup:
        first = descriptions[0]
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self.observation_space, self.single_observation_space = conventions.observation_spaces(
            descriptions, self.observation_mode
        )
        self.single_action_space = conventions.action_space(descriptions)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        spaces = self.single_observation_space, self.single_action_space
        return Setup(*spaces, self.autoreset_mode, lockstep=True)

    def _wait(self, name: Literal["step", "reset", "call"], timeout: float | None) -> None:
        if not self._engine.find(name, 1):
            raise NoAsyncCallError(f"{name}_wait() needs a call to {name}_async() first", name)
        self._announced = False
        if not self._engine.wait(timeout=timeout):
            self._announced = True
            raise multiprocessing.TimeoutError(
                f"{name}_wait() timed out after {timeout} s; the call is still pending"
            )
