"""From the inputs that a matrix saw, to what each of its errors will cost."""

import functools
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ktconvert.quantize.encode import ErrorModel, rotated
from ktformats.errors import CheckError
from ktformats.storage import Storage
from ktrt.backends.reference import pad_rows, product

_BAND = 256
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
    spread: Callable[..., Iterator[None]] = map,
) -> tuple[Tensor, float]:
    """The weighted sum of x xᵀ over `rows`, with a mean diagonal of 1, and how many samples it is
    worth. `spread` is a `map` that may use threads."""
    chosen, width = np.arange(len(x)) if rows is None else rows, x.shape[1]
    blocks = [slice(at, at + _SAMPLE_BLOCK) for at in range(0, len(chosen), _SAMPLE_BLOCK)]
    weights = torch.ones(len(chosen)) if weights is None else weights
    sizes = torch.cat([torch.from_numpy(x[chosen[at]]).norm(dim=1) for at in blocks])
    energy = sizes.square() * weights
    if not torch.isfinite(energy).all():
        raise CheckError("The source's own activations are not finite on the calibration text.")
    # One huge sample, such as an attention sink, must not drown the others.
    capped = energy.clamp(max=_LARGEST_SAMPLE * float(energy.median()))
    if not capped.sum() > 0:
        return torch.eye(width), 0.0
    capped /= capped.sum()
    factors = (weights * capped / energy.clamp_min(1e-30) * width).sqrt()

    moments, bands = torch.zeros(width, width), range(0, width, _BAND)

    def add_band(columns: Tensor, start: int) -> None:  # It is symmetric: compute one triangle.
        end = start + _BAND
        moments[start:end, :end] += product(columns[start:end], columns[:end])

    for at in blocks:
        columns = pad_rows(torch.from_numpy(x[chosen[at]]).mul_(factors[at, None])).T.contiguous()
        deque(spread(functools.partial(add_band, columns), reversed(bands)), 0)
    for start in bands:
        moments[:start, start : start + _BAND] = moments[start : start + _BAND, :start].T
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


def error_model(hessian: Tensor, storage: Storage) -> ErrorModel:
    # One name, so that no more than two of these large matrices live at once.
    matrix = torch.from_numpy(rotated(rotated(hessian.numpy(), storage).T, storage))
    if (order := storage.codec.input_order(matrix.diagonal().numpy())) is not None:
        matrix = matrix[order[:, None], order]
    matrix.diagonal().add_(_DAMPING)
    # H = R Rᵀ with R upper triangular: a Cholesky factor, taken from the last input backwards.
    matrix = matrix.flip(0, 1)
    matrix = torch.linalg.cholesky(matrix)
    matrix = matrix.T.flip(0, 1)
    pivots = matrix.diagonal().clone()
    feedback = matrix.div_(pivots[:, None]).contiguous().numpy()
    return ErrorModel(feedback, pivots.square().numpy(), order)
