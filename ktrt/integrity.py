"""Makes sure that a pack's bytes are those that were converted: at start, and while it runs."""

import contextlib
import os
import threading
from pathlib import Path

from ktformats.errors import InputError
from ktformats.files import Stamp, write_whole
from ktformats.manifest import digest
from ktformats.reader import Pack
from ktrt.backends.native.residency import guard, read_ahead
from ktrt.backends.native.topology import usable_memory
from ktrt.cache_entries import default_cache
from ktrt.console import notice, progress


def check_weights(pack: Pack, threads: int, remember: bool = False) -> None:
    """Reads every tensor. For a pack that is larger than memory, a pass is always remembered."""
    with progress("Checking the pack", pack.nbytes) as advance:
        read_ahead(pack, threads, True, advance)
    if remember or pack.nbytes > usable_memory():
        try:
            (path := _marker(pack)).parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, _identity(pack))
        except OSError as error:
            notice(f"{path} cannot be written ({error.strerror}), so each start reads the pack.")


def was_checked(pack: Pack) -> bool:
    """Whether these very files passed `check_weights`, and have not been touched since."""
    with contextlib.suppress(OSError):
        return _marker(pack).read_bytes() == _identity(pack)
    return False


def _marker(pack: Pack) -> Path:
    return default_cache() / "checked" / digest(os.fspath(pack.path.resolve()))


def _identity(pack: Pack) -> bytes:
    return digest([pack.opened_stamps, pack.manifest.to_json()]).encode()


class PackWatch:
    """Notices when a mapped file changes.

    The system stamps a file before it writes to it. So a step read only checked bytes if the
    stamps are still the same after it.
    """

    def __init__(self, pack: Pack, threads: int) -> None:
        self._pack, self._threads = pack, threads
        self._guards = guard(pack)
        self._stamps = pack.opened_stamps
        self._lock = threading.Lock()
        self._writes = 0
        self.fault: str | None = None

    def check(self) -> int:
        """Sets `fault` if the bytes differ. Returns how often a file was written with its own."""
        with self._lock:
            while not self.fault and (changed := self._changed(stamps := self._pack.stamps())):
                # A new owner, mode or name changes only the ctime.
                self._writes += any(stamps[f].mtime != self._stamps[f].mtime for f in changed)
                self._stamps = stamps
                if file := self._first_damaged(changed):
                    self.fault = (
                        f"The pack's file {file} was changed, or became unreadable, while it was "
                        "in use. Check the pack with `ktconvert verify`, and load it again."
                    )
                    notice(f"{self._pack.path / file}: {self.fault}")  # No client gets the path.
            return self._writes

    def _changed(self, stamps: dict[str, Stamp]) -> list[str]:
        return [f for f, now in stamps.items() if now != self._stamps[f] or self._guards[f].faulted]

    def _first_damaged(self, files: list[str]) -> str | None:
        pack = self._pack
        for file in files:
            if self._guards[file].faulted or self._stamps[file].size != len(pack.mappings[file]):
                return file
            names = [name for name, entry in pack.manifest.tensors.items() if entry.file == file]
            try:
                read_ahead(pack, self._threads, True, lambda _: None, names)
            except InputError:
                return file
        return None
