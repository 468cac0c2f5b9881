import time
from functools import partial

import numpy as np
import pytest
import ray
from envs import Counter
from ray.cluster_utils import Cluster
from support import run_page

from shmvec.integrations.ray import collect

pytestmark = pytest.mark.timeout(180)


@pytest.mark.parametrize("spare_cpus", [0, 1])
@pytest.mark.slow(keep=1)
def test_a_lost_node(spare_cpus, node_options):
    def policy_fn():
        node = int(ray.get_runtime_context().get_node_id()[:6], 16)
        return lambda observations: time.sleep(0.01) or np.full(len(observations), node)

    class Anywhere(Counter):
        def step(self, action):
            return super().step(0)

    node_options |= {"node_ip_address": "127.0.0.1"}
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 1 + spare_cpus, **node_options}
    )
    try:
        other = cluster.add_node(num_cpus=1, **node_options)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
        sizes = {"num_actors": 2, "envs_per_actor": 2, "fragment_length": 10}
        fragments = collect(
            partial(Anywhere, length=10**6), policy_fn, total_steps=20 * 120, seed=0, **sizes
        )
        seen = [next(fragments) for _ in range(8)]
        while len({fragment.actions[0, 0] for fragment in seen}) < 2 and len(seen) < 100:
            seen.append(next(fragments))  # under load, one actor starts later
        assert len({fragment.actions[0, 0] for fragment in seen}) == 2  # they have spread
        cluster.remove_node(other)
        seen += fragments
    finally:
        ray.shutdown()
        cluster.shutdown()
    starts = {tuple(fragment.observations[0, 0, :2]) for fragment in seen}
    assert len(seen) == len(starts) == 120
    assert len({seed for seed, _ in starts}) == 2 + spare_cpus


def test_without_a_cluster_it_starts_and_ends_its_own(node_options, monkeypatch):
    monkeypatch.setattr(
        ray, "init", partial(ray.init, _node_ip_address="127.0.0.1", **node_options)
    )
    (fragment,) = collect(Counter, lambda: lambda batch: [0], envs_per_actor=1, total_steps=128)
    assert not ray.is_initialized()
    assert fragment.observations[:, 0, 1].tolist() == list(range(128))


def test_the_manual(node_options, tmp_path):
    connect = f"import ray; ray.init('local', _node_ip_address='127.0.0.1', **{node_options})"
    run_page("docs/guides/ray.md", tmp_path, connect)
