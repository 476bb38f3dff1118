"""The CPU as a device: the chosen kernels, and a pool of worker threads."""

import contextlib
import os
from collections.abc import Sequence

from ktformats.errors import InputError
from ktrt import _native
from ktrt.backends.native.topology import Cpu, Topology
from ktrt.console import notice

ISA_VARIABLE = "KTRT_ISA"
_RANKS = {"scalar": 0, "neon": 1, "avx2": 1, "avxvnni": 2, "avx512": 3, "amx": 4}


def choose_kernels() -> str:
    """The fastest kernels that this CPU runs, up to the cap in KTRT_ISA."""
    cap = os.environ.get(ISA_VARIABLE, "").strip().lower() or "amx"
    if cap not in _RANKS:
        raise InputError(f"{ISA_VARIABLE}={cap} is unknown. Use one of {', '.join(_RANKS)}.")
    return [name for name in _native.usable_kernels() if _RANKS[name] <= _RANKS[cap]][-1]


def usable_threads(wanted: int | None) -> int:
    topology = Topology.read()
    if wanted and wanted > topology.most_threads:
        notice(
            f"Using {topology.most_threads} threads, not {wanted}: no more can run at once here."
        )
    return min(wanted or topology.default_threads, topology.most_threads)


class Device:
    simulation: _native.Simulation | None = None

    def __init__(
        self, threads: int | None = None, topology: Topology | None = None, kernels: str = ""
    ) -> None:
        topology = topology or Topology.read()
        self.kernels = kernels or choose_kernels()
        self.cpus: Sequence[Cpu] = topology.worker_cpus(threads or topology.default_threads)
        self.nodes = sorted({cpu.node for cpu in self.cpus})
        # On part of a single node, the system knows better which cores are free.
        has_every_core = self.threads >= topology.default_threads
        unlimited = topology.quota >= len(topology.cpus)
        self._pinned = len(self.nodes) > 1 or (has_every_core and unlimited)
        self.machine = _native.Machine(
            self.kernels,
            [(self.nodes.index(c.node), c.number if self._pinned else -1) for c in self.cpus],
            self.simulation,
        )

    @property
    def threads(self) -> int:
        return len(self.cpus)

    def pin_calling_thread(self) -> None:
        """Pins the calling thread, which works beside the pool whenever it runs a program."""
        if self._pinned:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, {self.cpus[0].number})
