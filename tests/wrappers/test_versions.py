"""On a Gymnasium that they were not compared with, the wrappers run none of their kernels."""

import pytest
from support import run_script

SOURCE = """
    import gymnasium
    gymnasium.__version__ = sys.argv[1]
    import pickle, numpy as np, shmvec.cli
    from shmvec import wrappers
    for name in {*wrappers.__all__} - {"ActionChunk", "ClipObservation"}:
        ours, parent = getattr(wrappers, name), getattr(gymnasium.wrappers, name)
        assert pickle.loads(pickle.dumps(ours)) is ours and issubclass(ours, parent)
        print("inherits" if all(getattr(ours, each) is getattr(parent, each)
              for each in ("__init__", "step", "observation", "_get_obs") if hasattr(parent, each))
              else "compiled")
    env = wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))
    env = wrappers.ClipObservation(env, -0.5, 0.5)
    print("inherits" if env.func.func is np.clip else "compiled")
    env = gymnasium.make(env.spec)
    env.reset(seed=0)
    assert abs(env.step(0)[0]).max() == 0.5
    shmvec.cli.main(["bench", "envs:layered", "--seconds", "0.3", "--num-envs", "1"])
"""


@pytest.mark.parametrize(("version", "tested"), [("1.4.7", True), ("1.10.0rc1", False)])
def test_each_step_is_the_parents_and_bench_says_so(version, tested, tmp_path):
    out = run_script(tmp_path, SOURCE, version)
    assert out.split()[:10] == ["compiled" if tested else "inherits"] * 10
    assert (f"and this is {version}" in out) != tested
    assert ("shmvec.wrappers.Norm" in out) == tested
