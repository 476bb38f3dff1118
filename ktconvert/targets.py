"""What `--to` accepts. Routers and vectors always stay in float."""

from typing import NamedTuple

from ktformats.errors import InputError

CALIBRATION_TOKENS = 16384
PARITY_TOKENS = 8192  # At most.

KT_NUMA_NODES = 2  # As KTransformers' own converter and server assume.


class Target(NamedTuple):
    dense: str
    expert: str
    layout: str = "tile"

    @property
    def rotates(self) -> bool:
        return self.layout.startswith("tile")


AUTO = "auto"  # amxint4 for a 4-bit source, otherwise amxint8.
TARGETS = {
    "amxint8": Target("int8", "int8"),
    "amxint4": Target("int8", "int4"),
    "marlin": Target("int8", "int4", "marlin"),
    "marlin8": Target("int8", "int8", "marlin"),
    "amxint8+marlin": Target("int8", "int8", "tile+marlin"),
    "amxint4+marlin": Target("int8", "int4", "tile+marlin"),
    "bf16": Target("bf16", "bf16"),
    "kt-int8": Target("bf16", "int8", "kt"),
    "kt-int4": Target("bf16", "int4", "kt"),
}


def parse_target(name: str) -> str:
    if name.lower() not in (*TARGETS, AUTO):
        raise InputError(f"The target {name!r} is unknown. Use {', '.join(TARGETS)} or {AUTO}.")
    return name.lower()
