"""Which file holds each array of a safetensors checkpoint."""

import os
import re
from collections import defaultdict
from itertools import islice
from pathlib import Path

from ktconvert.sources.safetensors.arrays import FileArray
from ktformats.container import read_header
from ktformats.errors import InputError
from ktformats.files import read_object
from ktrt.console import notice

INDEX_FILE = "model.safetensors.index.json"

_SINGLE_FILE = "model.safetensors"
_ADAPTER_FILE = "adapter_model.safetensors"
_NUMBERED = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]+)-of-(?P<total>[0-9]+)\.safetensors")
_MAX_NAME_BYTES = 255


def read_index(folder: Path) -> dict[str, str]:
    path = folder / INDEX_FILE
    files = read_object(path).get("weight_map")
    if not (files and isinstance(files, dict) and all(isinstance(f, str) for f in files.values())):
        raise InputError(f"{path} has no usable weight_map. Download it again.")
    for file in set(files.values()):
        if Path(file).is_absolute() or ".." in Path(file).parts or "\0" in file:
            raise InputError(f"{path} names {file!r}, which is outside the model's folder.")
        if not file.isprintable() or len(file.encode()) > _MAX_NAME_BYTES:
            raise InputError(f"{path} names {file[:80]!r}, which is no file. Download it again.")
    return files


def find_arrays(folder: Path) -> dict[str, FileArray]:
    if os.path.lexists(folder / INDEX_FILE):
        index = read_index(folder)
        shards = sorted(set(index.values()))
        if _SINGLE_FILE in shards or not (folder / _SINGLE_FILE).exists():
            return _indexed(folder, index, shards)
        # Merging shards into one file often leaves their index behind.
        if any((folder / shard).exists() for shard in shards):
            raise _several(folder, [_SINGLE_FILE, f"the shards of {INDEX_FILE}"])
    arrays: dict[str, FileArray] = {}
    for path in _files_without_index(folder):
        for name, array in _arrays_in(path).items():
            if name in arrays:
                raise InputError(
                    f"Both {arrays[name].path} and {path} hold {name}. Move one of them away."
                )
            arrays[name] = array
    return arrays


def _arrays_in(path: Path) -> dict[str, FileArray]:
    return {
        name: FileArray(placed.array.dtype, placed.array.shape, name, path, placed.offset)
        for name, placed in read_header(path).items()
    }


def _indexed(folder: Path, index: dict[str, str], shards: list[str]) -> dict[str, FileArray]:
    held = {shard: _arrays_in(folder / shard) for shard in shards}
    for name, shard in index.items():
        if name not in held[shard]:
            raise InputError(
                f"{folder / shard} lacks {name}, which {INDEX_FILE} puts there. "
                "Download both again."
            )
    return {name: held[shard][name] for name, shard in index.items()}


def _files_without_index(folder: Path) -> list[Path]:
    """The files named as transformers names them, or else all."""
    present = sorted(path.name for path in folder.glob("[!.]*.safetensors"))
    sets = defaultdict(list)
    for file in present:
        if file != _ADAPTER_FILE:
            sets[_NUMBERED.sub(r"\g<stem>-*-of-\g<total>.safetensors", file)].append(file)
    if not sets:
        only = f" but the adapter {_ADAPTER_FILE}" if present else ""
        raise InputError(
            f"{folder} holds no .safetensors file{only}. Download the model's safetensors: "
            "pickled .bin and .pt weights can run code, and are never opened."
        )
    usual = [name for name in sets if name.startswith((_SINGLE_FILE, "model-*"))]
    if len(usual) > 1:
        raise _several(folder, usual)
    for name in usual or sets:
        _require_every_shard(folder, sets[name])
    chosen = [file for name in usual or sets for file in sets[name]]
    if ignored := sorted(set(present) - set(chosen)):
        notice(f"Reading {', '.join(usual or sets)} in {folder}, and not {', '.join(ignored)}.")
    return [folder / file for file in chosen]


def _require_every_shard(folder: Path, files: list[str]) -> None:
    matches = [match for file in files if (match := _NUMBERED.fullmatch(file))]
    if not matches:
        return
    stem, digits, total = matches[0].groups()
    numbers = {int(match["number"]) for match in matches}
    first = 0 if 0 in numbers else 1
    absent = (n for n in range(first, first + int(total)) if n not in numbers)
    if names := [f"{stem}-{n:0{len(digits)}}-of-{total}.safetensors" for n in islice(absent, 6)]:
        raise InputError(
            f"{folder} lacks {', '.join(names[:5])}{' and more' * (len(names) > 5)}. "
            f"Download every shard, and {INDEX_FILE}."
        )


def _several(folder: Path, candidates: list[str]) -> InputError:
    return InputError(
        f"{folder} holds more than one set of weights: {' and '.join(candidates)}. "
        "Move all but one away."
    )
