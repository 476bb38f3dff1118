"""A pack as one file: a zstandard stream around a tar of its files, the manifest first."""

import contextlib
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

import zstandard

from ktconvert.targets import AUTO, parse_target
from ktconvert.verification import check_alone, check_sums
from ktformats.container import MAX_HEADER_BYTES, PAGE_BYTES
from ktformats.destination import check_destination, publish_pack
from ktformats.errors import CheckError, InputError
from ktformats.files import MAX_TEXT_BYTES, first_bytes, parse_object, sync
from ktformats.manifest import MANIFEST_FILE, REPORT_FILES, Manifest
from ktformats.reader import Pack
from ktformats.staging import Staging, require_room
from ktrt.backends.native.device import Device, usable_threads
from ktrt.console import progress, size_text

SUFFIX = ".tar.zst"

_COPY_BYTES = 4 << 20


def is_archive(path: Path) -> bool:
    named = path.is_file() and path.name.endswith(SUFFIX)
    return named or first_bytes(path).startswith(zstandard.FRAME_HEADER)


def write(folder: Path, output: Path | None, threads: int | None, replace: bool) -> Path:
    pack, threads = Pack(folder), usable_threads(threads)
    output = output or Path(folder.resolve().name + SUFFIX)
    _check_output(output, replace)
    check_sums(pack, threads)
    names = [name for name in _size_limits(pack.manifest) if (folder / name).exists()]
    total = sum((folder / name).stat().st_size for name in names)
    require_room(output, total)
    compressor = zstandard.ZstdCompressor(level=1, threads=threads, write_checksum=True)
    with Staging(output) as staging, progress("Archiving", total) as advance:
        partial = staging.folder / "archive"
        with (
            compressor.stream_writer(partial.open("wb")) as stream,
            tarfile.open(fileobj=stream, mode="w|") as tar,
        ):
            for name in names:
                # No owner and no time: the same pack, the same bytes.
                member = tarfile.TarInfo(name)
                member.size = (folder / name).stat().st_size
                with (folder / name).open("rb") as file:
                    tar.addfile(member, file)
                advance(member.size)
        sync(partial)
        _check_output(output, replace)
        partial.replace(staging.destination)
        sync(staging.destination.parent)
    return output


def _check_output(output: Path, replace: bool) -> None:
    if not os.path.lexists(output):
        return
    if not _is_our_own(output):
        raise InputError(
            f"{output} exists, and `ktconvert archive` did not write it. "
            "Choose another place with -o."
        )
    if not replace:
        raise InputError(f"{output} exists. Pass --force to replace it.")


def _is_our_own(path: Path) -> bool:
    """A tar that somebody made of a pack may hold more than the pack, and has its files' times."""
    if path.is_file():
        with contextlib.suppress(InputError), _opened(path) as tar:
            _read_manifest(tar, first := tar.next(), path)
            return first is not None and first.mtime == 0
    return False


def unpack(
    path: Path,
    output: Path | None,
    target: str | None,
    replace: bool,
    dry_run: bool = False,
    size: int | None = None,
) -> str:
    """Writes only plain files that the manifest names, and none larger than it allows."""
    output = output or Path(
        path.name.removesuffix(SUFFIX) + "-pack" * (not path.name.endswith(SUFFIX))
    )
    with _opened(path) as tar:
        content, manifest = _read_manifest(tar, tar.next(), path)
        held = manifest.description.target
        if target and parse_target(target) not in (held, AUTO):
            raise InputError(f"{path} holds a pack made with --to {held}. Use --to auto.")
        if size:
            raise InputError(f"{path} holds a finished pack, of {held}. Leave out --size.")
        nbytes = sum(entry.storage.nbytes for entry in manifest.tensors.values())
        if dry_run:
            return f"Pack     {output} ({held}, {size_text(nbytes)})"
        check_destination(output, replace, manifest.file_names)
        with Staging(output) as staging, progress("Unpacking", nbytes) as advance:
            staging.clear()
            require_room(output, nbytes)
            (folder := staging.folder / "pack").mkdir()
            limits = _size_limits(manifest)
            del limits[MANIFEST_FILE]
            while member := tar.next():
                if not member.isreg() or member.name not in limits:
                    raise _damaged(path, f"{member.name[:200]!r} is no file of the pack")
                with (folder / member.name).open("xb") as file:
                    stream = _content(tar, member, path, limits.pop(member.name))
                    shutil.copyfileobj(stream, file, _COPY_BYTES)
                advance(member.size)
            while tar.fileobj.read(_COPY_BYTES):  # The stream's checksum comes at its end.
                pass
            (folder / MANIFEST_FILE).write_bytes(content)
            try:
                check_alone(Pack(folder), Device())
            except (CheckError, InputError) as error:
                cause = str(error).replace(f"{folder}/", "").replace(str(folder), "the pack")
                raise CheckError(f"{path} does not unpack to a sound pack: {cause}") from None
            publish_pack(staging, folder, replace)
    return str(output)


def _read_manifest(
    tar: tarfile.TarFile, first: tarfile.TarInfo | None, path: Path
) -> tuple[bytes, Manifest]:
    if not (first and first.isreg() and first.name == MANIFEST_FILE):
        raise _damaged(path, f"it does not start with a pack's {MANIFEST_FILE}")
    content = _content(tar, first, path, MAX_TEXT_BYTES).read()
    return content, Manifest.parse(parse_object(content, path), path)


def _size_limits(manifest: Manifest) -> dict[str, int]:
    """The largest size of each file that the pack may have, in the archive's order."""
    small = [MANIFEST_FILE, *manifest.files, *REPORT_FILES]
    limits = dict.fromkeys(small, MAX_TEXT_BYTES)
    for entry in manifest.tensors.values():
        padding = len(entry.storage.parts) * PAGE_BYTES
        limits[entry.file] = (
            limits.get(entry.file, MAX_HEADER_BYTES) + entry.storage.nbytes + padding
        )
    return limits


class _Member(tarfile.TarInfo):
    """tarfile reads an extended header whole, at whatever size it claims."""

    @classmethod
    def frombuf(cls, *given: Any) -> Self:
        member = super().frombuf(*given)
        if member.type == tarfile.GNUTYPE_SPARSE or (not member.isreg() and member.size > 1 << 16):
            raise tarfile.ReadError("a header is sparse or too long")
        return member


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with (
            zstandard.ZstdDecompressor().stream_reader(path.open("rb")) as stream,
            tarfile.open(fileobj=stream, mode="r|", tarinfo=_Member) as tar,
        ):
            yield tar
    except (tarfile.TarError, zstandard.ZstdError, RecursionError) as error:
        raise _damaged(path, f"it is cut short or damaged ({error})") from None


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path, limit: int) -> IO[bytes]:
    if member.size > limit or not (stream := tar.extractfile(member)):
        raise _damaged(path, f"{member.name} is larger than its manifest allows")
    return stream


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} cannot be unpacked: {cause}. Copy it again, or make it with `ktconvert archive`."
    )
