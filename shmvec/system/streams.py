"""Keeps the descriptors 0 to 2 for the standard streams."""

import os


def reserve_standard_streams() -> None:
    """Opens the null device on those of descriptors 0 to 2 that are closed.

    Call it before opening anything: a file that took their place would get every library's output.
    """
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)


def take_standard_output() -> int:
    """Returns a descriptor for it. What is written to the usual one then goes to standard error."""
    reserve_standard_streams()
    own = os.dup(1)
    os.dup2(2, 1)
    return own


reserve_standard_streams()  # before the program's own pipes and files take their place
