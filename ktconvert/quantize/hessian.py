"""From the inputs that a matrix saw, to what each of its errors will cost."""

import functools
from collections import deque

import numpy as np
import torch
from torch import Tensor

from ktconvert.quantize.cholesky import TILE, factor_backwards, lower_tiles, tiles
from ktconvert.quantize.encode import ErrorModel, rotated
from ktconvert.workers import Spread
from ktformats.errors import CheckError
from ktformats.storage import Storage
from ktrt.backends.reference import pad_rows, product

_SAMPLE_BLOCK = 2048

# Chosen by the experts' output error on held-out text; halving or doubling one moves it about 1%.
_DAMPING = 0.06
_DIAGONAL_PRIOR = 2.0  # What a prior counts for, in samples for each input.
_POOLED_PRIOR = 1.0
_FLAT_SHARE = 0.3  # So much of the diagonal prior is for inputs that the text never excites.
_LARGEST_SAMPLE = 100  # Times the median.


def second_moments(
    x: np.ndarray,
    weights: Tensor | None = None,
    rows: np.ndarray | None = None,
    spread: Spread = map,
) -> tuple[Tensor, float]:
    """The weighted sum of x xᵀ over `rows`, with a mean diagonal of 1, and how many samples it is
    worth."""
    chosen, width = np.arange(len(x)) if rows is None else rows, x.shape[1]
    blocks = [slice(at, at + _SAMPLE_BLOCK) for at in range(0, len(chosen), _SAMPLE_BLOCK)]
    weights = torch.ones(len(chosen)) if weights is None else weights
    sizes = spread(lambda at: torch.from_numpy(x[chosen[at]]).norm(dim=1), tiles(len(chosen)))
    energy = torch.cat(list(sizes)).square() * weights
    if not torch.isfinite(energy).all():
        raise CheckError("The source's own activations are not finite on the calibration text.")
    # One huge sample, such as an attention sink, must not drown the others.
    capped = energy.clamp(max=_LARGEST_SAMPLE * float(energy.median()))
    if not capped.sum() > 0:
        return torch.eye(width), 0.0
    capped /= capped.sum()
    factors = (weights * capped / energy.clamp_min(1e-30) * width).sqrt()

    moments = torch.empty(width, width)

    def transposed(at: slice, band: slice) -> Tensor:
        samples = torch.from_numpy(x[chosen[at], band]).mul_(factors[at, None])
        return pad_rows(samples).T.contiguous()

    def add(at: slice, bands: list[Tensor], tile: tuple[slice, slice]) -> None:
        own = product(*(bands[side.start // TILE] for side in tile))
        moments[tile] = own.add_(moments[tile]) if at.start else own
        if at == blocks[-1] and tile[0] != tile[1]:  # It is symmetric: one triangle is computed.
            moments[tile[::-1]] = own.T

    for at in blocks:
        bands = list(spread(functools.partial(transposed, at), tiles(width)))
        deque(spread(functools.partial(add, at, bands), lower_tiles(width)), 0)
    return moments, float(1 / capped.square().sum())


def shrink(moments: Tensor, samples: float, prior: Tensor | None = None) -> Tensor:
    """Few samples leave most directions unseen, and those would look free to push errors into.

    So the estimate is shrunk, in place, towards a prior: by default its own diagonal, which few
    samples do reveal.
    """
    prior_samples = (_DIAGONAL_PRIOR if prior is None else _POOLED_PRIOR) * len(moments)
    shrinkage = prior_samples / (prior_samples + samples)
    if prior is not None:
        return moments.lerp_(prior, shrinkage)
    diagonal = (1 - _FLAT_SHARE) * moments.diagonal() + _FLAT_SHARE
    moments.mul_(1 - shrinkage).diagonal().add_(diagonal, alpha=shrinkage)
    return moments


def error_model(hessian: Tensor, storage: Storage, spread: Spread = map) -> ErrorModel:
    matrix = _rotated_both_ways(hessian.numpy(), storage, spread)
    if (order := storage.codec.input_order(matrix.diagonal())) is not None:
        matrix = _reordered(matrix, order, spread)
    damped = torch.from_numpy(matrix)
    damped.diagonal().add_(_DAMPING)
    return ErrorModel(matrix, factor_backwards(damped, spread).numpy(), order)


def _rotated_both_ways(hessian: np.ndarray, storage: Storage, spread: Spread) -> np.ndarray:
    width, padded = len(hessian), storage.padded_shape[-1]
    matrix = np.empty((padded, padded), np.float32)

    def rotate_into_columns(band: slice) -> None:
        torch.from_numpy(matrix[:, band]).copy_(torch.from_numpy(rotated(hessian[band], storage)).T)

    def rotate_rows(band: slice) -> None:
        matrix[band] = rotated(matrix[band, :width], storage)

    deque(spread(rotate_into_columns, tiles(width)), 0)
    deque(spread(rotate_rows, tiles(padded)), 0)
    return matrix


def _reordered(matrix: np.ndarray, order: np.ndarray, spread: Spread) -> np.ndarray:
    result = np.empty_like(matrix)

    def fill(band: slice) -> None:
        result[band] = matrix[order[band]].take(order, axis=1)

    deque(spread(fill, tiles(len(matrix))), 0)
    return result
