"""The caller's loop in an evaluation: it gives jobs to the envs, and actions to those that play.

An env *plays* while the policy steps it through a trial. Such an env's reply stays in the engine
until it goes into a batch, so that its observation is copied only once. Any other env with a job
follows one of the `scripts`.
"""

import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from shmvec.engine import (
    Engine,
    Outcome,
    OutcomeKind,
    Pacer,
    Retries,
    Rows,
    Schedule,
    global_states,
)
from shmvec.errors import EnvTimeoutError, ScoringError, WorkerDiedError, blame
from shmvec.evaluation import checks
from shmvec.evaluation.assignment import Assignment, Job
from shmvec.evaluation.checks import Changed, SeedCheck, Unrepeatable
from shmvec.evaluation.infos import BatchInfos, InfosLost
from shmvec.evaluation.ledger import Ledger
from shmvec.evaluation.player import Score
from shmvec.evaluation.questions import NoInfo
from shmvec.evaluation.request import Request
from shmvec.evaluation.scripts import Script, Scripts, Seat
from shmvec.evaluation.traces import Trace
from shmvec.evaluation.trials import Name
from shmvec.fronts.conventions import policy_actions

logger = logging.getLogger("shmvec")

LONG_EPISODE_SECONDS = 45.0  # without `max_steps`, the first episode that lasts so long is reported


class EvaluationRun(Schedule):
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
        self._scripts = Scripts(request, ledger)
        self._failures = Counter[tuple[int, bool]]()  # by trial, and whether it ran for a check
        # By env.
        self._seats: dict[int, Seat] = {}
        self._running: dict[int, Script] = {}
        self._traces: dict[int, Trace] = {}  # of the trials that a check or the folder may need
        self._failed: set[int] = set()  # the envs whose last job has failed
        self._trials, self._steps = np.zeros((2, envs), np.int64)
        self._refused_task: Name | None = None
        self._generators = global_states()  # if these change, the policy samples
        self._next_look = math.inf if request.rules.max_steps else 0.0  # for a long episode

    def complete(self, pacer: Pacer) -> None:
        request = self._request
        try:
            self._assign()
            self.run(pacer, request.batch_size or 0, request.in_rounds)
        except BaseException:
            # Salvaging waits, and a wait would step any envs that are in the caller.
            if not request.options.has_caller:
                self._salvage()
            if self._refused_task is not None:
                self._ledger.withdraw(self._refused_task)
            raise
        self._ledger.tidy()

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
        traced = [(row, env) for row, env in enumerate(envs) if env in self._traces]
        if traced:
            columns = self._scripts.spaces.observation_columns(batch[0])
            for row, env in traced:
                self._traces[env].note_result(
                    [each[row] for each in columns], batch[1][row], batch[4][row]
                )
                self._follow_trace(env)
        rows = Rows(
            ids.copy(),
            steps,
            steps == 0,
            self._trials[ids],
            infos := BatchInfos(self.engine, envs, batch[4]),
        )
        try:
            actions = policy_actions(self.ask(self._request.policy, batch[0], rows))
        except InfosLost as lost:
            return self._abandon(envs, *lost.args)
        finally:
            self._scripts.policy_reads_infos |= infos.close()
        self._send_actions(actions, envs)
        self._steps[ids] += self._request.rules.chunk or 1
        if traced:
            action_in = self._scripts.spaces.action_rows(actions)
            for row, env in traced:
                if env in self._traces:
                    self._traces[env].note_action(action_in(row))
        if time.monotonic() >= self._next_look:
            self._look_for_long_episode()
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
                if (outcome := self._take(env)).kind == OutcomeKind.RESULT:
                    self._finish(outcome, may_ask=False)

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
            if (outcome := self._take(env)).kind == OutcomeKind.ERROR:  # its reply was unreadable
                failures.append(outcome)
            elif env in self._running:
                self._advance(env, outcome)
            else:
                self._finish(outcome)
        for outcome in failures:
            if outcome.row in self._seats:
                self._fail(outcome.row, outcome.value)
        if len(self._assignment.free) > before:
            self._assign()

    def _take(self, env: int) -> Outcome:
        self.engine.take_each(taken := list[Outcome](), [env])
        return taken[0]

    def _assign(self) -> None:
        """Hands out jobs: first the checks of the stored trials, and after those the new trials."""
        if not self._ledger.is_accepted:
            for job in self._assignment.checks_of_stored():
                self._begin(job, self._scripts.check_stored)
            if not self._seats:
                self._ledger.accept()
                self._report(len(self._ledger.scores))
        for job in self._assignment.jobs() if self._ledger.is_accepted else ():
            self._begin(job, self._scripts.check_seed if job.trial is None else self._scripts.start)
        self.unfinished = self.active = len(self._seats)
        if self._ledger.is_accepted:
            self.active = sum(map(self._has_trial, self._seats))

    def _begin(self, job: Job, script: Callable[..., Script]) -> None:
        self._seats[job.env] = seat = Seat(job, is_retry=job.env in self._failed)
        self._failed.discard(job.env)
        self._running[job.env] = script(seat, self._assignment.group_of[job.env])
        self._advance(job.env, None)

    def _advance(self, env: int, outcome: Any) -> None:
        """Sends the env the next command of its script."""
        seat = self._seats[env]
        try:
            command = self._running[env].send(outcome)
        except (Unrepeatable, Changed) as finding:
            raise self._refused(seat, finding) from None
        except StopIteration as end:
            del self._running[env]
            if (command := end.value) is None:
                return self._vacate(env)
            self._trials[env], self._steps[env] = seat.trial, 0
            if check := self._check_played_by(seat):
                check.player = env
            if check or self._request.check_resume:
                self._traces[env] = Trace(seat.trial, width=self._request.batch_size or 1)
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

    def _check_played_by(self, seat: Seat) -> SeedCheck | None:
        """Returns the seed check that is waiting for a trace of the seat's trial, if any."""
        check = seat.job.task.check
        return check if check and check.trial == seat.job.trial and check.trace is None else None

    def _follow_trace(self, env: int) -> None:
        """Gives the seed check the start of its trial, and later as much as it replays."""
        seat, trace = self._seats[env], self._traces[env]
        if not (check := self._check_played_by(seat)):
            return
        try:
            if not trace.actions:
                self._scripts.compare_start(check, trace, "in two envs")
        except Unrepeatable as finding:
            raise self._refused(seat, finding) from None
        most = math.ceil(checks.MAX_STEPS / (self._request.rules.chunk or 1))
        if trace.ending or len(trace.actions) == most:
            check.trace = trace.beginning(most)
            if not self._request.check_resume:
                del self._traces[env]

    def _finish(self, outcome: Outcome, may_ask: bool = True) -> None:
        """Enters a trial's score. Without `may_ask`, the policy is not called for its trace."""
        seat, score = self._seats[env := outcome.row], Score(*outcome.info["score"])
        is_offered = not self._request.check_resume
        try:
            if trace := self._traces.get(env):
                self._scripts.note_result(trace, outcome)
                self._follow_trace(env)
            if trace and self._request.check_resume:
                is_offered = self._offer_trace(env, trace, score, may_ask)
        finally:
            # If an interrupt has cost the task its first trace, no later call could check this
            # score. So the trial is left to run again.
            is_stored = is_offered or self._ledger.has_trace(seat.job.task.name)
            self._ledger.add(seat.trial, score, is_stored)
        self._report(len(self._ledger.scores))
        seat.job.task.trial_seconds = time.monotonic() - seat.started
        self._vacate(env)

    def _offer_trace(self, env: int, trace: Trace, score: Score, may_ask: bool) -> bool:
        """Stores the trace of a finished trial, if a later call should check by it.

        The actions of a policy that samples cannot be had again. So it is now asked for answers
        that can, in the place of `env`, whose next observation starts a new episode. Returns False
        if that is needed, and not allowed.
        """
        samples = global_states() != self._generators
        if not self._ledger.wants_trace(trace, score, samples):
            return True
        if samples and not may_ask:
            return False
        with contextlib.suppress(NoInfo):
            if samples:
                self._scripts.questioner(env, trace).sample()
            else:
                trace.width = 1
            self._ledger.keep_trace(trace, score)
        return True

    def _look_for_long_episode(self) -> None:
        now, seat = time.monotonic(), min(self._seats.values(), key=lambda each: each.started)
        self._next_look = min(seat.started, now) + LONG_EPISODE_SECONDS
        if self._next_look <= now:
            self._next_look = math.inf
            logger.warning(
                "%s has not ended after %d steps and %.0f s. If the env has no time limit, pass "
                "max_steps, or the evaluation may never finish",
                self._request.name_trial(seat.trial),
                self._steps[seat.job.env],
                now - seat.started,
            )

    def _vacate(self, env: int) -> None:
        del self._seats[env]
        self._running.pop(env, None)
        self._traces.pop(env, None)
        self._assignment.free.add(env)

    # Failures.

    def _fail(self, env: int, error: Exception) -> None:
        """Counts a failure against the trial or seed check that the env was running.

        If the worker has died, its other trials run again, and no failure is counted against them.
        """
        seat, request = self._seats[env], self._request
        task, trial, check = seat.job.task, seat.trial, seat.checked is not None
        self._blamed(error, seat)
        is_final = not Retries(request.options.max_restarts).allow(self._failures[trial, check])
        self._failures[trial, check] += 1
        if is_final and task.stored:
            raise blame(error, env, checks.WHILE_RESUMING)
        if isinstance(error, ScoringError) or (is_final and not request.records_errors):
            raise error
        fate = "gives up" if is_final else "starts again"
        what = "the check of " * check + request.name_trial(trial)
        logger.warning("%s %s after %s: %s", what, fate, type(error).__name__, error)
        if is_final and task.check and task.check.trial == trial:
            task.check = None  # the next trial that is handed out takes its place
        if is_final and not check:
            self._ledger.add_error(trial, error)
            self._report(len(self._ledger.scores))
        self._lose(env, died=isinstance(error, WorkerDiedError | EnvTimeoutError))

    def _abandon(self, envs: list[int], error: Any) -> int:
        """After an env has failed in the middle of the policy's call: its batch starts again."""
        self._fail(error.env_id, error)
        for env in filter(self._seats.__contains__, envs):
            self._lose(env, died=False)
        self._assign()
        return 0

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
            _, task, trial = self._seats[each].job
            if task.stored:
                self._assignment.unchecked.append(task)
            elif trial is None and task.check:
                task.check.is_being_replayed = False
            elif trial is not None and trial not in self._ledger.scores:
                task.waiting.appendleft(trial)
            self._vacate(each)

    def _blamed(self, error: Exception, seat: Seat) -> Exception:
        task, seed, _ = self._ledger.trials[seat.trial]
        vars(error)["seed"] = seed
        if self._request.is_suite:
            vars(error).update(task=task, trial=seat.trial)
        return blame(error, seat.job.env, f"in {self._request.name_trial(seat.trial)}")

    def _refused(self, seat: Seat, finding: Unrepeatable | Changed) -> Exception:
        what = self._request.name_trial(seat.trial)
        if isinstance(finding, Changed):
            return self._blamed(checks.changed(self._ledger.path, what, finding), seat)
        self._refused_task = seat.job.task.name
        groups = self._assignment.group_of
        error = checks.unrepeatable(
            what, finding, len(groups) > 1, len(groups[seat.job.env].envs) > 1
        )
        return self._blamed(error, seat)
