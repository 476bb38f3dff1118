"""The packs that are worth weighing for a model and a machine."""

from dataclasses import dataclass
from pathlib import Path

from ktconvert.forecast.fit import Machine, PlannedPack, Serving
from ktconvert.forecast.subject import Subject
from ktconvert.planning.encodings import Choices, Files, is_four_bit, plan_files, storages
from ktconvert.targets import TARGETS
from ktformats.reader import Pack
from ktformats.writer import PackWriter

_TARGETS = ("amxint8", "amxint4", "amxint3", "amxint2")  # The most accurate first.


@dataclass(frozen=True)
class Candidate:
    target: str
    size: int | None  # What `--size` would be given.
    files: Files | None  # None for a pack that exists.
    serving: Serving

    @property
    def nbytes(self) -> int:
        return self.serving.pack.nbytes


def weigh(
    subject: Subject, machine: Machine, asked: Choices | None
) -> tuple[list[Candidate], Candidate | None, Candidate]:
    """Gives all, largest first; the most accurate that fits; and the one to answer for."""
    wanted = _planned(subject, machine, asked) if asked else None
    usual = [
        wanted if wanted and asked == Choices(name) else _planned(subject, machine, Choices(name))
        for name in _TARGETS
        if name in TARGETS
    ]
    # amxint4 keeps a 4-bit source's own codes, so more bytes buy it no accuracy.
    worthwhile = usual[is_four_bit(subject.source) :]
    best = max((each for each in worthwhile if each.serving.fits), key=_bytes, default=None)
    given = _existing(subject, machine, subject.pack) if subject.pack else None
    listed = {id(each): each for each in (given, wanted, *usual, *worthwhile) if each}
    every = sorted(listed.values(), key=_bytes, reverse=True)
    return every, best, wanted or given or best or min(usual, key=_bytes)


def _bytes(candidate: Candidate) -> int:
    return candidate.nbytes


def _planned(subject: Subject, machine: Machine, choices: Choices) -> Candidate:
    files = plan_files(subject.source, choices)
    pack = PlannedPack(storages(files), PackWriter(Path(), files).nbytes)
    return Candidate(choices.target, None, files, Serving(subject.source.model, pack, machine))


def _existing(subject: Subject, machine: Machine, pack: Pack) -> Candidate:
    held = {name: pack.storage(name) for name in pack.manifest.tensors}
    planned = PlannedPack(held, pack.nbytes, pack.routing_counts())
    serving = Serving(subject.source.model, planned, machine)
    return Candidate(pack.description.target, None, None, serving)
