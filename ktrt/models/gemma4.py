"""Gemma 4: window layers and wider full ones, a dense MLP beside any experts, and many norms."""

from dataclasses import replace
from typing import Any

from ktrt.models.blocks import Attention, Block, Mlp, Moe, Norm, softmax_router
from ktrt.models.blocks.attention import KvHeads
from ktrt.models.config import MAX_CONTEXT, Config
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.gguf_keys import GgufKeys
from ktrt.models.layer import Layer, Sublayer
from ktrt.models.names import Names
from ktrt.models.rope import plain_rope, read_rope
from ktrt.models.window import SLIDING, short_window
from ktrt.ops import Activation, Ops, Stored, Value, Weight

_KINDS = ["full_attention", SLIDING]
_GELU = Activation("gelu_tanh")


def _layer_kinds(config: Config) -> list[str]:
    kinds = config.per_layer("layer_types", _KINDS, lambda i: _KINDS[bool((i + 1) % 6)])
    kinds[-1] = _KINDS[0]  # As transformers and llama.cpp's converter make it.
    return kinds


class _Branches(Block):
    """The dense MLP, the router and the experts each norm the residual for themselves."""

    def __init__(self, config: Config, names: Names, dense_norm: Norm, dense: Mlp) -> None:
        own = replace(names, pack=f"{names.pack}experts.")

        def norm(name: str, place: str, branch: int) -> Norm:
            stored = f"{place}_feedforward_layernorm_{branch}"
            return Norm(config, own, name, stored, [f"{place}_ffw_norm_{branch}"])

        def unscaled(name: str) -> Stored:
            return Stored(name, adjust=lambda gains: gains * hidden**-0.5)

        router = softmax_router(config, own, True, "router.proj.weight")
        (count, hidden), width = router.weight.shape, config.size("moe_intermediate_size")
        in_gguf = ["ffn_down_exps.scale"]
        scales = own.weight("scales", (count,), "vector", "router.per_expert_scale", gguf=in_gguf)
        self.router = replace(router, expert_scales=scales)
        self._moe = Moe(config, own, width, self.router, activation=_GELU)
        way, in_file = unscaled("router.scale"), unscaled("ffn_gate_inp.scale")
        self._gains = own.weight("router_norm", (hidden,), "vector", way, gguf=[in_file])
        self._dense, self.routed = dense, self._moe.routed
        self._norms = [dense_norm, norm("dense_out_norm", "post", 1)]
        self._norms += [norm("norm", "pre", 2), norm("out_norm", "post", 2)]
        blocks = self._moe, dense, *self._norms
        self.weights = [self._gains, *(weight for block in blocks for weight in block.weights)]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        dense_in, dense_out, routed_in, routed_out = self._norms
        for_dense, for_experts = dense_in(ops, x), routed_in(ops, x)
        routing = ops.route(ops.rms_norm(x, self._gains, dense_in.eps), self._moe.router)
        join = ops.start_experts(for_experts, self._moe.gated, routing)
        return ops.add(dense_out(ops, self._dense(ops, for_dense)), routed_out(ops, join()), 1.0)


def _attention(config: Config, names: Names, slides: bool) -> Attention:
    own_values = slides or not config.flag("attention_k_eq_v", False)
    count = config.size("num_key_value_heads")
    if slides:
        dim = config.size("head_dim", limit=4096)
        heads = KvHeads(count, dim, plain_rope(config.number("rope_local_base_freq"), dim // 2 * 2))
    else:
        dim = config.size("global_head_dim", limit=4096)
        count = config.size("num_global_key_value_heads", count)
        heads = KvHeads(count, dim, read_rope(config, dim), own_values)
    window = short_window(config) * slides
    return Attention(config, names, 1.0, "head", window=window, unit_values=True, own=heads)


def _layer_scalar(names: Names, hidden: int) -> Weight:
    spellings = "layer_scalar", "layer_output_scale.weight"
    way, in_gguf = (Stored(each, (1,), lambda one: one.repeat(hidden)) for each in spellings)
    return names.weight("gains", (hidden,), "vector", way, gguf=[in_gguf])


def build(config: Config) -> Decoder:
    hidden, routed = config.size("hidden_size"), config.flag("enable_moe_block", False)
    slides = [kind == SLIDING for kind in _layer_kinds(config)]

    def layer(names: Names, index: int) -> Layer:
        def norm(name: str, stored: str, gguf: str) -> Norm:
            return Norm(config, names, name, f"{stored}_layernorm", [f"{gguf}_norm"])

        attention = _attention(config, names.within("attention", "self_attn"), slides[index])
        before = norm("attention_norm", "input", "attn")
        after = norm("attention_out_norm", "post_attention", "post_attention")
        first = Sublayer(names.pack, "attention", before, attention, post_norm=after)

        own, width = names.within("mlp", "mlp"), config.size("intermediate_size")
        dense = Mlp(config, own, width, "dense" if routed else "expert", activation=_GELU)
        before = norm("mlp_norm", "pre_feedforward", "ffn")
        after = norm("mlp_out_norm", "post_feedforward", "post_ffw")
        gains = _layer_scalar(names, hidden)
        second = Sublayer(names.pack, "experts", before, dense, post_norm=after, gains=gains)
        if routed:
            second = replace(second, norm=None, block=_Branches(config, names, before, dense))
        return Layer(first, second)

    cap = config.number("final_logit_softcapping", 0, allow_zero=True)
    return Decoder(config, layer, hidden**0.5, logit_cap=cap)


def respell(config: Config) -> dict[str, Any]:
    settings = config.renamed(num_experts_per_tok="top_k_experts") | {"per_layer_config": None}
    if config.given.get("use_bidirectional_attention") == "vision":  # Text is causal all the same.
        settings["use_bidirectional_attention"] = False
    if not config.flag("attention_k_eq_v", False):
        settings["num_global_key_value_heads"] = None
    ropes = config.section("rope_parameters")
    if not ropes.given:
        settings["rope_parameters"] = _FULL_ROPE
    elif ropes.has(_KINDS[0]):
        local = ropes.section(SLIDING)
        local.require("rope_type", "default")
        settings["rope_parameters"] = ropes.section(_KINDS[0]).given
        settings["rope_local_base_freq"] = local.number("rope_theta")
    return settings | _full_layers(config) if config.has("per_layer_config") else settings


def _full_layers(config: Config) -> dict[str, Any]:
    """transformers saves the sizes of the full layers' heads once for each of them."""
    kinds, saved = _layer_kinds(config), config.section("per_layer_config").given
    given = {key.lstrip("0") or "0": own for key, own in saved.items()}
    layers = [given.get(str(index), {}) for index in range(len(kinds))]
    full = layers[-1]
    alike = layers == [{} if kind == SLIDING else full for kind in kinds]
    if not alike or not isinstance(full, dict) or full.keys() - {"head_dim", "num_key_value_heads"}:
        raise config.error(
            "per_layer_config may only give all full layers one size and number of heads"
        )
    dim = full.get("head_dim", config.size("head_dim"))
    return {"global_head_dim": dim, "num_global_key_value_heads": full.get("num_key_value_heads")}


def from_gguf(keys: GgufKeys) -> dict[str, Any]:
    slides = keys.layer_flags("attention.sliding_window_pattern")
    heads = keys.layer_counts("attention.head_count_kv")
    own_values = keys.layers_with("attn_v.weight")[-1] or keys.layers_with("attn_qkv.weight")[-1]
    dim = keys.size("attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        keys.choice(key, dim)
    return {
        "layer_types": [_KINDS[each] for each in slides],
        "sliding_window": keys.size("attention.sliding_window", limit=MAX_CONTEXT),
        "head_dim": dim,
        "global_head_dim": keys.size("attention.key_length"),
        "num_key_value_heads": heads[slides.index(True) if any(slides) else -1],
        "num_global_key_value_heads": heads[-1],
        "attention_k_eq_v": not own_values,
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10000.0),
        "enable_moe_block": bool(keys.width("ffn_gate_inp.weight")),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0, allow_zero=True),
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input"),
    }


_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "rope_local_base_freq": 10000.0,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
_FIXED = {
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attn_logit_softcapping": None,
}
FAMILY = Family(
    build,
    "gemma4",
    from_gguf,
    defaults=_DEFAULTS,
    fixed=_FIXED,
    respell=respell,
    has_window=True,
    partial_rope=True,
)
