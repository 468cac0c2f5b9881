"""Gets the steps that a failure would otherwise drop, for a recording that must not lose them."""

import time
from collections.abc import Callable
from typing import Any, NoReturn

from shmvec.native.control_block import OutcomeKind
from shmvec.native.replies import Outcome

# Is given the five results of each env's step, by env.
KeepSteps = Callable[[dict[int, tuple[Any, ...]]], None]

_PATIENCE = 5.0  # the seconds for which an error waits for the other envs' steps


def raise_after_keeping(engine: Any, keep: KeepSteps) -> NoReturn:
    """Raises the error of an env that has failed, after giving `keep` the steps that were taken.

    Those are the other envs' steps, and an episode's last step whose same-step autoreset has
    failed. Steps that are still under way then stay pending.
    """
    outcomes, deadline = list[Outcome](), time.monotonic() + _PATIENCE
    try:
        engine.take_each(outcomes)
        while engine.find("pending", 1) and (left := deadline - time.monotonic()) > 0:
            engine.wait(None, left)
            engine.take_each(outcomes)
    finally:
        keep({row: step for each in outcomes for row, step in _steps_of(each).items()})
    raise outcomes[0].value


def _steps_of(outcome: Outcome) -> dict[int, tuple[Any, ...]]:
    if outcome.kind == OutcomeKind.RESULT:
        numbers = outcome.reward, outcome.terminated, outcome.truncated
        return outcome.steps or {outcome.row: (outcome.value, *numbers, outcome.info)}
    if outcome.ending is None:
        return {}
    observation, *middle, info = outcome.ending
    return {outcome.row: (observation, *middle, {"final_obs": observation, "final_info": info})}
