"""From an image in a request to upright RGB pixels, whatever the sender put in it."""

import base64
import contextlib
import io
import re
import threading
import traceback
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from ktformats.errors import InputError
from ktrt.cancellation import check_cancelled
from ktrt.chat.attachments import ImagePart

MAX_PIXELS = 80_000_000  # A3 at 600 dpi has 70 million.

# Pillow's other decoders are less tried, and one of them runs Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
# Real files stay far below these, and made-up ones would take minutes or gigabytes.
_MAX_HEADER_READS = 500_000
_MAX_JPEG_SCANS = 100
_MAX_TIFF_STRIPS = 2**17
_MAX_TIFF_THUMBNAILS = 16

_TAG = ExifTags.Base
_TOO_LARGE = f"is over the limit of {MAX_PIXELS:,} pixels. Scale it down"
_SEVERAL = "has several pages or frames. Send each as an image of its own"

# A header's compressed text, or a GIF's canvas, can take a hundred megabytes.
_header_lock = threading.Lock()


class _UnusableError(Exception):
    """Its message is put after "The image at FIELD"."""


class ImageFile:
    """An image file. Making one reads only the header. It holds the file, never the pixels."""

    def __init__(self, part: ImagePart) -> None:
        self.field = part.field
        self.low_detail = part.low_detail
        with self._refusals():
            self.data = _data(part.url)
            with _header_lock:
                check_cancelled()
                self.width, self.height, self._orientation = _header(self.data)

    def pixels(self) -> Image.Image:
        """Decodes it anew, with white behind whatever is transparent."""
        with self._refusals():
            return self._decode()

    def check(self) -> None:
        """Raises InputError for damage beyond the header. It is as slow as `pixels`."""
        self.pixels()

    def _decode(self) -> Image.Image:
        Image.open(io.BytesIO(self.data), formats=_FORMATS).verify()  # PNG's checksums
        image: Image.Image = Image.open(io.BytesIO(self.data), formats=_FORMATS)
        image.load()
        if image.mode.startswith("I;16"):
            image = _in_eight_bits(image)
        if image.has_transparency_data:
            image = image.convert("RGBA")
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        if image.mode != "RGB":
            image = image.convert("RGB")
        image.info.clear()  # The header's orientation decides, and other EXIF may be broken.
        image.getexif()[_TAG.Orientation] = self._orientation
        ImageOps.exif_transpose(image, in_place=True)
        if image.size != (self.width, self.height):
            raise ValueError("its size is not the one in its header")
        return image

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Decoders raise every kind.
            message = f"The image at {self.field} {_fault(error)}."
            # Its frames hold the half-decoded pixels, until the cycle collector next runs.
            traceback.clear_frames(error.__traceback__)
            raise InputError(message, self.field) from None


def _fault(error: Exception) -> str:
    match error:
        case _UnusableError():
            return str(error)
        case Image.DecompressionBombError() | Image.DecompressionBombWarning():
            return _TOO_LARGE
        case UnidentifiedImageError():
            return "is not a readable PNG, JPEG, WebP, GIF, BMP or TIFF. Save it as one of those"
        case _:
            return f"is damaged or cut short ({str(error)[:200]}). Save it again"


def _data(url: str) -> bytes:
    """The stated media type is ignored, since clients often get it wrong."""
    if not (prefix := _DATA_URL.match(url)):
        raise _UnusableError(
            "is not inline. No URL is fetched and no path is opened: "
            "send the file's bytes, as in data:image/png;base64,iVBORw0KGgo"
        )
    try:
        encoded = url[prefix.end() :].encode("ascii").translate(None, b" \r\n")
        return base64.b64decode(encoded + b"=" * (-len(encoded) % 4), b"-_", validate=True)
    except ValueError as error:
        raise _UnusableError(f"is not valid base64 ({error}). Encode it again") from None


class _HeaderReader(io.BytesIO):
    """Pillow walks a header in Python, a few bytes at a time."""

    _reads = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        if self._reads > _MAX_HEADER_READS:
            raise ValueError("its header does not end")
        return super().read(size)


def _header(data: bytes) -> tuple[int, int, int]:
    """The upright width and height, and the EXIF orientation that is left to apply."""
    reader = _HeaderReader(data)
    if data.startswith(tuple(TiffImagePlugin.PREFIXES)):
        _require_plain_tiff(reader)
    image = Image.open(reader, formats=_FORMATS)
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise _UnusableError(f"has {width}×{height} pixels, which {_TOO_LARGE}")
    if image.mode in ("I", "F"):
        raise _UnusableError("has signed, 32-bit or float samples. Save it with 8 or 16 bits")
    if image.format == "TIFF":  # Pillow turns these itself.
        return width, height, 1
    if image.format in ("JPEG", "MPO"):  # A phone's further frames are previews or depth maps.
        if data.count(b"\xff\xda\x00") > _MAX_JPEG_SCANS:
            raise ValueError("it has too many scans")
    elif getattr(image, "is_animated", False):
        raise _UnusableError(_SEVERAL)
    orientation = _orientation(image)
    return (height, width, orientation) if orientation >= 5 else (width, height, orientation)


def _orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # Viewers too show a picture whose EXIF is broken.
        # PNG's own method would decode the pixels, to look behind them.
        if (orientation := Image.Image.getexif(image).get(_TAG.Orientation, 1)) in range(2, 9):
            return int(orientation)
    return 1


def _require_plain_tiff(reader: io.BytesIO) -> None:
    """Allows one page, with any thumbnails, in a layout that is cheap to set up."""
    start = reader.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v2(start if start[2] == 43 else start[:8])
    for page in range(1 + _MAX_TIFF_THUMBNAILS):
        if not (offset := tags.next):
            return
        reader.seek(offset)
        tags.next = 0
        tags.load(reader)
        if page and tags and not tags.get(_TAG.NewSubfileType, 0) & 1:
            break
        strips = max(len(tags.get(tag, ())) for tag in (_TAG.StripOffsets, _TAG.TileOffsets))
        tile = int(tags.get(_TAG.TileWidth, 0)) * int(tags.get(_TAG.TileLength, 0))
        if strips > _MAX_TIFF_STRIPS or tile > MAX_PIXELS:
            raise ValueError("its strips are too many, or its tiles too large")
    raise _UnusableError(_SEVERAL)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    tags = getattr(image, "tag_v2", {})
    samples = np.asarray(image)
    grey = (samples >> (tags.get(_TAG.BitsPerSample, (16,))[0] - 8)).astype(np.uint8)
    if tags.get(_TAG.PhotometricInterpretation) == 0:  # Zero is white.
        grey = ~grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)
