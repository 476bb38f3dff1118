"""llama.cpp's `samplers`: which of them apply, and in what order."""

from typing import Annotated, Any

from pydantic import Field

from ktrt.engine.samplers import FILTERS
from ktrt.validation import Tagged

MAX_SAMPLERS = 32
LLAMA_CPP_ORDER = ["penalties", "dry", *FILTERS, "temperature"]

# A list of names, or a text of letters or of names with semicolons.
Samplers = Annotated[
    Annotated[list[str], Field(max_length=MAX_SAMPLERS)]
    | Annotated[str, Field(max_length=16 * MAX_SAMPLERS)]
    | None,
    Tagged,
]

_ALIASES = dict(zip("edskypmxti", [*LLAMA_CPP_ORDER, "infill"], strict=True)) | {
    "nucleus": "top_p",
    "temp": "temperature",
    **dict.fromkeys(("typ", "typical", "typical_p"), "typ_p"),
}
_NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def sampler_names(given: list[str] | str) -> list[str]:
    if isinstance(given, str):
        is_names = ";" in given or given in _ALIASES.values()
        given = (given.split(";") if is_names else list(given))[:MAX_SAMPLERS]
    names = (name.strip().replace("-", "_") for name in given)
    return [_ALIASES.get(name, name) for name in names if name]


def unknown_samplers(names: list[str]) -> list[str]:
    return [name for name in names if name not in _ALIASES.values()]


def ordered(names: list[str]) -> dict[str, Any]:
    """Gives the order as fields of `Sampling`. The penalties and DRY come first, if named."""
    chosen: dict[str, Any] = {"samplers": names}
    if "penalties" not in names:
        chosen |= _NO_PENALTIES
    return chosen if "dry" in names else chosen | {"dry_multiplier": 0}
