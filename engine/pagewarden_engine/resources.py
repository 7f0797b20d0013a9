"""The CPUs and memory that this process may use, which in a container is not what the host has."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cpus(root: Path = _CGROUP_ROOT, membership: Path = _MEMBERSHIP) -> int:
    """Physical cores, within the affinity mask and the CPU quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu", root, membership):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota, period]:
                # Rounded down: threads that overrun the quota are all stopped, mid-step.
                limits.append(quota // period)
    return max(min(limits), 1)


def free_memory(root: Path = _CGROUP_ROOT, membership: Path = _MEMBERSHIP) -> int:
    """Bytes that can be taken without swapping or reaching a cgroup's limit."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups("memory", root, membership):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        usage = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit and usage:
            limits.append(limit[0] - usage[0] + _reclaimable(group))
    return max(min(limits), 0)


def _cgroups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """This process's group and its ancestors, under version 1 or 2. Any of them may set a limit."""
    for line in _read(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / controller if controllers else root
            group = Path(name.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _reclaimable(group: Path) -> int:
    """Cached files count as used, such as a checkpoint just downloaded, but yield on demand."""
    stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    kinds = ("active_file", "inactive_file")
    return sum(int(stats.get(f"total_{kind}", stats.get(kind, 0))) for kind in kinds)


def _numbers(path: Path) -> list[int]:
    """The file's numbers, or none if it is absent or says that there is no limit (max, -1)."""
    words = _read(path).split()
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
