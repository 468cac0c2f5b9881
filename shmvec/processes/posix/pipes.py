"""Pipes whose ends are Descriptors, and so are closed when they are freed."""

import os

from shmvec.system.segment import Descriptor
from shmvec.system.streams import reserve_standard_streams


def pipe() -> tuple[Descriptor, Descriptor]:
    """Opens a pipe. Returns the end to read from, and the end to write to."""
    reserve_standard_streams()
    reader, writer = os.pipe()
    return Descriptor(reader), Descriptor(writer)
