"""The env of the model test, and the one interface through which its walk uses every front."""

import contextlib
import multiprocessing
import time
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from batching import syncs
from envs import FAULTS
from gymnasium import spaces
from support import CAN_SNAPSHOT, eventually

import shmvec

ENVS = 4
SEED, EPISODE, STEPS, TOTAL, GAIN, LIFETIME = range(6)
FAULT_ACTIONS = {"raise": 100, "exit": 101, "block": 102}
ABNORMAL = 103
LAST_STEPS = {"raise": 104, "exit": 105}  # they end the episode, and the next reset fails so
DELAY = 1000  # each time that it is added to an action, the step takes 5 ms longer
TIMEOUT = 2


class Ledger(gymnasium.Env):
    """Observes all that has been done to it, in a row that is long enough to be a view."""

    observation_space = spaces.Box(0, 2**40, (6 * 32,), np.int64)
    action_space = spaces.Discrete(5 * DELAY)

    def __init__(self):
        self.seed = self.episode = self.steps = self.total = self.lifetime = 0
        self.gain, self.reset_fault = 1, None

    def observe(self):
        return np.tile(
            [self.seed, self.episode, self.steps, self.total, self.gain, self.lifetime], 32
        )

    def set_total(self, total):
        self.steps, self.total = 1, total
        return self.observe()

    def reset(self, *, seed=None, options=None):
        if self.reset_fault:
            FAULTS[self.reset_fault]()
        self.seed, self.episode = (self.seed, self.episode + 1) if seed is None else (seed, 0)
        self.steps = self.total = 0
        return self.observe(), {}

    def step(self, action):
        self.lifetime += 1
        delays, action = divmod(int(action), DELAY)
        if delays:
            time.sleep(0.005 * delays)
        for fault, number in FAULT_ACTIONS.items():
            if action == number:
                FAULTS[fault]()
        if action == ABNORMAL:
            return None, None, True, False, {"abnormal": True}
        self.reset_fault = {number: fault for fault, number in LAST_STEPS.items()}.get(action)
        self.steps += 1
        self.total += int(action)
        return self.observe(), float(self.gain * action), self.total > 25, self.steps == 7, {}


class Row(NamedTuple):
    observation: Any
    reward: float
    done: bool
    restarted: bool  # the row is no step of the env's, and only ends its episode
    after_reset: Any = None  # where an ended env is reset at once


def _rows(envs, observations, rewards, terminated, truncated, infos):
    rows = {}
    for i, env in enumerate(envs):
        done = terminated[i] or truncated[i]
        of_step = infos.get("final_info", infos)
        restarted = done and "restarted" in of_step and of_step["restarted"][i]
        rows[env] = Row(observations[i], rewards[i], done, restarted)
        if done and "final_obs" in infos:
            rows[env] = Row(infos["final_obs"][i], rewards[i], done, restarted, observations[i])
    return rows


def _at(infos, t):
    """A rollout's infos as those of one step, which has no key that no env has given."""
    keys = [key for key in infos if infos.get(f"_{key}", infos[key])[t].any()]
    return {k: _at(infos[k], t) if type(infos[k]) is dict else infos[k][t] for k in keys}


def from_table(actions, observations, rows):
    return actions[rows.steps, rows.env_ids]


def steps_of(rollout):
    for t, observations in enumerate(rollout.observations[1:]):
        columns = rollout.rewards[t], rollout.terminations[t], rollout.truncations[t]
        rows = _rows(range(ENVS), observations, *columns, _at(rollout.infos, t))
        assert [row.restarted for row in rows.values()] == rollout.restarted[t].tolist()
        yield rows


class Front:
    """Gives a front the walk's interface. Envs come as dicts by their number."""

    steps_some = resets_some = calls = True
    mode = "NextStep"
    overlap_faults = ()
    rolls = sets_state = copies = False
    size = 1  # the rows of each env

    def __init__(self, restarts, **options):
        if options.get("num_workers") != 0:
            options["step_timeout"] = TIMEOUT
        self.envs = self.open([Ledger] * ENVS, 10**6 if restarts else 0, **options)


class VectorFront(Front):
    steps_some = False

    def open(self, env_fns, restarts, mode="NextStep", **options):
        self.mode, self.rolls = mode, mode != "Disabled"
        self.sets_state = self.size == 1 and not options.get("reset_ahead")
        self.copies = self.sets_state and options.get("num_workers") is None and CAN_SNAPSHOT
        return shmvec.ShmVectorEnv(env_fns, autoreset_mode=mode, max_restarts=restarts, **options)

    def reset(self, seeds):
        mask = {"reset_mask": np.isin(range(ENVS), list(seeds))} if len(seeds) < ENVS else None
        batch = self.envs.reset(seed=[seeds.get(env) for env in range(ENVS)], options=mask)[0]
        return dict(enumerate(batch))

    def step(self, actions, impatient):
        if not impatient:
            return _rows(actions, *self.envs.step(list(actions.values())))
        self.envs.step_async(list(actions.values()))
        with contextlib.suppress(multiprocessing.TimeoutError):
            return _rows(actions, *self.envs.step_wait(0))
        return _rows(actions, *self.envs.step_wait())

    def rollout(self, actions, batch_size):
        """`actions` are time by env. Returns the first observations, and the rows of each step."""
        done = self.envs.rollout(partial(from_table, actions), len(actions), batch_size=batch_size)
        assert done.actions.tolist() == actions.tolist()
        return done.observations[0], list(steps_of(done))

    def set_gain(self, gain):
        self.envs.set_attr("gain", gain)

    def gains(self):
        return list(self.envs.get_attr("gain"))


class BatchFront(VectorFront):
    size = 2

    def open(self, env_fns, restarts, mode, **options):
        return super().open(syncs(Ledger, [2, 2], mode), restarts, mode, **options)


class PoolFront(Front):
    calls = False
    overlap_faults = ("raise", "exit")

    def open(self, env_fns, restarts, **options):
        return shmvec.AsyncPool(env_fns, 1, max_restarts=restarts, **options)

    def reset(self, seeds):
        self.envs.async_reset(
            list(seeds.values()), env_ids=list(seeds) if len(seeds) < ENVS else None
        )
        return {env: row.observation for env, row in self.receive(len(seeds), False).items()}

    def step(self, actions, impatient):
        self.envs.send(list(actions.values()), list(actions))
        return self.receive(len(actions), impatient)

    def receive(self, count, impatient):
        rows = {}
        while len(rows) < count:
            with contextlib.suppress(multiprocessing.TimeoutError):
                result = self.envs.recv(0.0001 if impatient else None)
                rows |= _rows(result[4]["env_id"].tolist(), *result)
        return rows

    def overlap(self, actions, resets, asked):
        """Only idle envs can be reset."""
        self.envs.send(list(actions.values()), list(actions))
        resets = {env: seed for env, seed in resets.items() if env not in actions}
        self.envs.async_reset(list(resets.values()), env_ids=list(resets))
        assert self.envs.apply(lambda env: env.gain, indices=asked) == (1,)
        outcomes = {}
        while self.envs.pending:
            try:
                outcomes |= self.receive(1, False)
            except (KeyError, shmvec.WorkerDiedError) as error:
                assert outcomes.setdefault(error.env_id, error) is error
        return outcomes, {env: outcomes.pop(env).observation for env in resets}


class ManagerFront(Front):
    mode = "SameStep"
    overlap_faults = ("raise", "exit", "abnormal")

    def open(self, env_fns, restarts, **options):
        retries = {"max_retry": restarts + 1, "retry_type": "renew", "retry_waiting_time": 0.001}
        manager = shmvec.EnvManager(env_fns, **retries, **options)
        manager.launch()
        return manager

    def reset(self, seeds):
        self.envs.reset({env: {"seed": seed} for env, seed in seeds.items()})
        return {env: self.envs.ready_obs[env] for env in seeds}

    def step(self, actions, impatient):
        timesteps = self.envs.step(actions)
        while len(timesteps) < len(actions):
            timesteps |= self.envs.step({})
        return self.rows(timesteps)

    def rows(self, timesteps):
        eventually(lambda: self.envs.ready_obs is None or "reset" not in self.states())
        ready = self.envs.ready_obs
        return {
            env: Row(t.obs, t.reward, t.done, "restarted" in t.info, ready.get(env))
            for env, t in timesteps.items()
        }

    def states(self):
        return list(self.envs.env_states.values())

    def overlap(self, actions, resets, asked):
        """The resets and the call must raise nothing, whatever the other envs do meanwhile."""
        timesteps, errors = {}, {}

        def step(actions):
            try:
                timesteps.update(self.envs.step(actions))
            except (KeyError, shmvec.WorkerDiedError) as error:
                assert errors.setdefault(error.env_id, error) is error

        step(actions)
        returned = resets.keys() & timesteps.keys()
        self.envs.reset({env: {"seed": seed} for env, seed in resets.items()})
        self.persistently(self.envs.get_attr, asked, "gain")
        while actions.keys() - resets.keys() - timesteps.keys() - errors.keys():
            step({})
        assert not resets.keys() & (timesteps.keys() - returned), "a dropped step has come"
        rows = self.rows({env: each for env, each in timesteps.items() if env not in resets})
        for env, state in enumerate(self.states()):
            assert (state == "error") == (env in errors or (env in rows and rows[env][0] is None))
        return rows | errors, {env: self.envs.ready_obs[env] for env in resets}

    def set_gain(self, gain):
        for env in range(ENVS):
            self.persistently(self.envs.set_attr, env, "gain", gain)

    def gains(self):
        return [self.persistently(self.envs.get_attr, env, "gain") for env in range(ENVS)]

    def persistently(self, call, *arguments):
        """The manager does not repeat a call that a dead worker has lost."""
        with contextlib.suppress(shmvec.WorkerDiedError):
            return call(*arguments)
        return call(*arguments)
