"""How one tensor is stored: its encoding, rotation and layout, and the parts that follow."""

from dataclasses import dataclass

from ktformats.container import Array
from ktformats.errors import InputError

PANEL_OUTPUTS = 16
TILE_INPUTS = 64
GROUP_INPUTS = 32
MAX_INPUTS = 131072  # Keeps a row's integer sum within int32.

ROTATION_BLOCKS = {"none": 0, "hadamard64": 64, "hadamard128": 128}
LAYOUTS_OF_ENCODING = {
    "int8": ("tile",),
    "int4": ("tile",),
    "bf16": ("panel",),
    "f32": ("panel", "plain"),
}


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


@dataclass(frozen=True)
class Storage:
    """`shape` is (length,), (outputs, inputs) or (experts, outputs, inputs)."""

    shape: tuple[int, ...]
    encoding: str
    rotation: str
    layout: str

    @classmethod
    def usual(cls, shape: tuple[int, ...], encoding: str) -> "Storage":
        """The rotation and layout that the CPU kernels want for an encoding."""
        if len(shape) == 1:
            return cls(shape, encoding, "none", "plain")
        if "tile" not in LAYOUTS_OF_ENCODING[encoding]:
            return cls(shape, encoding, "none", "panel")
        block = 64 if round_up(shape[-1], TILE_INPUTS) % 128 else 128
        return cls(shape, encoding, f"hadamard{block}", "tile")

    def __post_init__(self) -> None:
        layouts = {layout for each in LAYOUTS_OF_ENCODING.values() for layout in each}
        for kind, name, known in (
            ("encoding", self.encoding, LAYOUTS_OF_ENCODING),
            ("rotation", self.rotation, ROTATION_BLOCKS),
            ("layout", self.layout, layouts),
        ):
            if name not in known:
                raise InputError(f"the {kind} {name!r} is unknown to this version; upgrade ktrt")
        ranks = (1,) if self.layout == "plain" else (2, 3)
        if (
            self.layout not in LAYOUTS_OF_ENCODING[self.encoding]
            or len(self.shape) not in ranks
            or (self.block and (self.layout != "tile" or self.padded_shape[-1] % self.block))
        ):
            raise InputError(
                f"{self.encoding}, {self.rotation} and {self.layout} "
                f"cannot store the shape {list(self.shape)}"
            )
        if self.layout != "plain" and self.shape[-1] > MAX_INPUTS:
            raise InputError(f"{self.shape[-1]} inputs are beyond the limit of {MAX_INPUTS}")

    @property
    def block(self) -> int:
        """The size of the Hadamard blocks, or 0."""
        return ROTATION_BLOCKS[self.rotation]

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    @property
    def padded_shape(self) -> tuple[int, ...]:
        if self.layout == "plain":
            return self.shape
        *stack, outputs, inputs = self.shape
        unit = TILE_INPUTS if self.layout == "tile" else 1
        return (*stack, round_up(outputs, PANEL_OUTPUTS), round_up(inputs, unit))

    @property
    def parts(self) -> dict[str, Array]:
        """Each part of a matrix leads with [experts, panels], so a run of panels is contiguous."""
        if self.layout == "plain":
            return {"values": Array("F32", self.shape)}
        outputs, inputs = self.padded_shape[-2:]
        panels = (self.experts, outputs // PANEL_OUTPUTS)
        if self.layout == "panel":
            return {"values": Array(self.encoding.upper(), (*panels, inputs, PANEL_OUTPUTS))}
        tiles = (*panels, inputs // TILE_INPUTS)
        lines = 16 if self.encoding == "int8" else 8
        parts = {
            "codes": Array("U8", (*tiles, lines, PANEL_OUTPUTS, 4)),
            "scales": Array("F32", (*panels, PANEL_OUTPUTS)),
        }
        if self.encoding == "int4":
            parts["subscales"] = Array("I8", (*tiles, PANEL_OUTPUTS, TILE_INPUTS // GROUP_INPUTS))
        return parts

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())
