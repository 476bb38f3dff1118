"""Output is built aside, and moved to its destination only when it is whole."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Self

from ktformats.errors import InputError
from ktformats.files import read_object, sync, write_whole

SUFFIX = ".partial"
INNER_FOLDER = f"ktconvert{SUFFIX}"

_MARK = ".ktconvert-staging"
_MOVES = "moves.json"
_REPLACED = "replaced"
_OWN_NAME = re.compile(
    r"(journal|moves)\.json(\.new)?|(pack|scratch)(-[0-9a-f]{16})?|archive|export|replaced"
)


def free_bytes(path: Path) -> int:
    """The room on the disk that holds, or would hold, the path."""
    whole = path.resolve()
    return shutil.disk_usage(next(p for p in (whole, *whole.parents) if p.exists())).free


def require_room(destination: Path, nbytes: int) -> None:
    if (free := free_bytes(destination)) < nbytes:
        raise InputError(
            f"{destination} needs {nbytes / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB "
            "free. Free some, or choose another with -o."
        )


def recover(destination: Path) -> None:
    """Puts back what a replacement had moved when it was killed."""
    staging = Staging(destination)
    if (staging.folder / _MOVES).exists():
        with staging:
            staging.keep = True


class Staging:
    """Holds a work folder against other writers. Leaving removes it, unless `keep`.

    It is `DESTINATION.partial`, or lies inside a destination that is already a folder: that may be
    a mount point, or the only place that we can write to, or be private.
    """

    def __init__(self, destination: Path) -> None:
        self.destination = destination.resolve()
        self.folder = Path(f"{self.destination}{SUFFIX}")
        if self.destination.is_dir() and not os.path.exists(self.folder / _MARK):
            self.folder = self.destination / INNER_FOLDER
        self.keep = False

    def __enter__(self) -> Self:
        mark = self.folder / _MARK
        self.folder.mkdir(parents=True, exist_ok=True)
        if os.listdir(self.folder) and not mark.exists():
            raise InputError(f"{self.folder} is in the way. Move it, or choose another -o.")
        self._lock = os.open(mark, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have removed the file between our opening and our locking it.
            if not os.path.samestat(os.fstat(self._lock), mark.stat()):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            os.close(self._lock)
            raise InputError(
                f"Another conversion is writing {self.destination}. Wait for it, or stop it."
            ) from None
        self._move_back()
        return self

    def __exit__(self, *exception: object) -> None:
        # While moves are listed, this folder may hold the only copy of the old files.
        if not (self.keep or (self.folder / _MOVES).exists()):
            self.clear()
            with contextlib.suppress(OSError):  # Somebody has put a file of their own in it.
                if os.listdir(self.folder) == [_MARK]:
                    (self.folder / _MARK).unlink()
                    self.folder.rmdir()
        os.close(self._lock)

    def clear(self) -> None:
        for name in filter(_OWN_NAME.fullmatch, os.listdir(self.folder)):
            if (path := self.folder / name).is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()

    def publish(self, built: Path, replaced: Collection[str], last: str) -> None:
        """Moves a folder's files to the destination, in place of the `replaced` ones there.

        The file called `last` marks the output as whole, so it is the first out and the last in.
        """
        names = sorted(os.listdir(built), key=last.__eq__)
        sync(*(built / name for name in names), built)
        if self.destination.exists():
            self._exchange(built, sorted(replaced, key=last.__ne__), names)
        else:
            built.rename(self.destination)
            sync(self.destination.parent)
        self.keep = False

    def _exchange(self, built: Path, old: list[str], new: list[str]) -> None:
        """Old files are unlinked, never overwritten, so a server that maps them runs on."""
        shutil.rmtree(self.folder / _REPLACED, ignore_errors=True)
        (self.folder / _REPLACED).mkdir()
        moves = {"built": built.name, "old": old, "new": new}
        write_whole(self.folder / _MOVES, json.dumps(moves).encode())
        try:
            _move(old, self.destination, self.folder / _REPLACED)
            _move(new, built, self.destination)
            sync(self.destination)
        except BaseException:
            self._move_back()
            raise
        (self.folder / _MOVES).unlink()
        sync(self.folder)

    def _move_back(self) -> None:
        if (path := self.folder / _MOVES).exists():
            moves = read_object(path)
            _move(reversed(moves["new"]), self.destination, self.folder / moves["built"])
            _move(reversed(moves["old"]), self.folder / _REPLACED, self.destination)
            path.unlink()


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    """Overwrites nothing, and so can be repeated."""
    for name in names:
        if os.path.lexists(source / name) and not os.path.lexists(target / name):
            shutil.move(source / name, target / name)
