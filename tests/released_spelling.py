"""Checkpoints as vendors spell them, for the families where transformers saves them otherwise."""

import json
import os
import re
import shutil

import safetensors.torch
import transformers

_RENAMES = {
    "deepseek_v4": {
        r"^model\.": "",
        "^embed_tokens": "embed",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    },
    "kimi_linear": {r"block_sparse_moe(?=\.\w+_proj)": "mlp"},
}


def copy(folder, output):
    """`folder` may be in either spelling. Files that need no change are linked."""
    shutil.copytree(folder.absolute(), output, copy_function=os.symlink)
    config = json.loads((folder / "config.json").read_text())
    family = next((name for name in _SETTINGS if config["model_type"].startswith(name)), None)
    if family is None:
        return output
    settings = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    config.get("text_config", config).update(_SETTINGS[family](settings))
    config["architectures"] = [name.replace("M3VL", "M3Sparse") for name in config["architectures"]]
    (output / "config.json").unlink()
    (output / "config.json").write_text(json.dumps(config))
    if family in _RENAMES:
        path = output / "model.safetensors"
        tensors = safetensors.torch.load(path.read_bytes())
        for old, new in _RENAMES[family].items():
            tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
        path.unlink()
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return output


def _deepseek_v4(settings):
    rope = settings.rope_parameters["compress"]
    scaling = {k: v for k, v in rope.items() if k not in ("rope_theta", "partial_rotary_factor")}
    return {
        "compress_ratios": [settings.compress_rates.get(kind, 0) for kind in settings.layer_types],
        "num_hash_layers": settings.mlp_layer_types.count("hash_moe"),
        "qk_rope_head_dim": settings.qk_rope_head_dim,
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }


def _kda(settings, first):
    linear = [kind == "linear_attention" for kind in settings.layer_types]
    return {
        "num_heads": settings.linear_num_heads,
        "head_dim": settings.linear_head_dim,
        "short_conv_kernel_size": settings.linear_conv_kernel_dim,
        "kda_layers": [i for i, each in enumerate(linear, first) if each],
        "full_attn_layers": [i for i, each in enumerate(linear, first) if not each],
    }


def _kimi_linear(settings):
    return {
        "linear_attn_config": _kda(settings, first=1),
        "first_k_dense_replace": settings.mlp_layer_types.count("dense"),
        "moe_router_activation_func": "sigmoid",
    }


def _glm5_next(settings):
    bound = {"gate_lower_bound": settings.linear_lower_bound}
    return {
        "linear_attn_config": _kda(settings, first=0) | bound,
        "first_k_dense_replace": settings.mlp_layer_types.count("dense"),
        "mla_use_nope": True,
        "scoring_func": "sigmoid",
    }


def _minimax_m3(settings):
    return {
        "sparse_attention_config": {
            "sparse_num_index_heads": settings.index_n_heads,
            "sparse_index_dim": settings.index_head_dim,
            "sparse_topk_blocks": settings.index_topk_blocks,
            "sparse_block_size": settings.index_block_size,
            "sparse_local_block": settings.index_local_blocks,
            "sparse_attention_freq": [int(k != "full_attention") for k in settings.layer_types],
        },
        "moe_layer_freq": [int(kind != "dense") for kind in settings.mlp_layer_types],
        "n_shared_experts": 1,
        "scoring_func": "sigmoid",
    }


_SETTINGS = {
    "deepseek_v4": _deepseek_v4,
    "kimi_linear": _kimi_linear,
    "glm5_next": _glm5_next,
    "minimax_m2": lambda _: {"scoring_func": "sigmoid"},
    "minimax_m3": _minimax_m3,
}
