"""MXFP4, NVFP4 and MXFP8 in each vendor's layout, against their writer and their own libraries."""

import functools
import json
from types import SimpleNamespace

import numpy as np
import pytest
import synthetic
import torch
from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
from compressed_tensors.compressors.mxfp8.base import MXFP8QuantizationCompressor
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny_models
from ktconvert.sources import open_source
from ktconvert.sources.safetensors.assembly import assemble
from ktconvert.sources.safetensors.quantization import read_schemes
from ktconvert.sources.safetensors.shards import find_arrays
from ktformats.errors import InputError
from ktrt.ops import Stored, Weight
from quantized_models import FP4_FORMATS, Bytes, Fp4, edit_arrays, matrix, projections, rewrite

QUERY = "model.layers.0.self_attn.q_proj."
E4M3 = torch.float8_e4m3fn
SMALL = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    @functools.cache
    def make(fused=False):
        model, folder = tiny_models.build("granitemoe", **SMALL), tmp_path_factory.mktemp("bf16")
        return tiny_models.save(model, folder / "model", save_original_format=not fused)

    return make


def octets(*shape, low=0, high=256):
    noise = torch.Generator().manual_seed(sum(shape))
    return torch.randint(low, high, shape, generator=noise, dtype=torch.uint8)


def assembled(folder, shapes):
    weights = [Weight(name, shape, "dense", (Stored(name),)) for name, shape in shapes.items()]
    return assemble(find_arrays(folder), SimpleNamespace(weights=weights), read_schemes(folder))


def read(folder, config, arrays, shapes):
    """Gives the weights of each tensor in `shapes`, on which both readers must agree."""
    (folder / "config.json").write_text(json.dumps(config))
    save_file(arrays, folder / "model.safetensors")
    tensors = assembled(folder, shapes)
    assert tensors.keys() == shapes.keys()
    found = []
    for name, shape in shapes.items():
        rows = int(np.prod(shape[:-1]))
        found.append(tensors[name].read(0, rows).reshape(shape))
        for reader in tensors[name].read, tensors[name].read_again:
            assert np.array_equal(reader(3, rows - 1), found[-1].reshape(rows, -1)[3:-1])
    return found


@pytest.mark.parametrize(
    "form", [*FP4_FORMATS.values(), Fp4("modelopt"), Fp4("modelopt", 16, fused=True)], ids=str
)
def test_both_readers_give_the_written_values(floats, tmp_path, form):
    weights = rewrite(floats(form.fused), tmp_path / "model", form)
    source = open_source(str(tmp_path / "model"))
    assert not source.left_out
    for weight in projections(source.model):
        expected = ("MXFP4", 4.25) if form.group == 32 else ("NVFP4", 4.5)
        assert (source.kind(weight), source.code_bits(weight)) == expected
        for expert, rows in (0, slice(None)), (weight.experts - 1, slice(13, 30)):
            found = source.read(weight, expert, rows)
            assert np.array_equal(found, source.read_again(weight, expert, rows))
            limit = 2**-22 * (form.group == 16)  # The last factor is rounded to float32.
            np.testing.assert_allclose(found, matrix(weights, weight, expert)[rows], rtol=limit)


def test_gpt_oss_blocks_mean_what_they_do_to_transformers(tmp_path):
    blocks, scales = octets(3, 10, 5, 16), octets(3, 10, 5, low=100, high=140)
    arrays = {"experts.gate_up_proj_blocks": blocks, "experts.gate_up_proj_scales": scales}
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    [found] = read(tmp_path, config, arrays, {"experts.gate_up_proj.weight": (3, 10, 160)})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert np.array_equal(found, expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("preset", "form", "compressor"),
    [
        ("NVFP4A16", "nvfp4-pack-quantized", NVFP4PackedCompressor),
        ("MXFP4A16", "mxfp4-pack-quantized", MXFP4PackedCompressor),
        ("MXFP8A16", "mxfp8-quantized", MXFP8QuantizationCompressor),
    ],
)
def test_compressed_tensors_mean_what_they_do_to_their_library(tmp_path, preset, form, compressor):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    arrays = {"weight_packed": octets(8, 48), "weight_scale": octets(8, 3, low=110, high=130)}
    if preset == "NVFP4A16":
        arrays["weight_scale"] = octets(8, 6, low=1, high=127).view(E4M3)
        arrays["weight_global_scale"] = torch.tensor([4096.0])
    if preset == "MXFP8A16":
        del arrays["weight_packed"]
        arrays["weight"] = octets(8, 96, high=127).view(E4M3)
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    section = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    named = {f"a.{name}": array for name, array in arrays.items()}
    [found] = read(tmp_path, {"quantization_config": section}, named, {"a.weight": (8, 96)})
    assert np.array_equal(found, compressor.decompress(arrays, scheme)["weight"].float())


def test_deepseek_v4_has_fp8_beside_fp4_and_a_weight_may_be_named_scale(tmp_path):
    codes, exponents = octets(130, 256, high=127).view(E4M3), octets(2, 2, low=120, high=130)
    arrays = {"wq.weight": codes, "wq.scale": exponents.view(torch.float8_e8m0fnu)}
    arrays["w1.weight"] = torch.full((8, 16), 0xF3 - 256, dtype=torch.int8)  # 1.5, and then −6.
    arrays["w1.scale"] = torch.full((8, 1), 0.25).to(torch.float8_e8m0fnu)
    arrays |= {"router.weight": torch.ones(8, 2), "router.scale": torch.full((8, 2), 3.0)}
    section = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    config = {"quantization_config": section, "expert_dtype": "fp4"}
    shapes = {"wq.weight": (130, 256), "w1.weight": (8, 32)}
    shapes |= {"router.weight": (8, 2), "router.scale": (8, 2)}
    query, expert, _, scale = read(tmp_path, config, arrays, shapes)
    factors = torch.kron((exponents.float() - 127).exp2(), torch.ones(128, 128))[:130]
    assert np.array_equal(query, codes.float() * factors)
    assert np.array_equal(expert, np.tile([0.375, -1.5], (8, 16)))
    assert (scale == 3).all()
    with pytest.raises(InputError, match=r"w1.weight \(I8 \[8, 16\]\).* fit none"):
        read(tmp_path, {"quantization_config": section}, arrays, shapes)


@pytest.mark.parametrize(
    "section", [{"quant_algo": "NVFP4"}, Bytes().config(), {"quant_method": "mxfp8"}], ids=str
)
def test_the_shards_of_a_table_share_one_scale(tmp_path, section):
    shards = {f"table.shard_{n}.weight": octets(8 + n, 160, high=127).view(E4M3) for n in range(3)}
    shapes = {name: tuple(codes.shape) for name, codes in shards.items()}
    scale = torch.tensor([0.0002], dtype=torch.bfloat16)
    config = {"quantization_config": section}
    found = read(tmp_path, config, shards | {"table.weight_scale": scale}, shapes)
    for values, codes in zip(found, shards.values(), strict=True):
        assert np.array_equal(values, codes.float() * scale.float())
    with pytest.raises(InputError, match=r"shard_0.weight .* comes without its scales"):
        read(tmp_path, config, shards, shapes)


def test_modelopt_mixes_precisions_and_may_list_them_in_its_own_file(tmp_path):
    codes, scales = octets(8, 256, high=127).view(E4M3), torch.tensor([2.0, 4.0])
    signed = torch.tensor([0.5, -3.0]).to(E4M3).expand(8, 2).contiguous()
    arrays = {"a.weight": codes, "a.weight_scale": scales.view(1, 1, 2, 1)}
    arrays |= {"b.weight": torch.full((8, 16), 0x71, dtype=torch.uint8), "b.weight_scale": signed}
    arrays |= {"b.weight_scale_2": torch.tensor(0.5), "b.input_scale": torch.tensor(9.0)}
    layers = {"a": {"quant_algo": "FP8_PB_WO"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}
    own = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    for config in {}, {"quantization_config": {"quant_algo": "MIXED_PRECISION"}}:
        a, b = read(tmp_path, config, arrays, {"a.weight": (8, 256), "b.weight": (8, 32)})
        assert np.array_equal(a, codes.float() * scales.repeat_interleave(128))
        assert (b == [0.125, 1.5] * 8 + [-0.75, -9] * 8).all()


@pytest.mark.parametrize(
    ("section", "arrays"),
    [
        ({"quant_method": "mxfp4"}, ["_blocks U8 64,8,16", "_scales U8 64,8"]),
        (Fp4("fp8").config(), [".weight I8 64,128", ".scale F8_E8M0 64,8"]),
        (Bytes().config(), [".weight F8_E4M3 64,256", ".scale F8_E8M0 1,2"]),
        ({"quant_method": "mxfp8"}, [".weight F8_E4M3 64,256", ".weight_scale_inv U8 64,8"]),
        (
            {"quant_algo": "NVFP4"},
            [
                ".weight U8 64,128",
                ".weight_scale F8_E4M3 64,16",
                ".{weight_scale_2,input_scale} F32 -",
            ],
        ),
        (
            FP4_FORMATS["nvfp4-compressed"].config(),
            [
                ".weight_packed U8 64,128",
                ".weight_scale F8_E4M3 64,16",
                ".weight_global_scale F32 1",
            ],
        ),
    ],
)
def test_synthetic_weights_keep_their_inputs_magnitude(tmp_path, monkeypatch, section, arrays):
    lines = [json.dumps({"quantization_config": section}), *(f"a.up_proj{a}" for a in arrays)]
    (tmp_path / "model.txt").write_text("\n".join(lines))
    monkeypatch.setitem(synthetic.MODELS, "model", tmp_path / "model.txt")
    monkeypatch.setattr(synthetic, "_tokenizer", str)
    folder = synthetic.write("model", tmp_path / "model")
    [tensor] = assembled(folder, {"a.up_proj.weight": (64, 256)}).values()
    # A power of two is within √2 of any scale.
    assert 0.69 < np.sqrt(256 * np.mean(tensor.read(0, 64) ** 2)) < 1.45


def with_first_byte(value):
    def change(array):
        array.view(torch.uint8).view(-1)[0] = value
        return array

    return change


@pytest.mark.parametrize(
    ("form", "name", "change", "message"),
    [
        ("nvfp4", "weight_scale_2", None, "comes without its weight_scale_2"),
        ("nvfp4", "weight_scale", None, "comes without its scales"),
        ("nvfp4", "weight", None, "comes without its weights"),
        ("nvfp4", "weight_scale", torch.t, r"weight_scale \(F8_E4M3 \[6, 96\]\).* allows: NVFP4"),
        ("nvfp4", "weight_scale_2", lambda _: torch.ones(2), "fit none"),
        ("nvfp4", "weight_scale_2", lambda whole: whole * torch.nan, r"holds nan at \[0, 0\]"),
        ("nvfp4", "weight_scale", with_first_byte(0x7F), r"holds nan at \[0, 0\]"),
        ("nvfp4-compressed", "weight_global_scale", torch.zeros_like, "holds -?(inf|nan) at"),
        ("nvfp4-compressed", "weight_global_scale", lambda whole: whole / 0, "holds nan at"),
        ("mxfp4-deepseek", "scale", with_first_byte(0xFF), r"holds nan at \[0, 0\]"),
        ("mxfp4-deepseek", "scale", None, "comes without its scales"),
        ("mxfp4-compressed", "weight_packed", lambda pairs: pairs[:, 16:], "fit none"),
    ],
)
def test_arrays_that_make_no_weights(floats, tmp_path, form, name, change, message):
    rewrite(floats(), tmp_path / "model", FP4_FORMATS[form], which="q_proj")

    def edit(arrays):
        old = arrays.pop(QUERY + name)
        arrays.update({QUERY + name: change(old)} if change else {})

    def read_query():
        source = open_source(str(tmp_path / "model"))
        source.read(projections(source.model)[0])

    edit_arrays(tmp_path / "model", edit)
    with pytest.raises(InputError, match=message) as refusal:
        read_query()
    assert QUERY in str(refusal.value)
