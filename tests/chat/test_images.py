"""Image files as people save them, and their patches against transformers'."""

import base64
import io
import struct
import weakref

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from transformers.models.glm46v.image_processing_pil_glm46v import (
    Glm46VImageProcessorPil,
    smart_resize,
)

from chat.sample_images import black_png, data_url, noise, saved
from ktformats.errors import InputError
from ktrt.chat import ImagePart
from ktrt.chat.image_files import ImageFile
from ktrt.chat.image_patches import patches, token_grid
from ktrt.models.image_format import ImageFormat

MEAN, DEVIATION = (0.5, 0.4, 0.3), (0.2, 0.3, 0.25)
PHOTO = noise(40, 24)
ORANGE = Image.new("RGB", (16, 16), (250, 120, 10))
LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16)
GREYS = np.dstack([LEVELS] * 3)
BILEVEL = Image.fromarray(LEVELS > 99)
DEEP = Image.fromarray(LEVELS.astype(np.uint16) * 257)
LOSSLESS = {"PNG": {}, "WEBP": {"lossless": True}, "BMP": {}, "TIFF": {"compression": "tiff_lzw"}}


def read(data):
    file = ImageFile(ImagePart(data if isinstance(data, str) else data_url(data), "here"))
    pixels = np.asarray(file.pixels())
    assert pixels.shape == (file.height, file.width, 3)
    return pixels


def sides(most):
    return st.integers(1, 60) | st.integers(1, most)


@settings(max_examples=400)
@given(sides(20_000), sides(20_000), st.sampled_from([9_633_792, 28 * 28 * 15000, 20_000]))
@example(42, 70, 9_633_792)  # Halves round to even.
@example(5600, 28, 9_633_792)
@example(5601, 28, 9_633_792)
def test_sizes_match_transformers(width, height, most):
    wanted = ImageFormat(0, 14, 2, 2, 112 * 112, most, MEAN, DEVIATION)
    try:
        expected = smart_resize(2, height, width, max_pixels=most)
    except ValueError:
        with pytest.raises(InputError, match="200 times"):
            token_grid(wanted, width, height, "here")
    else:
        assert tuple(28 * count for count in token_grid(wanted, width, height, "here")) == expected


@settings(max_examples=60)
@given(sides(300), sides(300), st.sampled_from([(14, 2, 2), (8, 3, 1), (16, 1, 3)]))
def test_patches_match_transformers(width, height, shape):
    image = noise(width + 3, height + 3)  # transformers takes a side of 1 or 3 for the channels.
    theirs = Glm46VImageProcessorPil(
        size={"shortest_edge": 6000, "longest_edge": 60_000},
        image_mean=MEAN,
        image_std=DEVIATION,
        **dict(zip(("patch_size", "merge_size", "temporal_patch_size"), shape, strict=True)),
    )([image], return_tensors="np")
    wanted = ImageFormat(0, *shape, 6000, 60_000, MEAN, DEVIATION)
    rows, columns = token_grid(wanted, *image.size, "here")
    assert theirs["image_grid_thw"].tolist() == [[1, rows * wanted.merge, columns * wanted.merge]]
    found = patches(wanted, image, rows, columns)
    np.testing.assert_array_equal(found, theirs["pixel_values"], strict=True)


def transparent(image, mode):
    """Its left half is, and lies over black, as in most files."""
    both = np.dstack([np.asarray(image), np.full((16, 16), 255, np.uint8)])
    both[:, :8] = 0
    return Image.fromarray(both).convert(mode)


def on_white(pixels):
    return np.concatenate([np.full((16, 8, 3), 255), np.asarray(pixels)[:, 8:]], axis=1)


def with_thumbnail():
    thumbnail = PHOTO.resize((4, 4))
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    return saved(PHOTO, "TIFF", save_all=True, append_images=[thumbnail])


READABLE = {
    **{kind: (saved(PHOTO, kind, **options), PHOTO, 0) for kind, options in LOSSLESS.items()},
    "JPEG": (saved(ORANGE, "JPEG", progressive=True), ORANGE, 2),
    "a phone's MPO": (saved(ORANGE, "MPO", save_all=True, append_images=[PHOTO]), ORANGE, 2),
    "CMYK JPEG": (saved(ORANGE.convert("CMYK"), "JPEG"), ORANGE, 2),
    "CMYK TIFF": (saved(ORANGE.convert("CMYK"), "TIFF"), ORANGE, 0),
    "BigTIFF": (saved(PHOTO, "TIFF", big_tiff=True), PHOTO, 0),
    "a scanner's thumbnail": (with_thumbnail(), PHOTO, 0),
    "fax": (saved(BILEVEL, "TIFF", compression="group4"), (GREYS > 99) * 255, 0),
    "grey": (saved(Image.fromarray(LEVELS)), GREYS, 0),
    "16-bit PNG": (saved(DEEP), GREYS, 0),
    "16-bit TIFF": (saved(DEEP, "TIFF"), GREYS, 0),
    "16-bit, zero is white": (saved(DEEP, "TIFF", tiffinfo={262: 0}), 255 - GREYS, 0),
    "16-bit, clear": (saved(DEEP, transparency=257), np.where(GREYS == 1, 255, GREYS), 0),
    "palette": (saved(ORANGE.quantize()), ORANGE, 0),
    "alpha": (saved(transparent(ORANGE, "RGBA")), on_white(ORANGE), 0),
    "half alpha": (saved(Image.new("RGBA", (1, 1), (0, 0, 255, 128))), [[[127, 127, 255]]], 0),
    "grey alpha": (saved(transparent(GREYS, "LA")), on_white(GREYS), 0),
    "GIF": (saved(transparent(ORANGE, "RGBA"), "GIF"), on_white(ORANGE), 0),
    "broken EXIF": (saved(PHOTO, exif=b"Exif\0\0broken"), PHOTO, 0),
    "wrapped base64": (f"data:;base64,{base64.encodebytes(saved(PHOTO)).decode()}", PHOTO, 0),
    "URL-safe base64": (data_url(saved(PHOTO)).replace("+", "-").rstrip("="), PHOTO, 0),
}


@pytest.mark.parametrize("name", READABLE)
def test_files_show_what_a_viewer_shows(name):
    data, expected, loss = READABLE[name]
    np.testing.assert_allclose(read(data).astype(int), np.asarray(expected, int), atol=loss)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_once(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        data = saved(PHOTO, kind, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert expected.size == ((24, 40) if 5 <= orientation <= 8 else (40, 24))
        np.testing.assert_array_equal(read(data), expected)


def test_a_photo_is_turned_though_its_other_exif_cannot_be_written_again():
    # The resolution should be a fraction, and is text.
    tags = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 3, b"ab")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    np.testing.assert_array_equal(read(saved(PHOTO, exif=exif)), np.rot90(PHOTO, -1))


def tiff_of(tags):
    """Each tag is a count of 32-bit numbers, and one of them or their place."""
    tags = {256: (1, 16), 257: (1, 16), 258: (1, 8), 262: (1, 1)} | tags
    entries = b"".join(struct.pack("<HHII", tag, 4, *tags[tag]) for tag in sorted(tags))
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(2**20)


JPEG = saved(PHOTO, "JPEG", progressive=True)
TWO = {"save_all": True, "append_images": [noise(40, 24, 1)]}
UNREADABLE = {
    "a URL": ("http://images.invalid/a.png", "No URL is fetched"),
    "a path": (__file__, "no path is opened"),
    "not base64": ("data:image/png;base64,世界", "not valid base64"),
    "empty": (b"", "not a readable"),
    "PDF": (b"%PDF-1.7\n", "not a readable"),
    "a format of Pillow's": (saved(PHOTO, "PPM"), "not a readable"),
    "one pixel row too many": (black_png(10_000, 8001, 0), "10000×8001"),
    "a bomb": (black_png(60_000, 60_000, 0), "80,000,000 pixels"),
    "floats": (saved(PHOTO.convert("F"), "TIFF"), "8 or 16 bits"),
    **{f"two {k}": (saved(PHOTO, k, **TWO), "several") for k in ("TIFF", "GIF", "PNG", "WEBP")},
    "endless header": (JPEG[:2] + b"\xff" * 600_000 + JPEG[2:], "does not end"),
    "endless scans": (JPEG[:-2] + JPEG[JPEG.rindex(b"\xff\xda") : -2] * 100 + JPEG[-2:], "scans"),
    "endless strips": (tiff_of({273: (200_000, 200), 278: (1, 1)}), "strips"),
    "huge tiles": (tiff_of({322: (1, 2**15), 323: (1, 2**15), 324: (1, 200)}), "tiles"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_the_header_alone_refuses(name):
    data, words = UNREADABLE[name]
    with pytest.raises(InputError, match=f"^The image at here .*{words}") as caught:
        ImageFile(ImagePart(data if isinstance(data, str) else data_url(data), "here"))
    assert caught.value.field == "here"


def test_an_error_holds_no_pixels(monkeypatch):
    opened, real_open = weakref.WeakValueDictionary(), Image.open

    def watched(*arguments, **options):
        image = real_open(*arguments, **options)
        return opened.setdefault(id(image), image)

    monkeypatch.setattr(Image, "open", watched)
    with pytest.raises(InputError, match="damaged") as caught:
        read(black_png(100, 100, 90))
    assert caught.value.__traceback__
    assert not opened


@pytest.mark.filterwarnings("ignore")  # Pillow's, about the same damage.
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_damage_is_only_ever_an_input_error(kind):
    data = saved(PHOTO, kind)
    for length in range(0, len(data) - 20, len(data) // 30):
        with pytest.raises(InputError):
            read(data[:length])
    for place in [*range(40), *range(40, len(data) - 20, len(data) // 30)]:
        try:
            read(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        except InputError:
            continue
        assert kind != "PNG"  # The only one with checksums.
