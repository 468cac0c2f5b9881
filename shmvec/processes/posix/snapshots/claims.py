"""The rules that keep an env and its copies from spoiling each other's files.

Copies have the same counters and settings, so they come up with the same names.

- Anyone may append to a file, unless another has it open in some other way.
- Only a file's sole writer may overwrite, rename or remove it. That holds after the writer has
  ended too, since its results must stay. But what a copy has saved as it closed is moved aside for
  the original, which saves under the same name, and mostly later. A shared log is moved aside too,
  if a restarted env would empty it.
- A snapshot does not roll files back. So nobody may read what another has written since they
  parted, or take away a file that a living snapshot or copy has inherited.
"""

import contextlib
import os
import re
import stat
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from shmvec.errors import SnapshotError
from shmvec.processes.posix.snapshots.parties import ORIGINALS, SEVERAL, Party

_TICK = 0.02  # the most seconds by which a file's times lag behind the clock
_UNDER_WAY = 1.0  # the seconds for which a file that is being created counts as there
# Locks, the caches that libraries keep for all processes alike, and the log that MuJoCo opens with
# "a+" and never reads.
_MADE_FOR_SHARING = re.compile(
    r"[.-]lo?ck$|/__pycache__/|\.nb[ci]$|/fontlist-v[\d.]+json$|/torchinductor_|/\.(triton|nv)/"
    r"|/\.?cache/(fontconfig|huggingface|mesa_shader_cache\w*|nvidia|torch\w*)/|/MUJOCO_LOG\.TXT$"
)


@dataclass(slots=True)
class Claim:
    writer: int
    creator: int
    created: float
    due: float = 0  # until this time the claim holds even without a file
    opener: int = 0  # the pid of the last party that has opened it to write, and not to append
    opened: float = 0
    overwritten: float = 0
    is_from_closing: bool = False  # a copy has created it while it was closing
    is_kept: bool = False  # a party has added to it, and has closed without removing it

    def has_lapsed(self, name: str) -> bool:
        return time.time() > self.due and not os.path.lexists(name)

    def is_inherited_by(self, party: Party) -> bool:
        return self.created < party.descent.get(self.creator, 0)


class Claims:
    """Knows who has written which file. Each method raises SnapshotError if it breaks a rule.

    Names are real paths. A file without a claim that has changed since this object was made counts
    as the originals', because those are only watched from their first snapshot on.
    """

    def __init__(self) -> None:
        self._claims: dict[str, Claim] = {}
        self._started = time.time() - _TICK
        self._prune_at = 0

    def __len__(self) -> int:
        return len(self._claims)

    def share_logs(self, copy: Party) -> None:
        copy.has_added_to |= copy.logs
        for name in copy.logs:
            with contextlib.suppress(OSError):  # its folder is out of reach
                if claim := self.claim(name, copy):
                    claim.writer = SEVERAL

    def read(self, name: str, party: Party) -> None:
        claim = self._claims.get(name)
        if not claim or claim.writer == party.writer:
            return
        if max(os.stat(name).st_ctime, claim.overwritten) > party.parted:
            raise SnapshotError(
                f"this env may not read {name}, which its original or a copy has written since the "
                "snapshot. A snapshot does not roll files back, so keep that data in memory"
            )

    def make_folder(self, name: str, party: Party) -> None:
        if not os.path.lexists(name):
            self.claim(name, party)

    def create(self, name: str, party: Party) -> None:
        """Judges a call that fails if the file exists. It also fails if another is creating it."""
        if not os.path.lexists(name) and (claim := self.claim(name, party)):
            if claim.writer != party.writer:
                raise FileExistsError
            claim.opener, claim.opened = party.pid, time.time()

    def append(self, name: str, party: Party) -> None:
        if claim := self.claim(name, party):
            if any(name in each.inputs for each in party.relatives()):
                raise _in_use(name, "has it open to read")
            if claim.writer not in (party.writer, SEVERAL):
                time.sleep(max(claim.opened + _TICK - time.time(), 0))  # it may be opening it now
                if claim.opener and _writes_in_place(claim.opener, name):
                    raise _in_use(name, 'has it open, and not with "a"')
                claim.writer = SEVERAL
            if claim.writer == SEVERAL:
                party.has_added_to.add(name)

    def update(self, name: str, party: Party, overwrites: bool = True) -> None:
        """Judges writing anywhere in a file. Without `overwrites`, the env may only read it."""
        if claim := self.claim(name, party):
            if any(name in each.inputs or name in each.logs for each in party.relatives()):
                raise _in_use(name, "has it open")
            if claim.is_from_closing and overwrites and party.writer == ORIGINALS:
                _move_aside(name)
                self._claims[name] = claim = Claim(ORIGINALS, ORIGINALS, time.time())
            if claim.writer != party.writer:
                raise _in_use(name, "has written it")
            claim.opener, claim.opened = party.pid, time.time()
            if overwrites:
                claim.overwritten = claim.opened

    def remove(self, name: str, party: Party) -> None:
        if os.path.lexists(name) and not is_folder(name) and (claim := self.claim(name, party)):
            if any(map(claim.is_inherited_by, party.relatives())):
                raise _in_use(name, "may still look for it")
            self.update(name, party)
            claim.due = 0

    def make_way(self, name: str, parties: Iterable[Party]) -> bool:
        """Moves `name` aside if it is a log of `parties`. Returns whether it was."""
        if not (users := [each for each in parties if each.shares(name)]):
            return False
        aside = _move_aside(name)
        if claim := self._claims.pop(name, None):
            self._claims[aside] = claim
        for each in users:
            each.has_added_to.discard(name)
            each.logs = frozenset(aside if log == name else log for log in each.logs)
        return True

    def claim(self, name: str, party: Party) -> Claim | None:
        """Returns the claim on a file, which is the party's if it had none. A device needs none."""
        now, claim, status = time.time(), self._claims.get(name), None
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(name)
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
                return None
        if _MADE_FOR_SHARING.search(name):
            return None
        if claim is None or claim.has_lapsed(name):
            self._prune()
            if status is None:
                claim, party.has_created_files = Claim(party.writer, party.writer, now), True
                claim.is_from_closing = bool(party.closing_since) and party.writer != ORIGINALS
            else:  # a folder's time is that of its latest entry
                writer = ORIGINALS if status.st_ctime >= self._started else party.writer
                claim = Claim(writer, ORIGINALS, 0 if is_folder(name) else status.st_ctime)
            self._claims[name] = claim
        if status is None and claim.writer == party.writer:
            claim.due = now + _UNDER_WAY
        return claim

    def _prune(self) -> None:
        """Forgets the files that are gone, such as temporary ones, each time the claims double."""
        if len(self._claims) > self._prune_at:
            claims = self._claims.items()
            self._claims = {name: claim for name, claim in claims if not claim.has_lapsed(name)}
            self._prune_at = 1000 + 2 * len(self._claims)


def _move_aside(name: str) -> str:
    os.rename(name, aside := f"{name}.copy-{uuid.uuid4().hex[:8]}")
    return aside


def _in_use(name: str, reason: str) -> SnapshotError:
    return SnapshotError(
        f"this env may not change or remove {name}, since its original, a snapshot or a copy "
        f"{reason}. Let each copy use only files that it has made itself, with uuid.uuid4() in the "
        "name. Or turn the env's saving off, return the data in the info, and save it yourself"
    )


def is_folder(name: str) -> bool:
    return os.path.isdir(name) and not os.path.islink(name)


def _writes_in_place(pid: int, name: str) -> bool:
    with contextlib.suppress(psutil.Error):
        for process in (leader := psutil.Process(pid), *leader.children(recursive=True)):
            files = process.open_files()
            if any(each.path == name and each.mode in ("w", "r+", "a+") for each in files):
                return True
    return False
