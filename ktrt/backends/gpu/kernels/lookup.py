"""The levels and scales of MXFP4, NVFP4, IQ4_NL and IQ4_XS, worked out in registers."""

import triton
import triton.language as tl

from ktformats.codecs.lookup import Iq4Nl
from ktformats.minifloats import E2M1
from ktrt.backends.gpu.matrix import Matrix

FP4, IQ4 = tl.constexpr(1), tl.constexpr(2)

# Each word holds four levels, plus 128.
_IQ4_0, _IQ4_4, _IQ4_8, _IQ4_12 = map(
    tl.constexpr, (Iq4Nl.levels + 128).astype("u1").view("<i4").tolist()
)


def levels_of(matrix: Matrix) -> int:
    """FP4, IQ4, or 0 where the levels are evenly spaced."""
    if matrix.lookup is None:
        return 0
    return (FP4 if matrix.lookup.levels is E2M1 else IQ4).value


@triton.jit
def fp4_levels(words):
    """Gives 2^-14 of the lowest nibble's level: it becomes the low exponents of a float16."""
    bits = (words & 7) << 9 | (words & 8) << 12
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def fp4_scales(octets, GROUP: tl.constexpr):
    """Gives 2^14 times each scale, which is E8M0 for a group of 32 and otherwise E4M3."""
    if GROUP == 32:
        scales = (octets.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 2.0**14
    else:
        scales = (octets.to(tl.int16) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**22
    return scales


@triton.jit
def iq4_bytes(words):
    """The lowest byte is the lowest nibble's level, plus 128."""
    later = words & 4 != 0
    lower, upper = tl.where(later, _IQ4_4, _IQ4_0), tl.where(later, _IQ4_12, _IQ4_8)
    return tl.where(words & 8 != 0, upper, lower) >> (words & 3) * 8
