"""Sparse files that have a hub model's real headers and sizes, and zeros for its weights."""

import contextlib
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ktconvert.sources.hub.models import HubModel
from ktconvert.sources.locate import Location
from ktformats.container import MAX_HEADER_BYTES
from ktformats.errors import InputError

_CONNECTIONS = 8
_MAX_ROPE_FACTOR_BYTES = 1 << 16


@contextlib.contextmanager
def stubs(model: HubModel) -> Iterator[Location]:
    """Cached files get stubs too, so that a table saved twice still equals its copy."""
    with tempfile.TemporaryDirectory(prefix="ktconvert-") as temporary:
        folder = Path(temporary)
        try:
            for name in model.small_files:
                (folder / name).symlink_to(model.repository.folder / name)
            with ThreadPoolExecutor(_CONNECTIONS) as pool:
                list(pool.map(partial(_write, model, folder), model.weights))
            yield model.location_in(folder)
        except InputError as error:
            raise InputError(str(error).replace(temporary, model.repository.name)) from None


def _write(model: HubModel, folder: Path, name: str) -> None:
    path, size = folder / name, model.repository.files[name].size
    if not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{model.repository.name} lists {name!r}, which is outside its folder.")
    with model.repository.open(name) as file:
        ranges = _gguf_ranges(file, size, path) if model.format == "gguf" else _shard_ranges(file)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stub:
        for offset, content in ranges.items():
            stub.seek(offset)
            stub.write(content)
        stub.truncate(size)


def _shard_ranges(file: BinaryIO) -> dict[int, bytes]:
    start = file.read(8)
    length = int.from_bytes(start, "little")
    return {0: start + file.read(length if length <= MAX_HEADER_BYTES else 64)}


def _gguf_ranges(file: BinaryIO, size: int, path: Path) -> dict[int, bytes]:
    """The RoPE factors are a tensor, yet part of the config."""
    from ktconvert.sources.gguf.header import parse_header
    from ktconvert.sources.gguf.settings import ROPE_FACTORS

    header = parse_header(file, size, path)
    ranges = {0: header.content}
    if factors := header.tensors.get(ROPE_FACTORS):
        file.seek(factors.offset)
        ranges[factors.offset] = file.read(min(factors.nbytes, _MAX_ROPE_FACTOR_BYTES))
    return ranges
