"""The rules that keep an env and its copies from spoiling each other's files.

Copies have the same counters and settings, so they come up with the same names.

- Anyone may append to a file.
- Only a file's sole writer may overwrite, rename or remove it. That holds after the writer has
  ended too, since its results must stay.
- A snapshot does not roll files back. So a process may not read a file that was there when it
  parted from the others, and that one of them has changed since.
"""

import contextlib
import math
import os
import stat
import time
from dataclasses import dataclass

from shmvec.errors import SnapshotError

# Writers are numbered. The envs that are no copies count as one, since snapshots change nothing in
# how they share files with each other.
ORIGINALS, _SEVERAL = 0, -1
_TICK = 0.02  # the most seconds by which a file's times lag behind the clock
_UNDER_WAY = 1.0  # the seconds for which a file that is being created counts as there


@dataclass
class Party:
    """A process, with the programs that it starts."""

    writer: int
    parted: float = math.inf  # the time of the snapshot at which it parted from the others


@dataclass(slots=True)
class _Claim:
    writer: int
    created: float  # 0 if the file was there before its first claim
    due: float = 0  # until this time the claim holds even without a file
    overwritten: float = 0

    def has_lapsed(self, name: str) -> bool:
        return time.time() > self.due and not os.path.exists(name)


class Claims:
    """Knows who has written which file. Each method raises SnapshotError if it breaks a rule.

    Names are real paths. A file without a claim that has changed since this object was made counts
    as the originals', because those are only watched from their first snapshot on.
    """

    def __init__(self) -> None:
        self._claims: dict[str, _Claim] = {}
        self._started = time.time() - _TICK
        self._prune_at = 0

    def __len__(self) -> int:
        return len(self._claims)

    def share(self, name: str) -> None:
        """Notes a file that is open in a snapshot, and so in all its copies."""
        self.append(name, Party(_SEVERAL))

    def read(self, name: str, party: Party) -> None:
        claim = self._claims.get(name)
        if claim and claim.writer != party.writer and claim.created < party.parted:
            with contextlib.suppress(FileNotFoundError):
                if max(os.stat(name).st_ctime, claim.overwritten) > party.parted:
                    raise SnapshotError(
                        f"this env reads {name}, which its original or a copy has changed since "
                        "the snapshot. A snapshot does not roll files back, so keep that data in "
                        "memory"
                    )

    def create(self, name: str, party: Party) -> None:
        """Judges a call that fails if the file exists. It also fails if another is creating it."""
        if not os.path.exists(name) and self._is_anothers(name, party):
            raise FileExistsError

    def append(self, name: str, party: Party) -> None:
        if self._is_anothers(name, party):
            self._claims[name].writer = _SEVERAL

    def update(self, name: str, party: Party) -> None:
        """Judges opening a file in a way that may or may not change what it holds."""
        if self._is_anothers(name, party):
            raise SnapshotError(
                f"another copy of this env, or the original, also uses {name}, and one would lose "
                "its data. Put os.getpid() into the name each time that you open the file, or only "
                "append to it"
            )

    def overwrite(self, name: str, party: Party) -> None:
        self.update(name, party)
        if claim := self._claims.get(name):
            claim.overwritten = time.time()

    def remove(self, name: str, party: Party) -> None:
        if os.path.exists(name):
            self.overwrite(name, party)
            if claim := self._claims.get(name):
                claim.due = 0

    def _is_anothers(self, name: str, party: Party) -> bool:
        """Claims the file for `party`, unless it is another's or needs no claim."""
        now, claim, changed = time.time(), self._claims.get(name), None
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG((status := os.lstat(name)).st_mode):
                return False
            changed = status.st_ctime
        if name.endswith(".lock") or "/__pycache__/" in name:
            return False
        if claim is None:
            self._prune()
            writer = ORIGINALS if (changed or 0) >= self._started else party.writer
            claim = self._claims[name] = _Claim(writer, now if changed is None else 0)
        elif claim.has_lapsed(name):
            claim.writer = party.writer
        if changed is None and claim.writer == party.writer:
            claim.due = now + _UNDER_WAY
        return claim.writer != party.writer

    def _prune(self) -> None:
        """Forgets the files that are gone, such as temporary ones, each time the claims double."""
        if len(self._claims) > self._prune_at:
            claims = self._claims.items()
            self._claims = {name: claim for name, claim in claims if not claim.has_lapsed(name)}
            self._prune_at = 1000 + 2 * len(self._claims)
