"""What an evaluation returns, and its table."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shmvec.evaluation.trials import Name

_Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations
_FEW_DEGREES = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706)  # Student's factor for 1 to 5 degrees


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate` returns. Each field has one entry for each seed, in the order given.

    Attributes:
        seeds: The episode's seed.
        returns: The sum of its rewards.
        lengths: The number of its steps.
        terminated: False if the episode was truncated, or cut at `max_steps`.
        final_infos: The info of its last step.
    """

    seeds: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    final_infos: list[dict[str, Any]]


@dataclass(frozen=True, eq=False, repr=False)
class SuiteEvaluation(Evaluation):
    """What `evaluate_suite` returns: an `Evaluation` with one entry for each trial, in your order.

    Printing it gives a table by task, with Wilson's 95% interval for each rate and Student's for
    each mean return. The last line pools all trials. `terminated` is the env's own flag, so it
    stays False where only the success has ended the episode.

    Attributes:
        tasks: Each trial's task.
        successes: Whether each trial has succeeded; None if no `success` was given.
        trials: Each trial's index. These only have gaps in an error's `partial` result.
        errors: By trial index, the exceptions that `on_error="record"` has kept. Such a trial is no
            success, and has the return NaN and the length 0. The table's means leave it out.
        videos: By trial index, the path of each video.
    """

    tasks: list[Name]
    successes: np.ndarray | None
    trials: np.ndarray
    errors: dict[int, Exception]
    videos: dict[int, Path]

    @property
    def success_rates(self) -> dict[Name, float]:
        """The share of each task's trials that have succeeded. Empty if no `success` was given."""
        if self.successes is None:
            return {}
        return {task: float(self.successes[rows].mean()) for task, rows in self._rows().items()}

    def __repr__(self) -> str:
        from rich import box  # these take longer to import than shmvec does
        from rich.console import Console
        from rich.table import Table

        groups = [(_shown(task), rows) for task, rows in self._rows().items()]
        if len(groups) > 1:
            groups.append(("all", list(range(len(self.tasks)))))
        lines = [{"task": name, **self._summary(rows)} for name, rows in groups]
        table = Table(box=box.ASCII2, show_edge=False, pad_edge=False)
        for title in lines[0] if lines else ["task"]:
            table.add_column(title, justify="left" if title == "task" else "right", overflow="fold")
        for place, line in enumerate(lines):
            table.add_row(*line.values(), end_section=place == len(lines) - 2)
        plain: Any = {"markup": False, "emoji": False, "highlight": False, "color_system": None}
        Console(file=(text := io.StringIO()), width=400, force_jupyter=False, **plain).print(table)
        return text.getvalue().rstrip()

    def _rows(self) -> dict[Name, list[int]]:
        rows: dict[Name, list[int]] = {}
        for row, task in enumerate(self.tasks):
            rows.setdefault(task, []).append(row)
        return rows

    def _summary(self, rows: list[int]) -> dict[str, str]:
        """Returns one line of the table. Its means leave out the trials that had an error."""
        cells = {"trials": str(len(rows))}
        if self.successes is not None:
            wins = int(self.successes[rows].sum())
            low, high = wilson_interval(wins, len(rows))
            cells |= {"success": f"{wins / len(rows):.1%}", "95% CI": f"{low:.1%} to {high:.1%}"}
        played = [row for row in rows if self.trials[row] not in self.errors]
        objectives: Any = self.returns[played].reshape(len(played), -1).T if played else []
        cells["return (95% CI)"] = ", ".join(map(_mean_with_interval, objectives[:8]))
        cells["length"] = f"{self.lengths[played].mean():.1f}" if played else ""
        return cells | ({"errors": str(len(rows) - len(played))} if self.errors else {})


def wilson_interval(wins: int, count: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval, which holds for few trials and for rates of 0 or 1."""
    middle = wins + _Z**2 / 2
    spread = _Z * math.sqrt(wins * (count - wins) / count + _Z**2 / 4)
    return max(0, middle - spread) / (count + _Z**2), min(1, (middle + spread) / (count + _Z**2))


def student_t(degrees: int) -> float:
    """Returns Student's factor for a 95% interval, to 0.2%, by the Cornish-Fisher series."""
    if degrees <= len(_FEW_DEGREES):
        return _FEW_DEGREES[degrees - 1]
    return _Z + 2.372271 / degrees + 2.822499 / degrees**2 + 2.555850 / degrees**3


def _mean_with_interval(values: np.ndarray) -> str:
    with np.errstate(all="ignore"):  # returns may be infinite
        if len(values) == 1:
            return f"{values[0]:.5g}"
        margin = student_t(len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values))
        return f"{values.mean():.5g} +/- {float(f'{margin:.2g}'):g}"


def _shown(task: Name) -> str:
    """Returns a task's name for the table, quoted if it has control characters or is "all"."""
    return str(task) if str(task).isprintable() and task != "all" else repr(task)
