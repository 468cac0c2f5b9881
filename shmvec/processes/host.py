"""The helper processes of this operating system. Both classes have the same methods."""

import sys

if sys.platform == "win32":
    from shmvec.processes.windows.helpers import Helpers
else:
    from shmvec.processes.posix.helpers import Helpers

__all__ = ["Helpers"]
