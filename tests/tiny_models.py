"""Tiny seeded models, built and saved by transformers."""

import json

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from transformers.models.glm46v.image_processing_pil_glm46v import Glm46VImageProcessorPil

import mtp_layers

# Widths that no tile divides, so that padding is always in play.
COMMON = {
    "vocab_size": 261,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 8.0,
    "original_max_position_embeddings": 128,
}
ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
SIGMOID = ROUTED | {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "scoring_func": "sigmoid",
}
MLA = SIGMOID | {
    "num_key_value_heads": 6,
    "q_lora_rank": 44,
    "kv_lora_rank": 36,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
}
# So many heads that no two scores tie at zero, where torch's choice is arbitrary.
SPARSE = MLA | {"index_n_heads": 32, "index_head_dim": 12, "index_topk": 70}
DELTA = ROUTED | {
    "num_experts": 6,
    "shared_expert_intermediate_size": 52,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 12,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
}
MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [2, 3, 3]}
MROPE |= {"partial_rotary_factor": 1.0}
TOWER = {"depth": 2, "hidden_size": 48, "intermediate_size": 84, "num_heads": 3}
IMAGE_TOKENS = {"<|begin_of_image|>": 257, "<|image|>": 258, "<|end_of_image|>": 259}
# Each frame counts, and there are two: an image has from 2 to 48 tokens.
PIXELS = {"shortest_edge": 28 * 28 * 2 * 2, "longest_edge": 28 * 28 * 2 * 48}
KDA = {"linear_num_heads": 6, "linear_head_dim": 20, "pad_token_id": None}
KDA |= {"mlp_layer_types": ["dense", "sparse"]}
UNROTATED = {k: v for k, v in MLA.items() if k not in ("rope_parameters", "first_k_dense_replace")}
QWEN4 = DELTA | {
    "layer_types": ["linear_attention", "indexed_attention"],
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 12,
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 12,
    "indexer_budget": 68,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "ple_embed_dim": 40,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "make_ngram_vocab_size_divisible_by": 4,
    "split_ngram_parts": 3,
}
KINDS = {
    "granitemoe": (
        "granitemoe",
        {
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "attention_multiplier": 0.4,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
            "tie_word_embeddings": True,
        },
    ),
    "llama": ("llama", {"hidden_size": 192, "head_dim": 64, "num_attention_heads": 4}),
    "llama3": ("llama", {"attention_bias": True, "rope_parameters": LLAMA3_ROPE}),
    "llama-linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3": ("qwen3", {"head_dim": 20, "tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", ROUTED | {"num_experts": 6, "head_dim": 20, "norm_topk_prob": True}),
    "deepseek_v3": ("deepseek_v3", MLA),
    "deepseek_v32": ("deepseek_v32", SPARSE),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        SPARSE
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
        | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    ),
    "qwen3_next": ("qwen3_next", DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA),
    "minimax_m2": (
        "minimax_m2",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 16, "rotary_dim": 8},
    ),
    "glm4_moe": (
        "glm4_moe",
        SIGMOID | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm_ocr": ("glm_ocr", {"head_dim": 16, "rope_parameters": MROPE}),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 37}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "gemma4": (
        "gemma4_text",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 37,
            "head_dim": 12,
            "global_head_dim": 24,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 40,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "qwen4_exp": ("qwen4_exp_text", QWEN4),
    "deepseek_v4": (
        "deepseek_v4",
        {
            "num_hidden_layers": 3,
            "compress_ratios": [0, 4, 128],
            "num_hash_layers": 1,
            "num_key_value_heads": 1,
            "head_dim": 20,
            "qk_rope_head_dim": 8,
            "q_lora_rank": 44,
            "o_groups": 2,
            "o_lora_rank": 20,
            "intermediate_size": 40,
            "n_routed_experts": 6,
            "index_n_heads": 32,
            "index_head_dim": 12,
            "index_topk": 17,
            "sliding_window": 37,
            "swiglu_limit": 1.5,
            "hc_mult": 3,
            "rope_theta": 50.0,
            "compress_rope_theta": 300.0,
            "rope_scaling": {k: v for k, v in YARN.items() if k != "rope_theta"},
        }
        | ROUTED,
    ),
    "kimi_linear": (
        "kimi_linear",
        {k: v for k, v in UNROTATED.items() if k != "n_routed_experts"}
        | KDA
        | {"num_experts": 12, "q_lora_rank": None, "n_group": 1, "topk_group": 1}
        | {"layer_types": ["linear_attention", "full_attention"]},
    ),
    "glm5_next": (
        "glm5_next",
        UNROTATED
        | KDA
        | {"qk_rope_head_dim": 0, "swiglu_limit": 1.5, "hc_mult": 3, "index_kpool": 4}
        | {"index_n_heads": 32, "index_head_dim": 12, "index_topk": 68}
        | {"layer_types": ["linear_attention", "indexed_attention"]},
    ),
    "minimax_m3": (
        "minimax_m3_vl",
        {
            "layer_types": ["full_attention", "indexed_attention"],
            "mlp_layer_types": ["dense", "sparse"],
            "head_dim": 16,
            "rotary_dim": 8,
            "partial_rotary_factor": 0.5,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "intermediate_size": 40,
            "shared_intermediate_size": 52,
            "dense_intermediate_size": 100,
            "index_n_heads": 2,
            "index_head_dim": 12,
            "index_block_size": 16,
            "index_topk_blocks": 4,
        },
    ),
}
# transformers has these only with a vision tower, which is never run.
UNUSED_TOWERS = {
    "glm5_next": TOWER
    | {"depth": 1, "patch_size": 2, "out_hidden_size": 8, "projection_intermediate_size": 8},
    "minimax_m3_vl": {
        "hidden_size": 48,
        "intermediate_size": 8,
        "patch_size": 2,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
}
# The same algebra under another name, which few tests need to run again.
SUBCLASSES = {"qwen4_moe": ("qwen4_moe_text", QWEN4)}
# No page or segment divides a window.
SLIDING = {"use_sliding_window": True}
WINDOW_KINDS = {
    f"{kind}-window": (kind, KINDS[kind][1] | settings)
    for kind, settings in {
        "mixtral": {"sliding_window": 37},
        "qwen3": SLIDING | {"sliding_window": 70, "max_window_layers": 1},
        "qwen3_moe": SLIDING | {"sliding_window": 5},
    }.items()
}
MTP_KINDS = [
    f"{kind}+mtp" for kind in ("deepseek_v3", "deepseek_v32", "glm4_moe", "qwen3_next", "glm_ocr")
]
MTP_KINDS_WITH_STREAMS = [f"{kind}+mtp" for kind in ("qwen4_exp", "deepseek_v4", "glm5_next")]
MTP_KINDS += MTP_KINDS_WITH_STREAMS
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
IMAGE_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type in ['image', 'image_url'] %}<|begin_of_image|><|image|><|end_of_image|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}",
)


# A rounded number is off by step / sqrt(12), with the step set by a peak of about 3 sigma.
INT8_ROUNDING = 3 / 127 / np.sqrt(12)
INT8_PRODUCT = np.sqrt(2) * INT8_ROUNDING  # Weights and inputs both.
INT4_PRODUCT = 2.3 / 8 / np.sqrt(12)  # The peak of 32 is about 2.3 sigma.


def build(kind, **changes):
    """Norms, biases and routers are random too, and attention is sharp, so that a slip shows.

    A kind that ends in +mtp has an MTP layer as its `mtp`, and is otherwise the same.
    """
    family, settings = (KINDS | WINDOW_KINDS | SUBCLASSES)[kind.removesuffix("+mtp")]
    settings = json.loads(json.dumps(COMMON | settings | changes))
    if kind.endswith("+mtp") and not family.startswith("qwen"):  # Qwen's configs do not declare it.
        settings["num_nextn_predict_layers"] = 1
    if family == "glm_ocr":
        tower = TOWER | {"out_hidden_size": settings["hidden_size"]}
        tower |= settings.pop("vision_config", {})
        keys = "image_start_token_id", "image_token_id", "image_end_token_id"
        tokens = dict(zip(keys, IMAGE_TOKENS.values(), strict=True))
        settings = {"text_config": settings, "vision_config": tower, **tokens}
    if family in UNUSED_TOWERS:
        settings = {"text_config": settings, "vision_config": dict(UNUSED_TOWERS[family])}
        settings |= {"projector_hidden_size": 8} if family == "minimax_m3_vl" else {}
    model = _from_config(transformers.AutoConfig.for_model(family, **settings))
    noise = torch.Generator().manual_seed(0)
    _randomize(model, noise)
    if kind.endswith("+mtp"):
        model.mtp = mtp_layers.layer_for(model)
        _randomize(model.mtp, noise)
    return model.eval()


def _from_config(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def _randomize(model, noise):
    biases = [(name, bias) for name, bias in model.named_buffers() if name.endswith("_bias")]
    for name, weight in [*model.named_parameters(), *biases]:
        values = torch.randn(weight.shape, generator=noise)
        if name.endswith(("router.scale", "per_expert_scale", "hc.scale", "hc_scale")):
            values = 1 + 0.3 * values
        elif name.endswith(("_proj_bias", "position_bias", "compress_ape", "sinks")):
            values *= 0.3 if "proj" in name else 1
        elif weight.ndim == 1 or "A_log" in name:
            # A gain starts at one, or at zero where the model adds one. DeltaNet forgets slowly.
            centre = -2 if "A_log" in name else float(weight.data.mean()) if "norm" in name else 0
            values = (0.1 if "e_score" in name else 0.3) * values + centre
        else:
            sharp = "q_proj" in name or "q_b_proj" in name
            inputs = weight[0].numel() if weight.ndim > 3 else weight.shape[-1]
            values *= inputs**-0.5 * (2 if sharp else 1)
        weight.data = values.bfloat16().float()
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):
            order = torch.rand(len(buffer), model.config.num_local_experts, generator=noise)
            buffer.copy_(order.argsort(1)[:, : buffer.shape[1]])
        elif name.endswith("layer_scalar"):
            buffer.fill_(0.75)


def in_whole_groups(kind):
    """The changes that make every matrix's inputs a multiple of 32."""
    sizes = {"hidden_size": 192, "intermediate_size": 160, "moe_intermediate_size": 64}
    sizes |= {"shared_expert_intermediate_size": 96, "q_lora_rank": 64, "kv_lora_rank": 32}
    sizes |= {"head_dim": 16, "v_head_dim": 16, "linear_value_head_dim": 16}
    known = COMMON | KINDS[kind.removesuffix("+mtp")][1]
    return {key: size for key, size in sizes.items() if key in known}


def save(model, folder, dtype=torch.bfloat16, **options):
    copy = _from_config(model.config)
    copy.load_state_dict({k: v for k, v in model.state_dict().items() if not k.startswith("mtp.")})
    copy.to(dtype).save_pretrained(folder, **options)
    if hasattr(model, "mtp"):
        added = {name: each.to(dtype, copy=True) for name, each in mtp_layers.stored(model).items()}
        edit_tensors(folder, lambda tensors: tensors.update(added))
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if sees := model.config.model_type == "glm_ocr":
        tokenizer.add_special_tokens(["<end>", *IMAGE_TOKENS])
        image_processor().save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<end>",
        pad_token="<end>",
        unk_token="<end>",
        chat_template=IMAGE_TEMPLATE if sees else TEMPLATE,
    ).save_pretrained(folder)
    return folder


def image_processor():
    """Called on PIL images with return_tensors="pt", it gives the `images` of `logits`."""
    return Glm46VImageProcessorPil(size=PIXELS)


def logits(model, tokens, **images):
    """`images` are `pixel_values` and `image_grid_thw`, for the runs of the image token."""
    tokens = torch.tensor([tokens])
    if images:
        images["mm_token_type_ids"] = (tokens == model.config.image_token_id).int()
    with torch.inference_mode():
        return model(tokens, **images).logits[0].numpy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(COMMON["vocab_size"], size=count).tolist()


def row_errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_tensors(folder, change):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
