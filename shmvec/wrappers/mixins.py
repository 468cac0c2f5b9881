"""Keeps a compiled method from skipping a class that the user has mixed in."""

from typing import Any


class YieldsToMixins:
    """The first base of a wrapper whose compiled methods do not call `super()`.

    In `class X(NormalizeReward, Mixin)`, Gymnasium's `step` leads on to the mixin's. The compiled
    one would go straight to the env. So it asks `_mixed` first, and leaves the step to its parent.
    """

    _mixed = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        compiled = next(base for base in cls.__mro__ if YieldsToMixins in base.__bases__)
        behind = cls.__mro__[cls.__mro__.index(compiled) :]
        cls._mixed = behind != compiled.__mro__
