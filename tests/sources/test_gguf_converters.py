"""GGUFs as older converters, ik_llama.cpp's and Unsloth's wrote them."""

import re

import numpy as np
import pytest
from gguf import GGUFReader

import llama_cpp
import tiny_models
from gguf_files import refusal, rounded_copy, write
from ktconvert.sources import open_source
from ktformats.errors import InputError
from ktrt.backends.reference import ReferenceOps
from tiny_models import YARN, random_tokens, row_errors

TOKENS = random_tokens(80)
GROUPS = ("expert_group_count", "expert_group_used_count")
KIMI_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 1.0, "beta_slow": 1.0}


def assert_same_logits(source, model):
    found = source.model(ReferenceOps(source, [TOKENS])).numpy()
    assert row_errors(found, tiny_models.logits(model, TOKENS)).max() < 1e-4


def without(path, output, *endings, more=None):
    def edit(keys, arrays):
        for ending in endings:
            [key] = [key for key in keys if key.endswith(f".{ending}")]
            del keys[key]
        keys.update(more or {})

    return rounded_copy(path, output, edit=edit)


def made(tmp_path, kind, **changes):
    model = tiny_models.build(kind, **changes)
    folder = tiny_models.save(model, tmp_path / "model")
    return model, folder, llama_cpp.convert(folder)


def settings(source):
    """The context does not change the logits, and RoPE is compared by its effect."""
    model = source.model
    used = {k: v for k, v in model.config.used.items() if not re.search("max_|rope_param", k)}
    strength = model.config.used["rope_parameters"].get("mscale_all_dim")
    return used, model.ropes, strength


@pytest.mark.parametrize("kind", ["granitemoe", "deepseek_v32", "glm4_moe", "qwen3_next"])
def test_any_absent_key_is_worked_out_or_named_and_a_config_fills_it(tiny, tmp_path, kind):
    folder = tiny(kind)[1]
    whole = llama_cpp.convert(folder)
    expected, fields = settings(open_source(str(whole))), GGUFReader(whole).fields
    prefix = fields["general.architecture"].contents() + "."
    # Where these are absent the file means something, which the tiny model does not have.
    meaningful = "weights_norm|log_multiplier|scaling.type|_mla|key_length|count_kv|nextn"
    content, path = whole.read_bytes(), tmp_path / "model.gguf"
    for key in (key for key in fields if key.startswith(prefix)):
        spelt = len(key).to_bytes(8, "little") + key.encode()
        path.write_bytes(content.replace(spelt, spelt[:8] + b"_" + spelt[9:], 1))
        if re.search(meaningful, key):
            continue
        try:
            source = open_source(str(path))
            assert settings(source) == expected or key in "".join(source.notes), key
        except InputError as error:
            assert key in str(error)  # noqa: PT017
            if "--config" in str(error):
                assert settings(open_source(str(path), folder))[1:] == expected[1:], key


def test_expert_groups_come_from_the_config_and_are_never_guessed(tiny, tmp_path):
    model, folder = tiny("deepseek_v3")
    path = without(llama_cpp.convert(folder), tmp_path / "old.gguf", *GROUPS)
    assert_same_logits(open_source(str(path), folder), model)
    refusal(path, "deepseek2.expert_group_count", "--config")


def test_deepseek_v3_alone_has_its_eight_groups(tmp_path):
    routing = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    model, _, path = made(tmp_path, "deepseek_v3", moe_intermediate_size=4, **routing)
    source = open_source(str(without(path, tmp_path / "old.gguf", *GROUPS)))
    assert_same_logits(source, model)
    assert any("expert_group_count" in note and "DeepSeek-V3" in note for note in source.notes)


def test_kimi_k2_has_its_own_beta_fast_with_or_without_its_config(tmp_path):
    changes = {"n_group": 1, "topk_group": 1, "rope_parameters": KIMI_YARN}
    model, folder, whole = made(tmp_path, "deepseek_v3", **changes)
    absent = (*GROUPS, "yarn_beta_fast", "yarn_beta_slow")
    assert_same_logits(
        open_source(str(without(whole, tmp_path / "a.gguf", *absent)), folder), model
    )
    kimi = {"tokenizer.ggml.pre": "kimi-k2"}
    source = open_source(str(without(whole, tmp_path / "b.gguf", *absent, more=kimi)))
    assert_same_logits(source, model)
    later = without(whole, tmp_path / "c.gguf", *absent, more=kimi | {"general.name": "Kimi K2.5"})
    assert open_source(str(later)).model.config.used["rope_parameters"]["beta_fast"] == 32


def test_a_config_does_not_overrule_what_the_file_states(tiny, tmp_path):
    folder = tiny("deepseek_v3")[1]
    for key, value, name in (
        ("expert_group_used_count", 3, "topk_group"),
        ("rope.scaling.yarn_beta_fast", 2.0, "beta_fast"),
        ("rope.scaling.yarn_log_multiplier", 0.1, "mscale_all_dim"),
    ):
        more = {f"deepseek2.{key}": value}
        path = without(llama_cpp.convert(folder), tmp_path / "other.gguf", more=more)
        refusal(path, "not the same model", name, config=folder)


def test_a_config_gives_the_scaling_that_a_converter_dropped(tiny, tmp_path):
    model, folder = tiny("qwen3")
    dropped = ("scaling.type", "scaling.factor", "original_context_length", "freq_base")
    path = without(llama_cpp.convert(folder), tmp_path / "ik.gguf", *dropped)
    assert_same_logits(open_source(str(path), folder), model)


def test_attn_factor_is_not_taken_for_attention_factor(tmp_path):
    rope = YARN | {"factor": 4.0, "attn_factor": 0.8782488562869419}
    model, folder, path = made(tmp_path, "qwen3", rope_parameters=rope)
    for config in (None, folder):
        assert_same_logits(open_source(str(path), config), model)


def test_glm_5_2_with_no_indexer_types(tmp_path):
    kinds = ["full" if layer in (0, 1, 2, 6) else "shared" for layer in range(8)]
    sizes = {"num_hidden_layers": 8, "max_position_embeddings": 1048576}
    model, folder, whole = made(tmp_path, "glm_moe_dsa", indexer_types=kinds, **sizes)
    plain = without(whole, tmp_path / "plain.gguf", "indexer.types")

    def repeat(keys, arrays):
        for layer, origin in ((3, 2), (4, 2), (5, 2), (7, 6)):
            for name in [name for name in arrays if name.startswith(f"blk.{origin}.indexer.")]:
                arrays[name.replace(str(origin), str(layer))] = arrays[name]

    repeated = rounded_copy(plain, tmp_path / "unsloth.gguf", edit=repeat)
    for path, config in ((plain, None), (repeated, None), (repeated, folder)):
        assert_same_logits(open_source(str(path), config), model)
    glm_5 = without(repeated, tmp_path / "5.gguf", more={"glm-dsa.context_length": 202752})
    assert open_source(str(glm_5)).model.config.used["indexer_types"] == ["full"] * 8


def test_ik_llama_cpp_writes_kv_b_both_whole_and_split(tiny, tmp_path):
    model, folder = tiny("deepseek_v3")

    def as_ik(keys, arrays):
        for name in ("key", "value"):
            key = f"deepseek2.attention.{name}_length"
            keys[key] = keys.pop(f"{key}_mla")
        keys["deepseek2.attention.head_count_kv"] = 6
        for i, layer in enumerate(model.model.layers):
            arrays[f"blk.{i}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()
            for name in (f"blk.{i}.attn_k_b.weight", f"blk.{i}.attn_v_b.weight"):
                arrays[name] = np.concatenate(arrays[name])

    path = rounded_copy(llama_cpp.convert(folder), tmp_path / "ik.gguf", edit=as_ik)
    assert_same_logits(open_source(str(path)), model)


def test_deepseek_v2s_routing_is_refused_where_no_key_tells_of_it(tiny, tmp_path):
    def as_v2(keys, arrays):
        del keys["deepseek2.expert_gating_func"], arrays["blk.1.exp_probs_b.bias"]

    whole = llama_cpp.convert(tiny("deepseek_v3")[1])
    refusal(rounded_copy(whole, tmp_path / "v2.gguf", edit=as_v2), "expert_gating_func")


def test_an_mtp_layer_with_no_last_norm_takes_the_models(tiny, tmp_path):
    def edit(keys, arrays):
        del keys["glm4moe.nextn_predict_layers"], arrays["blk.2.nextn.shared_head_norm.weight"]

    model, folder = tiny("glm4_moe+mtp")
    source = open_source(
        str(rounded_copy(llama_cpp.convert(folder), tmp_path / "m.gguf", edit=edit))
    )
    found = source.read(source.model.mtp.norm.weights[0])
    assert np.array_equal(found, model.model.norm.weight.detach())


def test_sizes_for_each_layer_and_a_window_as_long_as_the_context(tmp_path):
    keys = {"attention.head_count": [2], "feed_forward_length": [512]}
    keys = {f"llama.{k}": v for k, v in (keys | {"attention.sliding_window": 128}).items()}
    found, usual = (open_source(str(write(tmp_path / "m.gguf", each))) for each in (keys, None))
    assert found.model.config.used == usual.model.config.used
