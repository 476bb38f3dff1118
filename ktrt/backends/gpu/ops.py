"""`Ops` on one device, but for the embedding and routed experts. Values are float32."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ktrt.backends.gpu.batch import PAGE_TOKENS, Batch
from ktrt.backends.gpu.interface import Assignment, Heads, Kernels, Rounded
from ktrt.backends.gpu.matrix import Matrix
from ktrt.backends.gpu.tensors import DeviceTensors
from ktrt.backends.torch_ops import ACTIVATIONS, TorchOps
from ktrt.ops import (
    ConvolutionState,
    DeltaState,
    Gated,
    KvState,
    Latent,
    Rope,
    RowState,
    State,
    Weight,
)

MOST_INDEX_SCORES = 1 << 25  # Held at once.
_HALF_MAX = 65504

# Part of a stack, or a whole matrix, and the rows that it multiplies.
Piece = tuple[Matrix, Assignment | None]


class GpuOps(TorchOps):
    """Serves one step."""

    outputs_only = False  # Whether the step is down to the rows that want logits.

    def __init__(self, kernels: Kernels, tensors: DeviceTensors, batch: Batch) -> None:
        self._kernels, self._tensors, self._batch = kernels, tensors, batch
        self._rotations: dict[tuple[Rope, int, torch.device], tuple[Tensor, Tensor]] = {}

    def vector(self, weight: Weight) -> Tensor:
        return self._tensors.vectors[weight.name]

    def linear(self, x: Tensor, *weights: Weight) -> list[Tensor]:
        return self._multiply(x, *map(self._whole, weights))

    def rope(self, x: Tensor, rope: Rope, head_dim: int) -> Tensor:
        key, constant = (rope, head_dim, x.device), self._tensors.constant
        if key not in self._rotations:
            frequencies, cos, sin = constant(key, x.device, partial(_rope_rows, rope, head_dim))
            positions = self._batch.positions[:, None]
            if rope.axes:
                axes = constant(("axes", key), x.device, lambda: np.resize(rope.axes, head_dim))
                positions = self._batch.coordinates.index_select(1, axes)
            angles = positions[:, None] * frequencies
            self._rotations[key] = angles.cos() * cos, angles.sin() * sin
        half = len(rope.frequencies)
        partners = constant(
            ("partners", half, head_dim),
            x.device,
            lambda: np.r_[half : 2 * half, :half, 2 * half : head_dim],
        )
        (cos, sin), heads = self._rotations[key], x.unflatten(1, (-1, head_dim))
        return torch.addcmul(heads * cos, heads.index_select(2, partners), sin).flatten(1)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, state: KvState, scale: float) -> Tensor:
        heads = Heads(state.heads, state.head_dim, values_at=k.shape[1], window=state.kind.window)
        queries, (cache, batch) = q.unflatten(1, (-1, state.head_dim)), self._cached(state, k, v)
        return self._kernels.attend(queries, cache, heads, scale, batch, None).flatten(1)

    def latent_attention(
        self,
        q: Tensor,
        q_rope: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        how: Latent,
        selection: Tensor | None,
    ) -> Tensor:
        """This is absorbed: queries go into the latent's space, and results come back out."""
        rows, count = len(q), how.keys.experts
        by_head = Assignment(torch.arange(count, device=q.device).repeat(rows), count, count)
        [absorbed] = self._multiply(q.reshape(rows * count, -1), self._whole(how.keys, by_head))
        cache, batch = self._cached(how.cache, latent, k_rope)
        mixed = self._kernels.attend(
            torch.cat([absorbed, q_rope.reshape(rows * count, -1)], 1).view(rows, count, -1),
            cache,
            Heads(1, latent.shape[1], extra=k_rope.shape[1]),
            how.scale,
            batch,
            selection,
        )
        [out] = self._multiply(mixed.flatten(0, 1), self._whole(how.values, by_head))
        return out.reshape(rows, -1)

    def select_tokens(
        self, q: Tensor, k: Tensor, head_weights: Tensor, keys: RowState, top_k: int
    ) -> Tensor:
        (cache, batch), width = self._cached(keys, k), self._batch.reach * PAGE_TOKENS
        step, parts = max(1, MOST_INDEX_SCORES // width), []
        for first in range(0, len(q), step):
            rows = slice(first, min(first + step, len(q)))
            scores = self._kernels.index_scores(q, head_weights, cache, batch, rows)
            parts.append(self._best_tokens(scores, min(top_k, width)))
        return torch.cat(parts)

    def conv_silu(self, x: Tensor, weight: Weight, state: ConvolutionState) -> Tensor:
        each = self.vector(weight).view(state.kernel_size, -1)
        return self._kernels.conv_silu(x, each, self._tensors.states[state.name], self._batch)

    def delta_rule(
        self,
        qkv: Tensor,
        dt: Tensor,
        beta: Tensor,
        negative_a: Weight,
        dt_bias: Weight,
        state: DeltaState,
    ) -> Tensor:
        decays = (self.vector(negative_a) * functional.softplus(dt + self.vector(dt_bias))).exp()
        memory = self._tensors.states[state.name]
        return self._kernels.delta_rule(qkv, decays, beta.sigmoid(), memory, state, self._batch)

    def keep_outputs(self, x: Tensor) -> Tensor:
        self.outputs_only = True
        return x.index_select(0, self._batch.outputs)

    def _best_tokens(self, scores: Tensor, count: int) -> Tensor:
        return scores.topk(count).indices

    def _gated(
        self, x: Tensor, weights: Gated, pieces: Callable[[Weight], Iterable[Piece]]
    ) -> Tensor:
        gate, up = self._multiply(x, pieces(weights.gate), pieces(weights.up))
        gated = ACTIVATIONS[weights.activation](gate).mul_(up)
        return self._multiply(gated, pieces(weights.down))[0]

    def _multiply(self, x: Tensor, *stacks: Iterable[Piece]) -> list[Tensor]:
        """Each piece is done with before the next is asked for."""
        ready: dict[tuple[int, int], Rounded] = {}
        outs = []
        for stack in stacks:
            out = None
            for matrix, assignment in stack:
                if matrix.bits == 32 and assignment is None:  # Routers are not to be rounded.
                    out = x @ matrix.words[0, : matrix.inputs, : matrix.outputs]
                    continue
                if matrix.order is not None:
                    rounded = self._kernels.round_inputs(x, matrix, assignment)
                else:
                    if (key := (matrix.rotation, matrix.padded_inputs)) not in ready:
                        ready[key] = self._kernels.round_inputs(x, matrix, None)
                    rounded = ready[key]
                out = self._kernels.multiply(rounded, matrix, assignment, out)
            assert out is not None
            outs.append(out)
        return outs

    def _whole(self, weight: Weight, assignment: Assignment | None = None) -> list[Piece]:
        return [(self._tensors.matrices[weight.name], assignment)]

    def _cached(self, state: State, *parts: Tensor) -> tuple[Tensor, Batch]:
        """Gives the cache, with the batch's rows in it, and the batch with its group's pages."""
        rows = torch.cat(parts, 1).clamp_(-_HALF_MAX, _HALF_MAX).half()
        batch = replace(self._batch, kind=state.kind)
        return self._tensors.states[state.name].index_copy_(0, batch.places, rows), batch


def _rope_rows(rope: Rope, head_dim: int) -> np.ndarray:
    """Gives each dimension's frequency, and the factors of its cosine and its partner's sine."""
    half, rows = len(rope.frequencies), np.zeros((3, head_dim), np.float32)
    rows[0, : 2 * half] = rope.frequencies * 2
    rows[1] = np.where(np.arange(head_dim) < 2 * half, rope.scale, 1)
    rows[2, : 2 * half] = np.repeat([-rope.scale, rope.scale], half)
    return rows
