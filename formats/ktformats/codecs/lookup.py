"""mxfp4, nvfp4, iq4-nl and iq4-xs: a source's own codes, which index a table of sixteen levels.

A weight is its level × the scale of its run of inputs. In nvfp4, its row's factor multiplies that.
"""

import functools
from abc import abstractmethod
from collections.abc import Mapping

import numpy as np

from ktformats.codecs.exact import Exact
from ktformats.container import Array
from ktformats.groups import Codes
from ktformats.minifloats import E2M1, E4M3, E8M0
from ktformats.sizes import PANEL_OUTPUTS

_IQ4 = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
_EACH = (PANEL_OUTPUTS,)
_PASS_WEIGHTS = 1 << 18  # Scaled while they are still in cache.

Fields = Mapping[str, np.ndarray]


class Lookup(Exact):
    levels: np.ndarray
    run = record_inputs = 32  # The inputs that share a scale, and those that share a record.

    @classmethod
    @abstractmethod
    def scales(cls, fields: Fields) -> np.ndarray:
        """Returns float32 [rows, runs]."""

    @classmethod
    def weights(cls, given: Codes) -> np.ndarray:
        codes, scales = np.ascontiguousarray(given.codes), cls.scales(given.fields)
        values = np.empty(codes.shape, np.float32)
        step = max(1, _PASS_WEIGHTS // codes.shape[1])
        for top in range(0, len(values), step):
            rows = slice(top, top + step)
            # Any mode but "raise" spares numpy a copy of the output.
            _pairs(cls).take(codes[rows].view("<u2"), out=values[rows].view("u8"), mode="wrap")
            runs = values[rows].reshape(*scales[rows].shape, cls.run)
            runs *= scales[rows, :, None]
            if "factor" in given.fields:
                values[rows] *= given.fields["factor"][rows, None]
        return values

    @classmethod
    def is_within(cls, given: Codes, limit: float) -> bool:
        """Whether every weight is surely smaller, judged by the scales alone."""
        with np.errstate(all="ignore"):
            peaks = np.abs(cls.scales(given.fields)).max(axis=1) * given.fields.get("factor", 1)
        return bool((np.abs(peaks) < limit / 128).all())

    @classmethod
    def stored_bits(cls) -> float:
        """For each weight, with its share of the records."""
        return cls.bits + 8 * cls.record.itemsize / PANEL_OUTPUTS / cls.record_inputs

    def fits(self) -> bool:
        return self.storage.shape[-1] % self.record_inputs == 0


class Mxfp4(Lookup):
    encoding = kernel = "mxfp4"
    levels, record = E2M1, np.dtype([("scale", "u1", _EACH)])

    @classmethod
    def scales(cls, fields: Fields) -> np.ndarray:
        return E8M0[fields["scale"]]


class Nvfp4(Lookup):
    encoding = kernel = "nvfp4"
    levels, record = E2M1, np.dtype([("scale", "u1", _EACH)])
    run = record_inputs = 16
    # The kernels read no sign, so a scale that has one is not a number.
    _SCALES = np.where(np.arange(256) < 128, E4M3, np.nan)

    @classmethod
    def scales(cls, fields: Fields) -> np.ndarray:
        return cls._SCALES[fields["scale"]]

    def scale_parts(self, experts: int, panels: int, tiles: int) -> dict[str, Array]:
        factors = Array("F32", (experts, panels, PANEL_OUTPUTS))
        return {"scales": factors} | super().scale_parts(experts, panels, tiles)


class Iq4Nl(Lookup):
    encoding, kernel = "iq4-nl", "iq4_nl"
    levels, record = _IQ4, np.dtype([("scale", "<f2", _EACH)])

    @classmethod
    def scales(cls, fields: Fields) -> np.ndarray:
        return fields["scale"].astype(np.float32)


class Iq4Xs(Lookup):
    encoding, kernel, record_inputs = "iq4-xs", "iq4_xs", 256
    levels = _IQ4
    record = np.dtype([("scale", "<f2", _EACH), ("high", "<u2", _EACH), ("low", "<u4", _EACH)])

    @classmethod
    def scales(cls, fields: Fields) -> np.ndarray:
        runs = np.arange(8, dtype=np.uint32)
        low, high = fields["low"][..., None] >> 4 * runs, fields["high"][..., None] >> 2 * runs
        subscales = (low & 15 | (high & 3) << 4).astype(np.float32) - 32
        return (fields["scale"][..., None] * subscales).reshape(len(subscales), -1)


LOOKUPS = (Mxfp4, Nvfp4, Iq4Nl, Iq4Xs)


@functools.cache
def _pairs(codec: type[Lookup]) -> np.ndarray:
    """Each two codes give both their levels in one 64-bit entry, which halves the look-ups."""
    return codec.levels[np.arange(1 << 12, dtype="<u2").view(np.uint8) & 15].view("u8")
