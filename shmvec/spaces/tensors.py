"""Turns the arrays of other libraries into NumPy's, without importing those libraries."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_PLAIN = {bool, int, float, str, np.ndarray, *np.sctypeDict.values()}


def without_tensors(value: Any) -> Any:
    """`value` with a NumPy array for each array of torch, JAX or another library.

    A tensor may be on a GPU, or have gradients.
    """
    if type(value) in _PLAIN or isinstance(value, (np.ndarray, np.generic)):
        return value
    if type(value) in (tuple, list):
        is_plain = _PLAIN.issuperset(map(type, value))  # which runs no Python for each item
        return value if is_plain else type(value)(map(without_tensors, value))
    if type(value) is dict or isinstance(value, Mapping):
        return {key: without_tensors(part) for key, part in value.items()}
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        array = (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    elif hasattr(type(value), "__dlpack__"):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    else:
        return value
    return array[()]  # a single number becomes a NumPy number, as a row of a batch does
