"""Threads and cache are sized from the container, not the host."""

import psutil
import pytest

from pagewarden_engine.resources import free_memory, usable_cpus

MIB = 2**20
VERSION_2 = {
    "membership": "0::/pod/container\n",
    "pod/cpu.max": "150000 100000\n",
    "pod/container/cpu.max": "max 100000\n",
    "pod/memory.max": "max\n",
    "pod/container/memory.max": f"{100 * MIB}\n",
    "pod/container/memory.current": f"{60 * MIB}\n",
    "pod/container/memory.stat": f"anon 1\ninactive_file {10 * MIB}\n",
}
# Without a cgroup namespace, the container's own group is mounted at the root.
VERSION_1 = {
    "membership": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n1:name=systemd:/docker/abc\n",
    "cpu/cpu.cfs_quota_us": "50000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "memory/memory.limit_in_bytes": f"{100 * MIB}\n",
    "memory/memory.usage_in_bytes": f"{60 * MIB}\n",
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MIB}\n",
}


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root, root / "membership"


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_the_tightest_limit_holds(tmp_path, files):
    paths = lay_out(tmp_path, files)
    assert usable_cpus(*paths) == 1
    assert free_memory(*paths) == 50 * MIB


def test_without_a_limit_the_host_decides(tmp_path):
    unlimited = {"cpu/cpu.cfs_quota_us": "-1\n", "memory/memory.limit_in_bytes": f"{2**63 - 4096}"}
    paths = lay_out(tmp_path, VERSION_1 | unlimited)
    assert usable_cpus(*paths) == usable_cpus(tmp_path, tmp_path / "absent")
    assert 100 * MIB < free_memory(*paths) <= psutil.virtual_memory().total
