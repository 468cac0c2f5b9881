"""ShmVectorEnv: Gymnasium's AsyncVectorEnv interface on the engine."""

import multiprocessing
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import Env, Space
from gymnasium.error import NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, create_empty_array

from shmvec.compat.batches import single_or_batch
from shmvec.compat.building import Builder
from shmvec.engine import (
    Batch,
    Description,
    Engine,
    NumWorkers,
    Options,
    ResetAhead,
    Rollout,
    RolloutRequest,
    Rows,
    Setup,
    Shape,
    check_count,
)
from shmvec.fronts import conventions
from shmvec.fronts.batches import Batches
from shmvec.fronts.front import closing_on_error
from shmvec.fronts.states import States


class ShmVectorEnv(States, VectorEnv):  # type: ignore[misc]  # `close` names its keywords
    """A Gymnasium vector env that steps its envs in worker processes, through shared memory.

    It takes `AsyncVectorEnv`'s arguments and gives `SyncVectorEnv`'s results. What it returns never
    changes later. Use it from one thread at a time, and only in the process that made it: in a
    forked child it raises `ClosedEnvironmentError`. End it with `close()` or a `with` block.

    Args:
        env_fns: For each env, a function that makes it. They may all return vector envs instead,
            as the last paragraph says.
        shared_memory: Has no effect. Text, Graph and custom spaces work without a flag.
        copy: Has no effect, since results never change once returned.
        context: How workers are started: "fork", "forkserver", "spawn" or a multiprocessing
            context. The default is multiprocessing's.
        daemon: Has no effect. Workers always end with your process, and envs may have children.
        worker: Must be None. Workers run a compiled loop, not Gymnasium's pipe protocol.
        observation_mode: "same", "different" or (batched space, single space), as in Gymnasium.
        autoreset_mode: An `AutoresetMode`, or "NextStep", "SameStep" or "Disabled".
        max_concurrency: How many workers may step or reset at once.
        num_workers: How many processes share the envs: None for one each, "auto" for one per CPU,
            or 0 to run all in your process. Only share envs that keep no global state.
        caller_steps: Whether your own process also takes a share of the envs.
        step_timeout: Seconds for one env's step, after which its worker is killed.
        reset_timeout: Seconds for one env's reset, after which its worker is killed.
        close_timeout: Seconds for each env's own `close()`.
        max_restarts: How often each env may be built anew after it raises, dies or times out. Its
            episode is then truncated, and `infos["restarted"]` is set.
        reward_shape: The shape of one env's reward, if that is a vector. Rewards are then float32,
            as in MO-Gymnasium, and the vector env has the `reward_space` that its wrappers need.
            The shape is not read from the env, because `LinearReward` makes rewards scalars and
            leaves that space in place.
        reset_ahead: Gives each row two envs, so that one resets while the other plays. They swap
            at an episode's end. Pass a list with a factory for each row's second env, or True to
            call the rows' own factories twice. True is a `ValueError` unless there are two or more
            factories, all alike. It needs autoreset, and all envs in workers.

    Attributes:
        processes: A handle for each worker, with `pid`, `name`, `exitcode`, `is_alive`, `join`,
            `terminate` and `kill`.

    With no restart left, any method raises an env's own exception, `WorkerDiedError` or
    `EnvTimeoutError`. A result that does not fit its space is a `ValueError`, and a value that
    cannot be sent is a `TransportError`. Each error has the number of its env as `env_id`.

    If the factories return Gymnasium `VectorEnv`s, those are *batched envs*, and their rows become
    this one's, in order. Each resets its own rows, so `autoreset_mode` must be theirs. A seed `s`
    gives each batch `s` plus the number of its first row. `call`, `get_attr`, `set_attr`, `render`
    and a masked reset work by row where the batch offers them. Everything else takes a whole batch
    for one env: `apply`, `stats`, `worker_pids`, `env_id`, the timeouts, and a restart, which
    truncates all of its rows. `reset_ahead` is refused.
    """

    supports_reset_mask = True  # for when it is a batched env of another ShmVectorEnv
    _build_timeout: float | None = None  # the commands set this, to limit the first start

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env | VectorEnv]],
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
        reset_ahead: ResetAhead = Options.reset_ahead,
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
        self.parent_pipes: list[Any] = []  # AsyncVectorEnv's attribute; shmvec has no pipes
        self.error_queue = None
        self._historians = weakref.WeakSet()

        options = Options.among(locals(), build_timeout=self._build_timeout)
        self._engine = Engine(self.env_fns, options, Builder(single_or_batch), self._set_up)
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
    def valid(self) -> np.ndarray:
        """For each row of the last batch, whether it is a real transition.

        It is False for a reset, a next-step autoreset, and a step that a restart has lost.
        """
        return self._engine.valid()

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

        If Ctrl-C has interrupted an earlier call, that call is finished and dropped first.

        Args:
            seed: An integer, which gives env i the seed `seed + i`, or a sequence with one each.
            options: A dict that goes to every env, or a list with a dict or None for each. In a
                dict, "reset_mask" is a bool array of the envs to reset; a list cannot hold it.
                Autoresets get no options.
        """
        self._send_resets(seed, options)
        return self.reset_wait()

    def reset_async(self, seed: Any = None, options: conventions.ResetOptions = None) -> None:
        """Starts a `reset`. Raises `AlreadyPendingCallError` if another call is pending."""
        self._send_resets(seed, options)
        self._announced = True

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Waits for `reset_async`, and returns its result. `timeout` is as in `step_wait`."""
        self._wait("reset", timeout)
        observations, *_, infos, _ = self._engine.take()
        self._observations = observations
        return observations, infos

    def step(self, actions: Any) -> Batch:
        """Steps each env with its row of `actions`.

        Returns observations, rewards, terminations, truncations and infos. Actions of the wrong
        length, shape or structure are a ValueError, and no env steps.
        """
        engine = self._engine
        engine.step(actions)
        engine.wait()
        observations, rewards, terminated, truncated, infos, self._restarts = engine.take()
        self._observations = observations
        return observations, rewards, terminated, truncated, infos

    def step_async(self, actions: Any) -> None:
        """Starts a `step`. Raises AlreadyPendingCallError if another call is pending."""
        self._engine.step(actions)
        self._announced = True

    def step_wait(self, timeout: float | None = None) -> Batch:
        """Waits for `step_async`, and returns its result.

        After `timeout` seconds it raises `multiprocessing.TimeoutError`. The step stays pending, so
        you can wait again. If no step was started, it raises `NoAsyncCallError`.
        """
        self._wait("step", timeout)
        batch = self._engine.take()
        self._observations, self._restarts = batch[0], batch[5]
        return batch[:5]

    def rollout(
        self,
        policy: Callable[[Any, Rows], Any],
        steps: int,
        *,
        total_steps: int | None = None,
        batch_size: int | None = None,
    ) -> Rollout:
        """Lets each env take `steps` steps at its own pace, while `policy` runs on the ready ones.

        The rollout starts where the last `reset`, `step` or `rollout` has ended. It needs
        autoreset. If the policy treats each row alone, the results equal those of `steps` calls of
        `step`.

        Args:
            policy: Is called as `policy(observations, rows)`, and returns an action for each row,
                as arrays or tensors. `observations` is a copy in the form that `step` uses, and
                `rows` is a `Rows`. The policy cannot call the vector env.
            steps: How many steps each env takes, or with `total_steps` the most that it may take.
            total_steps: Returns as soon as this many entries have arrived in all, so that nothing
                waits for a slow env. Timing then decides how many each env gives. A step that is
                under way goes on, and is that env's first entry in the next rollout. Until then
                `step` raises `AlreadyPendingCallError`, a call such as `get_attr` waits for all
                such steps, and `reset` drops them.
            batch_size: Gives each batch exactly this many rows, until fewer envs have steps left.
                By default the size adapts. If an extra call of the policy costs less than the idle
                time it saves, half of the envs step while the policy runs on the other half.
                Otherwise the policy gets all envs together, except for those that are late.

        Timeouts and restarts work as in `step`. An env's error, an error in the policy or Ctrl-C
        ends the rollout, and its steps so far are not returned. The envs are then at different
        steps, so reset them. A rollout too large for memory is a `MemoryError` before any step.
        """
        return self._rollout(policy, steps, total_steps, batch_size, None)

    def _rollout(
        self,
        policy: Any,
        steps: int,
        total_steps: int | None,
        batch_size: int | None,
        listener: Any,
    ) -> Rollout:
        conventions.check_call("a rollout", "policy", policy, "observations", "rows")
        check_count("steps", steps, 1)
        if total_steps is not None:
            check_count("total_steps", total_steps, 1, " or None")
            if total_steps > (most := int(steps) * self.num_envs):
                raise ValueError(
                    f"total_steps is {total_steps}, but {self.num_envs} envs with up to {steps} "
                    f"steps each give only {most}"
                )
        if batch_size is not None:
            check_count("batch_size", batch_size, 1, " or None")
            if batch_size > self.num_envs:
                raise ValueError(f"batch_size is {batch_size}, but there are {self.num_envs} envs")
        if self.autoreset_mode == AutoresetMode.DISABLED:
            raise ValueError("a rollout goes on past an episode's end, and autoreset is disabled")
        counts = int(steps), total_steps and int(total_steps), batch_size
        request = RolloutRequest(policy, conventions.policy_actions, *counts, listener)
        rollout, self._observations = self._engine.rollout(request)
        return rollout

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Starts a `call`. Raises AlreadyPendingCallError if another call is pending."""
        self._engine.send(self._calls(name, args, kwargs))
        self._announced = True

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Waits for `call_async`, and returns its result. `timeout` is as in `step_wait`."""
        self._wait("call", timeout)
        return self._flattened(self._engine.results(list(range(len(self.env_fns)))))

    def _set_up(self, descriptions: list[Description]) -> Setup:
        self._batches = batches = Batches.among(descriptions, self.autoreset_mode)
        first, sizes = descriptions[0], batches.sizes if batches else None
        self.num_envs = batches.rows if batches else len(descriptions)
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        self.observation_space, self.single_observation_space = conventions.observation_spaces(
            descriptions, self.observation_mode, sizes
        )
        self.single_action_space = conventions.action_space(descriptions)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        spaces = self.single_observation_space, self.single_action_space
        return Setup(*spaces, self.autoreset_mode, lockstep=True, sizes=sizes)

    def _wait(self, name: Literal["step", "reset", "call"], timeout: float | None) -> None:
        if (name == "step" and self._engine.in_rollout()) or not self._engine.find(name, 1):
            raise NoAsyncCallError(f"{name}_wait() needs a call to {name}_async() first", name)
        self._announced = False
        if not self._engine.wait(timeout=timeout):
            self._announced = True
            raise multiprocessing.TimeoutError(
                f"{name}_wait() timed out after {timeout} s; the call is still pending"
            )
