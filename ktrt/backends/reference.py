"""The float backend: torch, in float32, on whole sequences, reading weights as it needs them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ktrt.backends.torch_ops import ACTIVATIONS, TorchOps
from ktrt.ops import (
    SCORED_POSITIONS,
    ConvolutionState,
    DeltaState,
    Gated,
    KvState,
    Latent,
    Rope,
    Routing,
    RowState,
    Weight,
)

_DELTA_CHUNK = 64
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

    def previous_hidden(self, width: int) -> Tensor:
        assert self._previous_hidden is not None
        return self._previous_hidden

    def vector(self, weight: Weight) -> Tensor:
        return self.read(weight)

    def linear(self, x: Tensor, *weights: Weight) -> list[Tensor]:
        return [self.multiply(x, weight, 0) for weight in weights]

    def rope(self, x: Tensor, rope: Rope, head_dim: int) -> Tensor:
        half = len(rope.frequencies)
        positions = self._positions[:, None]
        if rope.axes and self._coordinates is not None:
            positions = self._coordinates[:, list(rope.axes)]
        angles = positions[:, None] * torch.tensor(rope.frequencies)
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale  # [tokens, 1, half]
        a, b, rest = x.unflatten(1, (-1, head_dim)).tensor_split([half, 2 * half], dim=2)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2).flatten(1)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, state: KvState, scale: float) -> Tensor:
        def attend(qkv: tuple[Tensor, ...]) -> Tensor:
            # [1, heads, tokens, head_dim]
            queries, keys, values = (
                x.unflatten(1, (-1, state.head_dim)).transpose(0, 1)[None] for x in qkv
            )
            window = state.kind.window
            mask = _causal(len(qkv[0])).triu_(1 - window) if window else None
            causal = state.causal and not window
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=True
            )
            return mixed[0].transpose(0, 1).flatten(1)

        return torch.cat(list(map(attend, self._by_sequence(q, k, v))))

    def latent_attention(
        self,
        q: Tensor,
        q_rope: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        how: Latent,
        selection: Tensor | None,
    ) -> Tensor:
        """This is not absorbed: each head's keys and values are made from the latent."""
        heads = how.keys.experts
        q, q_rope = q.unflatten(1, (heads, -1)), q_rope.unflatten(1, (heads, -1))
        out = torch.empty(len(q), heads, how.values.shape[1])
        seen = list(map(_causal, self._lengths))
        if selection is not None:
            for mask, own in zip(seen, selection.split(self._lengths), strict=True):
                mask &= torch.zeros_like(mask).scatter_(1, own, True)
        hidden = [~mask for mask in seen]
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
        self, q: Tensor, k: Tensor, head_weights: Tensor, keys: RowState, top_k: int
    ) -> Tensor:
        first_scores = []
        selection = torch.zeros(len(q), min(top_k, max(self._lengths)), dtype=torch.long)
        for own_q, own_k, own_weights, selected in self._by_sequence(q, k, head_weights, selection):
            causal, scores = _causal(len(own_k)), torch.zeros(len(own_k), len(own_k))
            for head, query in enumerate(own_q.split(keys.width, dim=1)):
                scores += own_weights[:, head, None] * (query @ own_k.T).relu_()
            first_scores.append(functional.pad(scores.tril(), (0, SCORED_POSITIONS - len(own_k))))
            ranked = scores.masked_fill_(~causal, -torch.inf).argsort(
                dim=1, descending=True, stable=True
            )
            best = ranked[:, :top_k].sort(dim=1).values
            selected[:, : best.shape[1]] = best
        self.index_scores = torch.cat(first_scores)
        return selection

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
        logs = self.read(negative_a) * functional.softplus(dt + self.read(dt_bias))
        parts = (
            q * state.key_dim**-0.5,
            k,
            v.unflatten(1, (state.heads, -1)),
            logs,
            beta.sigmoid(),
        )
        return torch.cat([_delta_rule(*each) for each in self._by_sequence(*parts)]).flatten(1)

    def experts(self, x: Tensor, weights: Gated, routing: Routing[Tensor] | None) -> Tensor:
        if routing is None:
            gate, up = self.linear(x, weights.gate, weights.up)
            return self.linear(ACTIVATIONS[weights.activation](gate).mul_(up), weights.down)[0]
        out = torch.zeros_like(x)
        for expert in routing.chosen.unique().tolist():
            tokens, slots = torch.where(routing.chosen == expert)
            result = self.expert(x[tokens], weights, expert)
            out.index_add_(0, tokens, result.mul_(routing.weights[tokens, slots, None]))
        return out

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x

    def expert(self, x: Tensor, weights: Gated, expert: int) -> Tensor:
        return self.multiply(self.gated(x, weights, expert), weights.down, expert)

    def gated(self, x: Tensor, weights: Gated, expert: int) -> Tensor:
        gate = ACTIVATIONS[weights.activation](self.multiply(x, weights.gate, expert))
        return gate.mul_(self.multiply(x, weights.up, expert))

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

    def _by_sequence(self, *values: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*(value.split(self._lengths) for value in values), strict=True)


def _causal(length: int) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool).tril_()


def _unit_heads(x: Tensor, state: DeltaState) -> Tensor:
    """Gives [tokens, heads, key_dim]."""
    heads = x.unflatten(1, (state.key_heads, -1))
    unit = heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt()
    return unit.repeat_interleave(state.heads // state.key_heads, dim=1)


def _delta_rule(*sequence: Tensor) -> Tensor:
    """Takes queries, keys, values, logs of decays and beta, each [tokens, heads, ...]."""
    memory = torch.zeros(*sequence[1].shape[1:], sequence[2].shape[2])
    outputs = []
    for chunk in zip(*(part.split(_DELTA_CHUNK) for part in sequence), strict=True):
        q, k, v, logs, beta = (part.transpose(0, 1) for part in chunk)
        sums, beta = logs.double().cumsum(1)[..., None], beta[..., None]
        decayed, ratios = sums.exp().float(), (sums - sums.mT).tril().exp().tril().float()
        deltas = torch.linalg.solve_triangular(
            beta * ratios * (k @ k.mT),
            beta * (v - decayed * (k @ memory)),
            upper=False,
            unitriangular=True,
        )
        outputs.append(decayed * (q @ memory) + (ratios * (q @ k.mT)) @ deltas)
        memory = decayed[:, -1:] * memory + (k * ratios[:, -1, :, None]).mT @ deltas
    return torch.cat(outputs, dim=1).transpose(0, 1)
