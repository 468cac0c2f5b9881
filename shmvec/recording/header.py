"""What each file says about its run."""

import json
from dataclasses import dataclass

from gymnasium import Space

from shmvec.errors import ShmvecError
from shmvec.recording.episodes_layout import EpisodesLayout
from shmvec.recording.steps_layout import StepsLayout
from shmvec.recording.storable import space_from_json, space_to_json, storable_tree
from shmvec.spaces.tree import SpaceTree

FORMAT = 1
LAYOUTS: dict[str, type[StepsLayout | EpisodesLayout]] = {
    "steps": StepsLayout,
    "episodes": EpisodesLayout,
}

HEADER_KEY = b"shmvec"
UNFINISHED_KEY = b"shmvec.unfinished"


class RecordingError(ShmvecError, ValueError):
    """A file is damaged, foreign or of a newer format."""


@dataclass
class Header:
    layout: str
    env_id: str | None
    observation_space: Space
    action_space: Space
    run: str

    def trees(self) -> tuple[SpaceTree, SpaceTree]:
        observations = storable_tree(self.observation_space, "observation")
        return observations, storable_tree(self.action_space, "action")

    def new_layout(self) -> StepsLayout | EpisodesLayout:
        return LAYOUTS[self.layout](*self.trees())

    def to_json(self, part: int) -> str:
        spaces = {name: space_to_json(vars(self)[name]) for name in _SPACES}
        return json.dumps({"format": FORMAT, **vars(self), **spaces, "part": part})

    @classmethod
    def from_json(cls, text: bytes) -> tuple["Header", int]:
        """Also gives the file's number within its run."""
        data = json.loads(text)
        if data["format"] != FORMAT:
            raise ValueError(f"its format is {data['format']}, and this shmvec reads {FORMAT}")
        observations, actions = (space_from_json(data[name]) for name in _SPACES)
        return cls(data["layout"], data["env_id"], observations, actions, data["run"]), data["part"]


_SPACES = ("observation_space", "action_space")
