"""Exports a recording to Minari."""

import inspect
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shmvec.errors import needs_extra
from shmvec.recording.header import Header, RecordingError
from shmvec.recording.reader import find_files, opened, read_episodes
from shmvec.spaces.tree import SpaceTree


def to_minari(path: str | os.PathLike[str], dataset_id: str, **metadata: Any) -> Any:
    """Makes a local Minari dataset of every episode under `path`, and returns it.

    `metadata` goes to `minari.create_dataset_from_buffers`: `env`, `author`, `description`, ...
    """
    with needs_extra("minari"):
        import h5py  # noqa: F401 (Minari would only miss it halfway)
        import minari
        from minari.data_collector import EpisodeBuffer

    header = _common_header(path)
    observations, actions = header.trees()
    for key in (key for part in (*observations, *actions) for key in part.children or ()):
        if key in ("", ".") or "/" in str(key):
            raise ValueError(f"Minari cannot store the Dict key {key!r}: HDF5 reads it as a path")
    # Minari 0.5.3, the last for Python 3.10, has no such option.
    raw = "jpeg_encoding" in inspect.signature(minari.create_dataset_from_buffers).parameters
    started = False

    def buffers() -> Iterator[Any]:
        nonlocal started
        started = True
        for episode in read_episodes(path):
            last = np.arange(len(episode)) == len(episode) - 1
            yield EpisodeBuffer(
                observations=_for_minari(observations, episode.observations, raw),
                actions=_for_minari(actions, episode.actions, raw),
                rewards=episode.rewards,
                terminations=last & episode.terminated,
                truncations=last & episode.truncated,
            )

    try:
        return minari.create_dataset_from_buffers(
            dataset_id,
            buffers(),
            observation_space=header.observation_space,
            action_space=header.action_space,
            data_format="hdf5",  # its Arrow formats return wrong data for very long episodes
            **{"jpeg_encoding": False} if raw else {},
            **{"description": f"{header.env_id or 'An env'}, recorded by shmvec"} | metadata,
        )
    except BaseException:
        if started:  # so the dataset is ours, and half of it must not pass for the whole
            minari.delete_dataset(dataset_id)
        raise


def _common_header(path: str | os.PathLike[str]) -> Header:
    first = None
    for file in find_files(path):
        with opened(file) as (_, header, _):
            first = first or header
        names = ("env_id", "observation_space", "action_space")
        if any(getattr(header, name) != getattr(first, name) for name in names):
            raise RecordingError(f"{file} is of another env than the files before it")
    if first is None:
        raise RecordingError(f"{path} holds no episode")
    return first


def _for_minari(tree: SpaceTree, batch: Any, raw: bool) -> Any:
    leaves = tree.flatten(batch)
    for i, leaf in enumerate(tree.leaves):
        if isinstance(leaves[i], tuple):  # of strings, which Minari would take for a Tuple space
            leaves[i] = list(leaves[i])
        elif leaves[i].dtype == np.uint8 and not raw:
            leaves[i] = _without_jpeg(leaf.path, leaf.space, leaves[i])
    return tree.nest(leaves)


def _without_jpeg(path: str, space: Any, frames: np.ndarray) -> Any:
    """Minari 0.5.3 writes any uint8 array as JPEG, but reads an image in whatever format it is."""
    from minari.dataset.minari_storage import is_image_space
    from PIL import Image

    if not is_image_space(space):
        return _NotAnImage(frames)
    if space.shape[2:] not in [(), (2,), (3,), (4,)]:
        raise ValueError(f"{path} has shape {space.shape}, and such an image needs Minari 0.5.4")
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "PNG")
    return np.array([file.getvalue() for file in files])


class _NotAnImage(Sequence[Any]):
    """An array to HDF5, but not to Minari."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._array
