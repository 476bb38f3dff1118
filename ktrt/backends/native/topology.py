"""Which CPUs, NUMA nodes and memory this process may use, and where its threads sit."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path


@dataclass(frozen=True)
class Cpu:
    number: int
    node: int
    sibling: int  # 0 for the first hardware thread of its core.


@dataclass(frozen=True)
class Topology:
    cpus: tuple[Cpu, ...]
    quota: float = math.inf  # The CPUs' worth of time that a cgroup allows.

    @classmethod
    def read(cls, root: Path = Path("/"), allowed: Iterable[int] | None = None) -> "Topology":
        numbers = set(os.sched_getaffinity(0) if allowed is None else allowed)
        system = root / "sys/devices/system"
        node_of = {
            cpu: int(folder.name.removeprefix("node"))
            for folder in system.glob("node/node[0-9]*")
            for cpu in _cpu_list(folder / "cpulist")
        }
        cpus = []
        for number in sorted(numbers):
            core = _cpu_list(system / f"cpu/cpu{number}/topology/thread_siblings_list")
            earlier = sum(other < number for other in core & numbers)
            cpus.append(Cpu(number, node_of.get(number, 0), earlier))
        return cls(tuple(cpus), min(_cpu_quotas(root), default=math.inf))

    @property
    def most_threads(self) -> int:
        """More than this would only take turns."""
        return max(1, math.ceil(min(len(self.cpus), self.quota)))

    @property
    def default_threads(self) -> int:
        """One for each core: a second thread shares its matrix units and its memory requests."""
        cores = sum(cpu.sibling == 0 for cpu in self.cpus)
        return max(1, int(min(cores, self.quota)))

    def worker_cpus(self, threads: int) -> list[Cpu]:
        """Spread over the nodes, for their bandwidth, and over cores first; sorted by node."""
        by_node: dict[int, list[Cpu]] = {}
        for cpu in self.cpus:
            by_node.setdefault(cpu.node, []).append(cpu)
        queues = [sorted(cpus, key=lambda cpu: cpu.sibling) for cpus in by_node.values()]
        dealt = [cpu for turn in zip_longest(*queues) for cpu in turn if cpu]
        dealt.sort(key=lambda cpu: cpu.sibling)
        return sorted((dealt[i % len(dealt)] for i in range(threads)), key=lambda cpu: cpu.node)


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, or a cgroup's lower limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [int(word) for word in _words(folder / name) if word.isdigit()]
    return min(limits)


def free_memory(root: Path = Path("/")) -> tuple[int, int]:
    """The bytes that are free, and those that would be without the page cache."""
    words = _words(root / "proc/meminfo")
    free, available = (int(words[words.index(key) + 1]) for key in ("MemFree:", "MemAvailable:"))
    return free << 10, available << 10


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cpu_list(path: Path) -> set[int]:
    """The kernel's spelling: 0-3,8."""
    ranges = [part.split("-") for word in _words(path) for part in word.split(",")]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, under cgroup v2 and v1."""
    for line in _words(root / "proc/self/cgroup"):
        match line.split(":", 2):
            case [_, controllers, path] if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(path.lstrip("/"))
                yield from (mount / part for part in (group, *group.parents))


def _cpu_quotas(root: Path) -> Iterator[float]:
    for folder in _cgroup_folders(root, "cpu"):
        older = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or older:
            case [quota, period] if quota.isdigit():
                yield int(quota) / int(period)
