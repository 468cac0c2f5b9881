"""The folder `out`, which keeps finished trials so that an evaluation can be resumed.

docs/reference/formats.md describes its files.
"""

import contextlib
import json
import logging
import re
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from shmvec.evaluation.checksums import Checksummer
from shmvec.evaluation.player import Rules, Score
from shmvec.evaluation.tagged import from_json, to_json
from shmvec.evaluation.traces import Trace
from shmvec.evaluation.trials import Name, Trial
from shmvec.evaluation.video import UNFINISHED
from shmvec.system.paths import append_whole, local_path, locked, replace_whole

logger = logging.getLogger("shmvec")

FORMAT = 2
# How many letters of a task's name go into a video's name. At up to four bytes each, the file's
# name stays below the usual limit of 255 bytes.
_NAME_LETTERS = 48


class Folder:
    """Reads and writes the folder `out`.

    Entering a `with` block locks the folder, and checks that its settings are this evaluation's.
    Nothing in the folder changes before `begin`.

    With `keeps_shown`, a trace is stored with its first observations.
    """

    def __init__(
        self, out: Any, trials: list[Trial], rules: Rules, metadata: Any, keeps_shown: bool
    ) -> None:
        self.path = path = local_path(out)
        self._results, self._checks = path / "trials.jsonl", path / "checks.jsonl"
        self._settings_file, self._videos = path / "settings.json", path / "videos"
        self._trials, self._rules, self._keeps_shown = trials, rules, keeps_shown
        settings = {name: _setting(value) for name, value in vars(rules).items()}
        checksum = Checksummer()
        digest = checksum([checksum({"trial": list(t[:2]), "options": t[2]}) for t in trials])
        settings |= {"trials": f"{len(trials)} trials ({digest})", "metadata": to_json(metadata)[0]}
        self._settings = json.loads(json.dumps({"format": FORMAT, **settings}))
        self._options_hold_code = checksum.has_met_code

    def __enter__(self) -> "Folder":
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as on_error:
            busy = f"another evaluation is writing to {self.path}"
            on_error.enter_context(locked(self.path / ".lock", busy))
            self._check_settings()
            self._on_exit = on_error.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._on_exit.close()

    def read(self) -> dict[int, tuple[Score, str | None]]:
        """Returns each stored trial's score and error."""
        found = {}
        for number, line in enumerate(_lines(self._results), 1):
            try:
                row = json.loads(line)
                trial = row["trial"]
                if trial < 0 or (row["task"], row["seed"]) != self._trials[trial][:2]:
                    raise ValueError("there is no such trial")
                total = np.full(self._rules.reward_shape or (), row["return"], float)[()]
                flags = bool(row["terminated"]), bool(row["success"])
                info = from_json(row["final_info"], json.loads(row["info_types"]))
                found[trial] = Score(total, row["length"] or 0, *flags, info), row["error"]
            except (ValueError, LookupError, TypeError) as error:
                raise ValueError(
                    f"line {number} of {self._results} is damaged ({error!r}). Delete that line, "
                    "and its trial runs again"
                ) from None
        return found

    def read_checks(self) -> tuple[set[Name], dict[int, Trace]]:
        """Returns the tasks that have passed the seed check, and the traces by trial.

        A damaged line is left out, which only makes the next check do without it.
        """
        passed, traces = set(), {}
        for line in _lines(self._checks):
            with contextlib.suppress(ValueError, LookupError, TypeError):
                if "passed" in (row := json.loads(line)):
                    passed.add(row["passed"])
                else:
                    traces[row["trial"]] = Trace.from_json(row)
        return passed, traces

    def begin(self, trials: Container[int]) -> None:
        """Readies the folder for new results. Of the stored ones, only `trials` stay."""
        self.keep_trials(trials)
        _replace(self._settings_file, [json.dumps(self._settings, indent=1).encode() + b"\n"])
        if self._rules.videos:
            self._videos.mkdir(exist_ok=True)
        self._on_exit.callback(self._remove_unfinished_videos)

    def append(self, trial: int, score: Score, error: str | None) -> None:
        """Adds the trial's line to trials.jsonl. Once this returns, a kill cannot lose the line."""
        task, seed, _ = self._trials[trial]
        info, types = to_json(score.info)
        video = self.video_path(trial)
        row = {
            "trial": trial,
            "task": task,
            "seed": seed,
            "success": None if self._rules.success is None else score.success,
            "return": None if error else np.asarray(score.total).tolist(),
            "length": None if error else score.length,
            "terminated": score.terminated,
            "error": error,
            "video": f"videos/{video.name}" if self._rules.videos and video.exists() else None,
            "final_info": info,
            "info_types": json.dumps(types),
        }
        append_whole(self._results, _line(row))

    def append_passed(self, task: Name) -> None:
        self._append_check({"passed": task})

    def append_trace(self, trace: Trace) -> bool:
        """Stores the trace, unless JSON cannot hold it. Returns whether it has."""
        row = trace.as_json(self._keeps_shown)
        return row is not None and self._append_check(row)

    def keep_trials(self, trials: Container[int]) -> None:
        """Removes the results and the videos of all stored trials but `trials`."""
        lines = {json.loads(line)["trial"]: line for line in _lines(self._results)}
        _replace(self._results, [line for trial, line in lines.items() if trial in trials])
        for trial in lines if self._rules.videos else ():
            if trial not in trials:
                self.video_path(trial).unlink(missing_ok=True)

    def keep_checks(self, passed: Iterable[Name], traced: Container[int]) -> None:
        """Leaves only these tasks marked as passed, and only the traces of these trials."""
        traces = {}
        for line in _lines(self._checks):
            if (start := re.match(rb'{"trial": (\d+),', line)) and int(start[1]) in traced:
                traces[start[1]] = line
        marks = sorted(_line({"passed": task}) for task in passed)
        _replace(self._checks, [*marks, *traces.values()])

    def video_path(self, trial: int) -> Path:
        """The path of the trial's video.

        The trial's index makes the file's name unique, so the task's name in it may lose letters.
        """
        task, seed, _ = self._trials[trial]
        name = re.sub(r"[^\w-]", "_", str(task))[:_NAME_LETTERS]
        digits = len(str(len(self._trials) - 1))
        return self._videos / f"{trial:0{digits}}-{name}-seed{str(seed)[:20]}.mp4"

    def _append_check(self, row: dict[str, Any]) -> bool:
        """Returns whether the row was stored. A later check can do without, so the trials go on."""
        try:
            append_whole(self._checks, _line(row))
        except OSError as error:
            logger.warning("a later call will have less to check the stored trials by: %s", error)
            return False
        return True

    def _check_settings(self) -> None:
        """Raises ValueError if the folder has results, and other settings than this evaluation."""
        stored = self._read_settings() if self._settings_file.exists() else None
        if not _lines(self._results):
            return
        if stored is None:
            raise ValueError(f"{self._results} has no settings.json beside it. Use another `out`")
        for name, value in stored.items():
            if _as_text(value) != _as_text(self._settings.get(name)):
                advice = ". If that is harmless, delete the entry from settings.json"
                raise ValueError(
                    f"{self.path} holds another evaluation: its {name} setting is {value!r}, and "
                    f"this one's is {self._settings.get(name)!r}. Use another `out`"
                    + advice
                    * (name != "trials")
                )

    def _read_settings(self) -> dict[str, Any]:
        path = self._settings_file
        stored = json.loads(data) if _is_json(data := path.read_bytes()) else None
        if not (isinstance(stored, dict) and "format" in stored and "trials" in stored):
            raise ValueError(f"{path} is not that of an evaluation. Use another `out`")
        if stored["format"] not in (1, FORMAT):
            raise ValueError(f"{path} has format {stored['format']}, which needs a newer shmvec")
        return self._migrated(stored) if stored["format"] == 1 else stored

    def _migrated(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Returns the settings of format 1 in today's form, which has no digests of code."""
        for name in stored.keys() & {"success", "observe"}:
            stored[name] = stored[name] and re.sub(r"^(a function) \(\w+\)$", r"\1", stored[name])
        if self._options_hold_code and stored["trials"].startswith(f"{len(self._trials)} trials"):
            stored["trials"] = self._settings["trials"]
        return stored | {"format": FORMAT}

    def _remove_unfinished_videos(self) -> None:
        for path in self._videos.glob(f"*-seed*{UNFINISHED}"):
            path.unlink(missing_ok=True)


def _setting(value: Any) -> Any:
    return "a function" if callable(value) else to_json(value)[0]


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _lines(path: Path) -> list[bytes]:
    """Returns the file's lines, without a last one that a kill or a full disk has cut short."""
    data = path.read_bytes() if path.exists() else b""
    lines = [line for line in data.splitlines(keepends=True) if line.strip()]
    if lines and not lines[-1].endswith(b"\n"):
        lines[-1:] = [lines[-1] + b"\n"] if _is_json(lines[-1]) else []
    return lines


def _replace(path: Path, lines: list[bytes]) -> None:
    """Gives the file these lines. If it has them already, it is not touched."""
    if (data := b"".join(lines)) != (path.read_bytes() if path.exists() else b""):
        replace_whole(path, data)


def _as_text(value: Any) -> str:
    """The value as JSON. Settings are compared as text, since NaN is not equal to itself."""
    return json.dumps(value, sort_keys=True)


def _is_json(data: bytes) -> bool:
    with contextlib.suppress(ValueError):
        return json.loads(data) is not None
    return False
