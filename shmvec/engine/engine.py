"""The engine's verbs: open, attach, step, reset, call, wait, take, cancel and close."""

import contextlib
import math
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from shmvec.engine.commands import REPEAT, Call, Command, Reset
from shmvec.engine.options import MAX_ENVS, Options, checked_seed, checked_shape
from shmvec.engine.policies import Policy, RestartLimit
from shmvec.engine.recovery import Recovery
from shmvec.engine.supervisor import Supervisor
from shmvec.engine.workers import Workers
from shmvec.errors import TransportError
from shmvec.native.actions import ActionSplitter
from shmvec.native.codec import Codec
from shmvec.native.control_block import Op
from shmvec.native.env_table import EnvStatus
from shmvec.native.replies import Reply
from shmvec.native.slots import LEASABLE_SLOTS, RESERVED_SLOTS, SlotRing
from shmvec.native.worker_loop import Autoreset
from shmvec.spaces.layout import SMALLEST_VIEW, BatchLayout, action_layout, round_up
from shmvec.system.limits import free_address_space, largest_file, naming_limits
from shmvec.system.resources import available_memory
from shmvec.system.segment import PAGE_BYTES, check_memory
from shmvec.system.stdlib import finalizer
from shmvec.worker.calls import Apply, Attach, Build, Description
from shmvec.worker.config import EnvFn
from shmvec.worker.hosted_env import Recipe

Batch = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]


class Engine:
    """Sends commands to any subset of envs, and waits for all of them or for the first few.

    An env has one command at a time. A verb that sends, sends everything or nothing. A failure is
    recovered from as `policy` says, by default up to `max_restarts` times, or raised by `wait`.
    """

    def __init__(
        self, env_fns: Iterable[EnvFn], options: Options, policy: Policy | None = None
    ) -> None:
        env_fns = list(env_fns)
        for env, env_fn in enumerate(env_fns):
            if not callable(env_fn):
                raise TypeError(f"env_fns[{env}] must be a function that makes an env: {env_fn!r}")
        self.num_envs = len(env_fns)
        self._options = options
        self._policy = policy or RestartLimit(options.max_restarts)
        self._lockstep = False
        with naming_limits("start the workers"):
            self._workers = Workers(env_fns, options)
        self.processes = self._workers.handles
        self._table = self._workers.table
        self._supervisor = Supervisor(self._workers, options)
        self._recovery = Recovery(self._workers, self._supervisor, self._policy)
        self._finalize = finalizer(self, self._workers.close, priority=10)

    @contextlib.contextmanager
    def open(self, *, may_not_render: bool = False) -> Iterator[list[Description]]:
        """Builds every env. The block settles on the spaces and attaches; an error closes all.

        `may_not_render` is for a trainer that gives every env a render mode, just in case.
        """
        try:
            started = time.monotonic()
            with naming_limits("start the workers"):
                self._workers.start()
            factories = map(self._workers.factory_of, range(self.num_envs))
            pickled = self._run(dict(enumerate(Build(Recipe(factory)) for factory in factories)))
            if not self._policy.may_rebuild:
                self._workers.snapshots.clear()
            timeout = max(self._options.step_timeout or 0, self._options.reset_timeout or 0)
            watchdog = self._supervisor.watchdog
            if timeout and watchdog.build_timeout is None:
                watchdog.build_timeout = timeout + max(2, 3 * (time.monotonic() - started))
            unique = {each: pickle.loads(each) for each in set(pickled)}
            descriptions = [unique[each] for each in pickled]
            if not may_not_render:
                rendering = [env for env, each in enumerate(descriptions) if each.render_mode]
                self._workers.warn_of_rendering(rendering)
            yield descriptions
        except BaseException:
            self.close()
            raise

    def attach(
        self,
        observations: Space,
        actions: Space,
        autoreset: AutoresetMode,
        *,
        lockstep: bool = False,
        merge_infos: bool = True,
        keyless: bool = False,
        seeds_globals: bool = False,
    ) -> None:
        """Readies the envs for steps.

        In `lockstep` one call is pending at a time, it fails as a whole, and batches are views.
        With `keyless`, envs with a Dict of actions get a tuple, in the space's order.
        With `seeds_globals`, a worker's process seeds its global generators at each seeded reset.
        """
        layout = BatchLayout(observations, self.num_envs, "observation", packed=True)
        splitter = ActionSplitter(action_layout(actions, self.num_envs, keyless), keyless)
        stride = round_up(max(layout.nbytes, 1), PAGE_BYTES)
        viewed = lockstep and any(node.row_nbytes >= SMALLEST_VIEW for node in layout.nodes)
        slots = _count_slots(stride, self.num_envs, self._policy.may_resume, viewed)
        ring = SlotRing(self._workers.slots.allocate(stride * slots), stride)
        reward_shape = checked_shape("reward_shape", self._options.reward_shape)
        mode, eager = Autoreset[autoreset.name], not lockstep
        attach = Attach(
            layout, stride, slots, mode, eager, reward_shape, seeds_globals, os.getpid()
        )
        self._run({share[0]: attach for share in self._workers.shares})
        self._table.attach(
            splitter,
            Codec(layout, smallest_view=SMALLEST_VIEW),
            ring,
            attach.autoreset,
            lockstep=lockstep,
            keep_backups=self._policy.may_resume,
            merge_infos=merge_infos,
            reward_shape=reward_shape,
        )
        self._recovery.attach, self._lockstep = attach, lockstep

    def step(self, actions: Any, envs: list[int] | None = None) -> None:
        """Sends each of `envs`, or of all, its row of the batch `actions`."""
        while not self._table.send_steps(actions, envs):
            self._supervised(self._table.wait_for_cancelled, None)

    def step_and_take(self, actions: Any) -> Batch:
        """`step`, `wait` and `take` for all envs. Their three frames would cost a cheap step 3%."""
        table = self._table
        if not table.send_steps(actions, None):
            self.step(actions)
        if not table.wait(MAX_ENVS, math.inf):
            self.wait()
        return table.take_batch(None)

    def step_each(self, actions: Mapping[int, Any]) -> None:
        self._send({env: Command(Op.STEP, each, "the action") for env, each in actions.items()})

    def reset(self, resets: Mapping[int, Reset | None], delay: float = 0) -> None:
        """An env with None gives its last observation again. The rest start after `delay` s."""
        commands = dict.fromkeys(resets, REPEAT)
        seeds = {env: checked_seed(env, reset.seed) for env, reset in resets.items() if reset}
        for env, reset in resets.items():
            if reset is not None:
                keywords = {**reset.keywords, "seed": seeds[env]}
                commands[env] = Command(Op.RESET, keywords, "the argument")
        self._send(commands, delay)
        for env, seed in seeds.items():
            if seed is not None:
                self._recovery.first_seeds.setdefault(env, seed)

    def call(self, calls: Mapping[int, Call]) -> None:
        unique = {id(call): call for call in calls.values()}
        if any(call.name == "render" for call in unique.values()):
            self._workers.warn_of_rendering(calls)
        commands = {key: self._command_for(call) for key, call in unique.items()}
        self._send({env: commands[id(call)] for env, call in calls.items()})

    def call_and_take(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        """The results by env. Other envs' replies stay, and after an error no call is pending."""
        self.call(calls)
        try:
            while missing := calls.keys() - (ready := self._table.ready_envs(MAX_ENVS)):
                self.wait(len(ready) + len(missing))
            return {env: self._table.take_result(env) for env in calls}
        except BaseException:
            if not self._table.closed:
                self._table.cancel(self._table.envs_with(Op.CALL))
            raise

    def wait(self, count: int = MAX_ENVS, timeout: float | None = None) -> bool:
        """Until `count` envs are ready, or all that have a command. False if `timeout` expires."""
        if timeout is None and self._table.wait(count, math.inf):
            return True
        return self._supervised(partial(self._table.wait, count), timeout)

    def take(self, envs: list[int] | None = None) -> Batch:
        """The steps or resets of `envs`, or of all, which must be ready."""
        return self._table.take_batch(envs)

    def take_each(self, inbox: MutableSequence[Reply]) -> None:
        """Appends every reply that is ready to `inbox`."""
        self._table.take_each(inbox)

    def take_results(self) -> list[Any]:
        """The results of the calls that are ready, in the order of their envs."""
        self._table.take_each(inbox := list[Reply]())
        return [reply.value for reply in sorted(inbox, key=lambda reply: reply.env)]

    def cancel(self, envs: list[int] | None = None) -> None:
        """Drops what is due from `envs`, or all. What has been sent still runs, and runs once."""
        self._table.cancel(envs)

    def close(self, timeout: float | None = None) -> None:
        """`timeout` replaces the option close_timeout, and bounds the whole too."""
        if not self._table.closed:
            if timeout is not None:
                self._workers.close_timeout = self._workers.close_bound = max(0.0, timeout)
            self._finalize()

    # The table knows the rest, and these only ask it.

    @property
    def closed(self) -> bool:
        return self._table.closed

    @property
    def pending(self) -> str | None:
        return self._table.pending

    @property
    def outstanding(self) -> int:
        return self._table.outstanding

    def status(self, env: int) -> EnvStatus:
        return self._table.status(env)

    def ready_envs(self, count: int) -> list[int]:
        return self._table.ready_envs(count)

    def stats(self) -> dict[str, np.ndarray]:
        return self._table.totals.columns()

    def ended_envs(self) -> list[int]:
        return self._table.ended_envs()

    def steppable_envs(self) -> list[int]:
        return self._table.steppable_envs()

    def envs_with(self, op: Op) -> list[int]:
        return self._table.envs_with(op)

    @property
    def worker_pids(self) -> tuple[int, ...]:
        return tuple(map(self._workers.pid, self._workers.worker_of))

    def _command_for(self, call: Call) -> Command:
        name = repr(call.name)
        dumps = self._workers.dumps_code if call.by_value else self._workers.dumps
        try:
            pickled = dumps((call.function, call.arguments))
        except Exception as error:
            raise TransportError(f"the value for {name} cannot be pickled: {error}") from error
        key = call.replay_key if self._policy.may_rebuild else None
        return Command(Op.CALL, Apply(name, pickled), name, key)

    def _send(self, commands: dict[int, Command], delay: float = 0) -> None:
        while not self._table.send(commands, delay):
            self._supervised(self._table.wait_for_cancelled, None)

    def _run(self, calls: Mapping[int, Build | Attach]) -> list[Any]:
        self._send({env: Command(Op.CALL, call, "the layout") for env, call in calls.items()})
        self.wait()
        return self.take_results()

    def _supervised(self, wait: Callable[[float], bool | None], timeout: float | None) -> bool:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while (done := wait(max(0.0, deadline - time.monotonic()))) is None:
            try:
                for failure in self._supervisor.check_workers():
                    self._recovery.settle(failure)
                    del failure  # its frames may hold an env that must go before the new one comes
            except Exception:
                if self._lockstep and not self._table.closed:
                    self._table.cancel(None)
                raise
            if time.monotonic() >= deadline:
                return bool(wait(0.0))
        return done


def _count_slots(stride: int, envs: int, backups: bool, viewed: bool) -> int:
    """As many as are of use, and as the limit on file size and half of what is free allow."""
    needed = RESERVED_SLOTS if backups else 1
    check_memory(needed * stride, f"a batch of {envs} observations")
    if not viewed:
        return needed
    in_memory = available_memory() // (2 * stride) - needed
    mappable = min(largest_file(), free_address_space() // 2) // stride  # unused slots count too
    leasable = min(LEASABLE_SLOTS, in_memory, mappable - RESERVED_SLOTS)
    return RESERVED_SLOTS + leasable if leasable > 0 else needed
