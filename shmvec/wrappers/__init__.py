"""Gymnasium's wrappers with compiled kernels, and the same results bit for bit.

`ActionChunk` and `ClipObservation` are shmvec's own. Each of the others takes the arguments of
Gymnasium's wrapper of that name, which is its parent class. Errors, warnings and statistics are
equal too, and what is returned never changes later. The kernels take:

- `NormalizeObservation`: arrays of float32, float64, integers or bools.
- `NormalizeReward`, `ClipReward`: Python's numbers, and NumPy's float64, float32 and int64.
- `ClipAction`, `ClipObservation`: arrays of float32 or float64, with two numbers or two arrays of
  the full shape as bounds.
- `FlattenObservation`, `FrameStackObservation`: Box, Discrete, MultiDiscrete and MultiBinary, in
  any Dict or Tuple.
- `GrayscaleObservation`: every frame.
- `ResizeObservation`, `AtariPreprocessing`: shrinking to between a quarter of the width and all of
  it, on x86-64 with AVX2 and on 64-bit Arm. Shrinking by a whole-number factor is left to OpenCV,
  which is fast at it. OpenCV's rounding depends on how it was compiled, so at the first frame the
  kernel is compared with it on four frames of noise, and is only used if every pixel agrees.

Anything else goes to the parent class, and is as right but no faster. That includes whatever NumPy
would warn about, such as NaN; a subclass that puts another class between the wrapper and its
parent; and statistics whose `update` you have replaced.

Three things differ from Gymnasium. `spec` names `shmvec.wrappers` as the entry point, so
`gymnasium.make(env.spec)` is compiled too. A result may be in C order where Gymnasium's follows the
input's order. `FrameStackObservation` does not refill its scratch array `stacked_obs`.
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
    globals()[_name].__module__ = __name__  # specs and pickles must name the public module
