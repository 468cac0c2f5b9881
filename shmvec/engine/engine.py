"""The engine, whose methods (its verbs) are all that a front uses to run its envs."""

import contextlib
import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError

from shmvec.engine.commands import Call, Command, Make, Open, Reset
from shmvec.engine.options import Options, checked_seed, checked_shape
from shmvec.engine.recovery import Recovery, Retries
from shmvec.engine.rolling import RolloutRequest, Rollouts
from shmvec.engine.rollouts import Rollout
from shmvec.engine.salvage import KeepSteps, raise_after_keeping
from shmvec.engine.setup import Setup, Vacancies, count_slots, tray_bytes
from shmvec.engine.snapshots import Snapshots
from shmvec.engine.spares import check_spares, spare_factories
from shmvec.engine.workers import Workers
from shmvec.errors import TransportError
from shmvec.native.actions import ActionSplitter
from shmvec.native.codec import Codec
from shmvec.native.control_block import Op, OutcomeKind
from shmvec.native.pacer import Pacer
from shmvec.native.replies import Outcome
from shmvec.native.slots import SlotRing
from shmvec.native.worker_loop import Autoreset
from shmvec.spaces.layout import BatchLayout, action_layout, round_up
from shmvec.system.limits import naming_limits
from shmvec.system.segment import PAGE_BYTES
from shmvec.system.stdlib import finalizer
from shmvec.worker.calls import Attach, Build, Description
from shmvec.worker.hosted_env import Apply, EnvBuilder, EnvFn
from shmvec.worker.states import SetState

Batch = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]
AnyCommand = Command | Reset | Call | Make | Open


class Engine:
    """Builds envs in workers, sends commands to their rows, and gives each command one outcome.

    A row has one command at a time. Waiting never raises an env's error. Once `retries` are used
    up, the error becomes the outcome of that row's own command. By default, `retries` follows the
    option `max_restarts`.

    The constructor has `builder` build each env. It then calls `set_up` with the
    descriptions of all envs, and the Setup that this returns decides the layouts. If the
    constructor fails, it closes the envs.

    `seeds` maps an env to the seed for its next reset, in a list of one item. A front may add to
    `seeds` later.

    If `set_up` is a Vacancies, the constructor builds no env. The front sends Make and Open when it
    wants an env. Such a front deals with failures itself, so `retries` must allow none.
    """

    def __init__(
        self,
        env_fns: Iterable[EnvFn],
        options: Options,
        builder: EnvBuilder,
        set_up: Callable[[list[Description]], Setup] | Vacancies,
        retries: Retries | None = None,
        seeds: dict[int, list[int]] | None = None,
    ) -> None:
        retries, env_fns = retries or Retries(options.max_restarts), list(env_fns)
        self._rows = rows = set_up.envs if isinstance(set_up, Vacancies) else len(env_fns)
        env_fns += spare_factories(env_fns, options.reset_ahead)
        with naming_limits("start the workers"):
            self._workers = Workers(env_fns, rows, builder, options, {} if seeds is None else seeds)
        self._options = options
        self._table = table = self._workers.table
        self._recovery = table.recovery = Recovery(self._workers, options, retries)
        self._attach: Attach | None = None
        self._calls: dict[int, Call] = {}  # with spares: the calls that were sent last, by row
        self._finalize = finalizer(self, self._workers.close, priority=10)
        self.processes = self._workers.handles
        self.stats = table.totals.columns
        # These verbs are the env table's own methods. Wrapping each in a Python method would make a
        # cheap step 3% slower.
        self.step, self.wait, self.find = table.step, table.wait, table.find
        self.take, self.take_each, self.cancel = table.take, table.take_each, table.cancel
        self.valid, self.await_idle = table.valid, table.await_idle
        self.has_been_reset, self.in_rollout = table.has_been_reset, table.in_rollout
        try:
            started = time.monotonic()
            with naming_limits("start the workers"):
                self._workers.processes.start()
            if isinstance(set_up, Vacancies):
                for factory, name in enumerate(set_up.names):
                    self._workers.pickle_factory(factory, name)
            else:
                self._build_all(set_up, started)
        except BaseException:
            self.close()
            raise

    def send(self, commands: Mapping[int, AnyCommand]) -> None:
        """Sends each row its command. If this method raises, no command has been sent.

        With spares, a reset starts both envs of its row anew, and if it has a seed, the row's first
        env plays. A call that persists goes to both.
        """
        table, rows, switched = self._table, self._rows, None
        self._finish_carried()
        seeds = {row: each.seed for row, each in commands.items() if isinstance(each, Reset)}
        if has_spares := self._options.has_spares:
            switched = [row for row in seeds if seeds[row] is not None and table.env_of(row) != row]
            calls = {r: c for r, c in commands.items() if isinstance(c, Call) and r < rows}
            persisting = {
                r + rows: call for r, call in calls.items() if call.replay_key is not None
            }
            commands = {**commands, **persisting}
        # Keyed by the command's `id`, so that a call that goes to many rows is pickled only once.
        packed: dict[int, Command] = {}
        for row, command in commands.items():
            if id(command) not in packed:
                packed[id(command)] = self._packed(row, command)
            if isinstance(command, Call) and command.name == "render":
                self._workers.warn_of_rendering(row)
        table.send({row: packed[id(each)] for row, each in commands.items()}, switched)
        for row, seed in seeds.items():
            self._recovery.note_seed(table.env_of(row), seed)
            if has_spares:
                self._recovery.seed_spare(table.env_of(row + rows), seed)
        if has_spares:
            self._calls = calls
            table.prepare([row + rows for row in seeds])

    def results(self, rows: list[int]) -> tuple[Any, ...]:
        """Waits for the calls that `rows` have been sent, and returns the results in that order.

        If a call fails, its error is raised, and the outcomes of the other calls are dropped. With
        spares, a method that has returned None counts as a setter, and the spare gets it too.
        """
        calls, self._calls = self._calls, {}
        awaited = rows + self.find("call", [row + self._rows for row in calls]) if calls else rows
        self.wait(awaited)
        self.take_each(outcomes := list[Outcome](), awaited)
        if outcomes and outcomes[0].kind == OutcomeKind.ERROR:
            self.cancel(awaited)
            raise outcomes[0].value
        results = {outcome.row: outcome.value for outcome in outcomes}
        setters = [
            row
            for row, call in calls.items()
            if call.is_method and (results[row] is None or call.name == "set_wrapper_attr")
        ]
        answers = self.call({row + self._rows: calls[row] for row in setters}) if setters else ()
        for row, answer in zip(setters, answers, strict=True):
            # If it was a getter after all, what the spare has handed over must not be lost.
            results[row] = answer if results[row] is None else results[row]
        return tuple(results[row] for row in rows)

    def call(self, calls: Mapping[int, AnyCommand]) -> tuple[Any, ...]:
        """Sends the calls and returns their results. If it raises, it cancels what it has sent."""
        rows = list(calls)
        self._finish_carried()
        reached = list(range(2 * self._rows)) if self._options.has_spares else rows
        were_idle = not self.find("pending", reached)
        try:
            self.send(calls)
            return self.results(rows)
        except BaseException:
            with contextlib.suppress(ClosedEnvironmentError, AlreadyPendingCallError):
                self.cancel(self.find("call", reached) if were_idle else [])
            raise

    def rollout(self, request: RolloutRequest) -> tuple[Rollout, Any]:
        """Collects a rollout, in which each row takes its steps at its own pace.

        Returns the rollout, and its last observations as a batch.
        """
        return self._rollouts.run(request)

    def salvage_with(self, keep: KeepSteps | None) -> None:
        """Has `keep` get the steps that an env's error would drop, before that is raised."""
        self._table.salvage = keep and partial(raise_after_keeping, self._table, keep)

    @property
    def snapshots(self) -> Snapshots:
        return Snapshots(self._workers, self.call)

    @property
    def worker_pids(self) -> tuple[int, ...]:
        workers, envs = self._workers, map(self._table.env_of, range(self._rows))
        return tuple(workers.pid(workers.worker_of[env]) for env in envs)

    def close(self, timeout: float | None = None) -> None:
        """Closes the envs and ends the workers.

        A `timeout` replaces the option `close_timeout`, and also limits the time for all of the
        closing.
        """
        self._workers.close(timeout)
        self._finalize.cancel()

    def _finish_carried(self) -> None:
        if self._table.carry is not None:
            self._rollouts.finish_carried()

    def _build_all(self, set_up: Callable[[list[Description]], Setup], started: float) -> None:
        workers, envs = self._workers, range(len(self._workers.worker_of))
        for env in envs:
            if workers.worker_of[env] in workers.processes.workers:
                workers.pickle_factory(env, f"env {env}")
        pickled = self.call({env: Make(env) for env in envs})
        if not self._recovery.retries.restarts:
            workers.pickled_factories.clear()
        took = time.monotonic() - started
        unique = {each: pickle.loads(each) for each in set(pickled)}
        descriptions = [unique[each] for each in pickled]
        setup = set_up(descriptions[: self._rows])
        check_spares(descriptions, self._rows, setup.autoreset)
        for env, description in enumerate(descriptions):
            self._recovery.watchdog.limit_building(env, took)
            if description.render_mode and not setup.may_not_render:
                workers.warn_of_rendering(env)
        self.call(dict.fromkeys((share[0] for share in workers.shares), Open(setup)))
        self._recovery.attach, self._recovery.cut_short = self._attach, setup.cut_short

    def _allocate(self, setup: Setup) -> Attach:
        """Allocates the slots, and readies the env table for steps.

        Returns the call that readies a worker for steps.
        """
        envs, options = self._rows, self._options
        rows = sum(setup.sizes) if setup.sizes else envs
        layout = BatchLayout(setup.observations, rows, "observation", packed=True)
        actions = action_layout(setup.actions, rows, setup.keyless)
        stride, smallest = round_up(max(layout.nbytes, 1), PAGE_BYTES), setup.smallest_view
        viewed = setup.lockstep and any(node.row_nbytes >= smallest for node in layout.nodes)
        # Restarts need the backup slots. With `revive`, that can be so even if the limit is 0: an
        # env that shares a worker can lose its episode to another env's failure.
        retries, shared = self._recovery.retries, len(self._workers.shares) < envs
        backups = retries.limit > 0 or (retries.revive and shared)
        slots = count_slots(stride, rows, backups, viewed)
        shape, segment = checked_shape("reward_shape", options.reward_shape), self._workers.slots
        trays = envs * tray_bytes(setup, actions, shape)
        segment.allocate(stride * slots + trays)
        ring = SlotRing(segment.map(stride * slots), stride)
        if trays:
            self._table.open_trays(segment.map(trays, stride * slots))
        eager = options.has_spares or not setup.lockstep  # no reply must wait for a spare's reset
        output = (
            Autoreset[setup.autoreset.name],
            eager,
            shape,
            options.has_spares,
            setup.sizes,
            trays,
        )
        codec = Codec(layout, smallest_view=smallest)
        splitter = ActionSplitter(actions, setup.keyless, setup.sizes)
        self._table.attach(splitter, codec, ring, setup, shape, backups)
        pacer = Pacer(envs, may_split=not options.has_caller, rows=rows)
        self._rollouts = Rollouts(self._table, layout, actions, shape, setup, pacer)
        return Attach(layout, stride, slots, *output)

    def _packed(self, env: int, command: AnyCommand) -> Command:
        if isinstance(command, Command):
            return command
        if isinstance(command, Make):
            return self._prepare_to_make(env, command)
        if isinstance(command, Open):
            if command.renders:
                self._workers.warn_of_rendering(env)
            self._attach = self._attach or self._allocate(command.setup)
            return Command(Op.CALL, self._attach, "the layout")
        if isinstance(command, Reset):
            keywords = {**command.keywords, "seed": checked_seed(env, command.seed)}
            return Command(Op.RESET, keywords, "the argument")
        name = repr(command.name)
        dumps = self._workers.dumps_code if command.is_users else self._workers.dumps
        try:
            pickled = dumps((command.function, command.arguments))
        except Exception as error:
            raise TransportError(f"the value for {name} cannot be pickled: {error}") from error
        key = command.replay_key if self._recovery.retries.restarts else None
        apply = Apply(name, pickled, command.is_users, command.resets)
        argument = SetState(apply) if command.sets_state else apply
        return Command(Op.CALL, argument, name, key, command.sets_state)

    def _prepare_to_make(self, env: int, make: Make) -> Command:
        recipe = self._workers.recipe_for(env, make.factory, [] if make.again else None)
        self._recovery.watchdog.limit_building(env, make.took)
        if make.new_process:
            self._workers.renew(self._workers.worker_of[env])
        return Command(Op.CALL, Build(recipe), "the spaces")
