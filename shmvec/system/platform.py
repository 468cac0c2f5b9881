"""Chooses between Linux's mechanisms and the portable ones that macOS needs."""

import os
import sys

if sys.platform == "win32":
    raise ImportError("shmvec does not support Windows yet")

# The variable is private: it lets the tests run the portable path on Linux.
PORTABLE = sys.platform != "linux" or os.environ.get("_SHMVEC_PORTABLE") == "1"
