"""What `--to` accepts. Routers and vectors always stay in float."""

from typing import NamedTuple

from ktformats.errors import InputError
from ktformats.files import is_count

CALIBRATION_TOKENS = 16384
SENSITIVITY_TOKENS = 4096  # About so much of the calibration text also goes backwards,
BACKWARD_BATCHES = 4  # in so many batches at a time.
PARITY_TOKENS = 8192  # At most.

KT_NUMA_NODES = 2  # As KTransformers' own converter and server assume.


class Target(NamedTuple):
    dense: str
    expert: str
    layout: str = "tile"

    @property
    def rotates(self) -> bool:
        return self.layout.startswith("tile")

    @property
    def for_ktransformers(self) -> bool:
        return self.layout == "kt"


AUTO = "auto"  # planning/choice.py says what it becomes.
SIZED = "sized"  # What `--size` makes: int8, less what planning/sizing.py takes off.
TARGETS = {
    "amxint8": Target("int8", "int8"),
    "amxint4": Target("int8", "int4"),
    "amxint3": Target("trellis6", "trellis3"),
    "amxint2": Target("trellis5", "trellis2"),
    "marlin": Target("int8", "int4", "marlin"),
    "marlin8": Target("int8", "int8", "marlin"),
    "amxint8+marlin": Target("int8", "int8", "tile+marlin"),
    "amxint4+marlin": Target("int8", "int4", "tile+marlin"),
    "bf16": Target("bf16", "bf16"),
    "kt-int8": Target("bf16", "int8", "kt"),
    "kt-int4": Target("bf16", "int4", "kt"),
}


def target_named(name: str) -> Target:
    return TARGETS["amxint8" if name in (SIZED, AUTO) else name]


def parse_target(name: str) -> str:
    if name.lower() not in (*TARGETS, AUTO):
        raise InputError(f"The target {name!r} is unknown. Use {', '.join(TARGETS)} or {AUTO}.")
    return name.lower()


def parse_numa_nodes(given: int | None, target: str) -> int:
    if given is None:
        return KT_NUMA_NODES
    if not target_named(target).for_ktransformers:
        raise InputError(
            "--numa-nodes is for kt-int8 and kt-int4. Leave it out: this pack suits any machine."
        )
    if not is_count(given, 1):
        raise InputError(f"--numa-nodes must be a whole number, 1 or more, not {given!r}.")
    return given
