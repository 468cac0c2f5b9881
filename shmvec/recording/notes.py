"""Checks and copies a step's infos and extras, which together are called *notes*.

Each key must keep the shape and the type that it first had.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shmvec.recording.chunks import FrameNotes
from shmvec.recording.pieces import Key
from shmvec.recording.steps_layout import RESERVED
from shmvec.recording.storable import are_storable_strings
from shmvec.spaces.tensors import without_tensors
from shmvec.spaces.tree import MAX_DEPTH

_MAX_KEYS = 1024
_MAX_AXES = 8


class NoteTaker:
    def __init__(self, infos: Iterable[str] | None, envs: int) -> None:
        if not (infos is None or isinstance(infos, Iterable)):
            raise TypeError(f"infos must be a list of the keys to store, not {infos!r}")
        self.names = list(dict.fromkeys([infos] if isinstance(infos, str) else infos or ()))
        for name in self.names:
            _check_name(("infos", name))
        self._envs = envs
        self._extras: set[str] | None = None
        # An empty array for each key, with the dtype and shape that the key first had.
        self._first: dict[Key, np.ndarray] = {}
        self._branches: set[Key] = set()

    @property
    def unseen(self) -> list[str]:
        return [name for name in self.names if all(k[:2] != ("infos", name) for k in self._first)]

    def take_extras(self, extras: Mapping[str, Any] | None) -> FrameNotes:
        extras = {} if extras is None else extras
        if not isinstance(extras, Mapping):
            raise TypeError(f"extras must be a dict of batches, not a {type(extras).__name__}")
        if self._extras is None:
            for name in extras:
                _check_name(("extras", name))
                if name in RESERVED:
                    raise ValueError(f"extras[{name!r}] needs another name: that one is RLlib's")
        elif extras.keys() != self._extras:
            name = min(extras.keys() ^ self._extras, key=str)
            problem = "is new" if name in extras else "is missing"
            raise ValueError(f"extras[{name!r}] {problem}: every step must have the same extras")
        batches = {("extras", name): self._batch(name, batch) for name, batch in extras.items()}
        notes: FrameNotes = [(key, None, self._like_first(key, batches[key])) for key in batches]
        if self._extras is None:
            self._extras = set(extras)
        return notes

    def take_infos(self, infos: Any, stepped: np.ndarray, were_reset: np.ndarray) -> FrameNotes:
        """The notes for the infos that are to be stored, from the envs that have `stepped`.

        For an env that was also reset in this step, as `were_reset` says, `infos` holds the reset's
        info. Its step's info is taken from "final_info".
        """
        if not isinstance(infos, Mapping):
            raise TypeError(f"to be recorded, infos must be a dict, not a {type(infos).__name__}")
        sources = [(infos, stepped & ~were_reset)]
        if isinstance(final := infos.get("final_info"), Mapping):
            sources.append((final, stepped & were_reset))
        return [
            note
            for source, envs in sources
            for name in self.names
            if name in source
            for note in self._take(source, ("infos", name), envs)
        ]

    def _take(self, source: Mapping[str, Any], key: Key, envs: np.ndarray) -> Iterator[Any]:
        batch, envs = source[key[-1]], envs & source.get(f"_{key[-1]}", True)
        if not envs.any():
            return
        if isinstance(batch, Mapping):
            if key in self._first:
                raise ValueError(f"{_path(key)} has changed from an array to a dict")
            for name in batch:
                if not (str(name).startswith("_") and name[1:] in batch):
                    _check_name((*key, name))
                    yield from self._take(batch, (*key, name), envs)
            return
        if (batch := _array(key, batch)).shape[:1] != envs.shape:
            raise ValueError(f"{_path(key)} has shape {batch.shape}, not a row for each env")
        if batch.dtype == object:
            envs &= [value is not None for value in batch]
        if envs.any():
            yield key, envs, self._like_first(key, _plain(key, batch[envs]))

    def _batch(self, name: str, batch: Any) -> np.ndarray:
        key = "extras", name
        if (array := _array(key, batch)).shape[:1] != (self._envs,):
            raise ValueError(
                f"{_path(key)} must be an array with a row for each of {self._envs} envs, not a "
                f"{type(batch).__name__} of shape {array.shape}"
            )
        return _plain(key, array)

    def _like_first(self, key: Key, values: np.ndarray) -> np.ndarray:
        """A copy of `values` in the dtype that the key first had. Raises ValueError on a change.

        A narrower type of the same kind is widened, since that changes no value.
        """
        if (first := self._first.get(key)) is None:
            if key in self._branches:
                raise ValueError(f"{_path(key)} has changed from a dict to an array")
            if len(self._first) >= _MAX_KEYS:
                raise ValueError(f"{_path(key)} is past the limit of {_MAX_KEYS} infos and extras")
            self._branches.update(key[:length] for length in range(len(key)))
            first = self._first[key] = values[:0].astype(values.dtype.newbyteorder("="))
        fits = values.dtype.kind == first.dtype.kind and values.itemsize <= first.itemsize
        if not fits or values.shape[1:] != first.shape[1:]:
            mixed = {first.dtype.kind, values.dtype.kind} == {"i", "f"}
            raise ValueError(
                f"{_path(key)} has changed from {_form(first)} to {_form(values)}"
                + "; give a float on every step, such as 0.0 for 0" * mixed
            )
        return values.astype(first.dtype, order="C")


def _array(key: Key, value: Any) -> np.ndarray:
    if np.ma.is_masked(value):
        raise ValueError(f"{_path(key)} is masked in part or whole; fill it with numbers")
    try:
        if type(value) is np.ndarray:
            return value
        array = np.asarray(without_tensors(value))
        # In a list with a string, NumPy would turn the numbers into strings too.
        return np.array(value, object) if array.dtype.kind == "U" else array
    except Exception as error:
        raise ValueError(f"{_path(key)} cannot be read as an array: {error}") from error


def _plain(key: Key, values: np.ndarray) -> np.ndarray:
    """`values` as an array of numbers, or of one string for each row. Else raises ValueError."""
    if values.dtype.kind in "OU":
        if values.ndim == 1 and are_storable_strings(values):
            return values.astype(object)
        values = _array(key, values.tolist())
    if values.dtype.kind not in "biuf" or values.itemsize > 8 or not values.size:
        raise ValueError(f"{_path(key)} must be numbers or a string, not {_form(values)}")
    if values.ndim - 1 > _MAX_AXES:
        raise ValueError(f"{_path(key)} has more than {_MAX_AXES} axes")
    return values


def _check_name(key: Key) -> None:
    if not are_storable_strings(key[-1:]) or key[-1][:1] in ("", "_"):
        raise ValueError(f"{_path(key)} needs a name that is a string, and does not start with _")
    if len(key) > MAX_DEPTH:
        raise ValueError(f"{_path(key)} is nested more than {MAX_DEPTH} levels deep")


def _path(key: Key) -> str:
    return key[0] + "".join(f"[{name!r}]" for name in key[1:])


def _form(values: np.ndarray) -> str:
    is_text = values.dtype == object and are_storable_strings(values.flat)
    return "a string" if is_text else f"{values.dtype} of shape {values.shape[1:]}"
