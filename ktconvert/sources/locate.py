"""Tells what a SOURCE names, and finds a local one's files."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from ktconvert.sources.gguf_names import (
    GgufSet,
    has_gguf_suffix,
    model_sets,
    quantization_in,
    set_of,
)
from ktconvert.sources.metadata import CONFIG_FILE
from ktconvert.sources.wording import listed
from ktformats.errors import InputError
from ktformats.files import first_bytes, refuse_lfs_pointer
from ktformats.manifest import is_pack

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./+-]*))?(?::([\w./-]+))?", re.ASCII)
# In the hub's cache, a model's folder is named by its commit and a file by its checksum.
_CACHED = re.compile(r"/models--([^/]+?)--([^/]+)/(?:snapshots|blobs)/[0-9a-f]{40,64}$")
_OLLAMA_BLOB = re.compile(r"(sha256)[-:]([0-9a-f]{12})[0-9a-f]{52}")


@dataclass(frozen=True)
class Location:
    path: Path  # A folder of safetensors, or one file of a GGUF.
    name: str  # As `source_name` gives it.
    revision: str | None = None
    format: str = "safetensors"
    download_bytes: int = 0  # Only from `open_headers`: what a conversion would still fetch.
    sha256: Mapping[Path, str] = field(default_factory=dict)  # Of the weights, by the hub.


class HubId(NamedTuple):
    """owner/name@revision:tag"""

    name: str
    revision: str = "main"
    tag: str = ""

    @classmethod
    def parse(cls, source: str) -> Self:
        found = _HUB_ID.fullmatch(source)
        assert found
        return cls(found[1], found[2] or "main", found[3] or "")

    @property
    def repository(self) -> str:
        return f"{self.name}@{self.revision}"

    def __str__(self) -> str:
        return f"{self.repository}:{self.tag}" if self.tag else self.repository


def with_revision(source: str, revision: str | None) -> str:
    if revision is None:
        return source
    if not is_hub_id(source):
        raise InputError(f"--revision is for a Hugging Face id, and {source} is not one.")
    named = str(HubId.parse(source)._replace(revision=revision))
    if "@" in source or not is_hub_id(named):
        raise InputError(f"Give {source} one revision: a branch, a tag or a commit's full hash.")
    return named


def is_hub_id(source: str) -> bool:
    repository = source.partition(":")[0]
    local = has_gguf_suffix(repository) and Path(repository).parent.exists()
    return bool(_HUB_ID.fullmatch(source)) and not local and not Path(source).exists()


def source_name(source: str) -> str:
    """A hub id, or the name of the folder or file. Packs are named after it."""
    if is_hub_id(source):
        repository, _, tag = HubId.parse(source)
        if not tag:
            return repository
        model = re.sub(r"(?i)[-_.]gguf$", "", repository)
        return f"{model}-{quantization_in(tag) or set_of(tag).name}"
    path = Path(os.path.abspath(source))
    if path.name == CONFIG_FILE:
        path = path.parent
    if cached := _CACHED.search(path.as_posix()):
        return "/".join(cached.groups())
    if blob := _OLLAMA_BLOB.fullmatch(path.name):
        return "-".join(blob.groups())
    if not path.is_dir():
        return set_of(path.name).name.replace(":", "-")
    # Large repositories keep each quantization in a folder called just that.
    if quantization_in(path.name) == path.name and len(sets := _gguf_sets(path)) == 1:
        return sets[0].name.replace(":", "-")
    return path.name


def locate(source: str) -> Location:
    """Finds the files of a source on this machine."""
    path, name = Path(source), source_name(source)
    if not os.path.lexists(path):
        raise InputError(
            f"{source} does not exist. "
            "Give a model's folder, a .gguf file, or a Hugging Face id (owner/name)."
        )
    if path.is_dir():
        if is_pack(path):
            raise InputError(f"{source} is already a pack. Give the model that it was made from.")
        file = _only_gguf(path)
        return Location(file, name, format="gguf") if file else Location(path, name)
    if path.name == CONFIG_FILE:
        return Location(path.parent, name)
    if has_gguf_suffix(path.name) or _starts_as_gguf(path):
        return Location(path, name, format="gguf")
    refuse_lfs_pointer(path, first_bytes(path))
    raise InputError(
        f"{source} is a file, and not a GGUF. "
        f"Give the folder that holds {CONFIG_FILE} and the safetensors."
    )


def _only_gguf(folder: Path) -> Path | None:
    """Gives the folder's one GGUF, or None if it is to be read as safetensors."""
    if any(folder.glob("[!.]*.safetensors")):
        sets = model_sets(os.listdir(folder))
        others = [f"{CONFIG_FILE} (for the safetensors)"]
    else:
        sets, others = _gguf_sets(folder), []
    if sets and len(sets) + len(others) > 1:
        names = listed([*others, *(each.files[0] for each in sets)], 40)
        raise InputError(f"{folder} holds several models: {names}. Give the path of one of them.")
    return folder / sets[0].files[0] if sets else None


def _gguf_sets(folder: Path) -> list[GgufSet]:
    files = [*folder.glob("*"), *folder.glob("[!.]*/*")]
    names = [file.relative_to(folder).as_posix() for file in files]
    blobs = (file for file in sorted(folder.glob("*")) if not file.suffix and _starts_as_gguf(file))
    return model_sets(names) or [set_of(file.name) for file in blobs]


def _starts_as_gguf(path: Path) -> bool:
    return first_bytes(path).startswith(b"GGUF")
