import psutil
import pytest

from shmvec import resources

VERSIONS = {
    "0::/pod/box": {
        "pod/cpu.max": "50000 100000",
        "pod/box/cpu.max": "max 100000",
        "pod/box/memory.max": "1000",
        "pod/box/memory.current": "700",
        "pod/box/memory.stat": "anon 600\ninactive_file 100",
    },
    "2:cpu,cpuacct:/host/only\n1:memory:/box": {
        "cpu,cpuacct/cpu.cfs_quota_us": "100000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "memory/box/memory.limit_in_bytes": "1000",
        "memory/box/memory.usage_in_bytes": "700",
        "memory/box/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
    },
}


@pytest.mark.parametrize("membership", VERSIONS)
def test_cgroup_limits(membership, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    assert resources.usable_cpus() == len(psutil.Process().cpu_affinity())
    for name, text in {"cgroup": membership, **VERSIONS[membership]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (resources.usable_cpus(), resources.available_memory()) == (1, 400)
