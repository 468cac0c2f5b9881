"""Whether shmvec's PPO learns as well as the original, with RL Baselines3 Zoo's settings.

python bench/zoo_returns.py

It prints the mean return of each run's last 20 training episodes. One run goes on each CPU.
"""

import itertools
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from stable_baselines3.common.monitor import load_results

from shmvec.system.resources import usable_cpus

STEPS = {"HalfCheetah-v4": 150_000, "CartPole-v1": 100_000}  # the Zoo's are 1,000,000 and 100,000
MODULES = "rl_zoo3.train", "shmvec.integrations.zoo"


def train(env: str, module: str, seed: int) -> str:
    arguments = f"--algo ppo --env {env} -n {STEPS[env]} --seed {seed} --eval-freq -1"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", module, "--num-threads", "1", *arguments.split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        (run,) = Path(folder).glob("logs/ppo/*")
        return f"{env}, {module}, seed {seed}: {load_results(str(run))['r'][-20:].mean():.0f}"


if __name__ == "__main__":
    jobs = itertools.product(STEPS, MODULES, range(3))
    with ThreadPoolExecutor(usable_cpus()) as pool:
        for line in pool.map(lambda job: train(*job), jobs):
            print(line, flush=True)
