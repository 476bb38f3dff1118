"""The part of a conversion's time that more threads do not shorten: its critical path.

That is the main thread's own work, and the longest task of each stage that it waits for.
`scripts/bench_size.py --serial` measures it.
"""

from collections.abc import Collection

from ktconvert.planning import rates
from ktconvert.texts import SEQUENCE_TOKENS
from ktrt.models.decoder import Decoder
from ktrt.models.layer import Layer
from ktrt.ops import Weight

_TILE = 512  # Of a Hessian.
# The main thread copies or reduces so many rows of the model's width, for each token and layer.
_CALIBRATION_ROWS, _PARITY_ROWS = 3, 24
_LOGIT_ROWS = 12  # Likewise, of the vocabulary's width, for each token and head.


def serial_seconds(
    model: Decoder, calibrated: Collection[Weight], calibration_tokens: int, parity_tokens: int
) -> float:
    layers = [*model.layers, model.mtp.layer] if model.mtp else model.layers
    searched, walked = set(calibrated), calibration_tokens if calibrated else 0
    logits = _LOGIT_ROWS * 4 * model.vocab_size * parity_tokens * (2 if model.mtp else 1)
    rows = _CALIBRATION_ROWS * walked + _PARITY_ROWS * parity_tokens
    copied = logits + len(layers) * rows * 4 * model.residual_width
    # Parity makes three float passes, and two of them round the weights.
    passes = bool(walked) + 3 * bool(parity_tokens), 2 * bool(parity_tokens)
    return (
        copied / rates.COPIED_BYTES
        + sum(_float_passes(layer, *passes) for layer in layers)
        + sum(_calibration(weight, walked) for weight in searched)
    )


def _float_passes(layer: Layer, passes: int, rounding: int) -> float:
    """A batch meets one matrix after another, and each block of rows is a task."""
    weights = sum(_block(weight) for weight in layer.weights if len(weight.shape) > 1)
    multiplying = passes * 2 * SEQUENCE_TOKENS / rates.FLOAT_OPERATIONS
    return weights * (multiplying + rounding / rates.PACKED_WEIGHTS)


def _calibration(weight: Weight, tokens: int) -> float:
    """One tile of the Hessian, a tile for each step of its factoring, and rounding one block."""
    inputs = weight.shape[-1]
    tiles = 2 * min(_TILE, inputs) ** 2 * (tokens + 2 * inputs)
    rounded = _block(weight) if weight.experts > 1 else min(_block(weight), 64 * inputs)
    return (tiles + rounded * inputs) / rates.FLOAT_OPERATIONS + rounded / rates.SEARCHED_WEIGHTS


def _block(weight: Weight) -> int:
    return weight.row_blocks()[0].stop * weight.shape[-1]
