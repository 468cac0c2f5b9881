"""Chooses between Linux's mechanisms and the portable ones that macOS and Windows need."""

import os
import sys

# The variable is private: it lets the tests run the portable path on Linux.
PORTABLE = sys.platform != "linux" or os.environ.get("_SHMVEC_PORTABLE") == "1"
