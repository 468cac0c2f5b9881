"""Exports a recording to Minari."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmvec.errors import needs_extra
from shmvec.recording.files import Header, RecordingError
from shmvec.recording.reader import find_files, opened, read_episodes
from shmvec.recording.tree import Tree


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
    for tree in (observations, actions):
        tree.nest(tree.leaves, _refuse_hdf5_paths)
    started = False

    def buffers() -> Iterator[Any]:
        nonlocal started
        started = True
        for episode in read_episodes(path):
            last = np.arange(len(episode)) == len(episode) - 1
            yield EpisodeBuffer(
                observations=_with_lists(observations, episode.observations),
                actions=_with_lists(actions, episode.actions),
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
            jpeg_encoding=False,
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


def _refuse_hdf5_paths(space: Any, children: dict[Any, Any]) -> None:
    for key in children:
        if key in ("", ".") or "/" in str(key):
            raise ValueError(f"Minari cannot store the Dict key {key!r}: HDF5 reads it as a path")


def _with_lists(tree: Tree, batch: Any) -> Any:
    """Minari would take a tuple of strings for a Tuple space."""
    return tree.nest(
        [list(leaf) if isinstance(leaf, tuple) else leaf for leaf in tree.flatten(batch)]
    )
