"""A trace is the record of one run of a trial. Both checks compare two traces of the same trial.

The seed check compares two that this call has made. The check before resuming compares a stored
trace with a new one.
"""

import copy
import sys
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shmvec.evaluation.checksums import Checksummer
from shmvec.evaluation.player import Score
from shmvec.evaluation.tagged import from_json, to_json

_MOST_ACTIONS = 100_000  # a trace of a longer trial has only its beginning
# A trace keeps some observations themselves. It has the first ones without a gap, and others from
# the whole trial at equal distances. Each part has a limit on its count and on its bytes.
_MOST_FIRST, _FIRST_BYTES = 64, 1 << 20
_MOST_SHOWN, _SHOWN_BYTES = 1000, 16 << 20
_LAST_NUMBERS = 64


class Ending(NamedTuple):
    """A Score without its info, which may hold a time and so is never compared."""

    length: int
    terminated: bool
    success: bool
    total: Any

    @classmethod
    def of(cls, score: Score) -> "Ending":
        return cls(score.length, score.terminated, score.success, np.asarray(score.total).tolist())

    def __str__(self) -> str:
        how = "succeeds" if self.success else "terminates" if self.terminated else "is truncated"
        return f"{how} after {self.length} steps, with the return {self.total}"


@dataclass
class Trace:
    """What one run of `trial` was given and gave.

    A trace without marks is *bare*: nothing is known of the run but, perhaps, its ending.
    """

    trial: int
    ending: Ending | None = None  # None if the trace stops before the trial does
    actions: list[Any] = field(default_factory=list)
    # For the reset and for each action: a checksum of each leaf of the observation, and one of the
    # return so far.
    marks: list[list[int]] = field(default_factory=list)
    # By an observation's number: its leaves, and after those its info, if the worker has sent it.
    shown: dict[int, list[Any]] = field(default_factory=dict)
    last: list[float] = field(default_factory=list)  # some numbers of the last observation
    # Only for a policy that samples: its actions for the shown observations, with the generators
    # seeded from `salt`. It was asked in batches of `width` rows. None is an answer that varied.
    answers: dict[int, Any] = field(default_factory=dict)
    salt: int = 0
    width: int = 1
    _first: int = 0  # how many observations are shown without a gap
    _stride: int = 1  # the distance between the later ones

    @property
    def is_full(self) -> bool:
        return len(self.marks) > _MOST_ACTIONS

    def note_result(self, leaves: list[Any], total: Any, reply: dict[str, Any]) -> None:
        """Adds the result of the reset or of the last action. `reply` is the Player's info."""
        if self.is_full:
            return
        self.marks.append([*map(_mark, leaves), _mark(total)])
        if "score" in reply:
            self.ending, self.last = Ending.of(Score(*reply["score"])), _some_numbers(leaves)
        elif (place := len(self.actions)) == self._first or place % self._stride == 0:
            self._show(place, list(map(copied, with_info(leaves, reply))))

    def _show(self, place: int, leaves: list[Any]) -> None:
        self.shown[place] = leaves
        size = len(self.shown) * sum(map(_size, leaves))
        if place == self._first < _MOST_FIRST and (place == 0 or size <= _FIRST_BYTES):
            self._first += 1
        elif len(self.shown) > _MOST_SHOWN or size > _SHOWN_BYTES:
            self._stride *= 2
            for each in [i for i in self.shown if i >= self._first and i % self._stride]:
                del self.shown[each]

    def note_action(self, action: Any) -> None:
        if not self.is_full:
            self.actions.append(copied(action))

    def beginning(self, actions: int) -> "Trace":
        """A copy that stops after at most that many actions."""
        ending = self.ending if len(self.actions) <= actions else None
        return Trace(self.trial, ending, self.actions[:actions], self.marks[: actions + 1])

    def difference(self, again: "Trace", paths: list[str], chunk: int) -> str | None:
        """Says how the latest result in `again` differs from this trace's, if it does.

        `paths` names the leaves of an observation, and `chunk` is the steps that an action takes.
        """
        place = len(again.actions)
        ending = self.ending if place == len(self.actions) else None
        if (ending and ending[:3]) != (again.ending and again.ending[:3]):
            now = again.ending or f"goes on after {place * chunk} steps"
            return f"the episode {now}, where the first run {self.ending or 'goes on'}"
        where = f"at step {ending.length if ending else place * chunk}" if place else None
        for path, first, second in zip(
            [*paths, "reward"], self.marks[place], again.marks[place], strict=False
        ):
            if first != second:
                return f"{path} differs {where or 'after the reset'}"
        return None

    def as_json(self, with_shown: bool) -> dict[str, Any] | None:
        """Returns the trace as plain data, or None if JSON cannot hold its actions."""
        row: dict[str, Any] = {"trial": self.trial, "ending": self.ending}
        row |= {"marks": self.marks, "last": self.last, "salt": self.salt, "width": self.width}
        first = [self.shown[place] for place in range(self._first if with_shown else 0)]
        count = len(self.marks[0]) - 1 if first else 0  # an info need not be restored exactly
        first = [[*each[:count], *from_json(*to_json(each[count:]))] for each in first]
        lists = {"actions": self.actions, "answers": [*self.answers.values()], "shown": first}
        try:
            row |= {name: to_json(each, True) for name, each in lists.items()}
        except TypeError:
            return self.as_json(False) if with_shown else None
        return row | {"asked": [*self.answers]}

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Trace":
        return cls(
            row["trial"],
            row["ending"] and Ending(*row["ending"]),
            from_json(*row["actions"]),
            shown=dict(enumerate(from_json(*row["shown"]))),
            answers=dict(zip(row["asked"], from_json(*row["answers"]), strict=True)),
            **{name: row[name] for name in ("marks", "last", "salt", "width")},
        )


def with_info(leaves: list[Any], reply: dict[str, Any]) -> list[Any]:
    return [*leaves, reply["info"]] if "info" in reply else leaves


def _size(value: Any) -> int:
    return sum(map(_size, value.values())) if isinstance(value, dict) else sys.getsizeof(value)


def copied(value: Any) -> Any:
    """As `copy.deepcopy`, and many times quicker for the usual arrays and numbers."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    return value if isinstance(value, np.number | int | float) else copy.deepcopy(value)


def _some_numbers(leaves: list[Any]) -> list[float]:
    """The numbers of an observation's smallest leaves, or an even choice among them."""
    arrays = [np.ravel(each) for each in leaves if isinstance(each, np.ndarray | np.number | int)]
    arrays = [each for each in arrays if each.dtype.kind in "biuf"]
    numbers = np.concatenate([[], *([a for a in arrays if a.size <= _LAST_NUMBERS] or arrays)])
    return np.nan_to_num(numbers[:: len(numbers) // _LAST_NUMBERS + 1]).tolist()


def _mark(value: Any) -> int:
    is_numeric = isinstance(value, np.ndarray | np.generic | int | float)
    if not is_numeric or (array := np.asarray(value)).dtype.hasobject:
        return int(Checksummer()(value)[:8], 16)
    # Adding zero turns -0.0 into 0.0, which is equal to it and has other bits.
    return zlib.crc32((array + 0.0 if array.dtype.kind == "f" else array).tobytes())
