"""manifest.json: what a pack holds. A folder without one is not a pack."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash

from ktformats.errors import InputError
from ktformats.files import is_count, read_object
from ktformats.groups import Grouping
from ktformats.storage import Storage

FORMAT = "ktpack"
VERSION = 2

MANIFEST_FILE = "manifest.json"
TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
PROBE_FILE = "probe.safetensors.zst"
REPORT_FILE = "parity.json"
REPORT_PAGE_FILE = "parity.html"
REPORT_FILES = (REPORT_FILE, REPORT_PAGE_FILE)  # A pack runs without them.

_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,200}")


def checksum(buffers: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()


def digest(value: object) -> str:
    """The checksum of a JSON value, however it is laid out."""
    return checksum([json.dumps(value, sort_keys=True, separators=(",", ":")).encode()])


def is_pack(path: Path) -> bool:
    """Whether the folder is meant as a pack; it may still be damaged."""
    return (path / MANIFEST_FILE).exists() and not (path / "config.json").exists()


@dataclass(frozen=True)
class TensorEntry:
    file: str
    storage: Storage
    checksum: str


@dataclass(frozen=True)
class Description:
    """All that the manifest says of the model, apart from its files."""

    family: str
    target: str
    config: dict[str, Any]
    generation: dict[str, Any]
    special_tokens: dict[str, str]
    origin: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    description: Description
    tensors: dict[str, TensorEntry]
    files: dict[str, str]  # The checksums of the files that hold no tensors.
    verdict: str | None = None  # The parity check at conversion gave this.
    version: int = VERSION
    intact: bool = True  # Whether it matched its own checksum when it was read.

    @property
    def file_names(self) -> list[str]:
        """This file, the others that hold no tensors, and then those that do."""
        weights = dict.fromkeys(entry.file for entry in self.tensors.values())
        return [MANIFEST_FILE, *self.files, *weights]

    def to_json(self) -> str:
        tensors = {
            name: {
                "file": entry.file,
                **{k: v for k, v in asdict(entry.storage).items() if v},
                "padded_shape": entry.storage.padded_shape,
                "checksum": entry.checksum,
            }
            for name, entry in self.tensors.items()
        }
        head = {"format": FORMAT, "version": self.version, **vars(self.description)}
        fields = {**head, "verdict": self.verdict, "files": self.files, "tensors": tensors}
        fields = json.loads(json.dumps(fields))  # As a reader will see them.
        return json.dumps(fields | {"checksum": digest(fields)}, indent=1) + "\n"

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        return cls.parse(read_object(path), path)

    @classmethod
    def parse(cls, fields: dict[str, Any], path: Path) -> "Manifest":
        if fields.get("format") != FORMAT or not is_count(fields.get("version"), 1):
            raise InputError(f"{path} is not the manifest of a pack. Make one with ktconvert.")
        if fields["version"] > VERSION:
            raise InputError(
                f"{path} has format version {fields['version']}, and this ktrt reads up to "
                f"{VERSION}. Upgrade ktrt."
            )
        try:
            return _parse(fields)
        except InputError as error:
            raise InputError(f"{path} cannot be used: {error}.") from None


def _parse(fields: dict[str, Any]) -> Manifest:
    description = Description(
        family=_field(fields, "family", str),
        target=_field(fields, "target", str),
        config=_field(fields, "config", dict),
        generation=_field(fields, "generation", dict),
        special_tokens=_strings(fields, "special_tokens"),
        origin=_field(fields, "origin", dict),
    )
    files = {_file_name(name): value for name, value in _strings(fields, "files").items()}
    entries = _field(fields, "tensors", dict)
    tensors = {}
    for name in entries:
        try:
            tensors[name] = _tensor(_field(entries, name, dict))
        except InputError as error:
            raise InputError(f"tensor {name!r}: {error}") from None
    covered = {key: value for key, value in fields.items() if key != "checksum"}
    unsealed = fields["version"] == 1 and "checksum" not in fields
    intact = unsealed or fields.get("checksum") == digest(covered)
    return Manifest(description, tensors, files, fields.get("verdict"), fields["version"], intact)


def _tensor(entry: dict[str, Any]) -> TensorEntry:
    shape = _field(entry, "shape", list)
    if not all(is_count(size, 1) for size in shape):
        raise _damaged("shape")
    encoding, rotation, layout = (_field(entry, k, str) for k in ("encoding", "rotation", "layout"))
    grouping = None
    match entry.get("grouping"):
        case {"inputs": int(inputs), "scale": str(scale), "offset": str(offset)}:
            grouping = Grouping(inputs, scale, offset)
        case given if given is not None:
            raise _damaged("grouping")
    if (nodes := entry.get("numa_nodes")) is not None and not is_count(nodes, 1):
        raise _damaged("numa_nodes")
    source_codes = entry.get("source_codes") is True
    storage = Storage(tuple(shape), encoding, rotation, layout, grouping, nodes, source_codes)
    if entry.get("padded_shape") != list(storage.padded_shape):
        raise _damaged("padded_shape")
    file = _file_name(_field(entry, "file", str))
    return TensorEntry(file, storage, _field(entry, "checksum", str))


def _field(fields: dict[str, Any], name: str, kind: type) -> Any:
    if not isinstance(fields.get(name), kind):
        raise _damaged(name)
    return fields[name]


def _strings(fields: dict[str, Any], name: str) -> dict[str, str]:
    values = _field(fields, name, dict)
    if not all(isinstance(value, str) for value in values.values()):
        raise _damaged(name)
    return values


def _file_name(name: str) -> str:
    if not _FILE_NAME.fullmatch(name):
        raise InputError(f"{name!r} is not the name of a file inside the pack")
    return name


def _damaged(field: str) -> InputError:
    return InputError(f"its field {field!r} is missing or wrong; copy or convert the pack again")
