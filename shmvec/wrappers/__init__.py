"""Gymnasium's wrappers with compiled kernels, and the same results bit for bit.

Each takes its parent's arguments, and hands to its parent whatever the kernel does not cover.
ActionChunk is shmvec's own.
"""

from shmvec.wrappers.chunks import ActionChunk
from shmvec.wrappers.frames import (
    AtariPreprocessing,
    FrameStackObservation,
    GrayscaleObservation,
    ResizeObservation,
)
from shmvec.wrappers.numbers import (
    ClipAction,
    ClipObservation,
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

for _name in __all__:  # specs and pickles store a class's module, so it must be the public one
    globals()[_name].__module__ = __name__
