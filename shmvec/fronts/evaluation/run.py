"""The caller's loop in an evaluation: it gives jobs to the envs, and actions to those that play.

An env *plays* while the policy steps it through a trial. Such an env's reply stays in the engine
until it goes into a batch, so that its observation is copied only once. Any other env with a job
follows one of the `scripts`.
"""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from shmvec.engine import Engine, Kind, Outcome, Pacer, Rows, Schedule
from shmvec.errors import EnvTimeoutError, ScoringError, WorkerDiedError, blame
from shmvec.fronts.conventions import policy_actions
from shmvec.fronts.evaluation.assignment import Assignment
from shmvec.fronts.evaluation.ledger import Ledger
from shmvec.fronts.evaluation.player import Score
from shmvec.fronts.evaluation.request import Request
from shmvec.fronts.evaluation.scripts import Script, Scripts, Seat
from shmvec.fronts.evaluation.seed_check import SeedCheck, Unrepeatable, refusal, result_of, row_of
from shmvec.fronts.evaluation.trials import Name

logger = logging.getLogger("shmvec")


class Run(Schedule):
    """One evaluation under way. `report` is called with the number of trials that have finished."""

    def __init__(
        self,
        engine: Engine,
        request: Request,
        assignment: Assignment,
        ledger: Ledger,
        report: Callable[[float], None],
    ) -> None:
        super().__init__(engine, envs := len(assignment.group_of))
        self._request = request
        self._assignment = assignment
        self._ledger = ledger
        self._report = report
        self._scripts = Scripts(ledger, request.rules.observe is not None)
        self._failures = Counter[int]()  # by trial
        # By env.
        self._seats: dict[int, Seat] = {}
        self._running: dict[int, Script] = {}
        self._recording: dict[int, SeedCheck] = {}  # the seed check whose trial the env plays
        self._failed: set[int] = set()  # the envs whose last job has failed
        self._trials, self._steps = np.zeros((2, envs), np.int64)
        self._refused_task: Name | None = None

    def complete(self, pacer: Pacer) -> None:
        request = self._request
        try:
            self._report(len(self._ledger.scores))
            self._assign()
            self.run(pacer, request.batch_size or 0, request.in_rounds)
        except BaseException:
            # Salvaging waits, and a wait would step any envs that are in the caller.
            if not request.options.has_caller:
                self._salvage()
            if self._refused_task is not None:
                self._ledger.withdraw(self._refused_task)
            raise

    def collect(self) -> int:
        self._take_ready()
        # In rounds, the envs wait for each other anyway. So the scripts that start trials are run
        # to their end here, and a fault in them is found before the policy's first call.
        while self._request.in_rounds and any(map(self._has_trial, self._running)):
            self.engine.wait()
            self._take_ready()
        return 0

    def act(self, envs: list[int]) -> int:
        batch, ids = self.engine.take(envs), np.array(envs)
        steps = self._steps[ids]
        recorded = [(envs.index(env), env) for env in self._recording if env in envs]
        for row, env in recorded:
            observation = row_of(self._spaces.observation_tree, batch[0], row)
            self._record(env, (observation, *(column[row] for column in batch[1:4])), False)
        rows = Rows(ids.copy(), steps, steps == 0, self._trials[ids])
        actions = policy_actions(self.ask(self._request.policy, batch[0], rows))
        self._send_actions(actions, envs)
        self._steps[ids] += self._request.rules.chunk or 1
        for row, env in recorded:
            if check := self._recording.get(env):
                check.note_action(row_of(self._spaces.action_tree, actions, row))
        return 0

    def wait_for_rows(self, count: int, longest: float) -> int:
        """Waits for at most one more reply, however many rows are missing.

        The engine still counts the replies of the queued envs as ready. Any further reply may be
        one that a script awaits, and so must be dealt with at once.
        """
        self.engine.wait(len(self.queue) + min(count, 1), longest)
        return 0

    def _salvage(self) -> None:
        """After an error or Ctrl-C: keeps the trials that have finished in the meantime."""
        with contextlib.suppress(Exception):
            self.engine.wait(0, 0)
            ended = self.engine.find("ended", self.engine.find("step", self.engine.find("ready")))
            for env in {*ended} - self._running.keys():
                if (outcome := self._take(env)).kind == Kind.RESULT:
                    self._finish(outcome)

    @property
    def _spaces(self) -> Any:
        return self._scripts.spaces

    def _has_trial(self, env: int) -> bool:
        return self._seats[env].job.trial is not None

    def _take_ready(self) -> None:
        """Deals with the outcomes that are ready, and queues the envs that await an action.

        Results are dealt with before failures, so that a failure cannot cost a trial that has
        finished.
        """
        engine, before = self.engine, len(self._assignment.free)
        ready = {*engine.find("ready")}.difference(self.queue)
        errors = engine.find("error")
        special = ready.intersection([*engine.find("ended"), *self._running, *errors])
        self.queue.extend(sorted(ready - special))
        failures = [self._take(env) for env in errors]  # the env that has caused a crash is first
        for env in sorted(special.difference(errors)):
            if (outcome := self._take(env)).kind == Kind.ERROR:  # its reply was unreadable
                failures.append(outcome)
            elif env in self._running:
                self._advance(env, outcome)
            else:
                self._finish(outcome)
        for outcome in failures:
            if outcome.env in self._seats:
                self._fail(outcome.env, outcome.value)
        if len(self._assignment.free) > before:
            self._assign()

    def _take(self, env: int) -> Outcome:
        self.engine.take_each(taken := list[Outcome](), [env])
        return taken[0]

    def _assign(self) -> None:
        for job in self._assignment.jobs():
            env, scripts = job.env, self._scripts
            self._seats[env] = seat = Seat(job, is_retry=env in self._failed)
            self._failed.discard(env)
            script = scripts.repeat if job.trial is None else scripts.start
            self._running[env] = script(seat, self._assignment.group_of[env])
            self._advance(env, None)
        self.unfinished = len(self._seats)
        self.active = sum(map(self._has_trial, self._seats))

    def _advance(self, env: int, outcome: Any) -> None:
        """Sends the env the next command of its script."""
        seat = self._seats[env]
        try:
            command = self._running[env].send(outcome)
        except Unrepeatable as finding:
            raise self._refused(seat, finding) from None
        except StopIteration as end:
            del self._running[env]
            if (command := end.value) is None:
                return self._vacate(env)
            self._trials[env], self._steps[env], check = seat.trial, 0, seat.job.task.check
            if check and check.trial == seat.trial and not check.is_recorded:
                self._recording[env], check.player = check, env
        try:
            self.engine.send({env: command})
        except Exception as error:  # such as options that cannot be pickled
            raise self._blamed(error, seat)  # noqa: B904

    def _send_actions(self, actions: Any, envs: list[int]) -> None:
        try:
            self.engine.step(actions, envs)
        except ValueError as error:
            each = f"{chunk} actions" if (chunk := self._request.rules.chunk) else "an action"
            error.args = (
                f"the policy got {len(envs)} row(s), and must return {each} for each. In the "
                f"{type(actions).__name__} that it returned, {error}",
            )
            raise

    def _record(self, env: int, result: tuple[Any, ...], is_last: bool) -> None:
        check = self._recording[env]
        try:
            check.note_result(self._steps[env] == 0, result, is_last)
        except Unrepeatable as finding:
            raise self._refused(self._seats[env], finding) from None
        if check.is_recorded:
            del self._recording[env]

    def _finish(self, outcome: Outcome) -> None:
        seat = self._seats[env := outcome.env]
        self._ledger.add(seat.trial, Score(*outcome.info["score"]))
        self._report(len(self._ledger.scores))
        seat.job.task.trial_seconds = time.monotonic() - seat.started
        if env in self._recording:
            self._record(env, result_of(outcome), True)
        self._vacate(env)

    def _vacate(self, env: int) -> None:
        del self._seats[env]
        self._running.pop(env, None)
        self._recording.pop(env, None)
        self._assignment.free.add(env)

    # Failures.

    def _fail(self, env: int, error: Exception) -> None:
        """Counts a failure against the trial or seed check that the env was running.

        If the worker has died, its other trials run again, and no failure is counted against them.
        """
        seat, request = self._seats[env], self._request
        task, trial, check = seat.job.task, seat.trial, seat.checking
        self._blamed(error, seat)
        if check:
            count = check.failures = check.failures + 1
        else:
            count = self._failures[trial] = self._failures[trial] + 1
        is_final = count > request.options.max_restarts
        if isinstance(error, ScoringError) or (is_final and not request.records_errors):
            raise error
        fate = "gives up" if is_final else "starts again"
        what = "the check of the seeds with " * bool(check) + request.name_trial(trial)
        logger.warning("%s %s after %s: %s", what, fate, type(error).__name__, error)
        if is_final and task.check and task.check.trial == trial:
            task.check = None  # the next trial that is handed out takes its place
        if is_final and not check:
            self._ledger.add_error(trial, error)
            self._report(len(self._ledger.scores))
        self._lose(env, died=isinstance(error, WorkerDiedError | EnvTimeoutError))

    def _lose(self, env: int, died: bool) -> None:
        """Marks the env to be built anew, or all of its worker's envs if the worker has `died`.

        The unfinished jobs of those envs are handed out again.
        """
        group = self._assignment.group_of[env]
        lost = group.envs if died else [env]
        group.is_stale |= len(lost) == len(group.envs)
        group.built.difference_update(lost)
        self._failed.update(lost)
        self.engine.cancel(lost)
        self.queue[:] = [each for each in self.queue if each not in lost]
        for each in filter(self._seats.__contains__, reversed(lost)):
            (_, task, trial), check = self._seats[each].job, self._seats[each].checking
            if trial is None and check:
                check.is_being_repeated = False
            elif trial is not None and trial not in self._ledger.scores:
                task.waiting.appendleft(trial)
            self._vacate(each)

    def _blamed(self, error: Exception, seat: Seat) -> Exception:
        task, seed, _ = self._ledger.trials[seat.trial]
        vars(error)["seed"] = seed
        if self._request.is_suite:
            vars(error).update(task=task, trial=seat.trial)
        return blame(error, seat.job.env, f"in {self._request.name_trial(seat.trial)}")

    def _refused(self, seat: Seat, finding: Unrepeatable) -> Exception:
        self._refused_task = seat.job.task.name
        shared = len(self._assignment.group_of[seat.job.env].envs) > 1
        return self._blamed(refusal(self._request.name_trial(seat.trial), finding, shared), seat)
