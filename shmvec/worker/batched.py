"""What a worker needs of a batched env, which steps many rows in one call."""

import abc
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.vector import AutoresetMode


class Batching(NamedTuple):
    """What a worker tells the caller about a batched env, besides its spaces."""

    name: str  # of its class
    rows: int
    autoreset: AutoresetMode
    takes_mask: bool  # whether it can reset some of its rows


class BatchedEnv(abc.ABC):
    """The adapter around a library's batched env. Its spaces are those of one row.

    `reset` and `step` give a single env's two and five results, each for all rows. `reset` gets the
    keyword `mask` if only some rows are to be reset.
    """

    batching: Batching
    observation_space: Space
    action_space: Space

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.metadata = getattr(batch, "metadata", None)
        self.render_mode = getattr(batch, "render_mode", None)

    @abc.abstractmethod
    def with_endings(self, info: dict[str, Any], observations: Any) -> dict[str, Any]:
        """Returns a reset's info as that of a same-step autoreset, which has cut all rows short.

        `observations` are the rows' last ones.
        """

    def close(self) -> None:
        self.batch.close()

    def by_row(self, name: str, results: Any, count: int) -> list[Any]:
        """Returns the results of the batch's method `name`, which must be one for each row."""
        if isinstance(results, str) or not hasattr(results, "__len__") or len(results) != count:
            raise ValueError(
                f"{self.batching.name}.{name}() gives no result for each of {count} rows. "
                "apply(function) runs a function on each whole batch"
            )
        return list(results)
