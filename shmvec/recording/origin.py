"""A run's origin, as JSON: the env's spec, the seed, package versions and the user's metadata."""

import contextlib
import dataclasses
import json
import os
import platform
from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timezone
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv

from shmvec.fronts.vector import ShmVectorEnv

_MAX_METADATA = 1 << 20  # bytes of JSON; limited because every file of the run has a copy
_PACKAGES = ("shmvec", "gymnasium", "numpy", "pyarrow")
_VECTOR_KWARGS = ("num_envs", "vectorization_mode", "vector_kwargs")


def origin_of(envs: VectorEnv, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """The origin of a run on `envs`. The recorder fills in the seed at the first seeded reset."""
    checked = _checked(metadata)
    first, *others = _specs(envs)
    spec, exact = first
    wrappers, layer = [], envs
    while layer is not envs.unwrapped:
        wrappers.append(type(layer).__name__)
        layer = getattr(layer, "env", envs.unwrapped)
    return {
        "spec": spec,
        "spec_is_exact": exact and all(other == first for other in others),
        "vector_wrappers": wrappers,
        "num_envs": envs.num_envs,
        "seed": None,
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "versions": _versions(spec),
        "metadata": checked,
    }


def as_json(value: Any) -> tuple[Any, bool]:
    """Returns `value` as it would be read back from JSON, and whether that leaves it unchanged.

    What JSON cannot hold is replaced by its repr.
    """
    with contextlib.suppress(TypeError, ValueError):
        plain = json.loads(json.dumps(value, default=_plain))
        return plain, _is_same(value, plain)
    return json.loads(json.dumps(value, default=repr, skipkeys=True)), False


def _is_same(value: Any, plain: Any) -> bool:
    """Whether `plain`, which is `value` read back from JSON, has kept all keys and types.

    Types matter, since an env may refuse a list for a tuple, or compute in another precision.
    """
    if type(value) is not type(plain):
        return False
    if isinstance(value, dict):
        same_keys = list(value) == list(plain)
        return same_keys and all(map(_is_same, value.values(), plain.values()))
    return not isinstance(value, list) or all(map(_is_same, value, plain))


def _checked(metadata: Any) -> dict[str, Any]:
    if not (metadata is None or isinstance(metadata, Mapping)):
        raise TypeError(f"metadata must be a dict, not a {type(metadata).__name__}")
    for key, value in (metadata := metadata or {}).items():
        try:
            json.dumps({key: value}, default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"metadata[{key!r}] cannot be stored as JSON: {error}") from None
    if len(text := json.dumps(metadata, default=_plain)) > _MAX_METADATA:
        raise ValueError(f"metadata takes {len(text)} bytes as JSON; the limit is {_MAX_METADATA}")
    return json.loads(text, object_pairs_hook=_without_twins)


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"metadata has two keys that are both {key!r} as JSON")
    return dict(pairs)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _specs(envs: Any) -> list[tuple[Any, bool]]:
    inner = envs.unwrapped
    with contextlib.suppress(Exception):  # a vector env need not have get_attr, nor an env a spec
        if isinstance(inner, ShmVectorEnv):
            return [spec for specs in inner.apply(_specs_in) for spec in specs]
        # A spec that cannot be pickled would end AsyncVectorEnv's workers.
        if isinstance(inner, SyncVectorEnv) or envs.spec is None:
            return [_spec_as_json(spec) for spec in inner.get_attr("spec")]
        spec, exact = _spec_as_json(envs.spec, without=_VECTOR_KWARGS)
        # A vector entry point is another env than the id's single one, with other arguments.
        mode = envs.spec.kwargs.get("vectorization_mode")
        return [(spec, exact and mode != "vector_entry_point")]
    return [(None, False)]


def _specs_in(env: Any) -> list[tuple[Any, bool]]:
    """Runs in a worker. The wrappers around a batched env are in no spec."""
    if isinstance(env, VectorEnv):
        return [(spec, exact and env is env.unwrapped) for spec, exact in _specs(env)]
    return [_spec_as_json(env.spec)]


def _spec_as_json(spec: EnvSpec | None, without: tuple[str, ...] = ()) -> tuple[Any, bool]:
    """Returns the spec in the form of `EnvSpec.to_json`, and whether that form is exact."""
    if spec is None:
        return None, False
    fields = {f.name: getattr(spec, f.name) for f in dataclasses.fields(spec) if f.init}
    fields["kwargs"] = {name: value for name, value in spec.kwargs.items() if name not in without}
    fields["additional_wrappers"] = [vars(wrapper) for wrapper in spec.additional_wrappers]
    plain, exact = as_json(fields)
    # A wrapper can only be built again if it has kept its arguments, as RecordConstructorArgs does.
    return plain, exact and all(each.kwargs is not None for each in spec.additional_wrappers)


def _versions(spec: Any) -> dict[str, str]:
    """The versions of Python, of _PACKAGES, and of the env's own package.

    For Gymnasium's MuJoCo envs, MuJoCo's version is added, since their results depend on it.
    """
    entry_point = str(spec and spec["entry_point"]).partition(":")[0].split(".")
    found = {"python": platform.python_version()}
    for name in (*_PACKAGES, entry_point[0], *{"mujoco"}.intersection(entry_point)):
        with contextlib.suppress(PackageNotFoundError, ValueError):
            found[name] = version(name)
    return found
