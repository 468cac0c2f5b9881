"""All that an env does besides playing: being built, being reset, and its part in the checks.

A *script* is a generator that yields one env's commands, and is sent their outcomes. A script never
waits, so building and resetting hold up no other env. It returns the reset that starts the env's
trial, or None if the env's job was only a check.
"""

import logging
import math
import pickle
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmvec.engine import Call, Make, Open, Outcome, Reset, Step
from shmvec.fronts.evaluation.assignment import Group, Job
from shmvec.fronts.evaluation.checks import MAX_STEPS, SeedCheck, Unrepeatable
from shmvec.fronts.evaluation.ledger import Ledger
from shmvec.fronts.evaluation.player import Player, Score
from shmvec.fronts.evaluation.questions import ROUNDING, Changed, Questioner
from shmvec.fronts.evaluation.request import Request
from shmvec.fronts.evaluation.spaces import SharedSpaces
from shmvec.fronts.evaluation.traces import Ending, Trace

logger = logging.getLogger("shmvec")

Script = Generator[Any, Outcome, Reset | None]
Choose = Callable[[int, list[Any]], Any]  # gives the action for an observation's number and leaves

_REPLAYED = "when its actions are repeated"
_NUDGE = 1e-5  # a little more than a network's rounding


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
            if finding := (yield from self._replay(seat, trace))[1]:
                raise Unrepeatable(f"{finding} {_REPLAYED}")
        self._pass(seat)
        return None

    def check_stored(self, seat: Seat, group: Group) -> Script:
        """Runs the task's one or two stored traces again. Raises Changed if one does not repeat.

        Two that repeat also show that the task passes the seed check. Otherwise, if that check is
        due or something differs, the new run is replayed too.
        """
        env, task, _ = seat.job
        seat.checked = task.stored[0].trial
        yield from self._build(seat, group, seat.checked)
        for stored in task.stored:
            seat.checked, questioner = stored.trial, self.questioner(env, stored)
            if stored.marks:
                new, finding = yield from self._replay(seat, stored, questioner.check)
            else:
                new, finding = yield from self._play_again(seat, stored, questioner)
            is_unproven = questioner.has_drawn and not stored.marks
            needs_replay = finding or (task.wants_check and (is_unproven or len(task.stored) == 1))
            if needs_replay and (unlike := (yield from self._replay(seat, new))[1]):
                if self._request.check_seeds:
                    raise Unrepeatable(f"{unlike} {_REPLAYED}")
                self._check_policy_alone(seat)
                break
            if finding and (stored.marks or not (yield from self._is_chaotic(seat, new))):
                raise Changed(finding)
            if not stored.marks and self._request.check_resume:
                self._ledger.keep_trace(new)
                if finding or is_unproven:
                    self._warn_of_bare(seat)
            if needs_replay:
                break
        if task.wants_check:
            self._pass(seat)
        task.stored = []
        return None

    def questioner(self, env: int, trace: Trace) -> Questioner:
        return Questioner(self._request.policy, self.spaces, self._chunk, env, trace)

    def note_result(self, trace: Trace, outcome: Outcome) -> list[Any]:
        """Adds an outcome of a Player to the trace. Returns the leaves of its observation."""
        leaves = self.spaces.observation_tree.flatten(outcome.value)
        score = Score(*outcome.info["score"]) if outcome.info else None
        trace.note_result(leaves, outcome.reward, score)
        return leaves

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

    def _play_again(
        self, seat: Seat, stored: Trace, questioner: Questioner
    ) -> Generator[Any, Outcome, tuple[Trace, str | None]]:
        """As `_replay`, for a bare trace: the policy plays, and only the endings are compared."""
        steps = max(MAX_STEPS, stored.ending.length if stored.ending else 0)
        new = yield from self._run(
            seat, questioner.ask, lambda trace: len(trace.actions) * self._chunk >= steps
        )
        if questioner.has_drawn:
            new.answers = new.actions
        elif stored.ending and not new.is_full and not _end_alike(stored.ending, new.ending):
            return new, f"it {new.ending or 'goes on'}, where the stored trial {stored.ending}"
        return new, None

    def _is_chaotic(self, seat: Seat, trace: Trace) -> Generator[Any, Outcome, bool]:
        """Whether a change of the actions that is as small as rounding changes how `trace` ends."""
        questioner = self.questioner(seat.job.env, Trace(trace.trial))

        def nudged(place: int, leaves: list[Any]) -> Any:
            return self.spaces.scaled(questioner.ask(place, leaves), 1 - _NUDGE)

        if not (trace.ending and self.spaces.has_float_actions):
            return False
        again = yield from self._run(seat, nudged, lambda t: len(t.actions) > len(trace.actions))
        return not _end_alike(trace.ending, again.ending)

    def _check_policy_alone(self, seat: Seat) -> None:
        """For an env that does not repeat itself: asks about the observations that were stored."""
        env, task, _ = seat.job
        for stored in task.stored:
            seat.checked, questioner = stored.trial, self.questioner(env, stored)
            for place, leaves in enumerate(stored.shown):
                questioner.check(place, leaves)
        unseen = "env" if any(each.shown for each in task.stored) else "env or the policy"
        message = "task %r does not repeat its episodes, so a change of the %s cannot be seen"
        logger.warning(message, task.name, unseen)

    def _warn_of_bare(self, seat: Seat) -> None:
        logger.warning(
            "%s has only the scores of task %r. Sampling or rounding can change those, so they are "
            "counted without proof that this policy gave them",
            self._ledger.path,
            seat.job.task.name,
        )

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
        return Reset(seed, keywords)


def _end_alike(first: Ending, second: Ending | None) -> bool:
    """Whether two runs have ended in the same way, up to the rounding of the policy's actions."""
    if second is None or first[:3] != second[:3]:
        return False
    return np.allclose(first.total, second.total, ROUNDING, 1e-6, equal_nan=True)
