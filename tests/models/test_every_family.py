"""What must hold for each family: every source and target, every cut of a batch, every spelling."""

import json
import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFReader
from safetensors.torch import load_file, save_file

import ktconvert
import llama_cpp
import released_spelling
import tiny_models
from forced_choices import FLOAT32, Recorder, decoded
from gguf_files import rounded_copy
from ktconvert.sources import open_source
from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.native.device import Device
from ktrt.backends.native.runner import NativeRunner
from ktrt.backends.reference import ReferenceOps
from ktrt.models import model_of
from ktrt.ops import Span
from tiny_models import (
    INT4_PRODUCT,
    INT8_PRODUCT,
    KINDS,
    contents,
    edit_json,
    random_tokens,
    row_errors,
)

FAMILIES = [kind for kind in KINDS if kind not in ("llama3", "llama-linear")]
RESPELLED = ("gemma4", "deepseek_v4", "kimi_linear", "glm5_next", "minimax_m3")
TOKENS = random_tokens(200)

# Errors add in squares. MLA's scores pass through four products, and sharp attention doubles
# those; its values through three. An expert has three, of which SiLU steepens the gate's.
ATTENTION_PRODUCTS, EXPERT_PRODUCTS = 4 * 2**2 + 3, 2 + 1.5**2
HALF = 2**-11  # Of the cached keys and values.
PRODUCTS = {
    "bf16": (HALF, 1e-6),
    "amxint8": (INT8_PRODUCT, INT8_PRODUCT),
    "amxint4": (INT8_PRODUCT, INT4_PRODUCT),
}


def assert_matches(folder, model):
    source = open_source(str(folder))
    found = source.model(ReferenceOps(source, [TOKENS])).numpy()
    assert row_errors(found, tiny_models.logits(model, TOKENS)).max() < 1e-4


def report_of(command, source, target):
    flags = ["--calibration-tokens", 200, "--allow-high-perplexity", "-o", "pack", "--force"]
    outcome = command("ktconvert", source, "--to", target, *flags)
    assert outcome.status == 0, outcome.err
    assert command("ktrt", "run", "pack", "--prompt", "hi", "--max-tokens", 2).status == 0
    with open("pack/parity.json") as file:
        return json.load(file)


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_each_layer_is_within_its_rounding_in_each_target(command, tiny, short_parity, kind, form):
    """The report forces the float model's experts and tokens, so no flipped choice excuses it."""
    source = tiny(kind)[1] if form == "safetensors" else llama_cpp.convert(tiny(kind)[1])
    for target in PRODUCTS if form == "safetensors" else ["amxint4"]:
        dense, expert = PRODUCTS[target]
        for layer in report_of(command, source, target)["layers"]:
            assert layer["attention_error"] < 1.2 * dense * ATTENTION_PRODUCTS**0.5
            assert layer.get("indexer_error", 0) < 1.2 * dense * ATTENTION_PRODUCTS**0.5
            assert layer["experts_error"] < 1.2 * expert * EXPERT_PRODUCTS**0.5


@pytest.mark.parametrize("kind", ["mixtral", "glm_moe_dsa", "qwen3_next", "qwen3_5_moe"])
def test_reordered_rows_and_columns_keep_their_codes(command, tmp_path, short_parity, kind):
    sizes = {"linear_value_head_dim": 16} if "qwen" in kind else {}
    sizes |= {"q_lora_rank": 64, "kv_lora_rank": 32} if "dsa" in kind else {}
    folder = tiny_models.save(tiny_models.build(kind, hidden_size=96, **sizes), tmp_path / "model")
    path = rounded_copy(
        llama_cpp.convert(folder), tmp_path / "q.gguf", lambda _: GGMLQuantizationType.Q4_0
    )
    report = report_of(command, path, "amxint4")
    exact = {
        each["name"]: each["error"] for each in report["tensors"] if "exact" in each["encoding"]
    }
    assert set(exact.values()) == {0}
    assert {"layers.1.attention.q", "layers.1.experts.gate"} <= exact.keys()
    assert "qwen" not in kind or "layers.0.attention.o" in exact
    assert report["layers"][0]["attention_error"] < INT8_PRODUCT * ATTENTION_PRODUCTS**0.5


@pytest.mark.parametrize("kv_dtype", ["f16", "int8"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_whole_chunked_decoded_and_batched_all_agree(tiny_pack, kind, kv_dtype):
    recurrent = "linear_num_key_heads" in KINDS[kind][1]
    pack, own_pages = Pack(tiny_pack(kind, "bf16" if recurrent else "amxint4")), [7, 2, 5, 1]

    def logits(chunks, threads, beside):
        runner = NativeRunner(Device(threads), pack, model_of(pack), 256, 8, kv_dtype, slots=3)
        runner.run(random_tokens(9, 5), [Span(0, 9, 0, own_pages, 2)])  # An earlier sequence.
        rows, at = [], 0
        for count in chunks:
            spans = [Span(0, beside, 0, [0], 1)] * bool(beside) + [
                Span(at, count, count, own_pages, 2)
            ]
            rows.append(
                runner.run(random_tokens(beside, at) + TOKENS[at : at + count], spans).copy()
            )
            at += count
        return np.vstack(rows)

    whole = logits([200], 1, 0)
    # The indexers keep 70 tokens.
    for cut in (([69, 1, 1, 57, 7, 8, 57], 3, 0), ([1] * 200, 5, 0), ([33, 1, 60, 106], 2, 21)):
        if recurrent:  # Chunks and steps round differently, and so may then the cache.
            assert row_errors(logits(*cut), whole).max() < (HALF if kv_dtype == "f16" else 0.02)
        else:
            assert np.array_equal(logits(*cut), whole)


@pytest.mark.parametrize("kernels", _native.usable_kernels())
@pytest.mark.parametrize(
    "kind", ["glm_moe_dsa", "qwen4_exp", "minimax_m3", "deepseek_v4", "glm5_next", "gpt_oss"]
)
def test_decoding_matches_at_every_position_on_every_kernel(tiny_pack, monkeypatch, kind, kernels):
    recorder, pack = Recorder(monkeypatch), Pack(tiny_pack(kind, "bf16"))
    runner = NativeRunner(Device(2, kernels=kernels), pack, model_of(pack), 64, 2)
    cuts = [(0, 60), *((at, 1) for at in range(60, 90))]
    found = [runner.run(TOKENS[at : at + n], [Span(at, n, n, [1, 0])]).copy() for at, n in cuts]
    recorder.assert_close(np.vstack(found), pack.path, TOKENS[:90], FLOAT32, FLOAT32)


@pytest.mark.parametrize("kind", ["mixtral", "glm4_moe", "qwen3_next"])
def test_a_gguf_with_fused_tensors(tiny, kind):
    fused = {"--fuse-qkv": "blk.1.attn_qkv.weight"}
    if kind == "qwen3_next":  # llama.cpp cannot fuse the others' experts.
        fused["--fuse-gate-up-exps"] = "blk.1.ffn_gate_up_exps.weight"
    path = llama_cpp.convert(tiny(kind)[1], *fused)
    assert set(fused.values()) <= {tensor.name for tensor in GGUFReader(path).tensors}
    assert_matches(path, tiny(kind)[0])


@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_next"])
def test_an_older_gguf_that_keeps_a_matrix_whole(tiny, tmp_path, kind):
    model, folder = tiny(kind)
    whole = {name: tensor.numpy() for name, tensor in model.state_dict().items()}

    def make_older(keys, arrays):
        if kind == "qwen3_next":
            del arrays["blk.0.attn_qkv.weight"], arrays["blk.0.attn_gate.weight"]
            arrays["blk.0.ssm_in.weight"] = whole["model.layers.0.linear_attn.in_proj_qkvz.weight"]
            return
        for name in ("key", "value"):
            key = f"deepseek2.attention.{name}_length"
            keys[key] = keys.pop(f"{key}_mla")
        for i in range(2):
            del arrays[f"blk.{i}.attn_k_b.weight"], arrays[f"blk.{i}.attn_v_b.weight"]
            arrays[f"blk.{i}.attn_kv_b.weight"] = whole[
                f"model.layers.{i}.self_attn.kv_b_proj.weight"
            ]

    assert_matches(
        rounded_copy(llama_cpp.convert(folder), tmp_path / "old.gguf", edit=make_older), model
    )


def older_spelling(config):
    config = config.get("text_config", config)
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    if (share := rope.pop("partial_rotary_factor", None)) and "rotary_dim" not in config:
        config["partial_rotary_factor"] = share
    kind = rope.pop("rope_type")
    config["rope_scaling"] = None if kind == "default" and not rope else {"type": kind, **rope}
    config.pop("mlp_layer_types", None)
    if "linear_attention" in (config.pop("layer_types", None) or ()):
        config["full_attention_interval"] = 2
    if config.pop("indexer_types", None):
        config["index_topk_pattern"] = "FSF"
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")


def only_released_spelling(config):
    config = config.get("text_config", config)
    if "compress_ratios" in config:
        del config["rope_parameters"], config["compress_rates"], config["partial_rotary_factor"]
    if full := config.pop("per_layer_config", {}).get("1"):
        config["global_head_dim"] = full["head_dim"]
        config["num_global_key_value_heads"] = full["num_key_value_heads"]
    elif "mla_use_nope" not in config:  # GLM's release lists its layers too.
        del config["layer_types"], config["mlp_layer_types"]
    for key in [key for key in config if key.startswith("linear_") and key != "linear_attn_config"]:
        del config[key]


@pytest.mark.parametrize("kind", FAMILIES)
def test_fused_experts_and_older_configs_give_the_same_pack(tiny, tiny_pack, tmp_path, kind):
    model, usual = tiny(kind)
    fused = tiny_models.save(model, tmp_path / "fused" / kind, save_original_format=False)
    names = [set(load_file(folder / "model.safetensors")) for folder in (usual, fused)]
    if kind == "qwen3_5_moe":  # transformers writes it fused either way.
        assert any(name.endswith("gate_up_proj") for name in names[1])
    else:
        assert (names[0] != names[1]) == (
            kind not in ("llama", "qwen3", "glm_ocr", "gpt_oss", "gemma4")
        )
    if kind in RESPELLED:
        fused = released_spelling.copy(fused, tmp_path / "released" / kind)
        edit_json(fused / "config.json", only_released_spelling)
    else:
        edit_json(fused / "config.json", older_spelling)
    pack = ktconvert.convert(fused, output=tmp_path / "pack", parity=False)
    assert contents(pack) == contents(tiny_pack(kind))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], "attention_bias": True}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        (
            "qwen3_next",
            {"norm_topk_prob": False, "attention_bias": True, "linear_value_head_dim": 80},
        ),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, "rms_norm_eps": 0.1}),
        (
            "deepseek_v3",
            {"rope_parameters": tiny_models.YARN | {"mscale": 1, "mscale_all_dim": 0.5}},
        ),
        (
            "deepseek_v32",
            {
                "index_n_heads": 72,
                "index_topk": 150,
                "num_attention_heads": 72,
                "num_key_value_heads": 72,
            },
        ),
        ("glm4_moe", {"use_qk_norm": False, "attention_bias": False}),
    ],
)
def test_other_settings_match_transformers(tmp_path, monkeypatch, kind, changes):
    recorder, model = Recorder(monkeypatch), tiny_models.build(kind, **changes)
    folder = tiny_models.save(model, tmp_path / "model")
    pack = Pack(ktconvert.convert(folder, "bf16", tmp_path / "pack", parity=False))
    expected = tiny_models.logits(model, TOKENS)
    assert row_errors(decoded(pack.path).logits(TOKENS), expected).max() < 1e-4
    runner = NativeRunner(Device(3), pack, model_of(pack), 200, 4)
    found = runner.run(TOKENS, [Span(0, 200, 200, range(4))])
    recorder.assert_close(found, pack.path, TOKENS, FLOAT32, FLOAT32)


@pytest.mark.parametrize(
    ("kind", "outer", "inner", "prefix", "vision"),
    [
        ("deepseek_v3", "kimi_k25", "kimi_k2", "language_model.model.", "vision_tower.proj.weight"),
        (
            "qwen3_5_moe",
            "qwen3_5_moe",
            "qwen3_5_moe_text",
            "model.language_model.",
            "model.visual.w",
        ),
    ],
)
def test_the_text_model_inside_a_multimodal_one(tiny, tmp_path, kind, outer, inner, prefix, vision):
    model, usual = tiny(kind)
    folder = shutil.copytree(usual, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": inner}
    (folder / "config.json").write_text(json.dumps({"model_type": outer, "text_config": config}))
    tensors = {
        name.replace("model.language_model.", "model.").replace("model.", prefix, 1): tensor
        for name, tensor in load_file(usual / "model.safetensors").items()
    }
    save_file(tensors | {vision: tensors["lm_head.weight"].clone()}, folder / "model.safetensors")
    assert_matches(folder, model)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("qwen3", "layer_types", ["sliding_attention", "full_attention"]),
        ("qwen3_moe", "dual_chunk_attention_config", {"chunk_size": 8}),
        ("minimax_m2", "sliding_window", 64),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "attention_bias", True),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v32", "mlp_layer_types", ["dense"]),
        ("glm_moe_dsa", "indexer_types", ["shared", "full", "full"]),
        ("qwen3_next", "layer_types", ["mamba", "full_attention"]),
        ("qwen3_next", "linear_num_key_heads", 4),
        ("qwen3_5_moe", "attn_output_gate", False),
        ("minimax_m2", "attn_type_list", [0, 1]),
        ("minimax_m2", "qk_norm_type", "per_head"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(
    refused, tiny, tmp_path, kind, key, value
):
    folder = shutil.copytree(tiny(kind)[1], tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config.update({key: value}))
    refused(["ktconvert", "model", "--to", "amxint8"], "config.json", key)


@pytest.mark.parametrize(
    ("kind", "tensor"),
    [
        ("glm_moe_dsa", "layers.2.attention.indexer.shares"),
        ("qwen3_next", "layers.0.attention.taps"),
    ],
)
def test_the_probe_notices_a_fault_in_any_block(command, tiny_pack, monkeypatch, kind, tensor):
    parts = Pack.parts

    def reversed_parts(self, name):
        found = parts(self, name)
        return {"values": np.flip(found["values"]).copy()} if name == tensor else found

    pack = tiny_pack(kind)
    monkeypatch.setattr(Pack, "parts", reversed_parts)
    outcome = command("ktconvert", "verify", pack)
    assert outcome.status == 1
    assert f"probe at layer {tensor.split('.')[1]}" in outcome.err
