"""Opens a pack or a GGUF, and says what it holds."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers

from ktconvert.archives import is_archive
from ktconvert.comparison.runners import FloatRunner, PackRunner, Runner
from ktconvert.sources import Source
from ktconvert.sources.gguf import open_gguf_experts
from ktconvert.sources.gguf.splits import read_splits
from ktconvert.sources.gguf.vocabulary import Vocabulary
from ktconvert.sources.gguf_names import has_gguf_suffix
from ktconvert.sources.locate import Location, locate
from ktconvert.workers import Workers
from ktformats.errors import InputError
from ktformats.files import first_bytes
from ktformats.manifest import MANIFEST_FILE, TOKENIZER_FILE, is_pack
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.defaults import kv_cache_dtype
from ktrt.integrity import check_weights
from ktrt.models import model_of
from ktrt.models.decoder import Decoder
from ktrt.ops import Weight
from ktrt.settings import Settings

_FIX = "Give a folder that ktconvert wrote, or a .gguf file."


class Candidate(ABC):
    given: str
    name: str
    family: str
    model: Decoder

    @abstractmethod
    def spellings(self, ids: Iterable[int]) -> dict[int, str | None]:
        """Gives the text of each of these tokens."""

    @abstractmethod
    def runner(self, device: Device, workers: Workers) -> Runner: ...

    @abstractmethod
    def check_weights(self, threads: int) -> None: ...

    def facts(self) -> dict[str, Any]:
        """Bits and encodings leave out any MTP layer or tower, which not every candidate has."""
        weights, counts = self.model.main_weights, Counter[str]()
        for weight in weights:
            counts[self._encoding(weight)] += math.prod(weight.shape)
        return {
            "name": self.name,
            "path": self.given,
            **self._own_facts(),
            "bytes": sum(file.stat().st_size for file in self._files()),
            "bits_per_weight": 8 * sum(map(self._stored_bytes, weights)) / counts.total(),
            "encodings": dict(counts.most_common()),
            "bytes_per_token": self._bytes_per_token(),
        }

    def _bytes_per_token(self) -> int:
        """A token reads only its own experts, and one row of an embedding that is not the head."""
        model = self.model
        shares = {weight: model.share_used(weight) for weight in model.main_weights}
        if model.embedding is not model.head:
            shares[model.embedding] = 1 / model.vocab_size
        return round(sum(self._read_bytes(weight) * share for weight, share in shares.items()))

    def _read_bytes(self, weight: Weight) -> int:
        return self._stored_bytes(weight)

    @abstractmethod
    def _stored_bytes(self, weight: Weight) -> int: ...

    @abstractmethod
    def _encoding(self, weight: Weight) -> str: ...

    @abstractmethod
    def _files(self) -> list[Path]: ...

    @abstractmethod
    def _own_facts(self) -> dict[str, Any]: ...


class PackCandidate(Candidate):
    def __init__(self, given: str) -> None:
        self._pack = pack = Pack(Path(given))
        pack.verify_small_files()
        self.given, self.name = given, pack.path.resolve().name
        self.family, self.model = pack.description.family, model_of(pack)

    def spellings(self, ids: Iterable[int]) -> dict[int, str | None]:
        return spellings(self._pack.read_file(TOKENIZER_FILE).decode(), ids)

    def runner(self, device: Device, workers: Workers) -> Runner:
        return PackRunner(self._pack, device)

    def check_weights(self, threads: int) -> None:
        check_weights(self._pack, threads)
        self._pack.release()

    def _read_bytes(self, weight: Weight) -> int:
        """Of a matrix that is stored for both the CPU and the GPU, a token reads one copy."""
        storage = self._pack.storage(weight.name)
        layout = storage.layout.partition("+")[0]
        return dataclasses.replace(storage, layout=layout).nbytes

    def _stored_bytes(self, weight: Weight) -> int:
        return self._pack.storage(weight.name).nbytes

    def _encoding(self, weight: Weight) -> str:
        return self._pack.storage(weight.name).encoding

    def _files(self) -> list[Path]:
        names = {MANIFEST_FILE, *self._pack.manifest.files, *self._pack.mappings}
        return [path for name in names if (path := self._pack.path / name).exists()]

    def _own_facts(self) -> dict[str, Any]:
        return {
            "kind": "pack",
            "target": self._pack.description.target,
            "verdict": (self._pack.report() or {}).get("verdict"),
            "kv_cache_dtype": kv_cache_dtype(self._pack, Settings()),
        }


class GgufCandidate(Candidate):
    """The source gives it a tokenizer, and any settings that a GGUF omits."""

    def __init__(self, given: str, location: Location, source: Source) -> None:
        checkpoint = open_gguf_experts(location.path, source.model, source.text, mtp=False)
        self._gguf = Source(location, checkpoint)
        self.given, self.name = given, location.name
        self.family, self.model = checkpoint.family, checkpoint.model

    def spellings(self, ids: Iterable[int]) -> dict[int, str | None]:
        tokens = Vocabulary(read_splits(self._gguf.location.path)[0]).tokens
        return {index: tokens[index] for index in ids if index < len(tokens)}

    def runner(self, device: Device, workers: Workers) -> Runner:
        return FloatRunner(self._gguf, workers)

    def check_weights(self, threads: int) -> None:
        """A GGUF has no checksums."""

    def _stored_bytes(self, weight: Weight) -> int:
        return self._gguf.stored_bytes(weight)

    def _encoding(self, weight: Weight) -> str:
        return self._gguf.kind(weight)

    def _files(self) -> list[Path]:
        return self._gguf.files

    def _own_facts(self) -> dict[str, Any]:
        return {"kind": "gguf", "target": None, "verdict": None, "kv_cache_dtype": None}


def spellings(tokenizer_json: str, ids: Iterable[int]) -> dict[int, str | None]:
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    return {index: tokenizer.id_to_token(index) for index in ids}


def find(given: str) -> Location | None:
    """Gives where a GGUF is, or None for a pack."""
    path = Path(given)
    if not given or not path.exists():
        raise InputError(f"{given} does not exist. {_FIX}")
    if is_pack(path):
        return None
    if is_archive(path):
        raise InputError(f"{given} is an archive. Unpack it first: ktconvert {given}")
    likely = path.is_dir() or has_gguf_suffix(path.name) or first_bytes(path).startswith(b"GGUF")
    if likely and (location := locate(given)).format == "gguf":
        return location
    raise InputError(f"{given} is neither a pack nor a GGUF. {_FIX}")
