"""Checks attention's integer kernels at start, which a probe misses with its float cache."""

import numpy as np

from ktformats.errors import CheckError
from ktformats.reader import Pack
from ktrt.backends.native.caches import pages_for
from ktrt.backends.native.device import Device
from ktrt.backends.native.recorder import NativeOps
from ktrt.ops import KvState, Span

_TOKENS, _DIM = 300, 128  # Two segments, with blocks of rows both tall and short.
_LIMIT = 0.05  # Four roundings to a byte give about 0.015.


def check_integer_attention(device: Device, pack: Pack) -> None:
    q, k, v = np.random.default_rng(0).standard_normal((3, _TOKENS, _DIM), np.float32)
    ops = NativeOps(device, pack, _TOKENS, pages := pages_for(_TOKENS), "int8")
    state = KvState("check", 1, _DIM)
    found = ops.attention(ops.given(q), ops.given(k), ops.given(v), state, _DIM**-0.5)
    ops.run([0] * _TOKENS, [Span(0, _TOKENS, 0, range(pages))])

    # Unlike a matrix product, einsum starts no BLAS threads beside the pool.
    weights = np.exp(np.einsum("td,sd->ts", q, k) * _DIM**-0.5) * np.tri(_TOKENS, dtype=np.float32)
    expected = np.einsum("ts,sd->td", weights / weights.sum(1, keepdims=True), v)
    errors = np.linalg.norm(found.array() - expected, axis=1) / np.linalg.norm(expected, axis=1)
    if not errors.max() <= _LIMIT:
        raise CheckError(
            f"Attention over an int8 cache is wrong on the {device.kernels} kernels: the error is "
            f"{errors.max():.3g}, and the limit {_LIMIT}. Pass --kv-cache-dtype f16 or set a lower "
            "KTRT_ISA, and report this."
        )
