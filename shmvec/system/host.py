"""Chooses `host`, the module that deals with this system's files, memory, limits and signals.

posix.py and windows.py both define every name that is used through `host`.
"""

import sys

if sys.platform == "win32":
    from shmvec.system import windows as host
else:
    from shmvec.system import posix as host

__all__ = ["host"]
