"""Collects garbage after the same steps in an env and in its copies.

An env sees a collection when its weak references die or its finalizers run. Python collects after
a number of allocations, and those of shmvec itself differ between the original and a copy.
"""

import gc

_YOUNG_PERIOD = 32  # the steps between two collections of the newest objects
_SHORTEST_FULL_PERIOD = 1024
_OBJECTS_PER_STEP = 32  # the full collections of a large heap are spaced to visit no more
_MOST_YOUNG_OBJECTS = 1_000_000  # Python still collects beyond these, or memory could run out


class Collector:
    """Takes over from Python's own schedule, for the rest of the process's life."""

    def __init__(self) -> None:
        self._steps = 0
        self._full_period = max(len(gc.get_objects()) // _OBJECTS_PER_STEP, _SHORTEST_FULL_PERIOD)
        gc.set_threshold(_MOST_YOUNG_OBJECTS)

    def end_step(self) -> None:
        self._steps += 1
        is_full = self._steps % self._full_period == 0
        if (is_full or self._steps % _YOUNG_PERIOD == 0) and gc.isenabled():
            gc.collect(2 if is_full else 0)
