"""Puts off what an env removes as it closes, until none of its snapshots and copies needs it.

Each copy is closed like any env, and so each removes the temporary folder that all of them share.
"""

import contextlib
import os
import stat
from collections import defaultdict

from shmvec.processes.posix.snapshots.claims import Claim, Claims
from shmvec.processes.posix.snapshots.parties import ORIGINALS, SEVERAL, Party


class Removals:
    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        self._waiting: defaultdict[Party, set[str]] = defaultdict(set)  # for that party's end
        self._versions: dict[str, tuple[int, int]] = {}  # of each name that waits

    def take_over(self, name: str, party: Party) -> bool:
        """Takes a closing party's removal. Returns False if the party can simply do it.

        That holds for what it has made while closing, which may be a lock that others wait for.
        """
        version, claim = _version(os.lstat(name)), self._claims.claim(name, party)
        if not claim or (claim.writer == party.writer and claim.created > party.closing_since):
            return False
        if name in self._versions:
            self._versions[name] = version
        elif party.writer in (ORIGINALS, claim.creator):  # a copy tidies only its own files
            self._remove(name, claim, party)
        return True

    def note_end(self, party: Party) -> None:
        """Removes what has waited for this party alone, and a folder's entries before it."""
        for name in sorted(self._waiting.pop(party, ()), reverse=True):
            with contextlib.suppress(OSError):  # it is gone, or a folder that others have filled
                is_same = self._versions.pop(name) == _version(os.lstat(name))
                if is_same and (claim := self._claims.claim(name, party)):
                    self._remove(name, claim, party)

    def _remove(self, name: str, claim: Claim, party: Party) -> None:
        """A relative that is closing counts as a user, since it may be walking the same folder."""
        is_folder = stat.S_ISDIR((status := os.lstat(name)).st_mode)
        is_full = is_folder and os.listdir(name)
        for each in party.relatives():
            uses_it = claim.writer in (each.writer, SEVERAL) or claim.is_inherited_by(each)
            if uses_it or each.closing_since or is_full:
                self._waiting[each].add(name)
                self._versions[name] = _version(status)
                return
        (os.rmdir if is_folder else os.unlink)(name)


def _version(status: os.stat_result) -> tuple[int, int]:
    """What has been written since the removal was asked for must stay."""
    return status.st_ino, 0 if stat.S_ISDIR(status.st_mode) else status.st_mtime_ns
