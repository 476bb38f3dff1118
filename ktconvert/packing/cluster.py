"""Runs a conversion's tasks on a dask.distributed cluster that shares our file system."""

import functools
import importlib.metadata
import platform
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ktconvert.packing.packer import Packer, Task
from ktconvert.planning.encodings import Choices, plan_files
from ktconvert.sources import open_source
from ktformats.errors import InputError
from ktformats.writer import PackWriter
from ktrt.console import notice

_CONNECT_SECONDS = 10
_PATIENCE_SECONDS = 30  # Between notices that no worker is left.
# A run of tasks is a few seconds' work: long against dask's overhead, and cheap to lose.
_RUN_WEIGHTS = 1 << 25
_RUN_TASKS = 16

_opening = threading.Lock()


@dataclass(frozen=True)
class Site:
    """How a worker finds the conversion. The paths are absolute."""

    source: str
    config: Path | None
    experts: tuple[str, ...]  # Their source, if it is another.
    plan: Choices
    folder: Path
    mmproj: Path | None = None
    mtp: bool = True
    version: str = importlib.metadata.version("ktrt")


class Cluster:
    """A `Runner` on dask, which gives a lost worker's tasks to another."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise InputError(
                "--cluster needs dask.distributed, here and on each worker: "
                "pip install 'distributed>=2025.1'"
            ) from None
        self._address = address
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError):
            raise InputError(
                f"No dask scheduler answers at {address}. Start one with `dask scheduler`, and "
                "give the address that it prints."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    @property
    def threads(self) -> int:
        return sum(self._client.nthreads().values())

    def attach(self, site: Site) -> None:
        self._site = site
        notice(f"Using {self.threads} threads of the cluster at {self._address}.")

    def __call__(self, tasks: Iterable[Task]) -> Iterator[Task]:
        pending: deque[tuple[list[Task], Any]] = deque()
        window = 4 * max(self.threads, 4)
        for run in _runs(tasks):
            work = functools.partial(_do_run, self._site, run)
            pending.append((run, self._client.submit(work, pure=False)))
            if len(pending) > window:
                yield from self._finished(*pending.popleft())
        while pending:
            yield from self._finished(*pending.popleft())

    def _finished(self, run: list[Task], future: Any) -> list[Task]:
        from distributed import CancelledError, KilledWorker

        while True:
            try:
                future.result(_PATIENCE_SECONDS)
                return run
            except TimeoutError:
                if not self.threads:
                    notice(f"Waiting for a worker to join the cluster at {self._address}.")
            except KilledWorker:
                cause = "one task killed several workers. Give each more memory or fewer threads"
                break
            except ImportError as error:
                cause = f"a worker lacks {error.name}. Install this project on each"
                break
            except CancelledError:
                cause = "its scheduler was lost. Start it again"
                break
        raise InputError(f"The cluster at {self._address} failed: {cause}, and run this again.")


def _runs(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    run: list[Task] = []
    for task in tasks:
        run.append(task)
        if len(run) == _RUN_TASKS or sum(each.size for each in run) >= _RUN_WEIGHTS:
            yield run
            run = []
    if run:
        yield run


def _do_run(site: Site, run: list[Task]) -> None:
    with _opening:
        packer = _packer(site)
    for task in run:
        task(packer)


@functools.lru_cache(maxsize=2)
def _packer(site: Site) -> Packer:
    if site.version != Site.version:
        raise InputError(
            f"A worker has ktrt {Site.version}, and this machine {site.version}. "
            "Install the same on each."
        )
    for path in [*map(Path, (site.source, *site.experts)), site.mmproj, site.folder]:
        if path and not path.exists():
            raise InputError(
                f"The worker on {platform.node()} cannot see {path}. The source and the output "
                "must be on a file system that each worker mounts at the same place."
            )
    source = open_source(site.source, site.config, site.mmproj, site.mtp)
    for other in site.experts:
        source.take_experts_from(open_source(other, mtp=site.mtp, rest=source))
    return Packer(source, PackWriter(site.folder, plan_files(source, site.plan)))
