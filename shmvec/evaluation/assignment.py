"""Decides which env runs which trial, and when a worker goes on to another task.

Building an env is slow, so a worker keeps its task while that task has trials waiting. The worker
then takes a task that nobody has begun, or else helps with the task that has most trials waiting
for each of its envs.

No trial is handed out until the stored trials of all tasks have been checked.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shmvec.evaluation.checks import SeedCheck
from shmvec.evaluation.traces import Trace
from shmvec.evaluation.trials import Name


@dataclass(eq=False)
class Task:
    """One task of the evaluation, and how far its trials have got."""

    name: Name
    factory: int  # the index of the task's factory in the engine
    wants_check: bool  # whether the seed check has yet to pass
    stored: list[Trace]  # the traces of an earlier call's trials, until they have been checked
    waiting: deque[int]  # the trials that no env has
    check: SeedCheck | None = None  # the seed check, while it is under way
    envs: int = 0  # how many envs the workers that have this task hold
    build_seconds: float | None = None  # how long the latest build took, and the latest trial
    trial_seconds: float | None = None


@dataclass(eq=False)
class Group:
    """The envs of one worker. All of them have the same task."""

    envs: list[int]
    task: Task | None = None
    built: set[int] = field(default_factory=set)  # the envs that exist, or are being built
    is_stale: bool = False  # whether it needs a new process, after a failure or another task


class Job(NamedTuple):
    env: int
    task: Task
    trial: int | None  # None if the job is a check


class Assignment:
    """Hands out a job to each env that is free.

    With `by_time`, a worker only helps with a task that should still have trials waiting once the
    worker's env is built.
    """

    def __init__(self, tasks: list[Task], shares: list[list[int]], by_time: bool) -> None:
        self.group_of = {env: group for group in map(Group, shares) for env in group.envs}
        self.free = set(self.group_of)  # the envs without a job
        # The tasks whose stored trials are still to be checked, and that no env is checking.
        self.unchecked = deque(task for task in tasks if task.stored)
        self._untouched = deque(task for task in tasks if task.waiting)
        self._begun: dict[Task, None] = {}  # the tasks that have envs, as an ordered set
        self._by_time = by_time
        if len(tasks) == 1:  # then trial i goes to env i, however the workers share the envs
            for share in shares:
                self._move(self.group_of[share[0]], tasks[0])
            self._untouched.clear()

    def checks_of_stored(self) -> Iterator[Job]:
        """Yields a job for each worker that is free, as long as tasks are `unchecked`."""
        for env in sorted(self.free):
            if self.unchecked and env == (group := self.group_of[env]).envs[0]:
                if (task := self.unchecked.popleft()) is not group.task:
                    self._move(group, task)
                self.free.remove(env)
                yield Job(env, task, None)

    def jobs(self) -> Iterator[Job]:
        """Yields jobs for the free envs. Envs whose worker already has a task choose first."""
        yield from self._jobs_of(sorted(self.free))
        for env in sorted(self.free):
            group = self.group_of[env]
            if env == group.envs[0] and self.free.issuperset(group.envs):
                if (task := self._next_task()) is None:
                    break
                self._move(group, task)
                yield from self._jobs_of(group.envs)

    def _jobs_of(self, envs: list[int]) -> Iterator[Job]:
        for env in envs:
            if (task := self.group_of[env].task) is None:
                continue
            check = task.check
            is_due = check is not None and check.trace and not check.is_being_replayed
            # If possible, another env than the player replays the episode. A replay by the player
            # would not show what sets one env apart from the others.
            if check is not None and is_due and (env != check.player or task.envs == 1):
                check.is_being_replayed, trial = True, None
            elif task.waiting:
                trial = task.waiting.popleft()
                if task.wants_check and check is None:
                    task.check = SeedCheck(trial)
            else:
                continue
            self.free.remove(env)
            yield Job(env, task, trial)

    def _next_task(self) -> Task | None:
        while self._untouched:
            # A worker that has checked a task's stored trials may have stayed with that task.
            if (task := self._untouched.popleft()).waiting and not task.envs:
                return task
        needy = (task for task in self._begun if len(task.waiting) > self._done_in_a_build(task))
        return max(needy, key=lambda task: len(task.waiting) / (task.envs + 1), default=None)

    def _done_in_a_build(self, task: Task) -> float:
        """How many trials the task's envs would begin while another env is being built."""
        if not (self._by_time and task.build_seconds and task.trial_seconds):
            return 0
        return task.envs * task.build_seconds / task.trial_seconds

    def _move(self, group: Group, task: Task) -> None:
        if (old := group.task) is not None:
            group.is_stale = True
            old.envs -= len(group.envs)
            if not old.envs:
                del self._begun[old]
        group.task, self._begun[task] = task, None
        group.built.clear()
        task.envs += len(group.envs)
