"""Gated DeltaNet, in float32. A span that starts at position 0 ignores what its slot held.

The convolution is y[t] = silu(sum over i of weight[i] × x[t − (KERNEL_SIZE − 1) + i]). With
decay a, beta b, and q and k of unit length, each token takes a head's state S through
d = b (v − a Sᵀk) and S = a S + k dᵀ, and reads Sᵀq / √key_dim. Columns of S are independent, so a
program keeps a few in registers for the whole span. In KDA each row of S has its own decay.
"""

import triton
import triton.language as tl
from torch import Tensor

from ktrt.backends.gpu.batch import Batch
from ktrt.backends.gpu.kernels.launch import blocks_of, power_of_two
from ktrt.ops import DeltaState

_BLOCK_CHANNELS = 128
_BLOCK_VALUES = 16


@triton.jit
def _load_span(spans):
    spans += 5 * tl.program_id(0)
    return tl.load(spans), tl.load(spans + 1), tl.load(spans + 2) > 0, tl.load(spans + 3)


@triton.jit
def _load_inputs(x, recent, t, live, continued, CHANNELS: tl.constexpr, KERNEL_SIZE: tl.constexpr):
    """Inputs from before the span come from its slot."""
    before = tl.load(recent + (t + KERNEL_SIZE - 1) * CHANNELS, live & (t < 0), 0.0)
    return tl.where(continued, before, 0.0) + tl.load(x + t * CHANNELS, live & (t >= 0), 0.0)


@triton.jit
def _conv_kernel(
    x,
    weight,
    states,
    spans,
    slots,
    out,
    CHANNELS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_KERNEL: tl.constexpr,
):
    first, length, continued, slot = _load_span(spans)
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside = channel < CHANNELS
    x += first * CHANNELS + channel
    recent = states + slot * ((KERNEL_SIZE - 1) * CHANNELS) + channel
    for start in range(0, length, BLOCK_TOKENS):
        t = start + tl.arange(0, BLOCK_TOKENS)[:, None]
        live = inside & (t < length)
        sums = tl.zeros([BLOCK_TOKENS, BLOCK_CHANNELS], tl.float32)
        for i in tl.static_range(KERNEL_SIZE):
            inputs = _load_inputs(
                x, recent, t + (i + 1 - KERNEL_SIZE), live, continued, CHANNELS, KERNEL_SIZE
            )
            sums += inputs * tl.load(weight + i * CHANNELS + channel, inside, 0.0)
        tl.store(out + (first + t) * CHANNELS + channel, sums * tl.sigmoid(sums), live)

    age = tl.arange(0, BLOCK_KERNEL)[:, None]
    kept = inside & (age < KERNEL_SIZE - 1)
    # After each draft, and last of all in the span's own slot, which the others read.
    for back in range(tl.load(spans + 5 * tl.program_id(0) + 4) + 1):
        end = length - back
        latest = _load_inputs(
            x, recent, end + (1 - KERNEL_SIZE) + age, kept, continued, CHANNELS, KERNEL_SIZE
        )
        tl.debug_barrier()  # Other threads may still be reading the slot.
        target = tl.load(slots + first + end - 1)
        tl.store(states + (target * (KERNEL_SIZE - 1) + age) * CHANNELS + channel, latest, kept)


def conv_silu(x: Tensor, weight: Tensor, states: Tensor, batch: Batch) -> Tensor:
    out = x.new_empty(x.shape)
    _conv_kernel[len(batch.lengths), blocks_of(x.shape[1], _BLOCK_CHANNELS)](
        x.contiguous(),
        weight,
        states,
        batch.spans,
        batch.slots,
        out,
        CHANNELS=x.shape[1],
        KERNEL_SIZE=len(weight),
        BLOCK_CHANNELS=_BLOCK_CHANNELS,
        BLOCK_TOKENS=16 if len(x) > len(batch.lengths) else 1,
        BLOCK_KERNEL=power_of_two(len(weight) - 1),
        num_stages=1,
    )
    return out


@triton.jit
def _delta_kernel(
    mixed,
    decays,
    beta,
    states,
    spans,
    slots,
    out,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
):
    first, length, continued, slot = _load_span(spans)
    head = tl.program_id(1)
    i, j = tl.arange(0, BLOCK_KEYS), tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    has_key, has_value = i < KEY_DIM, j < VALUE_DIM
    inside = has_key[:, None] & has_value[None, :]
    SLOT: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    states += (head * KEY_DIM + i[:, None]) * VALUE_DIM + j[None, :]
    memory = tl.where(continued, tl.load(states + slot * SLOT, inside, 0.0), 0.0)
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    own_key, own_value = head // (HEADS // KEY_HEADS) * KEY_DIM + i, head * VALUE_DIM + j
    for t in range(length):
        row = first + t
        source = mixed + row * (2 * KEYS + HEADS * VALUE_DIM)
        q, k = (
            tl.load(source + own_key, has_key, 0.0),
            tl.load(source + KEYS + own_key, has_key, 0.0),
        )
        v = tl.load(source + 2 * KEYS + own_value, has_value, 0.0)
        q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
        k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
        if PER_CHANNEL:
            memory *= tl.load(decays + (row * HEADS + head) * KEY_DIM + i, has_key, 0.0)[:, None]
        else:
            memory *= tl.load(decays + row * HEADS + head)
        change = (v - tl.sum(memory * k[:, None], 0)) * tl.load(beta + row * HEADS + head)
        memory += k[:, None] * change[None, :]
        read = tl.sum(memory * q[:, None], 0)
        tl.store(out + row * (HEADS * VALUE_DIM) + own_value, read, has_value)
        target = tl.load(slots + row)
        if target >= 0:
            tl.store(states + target * SLOT, memory, inside)


def delta_rule(
    mixed: Tensor,
    decays: Tensor,
    beta: Tensor,
    states: Tensor,
    shape: DeltaState,
    batch: Batch,
) -> Tensor:
    out = mixed.new_empty(len(mixed), shape.heads * shape.value_dim)
    _delta_kernel[len(batch.lengths), shape.heads, blocks_of(shape.value_dim, _BLOCK_VALUES)](
        mixed.contiguous(),
        decays.contiguous(),
        beta.contiguous(),
        states,
        batch.spans,
        batch.slots,
        out,
        KEY_HEADS=shape.key_heads,
        HEADS=shape.heads,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        PER_CHANNEL=decays.shape[2] > 1,
        BLOCK_KEYS=power_of_two(shape.key_dim),
        BLOCK_VALUES=_BLOCK_VALUES,
        num_warps=1,
    )
    return out
