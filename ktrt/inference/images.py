"""A conversation's images, placed among its prompt's tokens."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from ktformats.errors import InputError
from ktrt.chat import ImagePart
from ktrt.chat.image_files import ImageFile
from ktrt.chat.image_patches import patches, token_grid
from ktrt.engine.request import Image
from ktrt.models.image_format import ImageFormat

MAX_IMAGES = 256
_LOW_DETAIL_PIXELS = 512 * 512  # As in OpenAI's API.


def open_images(parts: Sequence[ImagePart]) -> list[ImageFile]:
    if len(parts) > MAX_IMAGES:
        field = parts[MAX_IMAGES].field
        raise InputError(
            f"The image at {field} is over the limit of {MAX_IMAGES} in one request. Send fewer.",
            field,
        )
    return [ImageFile(part) for part in parts]


def place_images(
    spec: ImageFormat, token_ids: Sequence[int], files: Sequence[ImageFile]
) -> tuple[list[int], list[Image]]:
    """Repeats each image token as often as its image needs. No pixel is decoded yet."""
    if (places := token_ids.count(spec.token)) != len(files):
        raise InputError(
            f"The model's chat template wrote {places} image tokens for {len(files)} images. "
            "Serve with a --chat-template that writes one for each part of the type image.",
            "messages",
        )
    tokens: list[int] = []
    images: list[Image] = []
    for token in token_ids:
        if token == spec.token:
            images.append(_image(spec, files[len(images)], len(tokens)))
            tokens += [token] * (images[-1].end - len(tokens))
        else:
            tokens.append(token)
    return tokens, images


def _image(spec: ImageFormat, file: ImageFile, start: int) -> Image:
    if file.low_detail:
        most = min(spec.most_pixels, spec.frames * _LOW_DETAIL_PIXELS)
        spec = replace(spec, most_pixels=most, least_pixels=min(spec.least_pixels, most))
    rows, columns = token_grid(spec, file.width, file.height, file.field)
    digest = hashlib.sha256(f"{rows} {columns} ".encode())
    digest.update(file.data)
    # A waiting request holds only the file: its floats may be ten thousand times as large.
    return Image(
        start, rows, columns, digest.digest(), lambda: patches(spec, file.pixels(), rows, columns)
    )
