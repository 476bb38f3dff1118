"""Finds the pack of a model that is not one, and has `ktconvert` make it if need be."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import click

from ktformats.manifest import PROBE_FILE, VERSION, digest, is_pack
from ktrt.cache_entries import Entry, default_cache
from ktrt.console import notice
from ktrt.hub import ask_for_commit


def look_up(
    model: str, cache: Path | None, threads: int | None, options: Mapping[str, str | bool | None]
) -> Callable[[], tuple[Path, str | None]]:
    """Returns at once, while the hub is being asked. Calling the result converts if need be, and
    gives the pack, and the model's name if the pack may have another.

    `options` are those of the conversion, by their names in ktconvert.
    """
    path = Path(model)
    chosen = {name: value for name, value in options.items() if value}
    # Its reader says best what an incomplete pack lacks.
    if is_pack(path) or (path / PROBE_FILE).exists():
        if chosen:
            notice(f"{model} is already a pack, so no option of conversion applies.")
        return lambda: (path, None)

    cache = cache or default_cache()
    request = {"source": model, **chosen}
    for key in request.keys() & {"source", "config", "experts_from", "mmproj"}:
        if os.path.exists(given := str(request[key])):
            request[key] = os.path.abspath(given)
    if "target" in chosen or "size" not in chosen:
        request["target"] = str(chosen.get("target", "auto")).lower()
    entry_file = cache / "sources" / f"{digest([VERSION, request])}.json"
    before = Entry.read(entry_file)
    is_current = _start_check(before, cache)

    def finish() -> tuple[Path, str | None]:
        if is_current():
            return cache / before.pack, before.name
        _convert(entry_file, request | {"threads": threads})
        entry = Entry.read(entry_file)
        return cache / entry.pack, entry.name

    return finish


def _start_check(entry: Entry, cache: Path) -> Callable[[], bool]:
    """Reads no weights, so that a start with nothing to convert is quick."""
    if not (entry.pack and is_pack(cache / entry.pack)):
        return lambda: False
    lookups = []
    for named, converted in entry.commits.items():
        name, _, revision = named.partition("@")
        if revision != converted:
            lookups.append((name, converted, ask_for_commit(name, revision)))

    def is_current() -> bool:
        moved = False
        for name, converted, answer in lookups:
            if not (commit := answer()):
                notice(
                    f"The hub did not say whether {name} has changed. Using commit {converted[:7]}."
                )
            moved |= commit not in (None, converted)
        return not moved and all(map(entry.is_untouched, entry.stamps))

    return is_current


def _convert(entry_file: Path, request: Mapping[str, object]) -> None:
    # -P: a folder of downloads may hold .py files, and they must not be imported.
    command = [sys.executable, "-P", "-m", "ktconvert.cache", str(entry_file), json.dumps(request)]
    with contextlib.ExitStack() as stack:
        usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, usual)
        # The child ends when its stdin closes, so also when this process is killed.
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        stack.enter_context(child)
        stack.callback(child.kill)
        status = child.wait()
    if status:
        raise click.exceptions.Exit(status if status > 0 else 1)
