"""Turns the flags of `ktconvert plan` into a machine and a choice of pack."""

import re
from dataclasses import replace

from ktconvert.planning.encodings import Choices
from ktconvert.planning.fit import Machine, this_machine
from ktconvert.targets import AUTO, SIZED, parse_target
from ktformats.errors import InputError
from ktrt.console import parse_size

_LEAST_BYTES = 1000  # A smaller number was meant as gigabytes.


def machine_of(ram: int | None, vram: str | None, cores: int | None) -> Machine:
    """Whatever is not described is this machine's."""
    if ram is not None:
        _bytes("--ram", str(ram))
    no_gpu = vram is not None and re.fullmatch(r"(?i)0+(\.0*)? *([KMGT]I?)?B?", vram.strip())
    here = this_machine(None if vram is None else 0 if no_gpu else _bytes("--vram", vram))
    return replace(here, memory=ram or here.memory, cores=cores or here.cores)


def bandwidth_of(text: str | None) -> int | None:
    return None if text is None else _bytes("--bandwidth", text.removesuffix("/s"))


def choices_of(target: str | None, size: int | None) -> Choices | None:
    """Gives None to leave the choice to the plan."""
    if target is not None and size is not None:
        raise InputError("Give --to or --size, not both.")
    if size is not None:
        return Choices(SIZED, size=_bytes("--size", str(size)))
    if target is None or (target := parse_target(target)) == AUTO:
        return None
    return Choices(target)


def _bytes(flag: str, text: str) -> int:
    try:
        size = parse_size(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
    if size < _LEAST_BYTES:
        raise InputError(f"{flag} {text} means {size} bytes. Give a unit, as in {size}GB.")
    return size
