"""Random nested spaces, and the same value in another memory order or type."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]

shapes = st.lists(st.integers(1, 4), max_size=3).map(tuple)
leaves = st.one_of(
    st.builds(
        lambda shape, dtype: spaces.Box(0, 1 if dtype == "?" else 100, shape, np.dtype(dtype)),
        shapes,
        st.sampled_from(DTYPES),
    ).filter(lambda box: box.shape or box.dtype.kind == "f"),  # else it samples scalars
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 9), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 5)),
    st.builds(spaces.Text, st.integers(1, 6)),
)
nested_spaces = st.recursive(
    leaves,
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.lists(parts, min_size=1, max_size=3).map(spaces.OneOf),
        st.dictionaries(st.text(max_size=3), parts, min_size=1, max_size=3).map(spaces.Dict),
    ),
    max_leaves=8,
)

DISGUISES = {
    "clean": lambda a: a,
    "fortran": lambda a: np.array(a, order="F"),
    "strided": lambda a: np.stack([a, a], axis=-1)[..., 1],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "wide": lambda a: a.astype(np.longdouble),
    "list": lambda a: a.tolist(),
    "extra axis": lambda a: a[None],
    "unaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


def disguised(space, value, how):
    if isinstance(space, spaces.Dict):
        return {key: disguised(space[key], value[key], how) for key in reversed(list(space))}
    if isinstance(space, spaces.Tuple):
        return [disguised(part, item, how) for part, item in zip(space, value, strict=True)]
    if isinstance(space, spaces.OneOf):
        return int(value[0]), disguised(space[value[0]], value[1], how)
    return value if isinstance(space, spaces.Text) else DISGUISES[how](np.asarray(value))


def scaled(values):
    """An array whose dtype has the type number -1: the one that NumPy tests its own API with."""
    core = np._core if np.__version__ >= "2" else np.core
    return np.array(values, float).astype(core._multiarray_umath._get_sfloat_dtype()(2.0))
