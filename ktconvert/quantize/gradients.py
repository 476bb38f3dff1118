"""The float operations with a backward pass, which reads each matrix again and keeps none."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ktconvert.walk import Batch
from ktrt.backends.reference import product
from ktrt.ops import Gated, Latent, Routing, RowState, Weight

_BLOCKS_AT_ONCE = 16  # Each gives a term as large as the input.


class GradientBatch(Batch):
    """Keeps what each matrix was given, and how much its outputs matter.

    Sparse MLA is dense here, since a layer is run without the one whose selection it may share.
    """

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.seen: dict[Weight, Tensor] = {}
        # For each token, the sum over outputs of gradient² × the mean square of the output's row.
        self.exposures: dict[Weight, Tensor] = {}
        self.routed: tuple[Tensor, Routing[Tensor]] | None = None

    def multiply(self, x: Tensor, weight: Weight, expert: int) -> Tensor:
        out = super().multiply(x.detach(), weight, expert)
        if not x.requires_grad:
            return out
        self.seen[weight] = x
        return _Product.apply(x, out, lambda gradient: self._backward(gradient, weight, expert))

    def experts(self, x: Tensor, weights: Gated, routing: Routing[Tensor] | None) -> Tensor:
        if routing is not None:
            self.routed = x, routing
        return super().experts(x, weights, routing)

    def select_tokens(
        self, q: Tensor, k: Tensor, head_weights: Tensor | None, keys: RowState, top_k: int
    ) -> Tensor:
        with torch.no_grad():
            return super().select_tokens(q, k, head_weights, keys, top_k)

    def latent_attention(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        latent: Tensor,
        k_rope: Tensor | None,
        how: Latent,
        selection: Tensor | None,
    ) -> Tensor:
        heads = how.keys.experts
        keys, values = (latent @ matrix.T for matrix in self.expanders(how, slice(0, heads)))
        q, keys, values = (x.unflatten(1, (heads, -1)) for x in (q, keys, values))
        if q_rope is not None and k_rope is not None:
            q = torch.cat([q, q_rope.unflatten(1, (heads, -1))], dim=2)
            keys = torch.cat([keys, k_rope[:, None].expand(-1, heads, -1)], dim=2)
        mixed = []
        for own in self._by_sequence(q, keys, values):
            q, k, v = (x.transpose(0, 1) for x in own)
            attend = functional.scaled_dot_product_attention
            mixed.append(attend(q, k, v, is_causal=True, scale=how.scale))
        return torch.cat(mixed, dim=1).transpose(0, 1).flatten(1)

    def _backward(self, gradient: Tensor, weight: Weight, expert: int) -> Tensor:
        def term(rows: slice) -> tuple[Tensor, Tensor]:
            matrix, own = self.read(weight, expert, rows), gradient[:, rows]
            squares = matrix.norm(dim=1).square_() / matrix.shape[1]
            return product(own, matrix.T), own.square() @ squares

        total, exposure = torch.zeros(len(gradient), weight.shape[-1]), torch.zeros(len(gradient))
        blocks = weight.row_blocks()
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
            for back, exposed in self.spread(term, blocks[first : first + _BLOCKS_AT_ONCE]):
                total += back
                exposure += exposed
        self.exposures[weight] = exposure
        return total


class _Product(torch.autograd.Function):
    """Ties a product that is already made to its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, out: Tensor, backward: Any) -> Tensor:
        ctx.go_back = backward
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.go_back(gradients[0]), None, None
