"""Small files, which a user may have edited, damaged or left out, or a crash cut short."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from ktformats.errors import InputError

MAX_TEXT_BYTES = 256 << 20
_LFS_PREFIX = b"version https://git-lfs"


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Download or copy it again.")


def first_bytes(path: Path) -> bytes:
    """Enough to tell a file's format by; nothing if the path is not a file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(64)


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_PREFIX):
        raise InputError(
            f"{path} is a Git LFS pointer, not the file itself. "
            "Run `git lfs pull` in its repository, or download the model again."
        )


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path} is missing. Download or copy the whole folder again.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    content = path.read_bytes()
    refuse_lfs_pointer(path, content)
    return content


def read_text(path: Path) -> str:
    """Reads UTF-8, or the UTF-16 that Windows writes. Lines then end in \\n."""
    content = read_bytes(path)
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None


def parse_object(text: str | bytes, where: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not valid JSON ({error}). Restore or fix it.") from None
    if not isinstance(value, dict):
        raise InputError(f"{where} must hold a JSON object. Restore or fix it.")
    return value


def read_object(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), path)


def sync(*paths: Path) -> None:
    """Makes files, or the names in folders, outlast a loss of power."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(path: Path, *contents: bytes | memoryview) -> None:
    """After a crash the file is as before, or new and whole."""
    partial = path.with_name(path.name + ".new")
    with partial.open("wb") as file:
        file.writelines(contents)
    sync(partial)
    partial.replace(path)


class Stamp(NamedTuple):
    """Changes whenever its file does. No copying tool can preserve a ctime."""

    inode: int
    size: int
    mtime: int
    ctime: int


def stamp(file: Path | int) -> Stamp:
    status = os.stat(file)
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def is_count(value: object, minimum: int = 0) -> bool:
    """True and False are ints to Python, and not to us."""
    return type(value) is int and minimum <= value < 1 << 62
