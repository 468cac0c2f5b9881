from functools import partial

import gymnasium
import pytest
from gymnasium.vector import AutoresetMode
from support import check_parity

from shmvec.cli import main

IDS = [
    "CartPole-v1",
    "Blackjack-v1",
    "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3",
    "HalfCheetah-v5",
    "Hopper-v5",
    "ale_py:ALE/Pong-v5",
    "minigrid:MiniGrid-GoToDoor-5x5-v0",
]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("env_id", IDS)
def test_real_env(env_id, mode):
    env_fns = [partial(gymnasium.make, env_id, max_episode_steps=25)] * 3
    check_parity(env_fns, steps=60, autoreset_mode=mode, num_workers=2)


@pytest.mark.parametrize(
    ("name", "transport"), [("ALE/Pong-v5", "zero-copy"), ("MiniGrid-Empty-5x5-v0", "pickled")]
)
def test_check_passes_them(name, transport, capsys):
    assert main(["check", name, "--steps", "20"]) == 0
    assert transport in capsys.readouterr().out
