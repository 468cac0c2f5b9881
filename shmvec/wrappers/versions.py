"""The versions of Gymnasium that the compiled wrappers have been compared with.

A kernel repeats its parent's arithmetic, and knows that class's private attributes. On any other
version it could be wrong in silence, so there each name is only a subclass of Gymnasium's own.
"""

import re

import gymnasium

OLDEST, NEWEST = (1, 1), (1, 4)

INSTALLED = tuple(map(int, re.findall(r"\d+", gymnasium.__version__)[:2]))
IS_TESTED = OLDEST <= INSTALLED <= NEWEST

UNTESTED_NOTE = (
    f"shmvec.wrappers were tested with Gymnasium {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
    f", and this is {gymnasium.__version__}. So they leave every step to Gymnasium's own classes, "
    "and are no faster"
)


def plain_subclass(name: str) -> type:
    parent = getattr(gymnasium.wrappers, name)
    return type(name, (parent,), {"__doc__": f"Gymnasium's {name}. {UNTESTED_NOTE}."})
