"""Finds the rule that applies to each system call of a watched env."""

import os

from shmvec.errors import SnapshotError
from shmvec.native.file_calls import FileCall
from shmvec.processes.posix.snapshots.claims import Claims
from shmvec.processes.posix.snapshots.logs import READS_ARE_JUDGED
from shmvec.processes.posix.snapshots.parties import Party
from shmvec.processes.posix.snapshots.removals import Removals, is_temporary

OPT_OUT = "SHMVEC_UNGUARDED_FILES"
WAY_OUT = f"Use set_state, or set {OPT_OUT}=1 if the copies cannot spoil each other's files"
_NO_FILES = "/proc/", "/sys/", "/dev/fd/", "/dev/std"
_NAMELESS = " (deleted)"  # how /proc ends the path of an open file that has no name
_INTERVAL_BYTES = 16  # the size of a timer's first field, which is its interval


def only_reads(call: FileCall) -> bool:
    return call.kind == "open" and not call.flags & (os.O_ACCMODE | os.O_TRUNC)


def is_a_try(call: FileCall) -> bool:
    """SQLite and caches first try to open a file for update, and may only need to read it."""
    return bool(call.flags & os.O_ACCMODE) and not call.flags & (os.O_TRUNC | os.O_APPEND)


def judge(call: FileCall, party: Party, claims: Claims, removals: Removals) -> int | None:
    """Raises if the call breaks a rule. Returns 0 for a removal that the keeper takes over."""
    try:
        if call.kind == "timer":
            _judge_timer(call, party)
            return None
        path = call.path(target=call.kind == "link")
    except PermissionError:
        if only_reads(call):
            return None
        raise SnapshotError(
            "this host forbids a process to read its children's memory, as ptrace does, so "
            f"shmvec cannot see which file this env writes. {WAY_OUT}"
        ) from None
    if call.kind == "remove":
        # `shutil.rmtree` names each entry by the descriptor of its folder.
        if is_temporary(name := _entry(path), call.starts_at_descriptor) or party.closing_since:
            return 0 if removals.take_over(name, party) else None
        claims.remove(name, party)
    elif call.kind in ("mkdir", "link"):
        removals.free_name(name := _entry(path), party)
        (claims.make_folder if call.kind == "mkdir" else claims.create)(name, party)
    elif call.kind == "rename":
        removals.free_name(target := _entry(call.path(target=True)), party)
        _rename(_entry(path), target, party, claims)
    elif not (path.startswith(_NO_FILES) or path.endswith(_NAMELESS)):
        if os.path.isdir(name := os.path.realpath(path)):
            return None
        removals.free_name(name, party)
        if only_reads(call):
            claims.read(name, party)
        elif call.flags & os.O_EXCL:
            claims.create(name, party)
        elif _only_appends(call.flags):
            claims.append(name, party)
        else:
            claims.update(name, party, call.kind == "truncate" or bool(call.flags & os.O_TRUNC))
    return None


def judge_restarted(call: FileCall, claims: Claims, parties: list[Party]) -> int | None:
    """As `judge`, for a restarted env. It may start a new log, but `parties` keep the old one."""
    if call.kind == "truncate":
        name = os.path.realpath(call.path())
        if any(each.shares(name) for each in parties):
            raise SnapshotError(
                f"this restarted env may not cut {name}, to which copies of a snapshot still add. "
                'Open it with "w", which moves their log aside'
            )
    elif call.kind == "open" and call.flags & os.O_TRUNC:
        claims.make_way(os.path.realpath(call.path()), parties)
    elif call.kind in ("remove", "rename"):
        is_moved = claims.make_way(_entry(call.path(target=call.kind == "rename")), parties)
        return 0 if is_moved and call.kind == "remove" else None
    return None


def _judge_timer(call: FileCall, party: Party) -> None:
    if call.thread == party.pid and any(call.read(_INTERVAL_BYTES)):
        raise SnapshotError(
            "an env that has a snapshot may not start a repeating timer, whose signals "
            f"would interrupt its file calls. {WAY_OUT}"
        )


def _only_appends(flags: int) -> bool:
    may_read_unseen = flags & os.O_RDWR and not flags & READS_ARE_JUDGED
    return flags & (os.O_APPEND | os.O_TRUNC) == os.O_APPEND and not may_read_unseen


def _rename(source: str, target: str, party: Party, claims: Claims) -> None:
    if os.path.islink(target):  # a read goes by the real name, and would not notice the change
        claims.remove(target, party)
    for name in _files_under(source):
        claims.remove(name, party)
        claims.update(target + name.removeprefix(source), party)


def _entry(path: str) -> str:
    """As `os.path.realpath`, for a call that acts on a link and not on what that points to."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.join(os.path.realpath(folder), name)


def _files_under(name: str) -> list[str]:
    if os.path.islink(name) or not os.path.isdir(name):
        return [name] * os.path.lexists(name)
    return [os.path.join(folder, each) for folder, _, files in os.walk(name) for each in files]
