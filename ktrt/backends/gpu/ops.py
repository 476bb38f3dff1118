"""`Ops` on one device, but for the embedding and routed experts. Values are float32."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ktrt.backends.gpu.batch import PAGE_TOKENS, Batch, place_of
from ktrt.backends.gpu.interface import Assignment, Heads, Kernels, Rounded
from ktrt.backends.gpu.matrix import Matrix
from ktrt.backends.gpu.pooling import pool
from ktrt.backends.gpu.tensors import DeviceTensors
from ktrt.backends.torch_ops import TorchOps, activate
from ktrt.ops import (
    Blocks,
    ConvolutionState,
    DeltaState,
    Gated,
    KvState,
    Latent,
    Pooled,
    PoolState,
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

    def token_ids(self) -> Tensor:
        tokens = self._batch.tokens
        return tokens[self._batch.outputs] if self.outputs_only else tokens

    def linear(self, x: Tensor, *weights: Weight) -> list[Tensor]:
        return self._multiply(x, *map(self._whole, weights))

    def rope(self, x: Tensor, rope: Rope, head_dim: int) -> Tensor:
        key, constant = (rope, head_dim, x.device), self._tensors.constant
        if key not in self._rotations:
            frequencies, cos, sin = constant(key, x.device, partial(_rope_rows, rope, head_dim))
            positions = self._batch.positions[:, None]
            positions = positions - rope.lag if rope.lag else positions
            if rope.axes:
                axes = constant(("axes", key), x.device, lambda: np.resize(rope.axes, head_dim))
                positions = self._batch.coordinates.index_select(1, axes)
            angles = positions[:, None] * frequencies
            self._rotations[key] = angles.cos() * cos, angles.sin() * sin
        half = len(rope.frequencies)
        partners = constant(
            ("partners", half, head_dim, rope.trailing),
            x.device,
            partial(_partners, rope, head_dim),
        )
        (cos, sin), heads = self._rotations[key], x.unflatten(1, (-1, head_dim))
        return torch.addcmul(heads * cos, heads.index_select(2, partners), sin).flatten(1)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        state: KvState,
        scale: float,
        sinks: Weight | None = None,
    ) -> Tensor:
        heads = Heads(state.heads, state.head_dim, values_at=k.shape[1], window=state.kind.window)
        return self._merged([self._attend(q, state, (k, v), heads, scale)], sinks)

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
        heads = Heads(state.heads, state.head_dim, values_at=k.shape[1], blocks=blocks)
        return self._merged([self._attend(q, state, (k, v), heads, scale, selection)], None)

    def pooled_attention(
        self, q: Tensor, kv: Tensor, pooled: Tensor | None, how: Pooled, selection: Tensor | None
    ) -> Tensor:
        heads = Heads(1, how.recent.width, window=how.window)
        parts = [self._attend(q, how.recent, [kv], heads, how.scale)]
        if how.older and pooled is not None:
            heads = Heads(1, how.older.width, stride=how.older.stride)
            parts.append(self._attend(q, how.older, [pooled], heads, how.scale, selection))
        return self._merged(parts, how.sinks)

    def pool(
        self, x: Tensor, gates: Tensor | None, bias: Weight | None, state: PoolState
    ) -> Tensor:
        cache, batch = self._cached(state, x, *([] if gates is None else [gates]))
        return pool(cache, self.vector(bias) if bias else None, state, batch)

    def latent_attention(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        latent: Tensor,
        k_rope: Tensor | None,
        how: Latent,
        selection: Tensor | None,
    ) -> Tensor:
        """This is absorbed: queries go into the latent's space, and results come back out."""
        rows, count = len(q), how.keys.experts
        by_head = Assignment(torch.arange(count, device=q.device).repeat(rows), count, count)
        [absorbed] = self._multiply(q.reshape(rows * count, -1), self._whole(how.keys, by_head))
        own = [latent]
        if q_rope is not None and k_rope is not None:
            absorbed, own = (
                torch.cat([absorbed, q_rope.reshape(rows * count, -1)], 1),
                [latent, k_rope],
            )
        heads = Heads(1, latent.shape[1], extra=how.cache.rope_dim, blocks=how.blocks)
        mixed, _ = self._attend(
            absorbed.reshape(rows, -1), how.cache, own, heads, how.scale, selection
        )
        [out] = self._multiply(mixed.flatten(0, 1), self._whole(how.values, by_head))
        return out.reshape(rows, -1)

    def select_tokens(
        self, q: Tensor, k: Tensor, head_weights: Tensor | None, keys: RowState, top_k: int
    ) -> Tensor:
        if head_weights is None:
            head_weights = q.new_ones(len(q), q.shape[1] // keys.width)
        (cache, batch), parts = self._cached(keys, k), []
        for rows in self._waves(len(q)):
            scores = self._kernels.index_scores(q, head_weights, cache, keys.stride, batch, rows)
            self._note_index_scores(scores)
            parts.append(self._best(scores, top_k))
        return self._selected(torch.cat(parts))

    def select_blocks(
        self, q: Tensor, k: Tensor, keys: RowState, top_k: int, blocks: Blocks
    ) -> Tensor:
        (cache, batch), parts = self._cached(keys, k), []
        queries = [each.contiguous() for each in q.split(keys.width, 1)]
        candidates = (batch.positions[:, None] + 1 - blocks.lag) // blocks.size
        for rows in self._waves(len(q)):
            maxima = []
            for query in queries:
                scores = self._kernels.index_scores(query, None, cache, 1, batch, rows)
                self._note_index_scores(scores)
                whole = functional.pad(scores, (0, -scores.shape[1] % blocks.size))
                maxima.append(whole.unflatten(1, (-1, blocks.size)).amax(2))
            late = torch.arange(maxima[0].shape[1], device=q.device) >= candidates[rows]
            best = self._best(torch.stack(maxima).masked_fill_(late, -torch.inf), top_k)
            parts.append(best.permute(1, 2, 0).flatten(1))
        return self._selected(torch.cat(parts))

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
        decays = self.log_decays(dt, negative_a, dt_bias, state).exp()
        memory = self._tensors.states[state.name]
        return self._kernels.delta_rule(qkv, decays, beta.sigmoid(), memory, state, self._batch)

    def keep_outputs(self, x: Tensor) -> Tensor:
        self.outputs_only = True
        return x.index_select(0, self._batch.outputs)

    def _sinkhorn(self, logits: Tensor, rounds: int, eps: float) -> Tensor:
        return self._kernels.sinkhorn(logits, rounds, eps)

    def _waves(self, count: int) -> list[slice]:
        step = max(1, MOST_INDEX_SCORES // (self._batch.reach * PAGE_TOKENS))
        return [slice(first, min(first + step, count)) for first in range(0, count, step)]

    def _best(self, scores: Tensor, top_k: int) -> Tensor:
        return scores.topk(min(top_k, scores.shape[-1])).indices

    def _note_index_scores(self, scores: Tensor) -> None:
        """The probe keeps them."""

    def _selected(self, own: Tensor) -> Tensor:
        """The probe forces another selection."""
        return own

    def _attend(
        self,
        q: Tensor,
        state: State,
        rows: Sequence[Tensor],
        heads: Heads,
        scale: float,
        selection: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        queries, (cache, batch) = (
            q.unflatten(1, (-1, heads.dim + heads.extra)),
            self._cached(state, *rows),
        )
        return self._kernels.attend(queries, cache, heads, scale, batch, selection)

    def _merged(self, parts: Sequence[tuple[Tensor, Tensor]], sinks: Weight | None) -> Tensor:
        """Joins the softmaxes of the parts of a context. Without sinks there is only one."""
        if not sinks:
            return parts[0][0].flatten(1)
        logs = [log for _, log in parts]
        shares = torch.stack([*logs, self.vector(sinks)[:, None].expand_as(logs[0])]).softmax(0)
        out = parts[0][0] * shares[0]
        for (mixed, _), share in zip(parts[1:], shares[1:], strict=False):
            out.addcmul_(mixed, share)
        return out.flatten(1)

    def _gated(
        self,
        x: Tensor,
        weights: Gated,
        pieces: Callable[[Weight], Iterable[Piece]],
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Any biases are those of each row's `chosen` expert."""

        def biased(out: Tensor, index: int) -> Tensor:
            if not weights.biases:
                return out
            return out + self.vector(weights.biases[index]).view(-1, out.shape[1])[chosen]

        gate, up = self._multiply(x, pieces(weights.gate), pieces(weights.up))
        gated = activate(weights.activation, biased(gate, 0), biased(up, 1))
        return biased(self._multiply(gated, pieces(weights.down))[0], 2)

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
        cache, places = self._tensors.states[state.name], batch.places
        if isinstance(state, RowState) and state.stride > 1:
            # The other tokens write to the spare page, which is the last.
            places = place_of(places // PAGE_TOKENS, places, state.stride)
            places.masked_fill_((batch.positions + 1) % state.stride != 0, len(cache) - 1)
        return cache.index_copy_(0, places, rows), batch


def _pairs(rope: Rope, head_dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives the first dimension of each pair that turns, and the second."""
    half = len(rope.frequencies)
    if rope.trailing:
        return (firsts := np.arange(head_dim - 2 * half, head_dim, 2)), firsts + 1
    return np.arange(half), np.arange(half, 2 * half)


def _partners(rope: Rope, head_dim: int) -> np.ndarray:
    (firsts, seconds), partners = _pairs(rope, head_dim), np.arange(head_dim)
    partners[firsts], partners[seconds] = seconds, firsts
    return partners


def _rope_rows(rope: Rope, head_dim: int) -> np.ndarray:
    """Gives each dimension's frequency, and the factors of its cosine and its partner's sine."""
    rows = np.zeros((3, head_dim), np.float32)
    rows[1] = 1
    for dims, sign in zip(_pairs(rope, head_dim), (-1, 1), strict=True):
        rows[0, dims], rows[1, dims], rows[2, dims] = (
            rope.frequencies,
            rope.scale,
            sign * rope.scale,
        )
    return rows
