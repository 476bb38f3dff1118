"""From the inputs that a matrix saw, to what each of its errors will cost."""

import torch
from torch import Tensor

from ktconvert.quantize.encode import ErrorModel, rotated
from ktformats.errors import CheckError
from ktformats.storage import Storage
from ktrt.backends.reference import pad_rows, product

_BAND = 256

# Chosen by the experts' output error on held-out text; halving or doubling one moves it about 1%.
_DAMPING = 0.06
_DIAGONAL_PRIOR = 2.0  # What a prior counts for, in samples for each input.
_POOLED_PRIOR = 1.0
_FLAT_SHARE = 0.3  # Of the diagonal prior, for inputs that the text never excites.
_LARGEST_SAMPLE = 100  # Times the median.


def second_moments(x: Tensor, shares: Tensor) -> tuple[Tensor, float]:
    """The weighted sum of x xᵀ with a mean diagonal of 1, and how many samples it is worth."""
    energy = torch.linalg.vector_norm(x, dim=1).square() * shares
    if not torch.isfinite(energy).all():
        raise CheckError("The source's own activations are not finite on the calibration text.")
    # One huge sample, such as an attention sink, must not drown the others.
    capped = energy.clamp(max=_LARGEST_SAMPLE * float(energy.median()))
    if not capped.sum() > 0:
        return torch.eye(x.shape[1]), 0.0
    capped /= capped.sum()
    factors = (shares * capped / energy.clamp_min(1e-30) * x.shape[1]).sqrt()
    columns = pad_rows(x * factors[:, None]).T.contiguous()
    moments = torch.empty(len(columns), len(columns))
    for start in range(0, len(columns), _BAND):  # It is symmetric: compute one triangle.
        end = start + _BAND
        band = product(columns[start:end], columns[:end])
        moments[start:end, :end] = band
        moments[:start, start:end] = band[:, :start].T
    return moments, float(1 / capped.square().sum())


def shrink(moments: Tensor, samples: float, prior: Tensor | None = None) -> Tensor:
    """Few samples leave most directions unseen, and those would look free to push errors into.

    So the estimate leans on a prior: by default its own diagonal, which few samples do reveal.
    """
    if prior is None:
        prior = torch.diag((1 - _FLAT_SHARE) * moments.diagonal() + _FLAT_SHARE)
        doubt = _DIAGONAL_PRIOR * len(moments)
    else:
        doubt = _POOLED_PRIOR * len(moments)
    return torch.lerp(moments, prior, doubt / (doubt + samples))


def error_model(hessian: Tensor, storage: Storage) -> ErrorModel:
    turned = torch.from_numpy(rotated(rotated(hessian.numpy(), storage).T, storage))
    turned.diagonal().add_(_DAMPING)
    # H = R Rᵀ with R upper triangular: a Cholesky factor, taken from the last input backwards.
    factor = torch.linalg.cholesky(turned.flip(0, 1)).flip(0, 1)
    pivots = factor.diagonal()
    return ErrorModel((factor / pivots).T.contiguous().numpy(), pivots.square().numpy())
