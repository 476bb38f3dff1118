"""Breaking any special feature of a family must fail the comparison with transformers.

Each fault is made in our model alone. A new family needs a row in CASES.
"""

import functools
from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

import llama_cpp
import tiny_models
from broken_models import (
    TOKENS,
    Ours,
    activation,
    argument,
    argument_of,
    biased_weights,
    biases,
    blocks,
    code,
    field,
    first_embedding_zeroed,
    first_heads_choice,
    function,
    groups_by_their_best,
    head_from_embedding,
    head_untied,
    image_rows,
    indexer_without_rope,
    logits_past_eos,
    long_logits,
    mrope_logits,
    mtp_logits,
    newest_input_only,
    no_sinks,
    norm,
    norm_eps,
    norm_over,
    not_plus_one,
    one_decay_for_each_head,
    operation,
    qk_norms,
    rope,
    rope_setting,
    router,
    setting,
    skipped_norm,
    skipped_norms,
    text_logits,
    tiled_heads,
    unclamped,
    undilated,
    uniform,
    unnormalized_heads,
    unweighted,
    weights,
    window,
    without_overlap,
    zeroed,
)
from ktrt.backends import reference, sequence_algebra
from ktrt.models import FAMILIES
from ktrt.models.blocks import Attention, DeltaNet, Kda, LatentAttention, Moe
from ktrt.models.decoder import Decoder
from ktrt.models.rope import plain_rope
from ktrt.models.vision import Stage
from tiny_models import KINDS, MTP_KINDS, WINDOW_KINDS, YARN, row_errors

BOUND = 1e-4  # As for the float backend in test_families.py.
UNTIED = {"head tied": head_from_embedding}
TIED = {"head not tied": head_untied}
THETA = {"rope_theta ignored": rope_setting(rope_theta=2e4)}
EPS = {"rms_norm_eps ignored": setting(rms_norm_eps=1e-6)}
UNSCALED_ROPE = {"RoPE not stretched": rope_setting(factor=1.0)}
PARTIAL_ROPE = {
    "RoPE over the whole head": rope(lambda old: replace(old, frequencies=old.frequencies * 2)),
    "frequencies of the whole head": rope(
        lambda old: replace(old, frequencies=tuple(each**0.5 for each in old.frequencies))
    ),
}
INTERLEAVED = {"RoPE pairs apart": code("ktrt.models.blocks.attention.interleaved", lambda _: None)}
TOP_K = {
    "one expert fewer": blocks(Moe, router=lambda old: replace(old, top_k=old.top_k - 1)),
    "experts not weighted": operation("experts", unweighted),
}
SOFTMAX = TOP_K | {"sigmoid scoring": router(scoring="sigmoid")}
NORMALIZED = {"weights not normalized": router(normalize=False)}
UNNORMALIZED = {"weights normalized": router(normalize=True)}
SIGMOID = {
    "softmax scoring": router(scoring="softmax"),
    "no router bias": router(bias=None),
    "router bias in the weights": operation("route", biased_weights),
    **TOP_K,
    **NORMALIZED,
}
DENSE_LAYER = {"no dense leading layer": zeroed("layers.0.mlp.down")}
SHARED = {"no shared expert": blocks(Moe, shared=None)}
DEEPSEEK_EXPERTS = {
    "no groups": router(groups=1, kept_groups=1),
    "one more group kept": router(kept_groups=3),
    "groups by their best expert": operation("choose", groups_by_their_best),
    "no routed scale": router(scale=1.0),
    "routed scale on the shared expert": weights("*.shared.down", lambda down: 1.5 * down),
    **SIGMOID,
    **SHARED,
    **DENSE_LAYER,
}
MLA = {
    "no q_a norm": skipped_norm("*.q_a_norm"),
    "no kv_a norm": skipped_norm("*.kv_a_norm"),
    "no k_rope": zeroed("*.k_rope"),
    "RoPE pairs apart": code("ktrt.models.blocks.latent.interleaved", lambda _: lambda rows: rows),
    "scale of nope alone": blocks(
        LatentAttention, latent=lambda old: replace(old, scale=old.scale * (28 / 20) ** 0.5)
    ),
}
MSCALE = {"no mscale": code("ktrt.models.blocks.latent.yarn_softmax_scale", lambda _: 1.0)}
YARN_SCALE = {"no YaRN scale": rope(lambda old: replace(old, scale=1.0))}
YARN_BLEND = {
    "YaRN's frequencies ignored": code("ktrt.models.rope._yarn_factors", lambda *_: 1),
    "YaRN linear": code("ktrt.models.rope._yarn_factors", lambda *_: 1 / YARN["factor"]),
    "trained context ignored": rope_setting(original_max_position_embeddings=1024),
}
INDEXER = {
    "no selection": setting(index_topk=len(TOKENS)),
    "one token more": setting(index_topk=71),
    "no head weights": argument("select_tokens", 2, torch.ones_like),
    "no ReLU": code(torch.Tensor, "relu_", lambda x: x),
    "no indexer norm": skipped_norm("*.indexer.k_norm"),
    "indexer norm not centred": operation("centre", lambda run, x: x),
    "no indexer bias": zeroed("*.indexer.k_bias"),
    "no indexer RoPE": indexer_without_rope,
}
DELTANET = {
    "no convolution": weights("*.taps", newest_input_only),
    "convolution reversed": weights("*.taps", lambda kernel: kernel.reshape(4, -1)[::-1].ravel()),
    "no decay": zeroed("*.decay_rates"),
    "A_log not exponentiated": weights("*.decay_rates", lambda minus_a: np.log(-minus_a)),
    "no dt_bias": zeroed("*.decay_bias"),
    "constant dt": zeroed("*.attention.a"),
    "constant beta": zeroed("*.attention.b"),
    "dt and beta swapped": blocks(DeltaNet, in_proj=lambda old: [*old[:2], old[3], old[2]]),
    "no L2 norm": code(reference, "_unit_heads", unnormalized_heads),
    "queries not scaled": operation("delta_rule", lambda run, *x: run(*x) * 20**0.5),
    "value heads tiled": code(reference, "_unit_heads", tiled_heads),
    "DeltaNet's gate a sigmoid": function("silu", "sigmoid"),
    "no DeltaNet norm": skipped_norm("*.attention.norm"),
    "DeltaNet's norm plus one": weights("*.attention.norm", lambda gain: gain + 1),
}
QWEN3_NEXT = {
    "no output gate": blocks(Attention, in_proj=lambda old: old[:3]),
    "gate and query swapped": blocks(Attention, in_proj=lambda old: [old[3], *old[1:3], old[0]]),
    "no shared gate": blocks(Moe, shared_gate=None),
    **{
        f"{name} not plus one": weights(pattern, lambda gain: gain - 1)
        for name, pattern in {
            "layer norms": "layers.?.[am]*[np]_norm",
            "q and k norms": "*.[qk]_norm",
            "final norm": "norm",
        }.items()
    },
    **DELTANET,
    **qk_norms(None),
    **PARTIAL_ROPE,
    **SOFTMAX,
    **NORMALIZED,
    **SHARED,
}
WINDOW = {
    "no window": window(lambda size: 0),
    "window one wider": window(lambda size: size and size + 1),
    "window one narrower": window(lambda size: size and size - 1),
}
MTP = {
    "hidden state first": operation("concat", lambda run, x, y: run(y, x)),
    "hidden state before the final norm": code(Decoder, "features", lambda _, ops, x: x),
    "first embedding zeroed": operation("concat", first_embedding_zeroed),
    "embedding of the same token": operation("concat", lambda run, x, y: run(x.roll(1, 0), y)),
    "no enorm": skipped_norm("mtp.embedding_norm"),
    "no hnorm": skipped_norm("mtp.features_norm"),
    "no final norm": skipped_norm("mtp.norm"),
    "no attention": zeroed("mtp.attention.o"),
}
MTP_EXPERTS = MTP | {"no routed experts": zeroed("mtp.experts.down")}
MTP_INDEXER = MTP_EXPERTS | {"no indexer bias": zeroed("mtp.*.indexer.k_bias")}
MTP_NORMS_LESS_ONE = not_plus_one("mtp.embedding_norm", "mtp.features_norm")
MTP_QWEN = MTP_EXPERTS | MTP_NORMS_LESS_ONE | not_plus_one("mtp.norm")
MTP_STREAMS = {
    "projections swapped": lambda ours: ours.model.mtp.projections.reverse(),
    "no attention": MTP["no attention"],
    **skipped_norms("mtp.embedding_norm", "mtp.features_norm"),
}
CLAMPS = {"routed experts not clamped": unclamped(True), "other MLPs not clamped": unclamped(False)}
CLAMPED_SWIGLU = {
    "routed experts not clamped": unclamped(True),
    "no alpha": activation(alpha=1.0),
    "up not plus one": activation(offset=0.0),
}
GEMMA4 = {
    "no soft-cap": setting(final_logit_softcapping=None),
    "no layer_scalar": uniform("*.gains"),
    "embedding not scaled": argument("embed", 1, lambda _: 1.0),
    "no per-expert scale": uniform("*.experts.scales"),
    "no router scale": weights("*.router_norm", lambda gain: np.full_like(gain, 72**-0.5)),
    "router not scaled by the width": weights("*.router_norm", lambda gain: gain * 72**0.5),
    "no value norm": skipped_norm(""),
    "scores scaled": blocks(Attention, scale=12**-0.5),
    "RoPE not proportional": code(
        "ktrt.models.gemma4.read_rope", lambda _, dim: plain_rope(1e6, dim // 4)
    ),
    "RoPE over the whole head": code(
        "ktrt.models.gemma4.read_rope", lambda _, dim: plain_rope(1e6, dim)
    ),
    "one theta": code("ktrt.models.gemma4.plain_rope", lambda _, dim: plain_rope(1e6, dim)),
    "SiLU": activation(function="silu"),
    "exact GELU": activation(function="gelu"),
    "no dense MLP": zeroed("*.mlp.down"),
    **skipped_norms("*.attention_out_norm", "*.mlp_norm", "*.mlp_out_norm", "*.dense_out_norm"),
    **skipped_norms("*.experts.norm", "*.experts.out_norm", "*.[qk]_norm"),
    **WINDOW,
    **TIED,
}
NGRAMS = {
    "no n-grams": zeroed("*.ngrams.table"),
    "n-grams cross the EOS": field("embed_ngrams", 0, end_token=TOKENS[0]),
    "multipliers oldest first": argument(
        "embed_ngrams", 0, lambda old: replace(old, multipliers=old.multipliers[::-1])
    ),
    "no dilation": weights("*.ngrams.taps", undilated),
    "no convolution of n-grams": zeroed("*.ngrams.taps"),
    "no signed root": function("signed_sqrt", "tanh"),
    "n-grams not gated": zeroed("*.ngrams.key"),
    **skipped_norms("*.key_norm", "*.query_norm", "*.conv_norm"),
}
QWEN4 = {
    "streams normed together": norm_over("*.hc_*.norm", None),
    "even reading": zeroed("*.hc_*.up"),
    "even writing": zeroed("*.hc_*.inject"),
    "even last mixer": zeroed("mixer.up"),
    "DeltaNet's gate SiLU": setting(output_gate_type="silu"),
    "no selection": setting(indexer_budget=len(TOKENS)),
    "one group more": setting(indexer_budget=72),
    "groups of two": setting(indexer_compress_ratio=2),
    "keys rotated at their group's end": rope(lambda old: replace(old, lag=0)),
    "no ReLU": INDEXER["no ReLU"],
    **skipped_norms("*.indexer.q_norm", "*.indexer.k_norm"),
    **not_plus_one("*.hc_*.norm", "*.indexer.?_norm", "*.ngrams.*_norm"),
    **NGRAMS,
}
MHC = {
    "one Sinkhorn round": setting(hc_sinkhorn_iters=1),
    "mixing not transposed": operation("_sinkhorn", lambda run, *given: run(*given).mT),
    "constant shares": zeroed("*.hc_*.fn"),
    "no hc scale": uniform("*.hc_*.scale"),
    "no hc base": zeroed("*.hc_*.base"),
    "hc_eps ignored": setting(hc_eps=1e-2),
}
DEEPSEEK_V4 = {
    "no sinks": no_sinks("*.sinks"),
    "window one wider": setting(sliding_window=38),
    "no selection": setting(index_topk=len(TOKENS)),
    "one row more": setting(index_topk=18),
    "no head weights": INDEXER["no head weights"],
    "no overlap": argument_of(sequence_algebra, "pooled", without_overlap),
    "no position bias": zeroed("*.attention.compressor.position_bias"),
    "no indexer's position bias": zeroed("*.indexer.compressor.position_bias"),
    "even pooling": zeroed("*.attention.compressor.gate"),
    "rows rotated at their group's end": rope(lambda old: replace(old, lag=0)),
    "no inverse RoPE": operation(
        "rope", lambda run, x, how, dim: x if how.frequencies[0] < 0 else run(x, how, dim)
    ),
    "RoPE at the head's start": rope(lambda old: replace(old, trailing=False)),
    "one theta": code("ktrt.models.deepseek_v4.plain_rope", lambda _, dim: plain_rope(300, dim)),
    "YaRN's scale": rope(lambda old: replace(old, scale=1.2)),
    "YaRN's frequencies ignored": YARN_BLEND["YaRN's frequencies ignored"],
    "queries not normed": norm("", lambda run, x, *how: x if how[2] == 20 else run(x, *how)),
    "no hash routing": router(table=None),
    "sigmoid scoring": router(scoring="sigmoid"),
    "no router bias": router(bias=None),
    "no routed scale": router(scale=1.0),
    "constant last shares": zeroed("hc_head.fn"),
    **skipped_norms("*.q_a_norm", "*.kv_norm", "*.attention.compressor.norm"),
    **skipped_norms("*.indexer.compressor.norm"),
    **CLAMPS,
    **MHC,
}
KDA = {
    "one decay for each head": operation("log_decays", one_decay_for_each_head),
    "constant decay": zeroed("*.f_b"),
    "no dt_bias": zeroed("*.decay_bias"),
    "A_log not exponentiated": DELTANET["A_log not exponentiated"],
    "constant output gate": zeroed("*.g_b"),
    "constant beta": zeroed("*.attention.b"),
    "convolutions swapped": blocks(Kda, taps=lambda old: old[::-1]),
    "no KDA norm": skipped_norm("*.attention.norm"),
}
GLM5_NEXT = {
    "no lower bound": field("log_decays", 3, lower_bound=0.0),
    "another lower bound": setting(linear_lower_bound=-4.0),
    "no selection": setting(index_topk=len(TOKENS)),
    "one pool more": setting(index_topk=72),
    "even pooling": zeroed("*.indexer.gate"),
    "no position bias": zeroed("*.indexer.position_bias"),
    "first stream for the mean": operation("mean_of_streams", lambda _, x, width: x[:, :width]),
    "one decay for each head": KDA["one decay for each head"],
    **CLAMPS,
    **MHC,
}
MINIMAX_M3 = {
    "no selection": setting(index_topk_blocks=6),
    "one block more": setting(index_topk_blocks=5),
    "two local blocks": setting(index_local_blocks=2),
    "one choice for all heads": operation("select_blocks", first_heads_choice),
    "blocks by their mean": code(torch.Tensor, "amax", torch.Tensor.mean),
    "no routed scale": router(scale=1.0),
    "RoPE's frequencies of the whole head": PARTIAL_ROPE["frequencies of the whole head"],
    **skipped_norms("*.indexer.k_norm"),
    **not_plus_one("*.indexer.?_norm", "*.attention.?_norm", "*.mlp_norm", "norm"),
    **CLAMPS,
    **CLAMPED_SWIGLU,
    **SHARED,
}
TOWER = {
    "no patch bias": zeroed("vision.patches_bias"),
    "causal attention": operation(
        "attention", lambda run, q, k, v, kv, scale: run(q, k, v, replace(kv, causal=True), scale)
    ),
    "RoPE along one axis": rope(lambda old: replace(old, axes=())),
    "rows and columns swapped": rope(lambda old: replace(old, axes=old.axes[::-1])),
    "no last norm": skipped_norm("vision.norm"),
    "merged patch by patch": code(
        Stage, "inputs", lambda stage, rows: rows.reshape(len(rows) // stage.merged, -1)
    ),
    "no downsample bias": zeroed("vision.merger.downsample_bias"),
    "merger's norm not centred": operation("centre", lambda run, x: x),
    "no merger norm bias": zeroed("vision.merger.norm_bias"),
    "no GELU": operation("apply", lambda run, x, _: x),
    "GELU by tanh": operation("apply", lambda run, x, _: functional.gelu(x, approximate="tanh")),
    **biases("vision.*.attention", "qkvo"),
    **biases("vision.*.mlp", ("gate", "up", "down")),
    **qk_norms(None),
}

Case = namedtuple("Case", "kind faults changes part gguf", defaults=(None, text_logits, False))
CASES = {
    "granitemoe": Case(
        "granitemoe",
        {
            "no attention_multiplier": setting(attention_multiplier=12**-0.5),
            "no embedding_multiplier": setting(embedding_multiplier=1.0),
            "no residual_multiplier": setting(residual_multiplier=1.0),
            "no logits_scaling": setting(logits_scaling=1.0),
            "logits multiplied": setting(logits_scaling=0.5),
            **SOFTMAX,
            **NORMALIZED,
            **TIED,
        },
    ),
    "llama": Case("llama", {"scale by hidden size": blocks(Attention, scale=48**-0.5)} | UNTIED),
    "llama3": Case(
        "llama3",
        {
            "llama3 linear": rope_setting(rope_type="linear"),
            "low_freq_factor ignored": rope_setting(low_freq_factor=2.0),
            "high_freq_factor ignored": rope_setting(high_freq_factor=2.0),
            **biases("*", "qkvo"),
            **UNSCALED_ROPE,
            **THETA,
        },
    ),
    "llama-linear": Case("llama-linear", UNSCALED_ROPE),
    "mixtral": Case("mixtral", SOFTMAX | NORMALIZED | THETA | UNTIED),
    "qwen3": Case("qwen3", qk_norms(None) | YARN_SCALE | YARN_BLEND | TIED),
    "qwen3_moe": Case("qwen3_moe", qk_norms(None) | SOFTMAX | NORMALIZED),
    "deepseek_v3": Case("deepseek_v3", MLA | MSCALE | YARN_BLEND | DEEPSEEK_EXPERTS),
    "deepseek_v32": Case(
        "deepseek_v32",
        {"indexer's pairs side by side": setting(indexer_rope_interleave=True)}
        | INDEXER
        | MLA
        | MSCALE
        | DEEPSEEK_EXPERTS,
    ),
    "glm_moe_dsa": Case(
        "glm_moe_dsa",
        {
            "indexer's pairs apart": setting(indexer_rope_interleave=False),
            "selection not shared": blocks(LatentAttention, reuses_selection=False),
            "first selection kept": lambda ours: vars(ours.blocks(LatentAttention)[2]).update(
                indexer=None, reuses_selection=True
            ),
            **INDEXER,
            **MLA,
            **DEEPSEEK_EXPERTS,
        },
    ),
    "qwen3_next": Case("qwen3_next", QWEN3_NEXT),
    "qwen3_5_moe": Case("qwen3_5_moe", QWEN3_NEXT),
    "minimax_m2": Case("minimax_m2", qk_norms(16) | PARTIAL_ROPE | SIGMOID),
    "glm4_moe": Case(
        "glm4_moe", biases("*", "qkv") | qk_norms(None) | PARTIAL_ROPE | DEEPSEEK_EXPERTS
    ),
    "glm_ocr": Case(
        "glm_ocr",
        {
            "no M-RoPE": rope(lambda old: replace(old, axes=())),
            "other sections": rope_setting(mrope_section=[3, 3, 2]),
            "no norm after attention": skipped_norm("*.attention_out_norm"),
            "no norm after the MLP": skipped_norm("*.mlp_out_norm"),
            "gate and up swapped": operation(
                "experts", lambda run, x, w, _: run(x, replace(w, gate=w.up, up=w.gate), None)
            ),
            **INTERLEAVED,
        },
        part=mrope_logits,
    ),
    # The released limit of 7 is beyond a tiny model's values.
    "gpt_oss": Case(
        "gpt_oss",
        {
            "no sinks": no_sinks("*.sinks"),
            "all layers slide": window(lambda _: 37),
            "YaRN truncated": rope_setting(truncate=True),
            **biases("*.attention", "qkvo"),
            **biases("*.experts", ("router", "gate", "up", "down")),
            **CLAMPED_SWIGLU,
            **YARN_SCALE,
            **NORMALIZED,
            **WINDOW,
        },
        {"swiglu_limit": 1.5},
    ),
    "gemma4": Case("gemma4", GEMMA4),
    "qwen4_exp": Case("qwen4_exp", QWEN4, part=logits_past_eos),
    "deepseek_v4": Case("deepseek_v4", DEEPSEEK_V4),
    "deepseek_v4 long": Case(
        "deepseek_v4",
        {
            "no long groups": zeroed("layers.2.*.compressor.norm"),
            "no position bias in long groups": zeroed("layers.2.*.position_bias"),
        },
        part=long_logits,
    ),
    "kimi_linear": Case(
        "kimi_linear",
        {
            "a lower bound": field("log_decays", 3, lower_bound=-5.0),
            "no shared part of the keys": zeroed("*.k_rope"),
            "MLA rotates": blocks(LatentAttention, rope=plain_rope(1e4, 8)),
            **KDA,
        },
    ),
    "glm5_next": Case("glm5_next", GLM5_NEXT),
    "minimax_m3": Case("minimax_m3", MINIMAX_M3, {"swiglu_limit": 1.5}),
    "mixtral-window": Case("mixtral-window", WINDOW),
    "qwen3-window": Case("qwen3-window", WINDOW | {"all layers slide": window(lambda _: 70)}),
    "qwen3_moe-window": Case("qwen3_moe-window", WINDOW),
    "deepseek_v3+mtp": Case("deepseek_v3+mtp", MTP_EXPERTS, part=mtp_logits),
    "deepseek_v32+mtp": Case("deepseek_v32+mtp", MTP_INDEXER, part=mtp_logits),
    "glm4_moe+mtp": Case("glm4_moe+mtp", MTP_EXPERTS, part=mtp_logits),
    "qwen3_next+mtp": Case("qwen3_next+mtp", MTP_QWEN, part=mtp_logits),
    "glm_ocr+mtp": Case("glm_ocr+mtp", MTP, part=mtp_logits),
    "qwen4_exp+mtp": Case(
        "qwen4_exp+mtp",
        {"each stream normed alone": norm_over("mtp.features_norm", 72)}
        | {"even last mixer": zeroed("mtp.mixer.up")}
        | MTP_STREAMS
        | MTP_NORMS_LESS_ONE,
        part=mtp_logits,
    ),
    "deepseek_v4+mtp": Case(
        "deepseek_v4+mtp",
        {"streams normed together": norm_over("mtp.features_norm", None)}
        | {"constant last shares": zeroed("mtp.hc_head.fn")}
        | MTP_STREAMS,
        part=mtp_logits,
    ),
    "glm5_next+mtp": Case(
        "glm5_next+mtp",
        {"no position bias": zeroed("mtp.*.position_bias")}
        | skipped_norms("mtp.embedding_norm", "mtp.features_norm", "mtp.norm"),
        part=mtp_logits,
    ),
    "tower": Case("glm_ocr", TOWER, part=image_rows),
    # llama.cpp's converter reorders the rows of these families.
    "granitemoe gguf": Case("granitemoe", INTERLEAVED, gguf=True),
    "llama gguf": Case("llama", INTERLEAVED, gguf=True),
    "mixtral gguf": Case("mixtral", INTERLEAVED, gguf=True),
    "qwen3_5_moe gguf": Case(
        "qwen3_5_moe",
        {
            "value heads left tiled": code(
                "ktrt.models.qwen3_next.DeltaNet", lambda *x: DeltaNet(*x[:2])
            )
        },
        gguf=True,
    ),
    # The usual tiny models have these settings at their defaults, where they change nothing.
    "qwen3 unusual": Case(
        "qwen3",
        {
            "beta_fast ignored": rope_setting(beta_fast=32),
            "beta_slow ignored": rope_setting(beta_slow=1),
            "truncate ignored": rope_setting(truncate=True),
            "attention_factor ignored": rope_setting(attention_factor=None),
            "q and k norms' own eps": norm_eps("*.[qk]_norm", 1e-6),
            **EPS,
        },
        {
            "rms_norm_eps": 0.1,
            "rope_parameters": YARN
            | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.4},
        },
    ),
    "qwen3_moe unusual": Case(
        "qwen3_moe",
        UNNORMALIZED | DENSE_LAYER | biases("*", "qkvo"),
        {"norm_topk_prob": False, "mlp_only_layers": [0], "attention_bias": True},
    ),
    "deepseek_v3 unusual": Case(
        "deepseek_v3",
        {"RoPE pairs side by side": setting(rope_interleave=True)} | UNNORMALIZED,
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
    "deepseek_v32 unusual": Case(
        "deepseek_v32",
        {
            "mscale_all_dim as mscale": rope_setting(mscale=0.5),
            **{
                f"config's eps in {name}": norm_eps(f"*.{name}", 0.1)
                for name in ("q_a_norm", "kv_a_norm", "indexer.k_norm")
            },
            **YARN_SCALE,
            **EPS,
        },
        {"rms_norm_eps": 0.1, "rope_parameters": YARN | {"mscale": 1, "mscale_all_dim": 0.5}},
    ),
    "qwen3_next unusual": Case(
        "qwen3_next",
        {
            "DeltaNet's own eps": blocks(DeltaNet, eps=1e-6),
            **UNNORMALIZED,
            **DENSE_LAYER,
        },
        {"rms_norm_eps": 0.1, "norm_topk_prob": False, "mlp_only_layers": [0]},
    ),
    "gemma4 dense": Case(
        "gemma4",
        skipped_norms("*.mlp_norm") | {"values from keys": zeroed("layers.1.attention.v")},
        {"enable_moe_block": False, "attention_k_eq_v": False, "final_logit_softcapping": None},
    ),
    "qwen4_moe": Case("qwen4_moe", {"no n-grams": NGRAMS["no n-grams"]}),
    "qwen4_exp unusual": Case(
        "qwen4_exp",
        {"no second n-grams": zeroed("layers.1.ngrams.table")} | EPS,
        {"ple_layer_ids": [1, 2], "ngram_size": 4, "ple_embed_dim": 42, "rms_norm_eps": 0.1}
        | {"num_hidden_layers": 3, "layer_types": [*["linear_attention"] * 2, "indexed_attention"]},
        logits_past_eos,
    ),
    "deepseek_v4 unusual": Case(
        "deepseek_v4",
        {"no long groups": zeroed("layers.2.*.compressor.norm")} | EPS,
        {"compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 24}}
        | {"rms_norm_eps": 0.1, "hc_eps": 0.01},
    ),
    "glm5_next unusual": Case(
        "glm5_next",
        {
            "a lower bound": setting(linear_lower_bound=-5.0),
            "selection not shared": blocks(LatentAttention, reuses_selection=False),
            "MLA's own eps": norm_eps("*_a_norm", 1e-6),
        },
        {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", *["indexed_attention"] * 2],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "indexer_types": ["full", "full", "shared"],
            "linear_lower_bound": None,
            "rms_norm_eps": 0.1,
        },
    ),
    "minimax_m3 unusual": Case(
        "minimax_m3", {"one local block": setting(index_local_blocks=1)}, {"index_local_blocks": 2}
    ),
    "tower unusual": Case(
        "glm_ocr",
        {
            "tower's eps ignored": setting("vision_config", rms_norm_eps=1e-5),
            "config's eps in the merger": norm_eps("vision.merger.norm", 0.1),
        },
        {"rms_norm_eps": 0.1, "vision_config": {"rms_norm_eps": 0.05}},
        image_rows,
    ),
}


@pytest.fixture(scope="module")
def oracle(tiny, tmp_path_factory):
    """oracle(name) is the case's checkpoint, what to expect of it, and how to run ours."""

    @functools.cache
    def make(name):
        case = CASES[name]
        if case.changes:
            model = tiny_models.build(case.kind, **case.changes)
            folder = tiny_models.save(model, tmp_path_factory.mktemp("unusual") / case.kind)
        else:
            model, folder = tiny(case.kind)
        with torch.no_grad():
            return llama_cpp.convert(folder) if case.gguf else folder, *case.part(model)

    return make


@pytest.fixture
def worst_error(oracle, monkeypatch, tmp_path_factory):
    def measure(name, fault=lambda ours: None):
        path, expected, run = oracle(name)
        fault(ours := Ours(path, monkeypatch, tmp_path_factory))
        return row_errors(run(ours).numpy(), expected).max()

    return measure


@pytest.mark.parametrize("case", CASES)
def test_the_sound_model_passes(worst_error, case):
    assert worst_error(case) < BOUND


@pytest.mark.parametrize(("case", "fault"), [(c, f) for c in CASES for f in CASES[c].faults])
def test_a_broken_feature_fails(worst_error, case, fault):
    assert worst_error(case, CASES[case].faults[fault]) > BOUND


def test_every_family_has_its_cases():
    assert {*KINDS, *WINDOW_KINDS, *MTP_KINDS} <= CASES.keys()
    assert FAMILIES.keys() - CASES.keys() == {"kimi_k2", "minimax_m3_vl"}
    assert KINDS["minimax_m3"][0] == "minimax_m3_vl"
    assert FAMILIES["kimi_k2"] is FAMILIES["deepseek_v3"]
