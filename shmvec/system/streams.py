"""Keeps the descriptors 0 to 2 for the standard streams."""

import os


def reserve_standard_streams() -> None:
    """Opens the null device on those of descriptors 0 to 2 that are closed.

    Call this function before opening anything. A file that got the number of a standard stream
    would receive every library's output.
    """
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)


def take_standard_output() -> int:
    """Returns a new descriptor for standard output, and points descriptor 1 at standard error."""
    reserve_standard_streams()
    own = os.dup(1)
    os.dup2(2, 1)
    return own


# This runs at import, before the program's own pipes and files can get the numbers 0 to 2.
reserve_standard_streams()
