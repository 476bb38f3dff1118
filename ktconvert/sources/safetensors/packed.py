"""Tensors of packed integer codes: compressed-tensors, AWQ and GPTQ.

A weight is scale × (code − zero). Opening trusts the config, and each read checks what it trusted.
"""

import functools

import numpy as np

from ktconvert.sources.safetensors.arrays import FLOAT_TYPES, ArrayTensor, Parts
from ktconvert.sources.safetensors.quantization import COMPRESSED, Packing
from ktconvert.sources.safetensors.scaled import multiply_runs
from ktconvert.sources.safetensors.words import LAYOUTS, Layout
from ktformats.errors import InputError
from ktformats.groups import Codes, Grouping
from ktformats.sizes import GROUP_INPUTS, TILE_INPUTS, round_up

_INTEGER_TYPES = ("I32", "I64")


class PackedTensor(ArrayTensor):
    def __init__(self, parts: Parts, packing: Packing, shape: tuple[int, ...]) -> None:
        super().__init__(parts)
        self.shape, self._packing, self._layouts = shape, packing, LAYOUTS[packing.method]
        self.kind = f"INT{packing.bits}" if packing.method == COMPRESSED else packing.method
        self.code_bits = packing.bits + 8 * parts["scales"].nbytes / (shape[0] * shape[1])
        self._group = min(packing.group, shape[1])
        self._middle = 1 << packing.bits - 1
        whole_row = self._group == shape[1]
        self._reordered = "order" in parts and packing.reordered is not False and not whole_row
        run = round_up(shape[1], TILE_INPUTS) if whole_row else self._group
        if packing.bits == 4 and run % GROUP_INPUTS == 0:
            offset = "centre" if packing.symmetric else "zero"
            self.grouping = Grouping(run, parts["scales"].dtype.lower(), offset)
            self.permuted = self._reordered

    @staticmethod
    def fits(parts: Parts, packing: Packing, shape: tuple[int, ...]) -> bool:
        if len(shape) != 2:
            return False
        (outputs, inputs), bits, layouts = shape, packing.bits, LAYOUTS[packing.method]
        groups = -(-inputs // packing.group)
        scales = layouts.scales.shape(outputs, groups, bits)
        allowed: dict[str, list[tuple[str, tuple[int, ...]]]] = {
            "codes": [("I32", layouts.codes.shape(outputs, inputs, bits))],
            "scales": [(dtype, scales) for dtype in FLOAT_TYPES],
            "zeros": [("I32", layouts.zeros.shape(outputs, groups, bits))],
            "order": [(dtype, (inputs,)) for dtype in _INTEGER_TYPES],
            "shape": [(dtype, (2,)) for dtype in _INTEGER_TYPES],
            "bias": [(dtype, (outputs,)) for dtype in FLOAT_TYPES],
        }
        if packing.method == COMPRESSED:
            allowed["zeros"].append(("I8", scales))  # Its older versions do not pack them.
        return (
            parts["codes"].name.endswith("_packed") == (packing.method == COMPRESSED)
            and ("zeros" in parts or packing.symmetric)
            and ("order" in parts or not packing.reordered or groups == 1)
            and all((p.dtype, p.shape) in allowed.get(role, ()) for role, p in parts.items())
        )

    def read(self, start: int, stop: int) -> np.ndarray:
        codes, scales, zeros, order = self._read_parts(start, stop)
        if zeros is None:
            values = np.subtract(codes, self._middle, dtype=np.float32)
        else:
            spread = zeros.repeat(self._group, axis=1)[:, : self.shape[1]]
            values = np.subtract(codes, spread, dtype=np.float32)
        multiply_runs(values, self._parts["scales"].to_floats(scales), self._group)
        return values if order is None else values.take(np.argsort(order), axis=1)

    def read_codes(self, start: int, stop: int) -> Codes:
        codes, scales, zeros, order = self._read_parts(start, stop)
        return Codes(codes, {"scale": scales} | ({} if zeros is None else {"zero": zeros}), order)

    def read_again(self, start: int, stop: int) -> np.ndarray:
        import torch

        parts, bits, inputs = self._parts, self._packing.bits, self.shape[1]
        group = torch.arange(inputs) // self._group
        if "order" in parts and (stored := parts["order"].by_library().long()).max() >= 0:
            group = stored
        codes = self._layouts.codes.read_again(parts["codes"], start, stop, bits)[:, :inputs]
        scales = self._layouts.scales.read_again(parts["scales"], start, stop, bits).float()
        group = group.expand(len(codes), -1)
        if "zeros" in parts:
            layout, shift = self._zeros_layout()
            zeros = layout.read_again(parts["zeros"], start, stop, bits).int()
            codes = codes - ((zeros + shift) % 2**bits).gather(1, group)
        else:
            codes = codes - 2 ** (bits - 1)
        return scales.gather(1, group).mul_(codes).numpy()

    def _read_parts(
        self, start: int, stop: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None]:
        """Codes sorted by group, raw scales, zero points unless symmetric, and the order if any."""
        parts, bits = self._parts, self._packing.bits
        if "shape" in parts and (stated := parts["shape"].flat().tolist()) != list(self.shape):
            raise self._contradiction("shape", f"is {stated}, and not {list(self.shape)}")
        if "bias" in parts and not parts["bias"].is_zero():
            raise self._contradiction("bias", "is not zero, and this layer should have no bias")
        codes = self._layouts.codes.read(parts["codes"], start, stop, bits)[:, : self.shape[1]]
        scales = self._layouts.scales.read(parts["scales"], start, stop, bits)
        if (order := self._order()) is not None:
            codes = codes.take(order, axis=1)
        return codes, scales, self._zeros(start, stop), order

    def _zeros_layout(self) -> tuple[Layout, int]:
        """The zero points' layout, and what to add to them, modulo the number of codes."""
        if self._parts["zeros"].dtype == "I8":
            return self._layouts.scales, self._middle
        return self._layouts.zeros, self._zeros_shift

    @functools.cached_property
    def _zeros_shift(self) -> int:
        """Symmetric GPTQ weights have the middle zero point, which vLLM takes without reading it.
        So files are in use, such as Qwen3.5's, that do not store it as their format says."""
        if self._packing.maybe_symmetric:
            zeros, outputs = self._parts["zeros"], self.shape[0]
            stored = self._layouts.zeros.read(zeros, 0, outputs, self._packing.bits)
            for shift in (0, 1):
                if (stored == self._middle - shift).all():
                    return shift
        return int(self._packing.zeros_less_one)

    def _zeros(self, start: int, stop: int) -> np.ndarray | None:
        if "zeros" not in self._parts:
            return None
        layout, shift = self._zeros_layout()
        stored = layout.read(self._parts["zeros"], start, stop, self._packing.bits)
        zeros = (stored.view(np.uint8) + shift) & (2 * self._middle - 1)
        if not self._packing.symmetric:
            return zeros
        if (zeros != self._middle).any():
            found = zeros[zeros != self._middle][0]
            cause = f"holds the zero point {found}, and symmetric weights have {self._middle}"
            raise self._contradiction("zeros", cause)
        return None

    def _order(self) -> np.ndarray | None:
        if "order" not in self._parts:
            return None
        groups, in_turn = self._parts["order"].flat(), np.arange(self.shape[1]) // self._group
        if self._packing.method == COMPRESSED and (groups == -1).all():  # It was never filled in.
            groups = in_turn
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], in_turn):
            raise self._contradiction("order", f"does not make groups of {self._group} inputs")
        if not self._reordered and not np.array_equal(groups, in_turn):
            raise self._contradiction("order", "reorders the inputs, and desc_act does not say so")
        return order if self._reordered else None

    def _contradiction(self, role: str, cause: str) -> InputError:
        part = self._parts[role]
        return InputError(
            f"{part.path}: {part.name} {cause}. "
            "Use the config that came with these weights, or download them again."
        )
