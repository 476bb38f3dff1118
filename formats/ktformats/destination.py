"""Which files of a destination are ours to replace or remove. Any other is left alone."""

import contextlib
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from ktformats.errors import CheckError, InputError
from ktformats.manifest import MANIFEST_FILE, PROBE_FILE, REPORT_FILES, Manifest, is_pack
from ktformats.reader import has_failed
from ktformats.staging import INNER_FOLDER, Staging, recover

_USUAL_NAME = re.compile(
    r"(layer-\d+|outer|mtp|vision)\.safetensors|probe\.safetensors\.zst|chat_template\.jinja"
    r"|(manifest|tokenizer|parity)\.json|parity\.html"
)


def replaced_files(
    destination: Path,
    force: bool,
    new: Collection[str],
    noun: str,
    own_files: Callable[[Path], set[str]],
) -> set[str]:
    """The files that output with the `new` names would replace. Refuses anybody else's."""
    recover(destination)
    if not os.path.lexists(destination):
        return set()
    held = set(os.listdir(destination)) if destination.is_dir() else {destination.name}
    if held <= {INNER_FOLDER, "lost+found"}:
        return set()
    if not (own := held & own_files(destination)):
        raise InputError(f"{destination} exists and is not {noun}. Choose another place with -o.")
    if not force:
        raise InputError(f"{destination} already holds {noun}. Pass --force to replace it.")
    if foreign := sorted((held - own).intersection(new)):
        raise InputError(
            f"{destination / foreign[0]} is in the way, and ktconvert did not write it. "
            "Move it, or choose another place with -o."
        )
    return own


def pack_files(folder: Path) -> set[str]:
    """The names of a pack's own files; none if the folder is no pack."""
    if not is_pack(folder):
        return set()
    try:
        return {*Manifest.read(folder / MANIFEST_FILE).file_names, *REPORT_FILES}
    except InputError:
        ours = (folder / PROBE_FILE).exists()
        return set(filter(_USUAL_NAME.fullmatch, os.listdir(folder))) if ours else set()


def check_destination(destination: Path, force: bool, new: Collection[str] = ()) -> set[str]:
    """The files that a new pack would replace."""
    return replaced_files(destination, force, new, "a pack", pack_files)


def publish_pack(staging: Staging, pack: Path, force: bool) -> None:
    """A pack that fails its parity check takes the place only of another that does."""
    destination = staging.destination
    replaced = check_destination(destination, force, os.listdir(pack))
    if replaced and has_failed(pack) and not has_failed(destination):
        staging.keep = True
        raise CheckError(
            f"The new pack fails its parity check, so {destination} is left as it was. "
            f"The new one is in {pack}, with its report; delete {staging.folder} to give it up."
        )
    staging.publish(pack, replaced, MANIFEST_FILE)


def remove_pack(folder: Path) -> None:
    """Removes a pack, and any unfinished conversion into it, unless that is still running."""
    with Staging(folder):
        # The manifest goes last, so that what a crash leaves is still known as ours.
        for name in sorted(pack_files(folder), key=MANIFEST_FILE.__eq__):
            (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()
