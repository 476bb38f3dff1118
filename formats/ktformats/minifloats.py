"""The value of each code of the floats of eight bits and fewer."""

import numpy as np

_BYTE = np.arange(256, dtype=np.uint16)

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
E5M2 = (_BYTE << 8).view(np.float16).astype(np.float32)  # The upper half of a float16.
# Moved into a float16, whose exponent's bias is larger by 8. E4M3 has no infinity.
E4M3 = ((_BYTE & 0x80) << 8 | (_BYTE & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
E4M3[[0x7F, 0xFF]] = np.nan
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
