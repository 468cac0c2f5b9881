"""The header: the JSON in each file's metadata, which describes the file's run."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space

from shmvec.errors import ShmvecError
from shmvec.recording.episodes_layout import EpisodesLayout
from shmvec.recording.steps_layout import StepsLayout
from shmvec.recording.storable import dtype_of, space_from_json, space_to_json, storable_tree
from shmvec.spaces.tree import SpaceTree

FORMAT = 3
LAYOUTS: dict[str, type[StepsLayout | EpisodesLayout]] = {
    "steps": StepsLayout,
    "episodes": EpisodesLayout,
}

HEADER_KEY = b"shmvec"
_SPACES = ("observation_space", "action_space")
# Format 1 stores no origin, so these entries are None for its runs.
_UNKNOWN_ORIGIN: dict[str, Any] = dict.fromkeys(("spec", "num_envs", "seed", "started"))


class RecordingError(ShmvecError, ValueError):
    """A file is damaged, foreign or of a newer format, or a run lacks a part."""


@dataclass
class Header:
    layout: str
    env_id: str | None
    observation_space: Space
    action_space: Space
    run: str
    infos: list[str]
    origin: dict[str, Any]
    format: int = FORMAT

    @cached_property
    def trees(self) -> tuple[SpaceTree, SpaceTree]:
        observations = storable_tree(self.observation_space, "observation")
        return observations, storable_tree(self.action_space, "action")

    @cached_property
    def codec(self) -> StepsLayout | EpisodesLayout:
        return LAYOUTS[self.layout](*self.trees, self.format)

    @cached_property
    def step_nbytes(self) -> int:
        """The size of one observation and one action together."""
        leaves = [leaf.space for tree in self.trees for leaf in tree.leaves]
        return sum(np.dtype(dtype_of(s)).itemsize * math.prod(s.shape or ()) for s in leaves)

    def has_spaces_of(self, other: "Header") -> bool:
        return all(getattr(self, name) == getattr(other, name) for name in _SPACES)

    def to_json(self, part: int) -> str:
        names = ("format", "layout", "env_id", "run", "infos", "origin")
        spaces = {name: space_to_json(getattr(self, name)) for name in _SPACES}
        return json.dumps({name: getattr(self, name) for name in names} | spaces | {"part": part})

    @staticmethod
    def check_format(data: dict[str, Any]) -> None:
        if data["format"] not in range(1, FORMAT + 1):
            raise ValueError(f"its format is {data['format']}, and this shmvec reads 1 to {FORMAT}")

    @staticmethod
    def origin_in(data: dict[str, Any]) -> dict[str, Any]:
        empty = {"spec_is_exact": False, "vector_wrappers": [], "versions": {}, "metadata": {}}
        return _UNKNOWN_ORIGIN | empty | data.get("origin", {})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Header":
        if data["layout"] not in LAYOUTS:
            raise ValueError(f"its layout is {data['layout']!r}")
        observations, actions = (space_from_json(data[name]) for name in _SPACES)
        more = data["run"], data.get("infos", []), cls.origin_in(data), data["format"]
        return cls(data["layout"], data["env_id"], observations, actions, *more)
