"""Asks the policy about a trial's observations again, and judges whether it answers as before."""

import secrets
import textwrap
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shmvec.engine import Rows, global_states, restore_globals, seed_globals
from shmvec.evaluation.checks import PolicyChanged
from shmvec.evaluation.spaces import SharedSpaces
from shmvec.evaluation.traces import Trace, copied
from shmvec.fronts.conventions import policy_actions
from shmvec.native.infos import merge_dicts

# A network rounds differently for another batch size or on another machine. So two actions are
# alike if they differ by at most this share of the largest value that the entry has in the trial.
ROUNDING = 1e-3
_COARSE_ROUNDING = 2e-2  # for actions that have only bfloat16's eight bits
_ANSWERS_PER_FLIP = 500  # rounding can also tip a near tie, so one answer in this many may differ
_ROUNDS = 8  # how often a policy that samples is asked, before a wrong answer counts

_seeding = threading.RLock()  # held while the global generators are seeded for questions


class NoInfo(BaseException):
    """The policy reads an info that the trace lacks. This passes through the user's policy."""


class Questioner:
    """Calls the policy about one trial, in the order of its steps, in the place of the env `env`.

    A policy that samples is asked with the global generators seeded, so that it gives the same
    answer each time. They are put back afterwards. Another thread that draws from them at that
    moment spoils an answer, and so does a network that is built at the first call. So one wrong
    answer of such a policy proves nothing, and it is asked again.
    """

    def __init__(
        self,
        policy: Callable[[Any, Rows], Any],
        spaces: SharedSpaces,
        chunk: int,
        env: int,
        trace: Trace,
    ) -> None:
        self._policy, self._spaces, self._chunk = policy, spaces, chunk
        self._env, self._trace = env, trace
        self._expected = trace.answers or dict(enumerate(trace.actions))
        self._seen: dict[int, list[Any]] = {}  # the observations to ask a sampling policy about
        self._wrong: dict[int, Any] = {}
        # How many answers may be wrong. Where some have varied, others may have been spoiled twice.
        varied = sum(each is None for each in trace.answers.values())
        self._flips = len(self._expected) // _ANSWERS_PER_FLIP + min(
            varied, len(self._expected) // 10
        )
        self._scales: list[Any] = []

    def ask(self, place: int, leaves: list[Any]) -> Any:
        """Returns the policy's action for the trial's observation number `place`.

        The observation's `leaves` may be followed by its info.
        """
        width, count = self._trace.width, len(self._spaces.paths)
        leaves, infos = leaves[:count], leaves[count:] * width
        columns = self._env, place * self._chunk, place == 0, self._trace.trial
        arrays: Any = (np.full(width, each) for each in columns)
        rows = Rows(*arrays, infos=partial(_merged, infos))  # type: ignore[misc]
        actions = policy_actions(self._policy(self._spaces.batch_of(leaves, width), rows))
        return copied(self._spaces.action_rows(actions)(0))

    def sample(self) -> None:
        """Gives the trace its `answers`."""
        trace = self._trace
        trace.salt = secrets.randbits(31)  # other threads must not get the same numbers each time
        self._expected = trace.answers = self._ask_seeded(trace.shown)
        for _ in range(2 if threading.active_count() > 1 else 0):
            trace.answers |= dict.fromkeys(self._wrong_among(self._ask_seeded(trace.shown)))

    def check(self, place: int, leaves: list[Any]) -> None:
        """Raises PolicyChanged if the policy no longer answers as in the trace.

        Call it for each observation in turn, and then call `conclude`.
        """
        if place not in self._expected:
            return
        if self._trace.answers:
            self._seen[place] = list(map(copied, leaves))
        else:
            self._wrong |= self._wrong_among({place: self.ask(place, leaves)})
            self._judge()

    def conclude(self) -> None:
        """Puts the questions to a policy that samples, all in one go. Raises as `check` does."""
        wrong = self._seen.keys()
        for _ in range(_ROUNDS if wrong else 0):
            again = self._wrong_among(self._ask_seeded(self._seen))
            self._wrong = {place: again[place] for place in again if place in wrong}
            if len(wrong := self._wrong.keys()) <= self._flips:
                break
        self._judge()

    def _judge(self) -> None:
        if len(self._wrong) > self._flips:
            place = min(self._wrong)
            now, before = _shown(self._wrong[place]), _shown(self._expected[place])
            step = place * self._chunk
            raise PolicyChanged(
                f"the policy's action at step {step} is {now}, where it was {before}"
            )

    def _ask_seeded(self, observations: dict[int, list[Any]]) -> dict[int, Any]:
        answers = {}
        with _seeding:
            before = global_states()
            try:
                for place, leaves in observations.items():
                    seed_globals(self._trace.salt + place)
                    answers[place] = self.ask(place, leaves)
            finally:
                restore_globals(before)
        return answers

    def _wrong_among(self, answers: dict[int, Any]) -> dict[int, Any]:
        return {i: answer for i, answer in answers.items() if not self._is_expected(i, answer)}

    def _is_expected(self, place: int, answer: Any) -> bool:
        if self._expected[place] is None:
            return True
        try:
            if not self._scales:
                known = [each for each in self._expected.values() if each is not None]
                columns = zip(*map(self._spaces.numbers_in, known), strict=True)
                self._scales = [_scale(np.array(each, float)) for each in columns]
            pairs = map(self._spaces.numbers_in, (self._expected[place], answer))
            return all(_are_alike(*each) for each in zip(*pairs, self._scales, strict=True))
        except ValueError:  # the actions have another structure or size now
            return False


def _merged(infos: list[Any]) -> dict[str, Any]:
    if not infos:
        raise NoInfo
    return merge_dicts(infos)


def _shown(action: Any) -> str:
    with np.printoptions(threshold=16):
        return textwrap.shorten(str(action), 200)


def _scale(history: np.ndarray) -> np.ndarray:
    """How large each entry of an action gets. A tiny entry still has the rounding of the others."""
    largest = np.abs(np.nan_to_num(history, posinf=0, neginf=0)).max(0)
    return np.maximum(largest, max(largest.max(initial=0) / 100, 1e-3))


def _are_alike(first: np.ndarray, second: np.ndarray, scale: np.ndarray) -> bool:
    second = second.reshape(first.shape)
    if first.dtype.kind != "f":
        return np.array_equal(first, second)
    is_coarse = not (np.array([first, second], np.float32).view(np.uint32) & 0xFFFF).any()
    with np.errstate(invalid="ignore"):
        is_near = abs(first - second) <= scale * (_COARSE_ROUNDING if is_coarse else ROUNDING)
    return bool((is_near | (first == second) | (np.isnan(first) & np.isnan(second))).all())
