"""Turns a model that is not a pack into one, once, by running `ktconvert`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import click

from ktformats.manifest import checksum, is_pack
from ktrt.console import notice


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ktrt"


def pack_for(model: str, target: str | None, cache: Path | None, threads: int | None) -> Path:
    path = Path(model)
    # A folder with no config is no source, and the pack reader says best what it lacks.
    if is_pack(path) or (path.is_dir() and not (path / "config.json").exists()):
        if target:
            notice(f"--to is unused, as {model} is already a pack.")
        return path

    identity = [model]
    if path.is_dir():  # A changed source gets a new pack.
        files = sorted(file for file in path.resolve().iterdir() if file.is_file())
        identity = [f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in files]
    target = (target or "amxint8").lower()
    name = re.sub(r"[^\w.-]", "_", f"{path.absolute().name[:60]}-{target}")
    pack = (cache or default_cache()) / f"{name}-{checksum(map(os.fsencode, identity))[:8]}"
    if not is_pack(pack):
        # -P: a folder of downloads may hold .py files, and they must not be imported.
        command = [sys.executable, "-P", "-m", "ktconvert", f"--to={target}", f"--output={pack}"]
        command += [f"--threads={threads}"] if threads else []
        if status := subprocess.run([*command, "--", model], stdout=subprocess.DEVNULL).returncode:
            raise click.exceptions.Exit(status if status > 0 else 1)
    return pack
