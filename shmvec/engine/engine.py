"""Sends commands to any subset of envs and waits for all of them or for the first few."""

import contextlib
import logging
import math
import mmap
import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from gymnasium import Space
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode

from shmvec.engine.options import Settings
from shmvec.engine.recovery import Restarts, cause_of
from shmvec.engine.supervisor import Failure, Supervisor, list_envs
from shmvec.errors import TransportError
from shmvec.native.actions import ActionSplitter
from shmvec.native.codec import Codec
from shmvec.native.control_block import Op
from shmvec.native.env_table import Dispatcher
from shmvec.native.lockstep import Lockstep
from shmvec.native.replies import Collector
from shmvec.native.slots import LEASABLE_SLOTS, RESERVED_SLOTS, SlotRing
from shmvec.native.worker_loop import Autoreset
from shmvec.processes.kept import Crew
from shmvec.spaces.layout import BatchLayout, action_layout, round_up
from shmvec.system.limits import largest_file, naming_limits
from shmvec.system.resources import available_memory
from shmvec.system.segment import check_memory
from shmvec.system.stdlib import finalizer
from shmvec.worker.hosted_env import Attachment, Description, EnvFn, Host
from shmvec.worker.lost_episode import Revival
from shmvec.worker.pickling import dumps_factory

logger = logging.getLogger("shmvec")

SMALLEST_VIEW = 1024  # bytes per env; copying a smaller leaf costs less than pinning a slot

Command = tuple[Op, Any]


class _Gone:
    """Replaces the compiled parts once they must not be used, so the hot path needs no check."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __getattr__(self, name: str) -> Any:
        raise ClosedEnvironmentError(self._reason)


class Engine:
    """A front calls `start`, settles on the spaces, and calls `attach`.

    It then steps with `dispatcher.send_steps`, `wait` and `collector.batch`. `on_failure` is its
    policy for anything that goes wrong; the default restarts envs while it may, and then raises.
    """

    collector: Collector
    splitter: ActionSplitter

    def __init__(self, env_fns: Iterable[EnvFn], settings: Settings) -> None:
        self._env_fns = list(env_fns)
        for index, env_fn in enumerate(self._env_fns):
            if not callable(env_fn):
                raise TypeError(
                    f"env_fns[{index}] must be a function that makes an env: {env_fn!r}"
                )
        self.num_envs = len(self._env_fns)
        self.on_failure: Callable[[Failure], None] | None = None
        self._settings = settings
        self.restarts = Restarts(settings.max_restarts)
        self._lockstep: Lockstep | None = None
        self._commands: dict[int, Command] = {}
        with naming_limits("start the workers"):
            self.crew = crew = Crew(self._env_fns, settings)
        self._worker_of = [worker for worker, share in enumerate(crew.shares) for _ in share]
        local = crew.local.stepper if crew.local else None
        self.dispatcher = Dispatcher(
            crew.board, crew.shares, local, settings.max_concurrency, crew.dumps
        )
        self._supervisor = Supervisor(crew, self.dispatcher, settings)
        self._finalize = finalizer(self, crew.close, priority=10)
        _engines.add(self)

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """For a front's constructor, around `start` and `attach`."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def start(self) -> list[Description]:
        """Builds every env."""
        started = time.monotonic()
        with naming_limits("start the workers"):
            self.crew.start()
        envs = range(self.num_envs)
        for env in envs:
            self._preface(env, None)
        replies = self._errands({env: (Host.describe,) for env in envs})
        loaded = {reply: pickle.loads(reply) for reply in set(replies)}
        timeout = max(self._settings.step_timeout or 0, self._settings.reset_timeout or 0)
        if timeout and self._supervisor.build_timeout is None:
            self._supervisor.build_timeout = timeout + max(2, 3 * (time.monotonic() - started))
        return [loaded[reply] for reply in replies]

    def attach_in_lockstep(
        self, observations: Space, actions: Space, autoreset: AutoresetMode, *, merge: bool = True
    ) -> Lockstep:
        """For a front that always steps all envs. Without `merge`, infos come as a list."""
        self.attach(observations, actions, autoreset, lockstep=True)
        self._lockstep = Lockstep(weakref.proxy(self), merge)
        return self._lockstep

    def attach(
        self, observations: Space, actions: Space, autoreset: AutoresetMode, lockstep: bool = False
    ) -> None:
        """Lays the slots out. Only in `lockstep` are batches leased rather than copied."""
        layout = BatchLayout(observations, self.num_envs, "observation", packed=True)
        self.splitter = ActionSplitter(action_layout(actions, self.num_envs))
        stride = round_up(max(layout.nbytes, 1), mmap.PAGESIZE)
        spares = self.restarts.limit > 0
        needed = RESERVED_SLOTS if spares else 1
        check_memory(needed * stride, f"a batch of {self.num_envs} observations")
        leasable = 0
        if lockstep and any(node.row_nbytes >= SMALLEST_VIEW for node in layout.nodes):
            in_memory = available_memory() // (2 * stride) - needed
            in_file = largest_file() // stride - RESERVED_SLOTS
            leasable = max(0, min(LEASABLE_SLOTS, in_memory, in_file))
        slots = RESERVED_SLOTS + leasable if leasable else needed
        plan = Attachment(layout, stride, slots, Autoreset[autoreset.name], not lockstep)
        ring = SlotRing(self.crew.channels.slots.allocate(stride * plan.slots), stride)
        self._errands({share[0]: (Host.attach, plan) for share in self.crew.shares})
        self.crew.attachment = plan
        self.dispatcher.attach(self.splitter, ring, spares, autoreset == AutoresetMode.DISABLED)
        self.collector = Collector(self.dispatcher, Codec(layout), SMALLEST_VIEW)

    @property
    def worker_pids(self) -> tuple[int, ...]:
        return tuple(self.crew.pid(worker) for worker in self._worker_of)

    def send(self, commands: dict[int, Command]) -> None:
        self.dispatcher.send(commands)
        self._commands.update(commands)

    def send_resets(
        self, resets: Mapping[int, Mapping[str, Any]], repeats: Iterable[int] = ()
    ) -> None:
        """`resets` holds keyword arguments. The envs in `repeats` give their last observation."""
        seeds = {env: checked_seed(env, keywords["seed"]) for env, keywords in resets.items()}
        commands: dict[int, Command] = dict.fromkeys(repeats, (Op.REPEAT, None))
        for env, keywords in resets.items():
            commands[env] = Op.RESET, {**keywords, "seed": seeds[env]}
        self.send(commands)
        for env, seed in seeds.items():
            if seed is not None:
                self.restarts.first_seeds.setdefault(env, seed)

    def send_calls(
        self, what: str, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]
    ) -> None:
        """Has each of the envs run `function(env, *its arguments)`. `what` names it in errors."""
        self.check_open()
        try:
            calls = {env: self.crew.dumps((function, args)) for env, args in arguments.items()}
        except Exception as error:
            raise TransportError(f"the value for {what} cannot be pickled: {error}") from error
        self.send({env: (Op.ERRAND, (Host.apply, what, call)) for env, call in calls.items()})

    def take_results(self, envs: Iterable[int]) -> list[Any]:
        results = []
        for env, reply in [(env, self.dispatcher.take_value(env)) for env in envs]:
            try:
                results.append(pickle.loads(reply))
            except Exception as error:
                what = self._commands[env][1][1]
                raise TransportError(f"env {env}: {what} cannot be unpickled: {error}") from error
        return results

    def remember_call(self, key: str, envs: Iterable[int]) -> None:
        """Has a restart repeat each env's latest call, instead of an earlier one with this key."""
        for env in envs:
            self.restarts.replays[env].pop(key, None)
            self.restarts.replays[env][key] = self._commands[env][1][2]

    def wait(self, count: int, timeout: float | None = None) -> bool:
        """Until `count` envs are ready. Returns False if the timeout expires first."""
        if timeout is None and self.dispatcher.wait(count, math.inf):
            return True
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            self.supervise()
            dispatcher = self.dispatcher
            if (coming := dispatcher.outstanding()) < count:
                raise RuntimeError(f"cannot wait for {count} envs: only {coming} have work")
            if dispatcher.wait(count, max(0.0, deadline - time.monotonic())):
                return True
            if time.monotonic() >= deadline:
                self.supervise()
                return dispatcher.ready >= count

    def supervise(self) -> None:
        for failure in self._supervisor.failures():
            (self.on_failure or self._restart_or_raise)(failure)

    def discard(self) -> None:
        """Lets the commands that are out finish, and drops their replies, exceptions included."""
        dispatcher = self.dispatcher
        while dispatcher.busy or dispatcher.failed:
            if not dispatcher.wait(dispatcher.ready + dispatcher.busy, math.inf):
                for failure in self._supervisor.failures():
                    if failure.died:
                        failure.lost.clear()
                        self._restart_or_raise(failure)
        dispatcher.drop_ready()

    def rebuild(self, env: int, revival: Revival | None = None) -> None:
        """Has the env built anew before its next command, in a new worker if its own has died."""
        self._preface(env, revival)
        self._supervisor.revive(self._worker_of[env])

    def _preface(self, env: int, revival: Revival | None) -> None:
        factory = None
        if not self.crew.forked and self._worker_of[env] < self.crew.processes:
            try:
                factory = dumps_factory(self._env_fns[env])
            except Exception as error:
                raise TransportError(
                    f"env {env}: its factory cannot be pickled: {error}"
                ) from error
        replays = list(self.restarts.replays.get(env, {}).values())
        self.dispatcher.prefaces[env] = (Host.build, factory, replays, revival)

    def _errands(self, errands: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        self.dispatcher.send({env: (Op.ERRAND, errand) for env, errand in errands.items()})
        self.wait(len(errands))
        return [self.dispatcher.take_value(env) for env in errands]

    def _restart_or_raise(self, failure: Failure) -> None:
        plan = self.crew.attachment
        if plan is None or not self.restarts.limit:
            raise failure.error
        last_good = {env: self.collector.last_good(env) for env in failure.envs}
        unreset = any(op == Op.STEP and not last_good[env] for env, op in failure.lost.items())
        if unreset or not self.restarts.allow(failure):
            raise failure.error
        cause = cause_of(failure)
        logger.warning("restarting %s after %s", list_envs(failure.envs), cause)
        for env in failure.envs:
            revival = Revival(
                cause=cause,
                seed=self.restarts.next_seed(env),
                observation=next(iter(last_good[env]), None),
                report_in_reset=plan.autoreset == Autoreset.SAME_STEP,
            )
            self.rebuild(env, revival)
        again: dict[int, Command] = {}
        for env, op in failure.lost.items():
            again[env] = (op, None) if op == Op.STEP else self._commands[env]
            if op == Op.RESET and env == failure.culprit:
                again[env] = op, {**again[env][1], "seed": None}  # that seed may be what broke it
        self.dispatcher.send(again)

    def check_open(self) -> None:
        self.dispatcher.outstanding()

    def close(self, timeout: float | None = None) -> None:
        if isinstance(self.dispatcher, _Gone):
            return
        if timeout is not None:
            self.crew.close_timeout = max(0.0, timeout)
        self._retire("the envs are closed")
        self._finalize()

    def _retire(self, reason: str) -> None:
        gone: Any = _Gone(reason)
        self.dispatcher = self.collector = self._supervisor = gone
        if self._lockstep is not None:
            self._lockstep.retire()
        _engines.discard(self)

    def _disown(self) -> None:
        self.crew.disown()
        self._retire("these envs belong to the process that this one was forked from")


def checked_seed(env: int, seed: Any) -> int | None:
    if seed is None:
        return None
    if not hasattr(seed, "__index__") or seed < 0:
        raise ValueError(f"env {env}: a seed must be None or an integer from 0 up, not {seed!r}")
    return int(seed)


_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _disown_all() -> None:
    for engine in list(_engines):
        engine._disown()


os.register_at_fork(after_in_child=_disown_all)
