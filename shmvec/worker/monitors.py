"""Stops a Stable-Baselines3 Monitor from overwriting its file when its factory runs again."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def monitor_files_kept(again: bool, second: bool) -> Iterator[None]:
    """Changes how a Monitor that is made in this block opens its file.

    If the env is being built `again`, its Monitor appends to the file and does not start it anew.
    If the env is the `second` of its row under `reset_ahead`, its Monitor gets a file of its own,
    whose name ends in "ahead.monitor.csv".
    """
    module: Any = sys.modules.get("stable_baselines3.common.monitor")
    if module is None or not (again or second):
        yield
        return
    plain = module.ResultsWriter

    class Continuing(plain):  # type: ignore[misc, valid-type]
        def __init__(self, filename: str, header: dict[str, Any], **options: Any) -> None:
            if second:
                stem = os.path.join(filename, "") if os.path.isdir(filename) else f"{filename}."
                filename = stem.removesuffix("monitor.csv.") + "ahead.monitor.csv"
            continued = options | {"override_existing": False}
            super().__init__(filename, header, **continued if again else options)
            # A row's time must count from the start time in the file's header, which an earlier
            # Monitor may have written.
            self._offset = 0.0
            try:
                with open(self.file_handler.name, encoding="utf-8") as file:
                    self._offset = header["t_start"] - json.loads(file.readline()[1:])["t_start"]
            except ValueError:  # the file is new and empty, as when its name has the time in it
                self.close()
                super().__init__(filename, header, **options)

        def write_row(self, epinfo: dict[str, Any]) -> None:
            super().write_row(epinfo | {"t": round(epinfo["t"] + self._offset, 6)})

    try:
        module.ResultsWriter = Continuing
        yield
    finally:
        module.ResultsWriter = plain
