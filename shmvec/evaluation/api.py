"""`evaluate` and `evaluate_suite`. Both check their arguments, and then start a `EvaluationRun`."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from gymnasium import Env

from shmvec.compat.building import Builder
from shmvec.engine import (
    Engine,
    Options,
    Pacer,
    Retries,
    Rows,
    Vacancies,
    check_count,
    check_workers_can_render,
    checked_shape,
)
from shmvec.evaluation.assignment import Assignment, Task
from shmvec.evaluation.folder import Folder
from shmvec.evaluation.ledger import Ledger
from shmvec.evaluation.player import Player, Rules
from shmvec.evaluation.request import Request
from shmvec.evaluation.results import Evaluation, SuiteEvaluation
from shmvec.evaluation.run import EvaluationRun
from shmvec.evaluation.traces import Trace
from shmvec.evaluation.trials import (
    Name,
    Trial,
    checked_tasks,
    checked_trials,
    trials_of_seeds,
)
from shmvec.evaluation.video import encoder_library
from shmvec.fronts import conventions
from shmvec.progress import progress_bar


def evaluate(
    env_fn: Callable[[], Env],
    policy: Callable[..., Any],
    seeds: Iterable[int],
    *,
    num_envs: int = 16,
    max_steps: int | None = None,
    recurrent: bool = False,
    check_seeds: bool = True,
    **options: Any,
) -> Evaluation:
    """Runs exactly one episode from each seed, and hands the next seed to whichever env is free.

    With a deterministic policy, the results equal those of a plain loop, though a network may round
    differently for another batch size. Each call of the policy waits for all envs, so a seeded
    stochastic policy repeats with the same `num_envs`. Where resets are slow, `evaluate_suite` is
    faster. On a terminal there is a progress bar.

    Before each episode, its seed also seeds the global `np.random`, `random` and an imported torch
    in the env's worker. So an env that draws from those repeats too, as long as it has its own
    process. Your own process's generators are left alone.

    Args:
        env_fn: Makes an env.
        policy: Is called as `policy(observations, rows)`, and returns an action for each row, as
            arrays or tensors. The batch's size varies. It only gets the `Rows` if its second
            parameter is required, or if it has one named `rows`.
        seeds: Up to a million integers from 0 up, one for each episode.
        num_envs: How many episodes may run at once.
        max_steps: Where to cut an episode that has not ended. Without it, a warning names the first
            episode that lasts for 45 s.
        recurrent: Calls `policy(observations, rows.env_ids, rows.starts)` instead.
        check_seeds: Whether to check that an episode depends on its seed alone. Every new env is
            reset with the first seed, and one of them twice. Later, a used env repeats up to 1,000
            actions of that first episode, unseen by the policy but not by wrappers such as
            `RecordVideo`. An env that starts the same way for every seed passes.
        **options: `ShmVectorEnv`'s `num_workers`, `caller_steps`, `context`, timeouts,
            `max_restarts` and `reward_shape`. An episode that is lost to a crash, an exception or a
            timeout runs again from its seed, up to `max_restarts` times.

    Raises `ValueError` if the check finds that observations, rewards or flags differ. An env's
    error is raised after the envs are closed, and has the seed of its episode as `seed` and in a
    note.
    """

    def recurrently(observations: Any, rows: Rows) -> Any:
        return policy(observations, rows.env_ids, rows.starts)

    if not callable(policy):
        raise TypeError(f"policy must be a function of a batch of observations, not {policy!r}")
    if not callable(env_fn):
        raise TypeError(f"env_fn must be a function that makes an env, not {env_fn!r}")
    chosen = _checked_options("evaluate", options, num_envs=num_envs, max_steps=max_steps)
    rules = Rules(max_steps, reward_shape=checked_shape("reward_shape", chosen.reward_shape))
    trials = trials_of_seeds(seeds, 0)
    asked = recurrently if recurrent else conventions.with_rows(policy)
    request = Request({0: env_fn}, asked, trials, rules, chosen, num_envs, check_seeds, False)
    _run(request, ledger := Ledger(trials, rules, None, False, False))
    got = ledger.result()
    return Evaluation(got.seeds, got.returns, got.lengths, got.terminated, got.final_infos)


def evaluate_suite(
    tasks: Mapping[Any, Callable[[], Env]],
    policy: Callable[[Any, Rows], Any],
    trials: Iterable[Trial],
    *,
    num_envs: int = 16,
    max_steps: int | None = None,
    success: str | Callable[[Env], Any] | None = None,
    chunk: int | None = None,
    observe: Callable[[Env, Any], Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    metadata: Any = None,
    videos: str | None = None,
    on_error: str = "raise",
    batch_size: int | None = None,
    check_seeds: bool = True,
    check_resume: bool = True,
    **options: Any,
) -> SuiteEvaluation:
    """Runs one episode for each trial. No env waits while another is built or reset.

    With a deterministic policy, the results equal those of a plain loop over the trials.

    An env stays with its task while that has trials left. Then its process ends, and a new process
    builds an env of the next task. Toward the end, idle workers join the task with the most trials
    left. With `num_workers`, the envs of a worker share one task and move on together. Envs in your
    own process are replaced there.

    Args:
        tasks: A dict from each name, a string or an integer, to a function that makes the task's
            env. All need equal action spaces, and observations of the same structure, shapes and
            dtypes, though bounds may differ. A task that differs is a `ValueError` once built.
        policy: Is called as `policy(observations, rows)` on the envs that are ready, and returns an
            action for each row, as arrays or tensors. `rows` is a `Rows`.
        trials: A `Trial(task, seed, options)` for each episode, up to a million.
        num_envs: How many envs may exist at once.
        max_steps: Where to cut an episode that has not ended.
        success: A top-level key of the info, or a function of the env, that gives True or False, or
            1 or 0. It is read after each step, and the first success ends the episode. An info that
            lacks the key is no success. If a task never has the key, that is a warning after its
            first trial and a `ValueError` at the end. There is no error if some trial has succeeded
            and no step has reported the key as False.
        chunk: The policy returns this many actions for each row, in a second axis, and the worker
            runs them in turn. Lengths, `max_steps` and `success` still go by single steps.
        observe: Makes what the policy sees, as `observe(env, observation)` in the worker. It only
            runs before a call of the policy, so render cameras here. It may return arrays, numbers
            and strings, in dicts and tuples, whose shapes and dtypes never change.
        out: A folder that keeps each finished trial at once, in trials.jsonl. The same call again
            runs only those that are missing. Other trials or settings, or stored trials that no
            longer repeat, are a `ValueError`, and the folder is left as it is.
        metadata: Counts as a setting of `out`, such as the name of the policy's checkpoint.
        videos: "failures" or "all", for an MP4 of each such trial under `out`. It needs the extra
            `[video]`, and calls `env.render()` after every step. A trial that raises keeps its
            video up to there, and one whose worker dies has none.
        on_error: "raise", or "record" to count a trial that keeps failing as no success and go on.
            These are always raised: tasks whose spaces differ, a failed check, an error in the
            policy, a success that is no boolean, and a file that cannot be written.
        batch_size: Gives each batch exactly this many rows, while that many envs have trials. By
            default the size adapts. If it equals `num_envs`, a run without errors repeats exactly.
        check_seeds: Whether to check each task as `evaluate` does. That costs a reset for each env
            and an episode for each task.
        check_resume: Whether to check the trials in `out` before they count. Up to two of each
            task are replayed, and the policy is asked again, one row at a time. The observations
            and rewards must be the same, and the actions too, up to a network's rounding. A change
            that shows in none of those trials is not seen. A policy may sample from `np.random`,
            `random` or torch's generator on the CPU. Such a policy is also asked about up to 1,000
            steps of each trial that is stored for the check, which leaves those generators as they
            were. With `batch_size`, each such batch has that many copies of one row. With False,
            no trial is stored for a later check.
        **options: As in `evaluate`. `max_restarts` counts for each trial.

    An env's error is raised after the envs are closed. It has its `task`, `seed` and `trial`, also
    in a note. Any exception, Ctrl-C included, has the finished trials' results as `partial`.
    """
    conventions.check_call("evaluate_suite", "policy", policy, "observations", "rows")
    counts = {"max_steps": max_steps, "chunk": chunk, "batch_size": batch_size}
    chosen = _checked_options("evaluate_suite", options, num_envs=num_envs, **counts)
    if batch_size and batch_size > num_envs:
        raise ValueError(f"batch_size is {batch_size}, but num_envs is {num_envs}")
    if not (success is None or isinstance(success, str)):
        conventions.check_call("evaluate_suite", "success", success, "env")
    if observe is not None:
        conventions.check_call("evaluate_suite", "observe", observe, "env", "observation")
    records = _one_of("on_error", on_error, "raise", "record") == "record"
    if videos is not None:
        videos = _one_of("videos", videos, "failures", "all")
        if out is None:
            raise ValueError("videos need a folder: give out=")
        if videos == "failures" and success is None:
            raise ValueError('videos="failures" needs success=, to tell which trials have failed')
        encoder_library()
    shape = checked_shape("reward_shape", chosen.reward_shape)
    rules = Rules(max_steps, success, chunk, observe, videos, shape)
    listed = checked_trials(trials, named := checked_tasks(tasks))
    rest = batch_size, records, bool(check_resume) and out is not None
    request = Request(named, policy, listed, rules, chosen, num_envs, check_seeds, True, *rest)
    place = None if out is None else Folder(out, listed, rules, metadata, not check_seeds)
    with place or contextlib.nullcontext() as folder:
        ledger = Ledger(listed, rules, folder, records, request.check_resume)
        try:
            _run(request, ledger)
            ledger.check_success_key()
        except BaseException as error:
            vars(error)["partial"] = ledger.result()
            raise
        return ledger.result()


def _run(request: Request, ledger: Ledger) -> None:
    """Checks the ledger's earlier trials, and runs those that it lacks."""
    tasks = _tasks_with_work(request, ledger)
    jobs = max(len(request.trials) - len(ledger.earlier), sum(bool(t.stored) for t in tasks))
    if not (envs := min(request.num_envs, jobs)):
        return ledger.accept()
    options, rules = request.options, request.rules
    shares, processes = options.share_out(envs)
    if processes and (rules.observe or rules.videos) and options.context is None:
        check_workers_can_render()
    assignment = Assignment(tasks, shares, not request.in_rounds)
    pacer = Pacer(envs, not (request.in_rounds or options.has_caller), uneven=True)
    players = [partial(Player, request.tasks[task.name], rules, os.getpid()) for task in tasks]
    room = Vacancies(envs, [f"task {t.name!r}" if request.is_suite else "env_fn" for t in tasks])
    with (
        contextlib.closing(Engine(players, options, Builder(), room, Retries(0))) as engine,
        progress_bar("evaluating", len(request.trials)) as report,
    ):
        EvaluationRun(engine, request, assignment, ledger, report).complete(pacer)


def _tasks_with_work(request: Request, ledger: Ledger) -> list[Task]:
    """Returns the tasks that have trials to run, or earlier trials to check."""
    missing: dict[Name, deque[int]] = {name: deque() for name, _, _ in request.trials}
    for trial, (name, _, _) in enumerate(request.trials):
        if trial not in ledger.earlier:
            missing[name].append(trial)
    tasks: list[Task] = []
    for name, waiting in missing.items():
        wants_check = request.check_seeds and name not in ledger.passed
        stored = ledger.stored_traces.get(name, [])
        if not request.check_resume:  # then only a seed check that no new trial can serve is left
            stored = [Trace(each.trial) for each in stored[:1] if wants_check and not waiting]
        if waiting or stored:
            tasks.append(Task(name, len(tasks), wants_check, stored, waiting))
    return tasks


def _checked_options(
    function: str, options: dict[str, Any], num_envs: int, **counts: Any
) -> Options:
    check_count("num_envs", num_envs, 1)
    for name, count in counts.items():
        if count is not None:
            check_count(name, count, 1, " or None")
    for name in options.keys() - (vars(Options()).keys() - {"reset_ahead"}):
        raise TypeError(f"{function}() has no option {name!r}. Set up the env in its factory")
    return Options(**options)


def _one_of(name: str, value: Any, *words: str) -> str:
    if not (isinstance(value, str) and value.lower() in words):
        raise ValueError(f"{name} must be {' or '.join(map(repr, words))}, not {value!r}")
    return value.lower()
