"""The float backend: torch, in float32, on whole sequences, reading weights as it needs them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ktrt.backends import sequence_algebra as algebra
from ktrt.backends.torch_ops import TorchOps, activate
from ktrt.ops import (
    SCORED_POSITIONS,
    Blocks,
    ConvolutionState,
    DeltaState,
    Gated,
    KvState,
    Latent,
    Ngrams,
    Pooled,
    PoolState,
    Rope,
    Routing,
    RowState,
    Weight,
)

_LATENT_HEADS = 8  # At a time.

# torch sends float32 products to MKL, which on AMD CPUs runs at under half of oneDNN's rate.
_onednn_linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None)


class FloatWeights(Protocol):
    def read(self, weight: Weight, expert: int = 0, rows: slice = ...) -> np.ndarray:
        """Gives a float32 vector, or some rows of one matrix."""


def pad_rows(x: Tensor) -> Tensor:
    """Adds rows of zeros, up to one of eight sizes between each two powers of two.

    oneDNN compiles and keeps a kernel for every shape, and experts would give it thousands.
    """
    unit = max(16, 1 << max(0, len(x).bit_length() - 4))
    return functional.pad(x, (0, 0, 0, -len(x) % unit)) if len(x) % unit else x.contiguous()


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiplies x by the matrix, transposed."""
    if _onednn_linear is None:
        return functional.linear(x, matrix)
    return _onednn_linear(pad_rows(x), matrix.contiguous(), None, "none", [], "")[: len(x)]


class ReferenceOps(TorchOps):
    spread: Callable[..., Iterator[Any]] = map  # May be a `map` that uses threads.
    index_scores: Tensor | None = None  # The latest indexer's first ones, for checks.

    def __init__(
        self,
        weights: FloatWeights,
        sequences: Sequence[Sequence[int]],
        coordinates: np.ndarray | None = None,
        embedded: Tensor | None = None,
        previous_hidden: Tensor | None = None,
    ) -> None:
        """The last three are as in a `Span`, for all of the sequences together."""
        self._embedded, self._previous_hidden = embedded, previous_hidden
        self._weights = weights
        self._lengths = [len(sequence) for sequence in sequences]
        self._tokens = torch.tensor([token for sequence in sequences for token in sequence])
        self._positions = torch.tensor([at for length in self._lengths for at in range(length)])
        self._coordinates = None if coordinates is None else torch.from_numpy(coordinates)

    def read(self, weight: Weight, expert: int = 0, rows: slice = slice(None)) -> Tensor:
        return torch.from_numpy(self._weights.read(weight, expert, rows))

    def embed(self, table: Weight, scale: float) -> Tensor:
        out = torch.empty(len(self._tokens), table.shape[1])

        def fill(rows: slice) -> None:
            inside = (self._tokens >= rows.start) & (self._tokens < rows.stop)
            if inside.any():
                out[inside] = self.read(table, 0, rows)[self._tokens[inside] - rows.start]

        deque(self.spread(fill, table.row_blocks()), 0)
        if self._embedded is not None:
            out[self._tokens < 0] = self._embedded
        return out.mul_(scale)

    def embed_ngrams(self, ngrams: Ngrams) -> Tensor:
        own = (algebra.ngram_rows(tokens, ngrams) for tokens in self._tokens.split(self._lengths))
        rows, places = torch.cat(list(own)).unique(return_inverse=True)
        return self.look_up(ngrams.table, rows.tolist())[places].flatten(1)

    def look_up(self, table: Weight, rows: Sequence[int]) -> Tensor:
        return torch.from_numpy(self._rows_of(table, rows))

    def token_ids(self) -> Tensor:
        return self._tokens

    def previous_hidden(self, width: int) -> Tensor:
        assert self._previous_hidden is not None
        return self._previous_hidden

    def vector(self, weight: Weight) -> Tensor:
        return self.read(weight)

    def linear(self, x: Tensor, *weights: Weight) -> list[Tensor]:
        return [self.multiply(x, weight, 0) for weight in weights]

    def rope(self, x: Tensor, rope: Rope, head_dim: int) -> Tensor:
        half = len(rope.frequencies)
        positions = self._positions[:, None] - rope.lag
        if rope.axes and self._coordinates is not None:
            positions = self._coordinates[:, list(rope.axes)]
        angles = positions[:, None] * torch.tensor(rope.frequencies)
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale  # [tokens, 1, half]
        heads = x.unflatten(1, (-1, head_dim))
        if rope.trailing:
            a, b = heads[..., -2 * half :].unflatten(2, (-1, 2)).unbind(3)
            pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=3).flatten(2)
            return torch.cat([heads[..., : -2 * half], pairs], dim=2).flatten(1)
        a, b, rest = heads.tensor_split([half, 2 * half], dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        state: KvState,
        scale: float,
        sinks: Weight | None = None,
    ) -> Tensor:
        def attend(qkv: tuple[Tensor, ...]) -> Tensor:
            heads, window = _heads(qkv, state.head_dim), state.kind.window
            if sinks:
                own = heads[0] * scale, heads[1], heads[2], algebra.causal(len(qkv[0]), window)
                return _rows(algebra.attend_with_sinks(*own, self.read(sinks)))
            mask = algebra.causal(len(qkv[0]), window) if window else None
            return _attend(heads, mask, state.causal and not window, scale)

        return torch.cat(list(map(attend, self._by_sequence(q, self.cached(k), self.cached(v)))))

    def sparse_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        state: KvState,
        scale: float,
        selection: Tensor,
        blocks: Blocks,
    ) -> Tensor:
        def attend(parts: tuple[Tensor, ...]) -> Tensor:
            heads, mask = (
                _heads(parts[1:], state.head_dim),
                algebra.selected_tokens(parts[0], blocks),
            )
            each = mask.repeat_interleave(len(heads[0]) // len(mask), 0) if len(mask) > 1 else mask
            return _attend(heads, each[None], False, scale)

        parts = self._by_sequence(selection, q, self.cached(k), self.cached(v))
        return torch.cat(list(map(attend, parts)))

    def pooled_attention(
        self, q: Tensor, kv: Tensor, pooled: Tensor | None, how: Pooled, selection: Tensor | None
    ) -> Tensor:
        sinks, mixed, first = self.read(how.sinks), [], 0
        for own_q, rows in self._by_sequence(q, self.cached(kv)):
            own, seen = slice(first, first + len(rows)), algebra.causal(len(rows), how.window)
            if how.older and pooled is not None:
                groups = Blocks(stride := how.older.stride)
                older = algebra.candidates(len(rows), groups)
                if selection is not None:
                    [older] = algebra.chosen_blocks(selection[own], groups)
                rows = torch.cat([rows, self.cached(pooled[own][stride - 1 :: stride])])
                seen = torch.cat([seen, older], dim=1)
            queries, keys = _heads((own_q * how.scale, rows), how.recent.width)
            mixed.append(_rows(algebra.attend_with_sinks(queries, keys, keys, seen, sinks)))
            first = own.stop
        return torch.cat(mixed)

    def pool(
        self, x: Tensor, gates: Tensor | None, bias: Weight | None, state: PoolState
    ) -> Tensor:
        logits = torch.zeros_like(x)
        if gates is not None and bias:
            logits = (
                self.cached(gates)
                + self.read(bias).view(state.stride, -1)[self._positions % state.stride]
            )
        parts = self._by_sequence(self.cached(x), logits)
        return torch.cat([algebra.pooled(rows, own, state) for rows, own in parts])

    def latent_attention(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        latent: Tensor,
        k_rope: Tensor | None,
        how: Latent,
        selection: Tensor | None,
    ) -> Tensor:
        """This is not absorbed: each head's keys and values are made from the latent."""
        heads = how.keys.experts
        q_rope, k_rope = (q[:, :0] if x is None else x for x in (q_rope, k_rope))
        latent, k_rope = self.cached(latent), self.cached(k_rope)
        q, q_rope = q.unflatten(1, (heads, -1)), q_rope.view(len(q), heads, k_rope.shape[1])
        out = torch.empty(len(q), heads, how.values.shape[1])
        if selection is None:
            hidden = [~algebra.causal(length) for length in self._lengths]
        else:
            selections = selection.split(self._lengths)
            hidden = [~algebra.selected_tokens(each, how.blocks) for each in selections]
        for_keys, for_values = pad_rows(latent), pad_rows(self.inputs(latent, how.values))

        def attend(first: int) -> None:
            some = slice(first, min(first + _LATENT_HEADS, heads))
            keys, values = (
                product(x, matrix)[: len(q)].unflatten(1, (some.stop - first, -1))
                for x, matrix in zip((for_keys, for_values), self.expanders(how, some), strict=True)
            )
            queries = torch.cat([q[:, some], q_rope[:, some]], dim=2)
            keys = torch.cat([keys, k_rope[:, None].expand(-1, keys.shape[1], -1)], dim=2)
            parts = self._by_sequence(queries, keys, values, out[:, some])
            for own, mask in zip(parts, hidden, strict=True):
                own_q, own_k, own_v, own_out = (part.transpose(0, 1) for part in own)
                scores = (own_q @ own_k.mT).mul_(how.scale).masked_fill_(mask, -torch.inf)
                own_out.copy_(scores.softmax(2) @ own_v)

        deque(self.spread(attend, range(0, heads, _LATENT_HEADS)), 0)
        return out.flatten(1)

    def expanders(self, how: Latent, heads: slice) -> tuple[Tensor, Tensor]:
        """Gives the matrices that make some heads' keys and values from the latent."""
        numbers = range(heads.start, heads.stop)
        keys = torch.cat([self.read(how.keys, head).T for head in numbers])
        return keys, torch.cat([self.factor(how.values, head, slice(None)) for head in numbers])

    def select_tokens(
        self, q: Tensor, k: Tensor, head_weights: Tensor | None, keys: RowState, top_k: int
    ) -> Tensor:
        if head_weights is None:
            head_weights = torch.ones(len(q), q.shape[1] // keys.width)
        first_scores, selections = [], []
        top_k = min(top_k, max(1, max(self._lengths) // keys.stride))
        for own_q, own_k, own_weights in self._by_sequence(q, self.cached(k), head_weights):
            rows = own_k[keys.stride - 1 :: keys.stride]
            allowed = algebra.candidates(len(own_k), Blocks(keys.stride))
            scores = torch.zeros(allowed.shape)
            for head, query in enumerate(own_q.split(keys.width, dim=1)):
                scores += own_weights[:, head, None] * (query @ rows.T).relu_()
            first_scores.append(_first_scores(scores * allowed))
            selections.append(algebra.best(scores, allowed, top_k))
        self.index_scores = torch.cat(first_scores)
        return torch.cat(selections)

    def select_blocks(
        self, q: Tensor, k: Tensor, keys: RowState, top_k: int, blocks: Blocks
    ) -> Tensor:
        first_scores, selections = [], []
        top_k = min(top_k, max(1, max(self._lengths) // blocks.size))
        for own_q, own_k in self._by_sequence(q, self.cached(k)):
            products = _heads([own_q], keys.width)[0] @ own_k.T
            allowed = algebra.candidates(len(own_k), blocks)
            whole = products[..., : allowed.shape[1] * blocks.size]
            scores = whole.unflatten(2, (allowed.shape[1], blocks.size)).amax(3)
            first_scores.append(_first_scores(products.sum(0).tril()))
            selections.append(algebra.best(scores, allowed, top_k).permute(1, 2, 0).flatten(1))
        self.index_scores = torch.cat(first_scores)
        return torch.cat(selections)

    def conv_silu(self, x: Tensor, weight: Weight, state: ConvolutionState) -> Tensor:
        latest, *earlier = self.read(weight).view(state.kernel_size, -1).flip(0)

        def convolve(inputs: Tensor) -> Tensor:
            sums = latest * inputs
            for age, tap in enumerate(earlier, 1):
                sums[age:] += tap * inputs[: max(0, len(inputs) - age)]
            return functional.silu(sums)

        return torch.cat(list(map(convolve, x.split(self._lengths))))

    def delta_rule(
        self,
        qkv: Tensor,
        dt: Tensor,
        beta: Tensor,
        negative_a: Weight,
        dt_bias: Weight,
        state: DeltaState,
    ) -> Tensor:
        keys = state.key_heads * state.key_dim
        *q_and_k, v = qkv.tensor_split([keys, 2 * keys], dim=1)
        q, k = (_unit_heads(each, state) for each in q_and_k)
        logs = self.log_decays(dt, negative_a, dt_bias, state)
        parts = (
            q * state.key_dim**-0.5,
            k,
            v.unflatten(1, (state.heads, -1)),
            logs,
            beta.sigmoid(),
        )
        return torch.cat([algebra.delta_rule(*own) for own in self._by_sequence(*parts)]).flatten(1)

    def experts(self, x: Tensor, weights: Gated, routing: Routing[Tensor] | None) -> Tensor:
        if routing is None:
            gate, up = self.linear(x, weights.gate, weights.up)
            return self.linear(activate(weights.activation, gate, up), weights.down)[0]
        out = torch.zeros_like(x)
        for expert in routing.chosen.unique().tolist():
            tokens, slots = torch.where(routing.chosen == expert)
            result = self.expert(x[tokens], weights, expert)
            out.index_add_(0, tokens, result.mul_(routing.weights[tokens, slots, None]))
        return out

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x

    def expert(self, x: Tensor, weights: Gated, expert: int) -> Tensor:
        return self.stage(self.gated(x, weights, expert), weights, 2, expert)

    def gated(self, x: Tensor, weights: Gated, expert: int) -> Tensor:
        return activate(weights.activation, *(self.stage(x, weights, i, expert) for i in (0, 1)))

    def stage(self, x: Tensor, weights: Gated, index: int, expert: int) -> Tensor:
        """Applies an expert's gate, up or down, with any bias."""
        out = self.multiply(x, weights.matrices[index], expert)
        if not weights.biases:
            return out
        return out + self.read(weights.biases[index]).view(weights.gate.experts, -1)[expert]

    def cached(self, x: Tensor) -> Tensor:
        """Gives x as a cache holds it."""
        return x

    def factor(self, weight: Weight, expert: int, rows: slice) -> Tensor:
        """Gives rows of a matrix, in the basis of `inputs`."""
        return self.read(weight, expert, rows)

    def inputs(self, x: Tensor, weight: Weight) -> Tensor:
        """Gives x as it meets the matrix."""
        return x

    def multiply(self, x: Tensor, weight: Weight, expert: int) -> Tensor:
        out, padded = torch.empty(len(x), weight.shape[-2]), pad_rows(self.inputs(x, weight))

        def fill(rows: slice) -> None:
            out[:, rows] = product(padded, self.factor(weight, expert, rows))[: len(x)]

        deque(self.spread(fill, weight.row_blocks()), 0)
        return out

    def _rows_of(self, table: Weight, rows: Sequence[int]) -> np.ndarray:
        return np.vstack([self._weights.read(table, 0, slice(row, row + 1)) for row in rows])

    def _by_sequence(self, *values: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(value.split(self._lengths) for value in values), strict=True)


def _heads(parts: Sequence[Tensor], dim: int) -> list[Tensor]:
    """Gives each as [heads, tokens, dim]."""
    return [x.unflatten(1, (-1, dim)).transpose(0, 1) for x in parts]


def _rows(heads: Tensor) -> Tensor:
    return heads.transpose(0, 1).flatten(1)


def _attend(heads: Sequence[Tensor], mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    q, k, v = (x[None] for x in heads)
    attend = functional.scaled_dot_product_attention
    return _rows(attend(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)[0])


def _first_scores(scores: Tensor) -> Tensor:
    return functional.pad(scores, (0, SCORED_POSITIONS - scores.shape[1]))


def _unit_heads(x: Tensor, state: DeltaState) -> Tensor:
    """Gives [tokens, heads, key_dim]."""
    heads = x.unflatten(1, (state.key_heads, -1))
    unit = heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    return unit.repeat_interleave(state.heads // state.key_heads, dim=1)
