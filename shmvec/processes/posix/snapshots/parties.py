"""An env, its snapshots and their copies, as the rules on files see them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

# Writers are numbered. The envs that are no copies count as one, since snapshots change nothing in
# how they share files with each other.
ORIGINALS, SEVERAL = 0, -1
_writers = itertools.count(1)


@dataclass(eq=False)
class Party:
    """One process, with the programs that it starts."""

    pid: int
    writer: int = field(default_factory=_writers.__next__)
    parted: float = math.inf  # the time of the snapshot at which it parted from the others
    family: set["Party"] = field(default_factory=set)  # the living ones, itself included
    # For each writer that it descends from, the time up to which that one's files are its own too.
    descent: dict[int, float] = field(default_factory=dict)
    inputs: frozenset[str] = frozenset()  # the files that were open to read at its snapshot
    logs: frozenset[str] = frozenset()  # the files that were open to write at its snapshot
    has_removed: set[str] = field(default_factory=set)  # names that the party takes for gone
    has_added_to: set[str] = field(default_factory=set)  # the shared files that it may have grown
    has_created_files: bool = False
    closing_since: float = 0  # the time at which the party began to close, or 0

    def __post_init__(self) -> None:
        self.family.add(self)

    @classmethod
    def original(cls, pid: int, parted: float) -> "Party":
        return cls(pid, ORIGINALS, parted, descent={ORIGINALS: math.inf})

    def snapshot(self, pid: int, now: float, inputs: list[str], logs: list[str]) -> "Party":
        descent = self.descent
        if self.writer == ORIGINALS or self.has_created_files:  # or a long line would grow it
            descent = descent | {self.writer: now}
        files = frozenset(inputs), frozenset(logs), set(self.has_removed)
        return Party(pid, next(_writers), now, self.family, descent, *files)

    def copy(self, pid: int) -> "Party":
        files = self.inputs, self.logs, set(self.has_removed)
        return Party(pid, next(_writers), self.parted, self.family, self.descent, *files)

    def shares(self, name: str) -> bool:
        return name in self.logs or name in self.has_added_to

    def relatives(self) -> Iterator["Party"]:
        return (each for each in self.family if each is not self)
