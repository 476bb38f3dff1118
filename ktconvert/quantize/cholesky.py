"""Factors a Hessian in tiles, which threads can share. The tiles fix the order of every sum."""

from collections import deque

import torch
from torch import Tensor

from ktconvert.workers import Spread
from ktrt.backends.reference import product

TILE = 512


def tiles(width: int) -> list[slice]:
    return [slice(at, min(at + TILE, width)) for at in range(0, width, TILE)]


def lower_tiles(width: int) -> list[tuple[slice, slice]]:
    """Gives the rows and columns of each tile on or below the diagonal."""
    bands = tiles(width)
    return [(rows, columns) for at, rows in enumerate(bands) for columns in bands[: at + 1]]


def factor_backwards(matrix: Tensor, spread: Spread = map) -> Tensor:
    """Replaces H by the unit lower triangular F for which H = Fᵀ D F, and returns D's diagonal.

    That is a Cholesky factor, taken from the last input backwards.
    """
    pivots = [_eliminate(matrix, last, spread) for last in reversed(tiles(len(matrix)))]
    return torch.cat(pivots[::-1]).square()


def _eliminate(matrix: Tensor, last: slice, spread: Spread) -> Tensor:
    """Finishes the `last` rows, and takes their part out of the rows before them."""
    upper = torch.linalg.cholesky(matrix[last, last].flip(0, 1)).flip(0, 1)
    pivots, panel = upper.diagonal(), torch.empty(last.start, len(upper))
    matrix[last, last] = upper.T / pivots[:, None]

    def solve(columns: slice) -> None:
        solved = torch.linalg.solve_triangular(upper, matrix[last, columns], upper=True)
        panel[columns] = solved.T
        matrix[last, columns], matrix[columns, last] = solved / pivots[:, None], 0

    def update(tile: tuple[slice, slice]) -> None:
        matrix[tile].sub_(product(panel[tile[0]], panel[tile[1]]))

    deque(spread(solve, tiles(last.start)), 0)
    deque(spread(update, lower_tiles(last.start)), 0)
    return pivots
