"""Attention over a paged float16 cache, and the indexer's scores.

A program takes some tokens of one sequence by some query heads of one cached head, and a split of
the context. It keeps a running maximum m and sum l of exp(score − m), and gives its mean value and
m + log l, by which the splits are weighed. Queries are scaled to at most 1 before they are rounded.
"""

import triton
import triton.language as tl
from torch import Tensor

from ktrt.backends.gpu.batch import PAGE_TOKENS, TILE_TOKENS, Batch
from ktrt.backends.gpu.interface import Heads
from ktrt.backends.gpu.kernels.launch import BUSY_PROGRAMS, blocks_of, power_of_two

_MOST_SPLITS = 64
_DOT_SIZE = 16  # The least of each side of a product on the tensor cores.
_SCORED_PAGES = 4


@triton.jit(do_not_specialize=["rows", "reach", "most_selected"])
def _attend_kernel(
    q,
    cache,
    selected,
    positions,
    sequences,
    tiles,
    pages,
    out,
    logs,
    scale,
    rows,
    reach,
    most_selected,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    EXTRA: tl.constexpr,
    VALUES_AT: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    SELECTED_BLOCK: tl.constexpr,
    LAG: tl.constexpr,
    CHOICES: tl.constexpr,
    CACHE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_EXTRA: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    first, length, split = tl.program_id(0).to(tl.int64), 1, tl.program_id(2)
    if tiles is not None:
        first, length = tl.load(tiles + 2 * first), tl.load(tiles + 2 * first + 1)
    PARTS: tl.constexpr = (GROUP + BLOCK_HEADS - 1) // BLOCK_HEADS
    cached_head = tl.program_id(1) // PARTS
    lane = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)
    token = lane // BLOCK_HEADS
    member = tl.program_id(1) % PARTS * BLOCK_HEADS + lane % BLOCK_HEADS
    live = (token < length) & (member < GROUP)
    place = (first + token) * HEADS + cached_head * GROUP + member

    d = tl.arange(0, BLOCK_DIM)[None, :]
    q += place[:, None] * (DIM + EXTRA)
    wide = tl.load(q + d, live[:, None] & (d < DIM), 0.0)
    peak = tl.maximum(tl.max(tl.abs(wide), 1), 1e-30)
    if EXTRA:
        e = DIM + tl.arange(0, BLOCK_EXTRA)[None, :]
        wide_extra = tl.load(q + e, live[:, None] & (e < DIM + EXTRA), 0.0)
        peak = tl.maximum(peak, tl.max(tl.abs(wide_extra), 1))
        query_extra = (wide_extra / peak[:, None]).to(tl.float16)
    query = (wide / peak[:, None]).to(tl.float16)

    position = tl.load(positions + first).to(tl.int32)
    count = (position + length).to(tl.int32) // STRIDE
    if selected is not None:  # The keys are those of the kept blocks, and then the rest.
        candidates = tl.maximum(count - LAG, 0) // SELECTED_BLOCK
        chosen = tl.minimum(candidates, most_selected // CHOICES) * SELECTED_BLOCK
        skipped = candidates * SELECTED_BLOCK - chosen
        count -= skipped
        selected += first * most_selected + cached_head % CHOICES
    oldest = 0
    if WINDOW:  # Earlier pages may have been freed.
        oldest = tl.maximum(position + 1 - WINDOW, 0) // BLOCK_KEYS * BLOCK_KEYS
    split_size = tl.cdiv(count - oldest, BLOCK_KEYS * tl.num_programs(2)) * BLOCK_KEYS
    begin = oldest + split * split_size
    pages += tl.load(sequences + first) * reach

    top = tl.full([BLOCK_TOKENS * BLOCK_HEADS], -1e30, tl.float32)
    total = tl.zeros([BLOCK_TOKENS * BLOCK_HEADS], tl.float32)
    mixed = tl.zeros([BLOCK_TOKENS * BLOCK_HEADS, BLOCK_DIM], tl.float32)
    for start in range(begin, tl.minimum(count, begin + split_size), BLOCK_KEYS):
        at = start + tl.arange(0, BLOCK_KEYS)
        held = at < count
        if selected is not None:
            block = tl.load(selected + at // SELECTED_BLOCK * CHOICES, at < chosen, 0).to(tl.int32)
            held &= (at >= chosen) | ((block >= 0) & (block < candidates))
            at = tl.where(at < chosen, block * SELECTED_BLOCK + at % SELECTED_BLOCK, at + skipped)
        at = at * STRIDE + (STRIDE - 1)
        if selected is not None or STRIDE > 1:
            page = tl.load(pages + at // PAGE, held, 0)
        else:
            page = tl.load(pages + start // PAGE)
        row = page * ((PAGE + STRIDE - 1) // STRIDE) + at % PAGE // STRIDE
        if WINDOW:  # No token of the tile sees these, and their page may be another's by now.
            held &= at > position - WINDOW
        source = cache + (row * CACHE_WIDTH + cached_head * DIM)[:, None]
        keys = tl.load(source + d, held[:, None] & (d < DIM), 0.0)
        scores = tl.dot(query, tl.trans(keys))
        if EXTRA:
            keys_extra = tl.load(source + e, held[:, None] & (e < DIM + EXTRA), 0.0)
            scores = tl.dot(query_extra, tl.trans(keys_extra), scores)
        seen = held[None, :] & (at[None, :] <= position + token[:, None])
        if WINDOW:
            seen &= at[None, :] > position + token[:, None] - WINDOW
        scores = tl.where(seen, scores * (peak * scale)[:, None], float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        values = keys
        if VALUES_AT:
            values = tl.load(source + VALUES_AT + d, held[:, None] & (d < DIM), 0.0)
        mixed = tl.dot(weights.to(tl.float16), values, mixed * kept[:, None])
        top, total = new_top, total * kept + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # A split may be empty.
    place += split.to(tl.int64) * rows * HEADS
    tl.store(out + place[:, None] * DIM + d, mixed / total[:, None], live[:, None] & (d < DIM))
    tl.store(logs + place, top + tl.log(total), live)


def attend(
    q: Tensor, cache: Tensor, heads: Heads, scale: float, batch: Batch, selected: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, count = q.shape[:2]
    group, block_dim = count // heads.count, power_of_two(heads.dim, _DOT_SIZE)
    if selected is None and rows > len(batch.lengths):
        # As many heads as leave the sums in registers.
        tiles, block_heads = batch.tiles, min(power_of_two(group), 4, max(1, 512 // block_dim))
    else:
        tiles, block_heads = None, _DOT_SIZE
    grid = (rows if tiles is None else len(tiles), heads.count * blocks_of(group, block_heads))
    most_selected = 0 if selected is None else selected.shape[1]
    most_keys = most_selected // heads.blocks.heads * heads.blocks.size or heads.window
    longest = blocks_of(most_keys, PAGE_TOKENS) or blocks_of(batch.reach, heads.stride)
    splits = max(1, min(BUSY_PROGRAMS // (grid[0] * grid[1]), longest, _MOST_SPLITS))
    out, logs = q.new_empty(splits, rows, count, heads.dim), q.new_empty(splits, rows, count, 1)
    _attend_kernel[(*grid, splits)](
        q.contiguous(),
        cache,
        selected,
        batch.positions,
        batch.sequences,
        tiles,
        batch.pages,
        out,
        logs,
        scale,
        rows,
        batch.reach,
        most_selected,
        HEADS=count,
        GROUP=group,
        DIM=heads.dim,
        EXTRA=heads.extra,
        VALUES_AT=heads.values_at,
        WINDOW=heads.window,
        STRIDE=heads.stride,
        SELECTED_BLOCK=heads.blocks.size,
        LAG=heads.blocks.lag,
        CHOICES=heads.blocks.heads,
        CACHE_WIDTH=cache.shape[1],
        PAGE=PAGE_TOKENS,
        BLOCK_TOKENS=1 if tiles is None else TILE_TOKENS,
        BLOCK_HEADS=block_heads,
        BLOCK_DIM=block_dim,
        BLOCK_EXTRA=power_of_two(heads.extra, _DOT_SIZE),
        BLOCK_KEYS=64 if block_dim <= 128 else 32,
        num_warps=4 if block_dim <= 256 else 8,
        num_stages=2,
    )
    if splits == 1:
        return out[0], logs[0]
    total = logs.logsumexp(0)
    return (out * (logs - total).exp()).sum(0), total


@triton.jit(do_not_specialize=["first_row", "reach", "width"])
def _index_kernel(
    q,
    head_weights,
    cache,
    positions,
    sequences,
    pages,
    out,
    first_row,
    reach,
    width,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_PAGES: tl.constexpr,
):
    """score = sum over heads of weight × relu(query · key)."""
    row, first_page = first_row + tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_PAGES
    count = (tl.load(positions + row).to(tl.int32) + 1) // STRIDE
    if first_page * PAGE >= count:
        return
    head, d = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_DIM)[None, :]
    wide = tl.load(
        q + (row * HEADS + head[:, None]) * DIM + d, (head < HEADS)[:, None] & (d < DIM), 0.0
    )
    peak = tl.maximum(tl.max(tl.abs(wide), 1), 1e-30)
    query = (wide / peak[:, None]).to(tl.float16)
    weight = peak
    if head_weights is not None:
        weight *= tl.load(head_weights + row * HEADS + head, head < HEADS, 0.0)
    pages += tl.load(sequences + row) * reach
    out += (row - first_row) * width
    within = tl.arange(0, PAGE)
    for index in range(first_page, tl.minimum(first_page + BLOCK_PAGES, tl.cdiv(count, PAGE))):
        at = index * PAGE + within
        position = at * STRIDE + (STRIDE - 1)
        page = tl.load(pages + position // PAGE, at < count, 0)
        place = page * ((PAGE + STRIDE - 1) // STRIDE) + position % PAGE // STRIDE
        keys = tl.load(cache + place[:, None] * DIM + d, (at < count)[:, None] & (d < DIM), 0.0)
        products = tl.dot(query, tl.trans(keys))
        if head_weights is not None:
            products = tl.maximum(products, 0.0)
        tl.store(out + at, tl.sum(products * weight[:, None], 0), at < count)


def index_scores(
    q: Tensor, head_weights: Tensor | None, cache: Tensor, stride: int, batch: Batch, rows: slice
) -> Tensor:
    count, dim = rows.stop - rows.start, cache.shape[1]
    heads, width = q.shape[1] // dim, max(1, batch.reach * PAGE_TOKENS // stride)
    out = q.new_full((count, width), float("-inf"))
    _index_kernel[count, blocks_of(width, _SCORED_PAGES * PAGE_TOKENS)](
        q.contiguous(),
        None if head_weights is None else head_weights.contiguous(),
        cache,
        batch.positions,
        batch.sequences,
        batch.pages,
        out,
        rows.start,
        batch.reach,
        width,
        STRIDE=stride,
        HEADS=heads,
        DIM=dim,
        PAGE=PAGE_TOKENS,
        BLOCK_HEADS=power_of_two(heads, _DOT_SIZE),
        BLOCK_DIM=power_of_two(dim, _DOT_SIZE),
        BLOCK_PAGES=_SCORED_PAGES,
        num_stages=2,
    )
    return out
