"""How each family's published checkpoints spell what a pack keeps in one spelling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ktformats.errors import InputError
from ktrt.models.decoder import Decoder
from ktrt.models.mtp import HAS_MTP
from ktrt.models.spellings import CONTEXT

Settings = dict[str, Any]


def _as_kept(config: Settings, model: Decoder) -> Settings:
    return {}


def _qwen(config: Settings, model: Decoder) -> Settings:
    dense = [index for index, layer in enumerate(model.layers) if not layer.routed]
    own = {"num_experts": config.pop("num_local_experts", 0), "mlp_only_layers": dense}
    width = config.get("intermediate_size", config.get("moe_intermediate_size"))
    return own | {"decoder_sparse_step": 1, "intermediate_size": width}


def _deepseek(config: Settings, model: Decoder) -> Settings:
    routed = [layer.routed is not None for layer in model.layers]
    if routed != sorted(routed):
        raise InputError(
            "This model has a dense layer after a routed one, which vLLM's and SGLang's config "
            "cannot express. Serve the pack with ktrt."
        )
    return {
        "n_routed_experts": config.pop("num_local_experts", None),
        "first_k_dense_replace": routed.count(False),
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "num_nextn_predict_layers": 0,
    }


def _latent(config: Settings, model: Decoder) -> Settings:
    own = {"q_lora_rank": config["q_lora_rank"] or None, "attention_bias": False}
    own["num_key_value_heads"] = config["num_attention_heads"]
    if "shared" in config.get("indexer_types", ()):
        own["index_topk_pattern"] = "".join(kind[0].upper() for kind in config["indexer_types"])
    return _deepseek(config, model) | own


def _minimax(config: Settings, model: Decoder) -> Settings:
    return {
        "rotary_dim": 2 * len(model.ropes[0].frequencies),
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "num_mtp_modules": 0,
    }


@dataclass(frozen=True)
class Spelling:
    architecture: str
    settings: Callable[[Settings, Decoder], Settings] = _as_kept  # It takes out what it renames.
    names: str = ""  # Finds the family's own among a weight's names, where that is not the first.
    model_type: str | None = None


_MIXTRAL_NAMES = r"\.w[123]\."
SPELLINGS = {
    "deepseek_v3": Spelling("DeepseekV3ForCausalLM", _latent),
    "deepseek_v32": Spelling("DeepseekV32ForCausalLM", _latent),
    "glm4_moe": Spelling("Glm4MoeForCausalLM", _deepseek),
    "glm_moe_dsa": Spelling("GlmMoeDsaForCausalLM", _latent),
    "granitemoe": Spelling("GraniteMoeForCausalLM", names=_MIXTRAL_NAMES),
    # Its own type would need Moonshot's code, which is DeepSeek's.
    "kimi_k2": Spelling("DeepseekV3ForCausalLM", _latent, model_type="deepseek_v3"),
    "llama": Spelling("LlamaForCausalLM"),
    "minimax_m2": Spelling("MiniMaxM2ForCausalLM", _minimax, rf"{_MIXTRAL_NAMES}|moe\.e_score"),
    "mixtral": Spelling("MixtralForCausalLM", names=_MIXTRAL_NAMES),
    "qwen3": Spelling("Qwen3ForCausalLM"),
    "qwen3_5_moe": Spelling("Qwen3_5MoeForCausalLM", _qwen, model_type="qwen3_5_moe_text"),
    "qwen3_moe": Spelling("Qwen3MoeForCausalLM", _qwen),
    "qwen3_next": Spelling("Qwen3NextForCausalLM", _qwen, r"in_proj_(qkvz|ba)\."),
}


def model_config(family: str, model: Decoder) -> Settings:
    spelling, config = SPELLINGS[family], dict(model.config.used)
    config.pop(HAS_MTP, None)
    rope = _rope(config.pop("rope_parameters", {}))
    # vLLM multiplies the length by a linear factor. Its newer versions do not by YaRN's.
    context = config.pop(CONTEXT)
    if rope.get("rope_scaling", {}).get("type") != "linear":
        config["max_position_embeddings"] = context
    own = spelling.settings(config, model)
    names = {"architectures": [spelling.architecture], "model_type": spelling.model_type or family}
    return names | config | rope | own | {"torch_dtype": "bfloat16"}


def generation_config(kept: Settings) -> Settings:
    if kept.get("temperature") == 0:  # transformers refuses the settings of sampling without it.
        drawing = ("temperature", "top_k", "top_p", "min_p", "typical_p")
        greedy = {key: value for key, value in kept.items() if key not in drawing}
        return greedy | {"do_sample": False}
    return kept | ({"do_sample": True} if kept.keys() - {"eos_token_id"} else {})


def _rope(kept: Settings) -> Settings:
    """Spells it as before transformers 5, which every version reads."""
    if not kept:
        return {}
    if kept["rope_type"] == "factors":
        raise InputError(
            "This pack's RoPE is a GGUF's table of factors, which config.json cannot express. "
            "Convert the GGUF again with --config and the original model."
        )
    outer = {key: kept[key] for key in ("rope_theta", "partial_rotary_factor")}
    # An mscale of zero means that none was given.
    scaling = {k: v for k, v in kept.items() if k not in outer and (v or "mscale" not in k)}
    if kept["rope_type"] == "default":
        return outer
    return outer | {"rope_scaling": scaling | {"type": kept["rope_type"]}}
