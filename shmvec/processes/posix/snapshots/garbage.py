"""Collects garbage after the same steps in an env and in its copies.

An env sees a collection when its weak references die or its finalizers run. Python collects after
a number of allocations, and those of shmvec itself differ between the original and a copy.

Here the youngest objects are collected before and after each call. That shows exactly how many
objects a step has left, and the older ones are collected by that count, at Python's own rates.
Memory comes before exactness: Python still collects within a call that makes very many objects,
and what other calls leave is collected once there is much of it.
"""

import gc

_MOST_IN_A_CALL = 20_000
_MIDDLE_PERIOD, _SHORTEST_FULL_PERIOD = 7_000, 70_000  # in objects
_BOOKKEEPING = 100  # a call that is no step, and leaves fewer objects, does not count
_NEVER = 1 << 30


class Collector:
    """Takes over from Python's own schedule, for the rest of the process's life."""

    def __init__(self) -> None:
        gc.set_threshold(_MOST_IN_A_CALL, _NEVER, _NEVER)
        self._start_period()
        self.begin_call(False)

    def begin_call(self, is_step: bool) -> None:
        if gc.isenabled():
            gc.collect(0)
        self._is_step, self._young_collections = is_step, gc.get_count()[1]

    def end_call(self) -> None:
        if not gc.isenabled():
            return
        within_call = max(gc.get_count()[1] - self._young_collections, 0)
        left = within_call * _MOST_IN_A_CALL + len(gc.get_objects(0)) - gc.collect(0)
        self._young_collections = gc.get_count()[1]
        if self._is_step:
            self._of_steps += left
        elif left >= _BOOKKEEPING:
            self._of_others += left
        if max(self._of_steps, self._of_others) >= self._full_period:
            gc.collect()
            self._start_period()
        elif self._is_step and self._of_steps % _MIDDLE_PERIOD < left:
            gc.collect(1)

    def _start_period(self) -> None:
        """The heap's size is rounded to a power of two, since it includes shmvec's own objects."""
        self._of_steps = self._of_others = 0
        self._full_period = max(2 ** len(gc.get_objects()).bit_length() // 8, _SHORTEST_FULL_PERIOD)
