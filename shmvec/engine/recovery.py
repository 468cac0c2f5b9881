"""What the caller remembers about each env in order to restart it, and when it gives up."""

from collections import Counter, defaultdict

import numpy as np

from shmvec.engine.supervisor import Failure


class Restarts:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.first_seeds: dict[int, int] = {}
        self.replays: dict[int, dict[str, bytes]] = defaultdict(dict)
        self._charged: Counter[int] = Counter()
        self._builds: Counter[int] = Counter()

    def allow(self, failure: Failure) -> bool:
        """Charges the culprit, or all of the envs if there is none."""
        payers = failure.envs if failure.culprit is None else [failure.culprit]
        if not failure.curable or any(self._charged[env] >= self.limit for env in payers):
            return False
        self._charged.update(payers)
        return True

    def next_seed(self, env: int) -> int | None:
        self._builds[env] += 1
        if env not in self.first_seeds:
            return None
        sequence = np.random.SeedSequence(self.first_seeds[env], spawn_key=[self._builds[env]])
        return int(sequence.generate_state(1)[0] >> 1)  # some simulators want an int32


def cause_of(failure: Failure) -> str:
    return f"{type(failure.error).__name__}: {failure.error}"
