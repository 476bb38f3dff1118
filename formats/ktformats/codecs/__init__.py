"""The table of encodings. Nothing outside this package interprets an encoding's name."""

from ktformats.codecs.base import Codec
from ktformats.codecs.floats import F32, Bf16, Vector
from ktformats.codecs.int4 import Int4
from ktformats.codecs.int4_exact import Int4Exact
from ktformats.codecs.int8 import Int8
from ktformats.codecs.ktransformers import KtInt4, KtInt8
from ktformats.codecs.lookup import LOOKUPS
from ktformats.codecs.marlin import MarlinInt4, MarlinInt8
from ktformats.codecs.trellis import TRELLISES

CODECS: list[type[Codec]] = [*TRELLISES, Int4, Int8, Int4Exact, *LOOKUPS, Bf16, F32, Vector]
CODECS += [MarlinInt4, MarlinInt8, KtInt4, KtInt8]


def settable() -> dict[str, type[Codec]]:
    """The encodings that `--set` and a target may name."""
    return {codec.encoding: codec for codec in CODECS if codec.settable}
