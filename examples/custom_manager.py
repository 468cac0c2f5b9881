"""A vector env of your own, built from SharedBuffer and Doorbell alone.

The manager and its workers take turns with the buffers' rows. Ringing a doorbell hands the rows
over to the other side, which then sees everything that was written before the ring.
"""

import multiprocessing
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from shmvec import Doorbell, SharedBuffer


class Manager:
    def __init__(self, make: Callable[[], gymnasium.Env], n: int, workers: int = 2) -> None:
        env = make()
        reward, done = spaces.Box(-np.inf, np.inf, (), np.float64), spaces.Discrete(2)
        self.results = SharedBuffer(spaces.Tuple([env.observation_space, reward, done]), n)
        self.actions = SharedBuffer(env.action_space, n)
        env.close()
        self.go, self.done = Doorbell(workers), Doorbell(workers)
        self.rows = range(n)
        shared = make, self.actions, self.results, self.go, self.done
        self.processes = [
            multiprocessing.Process(
                target=work, args=(*shared, w, self.rows[w::workers]), daemon=True
            )
            for w in range(workers)
        ]
        for process in self.processes:
            process.start()
        self.first_observations = self.collect()[0]

    def step(self, actions: Any) -> Any:
        """Returns (observations, rewards, dones). An env that is done has already been reset."""
        self.actions.write_batch(actions)
        for worker in range(self.go.n):
            self.go.ring(worker)
        return self.collect()

    def collect(self) -> Any:
        while not self.done.wait_all(timeout=0.5):
            if not all(process.is_alive() for process in self.processes):
                raise RuntimeError("a worker has died")
        return self.results.gather(self.rows)

    def close(self) -> None:
        for process in self.processes:
            process.terminate()
            process.join()


def work(make: Any, actions: Any, results: Any, go: Any, done: Any, me: int, rows: range) -> None:
    envs = {row: make() for row in rows}
    for row, env in envs.items():
        results.write(row, (env.reset(seed=row)[0], 0.0, 0))
    while True:
        done.ring(me)
        go.wait(me)
        for row, env in envs.items():
            observation, reward, terminated, truncated, _ = env.step(actions.read_row(row))
            if terminated or truncated:
                observation, _ = env.reset()
            results.write(row, (observation, reward, int(terminated or truncated)))


if __name__ == "__main__":
    manager = Manager(partial(gymnasium.make, "CartPole-v1"), 16)
    episodes = sum(manager.step(np.random.randint(2, size=16))[2].sum() for _ in range(1000))
    manager.close()
    print(f"{episodes} episodes in 16000 steps")
