"""Paths as users write them."""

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
