"""Chooses `Helpers` for this operating system. Both implementations have the same methods."""

import sys

if sys.platform == "win32":
    from shmvec.processes.windows.helpers import WindowsHelpers as Helpers
else:
    from shmvec.processes.posix.helpers import PosixHelpers as Helpers

__all__ = ["Helpers"]
