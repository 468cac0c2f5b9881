"""The folder `out`, which keeps finished trials so that an evaluation can be resumed.

docs/reference/formats.md describes its files.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shmvec.fronts.evaluation.fingerprint import fingerprint
from shmvec.fronts.evaluation.player import Rules, Score
from shmvec.fronts.evaluation.tagged import from_json, to_json
from shmvec.fronts.evaluation.trials import Trial
from shmvec.fronts.evaluation.video import UNFINISHED
from shmvec.system.paths import append_whole, local_path, locked, replace_whole

FORMAT = 1
# How many letters of a task's name go into a video's name. At up to four bytes each, the file's
# name stays below the usual limit of 255 bytes.
_NAME_LETTERS = 48


class Folder:
    """Reads and writes the folder `out`.

    Entering a `with` block locks the folder against other processes, and checks that it holds no
    results of another evaluation.
    """

    def __init__(self, out: Any, trials: list[Trial], rules: Rules, metadata: Any) -> None:
        self._path = local_path(out)
        self._results, self._videos = self._path / "trials.jsonl", self._path / "videos"
        self._trials, self._rules = trials, rules
        settings = {name: _setting(value) for name, value in vars(rules).items()}
        digest = fingerprint(
            [fingerprint({"trial": list(trial[:2]), "options": trial[2]}) for trial in trials]
        )
        settings |= {"trials": f"{len(trials)} trials ({digest})", "metadata": to_json(metadata)[0]}
        self._settings = json.loads(json.dumps({"format": FORMAT, **settings}))

    def __enter__(self) -> "Folder":
        self._path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as on_error:
            busy = f"another evaluation is writing to {self._path}"
            on_error.enter_context(locked(self._path / ".lock", busy))
            self._claim()
            if self._rules.videos:
                self._videos.mkdir(exist_ok=True)
            on_error.callback(self._remove_unfinished_videos)
            self._on_exit = on_error.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._on_exit.close()

    def read(self) -> Iterator[tuple[int, Score, str | None]]:
        """Each stored trial's index, score and error."""
        for number, line in enumerate(self._lines(), 1):
            try:
                row = json.loads(line)
                if not 0 <= row["trial"] < len(self._trials):
                    raise ValueError("there is no such trial")
                total = np.full(self._rules.reward_shape or (), row["return"], float)[()]
                flags = bool(row["terminated"]), bool(row["success"])
                info = from_json(row["final_info"], json.loads(row["info_types"]))
                found = row["trial"], Score(total, row["length"] or 0, *flags, info), row["error"]
            except (ValueError, LookupError, TypeError) as error:
                raise ValueError(
                    f"line {number} of {self._results} is damaged ({error!r}). Delete that line, "
                    "and its trial runs again"
                ) from None
            yield found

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
        append_whole(self._results, json.dumps(row).encode() + b"\n")

    def remove(self, trials: set[int]) -> None:
        kept = (line for line in self._lines() if json.loads(line)["trial"] not in trials)
        replace_whole(self._results, b"".join(kept))
        for trial in trials if self._rules.videos else ():
            self.video_path(trial).unlink(missing_ok=True)

    def video_path(self, trial: int) -> Path:
        """The path of the trial's video.

        The trial's index makes the file's name unique, so the task's name in it may lose letters.
        """
        task, seed, _ = self._trials[trial]
        name = re.sub(r"[^\w-]", "_", str(task))[:_NAME_LETTERS]
        digits = len(str(len(self._trials) - 1))
        return self._videos / f"{trial:0{digits}}-{name}-seed{str(seed)[:20]}.mp4"

    def _lines(self) -> list[bytes]:
        data = self._results.read_bytes() if self._results.exists() else b""
        return [line for line in data.splitlines(keepends=True) if line.strip()]

    def _claim(self) -> None:
        """Checks that the stored settings are this evaluation's, and mends a broken last line.

        If the folder has no result yet, this evaluation's settings are stored instead.
        """
        path = self._path / "settings.json"
        stored = self._read_settings(path) if path.exists() else None
        if not (lines := self._lines()):
            replace_whole(path, json.dumps(self._settings, indent=1).encode() + b"\n")
            return
        if stored is None:
            raise ValueError(f"{self._results} has no settings.json beside it. Use another `out`")
        for name, value in stored.items():
            if _as_text(value) != _as_text(self._settings.get(name)):
                advice = f". If that is harmless, delete the entry from {path.name}"
                raise ValueError(
                    f"{self._path} holds another evaluation: its {name} setting is {value!r}, and "
                    f"this one's is {self._settings.get(name)!r}. Use another `out`"
                    + advice
                    * (name != "trials")
                )
        if not lines[-1].endswith(b"\n"):  # a kill, a full disk or an editor has cut the line short
            last = [lines[-1] + b"\n"] if _is_json(lines[-1]) else []
            replace_whole(self._results, b"".join(lines[:-1] + last))

    def _read_settings(self, path: Path) -> dict[str, Any]:
        stored = json.loads(data) if _is_json(data := path.read_bytes()) else None
        if not (isinstance(stored, dict) and "format" in stored and "trials" in stored):
            raise ValueError(f"{path} is not that of an evaluation. Use another `out`")
        if stored["format"] != FORMAT:
            raise ValueError(f"{path} has format {stored['format']}, which needs a newer shmvec")
        return stored

    def _remove_unfinished_videos(self) -> None:
        for path in self._videos.glob(f"*-seed*{UNFINISHED}"):
            path.unlink(missing_ok=True)


def _setting(value: Any) -> Any:
    return f"a function ({fingerprint(value)})" if callable(value) else to_json(value)[0]


def _as_text(value: Any) -> str:
    """The value as JSON. Settings are compared as text, since NaN is not equal to itself."""
    return json.dumps(value, sort_keys=True)


def _is_json(data: bytes) -> bool:
    with contextlib.suppress(ValueError):
        return json.loads(data) is not None
    return False
