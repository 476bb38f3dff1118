"""The float backend: torch, in float32, on whole sequences, reading weights as it needs them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ktrt.ops import Gated, KvState, Rope, Routing, Weight

_BLOCK_TOKENS = 512

# torch sends float32 products to MKL, which on AMD CPUs runs at under half of oneDNN's rate.
_onednn_linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None)


class FloatWeights(Protocol):
    def read(self, weight: Weight, expert: int = 0, rows: slice = ...) -> np.ndarray:
        """A float32 vector, or some rows of one matrix."""


def pad_rows(x: Tensor) -> Tensor:
    """Adds rows of zeros, up to one of eight sizes between each two powers of two.

    oneDNN compiles and keeps a kernel for every shape, and experts would give it thousands.
    """
    unit = max(16, 1 << max(0, len(x).bit_length() - 4))
    return functional.pad(x, (0, 0, 0, -len(x) % unit)) if len(x) % unit else x.contiguous()


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """x times the matrix, transposed."""
    if _onednn_linear is None:
        return functional.linear(x, matrix)
    return _onednn_linear(pad_rows(x), matrix.contiguous(), None, "none", [], "")[: len(x)]


def routing_margins(routing: Routing[Tensor]) -> Tensor:
    """[tokens, experts]: how far each score is above the lowest that its token chose."""
    return routing.scores - routing.scores.gather(1, routing.chosen).amin(1, keepdim=True)


class ReferenceOps:
    """`spread` is a `map` that may run independent pieces of an operation on several threads."""

    def __init__(
        self,
        weights: FloatWeights,
        sequences: Sequence[Sequence[int]],
        spread: Callable[..., Iterator[Any]] = map,
    ) -> None:
        self._weights = weights
        self._spread = spread
        self._lengths = [len(sequence) for sequence in sequences]
        self._tokens = torch.tensor([token for sequence in sequences for token in sequence])
        self._positions = torch.cat([torch.arange(length) for length in self._lengths])

    def read(self, weight: Weight, expert: int = 0, rows: slice = slice(None)) -> Tensor:
        return torch.from_numpy(self._weights.read(weight, expert, rows))

    def embed(self, table: Weight, scale: float) -> Tensor:
        out = torch.empty(len(self._tokens), table.shape[1])
        for rows in table.row_blocks():
            inside = (self._tokens >= rows.start) & (self._tokens < rows.stop)
            out[inside] = self.read(table, 0, rows)[self._tokens[inside] - rows.start]
        return out * scale

    def rms_norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        gain = self.read(weight)
        return self._by_tokens(lambda at: functional.rms_norm(x[at], weight.shape, gain, eps), x)

    def linear(self, x: Tensor, *weights: Weight) -> list[Tensor]:
        return [self._linear(x, weight) for weight in weights]

    def add_bias(self, x: Tensor, bias: Weight) -> Tensor:
        return x + self.read(bias)

    def add(self, x: Tensor, y: Tensor, scale: float) -> Tensor:
        return torch.add(x, y, alpha=scale)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def rope(self, x: Tensor, rope: Rope) -> Tensor:
        def turn(at: slice) -> Tensor:
            angles = self._positions[at, None, None] * torch.tensor(rope.frequencies)
            cos, sin = angles.cos(), angles.sin()  # [tokens, 1, half]
            a, b = x[at].unflatten(1, (-1, 2, len(rope.frequencies))).unbind(2)
            return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=2).flatten(1)

        return self._by_tokens(turn, x)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, state: KvState, scale: float) -> Tensor:
        def attend(qkv: tuple[Tensor, ...]) -> Tensor:
            # [1, heads, tokens, head_dim]
            queries, keys, values = (
                x.unflatten(1, (-1, state.head_dim)).transpose(0, 1)[None] for x in qkv
            )
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=scale, enable_gqa=True
            )
            return mixed[0].transpose(0, 1).flatten(1)

        sequences = zip(*(x.split(self._lengths) for x in (q, k, v)), strict=True)
        return torch.cat(list(self._spread(attend, sequences)))

    def route(self, x: Tensor, router: Weight, top_k: int) -> Routing[Tensor]:
        scores = self._linear(x, router)
        best, chosen = scores.topk(top_k)
        return Routing(scores, chosen, best.softmax(-1))

    def experts(self, x: Tensor, weights: Gated, routing: Routing[Tensor] | None) -> Tensor:
        if routing is None:
            return self._by_tokens(lambda at: self.expert(x[at], weights, 0), x)

        def weighted(expert: int) -> tuple[Tensor, Tensor]:
            tokens, slots = torch.where(routing.chosen == expert)
            result = self.expert(x.index_select(0, tokens), weights, expert)
            return tokens, result.mul_(routing.weights[tokens, slots, None])

        out = torch.zeros_like(x)
        for tokens, result in self._spread(weighted, routing.chosen.unique().tolist()):
            out.index_add_(0, tokens, result)
        return out

    def keep_outputs(self, x: Tensor) -> Tensor:
        return x

    def expert(self, x: Tensor, weights: Gated, expert: int) -> Tensor:
        return self.multiply(self.gated(x, weights, expert), weights.down, expert)

    def gated(self, x: Tensor, weights: Gated, expert: int) -> Tensor:
        gate = functional.silu(self.multiply(x, weights.gate, expert), inplace=True)
        return gate.mul_(self.multiply(x, weights.up, expert))

    def multiply(self, x: Tensor, weight: Weight, expert: int) -> Tensor:
        blocks = [product(x, self.read(weight, expert, rows)) for rows in weight.row_blocks()]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)

    def _linear(self, x: Tensor, weight: Weight) -> Tensor:
        out = torch.empty(len(x), weight.shape[0])

        def fill(piece: tuple[slice, slice]) -> None:
            at, rows = piece
            out[at, rows] = product(x[at], self.read(weight, 0, rows))

        deque(self._spread(fill, itertools.product(_token_blocks(x), weight.row_blocks())), 0)
        return out

    def _by_tokens(self, compute: Callable[[slice], Tensor], x: Tensor) -> Tensor:
        """For results as wide as x."""
        out = torch.empty_like(x)
        deque(self._spread(lambda at: out[at].copy_(compute(at)), _token_blocks(x)), 0)
        return out


def _token_blocks(x: Tensor) -> list[slice]:
    return [slice(start, start + _BLOCK_TOKENS) for start in range(0, len(x), _BLOCK_TOKENS)]
