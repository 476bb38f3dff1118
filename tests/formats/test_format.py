"""Packs as a stranger would read them, and headers as a stranger might damage them."""

import json
import shutil

import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open

import ktconvert
import ktrt
import spec_reader
import tiny_models
from ktformats.container import read_header
from ktformats.errors import CheckError, InputError
from ktformats.storage import Storage
from quantized_models import FORMATS, rewrite
from tiny_models import row_errors


@pytest.mark.parametrize(("target", "bound"), [("bf16", 0), ("amxint8", 0.012), ("amxint4", 0.13)])
def test_the_specification_is_enough_to_read_the_source_back(tiny, tiny_pack, target, bound):
    model, pack = tiny("granitemoe")[0], tiny_pack("granitemoe", target)
    layer = model.model.layers[1]
    gate, up = layer.block_sparse_moe.experts.gate_up_proj.chunk(2, dim=1)
    for name, (weight, allowed) in {
        "head": (model.lm_head.weight, min(bound, 0.012)),
        "layers.1.attention.k": (layer.self_attn.k_proj.weight, min(bound, 0.012)),
        "layers.1.experts.gate": (gate, bound),
        "layers.1.experts.up": (up, bound),
        "layers.1.experts.down": (layer.block_sparse_moe.experts.down_proj, bound),
        "layers.1.experts.router": (layer.block_sparse_moe.router.weight, 0),
        "layers.1.mlp_norm": (layer.post_attention_layernorm.weight, 0),
    }.items():
        found, expected = spec_reader.weights(pack, name), weight.detach().numpy()
        assert found.shape == expected.shape
        rows = (x.reshape(-1, x.shape[-1]) for x in (found, expected))
        assert row_errors(*rows).max() <= allowed, name


def test_checksums_and_alignment_are_as_specified(tiny_pack):
    pack = tiny_pack("granitemoe", "amxint4")
    manifest = json.loads((pack / "manifest.json").read_text())
    for name, entry in manifest["tensors"].items():
        with safe_open(pack / entry["file"], "pt") as file:
            names = [f"{name}.{part}" for part in ("values", "codes", "scales", "subscales")]
            present = [key for key in names if key in file.keys()]  # noqa: SIM118
            raw = b"".join(file.get_tensor(k).view(torch.uint8).numpy().tobytes() for k in present)
        assert xxhash.xxh3_64_hexdigest(raw) == entry["checksum"]
        assert all(read_header(pack / entry["file"])[key].offset % 4096 == 0 for key in present)
    for name, checksum in manifest["files"].items():
        assert xxhash.xxh3_64_hexdigest((pack / name).read_bytes()) == checksum
    own = manifest.pop("checksum")
    covered = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    assert xxhash.xxh3_64_hexdigest(covered.encode()) == own


def stored_and_read(encoding, matrix, *scales):
    codec = Storage.usual(matrix.shape, encoding).codec
    parts = {name: part[None] for name, part in codec.pack(matrix, *scales).items()}
    return codec.decode(parts, 0, slice(0, len(matrix)))


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 99))
def test_tiles_unpack_to_what_was_packed(panel_count, tile_count, seed):
    rng, shape = np.random.default_rng(seed), (16 * panel_count, 64 * tile_count)
    scales = rng.standard_normal(shape[0], np.float32)
    wide, narrow = rng.integers(-127, 128, shape, np.int8), rng.integers(-8, 8, shape, np.int8)
    subscales = rng.integers(-15, 17, (shape[0], shape[1] // 32), np.int8)
    assert np.array_equal(stored_and_read("int8", wide, scales), wide * scales[:, None])
    expected = narrow * subscales.repeat(32, 1) * scales[:, None]
    assert np.array_equal(stored_and_read("int4", narrow, subscales, scales), expected)


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=16, max_size=16))
def test_bf16_rounds_as_torch_does(values):
    column = np.array(values, np.float32)[:, None]
    expected = torch.from_numpy(column).bfloat16().float().numpy()
    assert np.array_equal(stored_and_read("bf16", column), expected)


def leaves(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))


HOSTILE = [None, True, -1, 0, 1, 17, 2**31, 2**70, 1.5, "", "../x", "int4", [], [[]], {}, {"a": 1}]


@pytest.fixture(scope="module")
def exact_pack(tmp_path_factory):
    """With groups, and an order of inputs."""
    folder = tmp_path_factory.mktemp("exact")
    model = tiny_models.build("granitemoe", hidden_size=96, intermediate_size=64)
    rewrite(tiny_models.save(model, folder / "float"), folder / "gptq", FORMATS["gptq-reordered"])
    pack = ktconvert.convert(folder / "gptq", "amxint4", folder / "pack", parity=False)
    assert spec_reader.entry_of(pack, "layers.1.experts.up")["rotation"] == "permutation"
    return pack


def test_an_order_beyond_the_inputs_is_refused_even_with_no_checks(exact_pack, tmp_path):
    path = shutil.copytree(exact_pack, tmp_path / "pack") / "layer-001.safetensors"
    with path.open("r+b") as file:
        file.seek(read_header(path)["layers.1.experts.up.order"].offset)
        file.write((96).to_bytes(4, "little"))
    with pytest.raises(InputError, match=r"layers\.1\.experts\.up, the order"):
        ktrt.load(path.parent, skip_checks=True)


@settings(max_examples=400)
@given(
    data=st.data(),
    kind=st.sampled_from(["granitemoe", "glm_moe_dsa", "qwen3_next", "exact"]),
    file=st.sampled_from(["manifest.json", "layer-001.safetensors"]),
)
def test_any_changed_field_is_refused_clearly_or_harmless(
    tiny_pack, exact_pack, tmp_path_factory, data, kind, file
):
    pack = tmp_path_factory.getbasetemp() / f"mutated-{kind}"
    shutil.copytree(exact_pack if kind == "exact" else tiny_pack(kind), pack, dirs_exist_ok=True)
    content = (pack / file).read_bytes()
    start, length = (
        (0, len(content)) if file.endswith("json") else (8, int.from_bytes(content[:8], "little"))
    )
    fields = json.loads(content[start : start + length])
    top = data.draw(st.sampled_from(sorted(fields)))
    *parents, key = (top, *data.draw(st.sampled_from(list(leaves(fields[top])))))
    holder = fields
    for parent in parents:
        holder = holder[parent]
    holder[key] = data.draw(st.sampled_from(HOSTILE))
    changed = json.dumps(fields, separators=(",", ":")).encode().ljust(length)
    (pack / file).write_bytes(content[:start] + changed + content[start + length :])

    try:
        model = ktrt.load(pack, threads=1)
    except (InputError, CheckError) as error:
        message = str(error)
    else:
        with model:
            assert np.isfinite(model.logits([5])).all()
        return
    assert str(pack) in message
