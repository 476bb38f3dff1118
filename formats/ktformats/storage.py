"""How one tensor is stored: its encoding, rotation and layout, and the parts that follow."""

from dataclasses import dataclass

from ktformats.codecs import CODECS, Codec
from ktformats.container import Array
from ktformats.errors import InputError, require_known
from ktformats.groups import Grouping
from ktformats.sizes import MAX_INPUTS, TILE_INPUTS, round_up

ROTATION_BLOCKS = {"none": 0, "hadamard64": 64, "hadamard128": 128, "permutation": 0}


@dataclass(frozen=True)
class Storage:
    """`shape` is (length,), (outputs, inputs) or (experts, outputs, inputs)."""

    shape: tuple[int, ...]
    encoding: str
    rotation: str
    layout: str
    grouping: Grouping | None = None
    numa_nodes: int | None = None  # The count of slices that each expert is cut into.
    source_codes: bool = False  # Whether a grouped encoding holds the source's own codes.

    @classmethod
    def usual(cls, shape: tuple[int, ...], encoding: str) -> "Storage":
        """The rotation and layout that the CPU kernels want for an encoding."""
        codec = next(c for c in CODECS if c.encoding == encoding and len(shape) in c.ranks)
        rotation = "hadamard64" if round_up(shape[-1], TILE_INPUTS) % 128 else "hadamard128"
        rotation = rotation if rotation in codec.rotations else "none"
        return cls(shape, encoding, rotation, codec.layouts[0])

    def __post_init__(self) -> None:
        require_known("encoding", self.encoding, [codec.encoding for codec in CODECS])
        require_known("rotation", self.rotation, ROTATION_BLOCKS)
        require_known("layout", self.layout, [each for codec in CODECS for each in codec.layouts])
        given = tuple(f for f in ("grouping", "numa_nodes") if getattr(self, f) is not None)
        if (
            not (codec := self._codec_type())
            or len(self.shape) not in codec.ranks
            or self.rotation not in codec.rotations
            or given != codec.fields
            or not self.codec.fits()
            or (self.block and self.padded_shape[-1] % self.block)
        ):
            raise InputError(
                f"{self.encoding}, {self.rotation} and {self.layout} "
                f"cannot store the shape {list(self.shape)}"
            )
        if len(self.shape) > 1 and self.shape[-1] > MAX_INPUTS:
            raise InputError(f"{self.shape[-1]} inputs are beyond the limit of {MAX_INPUTS}")

    def _codec_type(self) -> type[Codec] | None:
        named = (codec for codec in CODECS if codec.encoding == self.encoding)
        return next((codec for codec in named if self.layout in codec.layouts), None)

    @property
    def codec(self) -> Codec:
        codec = self._codec_type()
        assert codec
        return codec(self)

    @property
    def block(self) -> int:
        """The size of the Hadamard blocks, or 0."""
        return ROTATION_BLOCKS[self.rotation]

    @property
    def permuted(self) -> bool:
        return self.rotation == "permutation"

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    @property
    def slices(self) -> int:
        """Each expert is cut into so many narrower ones, whose outputs add."""
        return self.numa_nodes or 1

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return self.codec.padded_shape

    @property
    def parts(self) -> dict[str, Array]:
        return self.codec.parts

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())
