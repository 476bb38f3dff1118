"""Catches a download that did not finish: its files may have their full size, and zeros within.

The hub's hash settles it, where that is at hand. Otherwise a model's own zeros differ from a
download's in that they fill whole rows, and few of them, or lie in a few of the routed experts.
"""

import hashlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ktconvert.sources.checkpoint import Extent, read_array
from ktconvert.sources.source import DamagedTensorError, Source
from ktconvert.workers import Workers
from ktrt.console import progress
from ktrt.ops import Weight

# The hub's cache and Ollama's name a file by its hash.
_BLOB = re.compile(r".*/(?:models--[^/]+/blobs/|blobs/sha256[-:])([0-9a-f]{64})")
_DOWNLOAD_NOTE = re.compile(r"\w+\s+(\w+)\s+(\d+\.?\d*)")
_READ_BYTES = 16 << 20
_BLOCK_BYTES = 512
_SHORTEST_HOLE = 4096
# Where rounding turns small weights into zero bytes, short runs prove nothing.
_SHORTEST_ROUNDED_HOLE = 1 << 20
_SPILL_BYTES = 32  # The row beside a dead one may start or end with a few zeros.
_FEW_ROWS, _MOST_ROWS = 8, 1024  # Between these, an eighth of a matrix's rows may be dead in a run.

_Run = tuple[int, int]


def require_complete(source: Source, threads: int, allow_zeros: bool) -> None:
    """Reads all of the source's weights once."""
    extents = {weight: source.extents(weight) for weight in source.model.weights}
    arrays = list(dict.fromkeys(extent for own in extents.values() for extent in own))
    hashes = {path: _expected_sha256(source, path) for path in {each.path for each in arrays}}
    hashed = {path: sha256 for path, sha256 in sorted(hashes.items()) if sha256}
    scanned = [] if allow_zeros else [each for each in arrays if each.path not in hashed]
    total = sum(path.stat().st_size for path in hashed) + sum(each.nbytes for each in scanned)
    with progress("Checking the source", total) as advance, Workers(threads) as workers:
        wrong = []
        for path, found in zip(hashed, workers.map(_sha256, hashed), strict=True):
            advance(path.stat().st_size)
            wrong += [path] * (found != hashed[path])
        scanned += [each for each in arrays if each.path in wrong[:1]]  # To name a tensor.
        runs = {}
        for extent, own in zip(scanned, workers.map(_zero_runs, scanned), strict=True):
            advance(extent.nbytes)
            runs[extent] = own
    fix = "Download it again. If the model is meant to be so, pass --allow-zeros to ktconvert."
    if wrong:
        fix = "Delete it and download it again. If you changed it on purpose, convert a copy."
    for weight, own_extents in extents.items():
        if known := {extent: runs[extent] for extent in own_extents if extent in runs}:
            for extent, cause in _holes(source, weight, known):
                raise DamagedTensorError(
                    f"{extent.path}: tensor {extent.name} {cause}, as after an unfinished "
                    f"download. {fix}"
                )
    if wrong:
        raise DamagedTensorError(f"{wrong[0]} does not have the SHA-256 that the hub gave. {fix}")


def _expected_sha256(source: Source, path: Path) -> str | None:
    if Path(f"{path}.aria2").exists():
        raise DamagedTensorError(f"{path}.aria2 shows that {path.name} is unfinished. Resume it.")
    locations = filter(None, (source.location, source.experts_location))
    hashes = [each.sha256.get(path, "") for each in locations]
    # Only one link is followed: the hub's next may lead to a file that is named by another hash.
    target = path.parent.resolve() / (path.readlink() if path.is_symlink() else path.name)
    if blob := _BLOB.fullmatch(os.path.normpath(target)):
        hashes.append(blob[1])
    # `hf download --local-dir` notes the commit, the hash and the time of each file.
    for folder in path.absolute().parents[:2]:
        inner = path.absolute().relative_to(folder)
        if os.access(note := folder / f".cache/huggingface/download/{inner}.metadata", os.R_OK):
            found = _DOWNLOAD_NOTE.match(note.read_text(errors="replace"))
            if found and path.stat().st_mtime <= float(found[2]):
                hashes.append(found[1])
    return next((each for each in hashes if len(each) == 64), None)  # A small file's is git's.


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _zero_runs(extent: Extent) -> list[_Run]:
    """Finds runs of zeros that are long or fill the array, in bytes from its start."""

    def read(start: int, stop: int) -> np.ndarray:
        start, stop = max(start, 0), min(stop, extent.nbytes)
        return read_array(extent.path, extent.offset + start, (max(0, stop - start),), "u1")

    def empty_blocks(start: int) -> np.ndarray:
        content = read(start, start + _READ_BYTES)
        if short := -len(content) % _BLOCK_BYTES:
            content = np.pad(content, (0, short))
        return content.view("u8").reshape(-1, _BLOCK_BYTES // 8).max(axis=1) == 0

    empty = np.concatenate([[0], *map(empty_blocks, range(0, extent.nbytes, _READ_BYTES)), [0]])
    if empty[1:-1].all():
        return [(0, extent.nbytes)]
    runs = []
    for start, stop in _BLOCK_BYTES * np.flatnonzero(np.diff(empty)).reshape(-1, 2):
        if stop - start + 2 * _BLOCK_BYTES > _SHORTEST_HOLE:
            before, after = read(start - _BLOCK_BYTES, start), read(stop, stop + _BLOCK_BYTES)
            start -= len(before) - len(np.trim_zeros(before, "b"))
            stop += len(after) - len(np.trim_zeros(after, "f"))
            runs.append((int(start), min(int(stop), extent.nbytes)))
    return [(start, stop) for start, stop in runs if stop - start >= _SHORTEST_HOLE]


def _holes(
    source: Source, weight: Weight, runs: dict[Extent, list[_Run]]
) -> Iterator[tuple[Extent, str]]:
    if len(weight.shape) == 1:  # A bias may be zero, and so may a gain that is stored less one.
        if weight.name.endswith("norm") and any(runs.values()) and not source.read(weight).any():
            yield next(iter(runs)), "is a norm of nothing but zeros"
        return
    routed = weight.role == "expert" and len(weight.shape) == 3
    for extent, own in runs.items():
        for start, stop in own:
            if _is_hole(extent, start, stop, routed or weight.role == "table"):
                yield extent, f"has {stop - start:,} zero bytes on end"
    if routed:
        dead = {extent: _dead_experts(extent, own, weight.experts) for extent, own in runs.items()}
        for kind in {extent.name.rpartition(".")[2] for extent in dead}:  # Codes, and scales.
            count = sum(n for extent, n in dead.items() if extent.name.endswith(f".{kind}"))
            if count > max(1, weight.experts // 3):
                worst = max(dead, key=dead.__getitem__)
                yield worst, f"is among {count} of {weight.experts} experts that are all zeros"


def _is_hole(extent: Extent, start: int, stop: int, routed: bool) -> bool:
    rows = math.prod(extent.shape[:-1])
    row_bytes = extent.nbytes // rows
    if rows == 1 or (extent.rounded and stop - start < min(_SHORTEST_ROUNDED_HOLE, extent.nbytes)):
        return False
    if max(-start % row_bytes, stop % row_bytes) > _SPILL_BYTES:
        return True
    dead = (stop - start) // row_bytes
    padding = stop == extent.nbytes and dead <= rows // 4
    few = dead < rows and dead <= np.clip(rows // 8, _FEW_ROWS, _MOST_ROWS)
    return not (routed or padding or few)


def _dead_experts(extent: Extent, runs: list[_Run], experts: int) -> int:
    stacked = len(extent.shape) == 3 and extent.shape[0] == experts
    each = extent.nbytes // experts if stacked else extent.nbytes
    return sum(max(0, stop // each - -(-start // each)) for start, stop in runs)
