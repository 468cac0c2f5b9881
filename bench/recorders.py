"""The cost of recording. Run it through compare.py."""

import os
import resource
import tempfile
import time
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from subjects import VECTOR_ENVS
from suites import ENVS, Options, Results
from workloads import WORKLOADS

from shmvec.diagnostics.timing import Subject, compare, repeating, stepping

# The writer works in the background, so a window must be long enough to include its backlog.
_WINDOW = 2.0


def recording(options: Options) -> Results:
    """Env steps per second, each run including the close() that writes what is left."""
    results: Results = {}
    for key in options.workloads(["cheetah", "pong", "cartpole"]):
        row = results[key] = {}
        with closing(VECTOR_ENVS["auto"]([WORKLOADS[key].make] * ENVS)) as envs:
            plain = stepping(envs)
            subjects = {"unrecorded": lambda _, plain=plain: plain(_WINDOW)}
            subjects |= {name: recorded(envs, name, row) for name in ("steps", "episodes")}
            if key == "cartpole":
                subjects["Minari"] = collected(WORKLOADS[key].make)
            row |= compare(subjects, (options.windows + 1) * _WINDOW * len(subjects))
            row["peak MiB so far"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return results


def recording_many(options: Options) -> Results:
    """Nanoseconds for each transition of 16 floats, in one process, close() included."""
    results: Results = {}
    for count in (16, 4096):
        with closing(VECTOR_ENVS["in_process"]([WORKLOADS["floats"].make] * count)) as envs:
            subjects = {name: recorded(envs, name, {}) for name in ("steps", "episodes")}
            subjects["unrecorded"] = stepping(envs)
            rates = compare(subjects, (options.windows + 1) * _WINDOW * len(subjects))
        results[f"{count} envs"] = {name: 1e9 / rate for name, rate in rates.items()}
    return results


def recording_day(options: Options) -> Results:
    """A day's files of 16 envs that take a step a second, and the milliseconds to read them."""
    from shmvec.recording import Dataset, Recorder, writer

    results: Results = {}
    for layout in ("steps", "episodes"):
        envs = VECTOR_ENVS["in_process"]([WORKLOADS["floats"].make] * ENVS)
        with tempfile.TemporaryDirectory() as folder:
            with Recorder(envs, folder, layout) as recorder:
                recorder.reset()
                saver = recorder._writer
                saver._files.save = lambda: None  # the next save would replace that file anyway
                for second in range(24 * 3600):
                    recorder.step(np.zeros(ENVS, int))
                    if second % writer.SAVE_SECONDS == 0:
                        saver._await(saver._ask("save"))
            start = time.perf_counter()
            len(dataset := Dataset(folder))
            opened = time.perf_counter()
            steps = sum(map(len, dataset))
            results[layout] = {
                "files": dataset.runs[0]["parts"],
                "steps": steps,
                "open and count": 1e3 * (opened - start),
                "read all": 1e3 * (time.perf_counter() - opened),
            }
    return results


def recorded(envs: Any, layout: str, row: dict[str, float]) -> Subject:
    from shmvec.recording import Recorder

    def run(_: float) -> float:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "an observation has")
            recorder = Recorder(envs, folder, layout)
            subject = stepping(recorder)
            start = time.perf_counter()
            steps = subject(_WINDOW) * (time.perf_counter() - start)
            recorder._writer.close()  # as close() does, but the envs stay open for the next window
            elapsed = time.perf_counter() - start
            size = sum(file.stat().st_size for file in Path(folder).rglob("*.parquet"))
        row[f"{layout}: bytes per step"] = size / steps
        return steps / elapsed

    return run


def collected(make: Any) -> Subject:
    """One env, since Minari's collector refuses vector envs."""
    import minari

    def run(_: float) -> float:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            os.environ["MINARI_DATASETS_PATH"] = folder
            with closing(minari.DataCollector(make())) as env:
                env.reset(seed=0)
                return repeating(
                    lambda: any(env.step(env.action_space.sample())[2:4]) and env.reset(), 1
                )(_WINDOW)

    return run
