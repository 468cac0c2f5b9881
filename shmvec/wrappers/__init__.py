"""Gymnasium's wrappers with compiled kernels, and the same results bit for bit.

Each takes its parent's arguments, and hands to its parent whatever the kernel does not cover.
On a version of Gymnasium that they were not tested with, that is every step. ActionChunk is
shmvec's own.
"""

from shmvec.wrappers import versions
from shmvec.wrappers.chunks import ActionChunk
from shmvec.wrappers.clipping import ClipObservation

if versions.IS_TESTED:
    from shmvec.wrappers.frames import (
        AtariPreprocessing,
        FrameStackObservation,
        GrayscaleObservation,
        ResizeObservation,
    )
    from shmvec.wrappers.numbers import (
        ClipAction,
        ClipReward,
        FlattenObservation,
        NormalizeObservation,
        NormalizeReward,
    )

__all__ = [
    "ActionChunk",
    "AtariPreprocessing",
    "ClipAction",
    "ClipObservation",
    "ClipReward",
    "FlattenObservation",
    "FrameStackObservation",
    "GrayscaleObservation",
    "NormalizeObservation",
    "NormalizeReward",
    "ResizeObservation",
]

for _name in __all__:
    if _name not in globals():
        globals()[_name] = versions.plain_subclass(_name)
    globals()[_name].__module__ = __name__  # specs and pickles store it, so it is the public one
