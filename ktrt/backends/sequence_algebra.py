"""What the float backend computes over one whole sequence: masks, pooling and the delta rule."""

import torch
from torch import Tensor
from torch.nn import functional

from ktrt.ops import Blocks, Ngrams, PoolState

_DELTA_CHUNK, _KDA_CHUNK = 64, 16


def causal(length: int, window: int = 0) -> Tensor:
    seen = torch.ones(length, length, dtype=torch.bool).tril_()
    return seen.triu_(1 - window) if window else seen


def candidates(length: int, blocks: Blocks) -> Tensor:
    """Gives [tokens, whole blocks]: whether the token may choose the block."""
    counts = (torch.arange(1, length + 1) - blocks.lag) // blocks.size
    return torch.arange(length // blocks.size) < counts[:, None]


def best(scores: Tensor, allowed: Tensor, top_k: int) -> Tensor:
    """Gives [..., top_k], ascending. A tie goes to the earlier."""
    ranked = scores.masked_fill(~allowed, -torch.inf).argsort(dim=-1, descending=True, stable=True)
    kept = ranked[..., :top_k].sort(dim=-1).values
    return functional.pad(kept, (0, top_k - kept.shape[-1]))


def chosen_blocks(selection: Tensor, blocks: Blocks) -> Tensor:
    """Gives [heads, tokens, whole blocks]. A token with no more candidates than room has all."""
    allowed = candidates(len(selection), blocks)
    own = selection.unflatten(1, (-1, blocks.heads)).permute(2, 0, 1).clamp(0, allowed.shape[1])
    marks = torch.zeros(blocks.heads, len(selection), allowed.shape[1] + 1, dtype=torch.bool)
    few = allowed.sum(1, keepdim=True) <= own.shape[2]
    return allowed & (marks.scatter_(2, own, True)[..., :-1] | few)


def selected_tokens(selection: Tensor, blocks: Blocks) -> Tensor:
    """Gives [heads, tokens, tokens]."""
    length = len(selection)
    dropped = candidates(length, blocks) & ~chosen_blocks(selection, blocks)
    hidden = functional.pad(dropped.repeat_interleave(blocks.size, 2), (0, length % blocks.size))
    return causal(length) & ~hidden


def attend_with_sinks(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, sinks: Tensor) -> Tensor:
    """Takes scaled queries [heads, tokens, dim], and keys and values for one head or several."""
    grouped = q.unflatten(0, (len(k), -1))
    scores = (grouped @ k[:, None].mT).masked_fill(~seen, -torch.inf)
    own = sinks.view(len(k), -1, 1, 1).expand(-1, -1, q.shape[1], 1)
    return (torch.cat([scores, own], dim=3).softmax(3)[..., :-1] @ v[:, None]).flatten(0, 1)


def pooled(x: Tensor, logits: Tensor, state: PoolState) -> Tensor:
    """Takes the tokens' inputs and the logits of their shares."""
    whole = len(x) - len(x) % state.stride

    def groups(rows: Tensor, absent: float) -> Tensor:
        own = rows[:whole].view(-1, state.stride, rows.shape[1])
        if not state.overlap:
            return own
        before = functional.pad(own[..., : state.width], (0, 0, 0, 0, 1, 0), value=absent)[:-1]
        return torch.cat([before, own[..., state.width :]], dim=1)

    out = x.new_zeros(len(x), state.width)
    means = (groups(x, 0) * groups(logits, -torch.inf).softmax(1)).sum(1)
    out[state.stride - 1 :: state.stride] = means
    return out


def ngram_rows(tokens: Tensor, ngrams: Ngrams) -> Tensor:
    """Gives [tokens, heads]: the row of the table for each."""
    sizes, end = torch.tensor(ngrams.sizes), ngrams.end_token
    hashes, earlier = [tokens * ngrams.multipliers[0]], tokens
    for age, multiplier in enumerate(ngrams.multipliers[1:], 1):
        shifted = functional.pad(tokens, (age, 0), value=end)[: len(tokens)]
        earlier = shifted if age == 1 else shifted.masked_fill(earlier == end, end)
        hashes.append(hashes[-1] ^ earlier * multiplier)
    each = torch.stack(hashes[1:], dim=1).repeat_interleave(len(sizes) // len(hashes[1:]), dim=1)
    return each % sizes + sizes.cumsum(0) - sizes


def delta_rule(*sequence: Tensor) -> Tensor:
    """Takes queries, keys, values, logs of decays and beta, each [tokens, heads, ...].

    There is one decay for each head, or one for each channel of its key.
    """
    memory = torch.zeros(*sequence[1].shape[1:], sequence[2].shape[2])
    per_channel, outputs = sequence[3].shape[2] > 1, []
    size = _KDA_CHUNK if per_channel else _DELTA_CHUNK
    for chunk in zip(*(part.split(size) for part in sequence), strict=True):
        q, k, v, logs, beta = (part.transpose(0, 1) for part in chunk)
        sums, beta = logs.double().cumsum(1), beta[..., None]
        decayed, remaining = sums.exp().float(), (sums[:, -1:] - sums).exp().float()
        # [heads, later token, earlier token, decays]
        ratios = (sums[:, :, None] - sums[:, None]).clamp(max=0).float().exp()
        if per_channel:
            of_keys, of_queries = ((ratios * k[:, None]) @ torch.stack([k, q], dim=3)).unbind(3)
        else:
            of_keys, of_queries = (ratios[..., 0] * (x @ k.mT) for x in (k, q))
        deltas = torch.linalg.solve_triangular(
            beta * of_keys, beta * (v - (decayed * k) @ memory), upper=False, unitriangular=True
        )
        outputs.append((decayed * q) @ memory + of_queries.tril() @ deltas)
        memory = decayed[:, -1, :, None] * memory + (k * remaining).mT @ deltas
    return torch.cat(outputs, dim=1).transpose(0, 1)
