"""Ray beside a local ShmVectorEnv: bash .ci/loopback python bench/ray_collection.py"""

import os
import pickle
import time
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import ray

from shmvec import ShmVectorEnv
from shmvec.diagnostics.timing import compare, repeating
from shmvec.integrations.ray import collect
from shmvec.system.resources import usable_cpus

ENVS, LENGTH, FRAGMENTS = 16, 128, 12
MAKE = partial(gymnasium.make, "HalfCheetah-v5")


def policy_fn() -> Any:
    random = np.random.default_rng(0)
    return lambda observations: random.random((len(observations), 6), np.float32) * 2 - 1


@ray.remote(num_cpus=0)
class OneEnv:
    def __init__(self) -> None:
        self.env = gymnasium.wrappers.Autoreset(MAKE())
        self.env.reset()

    def step(self, action: np.ndarray) -> Any:
        return self.env.step(action)


def main() -> None:
    if not os.environ.get("SHMVEC_LOOPBACK"):
        raise SystemExit(__doc__)
    cpus, policy, batch = usable_cpus(), policy_fn(), np.zeros(ENVS)
    with closing(ShmVectorEnv([MAKE] * ENVS, num_workers=cpus, autoreset_mode="SameStep")) as envs:
        envs.reset(seed=0)
        node: Any = {"num_gpus": 0, "resources": {"TPU": 0}, "_node_ip_address": "127.0.0.1"}
        ray.init(
            address="local", num_cpus=cpus, include_dashboard=False, log_to_driver=False, **node
        )
        sizes = {"envs_per_actor": ENVS, "fragment_length": LENGTH, "cpus_per_actor": cpus}
        local = repeating(lambda: envs.step(policy(batch)), ENVS)
        with collect(MAKE, policy_fn, vector_kwargs={"num_workers": "auto"}, **sizes) as fragments:
            print(f"{len(pickle.dumps(next(fragments))) / ENVS / LENGTH:.0f} bytes per step")

            def on_ray(_: float) -> float:
                for _ in range(4):  # those in flight were made during the other subject's turn
                    next(fragments)
                start = time.perf_counter()
                steps = sum(next(fragments).steps for _ in range(FRAGMENTS))
                rate = steps / (time.perf_counter() - start)
                time.sleep(3 * ENVS * LENGTH / rate)  # until the actor is idle again
                return rate

            rates = compare({"local": lambda _: local(1.5), "one actor": on_ray}, 40)
    actors = [OneEnv.remote() for _ in range(ENVS)]

    def step_actors() -> Any:
        return ray.get([a.step.remote(row) for a, row in zip(actors, policy(batch), strict=True)])

    step_actors()
    rates |= compare({"one actor per env": repeating(step_actors, ENVS)}, 5)
    ray.shutdown()
    for name, rate in rates.items():
        print(f"{name}: {rate:,.0f} env steps per second")


if __name__ == "__main__":
    main()
