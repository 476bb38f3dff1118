"""Each packed tensor, decoded by the format's own definition, against the source."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ktconvert.packing.packer import Piece, pieces
from ktconvert.parity.rounding import Rounding
from ktconvert.quantize.encode import rotated
from ktconvert.sources import Source
from ktconvert.sources.safetensors.arrays import close_library_files
from ktconvert.workers import Workers
from ktformats.reader import Pack
from ktrt.ops import Weight

_WORST_ROWS = 3
_FLOAT_ERROR = 2.0**-22  # Decoding in float32 adds this.


@dataclass(frozen=True)
class _Compared:
    squares: tuple[float, float, float]  # Summed: of the errors, those to expect, and the weights.
    worst_rows: list[tuple[float, float, float, int, int]]  # ratio, error, explained, expert, row
    largest_steps: float  # The largest error of one weight, in the codec's `nearest_steps`.
    misread: bool


def measure_tensors(
    source: Source,
    pack: Pack,
    rounding: Rounding,
    workers: Workers,
    weights: Sequence[Weight],
    layer: int | None = None,
) -> list[dict[str, Any]]:
    results: dict[Weight, list[_Compared]] = {weight: [] for weight in weights}
    compared = workers.map(lambda piece: _compare(source, pack, rounding, piece), pieces(weights))
    try:
        for piece, result in zip(pieces(weights), compared, strict=True):
            results[piece.weight].append(result)
    finally:
        close_library_files()
    return [_entry(weight, pack, layer, own) for weight, own in results.items()]


def _entry(weight: Weight, pack: Pack, layer: int | None, own: list[_Compared]) -> dict[str, Any]:
    stacked = len(weight.shape) == 3
    # Each expert has the same number of pieces.
    squares = np.reshape([result.squares for result in own], (weight.experts, -1, 3)).sum(axis=1)
    with np.errstate(all="ignore"):
        expert = int(np.argmax(squares[:, 0] / squares[:, 1]))
    worst = heapq.nlargest(_WORST_ROWS, (row for result in own for row in result.worst_rows))
    return {
        "name": weight.name,
        "layer": layer,
        "encoding": pack.storage(weight.name).encoding,
        "shape": list(weight.shape),
        **_relative(*squares.sum(axis=0)),
        "worst_matrix": {"expert": expert, **_relative(*squares[expert])} if stacked else None,
        "worst_rows": [
            {"expert": number if stacked else None, "row": row, "error": error, "expected": due}
            for _, error, due, number, row in worst
        ],
        "largest_steps": float(np.max([result.largest_steps for result in own])),
        "misread": any(result.misread for result in own),
    }


def _relative(error: float, explained: float, size: float) -> dict[str, float]:
    size = max(size, 1e-60)
    return {"error": (error / size) ** 0.5, "expected": (explained / size) ** 0.5}


def _compare(source: Source, pack: Pack, rounding: Rounding, piece: Piece) -> _Compared:
    weight, expert, rows = piece.weight, piece.expert, piece.rows
    storage, parts = pack.storage(weight.name), pack.parts(weight.name)
    expected = source.read(weight, expert, rows)
    # A fault in our reader would be in the pack and the reference alike, so ask another reader.
    again = source.read_again(weight, expert, rows)
    misread = again is not None and not np.array_equal(expected, again)

    expected = rotated(expected, storage) if storage.block else np.atleast_2d(expected)
    expected = expected[:, parts["order"][expert]] if storage.permuted else expected
    found = storage.codec.decode(parts, expert, rows)[: len(expected), : expected.shape[1]]
    explained = rounding.squared_errors(weight, expected)
    with np.errstate(all="ignore"):
        found -= expected
        errors, sizes = (np.einsum("ij,ij->i", x, x).astype(np.float64) for x in (found, expected))
        # A row of almost nothing is judged by the size of the others.
        judged = np.maximum(sizes, 1e-4 * sizes.mean() + 1e-36)
        explained += _FLOAT_ERROR**2 * judged
        relative = np.nan_to_num(np.sqrt(errors / judged), nan=np.inf, posinf=np.inf)
        allowed = np.sqrt(explained / judged)
        largest_steps = 0.0
        if (steps := storage.codec.nearest_steps(parts, expert, rows)) is not None:
            peaks = np.maximum(found.max(axis=1), -found.min(axis=1))
            largest_steps = float(np.max(peaks / np.maximum(np.abs(steps), 1e-29)))
    worst = [
        (relative[i] / allowed[i], relative[i], allowed[i], expert, rows.start + int(i))
        for i in np.argsort(relative / allowed)[-_WORST_ROWS:]
    ]
    return _Compared((errors.sum(), explained.sum(), sizes.sum()), worst, largest_steps, misread)
