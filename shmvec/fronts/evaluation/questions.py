"""Asks the policy about a trial's observations again, and judges whether it answers as before."""

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np

from shmvec.engine import Rows, global_states, restore_globals, seed_globals
from shmvec.fronts.conventions import policy_actions
from shmvec.fronts.evaluation.spaces import SharedSpaces
from shmvec.fronts.evaluation.traces import Trace, copied

# A network rounds differently for another batch size or on another machine. So two actions are
# alike if they differ by at most this share of the largest value that the entry has in the trial.
ROUNDING = 1e-3
_COARSE_ROUNDING = 2e-2  # for actions that have only bfloat16's eight bits
_ANSWERS_PER_FLIP = 500  # rounding can also tip a near tie, so one answer in this many may differ
_NUMBERS_SAMPLED = 128  # a policy that samples is asked until its answers hold this many numbers


class Changed(Exception):
    """A stored trial does not repeat. The argument says what differs."""


class Questioner:
    """Calls the policy for one trial, step by step, in the place of the env `env`.

    Each call has the global generators seeded with its step, and puts them back afterwards. So a
    policy that samples from them gives the same answer each time, and the user's streams stay.
    """

    def __init__(
        self,
        policy: Callable[[Any, Rows], Any],
        spaces: SharedSpaces,
        chunk: int,
        env: int,
        trace: Trace,
    ) -> None:
        self.has_drawn = False  # whether the policy has used a global generator
        self._policy, self._spaces, self._chunk = policy, spaces, chunk
        self._env, self._trace = env, trace
        self._expected = trace.answers or trace.actions
        self._flips = 0
        self._scales: list[Any] = []

    def ask(self, place: int, leaves: list[Any]) -> Any:
        """Returns the policy's action for the trial's observation number `place`."""
        answer = self._call(place, leaves)
        # A first call may draw only because it builds a network, or imports torch. It is repeated,
        # which is harmless at the start of an episode.
        if place == 0 and self.has_drawn and not self._is_expected(place, answer):
            self.has_drawn = False
            answer = self._call(place, leaves)
        return answer

    def sample(self) -> None:
        """Gives the trace its `answers`."""
        answers, numbers = self._trace.answers, 0
        for place, leaves in enumerate(self._trace.shown):
            if numbers < _NUMBERS_SAMPLED:
                answers.append(self._call(place, leaves))
                numbers += sum(np.size(each) for each in self._spaces.numbers_in(answers[-1]))

    def check(self, place: int, leaves: list[Any]) -> None:
        """Raises Changed if the policy no longer gives the trace's answer, where it has one."""
        if place >= len(self._expected):
            return
        if not self._is_expected(place, answer := self.ask(place, leaves)):
            self._flips += 1
            if self._flips > len(self._expected) // _ANSWERS_PER_FLIP:
                now, before = _shown(answer), _shown(self._expected[place])
                step = place * self._chunk
                raise Changed(f"the policy's action at step {step} is {now}, where it was {before}")

    def _call(self, place: int, leaves: list[Any]) -> Any:
        width, before = self._trace.width, global_states()
        columns = self._env, place * self._chunk, place == 0, self._trace.trial
        rows = Rows(*(np.full(width, each) for each in columns))
        try:
            seed_globals(place)
            seeded = global_states()
            actions = policy_actions(self._policy(self._spaces.batch_of(leaves, width), rows))
            self.has_drawn |= global_states() != seeded
        finally:
            restore_globals(before)
        return copied(self._spaces.action_rows(actions)(0))

    def _is_expected(self, place: int, answer: Any) -> bool:
        if place >= len(self._expected):
            return False
        try:
            if not self._scales:
                columns = zip(*map(self._spaces.numbers_in, self._expected), strict=True)
                self._scales = [_scale(np.array(each, float)) for each in columns]
            pairs = map(self._spaces.numbers_in, (self._expected[place], answer))
            return all(_are_alike(*each) for each in zip(*pairs, self._scales, strict=True))
        except ValueError:  # the actions have another structure or size now
            return False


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
