from functools import partial

import minari
import numpy as np
import pytest
from diaries import STORABLE, Diarist, layouts, record
from gymnasium.vector import SyncVectorEnv

from shmvec.recording import (
    read_episodes,
    to_minari,
)


@layouts
@pytest.mark.parametrize("name", ["nested", "image", "bytes", "discrete"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_loads_equal_arrays(name, layout, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    record(SyncVectorEnv([partial(Diarist, STORABLE[name])] * 2), tmp_path / "in", layout=layout)
    to_minari(tmp_path / "in", "test/export-v0")
    dataset = minari.load_dataset("test/export-v0")
    assert dataset.observation_space == STORABLE[name]
    for theirs, ours in zip(dataset, read_episodes(tmp_path / "in"), strict=True):
        for field in ("observations", "actions", "rewards"):
            np.testing.assert_equal(getattr(theirs, field), getattr(ours, field))
        assert theirs.terminations.tolist() == [False] * (len(ours) - 1) + [ours.terminated]
        assert theirs.truncations[-1] == ours.truncated
