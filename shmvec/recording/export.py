"""Exports a recording to Minari."""

import inspect
import io
import itertools
import json
import os
import re
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shmvec.errors import needs_extra
from shmvec.recording.dataset import Dataset
from shmvec.recording.header import RecordingError
from shmvec.recording.pieces import blank_like
from shmvec.recording.reader import Episode
from shmvec.spaces.tree import Part, SpaceTree

_COMPRESSED_FROM = 64 << 10  # bytes in an array
_CHUNK_BYTES = 256 << 10


def to_minari(
    path: str | os.PathLike[str], dataset_id: str, *, skip_damaged: bool = False, **metadata: Any
) -> Any:
    """Makes a local Minari dataset of every episode under `path`, and returns it.

    It needs the extra `[minari]`. It writes HDF5, with gzip for large arrays and no JPEG, so
    nothing is lost. A failed export leaves nothing behind.

    Args:
        path: A recording, as for `Dataset`.
        dataset_id: Minari's id, such as "cartpole/expert-v0".
        skip_damaged: As for `Dataset`.
        **metadata: Goes to `minari.create_dataset_from_buffers`, as `env`, `author` or
            `ref_max_score` do. `expert_policy` needs `env`.

    Without `env`, the recorded spec is kept if it is exact and the same in all runs. A spec has no
    vector wrappers. Minari's `recover_environment` runs the code that it names, so trust the file
    first.

    Actions keep their recorded dtype. Infos have one more entry than there are steps, as is
    Minari's way, and the first is missing. `_key` is False where `key` is missing, and a `/` in a
    key becomes `%2F`. Minari has no place for extras. Minari 0.5.3, the last for Python 3.10, gets
    images as PNG, and one with a channel axis of length 1 or over 4 is refused.
    """
    with needs_extra("minari"):
        import h5py  # noqa: F401 (Minari would only miss it halfway)
        import minari
        from minari.storage import get_dataset_path

    if not re.search(r"-v\d+\Z", dataset_id):  # Minari would write it, and then fail to list any
        raise ValueError(f"Minari's ids end in a version, as in {dataset_id + '-v0'!r}")
    source = Dataset(path, skip_damaged=skip_damaged)
    for run in source.runs:
        if run["env_id"] != source.runs[0]["env_id"]:
            raise RecordingError(f"{run['path']} is of another env than the runs before it")
    # Minari 0.5.3, the last for Python 3.10, has no such option.
    raw = "jpeg_encoding" in inspect.signature(minari.create_dataset_from_buffers).parameters
    converter = _Converter(source, get_dataset_path(dataset_id) / "data/main_data.hdf5", raw)
    spec = None if metadata.get("env") else _common_spec(source)
    scores = _reference_scores(metadata)
    is_new = not get_dataset_path(dataset_id).exists()
    try:
        with warnings.catch_warnings():
            if spec is not None:
                warnings.filterwarnings("ignore", ".*env_spec is None")
            dataset = minari.create_dataset_from_buffers(
                dataset_id,
                map(converter.buffer, itertools.count(), source),
                observation_space=source.observation_space,
                action_space=source.action_space,
                data_format="hdf5",  # its Arrow formats return wrong data for very long episodes
                **{"jpeg_encoding": False} if raw else {},
                **{"description": f"{source.env_id or 'An env'}, recorded by shmvec"} | metadata,
            )
        if spec is not None:  # given as `env`, Minari would run the code that the spec names
            dataset.storage.update_metadata({"env_spec": json.dumps(spec)})
        if scores:
            dataset.storage.update_metadata(scores)
        return minari.MinariDataset(dataset.storage)
    except BaseException:
        if is_new:  # a partial dataset would look complete, and would block another try
            shutil.rmtree(get_dataset_path(dataset_id), ignore_errors=True)
        raise


def _reference_scores(metadata: dict[str, Any]) -> dict[str, float]:
    """Returns the reference scores. Minari drops them unless it has an env and a top score."""
    scores = {name: metadata.get(name) for name in ("ref_min_score", "ref_max_score")}
    if metadata.get("expert_policy") and not (metadata.get("env") or metadata.get("eval_env")):
        raise ValueError("expert_policy needs an env to be scored on: give env= or eval_env=")
    return {name: float(score) for name, score in scores.items() if score is not None}


def _common_spec(source: Dataset) -> dict[str, Any] | None:
    spec = source.runs[0]["spec"]
    if all(run["spec_is_exact"] and run["spec"] == spec for run in source.runs):
        return spec
    if spec is not None:
        warnings.warn(
            "Minari gets no spec: the envs' specs differ, hold what JSON cannot, or have a wrapper "
            "that is no RecordConstructorArgs. Give env= to name the env",
            stacklevel=3,
        )
    return None


class _Converter:
    """Turns episodes into Minari's buffers.

    Minari has no lossless compression, but it appends to a compressed array that is already in the
    file. So the converter creates each large array there first, empty.
    """

    def __init__(self, source: Dataset, file: Path, raw: bool) -> None:
        self._file = file
        self._raw = raw
        self._observations = SpaceTree(source.observation_space, "observations")
        self._actions = SpaceTree(source.action_space, "actions")
        for part in (*self._observations, *self._actions):
            for key in part.children or ():
                if key in ("", ".") or "/" in str(key):
                    raise ValueError(
                        f"Minari cannot store the Dict key {key!r}: HDF5 reads it as a path"
                    )

    def buffer(self, number: int, episode: Episode) -> Any:
        from minari.data_collector import EpisodeBuffer

        group = f"episode_{number}"
        last = np.arange(len(episode)) == len(episode) - 1
        return EpisodeBuffer(
            id=number,
            observations=self._batch(f"{group}/observations", self._observations, episode),
            actions=self._batch(f"{group}/actions", self._actions, episode),
            rewards=episode.rewards,
            terminations=last & episode.terminated,
            truncations=last & episode.truncated,
            infos=self._infos(f"{group}/infos", episode.infos) or None,
        )

    def _batch(self, name: str, tree: SpaceTree, episode: Episode) -> Any:
        from minari.dataset.minari_storage import is_image_space

        leaves = tree.flatten(getattr(episode, tree.root.path))
        for i, leaf in enumerate(tree.leaves):
            keys = (f"_index_{key}" if isinstance(key, int) else key for key in leaf.keys)
            if not self._raw and is_image_space(leaf.space):
                leaves[i] = _as_png(leaf, leaves[i])
            else:
                leaves[i] = self._array("/".join([name, *keys]), leaves[i])
        return tree.nest(leaves)

    def _infos(self, name: str, infos: dict[str, Any]) -> dict[str, Any]:
        """Converts infos, and adds a blank first entry where Minari expects the reset's info."""
        found: dict[str, Any] = {}
        for key, values in infos.items():
            key = re.sub(r"[%/]|^\.$", lambda odd: f"%{ord(odd[0]):02X}", key)
            if isinstance(values, dict):
                found[key] = self._infos(f"{name}/{key}", values)
            else:
                padded = np.concatenate([blank_like(values.data, 1), values.data])
                found[key] = self._array(f"{name}/{key}", padded)
                found[f"_{key}"] = np.append(False, ~values.mask.reshape(len(values), -1)[:, 0])
        return found

    def _array(self, name: str, values: Any) -> Any:
        import h5py

        if isinstance(values, tuple) or values.dtype == object:
            return list(values)  # of strings
        if values.nbytes >= _COMPRESSED_FROM:
            rows, shape = min(len(values), 1 + _CHUNK_BYTES // values[:1].nbytes), values.shape[1:]
            options = {"chunks": (rows, *shape), "maxshape": (None, *shape), "compression": "gzip"}
            with h5py.File(self._file, "a") as file:
                file.create_dataset(name, (0, *shape), values.dtype, **options)
        return values if self._raw or values.dtype != np.uint8 else _NotAnImage(values)


def _as_png(leaf: Part, frames: np.ndarray) -> np.ndarray:
    """Encodes frames as PNG. Minari 0.5.3 would write JPEG, but it reads any format."""
    from PIL import Image

    if (shape := leaf.space.shape)[2:] not in [(), (2,), (3,), (4,)]:
        raise ValueError(f"{leaf.path} has shape {shape}, and such an image needs Minari 0.5.4")
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "PNG")
    return np.array([file.getvalue() for file in files])


class _NotAnImage(Sequence[Any]):
    """Hides a uint8 array from Minari 0.5.3, which would write it as JPEG. HDF5 sees it."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._array
