"""This system's ways with files, memory and limits. Both modules have the same names."""

import sys

if sys.platform == "win32":
    from shmvec.system import windows as host
else:
    from shmvec.system import posix as host

__all__ = ["host"]
