"""All that an env does besides playing: being built, being reset, and its part in the seed check.

A *script* is a generator that yields one env's commands, and is sent their outcomes. A script never
waits, so building and resetting hold up no other env. It returns the reset that starts the env's
trial, or None if the env's job was only to repeat an episode.
"""

import pickle
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from shmvec.engine import Call, Make, Open, Outcome, Reset, Step
from shmvec.fronts.evaluation.assignment import Group, Job
from shmvec.fronts.evaluation.ledger import Ledger
from shmvec.fronts.evaluation.player import Player
from shmvec.fronts.evaluation.seed_check import SeedCheck, result_of
from shmvec.fronts.evaluation.spaces import SharedSpaces

Script = Generator[Any, Outcome, Reset | None]


@dataclass
class Seat:
    """An env that has a job."""

    job: Job
    is_retry: bool  # whether the env's last job has failed
    checking: SeedCheck | None = None  # set while the env runs this check's trial, not its own
    started: float = 0  # when the env's own trial started

    @property
    def trial(self) -> int:
        """The trial that the env is running now."""
        trial = self.checking.trial if self.checking else self.job.trial
        assert trial is not None
        return trial


class Scripts:
    def __init__(self, ledger: Ledger, observes: bool) -> None:
        self.spaces: SharedSpaces | None = None  # from the first env that is built
        self._ledger = ledger
        self._observes = observes

    def start(self, seat: Seat, group: Group) -> Script:
        """The script that starts a trial. It builds the env, unless the env exists already.

        While the task's seed check is under way, a new env first probes: see SeedCheck.
        """
        env, task, trial = seat.job
        check, probes = task.check, []
        if env not in group.built:
            if check and check.trial != trial:
                probes = check.next_probes()
            yield from self._build(seat, group, check if probes else None)
        for occasion in probes:
            assert check is not None
            seat.checking = check
            check.compare(0, result_of((yield self._reset(seat))), occasion)
        seat.checking, seat.started = None, time.monotonic()
        return self._reset(seat)

    def repeat(self, seat: Seat, group: Group) -> Script:
        """Repeats the episode that the task's check has recorded. Then the check has passed.

        A new env repeats it twice, since only a used env shows state that outlasts a reset.
        """
        env, task, _ = seat.job
        seat.checking = check = task.check
        assert check is not None
        if is_new := env not in group.built:
            yield from self._build(seat, group, check)
        for _ in range(2 if is_new else 1):
            for step, command in enumerate([self._reset(seat), *map(Step, check.actions)]):
                check.compare(step, result_of((yield command)), "when its actions are repeated")
        task.check, task.wants_check = None, False
        return None

    def _build(
        self, seat: Seat, group: Group, first: SeedCheck | None
    ) -> Generator[Any, Any, None]:
        """Builds the env, checks its spaces, and readies it for steps.

        `first` is the seed check whose trial the env is first reset for, or None if the env starts
        with its own trial.
        """
        env, task, _ = seat.job
        took = task.build_seconds if seat.is_retry else None
        make, started = Make(task.factory, group.is_stale, seat.is_retry, took), time.monotonic()
        group.is_stale = False
        group.built.add(env)
        description = pickle.loads((yield make).value)
        task.build_seconds = time.monotonic() - started
        observations, actions = description.observation_space, description.action_space
        if self._observes:
            seat.checking = first
            observations = (
                yield Call("the space", Player.peek, self._reset(seat), resets=True)
            ).value
        self.spaces = self.spaces or SharedSpaces(task.name, observations, actions)
        self.spaces.admit(task.name, observations, actions)
        yield Open(self.spaces.setup, renders=description.render_mode is not None)

    def _reset(self, seat: Seat) -> Reset:
        _, seed, options = self._ledger.trials[seat.trial]
        keywords: dict[str, Any] = {} if options is None else {"options": options}
        if not seat.checking and (video := self._ledger.video_path(seat.trial)):
            keywords["video"] = video
        return Reset(seed, keywords)
