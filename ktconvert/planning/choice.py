"""Turns `--to auto`, and `--to amxint4` of a GGUF, into a target or a size, and says why."""

from dataclasses import replace

from ktconvert.planning import fit
from ktconvert.planning.encodings import Choices, is_four_bit, plan_files, storages
from ktconvert.planning.sizing import TooSmallError, folder_bytes, small_files_bytes
from ktconvert.sources import Source
from ktconvert.targets import AUTO, SIZED
from ktrt.console import size_text

GROWTH = 1.1  # Of a GGUF.
SMALLEST_SOUND = "amxint2"


def choose(source: Source, asked: Choices) -> tuple[Choices, list[str]]:
    """Gives the choices to convert with, and sentences that explain them."""
    if asked.target == "amxint4" and not (asked.requantize or asked.overrides):
        usual = _tensor_bytes(source, replace(asked, requantize=True))
        return _within_growth(source, asked, usual)
    if asked.target != AUTO:
        return asked, []
    first = replace(asked, target="amxint4" if is_four_bit(source) else "amxint8")
    choices, notes = _within_growth(source, first, 0)
    machine = fit.this_machine()
    memory = f"this machine's {size_text(machine.memory)} of memory"
    if serving(source, choices, machine).fits:
        return choices, [f"Chose {choices.label}, which fits in {memory}.", *notes]
    too_large = f"{choices.label} would not fit in {memory}"
    if sized := largest_that_fits(source, choices, machine):
        most = "the most that leaves room for a context"
        return sized, [f"Chose --size {sized.label}, {most}: {too_large}."]
    sound = replace(asked, target=SMALLEST_SOUND)
    if serving(source, sound, machine).fits:
        return sound, [f"Chose {SMALLEST_SOUND}: {too_large}."]
    if _tensor_bytes(source, sound) < _tensor_bytes(source, choices):
        choices, notes = sound, []
    paged = f"No sound pack of this model fits in {memory}, so it will be read from disk, slowly."
    return choices, [f"{paged} Chose {choices.label}, the smallest.", *notes]


def serving(source: Source, choices: Choices, machine: fit.Machine) -> fit.Serving:
    return fit.Serving(source.model, fit.PlannedPack.of(plan_files(source, choices)), machine)


def largest_that_fits(source: Source, too_large: Choices, machine: fit.Machine) -> Choices | None:
    """The room depends on the mix, which decides the cache's type and the GPU's plan. So this tries
    the room beside a wide pack and beside the smallest sound one."""
    smallest = replace(too_large, target=SMALLEST_SOUND, size=None)
    wide, narrow = (serving(source, each, machine) for each in (too_large, smallest))
    least = narrow.pack.nbytes + small_files_bytes(source)
    rooms = {_rounded(min(each.largest_pack(), wide.pack.nbytes)) for each in (wide, narrow)}
    sizes = sorted((room for room in rooms if room >= least), reverse=True)
    mixes = (replace(too_large, target=SIZED, size=size) for size in sizes)
    return next((mix for mix in mixes if serving(source, mix, machine).fits), None)


def _within_growth(source: Source, choices: Choices, usual: int) -> tuple[Choices, list[str]]:
    """`usual` is what the target takes from a float source, if the user has asked for that."""
    stored = sum(map(source.stored_bytes, source.model.weights))
    gguf = "gguf" in (source.format, source.experts_location and source.experts_location.format)
    if not gguf or (planned := _tensor_bytes(source, choices)) <= GROWTH * max(stored, usual):
        return choices, []
    size, small = int(GROWTH * stored), small_files_bytes(source)
    if small > stored // 20:  # In a small model, the tokenizer and the report take the tenth.
        size += folder_bytes(source, plan_files(source, choices)) - planned
    sized = replace(choices, target=SIZED, size=_rounded(max(size, usual + small)))
    try:
        plan_files(source, sized)
        limit = "a tenth over the GGUF" if size >= usual + small else f"what {choices.target} takes"
    except TooSmallError as error:
        sized, limit = replace(sized, size=error.least), "2 bits a weight, the fewest there are"
    return sized, [
        f"To add no error, this pack would take {size_text(planned)}, where the source has "
        f"{size_text(stored)}. It is held to {sized.label}: {limit}. --size sets another limit."
    ]


def _tensor_bytes(source: Source, choices: Choices) -> int:
    return sum(each.nbytes for each in storages(plan_files(source, choices)).values())


def _rounded(size: int) -> int:
    """Rounds down to three digits, so that the pack's name is short."""
    return size - size % 10 ** max(0, len(str(size)) - 3)
