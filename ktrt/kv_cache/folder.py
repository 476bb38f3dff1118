"""The prompt cache's files: one for each block, private, checksummed and within a size limit.

Any number of processes may share a folder. They write in turn, under a lock that dies with its
holder, and read with no lock.
"""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import re
import shutil
import stat
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ktformats.errors import InputError
from ktrt.ops import CacheKind

_SUBFOLDER = "ktrt-prompts"  # The folder that the user names may be shared, or hold other files.
_PARTIAL, _USAGE = "partial.ktkv", "usage.ktkv"
_ENTRY = re.compile(r"(\d{1,9})-[0-9a-f]{40}\.ktkv")
_HEADER = struct.Struct("<16sQQ")  # The checksum, and the bytes and parts that follow.
_AFTER_EVICTION = 0.9  # Of the limit, so that the folder is seldom listed.
_LEFT_FREE = 2 << 30
_CLOCK_SKEW = 60 * 10**9


class Key(NamedTuple):
    kind: CacheKind
    page: int
    prefix: bytes  # The hash of all tokens up to that page's end.


def private_folder(parent: Path) -> Path:
    """Makes the folder for the files, or checks it."""
    path = parent / _SUBFOLDER
    try:
        parent.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, f"{_SUBFOLDER} in it is a link or another user's")
        if status.st_mode & 0o077:
            path.chmod(0o700)
    except OSError as error:
        cause = "It is not a folder" if error.errno == errno.EEXIST else error.strerror
        raise InputError(
            f"{parent} cannot hold the prompt cache: {cause}. "
            "Give --prompt-cache-dir a folder that you can write to."
        ) from None
    return path


class Folder:
    """Blocks that were written under another `identity` are never found, but share the limit.

    A file's mtime is its last use. The oldest go first, and among equals the later pages. Each use
    of a page is also a use of those before it, so a prefix outlives its tails.
    """

    def __init__(self, parent: Path, identity: bytes, limit: int) -> None:
        self.path = private_folder(parent.absolute())
        self._identity, self._limit = identity, limit
        self._buffers = threading.local()
        self._refused = (0, 0)  # The time of use and the page of the last block that had no room.

    def __contains__(self, key: Key) -> bool:
        return os.access(f"{self.path}/{self._name(key)}", os.R_OK)

    def read(self, key: Key) -> list[memoryview] | None:
        """Gives None unless the file is sound. The parts last until this thread's next read."""
        name = self._name(key)
        try:
            with open(self.path / name, "rb", opener=_open) as file:
                checksum, size, count = _HEADER.unpack(file.read(_HEADER.size))
                if _HEADER.size + size != os.fstat(file.fileno()).st_size:
                    return None
                if len(getattr(self._buffers, "own", ())) < size:
                    self._buffers.own = np.empty(size, np.uint8).data
                body = self._buffers.own[:size]
                if file.readinto(body) != size or checksum != _checksum(name, count, [body]):
                    return None
        except (OSError, struct.error):
            return None
        ends = itertools.accumulate(struct.unpack_from(f"<{count}Q", body), initial=8 * count)
        return [body[start:end] for start, end in itertools.pairwise(ends)]

    def touch(self, key: Key, used: int) -> bool:
        """Notes a use, in nanoseconds since the epoch. Returns whether the file is there."""
        path = f"{self.path}/{self._name(key)}"
        try:
            status = os.lstat(path)
        except OSError:
            return False
        if _last_use(status) < used:
            with contextlib.suppress(OSError):
                os.utime(path, ns=(used, used), follow_symlinks=False)
        return True

    def write(self, key: Key, parts: Sequence[bytes], used: int) -> bool:
        """Returns whether there was room. With no fsync, a power cut may leave a damaged file."""
        if used == self._refused[0] and key.page > self._refused[1]:
            return False
        name = self._name(key)
        body = [struct.pack(f"<{len(parts)}Q", *map(len, parts)), *parts]
        size = sum(map(len, body))
        header = _HEADER.pack(_checksum(name, len(parts), body), size, len(parts))
        size += len(header)
        with self._locked():
            usage = self._usage()
            with contextlib.suppress(FileNotFoundError):
                old = os.lstat(self.path / name)
                used, size = max(used, _last_use(old)), size - old.st_size
            if usage is None or usage + size > self._room(usage):
                usage = self._evict(size, (used, -key.page))
            fits = usage + size <= self._room(usage)
            self._set_usage(usage + size * fits)  # First, so that a kill cannot leave it too low.
            if not fits:
                self._refused = used, key.page
                return False
            partial = self.path / _PARTIAL
            try:
                with open(partial, "xb", opener=_open) as file:
                    file.writelines([header, *body])
                os.utime(partial, ns=(used, used))
                partial.replace(self.path / name)
            finally:
                partial.unlink(missing_ok=True)
        return True

    def tidy(self) -> None:
        """Removes what a killed process left, and applies a limit that was lowered."""
        with self._locked():
            self._set_usage(self._evict(0, (time.time_ns() + _CLOCK_SKEW, 0)))

    def _name(self, key: Key) -> str:
        label = f":{key.kind.name}:{key.kind.window}:".encode()
        digest = hashlib.sha256(self._identity + label + key.prefix).hexdigest()
        return f"{key.page}-{digest[:40]}.ktkv"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        private_folder(self.path.parent)  # The user may have deleted it.
        with open(self.path / _USAGE, "ab", opener=_open) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (self.path / _PARTIAL).unlink(missing_ok=True)
            yield

    def _usage(self) -> int | None:
        """Gives the bytes of all entries, as the last writer of any process counted them."""
        with open(self.path / _USAGE, "rb", opener=_open) as file:
            text = file.read(21)
        return int(text) if len(text) == 20 and text.isdigit() else None

    def _set_usage(self, usage: int) -> None:
        with open(self.path / _USAGE, "r+b", opener=_open) as file:
            file.write(b"%020d" % max(0, usage))
            file.truncate()

    def _room(self, usage: int) -> int:
        disk = shutil.disk_usage(self.path)
        return min(self._limit, usage + disk.free - min(_LEFT_FREE, disk.total // 20))

    def _evict(self, wanted: int, rank: tuple[int, int]) -> int:
        """Makes room at the cost of entries of a lower rank. Returns the bytes that are left."""
        entries = []
        for name in os.listdir(self.path):
            if found := _ENTRY.fullmatch(name):
                with contextlib.suppress(FileNotFoundError):
                    if stat.S_ISREG((status := os.lstat(f"{self.path}/{name}")).st_mode):
                        entries.append(((_last_use(status), -int(found[1])), status.st_size, name))
        usage = sum(size for _, size, _ in entries)
        room = self._room(usage)
        if usage + wanted > room and wanted <= max(0, room):
            goal = min(room - wanted, _AFTER_EVICTION * room)
            for own_rank, size, name in sorted(entries):
                if usage <= goal or own_rank >= rank:
                    break
                (self.path / name).unlink(missing_ok=True)
                usage -= size
        return usage


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _last_use(status: os.stat_result) -> int:
    """A file from the future would never be evicted."""
    return status.st_mtime_ns if status.st_mtime_ns < time.time_ns() + _CLOCK_SKEW else 0


def _checksum(name: str, count: int, body: Sequence[bytes | memoryview]) -> bytes:
    """It covers the name, so that one block's file cannot pass for another's."""
    digest = xxhash.xxh3_128(f"{name}:{count}:".encode())
    for part in body:
        digest.update(part)
    return digest.digest()
