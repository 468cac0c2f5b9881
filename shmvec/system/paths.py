"""Paths as users write them, and making what is under one last."""

import os
import re
from pathlib import Path
from urllib.parse import unquote


def local_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path, from one that may start with `~` or `file:`. Any other URL is refused."""
    text = os.fsdecode(path)
    # One slash is enough, since that is what Path makes of two.
    if url := re.match(r"([a-z][a-z\d+.-]+):(?=/)(?://localhost(?=/)|//(?=/))?", text, re.I):
        rest = text[url.end() :]
        if url[1].lower() != "file" or rest.startswith("//"):
            raise ValueError(f"{text} is not a local path. Use a local folder, and copy it")
        text = unquote(rest)
    return Path(text).expanduser().absolute()


def sync(path: Path) -> None:
    """Returns when the file, or the folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
