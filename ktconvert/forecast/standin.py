"""A source with no weights, which is enough to plan a pack."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from ktconvert.sources import Source
from ktconvert.sources.checkpoint import Checkpoint, Tensor
from ktconvert.sources.locate import Location, source_name
from ktconvert.sources.metadata import (
    IMAGE_FILE,
    PROCESSOR_FILE,
    TextSetup,
    read_config,
    read_model,
)
from ktconvert.sources.safetensors.quantization import (
    COMPRESSED,
    Fp4,
    Packing,
    Scaling,
    read_schemes,
)
from ktformats.codecs.lookup import Lookup
from ktformats.errors import InputError
from ktformats.groups import Grouping
from ktformats.reader import Pack
from ktformats.sizes import GROUP_INPUTS, TILE_INPUTS, round_up
from ktrt.chat import Tokenizer
from ktrt.models import FAMILIES, model_of
from ktrt.models.decoder import Decoder
from ktrt.ops import Weight

_FLOAT_KINDS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}
_MTP_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class _Held:
    """How a checkpoint is taken to hold a weight."""

    kind: str
    bits: float
    coded: bool = False
    grouping: Grouping | None = None
    permuted: bool = False
    lookup: type[Lookup] | None = None


class _AbsentTensor(Tensor):
    def __init__(self, name: str, path: Path, shape: tuple[int, ...], held: _Held) -> None:
        self.name, self.path, self.shape, self.kind = name, path, shape, held.kind
        self.nbytes = round(math.prod(shape) * held.bits / 8)
        self.code_bits = held.bits if held.coded else None
        self.grouping, self.permuted, self.lookup = held.grouping, held.permuted, held.lookup

    def read(self, start: int, stop: int) -> np.ndarray:
        raise InputError(f"{self.path} has no weights to read. Download them.")


def from_config(folder: Path) -> tuple[Source, list[str]]:
    """Also gives what it had to assume, where only the tensors would tell."""
    config = read_config(folder)
    mtp = all(config.get(key) != 0 for key in _MTP_COUNTS)
    tower = any((folder / name).exists() for name in (IMAGE_FILE, PROCESSOR_FILE))
    family, model = read_model(folder, mtp, tower)
    declared = str(config.get("dtype") or config.get("torch_dtype"))
    floats = _float(_FLOAT_KINDS.get(declared, "BF16"))
    schemes = read_schemes(folder)
    packings = [each for each in schemes if isinstance(each, Packing)]
    assumed = [f"the checkpoint's floats are {floats.kind}"] * (declared not in _FLOAT_KINDS)
    if model.mtp:
        assumed.append("it has an MTP layer")
    if FAMILIES[family].has_tower and not model.tower:
        assumed.append("it has no vision tower")
    packing = max(packings, key=lambda each: (each.bits, -each.group), default=None)
    fp4 = next((each for each in reversed(schemes) if isinstance(each, Fp4)), None)
    scaling = None
    if packing:
        assumed.append(f"its experts are {packing}, and the rest floats")
    elif config.get("quantization_config"):
        scaling = next((each for each in schemes if isinstance(each, Scaling)), None)
    if fp4 and not packing:
        assumed.append(f"its experts are {fp4}, and the rest {'FP8' if scaling else 'floats'}")
    outer = set(model.outer_weights)

    def held(weight: Weight) -> _Held:
        # A config's patterns of layers are never run. Floats give the larger pack.
        if packing and weight.role == "expert":
            return _packed(packing, weight.shape[-1], floats)
        if fp4 and weight.role == "expert" and weight.shape[-1] % fp4.codec.run == 0:
            return _looked_up(fp4.codec)
        if scaling and weight.role in ("dense", "expert") and weight not in outer:
            return _Held("INT8" if scaling.integer else "FP8", 8, scaling.integer)
        return floats

    notes = [f"Only the config was read. It is assumed that {'; '.join(assumed)}."] * bool(assumed)
    return _source(folder, family, model, held), [*notes, *model.notes]


def from_pack(pack: Pack) -> Source:
    """Stands for the source that the pack was made from."""

    def held(weight: Weight) -> _Held:
        storage = pack.storage(weight.name)
        if isinstance(codec := storage.codec, Lookup):
            return _looked_up(type(codec), storage.permuted)
        if storage.codec.keeps_codes:
            bits = storage.codec.bits + 0.5
            return _Held("INT4", bits, True, storage.grouping, storage.permuted)
        return _float("F32" if storage.codec.bits == 32 else "BF16")

    return _source(pack.path, pack.description.family, model_of(pack), held)


def _float(kind: str) -> _Held:
    return _Held(kind, 32 if kind == "F32" else 16)


def _looked_up(codec: type[Lookup], permuted: bool = False) -> _Held:
    return _Held(codec.kernel.upper(), codec.stored_bits(), True, None, permuted, codec)


def _packed(packing: Packing, inputs: int, floats: _Held) -> _Held:
    group = min(packing.group, inputs)
    run = round_up(inputs, TILE_INPUTS) if group == inputs else group
    compressed, grouping = packing.method == COMPRESSED, None
    if packing.bits == 4 and run % GROUP_INPUTS == 0:
        scale = floats.kind.lower() if compressed else "f16"
        grouping = Grouping(run, scale, "centre" if packing.symmetric else "zero")
    kind = f"INT{packing.bits}" if compressed else packing.method
    permuted = bool(packing.reordered) and group < inputs
    return _Held(kind, packing.bits + 16 / group, True, grouping, permuted)


def _source(path: Path, family: str, model: Decoder, held: Callable[[Weight], _Held]) -> Source:
    tensors: dict[str, Tensor] = {}
    for weight in model.weights:
        # One tensor for all of a layer's experts spares making tens of thousands.
        way = next(way for way in weight.stored if "{expert}" not in way.name)
        tensors[way.name] = _AbsentTensor(way.name, path, way.shape or weight.shape, held(weight))
    empty = tokenizers.Tokenizer(tokenizers.models.BPE()).to_str()
    text = TextSetup(empty, {}, None, {}, Tokenizer(empty, {}), None)
    location = Location(path, source_name(str(path)))
    return Source(location, Checkpoint(family, model, text, tensors, []))
