"""Writes a pack's files. Threads, or processes, may write different rows at the same time."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ktformats.container import plan_header
from ktformats.errors import InputError
from ktformats.manifest import Description, Manifest, TensorEntry, checksum
from ktformats.storage import Storage

_READ_BYTES = 4 << 20


class PackWriter:
    """`files` gives each file's tensors."""

    def __init__(self, folder: Path, files: Mapping[str, Mapping[str, Storage]]) -> None:
        self.folder = folder
        self.storages = {name: each for own in files.values() for name, each in own.items()}
        self._file_of = {name: file for file, tensors in files.items() for name in tensors}
        self._plans = {file: _plan(tensors) for file, tensors in files.items()}
        self._listed: dict[str, str] = {}
        self.nbytes = sum(size for _, _, size in self._plans.values())

    def allocate(self) -> None:
        """Takes all the room that the tensors need. Those already written stay; other files go."""
        self.folder.mkdir(exist_ok=True)
        for stale in set(os.listdir(self.folder)) - self._plans.keys():
            (self.folder / stale).unlink()
        for file, (header, _, size) in self._plans.items():
            with self._open(file, os.O_CREAT) as descriptor:
                os.posix_fallocate(descriptor, 0, size)
                os.ftruncate(descriptor, size)
                write_at(descriptor, header, 0)

    def write(
        self, name: str, parts: Mapping[str, np.ndarray], expert: int = 0, first_row: int = 0
    ) -> None:
        """Write a vector, or some rows of one matrix from `first_row` on, a multiple of 64."""
        file, storage = self._file_of[name], self.storages[name]
        with self._open(file) as descriptor:
            for part, array in storage.parts.items():
                room = array.nbytes // storage.experts
                start = self._plans[file][1][f"{name}.{part}"] + expert * room
                rest = np.ascontiguousarray(parts[part]).data.cast("B")
                for at, size in storage.codec.runs(part, first_row, len(rest)):
                    if at + size > room or expert >= storage.experts:
                        raise ValueError(f"{name}.{part} does not fit its place")
                    write_at(descriptor, rest[:size], start + at)
                    rest = rest[size:]

    def settle(self, name: str) -> str:
        """Makes a whole tensor durable, and returns the checksum of what its file holds."""
        file = self._file_of[name]
        with self._open(file) as descriptor:
            os.fsync(descriptor)
            starts, parts = self._plans[file][1], self.storages[name].parts
            spans = ((starts[f"{name}.{part}"], array.nbytes) for part, array in parts.items())
            return checksum(
                os.pread(descriptor, min(_READ_BYTES, size - at), start + at)
                for start, size in spans
                for at in range(0, size, _READ_BYTES)
            )

    def add_file(self, name: str, content: bytes) -> None:
        """Any manifest made after this lists the file, with its checksum."""
        with self._open(name, os.O_CREAT) as descriptor:
            write_at(descriptor, content, 0)
            os.fsync(descriptor)
        self._listed[name] = checksum([content])

    def manifest(
        self, description: Description, checksums: Mapping[str, str], verdict: str | None = None
    ) -> Manifest:
        tensors = {
            name: TensorEntry(file, self.storages[name], checksums[name])
            for name, file in self._file_of.items()
        }
        return Manifest(description, tensors, dict(self._listed), verdict)

    @contextlib.contextmanager
    def _open(self, file: str, flags: int = 0) -> Iterator[int]:
        try:
            descriptor = os.open(self.folder / file, os.O_RDWR | flags, 0o666)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError as error:
            raise InputError(
                f"{self.folder / file} could not be written: {error.strerror}. "
                "Free some space, or choose another place with -o."
            ) from None


def _plan(tensors: Mapping[str, Storage]) -> tuple[bytes, dict[str, int], int]:
    parts = [(name, part, each.codec) for name, each in tensors.items() for part in each.parts]
    return plan_header({f"{name}.{part}": codec.listing(name, part) for name, part, codec in parts})


def write_at(descriptor: int, content: bytes | memoryview, offset: int) -> None:
    rest = memoryview(content)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[written:], offset + written
