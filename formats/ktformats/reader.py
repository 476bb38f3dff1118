"""Opens a pack. Every shape and offset is checked here, before an array is handed out."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ktformats.container import Array, Placed, read_header
from ktformats.errors import CheckError, InputError
from ktformats.files import Stamp, is_count, read_bytes, read_object, stamp
from ktformats.manifest import MANIFEST_FILE, REPORT_FILE, REPORT_FILES, Manifest, checksum
from ktformats.storage import Storage

_ALIGNMENT = 64
_NUMPY_TYPES = {"U8": "u1", "I8": "i1", "I32": "<i4", "BF16": "<u2", "F16": "<f2", "F32": "<f4"}


def view(mapping: mmap.mmap, placed: Placed) -> np.ndarray:
    return np.ndarray(placed.array.shape, _NUMPY_TYPES[placed.array.dtype], mapping, placed.offset)


def empty_part(array: Array) -> np.ndarray:
    """Memory of our own, aligned as a mapped part is."""
    return view(mmap.mmap(-1, array.nbytes, flags=mmap.MAP_PRIVATE), Placed(array, 0))


class Pack:
    """Read-only views of a pack's mapped files.

    The converter passes the `manifest` of a pack that it has not yet sealed.
    """

    def __init__(self, path: Path, manifest: Manifest | None = None) -> None:
        self.path = path
        self.manifest = manifest or _read_manifest(path)
        self.description = self.manifest.description
        files = sorted({entry.file for entry in self.manifest.tensors.values()})
        headers = {file: read_header(path / file) for file in files}
        # These follow a file that is moved or unlinked, as its mapping does.
        self._descriptors = {file: self._open(file) for file in files}
        self.opened_stamps = self.stamps()
        self.mappings = {
            file: mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
            for file, descriptor in self._descriptors.items()
        }
        self._parts = {
            name: self._view_parts(name, headers[entry.file])
            for name, entry in self.manifest.tensors.items()
        }
        self._replaced: dict[str, dict[str, np.ndarray]] = {}
        self.copies: dict[str, list[dict[str, np.ndarray]]] = {}  # Tensors in a backend's layout.

    @property
    def nbytes(self) -> int:
        """The size of the files that hold tensors."""
        return sum(len(mapping) for mapping in self.mappings.values())

    def stamps(self) -> dict[str, Stamp]:
        """The stamps of the mapped files, as they are now."""
        return {file: stamp(descriptor) for file, descriptor in self._descriptors.items()}

    def release(self) -> None:
        """Leaves the pages read so far to the page cache, so that they no longer count as ours."""
        self.copies.clear()
        for mapping in self.mappings.values():
            mapping.madvise(mmap.MADV_DONTNEED)

    def storage(self, name: str) -> Storage:
        return self.manifest.tensors[name].storage

    def parts(self, name: str) -> dict[str, np.ndarray]:
        return self._replaced.get(name) or self._parts[name]

    def replace_parts(self, name: str, copies: dict[str, np.ndarray]) -> None:
        """`parts` then gives these, and their bytes in the file leave the page cache."""
        self._replaced[name] = self._parts[name] | copies
        self.uncache(name, copies)

    def uncache(self, name: str, parts: Iterable[str] = ()) -> None:
        """Drops these parts of a tensor, or all, from the page cache."""
        file = self.manifest.tensors[name].file
        for first, size in self._ranges(name, parts):
            self.mappings[file].madvise(mmap.MADV_DONTNEED, first, size)
            os.posix_fadvise(self._descriptors[file], first, size, os.POSIX_FADV_DONTNEED)

    def read_on_demand(self, name: str) -> None:
        """A fault in this tensor then reads one page, and nothing ahead."""
        mapping = self.mappings[self.manifest.tensors[name].file]
        for first, size in self._ranges(name, ()):
            mapping.madvise(mmap.MADV_RANDOM, first, size)
            with contextlib.suppress(OSError):  # A kernel may have no huge pages.
                mapping.madvise(mmap.MADV_NOHUGEPAGE, first, size)

    def _ranges(self, name: str, parts: Iterable[str]) -> Iterator[tuple[int, int]]:
        """Gives the offset and size of each part in its file, from the start of a page."""
        base = np.frombuffer(self.mappings[self.manifest.tensors[name].file], np.uint8).ctypes.data
        for part in (self._parts[name][each] for each in parts or self._parts[name]):
            start = part.ctypes.data - base
            yield start - start % mmap.PAGESIZE, start % mmap.PAGESIZE + part.nbytes

    def expect_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse a missing, extra or misshapen tensor."""
        held = {name: entry.storage.shape for name, entry in self.manifest.tensors.items()}
        for name in (*shapes, *held):
            if held.get(name) != shapes.get(name):
                found, wanted = (list(s[name]) if name in s else "absent" for s in (held, shapes))
                raise self.damaged(
                    MANIFEST_FILE, f"tensor {name} is {found}, and by the config it is {wanted}"
                )

    def verify_small_files(self) -> None:
        """Checks the manifest, and the files that it lists."""
        if not self.manifest.intact:
            raise InputError(
                f"{self.path / MANIFEST_FILE} does not match its checksum: it was edited or is "
                "damaged. Copy the pack again, or change the source's settings and convert that."
            )
        for name in self.manifest.files:
            if name not in REPORT_FILES or (self.path / name).exists():
                self.read_file(name)

    def verify_tensor(self, name: str) -> None:
        """Reads all of the tensor, without holding the GIL."""
        entry = self.manifest.tensors[name]
        if checksum(self._parts[name].values()) != entry.checksum:
            raise self.damaged(entry.file, f"tensor {name} does not match its checksum")

    def read_file(self, name: str) -> bytes:
        """A file that the manifest lists, checked."""
        if name not in self.manifest.files:
            raise self.damaged(MANIFEST_FILE, f"it does not list {name}")
        content = read_bytes(self.path / name)
        if checksum([content]) != self.manifest.files[name]:
            raise self.damaged(name, "it does not match its checksum")
        return content

    def report(self) -> dict[str, Any] | None:
        return _report(self.path, self.manifest)

    def routing_counts(self) -> dict[int, list[int]]:
        """How many of the parity text's tokens chose each routed expert, layer by layer."""
        layers = (self.report() or {}).get("layers")
        entries = layers if isinstance(layers, list) else []
        recorded = [e.get("expert_tokens") if isinstance(e, dict) else None for e in entries]
        return {
            index: counts
            for index, counts in enumerate(recorded)
            if (entry := self.manifest.tensors.get(f"layers.{index}.experts.gate"))
            and isinstance(counts, list)
            and len(counts) == entry.storage.experts
            and all(map(is_count, counts))
        }

    def _open(self, file: str) -> int:
        descriptor = os.open(self.path / file, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _view_parts(self, name: str, header: Mapping[str, Placed]) -> dict[str, np.ndarray]:
        entry = self.manifest.tensors[name]
        views = {}
        for part, array in entry.storage.parts.items():
            start = _start(entry.storage.codec.listing(name, part), header)
            if start is None or start % _ALIGNMENT:
                raise self.damaged(entry.file, f"{name}.{part} is not as the manifest describes")
            views[part] = view(self.mappings[entry.file], Placed(array, start))
        return views

    def damaged(self, file: str, cause: str) -> InputError:
        return InputError(
            f"{self.path / file} is damaged: {cause}. Copy or convert the pack again."
        )


def _start(listing: Iterable[tuple[str, Array]], header: Mapping[str, Placed]) -> int | None:
    """Where the arrays start, if they lie end to end."""
    start = None
    for index, (name, array) in enumerate(listing):
        if start is None and name in header:
            start = header[name].offset
        if start is None or header.get(name) != Placed(array, start + index * array.nbytes):
            return None
    return start


def _report(folder: Path, manifest: Manifest) -> dict[str, Any] | None:
    """parity.json, if the pack has one. The verdict in the manifest outlives that file."""
    report = read_object(folder / REPORT_FILE) if (folder / REPORT_FILE).exists() else None
    return (report or {}) | {"verdict": manifest.verdict} if manifest.verdict else report


def has_failed(folder: Path) -> bool:
    """Whether the folder is known to hold a pack that failed its parity check."""
    try:
        return (_report(folder, _read_manifest(folder)) or {}).get("verdict") == "fail"
    except InputError:
        return False


def refuse_if_failed(report: Mapping[str, Any], pack: Path) -> None:
    match report:
        case {"verdict": "fail", "findings": [{"message": message, "fix": fix}, *_]}:
            raise CheckError(f"{pack} fails its parity check. {message} {fix}")
        case {"verdict": "fail"}:
            raise CheckError(f"{pack} fails its parity check: see its {REPORT_FILE}.")


def _read_manifest(path: Path) -> Manifest:
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give the folder that ktconvert wrote.")
    if not (path / MANIFEST_FILE).exists():
        raise InputError(
            f"{path} has no {MANIFEST_FILE}, so it is not a pack, or its conversion or copy did "
            "not finish. Run ktconvert to make one."
        )
    return Manifest.read(path / MANIFEST_FILE)
