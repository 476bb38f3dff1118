"""gpt-oss: sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from ktrt.models.blocks import Attention, Moe, softmax_router
from ktrt.models.config import MAX_CONTEXT, Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys, Omitted
from ktrt.models.layer import Layer, transformer_layer
from ktrt.models.names import Names
from ktrt.models.window import layer_windows
from ktrt.ops import Activation, Pick, Stored, Weight

CLAMPED = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
OMITTED_CLAMP = {key: Omitted(key, value) for key, value in CLAMPED.items()}  # No GGUF has them.


def activation(config: Config) -> Activation:
    return Activation("silu", config.number("swiglu_limit"), config.number("swiglu_alpha"), 1.0)


def _alternate(name: str) -> Pick:
    return lambda places: places[..., int(name == "up") :: 2]


def _stored(name: str, shape: tuple[int, ...]) -> list[Stored]:
    """MXFP4 blocks are output-major, and floats input-major. Gate and up alternate in both."""
    count, outputs, inputs = shape
    tensor, pick = ("down_proj", None) if name == "down" else ("gate_up_proj", _alternate(name))
    outputs *= 2 if pick else 1
    return [
        Stored(f"experts.{tensor}.weight", (count, outputs, inputs), pick),
        Stored(f"experts.{tensor}", (count, inputs, outputs), columns=pick, transposed=True),
    ]


def _experts(config: Config, names: Names) -> Moe:
    router = softmax_router(config, names, True, "router.weight")
    width, clamped = config.size("intermediate_size"), activation(config)
    count, hidden = router.weight.shape

    def bias(name: str, outputs: int) -> Weight:
        stored = Stored("experts.gate_up_proj_bias", (count, 2 * outputs), _alternate(name))
        if name == "down":
            stored = Stored("experts.down_proj_bias", (count, outputs))
        in_gguf = Stored(f"ffn_{name}_exps.bias", (count, outputs))
        return names.weight(f"{name}_bias", (count * outputs,), "vector", stored, gguf=[in_gguf])

    own = names.weight("router_bias", (count,), "vector", "router.bias", gguf=["ffn_gate_inp.bias"])
    biases = bias("gate", width), bias("up", width), bias("down", hidden)
    router = replace(router, logit_bias=own)
    return Moe(config, names, width, router, activation=clamped, stored=_stored, biases=biases)


def build(config: Config) -> Decoder:
    windows = layer_windows(config, slides=lambda index: index % 2 == 0)

    def layer(names: Names, index: int) -> Layer:
        own = names.within("attention", "self_attn")
        attention = Attention(config, own, window=windows[index], sinks=True)
        experts = _experts(config, names.within("experts", "mlp"))
        return transformer_layer(config, names, attention, experts)

    return Decoder(config, layer)


def respell(config: Config) -> dict[str, Any]:
    """With no RoPE given, transformers takes the published one."""
    given = any(config.has(key) for key in ("rope_parameters", "rope_scaling"))
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    return {} if given else {"rope_parameters": yarn | {"truncate": False}}


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    keys.choice("expert_gating_func", 0, 3)  # Not set, or the softmax of the chosen.
    settings: dict[str, Any] = dict(OMITTED_CLAMP)
    key = "rope.scaling.yarn_truncate"
    if keys.given.get("rope.scaling.type") == "yarn" and not keys.has(key):
        settings["rope_parameters"] = {"truncate": Omitted(key, False)}
    return settings | {"sliding_window": keys.size("attention.sliding_window", 128, MAX_CONTEXT)}


_DEFAULTS = CLAMPED | {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
}
FAMILY = Family(build, "gpt-oss", from_gguf, defaults=_DEFAULTS, respell=respell, has_window=True)
