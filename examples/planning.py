"""Runs HalfCheetah by planning with the cross-entropy method. Nothing is learnt.

python examples/planning.py

Each plan is tried on a copy of the running env, which `restore` makes from a snapshot.
"""

import argparse

import numpy as np

import shmvec

HOLD = 2  # the steps for which each action of a plan lasts


def play(envs, snapshot, plans):
    """Plays one plan in each row, from the snapshot on. Returns each one's reward."""
    envs.restore(snapshot)
    return sum(envs.step(actions)[1] for actions in plans.repeat(HOLD, 1).swapaxes(0, 1))


def improve(envs, snapshot, mean, rounds, random):
    """Draws plans around `mean`, and moves it to the best of them. Returns the best plan."""
    spread, plans, rewards = 0.7, np.empty((0, *mean.shape), np.float32), np.empty(0)
    for _ in range(rounds):
        drawn = random.normal(mean, spread, (envs.num_envs, *mean.shape)).clip(-1, 1)
        plans = np.concatenate([plans, drawn := drawn.astype(np.float32)])
        rewards = np.concatenate([rewards, play(envs, snapshot, drawn)])
        elite = plans[rewards.argsort()[-4:]]
        mean, spread = elite.mean(0), elite.std(0) + 0.1
    return elite[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--rounds", type=int, default=4, help="of the method, for each plan")
    options = parser.parse_args()
    random, taken = np.random.default_rng(0), 3  # of a plan's 6 actions, this many are taken

    # A snapshot is a whole process, so each env needs one of its own.
    with shmvec.make_vec("HalfCheetah-v5", 12, vector_kwargs={"num_workers": None}) as envs:
        envs.reset(seed=0)
        snapshot, plan, total = envs.snapshot(0), np.zeros((6, 6), np.float32), 0.0
        chance = random.uniform(-1, 1, (envs.num_envs, options.steps // HOLD, 6))
        print(f"random actions: {play(envs, snapshot, chance).mean():.0f}")
        for _ in range(options.steps // (taken * HOLD)):
            plan = improve(envs, snapshot, plan, options.rounds, random)
            total += play(envs, snapshot, np.stack([plan[:taken]] * envs.num_envs))[0]
            snapshot = envs.snapshot(0)
            plan = np.concatenate([plan[taken:], np.zeros_like(plan[:taken])])
        print(f"planning: {total:.0f}")


if __name__ == "__main__":
    main()
