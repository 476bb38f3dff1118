"""GLM-OCR's tower and M-RoPE, on both backends, against transformers."""

import numpy as np
import PIL.Image
import pytest
import torch

import llama_cpp
import mtp_layers
import tiny_models
from ktconvert.sources import open_source
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.backends.native.isolated import on, run_isolated
from ktrt.backends.reference import ReferenceOps
from ktrt.models import model_of
from ktrt.ops import FINAL_NORM
from tiny_models import INT8_PRODUCT, random_tokens, row_errors

KIND = "glm_ocr+mtp"
GRIDS = [(1, 2), (5, 3), (4, 11)]  # The last has more patches than two pages of keys.
# Two layers of seven products, and six outside them. In bf16 only keys and values are rounded.
BOUNDS = {"bf16": 2**-11 * np.sqrt(2 * 2), "amxint8": INT8_PRODUCT * np.sqrt(2 * 7 + 6) * 1.5}


def processed(*grids):
    noise = np.random.default_rng(0)
    pixels = [noise.integers(256, size=(28 * rows, 28 * n, 3), dtype="u1") for rows, n in grids]
    images = tiny_models.image_processor()(
        list(map(PIL.Image.fromarray, pixels)), return_tensors="pt"
    )
    assert images["image_grid_thw"].tolist() == [[1, 2 * rows, 2 * n] for rows, n in grids]
    return images


def expected_rows(model, images):
    with torch.no_grad():
        return torch.cat(model.model.get_image_features(**images).pooler_output).numpy()


def through(tower, grid, run):
    rows = processed(grid)["pixel_values"].numpy()
    for stage in tower.stages:
        rows = stage.inputs(rows)
        rows = run(stage.block, rows, tower.coordinates(*grid) if stage.whole else None)
    return rows


def float_rows(source, grid):
    def run(block, x, coordinates):
        return block(ReferenceOps(source, [[0] * len(x)], coordinates), torch.from_numpy(x)).numpy()

    return through(source.model.tower, grid, run)


@pytest.mark.parametrize("grid", GRIDS)
def test_the_float_backend_matches_from_safetensors_and_mmproj(tiny, grid):
    model, folder = tiny(KIND)
    gguf, mmproj = llama_cpp.convert(folder), llama_cpp.convert(folder, "--mmproj")
    for source in (open_source(str(folder)), open_source(str(gguf), mmproj=mmproj)):
        errors = row_errors(float_rows(source, grid), expected_rows(model, processed(grid)))
        assert errors.max() < 1e-4
        assert source.model.tower.format.token == model.config.image_token_id


@pytest.mark.parametrize("target", BOUNDS)
@pytest.mark.parametrize("grid", GRIDS)
def test_the_native_kernels_match_within_their_rounding(tiny, tiny_pack, grid, target):
    pack, device = Pack(tiny_pack(KIND, target)), Device(2)

    def run(block, x, coordinates):
        return run_isolated(device, pack, [[0] * len(x)], on(block, x), None, coordinates).output

    found = through(model_of(pack).tower, grid, run)
    assert row_errors(found, expected_rows(tiny(KIND)[0], processed(grid))).max() < BOUNDS[target]


def test_the_float_logits_and_mtp_logits_after_two_images(tiny):
    model, folder = tiny(KIND)
    images, token = processed((2, 3), (4, 1)), model.config.image_token_id
    text = [each % 256 for each in random_tokens(5)]
    tokens = [*text, *[token] * 6, *text[:2], *[token] * 4, *text]
    pictured = torch.tensor([tokens]) == token
    places, _ = model.model.get_rope_index(
        torch.tensor([tokens]), pictured.int(), images["image_grid_thw"]
    )
    coordinates, rows = places[:, 0].T.numpy(), torch.from_numpy(expected_rows(model, images))
    ours = [-1 if each == token else each for each in tokens]

    source, seen = open_source(str(folder)), {}
    found = source.model(ReferenceOps(source, [ours], coordinates, rows), seen.__setitem__)
    assert row_errors(found.numpy(), tiny_models.logits(model, tokens, **images)).max() < 1e-4
    ops = ReferenceOps(source, [ours[1:]], coordinates[:-1], rows, seen[FINAL_NORM][:-1])
    drafts = source.model.mtp(ops).numpy()
    assert row_errors(drafts, mtp_layers.logits(model, tokens, **images)).max() < 1e-4
