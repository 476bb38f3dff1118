"""compressed-tensors, AWQ and GPTQ checkpoints, against the values that their writer meant."""

import json

import numpy as np
import pytest
import torch

from ktconvert.sources import open_source
from ktconvert.sources.safetensors import arrays as file_arrays
from ktformats.errors import InputError
from ktformats.storage import Grouping
from quantized_models import FORMATS, Words, edit_arrays, matrix, projections, rewrite
from tiny_models import edit_json

QUERY = "model.layers.0.self_attn.q_proj."
# Each with the grouping of a matrix of 72 inputs.
FORMS = {
    "kimi": (FORMATS["int4"], Grouping(32, "bf16", "centre")),
    "zero points": (Words(symmetric=False, group=64), Grouping(64, "f16", "zero")),
    "channel": (Words(group=-1, scale_dtype=torch.float32), Grouping(128, "f32", "centre")),
    "channel zero points": (Words(group=-1, symmetric=False), Grouping(128, "f16", "zero")),
    "reordered": (Words(reordered=True), Grouping(32, "f16", "centre")),
    "groups of 16": (Words(group=16), None),
    "8 bits": (Words(bits=8, symmetric=False), None),
    "awq": (FORMATS["awq"], Grouping(32, "f16", "zero")),
    "gptq": (FORMATS["gptq"], Grouping(32, "f16", "centre")),
    "gptq reordered": (FORMATS["gptq-reordered"], Grouping(32, "f16", "zero")),
    "gptq v2": (Words("gptq_v2", symmetric=False), Grouping(32, "f16", "zero")),
    "gptq rows": (Words("gptq", group=-1), Grouping(128, "f16", "centre")),
    "gptq 8 bits": (Words("gptq", bits=8, symmetric=False, reordered=True), None),
}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "quantized"


@pytest.fixture
def write(tiny, folder):
    return lambda name: rewrite(tiny("granitemoe")[1], folder, FORMS[name][0])


def configure(folder, **changes):
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(changes))


def replace(folder, **arrays):
    edit_arrays(folder, lambda all: all.update({QUERY + k: v for k, v in arrays.items()}))


def read_query(folder):
    source = open_source(str(folder))
    return source.read(projections(source.model)[0])


def assert_reads(folder, weights):
    source = open_source(str(folder))
    for weight in projections(source.model):
        expert, storage = weight.experts - 1, source.exact_storage(weight)
        expected = matrix(weights, weight, expert).astype(np.float32)
        for rows in slice(None), slice(5, 6), slice(13, 70):
            assert np.array_equal(source.read(weight, expert, rows), expected[rows])
            assert np.array_equal(source.read_again(weight, expert, rows), expected[rows])
            if storage:
                codes = source.read_codes(weight, expert, rows)
                assert storage.permuted or (np.diff(codes.order) == 1).all()
                assert np.array_equal(codes.decode(storage.grouping), expected[rows, codes.order])
    assert not source.left_out
    return source


@pytest.mark.parametrize("name", FORMS)
def test_floats_and_codes_give_the_written_values(write, folder, name, monkeypatch):
    monkeypatch.setattr(file_arrays, "_BAND_BYTES", 1000)
    form, grouping = FORMS[name]
    source = assert_reads(folder, write(name))
    query = projections(source.model)[0]
    assert form.bits < source.code_bits(query) < form.bits + 1.5
    storage = source.exact_storage(query)
    assert (storage and storage.grouping) == grouping
    assert not storage or storage.permuted == form.reordered


def full(shape, word):
    return torch.full(shape, word - (word >> 31 << 32), dtype=torch.int32)


def test_the_nibbles_of_compressed_tensors(write, folder):
    write("zero points")
    replace(
        folder,
        weight_packed=full((72, 9), 0xF6543210),
        weight_zero_point=full((9, 2), 0x99999921),
        weight_scale=torch.ones(72, 2),
    )
    assert read_query(folder)[0, :8].tolist() == [-1, 0, 1, 2, 3, 4, 5, 14]
    assert read_query(folder)[:3, 0].tolist() == [-1, -2, -9]


def test_the_nibbles_of_awq(write, folder):
    write("awq")
    ones = torch.ones(3, 72)
    replace(folder, qweight=full((72, 9), 0xF6543210), qzeros=full((3, 9), 0x10), scales=ones)
    assert read_query(folder)[:8, 0].tolist() == [0, 4, 1 - 1, 5, 2, 6, 3, 15]


@pytest.mark.parametrize(("version", "zeros"), [("gptq", [8, 0, 1]), ("gptq_v2", [7, 15, 0])])
def test_the_nibbles_of_gptq(write, folder, version, zeros):
    write("gptq v2")
    configure(folder, checkpoint_format=version)
    ones = torch.ones(3, 72)
    replace(folder, qweight=full((9, 72), 0xF6543210), qzeros=full((3, 9), 0xF7), scales=ones)
    expected = [[code - zero for code in (0, 1, 2, 3, 4, 5, 6, 15)] for zero in zeros]
    assert read_query(folder)[:3, :8].tolist() == expected


def test_older_compressed_tensors_keep_plain_zeros_and_an_unfilled_order(write, folder):
    weights = write("kimi")
    zeros = torch.zeros(72, 3, dtype=torch.int8)
    replace(folder, weight_zero_point=zeros, weight_g_idx=torch.full((72,), -1))
    assert_reads(folder, weights)


def test_a_gptq_config_in_its_own_file(write, folder):
    weights = write("gptq v2")
    own = {"bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}
    (folder / "quantize_config.json").write_text(json.dumps(own))
    edit_json(folder / "config.json", lambda c: c["quantization_config"].pop("checkpoint_format"))
    assert_reads(folder, weights)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    assert folder / "quantize_config.json" in assert_reads(folder, weights).files


@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
def test_layers_may_have_different_schemes(tiny, tmp_path, folder, method):
    """These two give words and scales of the same proportions."""
    narrow, wide = Words(method, group=64), Words(method, group=32, bits=8)
    first = rewrite(tiny("granitemoe")[1], tmp_path / "first", wide, r"self_attn")
    second = rewrite(tmp_path / "first", folder, narrow, r"_linear")
    if method == "gptq":
        configure(folder, dynamic={"+:.*attn.*": {"bits": 8, "group_size": 32}, "-:.*router": {}})
    else:
        groups = {str(f.bits): f.config()["config_groups"]["group_0"] for f in (narrow, wide)}
        configure(folder, config_groups=groups)
    assert_reads(folder, {**second, **first})


@pytest.mark.parametrize("name", ["gptq", "awq"])
def test_a_needless_bias_is_dropped_only_if_it_is_zero(write, folder, name):
    weights = write(name)
    replace(folder, bias=-torch.zeros(72).half())
    assert_reads(folder, weights)
    replace(folder, bias=torch.eye(72)[70].half())
    with pytest.raises(InputError, match=r"q_proj.bias is not zero"):
        read_query(folder)


def test_a_bias_that_the_model_has_is_kept(tiny, folder):
    weights = rewrite(tiny("llama3")[1], folder, FORMATS["gptq"])
    source = assert_reads(folder, weights)
    [bias] = [w for w in source.model.weights if w.name == "layers.0.attention.q_bias"]
    assert np.array_equal(source.read(bias), weights[QUERY + "bias"])


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("gptq", {"qzeros": full((3, 9), 0x77777778)}, "qzeros holds the zero point 9"),
        ("gptq", {"g_idx": (torch.arange(72) // 32).flip(0)}, "g_idx reorders.*desc_act"),
        ("gptq reordered", {"g_idx": torch.arange(72) % 3}, "g_idx does not make groups of 32"),
        ("gptq reordered", {"g_idx": torch.arange(72) // 32 + 1}, "g_idx does not make groups"),
        ("reordered", {"weight_g_idx": torch.arange(72) // 32 - 1}, "g_idx does not make groups"),
        ("kimi", {"weight_shape": torch.tensor([72, 70])}, r"weight_shape is \[72, 70\]"),
        ("kimi", {"weight_scale": torch.full((72, 3), torch.nan).bfloat16()}, "holds nan"),
    ],
)
def test_what_opening_trusted_is_checked_by_each_read(write, folder, name, arrays, message):
    write(name)
    replace(folder, **arrays)
    source = open_source(str(folder))
    for read in source.read, source.read_codes:
        with pytest.raises(InputError, match=message):
            read(projections(source.model)[0], 0, slice(0, 16))


@pytest.mark.parametrize(
    ("name", "lost", "message"),
    [
        ("kimi", "weight_scale", "weight_packed .* without its scales"),
        ("zero points", "weight_zero_point", "groups of 64 with zero points"),
        ("reordered", "weight_g_idx", "with g_idx"),
        ("gptq reordered", "g_idx", "with g_idx"),
        ("awq", "qzeros", "with zero points"),
        ("awq", "qweight", "without its weights"),
    ],
)
def test_a_missing_array(write, folder, name, lost, message):
    write(name)
    edit_arrays(folder, lambda arrays: arrays.pop(QUERY + lost))
    with pytest.raises(InputError, match=message):
        open_source(str(folder))


@pytest.mark.parametrize("change", [{"group_size": 64}, {"bits": 8}, {"quant_method": "awq"}])
def test_a_config_of_other_weights(write, folder, change):
    write("gptq")
    configure(folder, **{"checkpoint_format": None} | change)
    with pytest.raises(InputError, match=r"qweight \(I32 .* fit none"):
        open_source(str(folder))


def compressed(**weights):
    config = FORMATS["int4"].config()
    config["config_groups"]["group_0"]["weights"] |= weights
    return config


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "expert_dtype = 'fp6'"),
        ({"bits": 4, "group_size": 64}, "quant_method = None"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo = 'NVFP4_AWQ'"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "weight_block_size = 128"),
        (FORMATS["awq"].config() | {"version": "GEMV"}, "version = 'GEMV'"),
        (FORMATS["awq"].config() | {"backend": "llm-awq"}, "backend = 'llm-awq'"),
        (FORMATS["gptq"].config() | {"bits": 3}, "bits = 3"),
        (FORMATS["gptq"].config() | {"checkpoint_format": "marlin"}, "format = 'marlin'"),
        (FORMATS["gptq"].config() | {"dynamic": {"+:x": {"bits": 2}}}, "bits = 2"),
        (compressed() | {"format": "mxfp6-pack-quantized"}, "format = 'mxfp6-pack-quantized'"),
        (compressed() | {"transform_config": {"type": "hadamard"}}, "transform_config = {'type"),
        (compressed() | {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        (compressed(num_bits=2), "weights.num_bits = 2"),
        (compressed(type="float", group_size=64), "weights.group_size = 64"),
        (compressed(strategy="tensor_group"), "strategy = 'tensor_group'"),
        (compressed(strategy="tensor"), "strategy = 'tensor'"),
    ],
)
def test_anything_else_is_refused_by_name_from_the_config(source, config, named):
    edit_json(source / "config.json", lambda whole: whole.update(quantization_config=config))
    (source / "model.safetensors").unlink()
    with pytest.raises(InputError, match="is not supported") as refusal:
        open_source(str(source))
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    "config",
    [
        {"dynamic": {"-:.*attn.*": {}, "-:.*mtp.*": {}}},  # As Qwen3.5's.
        {"sym": None},
        {"dynamic": {"+:lm_head": {"sym": False}}},
    ],
)
@pytest.mark.parametrize(("stored", "declared"), [("gptq_v2", None), ("gptq", "gptq_v2")])
def test_symmetric_gptq_has_the_zero_point_8_however_it_is_stored(
    tiny, folder, stored, declared, config
):
    weights = rewrite(tiny("granitemoe")[1], folder, Words(stored))
    configure(folder, checkpoint_format=declared, **config)
    assert_reads(folder, weights)


def test_asymmetric_gptq_may_have_the_zero_point_9_throughout(write, folder):
    write("gptq")
    configure(folder, sym=False)
    replace(folder, qweight=full((9, 72), 0), qzeros=full((3, 9), 0x88888888))
    replace(folder, scales=torch.ones(3, 72))
    assert (read_query(folder) == -9).all()


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("packing", "method"),
    [
        ("auto_round:auto_gptq", "gptq"),
        ("auto_round", "gptq_v2"),
        ("auto_round:gptqmodel", "gptq_v2"),
        ("auto_round:auto_awq", "awq"),
    ],
)
def test_auto_round_with_settings_for_each_layer(
    tiny, tmp_path, folder, packing, method, symmetric
):
    bits = 4 if method == "awq" else 8
    special = Words(method, group=64, symmetric=not symmetric, bits=bits)
    first = rewrite(tiny("granitemoe")[1], tmp_path / "first", special, r"q_proj\.weight")
    rest = r"([kv]_proj|_linear)\.weight"
    second = rewrite(tmp_path / "first", folder, Words(method, symmetric=symmetric), rest)
    edit_arrays(folder, lambda arrays: [arrays.pop(n) for n in list(arrays) if "g_idx" in n])
    extra = {
        ".*q_proj": {"bits": bits, "group_size": 64, "sym": not symmetric, "data_type": None},
        "model.layers.0.self_attn.o_proj": {"bits": 16, "data_type": "float"},
    }
    config = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    config |= {"bits": 4, "group_size": 32, "sym": symmetric, "extra_config": extra}
    edit_json(folder / "config.json", lambda saved: saved.update(quantization_config=config))
    assert_reads(folder, dict(second) | {n: first[n] for n in first if "q_proj" in n})


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"packing_format": "auto_round:llm_compressor"}, "packing_format"),
        ({"data_type": "mx_fp"}, "data_type"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"extra_config": {"lm_head": {"bits": 2}}}, "lm_head.bits"),
    ],
)
def test_what_auto_round_writes_and_we_cannot_read(write, folder, change, name):
    write("gptq")
    configure(folder, quant_method="auto-round", **change)
    with pytest.raises(InputError, match=name):
        open_source(str(folder))
