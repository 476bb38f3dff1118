"""Brings one entry of ktrt's cache up to date: `python -m ktconvert.cache ENTRY_FILE REQUEST`.

A pack is named by what its source holds, so files that are only touched or moved keep their pack.
"""

import hashlib
import json
import os
import re
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import xxhash

from ktconvert import archives
from ktconvert.conversion import Options, run_conversion
from ktconvert.sources import config_folder, open_source
from ktconvert.sources.locate import HubId, is_hub_id, locate, source_name, with_revision
from ktconvert.sources.metadata import METADATA_FILES, files_read
from ktconvert.workers import Workers
from ktformats.destination import remove_pack
from ktformats.errors import CheckError, InputError
from ktformats.files import stamp
from ktformats.manifest import VERSION, digest, is_pack
from ktformats.reader import has_failed
from ktrt.backends.native.device import usable_threads
from ktrt.cache_entries import Entry
from ktrt.console import notice, progress, run_command


def refresh(entry_file: Path, request: dict[str, Any]) -> None:
    cache, before = entry_file.parents[1], Entry.read(entry_file)
    given = with_revision(request.pop("source"), request.pop("revision", None))
    fingerprint = _Fingerprint(before, usable_threads(request["threads"]))
    asked, mtp = Options(request.get("target"), size=request.get("size")), not request.get("no_mtp")
    target = asked.choices.label
    config, experts = fingerprint.config(request.get("config")), request.get("experts_from")
    mmproj = Path(request["mmproj"]) if "mmproj" in request else None
    source = fingerprint.source(given, config, mmproj, mtp)
    experts = experts and fingerprint.source(experts, None, None, mtp, experts=True)
    key = digest([VERSION, asked.size or target, mtp, fingerprint.contents])

    entry, archived = fingerprint.entry, archives.is_archive(Path(source))
    entry.name = None if archived else source_name(given)
    label = re.sub(r"[^\w.-]", "_", f"{source_name(given).rpartition('/')[2][:60]}-{target}")
    pack = min(filter(is_pack, cache.glob(f"*-{key}")), default=cache / f"{label}-{key}")
    entry.earlier = sorted({before.pack, *before.earlier} - {"", pack.name})
    if is_pack(pack):
        for text in fingerprint.notes:  # An adapter may have been put beside the weights.
            notice(text)
    else:
        # Only a good pack is worth its room until this one passes.
        entry.earlier = _remove_unused(entry_file, entry.earlier, keep_good=True)
        replace(entry, earlier=[*entry.earlier, pack.name]).write(entry_file)
        try:
            if archived:
                archives.unpack(Path(source), pack, asked.target, False, size=asked.size)
            else:
                options = replace(asked, output=pack, config=config, mmproj=mmproj, mtp=mtp)
                options = replace(options, experts_from=experts, threads=request["threads"])
                run_conversion(source, options)
        except CheckError:
            if not is_pack(pack):  # Otherwise ktrt refuses it, unless told to skip its checks.
                raise
        if not all(map(entry.is_untouched, entry.checksums)):
            remove_pack(pack)
            raise InputError("The source changed while it was being converted. Run this again.")
    entry.pack = pack.name
    entry.earlier = _remove_unused(entry_file, entry.earlier, keep_good=has_failed(pack))
    entry.write(entry_file)


def _remove_unused(entry_file: Path, names: list[str], keep_good: bool) -> list[str]:
    """Removes those packs that no other entry names, and returns the ones still in our care."""
    others = [Entry.read(each) for each in entry_file.parent.glob("*.json") if each != entry_file]
    used = {name for entry in others for name in (entry.pack, *entry.earlier)}
    kept = []
    for pack in (entry_file.parents[1] / Path(name).name for name in names if name not in used):
        if keep_good and is_pack(pack) and not has_failed(pack):
            kept.append(pack.name)
        else:
            notice(f"Removing {pack}, which was made from an earlier state of this model.")
            remove_pack(pack)
    return kept


class _Fingerprint:
    """Gathers what the sources hold. A hub id comes back fixed to the commit that was seen."""

    def __init__(self, before: Entry, threads: int) -> None:
        self._before, self.threads = before, threads
        self.entry = Entry()
        self.contents: list[list[str]] = []
        self.notes: list[str] = []

    def config(self, given: str | None) -> Path | None:
        if given is None:
            return None
        folder = config_folder(given)
        if is_hub_id(given):
            self.entry.commits[HubId.parse(given).repository] = folder.name
        else:
            self._stamp(folder)
        self._read(files_read(folder), watched=not is_hub_id(given))
        return folder

    def source(
        self, given: str, config: Path | None, mmproj: Path | None, mtp: bool, experts: bool = False
    ) -> str:
        if is_hub_id(given):
            from ktconvert.sources.hub.models import find_model

            named, model = HubId.parse(given), find_model(given)
            self.entry.commits[named.repository] = model.repository.commit
            self.contents.append(model.hashes)
            self._read([mmproj] if mmproj else [])
            return str(named._replace(revision=model.repository.commit))
        if archives.is_archive(Path(given)):
            self._read([Path(given)])
            return given
        # A folder's stamp shows a new file, which may be one that the conversion would read.
        for folder in filter(Path.is_dir, {Path(given), locate(given).path}):
            self._stamp(folder)
        if experts and locate(given).format == "gguf":  # Alone, it may not say what model it is.
            from ktconvert.sources.gguf.splits import read_splits

            self._read(read_splits(locate(given).path)[1])
        else:
            source = open_source(given, config, mmproj, mtp)
            self.notes += source.notes
            self._read(source.files)
        return given

    def _stamp(self, path: Path) -> None:
        self.entry.stamps[str(path)] = list(stamp(path))

    def _read(self, files: list[Path], watched: bool = True) -> None:
        before = self._before
        known = {f: before.checksums.get(str(f)) for f in files if before.is_untouched(str(f))}
        for file in files if watched else ():
            self._stamp(file)
        unknown = [file for file in files if not known.get(file)]
        with (
            progress("Reading the source", sum(file.stat().st_size for file in unknown)) as advance,
            Workers(self.threads) as workers,
        ):
            for file, checksum in zip(unknown, workers.map(_checksum, unknown), strict=True):
                known[file] = checksum
                advance(file.stat().st_size)
        if watched:
            self.entry.checksums |= {str(file): str(known[file]) for file in files}
        # A shard may have any name, but a small file means what its name says.
        self.contents.append([f"{known[f]} {f.name * (f.name in METADATA_FILES)}" for f in files])


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)  # The journal makes any moment a safe one.


@click.command()
@click.argument("entry_file", type=click.Path(path_type=Path))
@click.argument("request", type=json.loads)
def main(entry_file: Path, request: dict[str, Any]) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    refresh(entry_file, request)


if __name__ == "__main__":
    run_command(main, "ktconvert", sys.argv[1:])
