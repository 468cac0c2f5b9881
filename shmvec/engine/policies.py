"""Whether envs go on after a failure: the vector env's restarts, and the manager's retries."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from shmvec.engine.supervisor import Failure
from shmvec.native.control_block import Op


class Verdict(NamedTuple):
    resumed: list[int]  # their episodes end as truncated; for the others the error is raised
    rebuild: bool  # all of the failure's envs, in a new process if theirs has died


GIVE_UP = Verdict([], rebuild=False)


class Policy(Protocol):
    may_resume: bool  # a running episode, which needs a backup of each observation
    may_rebuild: bool
    # A patient policy builds a new env only for its reset, keeps that reset's seed until it has
    # succeeded, and tries no call again. The other kind completes the batch in hand.
    patient: bool
    delay: float  # before a reset is tried again

    def judge(self, failure: Failure) -> Verdict: ...


class FailureCounts:
    """By env. Counting the same key twice in a row changes nothing."""

    def __init__(self) -> None:
        self._counts: dict[int, tuple[Hashable, int]] = {}

    def before(self, env: int, key: Hashable) -> int:
        last, count = self._counts.get(env, (None, 0))
        return count - (last == key)

    def add(self, env: int, key: Hashable) -> int:
        self._counts[env] = key, (count := self.before(env, key) + 1)
        return count

    def clear(self, env: int) -> None:
        self._counts.pop(env, None)


class RestartLimit:
    """Restarts all of a failure's envs or none. The culprit is charged, or all if there is none."""

    patient = False
    delay = 0.0

    def __init__(self, limit: int) -> None:
        self.may_resume = self.may_rebuild = limit > 0
        self._limit = limit
        self._charges = FailureCounts()

    def judge(self, failure: Failure) -> Verdict:
        envs = list(failure.statuses)
        payers = envs if failure.culprit is None else [failure.culprit]
        never_reset = any(s.op == Op.STEP and not s.has_backup for s in failure.statuses.values())
        spent = any(self._charges.before(env, failure.key) >= self._limit for env in payers)
        if spent or never_reset or not failure.curable:
            return GIVE_UP
        for env in payers:
            self._charges.add(env, failure.key)
        return Verdict(envs, rebuild=True)


class RetryLimit:
    """Gives each env some `attempts` in a row at stepping, and as many at resetting.

    An env that has used them up is still rebuilt, so that a reset can bring it back. A step that
    raises `fatal` is given up at once.
    """

    patient = may_rebuild = True

    def __init__(
        self, attempts: int, renew: bool, delay: float, fatal: type[Exception], shared: bool
    ) -> None:
        self.may_resume = attempts > 1 or shared  # a worker's other envs are charged nothing
        self.delay = delay
        self.steps, self.resets = FailureCounts(), FailureCounts()
        self._attempts = attempts
        self._renew = renew
        self._fatal = fatal

    def judge(self, failure: Failure) -> Verdict:
        gone = failure.dead_worker is not None or failure.unbuilt
        resumed = [env for env in failure.statuses if self._resumes(env, failure)]
        return Verdict(resumed, rebuild=gone or (self._renew and failure.curable))

    def _resumes(self, env: int, failure: Failure) -> bool:
        op, ended, broken, _ = failure.statuses[env]
        if op == Op.CALL and failure.dead_worker is None:
            return False
        if op not in (Op.STEP, Op.RESET) and (ended or broken):  # it has no episode to lose
            return True
        if op == Op.STEP and isinstance(failure.error, self._fatal):
            return False
        counts = self.resets if op == Op.RESET else self.steps
        count = counts.add if failure.culprit in (env, None) else counts.before
        return count(env, failure.key) < self._attempts and failure.curable
