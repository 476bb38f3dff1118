"""From pixels to the vision tower's input, as transformers' Glm46VImageProcessorPil makes it."""

import math

import numpy as np
from PIL import Image

from ktformats.errors import InputError
from ktrt.models.image_format import CHANNELS, ImageFormat

MAX_ASPECT = 200


def token_grid(spec: ImageFormat, width: int, height: int, field: str) -> tuple[int, int]:
    """The rows and columns of tokens nearest to this size, within the model's bounds on area."""
    side = spec.patch * spec.merge
    if min(width, height) < side:
        scale = side / min(width, height)
        width, height = int(width * scale), int(height * scale)
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise InputError(
            f"The image at {field} is over {MAX_ASPECT} times as long as it is wide. Crop it.",
            field,
        )
    rows, columns = round(height / side), round(width / side)
    rounded, exact = spec.frames * rows * columns * side**2, spec.frames * height * width
    if rounded > spec.most_pixels:
        shrink = math.sqrt(exact / spec.most_pixels)
        return max(1, int(height / shrink / side)), max(1, int(width / shrink / side))
    if rounded < spec.least_pixels:
        grow = math.sqrt(spec.least_pixels / exact)
        return math.ceil(height * grow / side), math.ceil(width * grow / side)
    return rows, columns


def patches(spec: ImageFormat, pixels: Image.Image, rows: int, columns: int) -> np.ndarray:
    """Gives float32 [rows × columns × merge², patch_floats]. Each token's patches are together."""
    merge, patch = spec.merge, spec.patch
    side = merge * patch
    resized = np.asarray(pixels.resize((columns * side, rows * side), Image.Resampling.BICUBIC))
    squares = resized.reshape(rows, merge, patch, columns, merge, patch, CHANNELS)
    # [patches, channels, pixels]
    levels = squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, CHANNELS, patch**2)
    scaled = (np.arange(256) * (1 / 255)).astype(np.float32)
    floats = np.empty((len(levels), CHANNELS, spec.frames, patch**2), np.float32)
    for channel, (mean, deviation) in enumerate(zip(spec.mean, spec.deviation, strict=True)):
        table = (scaled - np.float32(mean)) / np.float32(deviation)
        floats[:, channel] = table[levels[:, channel, None]]
    return floats.reshape(len(levels), spec.patch_floats)
