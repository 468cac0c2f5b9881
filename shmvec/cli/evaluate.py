"""Evaluate a policy on one env or several, and print a table by task."""

import argparse
from typing import IO

from shmvec.cli import common
from shmvec.errors import UsageError, one_line
from shmvec.evaluation import Trial, evaluate_suite

_PASSED_ON = (
    *("num_envs", "max_steps", "chunk", "out", "videos", "on_error", "check_seeds"),
    *("check_resume", "max_restarts", "step_timeout", "reset_timeout", "context"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser, nargs="+")
    add, count, seconds = parser.add_argument, common.positive(int), common.positive(float)
    add(
        "--policy",
        required=True,
        metavar="MODULE:NAME",
        help="a function of a batch of observations, or of (observations, rows). Trial i of the "
        "rows belongs to env id number i // N",
    )
    add("--episodes", required=True, type=count, metavar="N", help="for each env id")
    add("--seed", type=common.seed, default=0, help="that of the first episode; default: 0")
    add("--num-envs", type=count, default=16, metavar="N", help="default: 16")
    add("--max-steps", type=count, metavar="N")
    add("--success", metavar="KEY", help="a key of the info, or module:function of the env")
    add("--chunk", type=count, metavar="K", help="the policy gives K actions for each row")
    add("--observe", metavar="MODULE:NAME", help="makes the observation from (env, observation)")
    add("--out", metavar="FOLDER", help="keeps each episode's result; the same command resumes")
    add("--videos", type=str.lower, choices=["failures", "all"], help="needs --out")
    add("--on-error", type=str.lower, choices=["raise", "record"], default="raise")
    add("--max-restarts", type=int, default=0, metavar="N", help="for each episode")
    add("--step-timeout", type=seconds, metavar="SECONDS")
    add("--reset-timeout", type=seconds, metavar="SECONDS")
    add("--context", type=str.lower, choices=["fork", "forkserver", "spawn"])
    add("--no-check-seeds", dest="check_seeds", action="store_false")
    add(
        "--no-check-resume",
        dest="check_resume",
        action="store_false",
        help="count the results in --out without replaying some of them",
    )


def run(arguments: argparse.Namespace, out: IO[str]) -> int:
    """Returns the exit code, which is 1 if an episode has ended in an error that was recorded."""
    if arguments.videos and not arguments.out:
        raise UsageError("--videos needs --out")
    if arguments.videos == "failures" and not arguments.success:
        raise UsageError("--videos failures needs --success")
    targets = [_find(name, arguments) for name in arguments.env]
    if len(tasks := {target.name: target.make for target in targets}) < len(targets):
        raise UsageError("an env is named twice")
    success = arguments.success
    if success and ":" in success:
        success = common.find_callable(success)
    seeds = range(arguments.seed, arguments.seed + arguments.episodes)
    try:
        result = evaluate_suite(
            tasks,
            common.find_policy(arguments.policy),
            (Trial(task, seed) for task in tasks for seed in seeds),
            success=success,
            observe=arguments.observe and common.find_callable(arguments.observe),
            metadata={"policy": arguments.policy, "env_kwargs": targets[0].kwargs},
            **{name: getattr(arguments, name) for name in _PASSED_ON},
        )
    except Exception as error:
        place = [note for note in getattr(error, "__notes__", []) if note.startswith("in trial")]
        raise common.explained(
            error, " ".join(["go on", *place]) if place else "evaluate"
        ) from None
    print(result, file=out)
    for trial, failure in result.errors.items():
        episode = f"{result.tasks[trial]}, seed {result.seeds[trial]}"
        print(f"{episode}: {one_line(failure)}", file=out)
    return int(bool(result.errors))


def _find(name: str, arguments: argparse.Namespace) -> common.Target:
    """Finds the env, and gives it a render mode for --videos. A factory has to set its own."""
    target = common.find_env(name, arguments.env_kwargs)
    if arguments.videos and target.env_id:
        return common.find_env(name, [{"render_mode": "rgb_array"}, *arguments.env_kwargs])
    return target
