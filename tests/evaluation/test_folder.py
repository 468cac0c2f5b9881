"""`out` keeps each finished trial, resumes, and refuses another evaluation."""

import dataclasses
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas
import pytest
from suites_of_tasks import (
    TRIALS,
    camera,
    check_equal,
    diary,
    in_chunks,
    suite,
    tasks,
    toward,
    write_down,
)
from support import assert_same, eventually, run_script, start_script

import shmvec
from shmvec import Trial
from shmvec.evaluation.checksums import Checksummer
from shmvec.evaluation.tagged import from_json, to_json


def unbuildable(event, env):
    raise KeyError("no env")


def test_pandas_reads_it_and_a_second_call_without_a_check_builds_no_env(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    result = suite(out="~/a/b")
    frame = pandas.read_json(tmp_path / "a/b/trials.jsonl", lines=True, precise_float=True)
    frame = frame.sort_values("trial")
    assert frame.groupby("task").success.mean().to_dict() == result.success_rates
    assert frame["return"].tolist() == result.returns.tolist()
    assert frame.length.tolist() == result.lengths.tolist()
    check_equal(suite(tasks(unbuildable), out=tmp_path / "a/b", num_envs=7, check_resume=False))


@pytest.mark.parametrize("killed", [True, pytest.param(False, marks=pytest.mark.posix("SIGINT"))])
def test_it_resumes_after_a_kill(killed, tmp_path):
    source = """
        import time
        from suites_of_tasks import *
        del __file__  # so that spawned workers do not run this script again
        def on(event, env):
            time.sleep(60 * (event == "step" and env.seed == 2))
        suite(tasks(on), in_chunks(4), chunk=4, observe=camera, videos="all", out=sys.argv[1],
              success=lambda env: env.is_near(), close_timeout=1)
    """
    file = (out := tmp_path / "out") / "trials.jsonl"
    options = {"chunk": 4, "observe": camera, "videos": "all", "out": out, "check_seeds": False}
    named = tasks(partial(write_down, tmp_path / "diary"))
    run = partial(suite, named, in_chunks(4), success=lambda env: env.is_near(), **options)
    with start_script(tmp_path, source, out) as process:
        eventually(lambda: file.exists() and len(file.read_text().splitlines()) == 6, 40)
        with pytest.raises(OSError, match="another evaluation is writing"):
            run()
        process.kill() if killed else process.send_signal(signal.SIGINT)
        process.wait()
        check_equal(result := run(), chunk=4)
    assert len(diary(tmp_path / "diary", "reset")) == len(TRIALS) - 6 + 2 * 3
    assert sorted((out / "videos").iterdir()) == list(result.videos.values())
    assert len(result.videos) == len(file.read_text().splitlines()) == len(TRIALS)


@pytest.mark.parametrize("cut", [1, 20])
def test_a_line_that_was_cut_short(cut, tmp_path):
    suite(out=tmp_path)
    lines = (file := tmp_path / "trials.jsonl").read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join(lines[:5])[:-cut])
    check_equal(suite(out=tmp_path))
    assert sorted(file.read_bytes().splitlines(keepends=True)) == sorted(lines)
    file.write_bytes(lines[0][:-20] + b"\n" + lines[1])
    with pytest.raises(ValueError, match=r"line 1 of .*trials.jsonl is damaged"):
        suite(out=tmp_path)


@pytest.mark.posix("limit on file size")
def test_a_full_disk_is_named_and_leaves_whole_lines(tmp_path):
    import resource

    def policy(observations, rows):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        return in_chunks(4)(observations)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError, match=r"trials\.jsonl"):
            suite(policy=policy, chunk=4, out=tmp_path, on_error="record")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(map(json.loads, (tmp_path / "trials.jsonl").read_text().splitlines()))
    check_equal(suite(policy=in_chunks(4), chunk=4, out=tmp_path), chunk=4)


def near(limit):
    return lambda env: abs(env.gap).max() < limit


@pytest.mark.parametrize(
    "change",
    [
        {"trials": TRIALS[:-1]},
        {"trials": TRIALS[::-1]},
        {"trials": [*TRIALS[:-2], Trial("stuck", 7, {"gap": [0.1, 0.1]}), TRIALS[0]]},
        {"max_steps": 9},
        {"success": "success"},
        {"success": None},
        {"chunk": 2},
        {"observe": camera},
        {"videos": "all"},
        {"metadata": {"checkpoint": 2}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_evaluation_is_refused(change, tmp_path):
    options = {"out": tmp_path, "success": near(0.2), "metadata": {"checkpoint": 1}}
    suite(max_steps=3, **options)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"its {next(iter(change))} setting"):
        suite(**{"max_steps": 3, **options, **change})
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_second_thread_is_refused_and_leaves_the_lock_in_place(tmp_path):
    source = """
        import pytest
        from suites_of_tasks import suite
        with pytest.raises(OSError, match="another evaluation is writing"):
            suite(out=sys.argv[1])
    """

    def policy(observations, rows):
        while others:
            with ThreadPoolExecutor() as pool, pytest.raises(OSError, match="another evaluation"):
                pool.submit(suite, out=others.pop()).result()
            run_script(tmp_path, source, out)
        return toward(observations)

    others = [(out := tmp_path / "out") / ".." / "out"]
    check_equal(suite(policy=policy, out=out))
    assert len((out / "trials.jsonl").read_text().splitlines()) == len(TRIALS) and not others


def test_a_folder_without_results_takes_any_settings_and_foreign_files_stay(tmp_path):
    with pytest.raises(KeyError):
        suite(tasks(unbuildable), out=tmp_path, max_steps=1)
    check_equal(suite(out=tmp_path))
    (tmp_path / "settings.json").unlink()
    with pytest.raises(ValueError, match=r"no settings\.json"):
        suite(out=tmp_path)
    (tmp_path / "trials.jsonl").unlink()
    (tmp_path / "settings.json").write_text('{"theme": "dark"}')
    with pytest.raises(ValueError, match="not that of an evaluation"):
        suite(out=tmp_path)


def test_recorded_errors_stay_until_a_call_that_would_raise_them(tmp_path):
    broken = tasks() | {"push": tasks(unbuildable)["push"]}
    suite(broken, out=tmp_path, on_error="record")
    errors = suite(out=tmp_path, on_error="record").errors
    assert list(errors) == [1, 4, 7, 10] and type(errors[1]) is shmvec.EnvError
    assert str(errors[1]) == "KeyError: 'no env'"
    assert (tmp_path / "trials.jsonl").read_text().count('"return": null, "length": null') == 4
    check_equal(suite(out=tmp_path))
    assert len(pandas.read_json(tmp_path / "trials.jsonl", lines=True)) == len(TRIALS)


def test_infos_come_back_with_their_types():
    info = {
        "numbers": [1, 2.5, float("inf"), True, None, 2**70, np.float16(0.1), np.bool_(True)],
        "arrays": (np.zeros((0, 3), np.int8), np.array(3.0), np.array([[np.nan]], ">f4")),
        "nested": {3: {"a": np.str_("é\ud800")}, (1, 2): [], "": ()},
    }
    assert_same(from_json(*json.loads(json.dumps(to_json(info)))), info)
    assert from_json(*to_json({"range": range(3)})) == {"range": "range(0, 3)"}


@dataclasses.dataclass
class Scene:
    parts: object


def test_checksums_go_by_value():
    (loop := []).extend([loop, loop, loop])
    grid = np.arange(6).reshape(2, 3)
    groups = [
        [grid, np.asfortranarray(grid), grid.astype(np.float32), grid.tolist()],
        [grid.T],
        [{"a": 1, "b": "x"}, {"b": np.str_("x"), "a": np.float32(1)}],
        [Scene({"b", "a"}), Scene({"a", "b"})],
        [Scene({"a"})],
        [Scene(threading.Lock()), Scene(threading.Lock())],
        [np.array([2**60, 1]), [2**60, 1]],
        [np.array([2**60 + 1, 1])],
        [partial(near, 1), partial(near, 1)],
        [partial(near, 2)],
        [[1, "1"]],
        [["1", 1]],
        [Scene(loop)],
    ]
    prints = [set(map(Checksummer(), group)) for group in groups]
    assert all(len(each) == 1 for each in prints) and len(set().union(*prints)) == len(groups)
