"""A seeded random walk over any front, beside plain envs that get the same commands."""

import contextlib
import multiprocessing
import os
import random
import sys
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from envs import FAULTS
from gymnasium import spaces
from support import eventually, gone, sigkill

import shmvec
from shmvec.engine.options import derived_seed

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


def _from_table(actions, observations, rows):
    return actions[rows.steps, rows.env_ids]


def _steps_of(rollout):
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
    rolls = False

    def __init__(self, restarts, **options):
        if options.get("num_workers") != 0:
            options["step_timeout"] = TIMEOUT
        self.envs = self.open([Ledger] * ENVS, 10**6 if restarts else 0, **options)


class VectorFront(Front):
    steps_some = False

    def open(self, env_fns, restarts, mode="NextStep", **options):
        self.mode, self.rolls = mode, mode != "Disabled"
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
        done = self.envs.rollout(partial(_from_table, actions), len(actions), batch_size=batch_size)
        assert done.actions.tolist() == actions.tolist()
        return done.observations[0], list(_steps_of(done))

    def set_gain(self, gain):
        self.envs.set_attr("gain", gain)

    def gains(self):
        return list(self.envs.get_attr("gain"))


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


@contextlib.contextmanager
def ctrl_c_after(lines):
    """Raises KeyboardInterrupt after so many lines of shmvec and of the env."""

    def trace(frame, event, argument):
        nonlocal lines
        module = frame.f_globals.get("__name__", "")
        # Where the system layer opens and closes things, a line is finer than a signal can strike.
        is_ours = module.startswith("shmvec") and not module.startswith("shmvec.system")
        if os.getpid() != caller or not (is_ours or isinstance(frame.f_locals.get("self"), Ledger)):
            return None
        if event == "line" and (lines := lines - 1) < 0 and frame.f_code.co_name != "__del__":
            raise KeyboardInterrupt
        return trace

    caller = os.getpid()  # a forked worker inherits the trace function
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


class Walk:
    def __init__(self, front, restarts, seed):
        self.front, self.restarts, self.random = front, restarts, random.Random(seed)
        self.twins = [Ledger() for _ in range(ENVS)]
        self.last = {}
        self.ended, self.lost, self.maybe_lost = set(), set(), set()
        self.new = set(range(ENVS))  # rebuilt, so the next reset may show another seed and age
        self.kept = []
        self.blocks = 0
        self.done = {name: 0 for name in ("step", "fault", "kill", "ctrl-c", "overlap")}

    def run(self, moves):
        self.reset(range(ENVS))
        kinds = {self.step: 12, self.reset_some: 2, self.fault: 2, self.kill: 1, self.interrupt: 4}
        kinds |= {self.set_gain: 1, self.get_gain: 1} if self.front.calls else {}
        kinds |= {self.overlap: 3} if self.front.overlap_faults else {}
        kinds |= {self.fail_after_last_step: 1} if self.restarts else {}
        kinds |= {self.rollout: 4, self.rollouts_with_totals: 3} if self.front.rolls else {}
        for move in range(moves):
            self.may_block = self.blocks <= move // 500
            self.random.choices(list(kinds), list(kinds.values()))[0]()
        self.front.envs.close()
        assert all(np.array_equal(view, copy) for view, copy in self.kept)
        assert self.done["step"] and self.done["fault"] and self.done["ctrl-c"]
        assert self.done["overlap"] or not self.front.overlap_faults

    def some(self, allowed=True):
        return sorted(
            self.random.sample(range(ENVS), self.random.randint(1, ENVS) if allowed else ENVS)
        )

    def neighbours(self, env):
        """Those that share its process, or None if that is the caller."""
        eventually(lambda: all(self.front.envs.worker_pids))
        pids = self.front.envs.worker_pids
        return (
            None if pids[env] == os.getpid() else {e for e in range(ENVS) if pids[e] == pids[env]}
        )

    def see(self, env, observation, expected):
        assert observation.tolist() == expected.tolist(), f"env {env}"
        self.last[env] = observation.copy()
        if self.random.random() < 0.1:
            self.kept.append((observation, self.last[env]))
        if self.random.random() < 0.1 and self.kept:  # or no slot would ever be free again
            view, copy = self.kept.pop(self.random.randrange(len(self.kept)))
            assert np.array_equal(view, copy)

    def see_reset(self, env, observation, seed=None, unknown_steps=0):
        twin, rebuilt = self.twins[env], env in self.new | self.lost | self.maybe_lost
        if rebuilt and observation[LIFETIME] < max(1, unknown_steps):
            twin.lifetime = observation[LIFETIME]
            seed = observation[SEED] if seed is None and observation[EPISODE] == 0 else seed
        elif env not in self.lost:
            assert 0 <= observation[LIFETIME] - twin.lifetime <= unknown_steps, "a step ran twice"
            twin.lifetime = observation[LIFETIME]
        self.see(env, observation, twin.reset(seed=seed)[0])
        for marks in (self.ended, self.lost, self.new):
            marks.discard(env)
        if observation[LIFETIME] == 0:
            self.maybe_lost.discard(env)

    def reset(self, envs, unknown_steps=0):
        seeds = {env: self.random.randrange(1000) for env in envs}
        for env, observation in self.front.reset(seeds).items():
            if env in seeds:
                self.see_reset(env, observation, seeds[env], unknown_steps)
            else:
                self.see(env, observation, self.last[env])

    def reset_some(self):
        self.reset(self.some(self.front.resets_some))

    def draw_actions(self):
        if self.front.mode == "Disabled" and self.ended:
            self.reset(sorted(self.ended))
        return {env: self.random.randrange(10) for env in self.some(self.front.steps_some)}

    def step(self, actions=None):
        actions = actions or self.draw_actions()
        rows = self.front.step(actions, impatient=self.random.random() < 0.2)
        assert rows.keys() == actions.keys()
        for env, row in rows.items():
            self.check(env, actions[env], row)
        self.done["step"] += 1

    def check(self, env, action, row):
        if env in self.ended:  # a restart adds no episode of its own
            assert (row.reward, row.done) == (0, False)
            return self.see_reset(env, row.observation)
        if row.restarted or env in self.lost:
            assert row.restarted and env in self.lost | self.maybe_lost
            expected = self.last[env], 0, False, True
            self.lost.discard(env), self.maybe_lost.discard(env), self.new.add(env)
        else:
            expected = self.twins[env].step(action % DELAY)
            self.twins[env].reset_fault = None
        self.see(env, row.observation, expected[0])
        assert (row.reward, row.done) == (expected[1], expected[2] or expected[3])
        if row.done:
            self.ended.add(env)
            if self.front.mode == "SameStep":
                self.see_reset(env, row.after_reset)

    def plan_fault(self, actions):
        """Makes one env's action a fault. Returns whether it could."""
        env = self.random.choice(list(actions))
        if env in self.ended | self.lost | self.maybe_lost:
            return None
        faults, neighbours = ["raise"], self.neighbours(env)
        if self.restarts and neighbours:
            faults += ["exit"] + ["block"] * self.may_block
        actions[env] = FAULT_ACTIONS[fault := self.random.choice(faults)]
        self.blocks += fault == "block"
        self.maybe_lost |= {env} if fault == "raise" else neighbours
        self.done["fault"] += 1
        return env

    def fault(self):
        if (env := self.plan_fault(actions := self.draw_actions())) is None:
            return
        if self.restarts:
            self.lost.add(env)
            return self.step(actions)
        try:
            self.front.step(actions, impatient=False)
        except KeyError:
            self.reset(range(ENVS), unknown_steps=1)
            self.maybe_lost.clear()
        else:
            raise AssertionError("the env's exception was not raised")

    def draw_rollout(self):
        first = self.draw_actions()
        faulty = self.plan_fault(first) if self.restarts and self.random.random() < 0.4 else None
        later = [self.draw_actions() for _ in range(self.random.randrange(4))]
        actions = np.array([list(each.values()) for each in (first, *later)])
        return faulty, actions, self.random.choice([None, None, 1, 3])

    def rollout(self):
        faulty, actions, batch_size = self.draw_rollout()
        self.lost |= {faulty} - {None}
        first, steps = self.front.rollout(actions, batch_size)
        for env in range(ENVS):
            self.see(env, first[env], self.last[env])
        for t, rows in enumerate(steps):
            for env, row in rows.items():
                self.check(env, actions[t, env], row)

    def rollouts_with_totals(self):
        """Some leave steps under way, with calls in between. The last has no total, or is reset."""

        def policy(observations, rows):
            rows.keep(number=np.full(len(rows), number))
            envs = rows.env_ids.tolist()
            drawn = [self.random.randrange(10) + DELAY * (self.random.random() < 0.1) for _ in envs]
            return [first.pop(env, action) for env, action in zip(envs, drawn, strict=True)]

        first, is_dropped = self.draw_actions(), self.random.random() < 0.3
        if self.restarts and not is_dropped and self.random.random() < 0.4:
            self.lost |= {self.plan_fault(first)} - {None}
        totals = [self.random.randint(1, 8) for _ in range(3)] + [None] * (not is_dropped)
        for number, total in enumerate(totals):
            done = self.front.envs.rollout(policy, 3, total_steps=total)
            assert done.lengths.sum() == (total or 3 * ENVS)
            for env in range(ENVS):
                self.see(env, done.observations[0, env], self.last[env])
            for t, rows in enumerate(_steps_of(done)):
                for env in np.flatnonzero(done.lengths > t):
                    was_carried = done.extras["number"][t, env] < number
                    assert was_carried == (t == 0 and done.carried[env])
                    assert done.valid[t, env] == (not (env in self.ended or rows[env].restarted))
                    self.check(env, done.actions[t, env], rows[env])
            if self.random.random() < 0.3:
                self.get_gain()
        if is_dropped:
            self.reset(range(ENVS), unknown_steps=1)

    def fail_after_last_step(self):
        """The episode's last step arrives as it was, though the reset after it fails."""
        env = self.random.choice(list(actions := self.draw_actions()))
        if env not in self.ended | self.lost | self.maybe_lost:
            neighbours = self.neighbours(env)
            fault = self.random.choice(["raise", "exit"] if neighbours == {env} else ["raise"])
            actions[env] = LAST_STEPS[fault]
            self.new.add(env)
            self.step(actions)
            if env in self.ended:
                self.step({**self.draw_actions(), env: 0})

    def overlap(self):
        """While one env is about to fail, a slow one is reset in mid-step and a third is asked."""
        self.reset(range(ENVS))
        self.maybe_lost.clear()
        faulty, slow, quick, idle = self.random.sample(range(ENVS), 4)
        fault = self.random.choice(self.front.overlap_faults)
        fault = "raise" if fault == "exit" and self.neighbours(faulty) != {faulty} else fault
        fault = "raise" if fault == "exit" and not (self.restarts or self.front.calls) else fault
        number = FAULT_ACTIONS.get(fault, ABNORMAL) + DELAY * self.random.randrange(4)
        actions = {quick: 1, faulty: number, slow: 2 + 3 * DELAY}
        seeds = {slow: self.random.randrange(1000)}
        asked = idle if self.front.calls or self.random.random() < 0.5 else quick
        if asked == quick:
            seeds[idle] = self.random.randrange(1000)
            del actions[quick]
        outcomes, observations = self.front.overlap(actions, seeds, asked)
        assert outcomes.keys() == actions.keys() - observations.keys()
        for env, observation in observations.items():
            self.see_reset(env, observation, seeds[env], unknown_steps=1)
        if fault == "abnormal" or not self.restarts:
            failure = outcomes.pop(faulty)
            assert failure[:3] == (None, None, True) if fault == "abnormal" else failure.args
            self.maybe_lost.add(faulty)
            self.reset([faulty], unknown_steps=1)
            self.maybe_lost.clear()
        else:
            self.lost.add(faulty)
        for env, row in outcomes.items():
            self.check(env, actions[env], row)
        self.done["overlap"] += 1

    def kill(self):
        env = self.random.randrange(ENVS)
        if self.restarts and (neighbours := self.neighbours(env)):
            if gone(pid := self.front.envs.worker_pids[env]):
                return
            sigkill(pid)
            eventually(lambda: gone(pid))
            self.lost |= neighbours
            self.done["kill"] += 1

    def set_gain(self, gain=None):
        self.front.set_gain(gain := gain or self.random.randint(1, 9))
        for twin in self.twins:
            twin.gain = gain

    def get_gain(self):
        assert self.front.gains() == [twin.gain for twin in self.twins]

    def interrupt(self):
        """Whatever Ctrl-C lands in, a reset works next."""
        actions = self.draw_actions()
        if self.restarts and self.random.random() < 0.5:
            self.plan_fault(actions)
        moves = [partial(self.front.step, actions, False)] * 3
        moves += [partial(self.front.reset, dict.fromkeys(range(ENVS), 1))]
        moves += [self.front.gains] if self.front.calls else []
        twice = np.array([list(actions.values()), [1] * len(actions)])
        rollouts = [partial(self.front.rollout, twice, None)] * 2 if self.front.rolls else []
        if rollouts:
            policy = partial(_from_table, twice)
            rollouts.append(partial(self.front.envs.rollout, policy, 2, total_steps=3))
        move = self.random.choice(moves + rollouts)
        try:
            with ctrl_c_after(int(400 ** self.random.random())):
                move()
        except KeyboardInterrupt:
            self.done["ctrl-c"] += 1
            if isinstance(self.front, ManagerFront) and not self.neighbours(0):
                self.maybe_lost |= set(range(ENVS))  # Ctrl-C inside an env counts as its failure
        self.reset(range(ENVS), unknown_steps=2 if move in rollouts else 1)
        self.maybe_lost.clear()


@dataclass
class Spare:
    """What is known of the env of a row that is not playing."""

    twin: Ledger = field(default_factory=Ledger)
    is_first: bool = False
    seed: int | None = None  # of the reset that it has done ahead
    gain: int = 1  # at that reset
    may_be_new: bool = True
    unknown_steps: int = 0


class WalkWithSpares(Walk):
    """For `reset_ahead`. A row's twin changes places with a Spare wherever its env does."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.spares = [Spare() for _ in range(ENVS)]

    def see_reset(self, env, observation, seed=None, unknown_steps=0):
        spare, gain = self.spares[env], self.twins[env].gain
        spare.unknown_steps += unknown_steps
        if seed is None or spare.is_first:
            may_be_new = env in self.new | self.lost | self.maybe_lost
            for marks in (self.new, self.lost, self.maybe_lost):
                marks.discard(env)
            self.new |= {env} if spare.may_be_new else set()
            old, self.twins[env] = self.twins[env], spare.twin
            self.spares[env] = Spare(old, not spare.is_first, None, gain, may_be_new, unknown_steps)
            unknown_steps = spare.unknown_steps
        if seed is None:
            is_new = spare.may_be_new and observation[LIFETIME] == 0
            spare.twin.gain = observation[GAIN] if is_new else spare.gain
            super().see_reset(env, observation, None if is_new else spare.seed, unknown_steps)
        else:
            self.twins[env].gain = gain
            super().see_reset(env, observation, seed, unknown_steps)
            self.spares[env].seed, self.spares[env].gain = derived_seed(seed, 0), gain
        self.twins[env].gain = gain

    def kill(self):
        env = self.random.randrange(ENVS)
        if not self.restarts or self.random.random() < 0.5:
            return super().kill()
        pid = self.front.envs.processes[env + ENVS * (not self.spares[env].is_first)].pid
        if pid and not gone(pid):
            sigkill(pid)
            eventually(lambda: gone(pid))
            self.spares[env].may_be_new = True


def walk(front, request, restarts, **options):
    with contextlib.closing((opened := front(restarts, **options)).envs):
        kind = WalkWithSpares if options.get("reset_ahead") else Walk
        kind(opened, restarts, seed=request.node.name).run(request.config.getoption("walk"))
