"""Record rollouts as Parquet files."""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import numpy as np
from rich import filesize

from shmvec.cli import common
from shmvec.engine import Rows
from shmvec.errors import UsageError
from shmvec.fronts.conventions import policy_actions
from shmvec.fronts.vector import ShmVectorEnv
from shmvec.progress import progress_bar
from shmvec.system.endings import StopRequests

_RAY_FRAGMENT = 1000
_RAY_STOP_SECONDS = 0.01  # the caller need not wait: each Ray actor finishes its own step
_CUT_CLOSE_SECONDS = 10
_LAST_STEP_SECONDS = 5.0  # for the step under way to finish, once the job is told to stop


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_env_arguments(parser)
    count = common.positive(int)
    parser.add_argument("out", metavar="OUT", help="the folder to record into")
    amount = parser.add_mutually_exclusive_group(required=True)
    amount.add_argument("--steps", type=count, metavar="N")
    amount.add_argument("--episodes", type=count, metavar="N")
    parser.add_argument(
        "--policy",
        metavar="MODULE:CALLABLE",
        help="a function of (observations, rows), or of the observations; default: random actions",
    )
    parser.add_argument("--num-envs", type=count, default=16, help="default: 16")
    parser.add_argument(
        "--num-workers",
        type=common.num_workers,
        default=argparse.SUPPRESS,
        metavar="N",
        help="processes that share the envs: a number, auto for one per CPU, or none for one per "
        "env; default: none, but auto for the ids of Gymnasium, ALE and MiniGrid",
    )
    parser.add_argument("--layout", type=str.lower, choices=["steps", "episodes"], default="steps")
    parser.add_argument(
        "--compression", type=str.lower, choices=["lz4", "zstd", "none"], default="lz4"
    )
    parser.add_argument("--infos", nargs="+", metavar="KEY", help="the infos to store")
    parser.add_argument("--seed", type=common.seed)
    parser.add_argument(
        "--ray-actors",
        type=count,
        metavar="N",
        help="record on N Ray actors of --num-envs envs each",
    )


def run(arguments: argparse.Namespace, out: IO[str]) -> int:
    target = common.find_env(arguments.env, arguments.env_kwargs)
    target.num_workers = getattr(arguments, "num_workers", target.num_workers)
    policy = arguments.policy and common.find_policy(arguments.policy)
    if arguments.ray_actors and arguments.episodes:
        raise UsageError("--ray-actors works with --steps, not --episodes")
    options = {"layout": arguments.layout, "compression": arguments.compression}
    options |= {"infos": arguments.infos, "metadata": {"policy": arguments.policy or "random"}}
    start = time.monotonic()
    with progress_bar("recording", arguments.steps or arguments.episodes) as report:
        record = _record_on_ray if arguments.ray_actors else _record_here
        try:
            summary, code = record(target, policy, arguments, options, report)
        except Exception as error:
            cause = getattr(error, "cause", error)  # Ray wraps an actor's exception
            raise common.explained(cause, f"record {target.name}") from None
    print(f"Recorded {summary} in {time.monotonic() - start:.1f} s", file=out)
    return code


def _record_here(
    target: common.Target, policy: Any, arguments: Any, options: Any, report: Callable[[int], None]
) -> tuple[str, int]:
    """Returns a summary and the exit code."""
    from shmvec.recording.recorder import LimitedRecorder

    n = min(arguments.num_envs, arguments.episodes or arguments.steps)
    with (
        ShmVectorEnv([target.make] * n, num_workers=target.num_workers) as envs,
        StopRequests() as stop,
        LimitedRecorder(envs, arguments.out, **options) as recorder,
        # A step that has been given up must not get all of `close_timeout` on top.
        stop.enforced_after(_LAST_STEP_SECONDS, lambda: recorder.close(timeout=_CUT_CLOSE_SECONDS)),
    ):
        if arguments.steps:
            recorder.steps_left = arguments.steps
        else:
            # Each env gets a quota, since the first episodes to end would be the short ones.
            recorder.episodes_left = (arguments.episodes + np.arange(n)) // n
        envs.action_space.seed(arguments.seed)
        observations, infos = (None, {}) if stop.requested else recorder.reset(seed=arguments.seed)
        steps, episodes, ended = np.zeros(n, int), np.arange(n), np.zeros(n, bool)
        while not stop.requested and recorder.steps_left and recorder.episodes_left.any():
            if policy:
                rows = Rows(np.arange(n), steps.copy(), steps == 0, episodes.copy(), infos)
                actions = policy_actions(policy(observations, rows))
            else:
                actions = envs.action_space.sample()
            observations, _, terminated, truncated, infos = recorder.step(actions)
            steps, episodes = np.where(ended, 0, steps + 1), episodes + n * ended
            ended = terminated | truncated
            report(recorder.steps if arguments.steps else recorder.episodes)
    files = list(recorder.run_path.glob("*.parquet"))
    size = filesize.decimal(sum(file.stat().st_size for file in files))
    counts = f"{recorder.steps} steps and {recorder.episodes} whole episodes"
    summary = f"{counts} to {recorder.run_path} ({len(files)} file(s), {size})"
    return summary, stop.exit_code


def _record_on_ray(
    target: common.Target, policy: Any, arguments: Any, options: Any, report: Callable[[int], None]
) -> tuple[str, int]:
    from shmvec.integrations.ray import collect

    steps = 0
    fragments = collect(
        target.make,
        partial(copy.copy, policy) if policy else None,
        num_actors=arguments.ray_actors,
        envs_per_actor=arguments.num_envs,
        fragment_length=_RAY_FRAGMENT,
        total_steps=arguments.steps,
        seed=arguments.seed,
        vector_kwargs={"num_workers": target.num_workers},
        record_to=arguments.out,
        record_options=options,
    )
    # StopRequests must come after collect(), since Ray installs a signal handler of its own when it
    # starts.
    with StopRequests() as stop, fragments, stop.enforced_after(_RAY_STOP_SECONDS):
        for fragment in fragments:
            report(steps := steps + fragment.steps)
    summary = f"{steps} steps on {arguments.ray_actors} actors to {arguments.out}"
    return "at least " * bool(stop.requested) + summary, stop.exit_code
