import importlib
import types

import psutil
import pytest

from shmvec.processes.starting import safer_start
from shmvec.system import resources

V1_CPU = {"cpu.cfs_quota_us": "100000", "cpu.cfs_period_us": "100000"}
V1_MEMORY = {
    "memory.limit_in_bytes": "1000",
    "memory.usage_in_bytes": "700",
    "memory.stat": "inactive_file 1\ntotal_inactive_file 100",
}
V2_MEMORY = {"memory.current": "700", "memory.stat": "anon 600\ninactive_file 100"}

# /proc/self/cgroup; the root, folder and file system of each mount; the files in each folder.
HOSTS = {
    "version 2": (
        "0::/pod/box",
        [("/", "all", "cgroup2 cgroup2 rw")],
        {
            "all/pod": {"cpu.max": "50000 100000"},
            "all/pod/box": {"cpu.max": "max 100000", "memory.max": "1000", **V2_MEMORY},
        },
    ),
    "memory.high and slab": (
        "0::/box",
        [("/", r"my\040groups", "cgroup2 none rw")],
        {
            "my groups/box": {
                "cpu.max": "1000 100000",
                "memory.max": "5000",
                "memory.high": "1000",
                "memory.current": "700",
                "memory.stat": "active_file 40\nslab_reclaimable 60\nslab_unreclaimable 9",
            }
        },
    ),
    "version 1": (
        "2:cpu,cpuacct:/host/only\n1:memory:/box",
        [
            ("/", "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct"),
            ("/", "memory", "cgroup cgroup rw,memory"),
        ],
        {"cpu,cpuacct": V1_CPU, "memory/box": V1_MEMORY},
    ),
    "mounted in another order, and in part": (
        "2:cpuacct,cpu:/docker/a1/job\n1:memory:/docker/a1",
        [
            ("/docker/a1", "cpu,cpuacct", "cgroup cgroup rw,cpuacct,cpu"),
            ("/docker/a1", "memory", "cgroup cgroup rw,memory"),
        ],
        {"cpu,cpuacct/job": V1_CPU, "memory": V1_MEMORY},
    ),
}


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.linux("cgroups")
def test_cgroup_limits(host, tmp_path, monkeypatch):
    membership, mounts, folders = HOSTS[host]
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_MOUNTS", tmp_path / "mountinfo")
    assert resources.usable_cpus() == len(psutil.Process().cpu_affinity())
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(
        "".join(f"9 1 0:9 {root} {tmp_path}/{at} rw shared:1 - {fs}\n" for root, at, fs in mounts)
    )
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)
    assert (resources.usable_cpus(), resources.available_memory()) == (1, 400)


@pytest.mark.posix("sysconf")
def test_psutils_faults_on_macos_are_survived(monkeypatch):
    def failing(kind):
        def fail(*_):
            raise kind

        return fail

    monkeypatch.setattr("psutil.virtual_memory", failing(RuntimeError))
    monkeypatch.setattr("psutil.Process.environ", failing(SystemError))
    assert resources.available_memory() > 0
    assert importlib.import_module("shmvec.processes.posix.sweep")._marked("NO_SUCH_MARK") == []


@pytest.mark.parametrize(("platform", "method"), [("linux", "forkserver"), ("darwin", "spawn")])
def test_the_start_method_that_is_advised(platform, method, monkeypatch):
    monkeypatch.setattr("shmvec.processes.starting.sys", types.SimpleNamespace(platform=platform))
    assert f'context="{method}"' in safer_start()
