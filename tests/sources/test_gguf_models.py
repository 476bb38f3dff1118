"""Models from a GGUF's metadata, alone and with --config."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import llama_cpp
import released_spelling
import tiny_models
from gguf_files import all_weights, refusal, tensors, write
from ktconvert.sources import open_source
from ktconvert.sources.agreement import differences
from ktconvert.sources.gguf.header import read_header
from ktrt.backends.reference import ReferenceOps
from ktrt.models import FAMILIES
from tiny_models import KINDS, edit_json, random_tokens, row_errors

TOKENS = random_tokens(100)
KDA_KEYS = ["linear_num_heads", "linear_head_dim", "linear_conv_kernel_dim"]
INDEX_KEYS = [f"index_{k}" for k in ("n_heads", "head_dim", "block_size", "topk_blocks")]
# transformers saves these, and the vendors' configs say the same in other keys.
NOT_RELEASED = {
    "deepseek_v4": [
        "layer_types",
        "mlp_layer_types",
        "compress_rates",
        "rope_parameters",
        "partial_rotary_factor",
    ],
    "kimi_linear": ["layer_types", "mlp_layer_types", *KDA_KEYS],
    "glm5_next": ["linear_lower_bound", *KDA_KEYS],
    "minimax_m3": ["layer_types", "mlp_layer_types", *INDEX_KEYS],
}


def assert_same_logits(source, model):
    found = source.model(ReferenceOps(source, [TOKENS])).numpy()
    assert row_errors(found, tiny_models.logits(model, TOKENS)).max() < 1e-4


def settings(tmp_path, keys=None, arrays=None):
    return open_source(str(write(tmp_path / "model.gguf", keys, arrays))).model.config.used


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpps_f32_gguf_gives_the_logits_of_transformers(tiny, kind):
    model, folder = tiny(kind)
    assert_same_logits(open_source(str(llama_cpp.convert(folder))), model)


@pytest.mark.parametrize("kind", KINDS)
def test_a_gguf_agrees_with_its_own_config(tiny, kind):
    model, folder = tiny(kind)
    source, original = open_source(str(llama_cpp.convert(folder)), folder), open_source(str(folder))
    assert source.family == original.family
    assert source.text.tokenizer_json == original.text.tokenizer_json
    assert folder / "config.json" in source.files
    assert_same_logits(source, model)


@pytest.mark.parametrize("kind", ["deepseek_v4", "kimi_linear", "glm5_next", "minimax_m3"])
def test_the_released_spelling_is_the_same_model(tiny, tmp_path, kind):
    model, saved = tiny(kind)
    folder = released_spelling.copy(saved, tmp_path / "released")
    config = json.loads((folder / "config.json").read_text())
    for key in NOT_RELEASED[kind]:
        del config.get("text_config", config)[key]
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_logits(open_source(str(folder)), model)
    assert_same_logits(open_source(str(llama_cpp.convert(saved)), folder), model)


@pytest.mark.parametrize("kind", ["gemma4", "kimi_linear"])
def test_queries_keys_and_values_fused_in_only_some_layers(tiny, kind):
    model, folder = tiny(kind)
    path = llama_cpp.convert(folder, "--fuse-qkv")
    assert [f"blk.{i}.attn_qkv.weight" in read_header(path).tensors for i in (0, 1)] == [
        True,
        False,
    ]
    assert_same_logits(open_source(str(path)), model)


def test_qwens_matrices_of_one_input_merged_and_apart(tiny, tmp_path):
    """The converter merges them, unless the checkpoint is quantized."""
    model, folder = tiny("qwen4_exp")
    quantized = shutil.copytree(folder, tmp_path / "model")
    edit_json(quantized / "config.json", lambda config: config.update(quantization_config={"a": 1}))
    names = "hc_attn_down_inject", "hc_ffn_down_inject", "attn_qkv_gate", "ssm_beta_alpha"
    for source, merged in (folder, True), (quantized, False):
        path = llama_cpp.convert(source)
        assert {f"blk.0.{name}.weight" in read_header(path).tensors for name in names} == {merged}
        assert_same_logits(open_source(str(path)), model)


def test_llama_cpps_splits_give_the_sources_weights(tiny):
    folder = tiny("granitemoe")[1]
    first = llama_cpp.convert(folder, "--split-max-tensors", "8", "--no-tensor-first-split")
    source = open_source(str(first))
    assert all_weights(source) == all_weights(open_source(str(folder)))


@pytest.mark.parametrize(
    "more", [{}, {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.3, "truncate": False}]
)
def test_yarn(tmp_path, more):
    rope = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0}
    rope |= {"original_max_position_embeddings": 256, **more}
    model = tiny_models.build("llama", rope_parameters=rope)
    path = llama_cpp.convert(tiny_models.save(model, tmp_path / "model"))
    assert_same_logits(open_source(str(path)), model)


def test_numbers_are_as_the_config_wrote_them(tmp_path):
    used = settings(tmp_path, {"llama.rope.freq_base": 12345.6, "llama.rope.dimension_count": 4})
    rope = used["rope_parameters"]
    assert (used["rms_norm_eps"], rope["rope_theta"]) == (1e-6, 12345.6)
    assert rope["partial_rotary_factor"] == 0.5


@pytest.mark.parametrize(
    ("keys", "kind", "factor"),
    [
        ({"llama.rope.scaling.factor": 2.0}, "linear", 2),
        ({"llama.rope.scale_linear": 4.0}, "linear", 4),
        ({"llama.rope.scaling.factor": 2.0, "llama.rope.scaling.type": "none"}, "default", None),
        ({"llama.rope.scaling.factor": 0.0}, "default", None),
    ],
)
def test_older_spellings_of_linear_scaling(tmp_path, keys, kind, factor):
    rope = settings(tmp_path, keys)["rope_parameters"]
    assert (rope["rope_type"], rope.get("factor")) == (kind, factor)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.final_logit_softcapping", 30.0),
        ("llama.attention.causal", False),
        ("llama.attention.sliding_window", 64),
        ("llama.attention.head_count", [2, 1]),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.rope.scaling.attn_factor", 1.2),
        ("llama.block_count", None),
        ("prism.hadamard.version", 1),
    ],
)
def test_a_key_that_is_not_understood_is_named(tmp_path, key, value):
    path = write(tmp_path / "model.gguf", {key: value})
    refusal(path, path, "sliding_window" if "sliding" in key else key)


def test_keys_without_effect_are_accepted(tmp_path):
    keys = {"attention.causal": True, "expert_count": 0, "rope.scaling.finetuned": True}
    assert settings(tmp_path, {f"llama.{k}": v for k, v in keys.items()}) == settings(tmp_path)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (dict.fromkeys(tensors()), ["holds no tensors"]),
        ({"token_embd.weight": None}, ["lacks the tensor token_embd.weight"]),
        ({"token_embd.weight": np.zeros((200, 16), "f4")}, ["258 tokens", "200 rows"]),
        ({"blk.0.ffn_up.weight": None}, ["lacks the tensor blk.0.ffn_up.weight"]),
        ({"blk.0.attn_sinks.weight": np.ones(2, "f4")}, ["blk.0.attn_sinks.weight"]),
        (
            {"blk.0.attn_k.weight": np.ones((16, 16), "f4")},
            ["attn_k.weight is [16, 16]", "[8, 16]"],
        ),
        ({"rope_freqs.weight": np.ones(3, "f4")}, ["rope_freqs.weight is [3]"]),
        ({"rope_freqs.weight": np.zeros(4, "f4")}, ["factors", "positive"]),
    ],
)
def test_tensors_that_do_not_fit_the_metadata(tmp_path, arrays, words):
    path = write(tmp_path / "model.gguf", arrays=arrays)
    refusal(path, path, *words)


def test_a_matrix_of_one_row_may_be_listed_as_a_vector(tmp_path):
    row = np.arange(16, dtype=np.float32)
    arrays = {f"blk.0.ffn_{n}.weight": row for n in ("gate", "up")}
    arrays["blk.0.ffn_down.weight"] = row[:, None]
    path = write(tmp_path / "model.gguf", {"llama.feed_forward_length": 1}, arrays)
    assert all_weights(open_source(str(path)))["layers.0.mlp.up"] == row.tobytes()


def test_the_first_family_that_claims_a_file_gets_it(tmp_path, monkeypatch):
    def from_gguf(keys):
        if not keys.has("own"):
            return None
        return {"rms_norm_eps": keys.number("own"), "rope_parameters": {"rope_theta": 7.0}}

    llama = FAMILIES["llama"]
    monkeypatch.setitem(FAMILIES, "llama", dataclasses.replace(llama, from_gguf=from_gguf))
    monkeypatch.setitem(FAMILIES, "second", llama)
    assert open_source(str(write(tmp_path / "plain.gguf"))).family == "second"
    used = settings(tmp_path, {"llama.own": 0.25, "llama.rope.scaling.factor": 2.0})
    rope = used["rope_parameters"]
    assert (used["rms_norm_eps"], rope["rope_theta"], rope["factor"]) == (0.25, 7, 2)


@pytest.fixture
def granite_gguf(tiny):
    return llama_cpp.convert(tiny("granitemoe")[1])


def test_a_mismatch_names_every_field_and_the_tensors(granite_gguf, source):
    def change(config):
        config |= {"num_local_experts": 8, "residual_multiplier": 0.25, "num_hidden_layers": 30}
        config["rope_parameters"]["rope_theta"] = 5e5

    edit_json(source / "config.json", change)
    message = refusal(
        granite_gguf,
        source / "config.json",
        "num_local_experts is 6 in the GGUF and 8 in the config",
        "residual_multiplier is 0.5 in the GGUF and 0.25",
        "num_hidden_layers is 2 in the GGUF and 30",
        "rope_theta is 10000.0 in the GGUF and 500000.0",
        "layers.0.experts.gate is [6, 100, 72] in the GGUF and [8, 100, 72]",
        config=source,
    )
    assert len(message) < 2000


def test_a_config_of_another_family(granite_gguf, tiny):
    words = "model_type is granitemoe in the GGUF and llama"
    refusal(granite_gguf, words, "hidden_size is 72", config=tiny("llama")[1])


def test_another_vocabulary(granite_gguf, source):
    edit_json(source / "tokenizer.json", lambda t: t["model"]["vocab"].update({"!": 2, "#": 0}))
    refusal(granite_gguf, "token 0 is '!' in the GGUF and '#'", "token 2", config=source)


def test_a_gguf_keeps_its_own_head_against_a_tied_config(tiny, tmp_path):
    model, folder = tiny("llama")
    tied = shutil.copytree(folder, tmp_path / "tied")
    edit_json(tied / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert_same_logits(open_source(str(llama_cpp.convert(folder)), tied), model)


def test_a_gguf_without_a_head_does_not_fit_an_untied_config(granite_gguf, source):
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=False))
    refusal(granite_gguf, "tie_word_embeddings is True in the GGUF", config=source)


def test_what_the_folder_lacks_comes_from_the_gguf(granite_gguf, source):
    (source / "chat_template.jinja").unlink()
    assert open_source(str(granite_gguf), source).text.template_source == tiny_models.TEMPLATE
    (source / "tokenizer.json").unlink()
    text = open_source(str(granite_gguf), source / "config.json").text
    assert text.tokenizer.encode("!<end>") == [0, 256]


def test_config_where_it_does_not_belong(granite_gguf, source, tmp_path):
    refusal(source, "--config is for a GGUF", config=source)
    refusal(granite_gguf, tmp_path / "none", "has no config.json", config=tmp_path / "none")


def test_rope_is_compared_by_its_effect(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama3")[1], tmp_path / "model")
    converted = open_source(str(llama_cpp.convert(tiny("llama3")[1]))).model
    assert differences(converted, open_source(str(folder)).model) == []
    edit_json(folder / "config.json", lambda config: config["rope_parameters"].update(factor=8.1))
    found = differences(converted, open_source(str(folder)).model, ("the pack", "the source"))
    assert "rope_parameters.factor is absent in the pack and 8.1 in the source" in found
