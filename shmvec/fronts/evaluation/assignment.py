"""Decides which env runs which trial, and when a worker goes on to another task.

Building an env is dear, so a worker keeps its task while that has trials waiting. It then takes a
task that nobody has begun, or else helps with the one that has most left.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shmvec.fronts.evaluation.seed_check import SeedCheck
from shmvec.fronts.evaluation.trials import Name


@dataclass(eq=False)
class Task:
    name: Name
    factory: int  # its index in the engine
    wants_check: bool  # until the check has passed
    waiting: deque[int] = field(default_factory=deque)  # the trials that no env has
    check: SeedCheck | None = None  # while it is under way
    envs: int = 0  # of the workers that have this task
    build_seconds: float | None = None  # the latest of each
    trial_seconds: float | None = None


@dataclass(eq=False)
class Group:
    """The envs of one worker. All of them have the same task."""

    envs: list[int]
    task: Task | None = None
    built: set[int] = field(default_factory=set)  # those that exist, or are being built
    is_stale: bool = False  # its process has died, or has held another task


class Job(NamedTuple):
    env: int
    task: Task
    trial: int | None  # None to repeat the episode of the task's check


class Assignment:
    """With `by_time`, a worker helps with a task only if its env can be built in time for that."""

    def __init__(
        self, tasks: list[Task], shares: list[list[int]], chunk: int | None, by_time: bool
    ) -> None:
        self.group_of = {env: group for group in map(Group, shares) for env in group.envs}
        self.free = set(self.group_of)  # the envs without a job
        self._untouched = deque(tasks)
        self._begun: dict[Task, None] = {}  # those that have envs, in order
        self._chunk, self._by_time = chunk, by_time
        if len(tasks) == 1:  # then trial i goes to env i, however the workers share the envs
            for share in shares:
                self._move(self.group_of[share[0]], tasks[0])
            self._untouched.clear()

    def jobs(self) -> Iterator[Job]:
        """For the free envs. Those that already have a task choose first."""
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
            is_due = check is not None and check.is_recorded and not check.is_being_repeated
            # The player itself would hide whatever sets one env apart from the others.
            if check is not None and is_due and (env != check.player or task.envs == 1):
                check.is_being_repeated, trial = True, None
            elif task.waiting:
                trial = task.waiting.popleft()
                if task.wants_check and check is None:
                    task.check = SeedCheck(trial, self._chunk)
            else:
                continue
            self.free.remove(env)
            yield Job(env, task, trial)

    def _next_task(self) -> Task | None:
        if self._untouched:
            return self._untouched.popleft()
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
