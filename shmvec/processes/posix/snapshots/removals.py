"""Puts off an env's tidying, until none of its snapshots and copies needs the files.

Each copy is closed like any env, and so each removes the temporary folder that all of them share.
The keeper takes these calls over, and reports success. A file then really goes if its creator or
the original has asked for that, and every copy that has added to it has asked too.
"""

import contextlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator

from shmvec.errors import SnapshotError
from shmvec.processes.posix.snapshots.claims import Claim, Claims, is_folder
from shmvec.processes.posix.snapshots.parties import ORIGINALS, SEVERAL, Party

_FROM_TEMPFILE = r"/tmp[a-z0-9_]{8}(\.\w+)?"


class Removals:
    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        # The names that wait for a party's end, or under None for the vector env's.
        self._waiting: defaultdict[Party | None, set[str]] = defaultdict(set)
        self._versions: dict[str, tuple[int, int]] = {}  # the `_version` of each name that waits

    def take_over(self, name: str, party: Party) -> bool:
        """Returns False if the party can simply remove `name` itself."""
        if not os.path.lexists(name):
            return bool(party.closing_since)  # another copy may have been first
        if not (claim := self._claims.claim(name, party)):
            return False
        is_new = claim.writer == party.writer and claim.created > party.closing_since
        if is_new and not (any(_users(name, claim, party)) or self._has_waiting_entries(name)):
            return False  # the file may be a lock that others wait for
        if name in self._versions:
            self._versions[name] = _version(name)
        elif party.writer in (ORIGINALS, claim.creator):
            self._remove(name, claim, party)
        if os.path.lexists(name):
            party.has_removed.add(name)
        return True

    def free_name(self, name: str, party: Party) -> None:
        """Comes before any other use of `name`, which the party may take for removed."""
        if name not in party.has_removed:
            return
        gone = {each for each in party.has_removed if f"{each}/".startswith(f"{name}/")}
        party.has_removed -= gone
        claims = {each: self._claims.claim(each, party) for each in gone if os.path.lexists(each)}
        is_due = [self._versions.pop(each, None) for each in claims]
        users = (user for n, claim in claims.items() if claim for user in _users(n, claim, party))
        if not (all(is_due) and all(user.closing_since for user in users)):
            raise SnapshotError(
                f"this env has removed {name} and now uses the name again, but its original, a "
                "snapshot or a copy still needs the old file. Give the new one another name"
            )
        for each in sorted(claims, reverse=True):
            _delete(each)

    def note_end(self, party: Party) -> None:
        """Removes what has waited for this party alone, and a folder's entries before it."""
        for name in party.has_added_to - party.has_removed if party.closing_since else ():
            with contextlib.suppress(OSError):  # its folder is out of reach
                if os.path.lexists(name) and (claim := self._claims.claim(name, party)):
                    claim.is_kept = True
        for name in party.has_removed & self._versions.keys():  # its last flush may have come later
            with contextlib.suppress(OSError):
                self._versions[name] = _version(name)
        self._go_on(self._waiting.pop(party, set()), party)

    def finish(self) -> None:
        self._go_on(self._waiting.pop(None, set()), Party(0))

    def _go_on(self, names: set[str], party: Party) -> None:
        for name in sorted(names & self._versions.keys(), reverse=True):
            version = self._versions.pop(name)
            with contextlib.suppress(OSError):  # it is gone, or a folder that others have filled
                if os.path.lexists(name) and (claim := self._claims.claim(name, party)):
                    self._remove(name, claim, party, version)

    def _remove(
        self, name: str, claim: Claim, party: Party, asked: tuple[int, int] | None = None
    ) -> None:
        """Removes `name`, or has it wait. `asked` is the version whose removal has waited."""
        for awaited in self._awaited(name, claim, party, has_waited=bool(asked)):
            self._waiting[awaited].add(name)
            self._versions[name] = asked or _version(name)
            return
        if not claim.is_kept and asked in (None, _version(name)):
            _delete(name)
            for each in party.family:
                each.has_removed.discard(name)

    def _awaited(
        self, name: str, claim: Claim, party: Party, has_waited: bool
    ) -> Iterator[Party | None]:
        yield from _users(name, claim, party)
        # A relative that is closing may be walking the same folder.
        yield from (each for each in party.relatives() if each.closing_since)
        if self._has_waiting_entries(name):
            yield from (*party.family, None)
        if has_waited and party.pid and claim.creator == ORIGINALS and not is_temporary(name, True):
            yield None  # a restarted env may have taken it over meanwhile

    def _has_waiting_entries(self, name: str) -> bool:
        entries = os.listdir(name) if is_folder(name) else []
        return any(f"{name}/{each}" in self._versions for each in entries)


def is_temporary(name: str, with_entries: bool) -> bool:
    """Whether `tempfile` has chosen the name, so that no env would ask if it is still there."""
    return bool(re.search(_FROM_TEMPFILE + ("(/|$)" if with_entries else "$"), name))


def _users(name: str, claim: Claim, party: Party) -> Iterator[Party]:
    return (
        each
        for each in party.relatives()
        if claim.writer in (each.writer, SEVERAL) or claim.is_inherited_by(each)
        if name not in each.has_removed
    )


def _delete(name: str) -> None:
    (os.rmdir if is_folder(name) else os.unlink)(name)


def _version(name: str) -> tuple[int, int]:
    """What has been written since the removal was asked for must stay."""
    status = os.lstat(name)
    return status.st_ino, 0 if stat.S_ISDIR(status.st_mode) else status.st_mtime_ns
