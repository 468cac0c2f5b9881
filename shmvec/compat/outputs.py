"""Keeps envs from overwriting the files of each other's `Monitor` and `RecordVideo`.

Those wrappers expect their factory to run once. But it runs again after a restart, for a spare, and
for each env of an evaluation. So a file that was begun after the time `since` is not started anew.
"""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from gymnasium.wrappers import RecordVideo

from shmvec.system.imports import on_import
from shmvec.system.paths import exclusively

_MOST_LAYERS = 64


@contextlib.contextmanager
def monitors_sharing(since: float) -> Iterator[None]:
    """A Monitor of Stable-Baselines3 that is made in this block adds to a file that is in use."""

    def replace_writer(module: ModuleType) -> None:
        undo.callback(setattr, module, "ResultsWriter", plain := module.ResultsWriter)
        vars(module)["ResultsWriter"] = _sharing_writer(plain, since)

    with (
        contextlib.ExitStack() as undo,
        on_import("stable_baselines3.common.monitor", replace_writer),
    ):
        yield


def _sharing_writer(plain: Any, since: float) -> type:
    class SharingWriter(plain):
        def __init__(
            self, filename: str = "", header: Any = None, *rest: Any, **options: Any
        ) -> None:
            self._offset = 0.0  # a row's time counts from the start time in the file's header
            if "t_start" not in (header or {}):  # the writer is not a Monitor's
                return super().__init__(filename, header, *rest, **options)
            super().__init__(filename, header, *rest, **options | {"override_existing": False})
            file = self.file_handler
            with open(file.name, "rb") as reader, exclusively(file):
                first_line = reader.readline()
                start = _start_time(first_line)
                if not first_line or (start < since and options.get("override_existing", True)):
                    file.truncate(0)
                    file.write(f"#{json.dumps(header)}\n")
                    self.logger.writeheader()
                    file.flush()
                elif start >= 0:
                    self._offset = header["t_start"] - start

        def write_row(self, epinfo: dict[str, Any]) -> None:
            with exclusively(self.file_handler):
                super().write_row(epinfo | {"t": round(epinfo["t"] + self._offset, 6)})

    return SharingWriter


def _start_time(first_line: bytes) -> float:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        return float(json.loads(first_line[1:])["t_start"])
    return -1


def keep_videos_apart(env: Any, since: float) -> None:
    """Has each RecordVideo around `env` add a number to a video's name, if that name is taken."""
    for layer in layers_of(env):
        if isinstance(layer, RecordVideo):
            vars(layer)["stop_recording"] = partial(_save_video, layer, since)


def layers_of(env: Any) -> Iterator[Any]:
    """Yields the env, and then each env that it wraps."""
    for _ in range(_MOST_LAYERS):
        yield env
        if (env := getattr(env, "env", None)) is None:
            return


def _save_video(recorder: Any, since: float) -> None:
    wanted = recorder._video_name
    for number in itertools.count(1) if recorder.recorded_frames else ():
        recorder._video_name = wanted if number == 1 else f"{wanted}-{number}"
        if _take_name(os.path.join(recorder.video_folder, f"{recorder._video_name}.mp4"), since):
            break
    type(recorder).stop_recording(recorder)


def _take_name(path: str, since: float) -> bool:
    """Makes the file this process's, unless it has been written after the time `since`."""
    with contextlib.suppress(FileExistsError), open(path, "xb"):
        return True
    # Either error can mean that a copy of a snapshot is taking the name just now.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if os.stat(path).st_mtime < since:
            with open(path, "r+b", buffering=0) as file, exclusively(file):
                return os.stat(path).st_mtime < since and bool(file.write(b"\0"))
    return False
