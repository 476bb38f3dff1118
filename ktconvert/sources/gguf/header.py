"""The header of one GGUF file: its metadata, and where its tensors lie."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ktconvert.sources.gguf.blocks import TYPES, BlockType
from ktconvert.sources.gguf.cursor import Cursor, damaged
from ktconvert.sources.gguf.ik import UNREAD
from ktconvert.sources.gguf.tensor import GgufTensor
from ktformats.errors import InputError
from ktformats.files import is_count, refuse_lfs_pointer

MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 17
MAX_NAME_BYTES = 512
MAX_AXES = 4

_VERSIONS = (2, 3)


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]
    content: bytes  # As the file has it.

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.metadata.get(key, default)
        if value is not None and type(value) is not kind:
            raise damaged(self.path, f"{key} is {type(value).__name__}, not {kind.__name__}")
        return value


def read_header(path: Path) -> Header:
    if not path.is_file():
        raise InputError(f"{path} is missing. Download or copy it again.")
    with path.open("rb") as file:
        return parse_header(file, path.stat().st_size, path)


def parse_header(file: BinaryIO, size: int, path: Path) -> Header:
    """Checks that the tensors lie apart, within a file of this size."""
    refuse_lfs_pointer(path, file.read(64))
    file.seek(0)
    cursor = Cursor(file, size, path)
    _check_format(cursor, path)
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("keys", MAX_KEYS)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := _name(cursor, path)) in metadata:
            raise damaged(path, f"it has the key {key} twice")
        metadata[key] = cursor.value(key)
    entries = [_tensor_entry(cursor, path) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if not is_count(alignment, 1) or alignment.bit_count() != 1:
        raise damaged(path, f"general.alignment is {alignment!r:.40}, not a power of two")
    end = start = cursor.position + -cursor.position % alignment
    tensors: dict[str, GgufTensor] = {}
    for name, offset, shape, block in sorted(entries, key=lambda entry: entry[1]):
        if name in tensors:
            raise damaged(path, f"it has the tensor {name} twice")
        if offset % alignment:
            raise damaged(path, f"tensor {name} is not aligned to {alignment} bytes")
        if start + offset < end:
            raise damaged(path, f"tensor {name} overlaps {next(reversed(tensors))}")
        tensors[name] = GgufTensor(name, path, start + offset, shape, block)
        if (end := start + offset + tensors[name].nbytes) > size:
            raise damaged(
                path, f"it is truncated, {size:,} bytes where tensor {name} ends at {end:,}"
            )
    return Header(path, metadata, tensors, bytes(cursor.data[: cursor.position]))


def _check_format(cursor: Cursor, path: Path) -> None:
    if cursor.take(4) != b"GGUF":
        raise damaged(path, "it does not start with the letters GGUF")
    version = cursor.take(4)
    number = int.from_bytes(version, "little")
    if int.from_bytes(version, "big") in (1, *_VERSIONS):
        raise InputError(f"{path} is a big-endian GGUF. Download the usual, little-endian one.")
    if number not in _VERSIONS:
        raise InputError(
            f"{path} is GGUF version {number}, and only versions 2 and 3 can be read. "
            "Download another GGUF of the model, or give its safetensors."
        )


def _name(cursor: Cursor, path: Path) -> str:
    """Names go into messages, and so to terminals."""
    name = cursor.string(MAX_NAME_BYTES)
    if not (name and name.isprintable()):
        raise damaged(path, f"it has a key or tensor named {name!r}")
    return name


def _tensor_entry(cursor: Cursor, path: Path) -> tuple[str, int, tuple[int, ...], BlockType]:
    name = _name(cursor, path)
    axes = cursor.count(f"axes in tensor {name}", MAX_AXES, 4)
    shape = tuple(reversed([cursor.unsigned() for _ in range(axes)])) or (1,)
    type_id, offset = cursor.unsigned(4), cursor.unsigned()
    if type_id not in TYPES:
        kind = f"the unknown ggml type {type_id}, which may be newer than ktconvert"
        if type_id in UNREAD:
            kind = f"the ggml type {UNREAD[type_id]}, which ktconvert does not read"
        raise InputError(
            f"{path}: tensor {name} has {kind}. "
            "Download another quantization, such as Q4_K_M, or give the model's safetensors."
        )
    block = TYPES[type_id]
    rows = shape[-2] if len(shape) > 1 else 1
    if 0 in shape or shape[-1] % block.weights or rows % block.rows:
        raise damaged(path, f"tensor {name} is {list(shape)}, which {block.name} cannot hold")
    return name, offset, shape, block
