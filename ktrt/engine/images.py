"""A prompt's images: what they are to the prefix cache, to RoPE and to the embedding."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from ktformats.errors import CheckError
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.backends.native.isolated import on, run_isolated
from ktrt.engine.request import Image
from ktrt.models.vision import Tower
from ktrt.ops import AXES, Span

_ROWS_AT_ONCE = 2048  # For the tower's stages that treat each row alone.
_PAUSE_SECONDS = 0.005


class Encoder:
    def __init__(self, device: Device, pack: Pack, tower: Tower) -> None:
        self._device, self._pack, self._tower = device, pack, tower
        self.format = tower.format
        self._decoder = ThreadPoolExecutor(1, "ktrt-pixels")  # A large file takes seconds.

    def encode(self, image: Image) -> Generator[None, None, np.ndarray]:
        """Returns a row for each of its tokens. It pauses often, so that other requests go on."""
        patches = self._decoder.submit(image.patches)
        try:
            while wait([patches], _PAUSE_SECONDS).not_done:
                yield
        finally:
            patches.cancel()
        rows, coordinates = patches.result(), self._tower.coordinates(image.rows, image.columns)
        for stage in self._tower.stages:
            rows, outputs = stage.inputs(rows), []
            cuts = [] if stage.whole else range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)
            for part in np.split(rows, cuts):
                result = run_isolated(
                    self._device,
                    self._pack,
                    [[0] * len(part)],
                    on(stage.block, part),
                    coordinates=coordinates if stage.whole else None,
                )
                outputs.append(result.output)
                yield
            rows = np.vstack(outputs)
            if not np.isfinite(rows).all():
                raise CheckError(f"a value in {stage.name} is not finite")
        return rows


class PromptImages:
    def __init__(self, images: Sequence[Image], prompt_length: int) -> None:
        self._images = images
        self.encoded: dict[Image, np.ndarray] = {}
        # An image takes up only as many positions as its longer side has tokens.
        self._coordinates = np.arange(prompt_length)[:, None].repeat(AXES, 1)
        self._saved = 0
        for image in images:
            grid = np.indices((1, image.rows, image.columns)).reshape(AXES, -1).T
            self._coordinates[image.start : image.end] = image.start - self._saved + grid
            saved = image.rows * image.columns - max(image.rows, image.columns)
            self._coordinates[image.end :] -= saved
            self._saved += saved

    def mark(self, tokens: list[int]) -> None:
        """Gives each image a negative token of its own, by which the prefix cache knows it."""
        for image in self._images:
            own = -1 - int.from_bytes(image.digest)
            tokens[image.start : image.end] = [own] * (image.end - image.start)

    def missing(self, span: Span) -> Image | None:
        """Finds one to encode first. The MTP layer also wants the token after the span."""
        needed = self._within(span.start, span.length + 1)
        return next((image for image in needed if image not in self.encoded), None)

    def completed(self, span: Span, ahead: int = 0) -> Span:
        """Adds its coordinates, and the rows of the tokens that lie `ahead` of its own."""
        start, stop, first = span.start, span.start + span.length, span.start + ahead
        self.encoded = {image: rows for image, rows in self.encoded.items() if image.end > start}
        later = np.arange(max(start, len(self._coordinates)), stop) - self._saved
        coordinates = np.vstack([self._coordinates[start:stop], later[:, None].repeat(AXES, 1)])
        rows = [
            self.encoded[image][max(0, first - image.start) : stop + ahead - image.start]
            for image in self._within(first, span.length)
        ]
        return span._replace(coordinates=coordinates, embedded=np.vstack(rows) if rows else None)

    def _within(self, start: int, length: int) -> list[Image]:
        return [each for each in self._images if each.start < start + length and each.end > start]
