"""Turns some rows of a float matrix into the parts of its encoding."""

import numpy as np

from ktformats.codecs.base import ErrorModel, Parts
from ktformats.sizes import round_up
from ktformats.storage import Storage
from ktrt import _native

# Past this many inputs, factoring a Hessian for each expert would cost more than rounding it.
OWN_HESSIAN_UP_TO = 4096


def rotated(rows: np.ndarray, storage: Storage, unit: int = 1) -> np.ndarray:
    """A copy, padded with zeros to the storage's inputs and to a multiple of `unit` rows."""
    count, inputs = rows.shape
    padded = np.empty((round_up(count, unit), storage.padded_shape[-1]), np.float32)
    padded[:count, :inputs] = rows
    padded[count:] = padded[:, inputs:] = 0
    if storage.block:
        _native.rotate_rows(padded, storage.block)
    return padded


def encode(rows: np.ndarray, storage: Storage, errors: ErrorModel | None = None) -> Parts:
    weights = rows if rows.ndim == 1 else rotated(rows, storage, storage.codec.row_unit)
    return storage.codec.encode(weights, errors, _native)
