"""Reading paths as users write them, and writing files so that they survive a crash."""

import contextlib
import errno
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from shmvec.system.host import host

_claims: dict[tuple[int, int, int, str], object] = {}  # the files that `locked` holds


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns `path` as an absolute path. It may start with `~` or `file:`.

    Any other URL raises ValueError.
    """
    text = os.fsdecode(path).replace(os.sep, "/")
    # One slash after the scheme is enough to make a URL, since Path turns "s3://a" into "s3:/a".
    if url := re.match(r"([a-z][a-z\d+.-]+):(?=/)(?://localhost(?=/)|//(?=/))?", text, re.I):
        rest = text[url.end() :]
        if url[1].lower() != "file" or rest.startswith("//"):
            raise ValueError(f"{text} is not a local path. Use a local folder, and copy it")
        text = unquote(rest)
        if os.path.splitdrive(text[1:])[0]:  # as in file:///C:/data
            text = text[1:]
    return Path(text).expanduser().absolute()


def replace_whole(path: Path, data: bytes) -> None:
    """Replaces the file's contents with `data`.

    Wherever this function is cut short, the file has either its old contents or all of the new.
    """
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(data)
    publish(draft, path)


def publish(draft: Path, path: Path, patient: bool = True) -> None:
    """Renames the finished file `draft` to `path`, once its contents are on the disk.

    On Windows, a reader or a virus scanner that has either file open gets some time to finish, and
    more if `patient`. After that time, PermissionError is raised.
    """
    host.sync(draft)
    host.replace(draft, path, seconds=30 if patient else 0.3)


def open_published(path: Path) -> IO[bytes]:
    """Opens a file for reading, even while another process is replacing it with `publish`."""
    return host.open_to_read(path)


def sync_folder(folder: Path) -> None:
    """Returns when the folder's list of names is on the disk, if the file system can sync it."""
    with contextlib.suppress(OSError):
        host.sync(folder)


def append_whole(path: Path, data: bytes) -> None:
    """Appends `data` to the file. After an error, such as a full disk, none of `data` is in it."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError as error:
            file.truncate(size)
            raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Locks the file for the duration of the block.

    Raises BlockingIOError with the message `refusal` if another process or thread holds the lock.

    A forked child does not inherit this kind of lock, so the lock is free as soon as its holder is
    dead. On a file system without locks, as on some clusters, other processes are not kept out.
    """
    # The system's lock belongs to the whole process, and ends when any thread closes the file. So
    # threads are told apart here, before the file is opened.
    folder, claim = path.parent.stat(), object()
    key = os.getpid(), folder.st_dev, folder.st_ino, path.name
    if _claims.setdefault(key, claim) is not claim:
        raise BlockingIOError(refusal)
    try:
        with path.open("ab") as file:
            if not _try_to_lock(file):
                raise BlockingIOError(refusal)
            yield
    finally:
        del _claims[key]


@contextlib.contextmanager
def exclusively(file: IO[Any]) -> Iterator[None]:
    """Waits until no other process is in such a block for the same file."""
    while not _try_to_lock(file):
        time.sleep(0.001)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # the file system has no locks
            host.unlock(file)


def _try_to_lock(file: IO[Any]) -> bool:
    """Returns False if another process has locked the file."""
    try:
        host.lock(file)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
