"""A seeded random walk over any front, beside plain envs that get the same commands."""

import contextlib
import copy
import os
import random
import sys
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from model_fronts import (
    ABNORMAL,
    DELAY,
    ENVS,
    EPISODE,
    FAULT_ACTIONS,
    GAIN,
    LAST_STEPS,
    LIFETIME,
    SEED,
    Ledger,
    ManagerFront,
    from_table,
    steps_of,
)
from support import eventually, gone, sigkill

from shmvec.engine.options import derived_seed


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
        self.snapshots = []  # each with its twin, its last observation, and whether it had ended
        self.gain = 1  # that a restarted env gets
        self.blocks = 0
        self.done = {name: 0 for name in ("step", "fault", "kill", "ctrl-c", "overlap")}

    def run(self, moves):
        self.reset(range(ENVS))
        kinds = {self.step: 12, self.reset_some: 2, self.fault: 2, self.kill: 1, self.interrupt: 4}
        kinds |= {self.set_gain: 1, self.get_gain: 1} if self.front.calls else {}
        kinds |= {self.overlap: 3} if self.front.overlap_faults else {}
        kinds |= {self.fail_after_last_step: 1} if self.restarts else {}
        kinds |= {self.rollout: 4, self.rollouts_with_totals: 3} if self.front.rolls else {}
        kinds |= {self.set_state: 1} if self.front.sets_state else {}
        kinds |= {self.snapshot: 2, self.restore: 2} if self.front.copies else {}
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

    def pids(self):
        return np.repeat(self.front.envs.worker_pids, self.front.size).tolist()

    def batch_of(self, env):
        return {each for each in range(ENVS) if each // self.front.size == env // self.front.size}

    def neighbours(self, env):
        """Those that share its process, or None if that is the caller."""
        eventually(lambda: all(self.front.envs.worker_pids))
        pids = self.pids()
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
        # An env that was new anyway shows nothing about a neighbour's crash, which may yet come.
        if observation[LIFETIME] == 0 and env not in self.new:
            self.maybe_lost.discard(env)
        for marks in (self.ended, self.lost, self.new):
            marks.discard(env)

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
        self.maybe_lost |= self.batch_of(env) if fault == "raise" else neighbours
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
        return (
            faulty,
            actions,
            self.random.choice([None, None, self.front.size, 2 + self.front.size]),
        )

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
        size = self.front.size
        totals = [size * self.random.randint(1, 8 // size) for _ in range(3)]
        totals += [None] * (not is_dropped)
        for number, total in enumerate(totals):
            done = self.front.envs.rollout(policy, 3, total_steps=total)
            assert done.lengths.sum() == (total or 3 * ENVS)
            for env in range(ENVS):
                self.see(env, done.observations[0, env], self.last[env])
            for t, rows in enumerate(steps_of(done)):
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
            if gone(pid := self.pids()[env]):
                return
            sigkill(pid)
            eventually(lambda: gone(pid))
            self.lost |= neighbours
            self.done["kill"] += 1

    def set_gain(self, gain=None):
        self.front.set_gain(gain := gain or self.random.randint(1, 9))
        self.gain = gain
        for twin in self.twins:
            twin.gain = gain

    def get_gain(self):
        assert self.front.gains() == [twin.gain for twin in self.twins]

    def sound(self):
        """Some rows that no failure has hit. A restart could come at any time in the others."""
        fragile = self.new | self.lost | self.maybe_lost
        return [env for env in self.some() if env not in fragile]

    def set_state(self):
        totals = {env: self.random.randrange(20) for env in self.sound()}
        observations, _ = self.front.envs.set_state(Ledger.set_total, totals.values(), list(totals))
        for env, observation in enumerate(observations):
            twin = self.twins[env]
            self.see(
                env, observation, twin.set_total(totals[env]) if env in totals else self.last[env]
            )
        self.ended -= set(totals)

    def snapshot(self):
        for env in self.sound()[:1]:
            known = copy.copy(self.twins[env]), self.last[env], env in self.ended
            self.snapshots = [*self.snapshots[-2:], (self.front.envs.snapshot(env), *known)]

    def restore(self, rows=None):
        if not self.snapshots:
            return
        (snapshot, twin, last, ended), rows = (
            self.random.choice(self.snapshots),
            rows or self.some(),
        )
        for env, observation in enumerate(self.front.envs.restore(snapshot, rows)[0]):
            self.see(env, observation, last if env in rows else self.last[env])
        for env in rows:
            self.twins[env] = copy.copy(twin)
            for marks in (self.ended, self.lost, self.maybe_lost, self.new):
                marks.discard(env)
        self.ended |= set(rows) if ended else set()
        if twin.gain != self.gain:  # or a restart would change it
            self.set_gain(self.gain)

    def interrupt_copying(self):
        """Whatever Ctrl-C lands in, a restore works next."""
        with (
            contextlib.suppress(KeyboardInterrupt),
            ctrl_c_after(int(3000 ** self.random.random())),
        ):
            self.front.envs.restore(self.snapshots[0][0])
            self.front.envs.snapshot(0)
        self.restore(list(range(ENVS)))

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
            policy = partial(from_table, twice)
            rollouts.append(
                partial(self.front.envs.rollout, policy, 2, total_steps=3 * self.front.size)
            )
        if self.snapshots and self.random.random() < 0.3:
            return self.interrupt_copying()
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


class WalkOfBatches(Walk):
    """A restart ends all rows of a batch, even those whose episode has just ended."""

    def check(self, env, action, row):
        if row.restarted:
            self.ended.discard(env)
        super().check(env, action, row)

    def reset(self, envs, unknown_steps=0):
        fragile = self.new | self.lost | self.maybe_lost
        whole = {each for env in fragile & set(envs) for each in self.batch_of(env)}
        super().reset(sorted(whole | set(envs)), unknown_steps)

    def fail_after_last_step(self):
        """To shmvec, a row's reset is a part of its batch's step."""


def walk(front, request, restarts, **options):
    with contextlib.closing((opened := front(restarts, **options)).envs):
        kind = WalkWithSpares if options.get("reset_ahead") else Walk
        kind = WalkOfBatches if opened.size > 1 else kind
        kind(opened, restarts, seed=request.node.name).run(request.config.getoption("walk"))
