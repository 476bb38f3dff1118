"""The packs that are worth weighing for a model and a machine."""

from dataclasses import dataclass

from ktconvert.forecast.subject import Subject
from ktconvert.planning.choice import choose, largest_that_fits
from ktconvert.planning.encodings import Choices, is_four_bit, plan_files
from ktconvert.planning.fit import Machine, PlannedPack, Serving
from ktconvert.planning.sizing import Files
from ktconvert.sources import Source
from ktformats.reader import Pack

_TARGETS = ("amxint8", "amxint4", "amxint3", "amxint2")  # The most accurate first.


@dataclass(frozen=True)
class Candidate:
    target: str
    size: int | None  # What `--size` would be given.
    serving: Serving
    files: Files | None = None  # None for a pack that exists.
    mixed: bool = False  # Whether its conversion measures where the bits should go.

    @property
    def nbytes(self) -> int:
        return self.serving.pack.nbytes


def weigh(
    subject: Subject, machine: Machine, asked: Choices | None
) -> tuple[list[Candidate], Candidate | None, Candidate]:
    """Gives all, largest first; the most accurate that fits; and the one to answer for."""
    source = subject.source
    wanted = _planned(source, machine, asked) if asked else None
    usual = [
        wanted if wanted and asked == Choices(name) else _planned(source, machine, Choices(name))
        for name in _TARGETS
    ]
    # amxint4 keeps a 4-bit source's own codes, so more bytes buy it no accuracy.
    worthwhile = usual[is_four_bit(source) :]
    first = Choices(worthwhile[0].target)
    if not worthwhile[0].serving.fits and (sized := largest_that_fits(source, first, machine)):
        worthwhile.append(wanted if wanted and asked == sized else _planned(source, machine, sized))
    best = max((each for each in worthwhile if each.serving.fits), key=_bytes, default=None)
    given = _existing(source, machine, subject.pack) if subject.pack else None
    listed = {id(each): each for each in (given, wanted, *usual, *worthwhile) if each}
    every = sorted(listed.values(), key=_bytes, reverse=True)
    return every, best, wanted or given or best or min(usual, key=_bytes)


def _bytes(candidate: Candidate) -> int:
    return candidate.nbytes


def _planned(source: Source, machine: Machine, asked: Choices) -> Candidate:
    choices, _ = choose(source, asked)
    files = plan_files(source, choices)
    serving = Serving(source.model, PlannedPack.of(files), machine)
    return Candidate(asked.target, asked.size, serving, files, bool(choices.size))


def _existing(source: Source, machine: Machine, pack: Pack) -> Candidate:
    held = {name: pack.storage(name) for name in pack.manifest.tensors}
    planned = PlannedPack(held, pack.nbytes, pack.routing_counts())
    return Candidate(pack.description.target, None, Serving(source.model, planned, machine))
