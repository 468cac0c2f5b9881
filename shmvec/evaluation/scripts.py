"""All that an env does besides playing: being built, being reset, and its part in the checks.

A *script* is a generator that yields one env's commands, and is sent their outcomes. A script never
waits, so building and resetting hold up no other env. It returns the reset that starts the env's
trial, or None if the env's job was only a check.
"""

import contextlib
import logging
import math
import pickle
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmvec.engine import Call, Make, Open, Outcome, Reset, Step, global_states
from shmvec.evaluation.assignment import Group, Job
from shmvec.evaluation.checks import MAX_STEPS, Changed, EnvChanged, SeedCheck, Unrepeatable
from shmvec.evaluation.ledger import Ledger
from shmvec.evaluation.player import Player
from shmvec.evaluation.questions import ROUNDING, NoInfo, Questioner
from shmvec.evaluation.request import Request
from shmvec.evaluation.spaces import SharedSpaces
from shmvec.evaluation.traces import Ending, Trace, with_info

logger = logging.getLogger("shmvec")

Script = Generator[Any, Outcome, Reset | None]
Verdict = Generator[Any, Outcome, tuple[Trace, bool]]
Choose = Callable[[int, list[Any]], Any]  # gives the action for a step's number and what is shown

_NUDGE = 1e-5  # a little more than a network's rounding
_LEEWAY = 20  # how many times more than the nudge rounding may change a return


@dataclass
class Seat:
    """An env that has a job."""

    job: Job
    is_retry: bool  # whether the env's last job has failed
    checked: int | None = None  # the trial that the env runs for a check, in place of its own
    started: float = math.inf  # when the env's own trial started

    @property
    def trial(self) -> int:
        """The trial that the env is running now."""
        trial = self.job.trial if self.checked is None else self.checked
        assert trial is not None
        return trial


class Scripts:
    """The scripts of one evaluation."""

    spaces: SharedSpaces  # those of the first env that is built

    def __init__(self, request: Request, ledger: Ledger) -> None:
        self._request = request
        self._ledger = ledger
        self._chunk = request.rules.chunk or 1
        self.policy_reads_infos = False

    def start(self, seat: Seat, group: Group) -> Script:
        """Starts a trial. It builds the env, unless the env exists already.

        While the task's seed check is under way, a new env first probes: see SeedCheck.
        """
        env, task, trial = seat.job
        check, probes = task.check, []
        if env not in group.built:
            if check and check.trial != trial:
                probes = check.next_probes()
            yield from self._build(seat, group, check.trial if check and probes else None)
        for occasion in probes:
            assert check is not None
            seat.checked = check.trial
            self.note_result(trace := Trace(check.trial), (yield self._reset(seat)))
            self.compare_start(check, trace, occasion)
        seat.checked, seat.started = None, time.monotonic()
        return self._reset(seat)

    def check_seed(self, seat: Seat, group: Group) -> Script:
        """Replays the trace of the task's seed check. Then the check has passed.

        A new env replays it twice, since only a used env shows state that outlasts a reset.
        """
        env, task, _ = seat.job
        assert task.check is not None and task.check.trace is not None
        trace, seat.checked = task.check.trace, task.check.trial
        if is_new := env not in group.built:
            yield from self._build(seat, group, trace.trial)
        for _ in range(2 if is_new else 1):
            yield from self._repeat(seat, trace)
        self._pass(seat)
        return None

    def check_stored(self, seat: Seat, group: Group) -> Script:
        """Runs the task's one or two stored traces again. Raises Changed if one does not repeat.

        If the task's seed check is due, these runs serve it too.
        """
        task, runs, is_proven = seat.job.task, [], False
        seat.checked = task.stored[0].trial
        yield from self._build(seat, group, seat.checked)
        try:
            for stored in task.stored:
                seat.checked = stored.trial
                check = self._check_trace if stored.marks else self._check_ending
                new, is_proven = yield from check(seat, stored)
                runs.append(new)
                if not is_proven:
                    break
        except Unrepeatable:
            if self._request.check_seeds:
                raise
            self._check_policy_alone(seat)
        if task.wants_check:
            # An env's first episode may differ from its later ones, and a stored trial may have
            # been an env's first both then and now. So that trial is replayed in the used env.
            seat.checked = runs[0].trial
            yield from self._repeat(seat, runs[0])
            if not is_proven:  # then nothing has shown yet that two envs agree
                group.is_stale = True
                yield from self._build(seat, group, seat.checked)
                yield from self._repeat(seat, runs[0])
            self._pass(seat)
        task.stored = []
        return None

    def questioner(self, env: int, trace: Trace) -> Questioner:
        return Questioner(self._request.policy, self.spaces, self._chunk, env, trace)

    def note_result(self, trace: Trace, outcome: Outcome) -> list[Any]:
        """Adds a Player's outcome to the trace. Returns its observation's leaves, and its info."""
        leaves = self.spaces.observation_tree.flatten(outcome.value)
        trace.note_result(leaves, outcome.reward, outcome.info)
        return with_info(leaves, outcome.info)

    def compare_start(self, check: SeedCheck, trace: Trace, occasion: str) -> None:
        """Raises Unrepeatable unless `trace`, which has only a reset, starts as the others have."""
        check.start = check.start or trace.beginning(0)
        if finding := check.start.difference(trace, self.spaces.paths, self._chunk):
            raise Unrepeatable(f"{finding} {occasion}")

    # Running a trial outside the schedule.

    def _run(
        self, seat: Seat, choose: Choose, is_over: Callable[[Trace], Any]
    ) -> Generator[Any, Outcome, Trace]:
        """Runs the seat's trial to its end, or until `is_over(trace)`. Returns that trace."""
        trace = Trace(seat.trial)
        leaves = self.note_result(trace, (yield self._reset(seat)))
        while not (trace.ending or trace.is_full or is_over(trace)):
            trace.note_action(action := choose(len(trace.actions), leaves))
            leaves = self.note_result(trace, (yield Step(action)))
        return trace

    def _replay(
        self, seat: Seat, original: Trace, watch: Choose = lambda place, leaves: None
    ) -> Generator[Any, Outcome, tuple[Trace, str | None]]:
        """Gives the env the actions of `original`, and stops where a result differs.

        Returns the new trace, and what has differed. `watch` sees each observation before its step.
        """

        def choose(place: int, leaves: list[Any]) -> Any:
            watch(place, leaves)
            return original.actions[place]

        def difference(trace: Trace) -> str | None:
            return original.difference(trace, self.spaces.paths, self._chunk)

        count = len(original.actions)
        new = yield from self._run(seat, choose, lambda t: len(t.actions) == count or difference(t))
        return new, difference(new)

    def _repeat(self, seat: Seat, trace: Trace) -> Generator[Any, Outcome, None]:
        """Replays a trace that this call has made. Raises Unrepeatable if a result differs."""
        if finding := (yield from self._replay(seat, trace))[1]:
            raise Unrepeatable(f"{finding} when its actions are repeated")

    # Checking one stored trial. Both return the new run, and whether it proves the stored one.

    def _check_trace(self, seat: Seat, stored: Trace) -> Verdict:
        questioner = self.questioner(seat.job.env, stored)
        new, finding = yield from self._replay(seat, stored, questioner.check)
        if finding:
            yield from self._repeat(seat, new)
            raise EnvChanged(finding)
        questioner.conclude()
        return new, True

    def _check_ending(self, seat: Seat, stored: Trace) -> Verdict:
        """For a bare trace: the policy plays, and only the endings are compared."""
        questioner, ending = self.questioner(seat.job.env, stored), stored.ending
        steps, states = max(MAX_STEPS, ending.length if ending else 0), []

        def choose(place: int, leaves: list[Any]) -> Any:
            if place < 2:  # a first call may draw only because it builds a network
                states.append(global_states())
            return questioner.ask(place, leaves)

        new = yield from self._run(seat, choose, lambda t: len(t.actions) * self._chunk >= steps)
        if ending is None:
            return new, False
        if global_states() == states[-1] and not new.is_full:
            if _end_alike(ending, new.ending):
                self._ledger.keep_trace(new)
                return new, True
            yield from self._repeat(seat, new)
            if not (yield from self._is_rounding(seat, ending, new)):
                raise Changed(f"it {new.ending or 'goes on'}, where the stored trial {ending}")
        logger.warning(
            "%s has only the scores of task %r. Sampling or rounding can change those, so they are "
            "counted without proof that this policy gave them",
            self._ledger.path,
            seat.job.task.name,
        )
        return new, False

    def _is_rounding(self, seat: Seat, stored: Ending, new: Trace) -> Generator[Any, Outcome, bool]:
        """Whether the actions' rounding can explain that the `new` run ends otherwise."""
        questioner = self.questioner(seat.job.env, Trace(new.trial))

        def nudged(place: int, leaves: list[Any]) -> Any:
            return self.spaces.scaled(questioner.ask(place, leaves), 1 - _NUDGE)

        if not (new.ending and self.spaces.has_float_actions):
            return False
        again = yield from self._run(seat, nudged, lambda t: len(t.actions) > len(new.actions))
        if again.ending is None or _end_alike(new.ending, again.ending):
            return again.ending is None
        # One nudge may happen to change little. So a gap passes too if the stored trials have one.
        total, of_nudged, of_stored = (np.sum(e.total) for e in (new.ending, again.ending, stored))
        spread = self._ledger.spread_of_returns(seat.job.task.name)
        return abs(of_stored - total) <= max(_LEEWAY * abs(of_nudged - total), spread)

    def _check_policy_alone(self, seat: Seat) -> None:
        """For an env that does not repeat itself: asks about the observations that were stored."""
        env, task, _ = seat.job
        for stored in task.stored:
            seat.checked, questioner = stored.trial, self.questioner(env, stored)
            with contextlib.suppress(NoInfo):
                for place, leaves in stored.shown.items():
                    questioner.check(place, leaves)
                questioner.conclude()
        unseen = "env" if any(each.shown for each in task.stored) else "env or the policy"
        message = "task %r does not repeat its episodes, so a change of the %s cannot be seen"
        logger.warning(message, task.name, unseen)

    def _pass(self, seat: Seat) -> None:
        task = seat.job.task
        task.check, task.wants_check = None, False
        self._ledger.note_passed(task.name)

    # Building and resetting.

    def _build(self, seat: Seat, group: Group, checked: int | None) -> Generator[Any, Any, None]:
        """Builds the env, checks its spaces, and readies it for steps.

        `checked` is the trial that the env first runs for a check, or None if it starts with its
        own trial.
        """
        env, task, _ = seat.job
        took = task.build_seconds if seat.is_retry else None
        again = seat.is_retry or bool(self._ledger.earlier)
        make, started = Make(task.factory, group.is_stale, again, took), time.monotonic()
        group.is_stale = False
        group.built.add(env)
        description = pickle.loads((yield make).value)
        task.build_seconds = time.monotonic() - started
        observations, actions = description.observation_space, description.action_space
        if self._request.rules.observe is not None:
            seat.checked = checked
            observations = (
                yield Call("the space", Player.peek, self._reset(seat), resets=True)
            ).value
        if "spaces" not in vars(self):
            self.spaces = SharedSpaces(task.name, observations, actions)
        self.spaces.admit(task.name, observations, actions)
        yield Open(self.spaces.setup, renders=description.render_mode is not None)

    def _reset(self, seat: Seat) -> Reset:
        _, seed, options = self._ledger.trials[seat.trial]
        keywords: dict[str, Any] = {} if options is None else {"options": options}
        if seat.checked is None and (video := self._ledger.video_path(seat.trial)):
            keywords["video"] = video
        # A task's first trace must have the infos, even if the policy only reads them when it is
        # asked again.
        is_first = self._request.check_resume and not self._ledger.has_trace(seat.job.task.name)
        if seat.job.task.stored or (seat.checked is None and (self.policy_reads_infos or is_first)):
            keywords["infos"] = True
        return Reset(seed, keywords)


def _end_alike(first: Ending, second: Ending | None) -> bool:
    """Whether two runs have ended in the same way, up to the rounding of the policy's actions."""
    if second is None or first[:3] != second[:3]:
        return False
    return np.allclose(first.total, second.total, ROUNDING, 1e-6, equal_nan=True)
