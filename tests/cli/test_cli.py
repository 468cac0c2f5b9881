import argparse
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from support import assert_same

import shmvec
from shmvec.cli import main
from shmvec.cli.keywords import as_arguments, keywords
from shmvec.diagnostics import bench, check, independence, layers


def shmvec_command(*arguments):
    command = [sys.executable, "-m", "shmvec", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])


def test_bench_ends_with_a_call_that_works():
    out = shmvec_command("bench", "CartPole-v1", "--seconds", 1, "--num-envs", 3).stdout
    assert "AsyncVectorEnv" in out and "caller_steps" in out
    with closing(eval(out.splitlines()[-1], {"shmvec": shmvec})) as envs:
        assert envs.reset()[0].shape == (3, 4)


def test_bench_of_a_factory_as_json():
    result = shmvec_command("bench", "envs:noisy", "--seconds", 1, "--num-envs", 2, "--json")
    report = json.loads(result.stdout)
    assert len(rows := report["results"]) == 6 and rows[2]["steps_per_second"] > 0
    assert all(row["steps_per_second"] or "no time for it" in row["error"] for row in rows)
    assert report["fastest"].startswith("shmvec.ShmVectorEnv([envs.noisy] * 2")


@pytest.mark.slow
def test_bench_forks_nothing_from_a_process_that_has_built_the_env():
    result = shmvec_command("bench", "envs:renderer", "--num-envs", 2, "--json")
    assert [row["error"] for row in json.loads(result.stdout)["results"]] == [None] * 6


def bench_report(capsys, *arguments):
    assert main(["bench", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("name", "rows"), [("worlds:VectorOnly-v0", 2), ("CartPole-v1", 8)])
def test_bench_tries_a_vector_entry_point(name, rows, capsys):
    report = bench_report(capsys, name, "--num-envs", 2, "--seconds", rows / 2)
    assert len(report["results"]) == rows
    batched = [row for row in report["results"] if "vector_entry_point" in row["name"]]
    assert len(batched) == 2
    assert all(row["steps_per_second"] or "no time for it" in row["error"] for row in batched)
    with closing(eval(report["fastest"], {"shmvec": shmvec})) as envs:
        assert len(envs.reset()[0]) == 2


def test_bench_finds_the_slow_wrapper_and_names_the_compiled_ones(capsys):
    report = bench_report(capsys, "envs:layered", "--seconds", 2, "--num-envs", 2)
    assert {layer["name"]: layer["compiled"] for layer in report["layers"][:5]} == {
        "TransformObservation": "shmvec.wrappers.ClipObservation",
        "TransformReward": None,
        "NormalizeReward": "shmvec.wrappers.NormalizeReward",
        "NormalizeObservation": None,  # it is the compiled one
        "Sampler": None,
    }
    assert max(report["layers"], key=lambda layer: layer["microseconds"]) is report["layers"][1]


@pytest.mark.slow
def test_bench_counts_slow_resets(capsys):
    report = bench_report(capsys, "envs:SlowReset", "--seconds", 4, "--num-envs", 2)
    slowest = max(report["layers"], key=lambda layer: layer["microseconds"])
    assert slowest["name"] == "reset, once in 50 steps"
    rates = [row["steps_per_second"] for row in report["results"] if not row["error"]]
    assert rates and max(rates) < 2 * 51 / 0.1  # sleeping takes no less on a fast machine


@pytest.mark.parametrize(
    ("function", "suggested"),
    [
        (lambda x: np.clip(x, -1, 1), True),
        (lambda x: x.clip(min=-1), True),
        (lambda x: np.clip(x / 8, -1, 1), False),
        (lambda x: -np.clip(x, -1, 1), False),
        (lambda x: np.clip(x[::-1], -1, 1), False),
        (np.tanh, False),
    ],
)
def test_bench_suggests_a_clip_only_for_a_plain_one(function, suggested):
    env = gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), function, None)
    assert bool(layers.profile(lambda: env, 0.01).layers[0].compiled) == suggested


@pytest.mark.slow
def test_bench_leaves_out_what_it_has_no_time_for(capsys):
    options = "--env-kwargs", "start=0.4", "--seconds", 3, "--num-envs", 8
    results = {
        row["name"]: row for row in bench_report(capsys, "envs:layered", *options)["results"]
    }
    assert "no time for it; --seconds" in results["SyncVectorEnv"]["error"]
    assert results['shmvec num_workers="auto"']["steps_per_second"] > 0


@pytest.mark.linux("sched_getaffinity")
def test_bench_warns_on_a_busy_machine(capsys):
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
            spinner = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(spinner.kill)
            spinner.stdout.readline()
        report = bench_report(capsys, "CartPole-v1", "--seconds", 1, "--num-envs", 2)
    assert "too busy" in report["warning"]


def test_env_kwargs_reach_the_env_and_the_call(capsys):
    options = "FrozenLake-v1", "--env-kwargs", "map_name=8x8"
    call = bench_report(capsys, *options, "--seconds", 1, "--num-envs", 2)["fastest"]
    with closing(eval(call, {"shmvec": shmvec})) as envs:
        assert envs.single_observation_space.n == 64


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a": true, "b": [1, null]}', {"a": True, "b": [1, None]}),
        ("{'a': True, 'b': (1, 2)}", {"a": True, "b": (1, 2)}),
        ("a=FALSE, b=-1.5e3,c=ram,d='1'", {"a": False, "b": -1500.0, "c": "ram", "d": "1"}),
        ("path=~/maps/a b.xml", {"path": "~/maps/a b.xml"}),
        ("map_name=8x8,is_slippery=False", {"map_name": "8x8", "is_slippery": False}),
        ("low=-inf, high=[Inf, 1],", {"low": -np.inf, "high": [np.inf, 1]}),
        ("lambda=0.9,from=a/b.xml", {"lambda": 0.9, "from": "a/b.xml"}),
        ("a='x,b=1',c={'d': [1, 2]},e=None", {"a": "x,b=1", "c": {"d": [1, 2]}, "e": None}),
        ("{'a': -inf, 'b': true}", {"a": -np.inf, "b": True}),
        ("a=1#2,b=,c=v-1", {"a": "1#2", "b": "", "c": "v-1"}),
        ("a=1,a=2", None),
        ("a=1 b=2", None),
        ("a=[1", None),
        ("[1]", None),
        ("{1: 2}", None),
        ("a=print(1)", None),
    ],
)
def test_env_kwargs_as_people_write_them(text, expected):
    if expected is None:
        with pytest.raises(argparse.ArgumentTypeError):
            keywords(text)
    else:
        assert_same(keywords(text), expected)
        assert_same(eval(f"dict({', '.join(as_arguments(expected))})"), expected)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench CartPol-v1", "Did you mean: `CartPole`"),
        ("bench no_such_module:make", "cannot import no_such_module"),
        ("bench envs:Typo", "Nor has envs a function Typo"),
        ("bench envs:Sampler", "missing 1 required positional argument"),
        ("check envs:Sampler", "missing 1 required positional argument"),
        ("check CartPole-v1 --env-kwargs foo=1", "unexpected keyword argument 'foo'"),
        ("check worlds:Uninstalled-v0", "Box2D is not installed"),
        ("bench worlds:Uninstalled-v0", "Box2D is not installed"),
        ("record worlds:VectorOnly-v0 OUT --steps 1", "shmvec.make_vec"),
        ("record CartPole-v1 OUT --steps 1 --seed -1", "a seed is an integer from 0 up"),
        ("record CartPole-v1 OUT --steps 1 --num-workers many", "not auto, none or an integer"),
    ],
)
@pytest.mark.slow(keep=4)
def test_mistakes_get_one_line(command, message, tmp_path):
    result = shmvec_command(*(tmp_path if word == "OUT" else word for word in command.split()))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and message in line and not result.stdout


@pytest.mark.parametrize("name", ["Tenant", "Emulator", "Clocked", "Exclusive", "Dicey"])
@pytest.mark.slow(keep=1)
def test_bench_recommends_no_setting_that_changes_the_results(name, capsys, monkeypatch):
    monkeypatch.setattr(independence, "_LEAST_TIMEOUT", 0.5)
    report = bench_report(capsys, f"worlds:{name}", "--seconds", 2, "--num-envs", 3)
    assert "needs a process of its own" in report["sharing"]
    assert report["fastest"].endswith("* 3, num_workers=None)")
    timed = {row["name"] for row in report["results"] if row["steps_per_second"]}
    assert "shmvec num_workers=None" in timed and timed <= {"shmvec num_workers=None", bench.ASYNC}


@pytest.mark.parametrize(("name", "ends"), [("worlds:Walk", True), ("envs:Steady", False)])
@pytest.mark.slow
def test_bench_says_how_much_it_has_compared(name, ends, capsys):
    verdict = bench_report(capsys, name, "--seconds", 2, "--num-envs", 2)["sharing"]
    assert re.match(r"In \d+ steps", verdict) and ("No episode ended" not in verdict) == ends


def test_bench_compares_each_setting(capsys):
    report = bench_report(capsys, "worlds:Third", "--num-envs", 3, "--seconds", 4)
    errors = {row["name"]: row["error"] for row in report["results"]}
    assert "differs at step 0" in errors["shmvec num_workers=0"]
    assert "num_workers=0" not in report["fastest"]


def test_bench_recommends_no_sharing_where_it_cannot_compare(capsys):
    report = bench_report(capsys, "worlds:Fickle", "--seconds", 1, "--num-envs", 2)
    assert "two runs with the same seeds" in report["sharing"]
    assert report["fastest"].endswith("num_workers=None)")


@pytest.mark.parametrize(
    ("name", "code", "messages"),
    [
        ("CartPole-v1", 0, ["float32", "(4,)", "16", "none was truncated", "is fit to vectorise."]),
        ("envs:Hashed", 1, ["reward differs at step 1", "hash order"]),
        ("envs:chatty", 0, ["info['a']['tags'] needs pickling", "no episode ended", "as far as"]),
        ("envs:out_of_bounds", 1, ["observation['[red]'] is outside", "[0] is 2.0", "Widen"]),
        ("envs:misshapen", 1, ["has shape (2,), expected (1,)"]),
        ("envs:Unseeded", 1, ["observation differs at step 0", "unseeded randomness"]),
        ("envs:Communal", 1, ["reward differs at step 1", "share a process", "ignores its seed"]),
        ("worlds:Tenant", 0, ["observation differs", "of its own", "with a process for each env"]),
        ("worlds:Emulator", 0, ["only one emulator", "of its own", "with a process for each env"]),
        ("worlds:Clocked", 0, ["took more than", "of its own", "with a process for each env"]),
        ("worlds:Exclusive", 0, ["building it took more", "with a process for each env"]),
        ("worlds:Deaf", 1, ["ignores its seed"]),
        ("worlds:normalised", 0, ["note: observation differs", "evaluate() refuses it"]),
        ("envs:raising", 1, ["KeyError", "envs.py"]),
        ("envs:hanging", 1, ["reset() took more than 1 s"]),
    ],
)
@pytest.mark.slow(keep=3)
def test_check(name, code, messages, capsys, monkeypatch):
    monkeypatch.setattr(check, "_MOST_HASH_SEEDS", 1)
    assert main(["check", name, "--timeout", "1"]) == code
    out = capsys.readouterr().out
    assert all(message in out for message in messages), out


def test_check_goes_on_to_an_episodes_end_unless_told_how_far(capsys, monkeypatch):
    monkeypatch.setattr(check, "_SECONDS_PER_RUN", 50)
    monkeypatch.setattr(check, "_MOST_HASH_SEEDS", 0)
    command = ["check", "Pendulum-v1", "--env-kwargs", "max_episode_steps=400"]
    assert main(command) == 0
    assert "2 episodes ended in 401 steps" in capsys.readouterr().out
    assert main([*command, "--steps", "20"]) == 0
    assert "no episode ended in 20 steps" in capsys.readouterr().out


def test_check_does_not_blame_the_env_for_the_host(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert main(["check", "CartPole-v1", "--steps", "3"]) == 2
    out, err = capsys.readouterr()
    assert "FAULT" not in out and "on this host" in err and "working directory" in err


def registered(folder):
    """Notes how many envs are alive as this one is built, and needs to know its number."""

    class Registered(gymnasium.Wrapper):
        def step(self, action):
            assert folder or shmvec.env_index() == number
            return self.env.step(action)

        def close(self):
            if folder:
                mark.unlink(missing_ok=True)

    number = shmvec.env_index()
    if folder:
        (mark := Path(folder, f"alive-{os.urandom(8).hex()}")).touch()
        Path(folder, f"count-{len(list(Path(folder).glob('alive-*')))}").touch()
    return Registered(gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize("envs", [1, 4])
def test_bench_has_at_most_three_times_the_envs_and_closes_all(envs, tmp_path, capsys):
    arguments = ["--env-kwargs", json.dumps({"folder": str(tmp_path)}), "--num-envs", str(envs)]
    assert main(["bench", f"{__name__}:registered", *arguments, "--seconds", "3", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert all(row["steps_per_second"] or "no time" in row["error"] for row in results)
    counts = [int(file.name.removeprefix("count-")) for file in tmp_path.iterdir()]
    assert envs < max(counts) <= 3 * envs


@pytest.mark.slow
def test_check_takes_an_env_that_asks_for_its_number():
    assert main(["check", f"{__name__}:registered", "--env-kwargs", "folder=null"]) == 0
