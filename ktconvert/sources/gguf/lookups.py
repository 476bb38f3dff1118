"""The ggml types whose codes index a table, as the codes and scales that a pack keeps."""

import numpy as np

from ktconvert.sources.gguf.ik import nonlinear_interleaved
from ktconvert.sources.gguf.ik.layout import Layout
from ktformats.codecs.lookup import Iq4Nl, Iq4Xs, Lookup, Mxfp4, Nvfp4
from ktformats.groups import Codes

LOOKUPS: dict[str, type[Lookup]] = {
    **dict.fromkeys(("MXFP4", "MXFP4_R8"), Mxfp4),
    **dict.fromkeys(("IQ4_NL", "IQ4_NL_R4"), Iq4Nl),
    **dict.fromkeys(("IQ4_XS", "IQ4_XS_R8"), Iq4Xs),
    "NVFP4": Nvfp4,
}

# Codes are in words, so that eight are split at once.
_BLOCKS = {
    Mxfp4: np.dtype([("scale", "u1"), ("codes", "<u8", 2)]),
    Nvfp4: np.dtype([("scale", "u1", 4), ("codes", "<u8", 4)]),
    Iq4Nl: np.dtype([("scale", "<f2"), ("codes", "<u8", 2)]),
    Iq4Xs: np.dtype([("scale", "<f2"), ("high", "<u2"), ("low", "<u4"), ("codes", "<u8", 16)]),
}


def split_codes(data: np.ndarray, codec: type[Lookup], layout: Layout | None) -> Codes:
    """Takes bytes [rows, row]. A run's first half is in the low nibbles."""
    if layout:
        return nonlinear_interleaved.split_codes(data, layout)
    rows, blocks = len(data), data.view(_BLOCKS[codec])
    fields: dict[str, np.ndarray] = {
        name: blocks[name].reshape(rows, -1) for name in codec.record.names or ()
    }
    if codec is Nvfp4:
        fields["factor"] = np.ones(rows, np.float32)
    words, nibbles = blocks["codes"].reshape(-1, codec.run // 16), np.uint64(0x0F0F_0F0F_0F0F_0F0F)
    codes = np.stack([words & nibbles, words >> 4 & nibbles], axis=1)
    return Codes(codes.view(np.uint8).reshape(rows, -1), fields)
