"""Qwen's per-layer embedding (PLE): rows for the latest n-grams, gated into each stream."""

import itertools
import math

import numpy as np

from ktrt.models.blocks.parts import Block, Norm
from ktrt.models.config import Config
from ktrt.models.names import Names
from ktrt.ops import ConvolutionState, Ngrams, Ops, Stored, Value

# Checkpoints store these, and the layers' lists stand end to end.
MULTIPLIERS, SIZES, OFFSETS = "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets"
_MAX_ROWS = 1 << 30
_GOLDEN, _LAYER_PRIME = 0x9E3779B97F4A7C15, 10007


class NgramEmbedding(Block):
    """`index` counts the layers that have one, of which there are `count`."""

    on_host = True  # Its table stays on the disk.

    def __init__(self, config: Config, names: Names, index: int, count: int) -> None:
        self._width, self.streams = config.size("hidden_size"), config.size("hc_count")
        length = config.size("ngram_size", limit=8, least=2)
        heads = (length - 1) * config.size("heads_per_ngram", limit=64)
        inputs, wide = config.size("ple_embed_dim", self._width), self.streams * self._width
        if inputs % heads:
            raise config.error(f"the {heads} heads of the n-grams must divide ple_embed_dim")
        multipliers, sizes = _hashing(config, length, heads, index, count)
        unit = config.size("make_ngram_vocab_size_divisible_by", limit=_MAX_ROWS)
        rows = config.size("ngram_table_rows", 0, _MAX_ROWS, 0) or -(-sum(sizes) // unit) * unit
        if not sum(sizes) <= rows <= _MAX_ROWS:
            raise config.error(f"the n-grams need {sum(sizes):,} rows, and the table has {rows:,}")
        table = Names(names.pack, names.checkpoint, "").plain(
            "table",
            (rows, inputs // heads),
            "table",
            "per_layer_token_embd",
            "ple_embedding.ngram_embedding",
        )
        end = config.size("ngram_end_token_id", limit=config.size("vocab_size") - 1, least=0)
        history = ConvolutionState(names.pack + "tokens", 1, length)
        self._ngrams = Ngrams(table, multipliers, sizes, end, history)
        self._in_proj = [
            names.plain(name, (outputs, inputs), "dense", f"ple_{name}", f"{name}_proj")
            for name, outputs in (("key", wide), ("value", self._width))
        ]
        self._norms = [
            Norm(config, names, f"{n}_norm", f"norm_{n}", [f"ple_norm_{n}"], runs=self.streams)
            for n in ("key", "query", "conv")
        ]
        size = config.size("ple_conv_kernel_size", limit=8, least=2)
        span = (size - 1) * length + 1

        def dilated(taps: np.ndarray) -> np.ndarray:
            spread = np.zeros((span, wide), taps.dtype)
            spread[::length] = taps.reshape(wide, size).T
            return spread

        stored = Stored("conv1d.weight", (wide, 1, size), dilated)
        in_gguf = Stored("ple_conv1d.weight", (wide, size), dilated)
        self._taps = names.weight("taps", (span * wide,), "vector", stored, gguf=[in_gguf])
        self._recent = ConvolutionState(names.pack + "recent", wide, span)
        self.weights = [table, *self._in_proj, self._taps, *(n.weights[0] for n in self._norms)]
        self.states = [history, self._recent]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        key, value = ops.linear(ops.embed_ngrams(self._ngrams), *self._in_proj)
        of_key, of_query, of_value = self._norms
        match = ops.dot_streams(of_key(ops, key), of_query(ops, x), self.streams)
        gates = ops.apply(ops.apply(ops.scale(match, self._width**-0.5), "signed_sqrt"), "sigmoid")
        gated = ops.mix_streams([value], gates, self._width)
        return ops.add(gated, ops.conv_silu(of_value(ops, gated), self._taps, self._recent), 1.0)


def _hashing(
    config: Config, length: int, heads: int, index: int, count: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Gives one layer's multipliers and sizes: those stored, or else those of the config's seed."""
    aside, bound = config.aside(), (2**63 - 1) // config.size("vocab_size")
    seed = aside.size("seed", least=0, limit=2**63)
    multipliers = aside.indices(MULTIPLIERS) or [
        2 * (_splitmix64(seed + _LAYER_PRIME * layer + _GOLDEN * (1 + age)) % (bound // 2)) + 1
        for layer in range(count)
        for age in range(length)
    ]
    least = aside.size("ngram_vocab_size_base", limit=_MAX_ROWS)
    primes = filter(_is_prime, itertools.count(least))
    sizes = aside.indices(SIZES) or list(itertools.islice(primes, count * heads))
    if len(multipliers) != count * length or max(multipliers) > bound:
        raise config.error(f"{MULTIPLIERS} must be {count * length} numbers up to {bound:,}")
    if len(sizes) != count * heads or not all(sizes):
        raise config.error(f"{SIZES} must be {count * heads} positive numbers")
    config.used |= {MULTIPLIERS: multipliers, SIZES: sizes}
    own, offsets = slice(index * heads, (index + 1) * heads), aside.indices(OFFSETS)
    if offsets and offsets[own] != [0, *itertools.accumulate(sizes[own][:-1])]:
        raise config.error(f"{OFFSETS} must be the running sum of {SIZES}")
    return tuple(multipliers[index * length :][:length]), tuple(sizes[own])


def _splitmix64(state: int) -> int:
    value = (state + _GOLDEN) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        value = (value ^ value >> shift) * factor % 2**64
    return value ^ value >> 31


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % each for each in range(2, math.isqrt(number) + 1))
