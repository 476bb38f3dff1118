"""Which tensors an export has, and which of the pack's rows make up each."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ktformats.codecs.marlin import Marlin
from ktformats.container import Array
from ktformats.reader import Pack
from ktformats.storage import Storage
from ktrt.console import notice
from ktrt.models.decoder import Decoder
from ktrt.ops import Stored, Weight

# Modules that vLLM and SGLang fuse, so that they must have one scheme; and their names there.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj|fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
}
_ROUTED = re.compile(r"(.*\.experts)\.\d+\.\w+")
_ALWAYS_FLOAT = ".indexer."  # It is small, and vLLM fuses part of it with a float matrix.


class Scheme(NamedTuple):
    bits: int
    group: int


class Member(NamedTuple):
    """A vector or a matrix of the pack, and how it lies in its tensor."""

    weight: Weight
    expert: int
    way: Stored


@dataclass
class Exported:
    name: str
    shape: tuple[int, ...]
    members: list[Member] = field(default_factory=list)
    scheme: Scheme | None = None
    dtype: str = "BF16"  # This applies where there is no scheme.

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def routed(self) -> bool:
        return _ROUTED.fullmatch(self.module) is not None

    @property
    def fused_module(self) -> str:
        """The fused module's name, with the alternatives for its last part joined by |."""
        if match := _ROUTED.fullmatch(self.module):
            return match[1]
        parent, _, last = self.module.rpartition(".")
        return next((f"{parent}.{f}" for f, parts in _FUSED.items() if last in parts), self.module)

    @property
    def arrays(self) -> dict[str, Array]:
        if not self.scheme:
            return {self.name: Array(self.dtype, self.shape)}
        outputs, inputs = self.shape
        return {
            f"{self.name}_packed": Array("I32", (outputs, inputs * self.scheme.bits // 32)),
            f"{self.name}_scale": Array("F16", (outputs, inputs // self.scheme.group)),
            f"{self.name}_shape": Array("I64", (2,)),
        }

    def places(self, member: Member) -> np.ndarray:
        """The tensor's row for each of the matrix's, or its element for each of the vector's."""
        weight, expert, way = member
        shape = self.shape if len(weight.shape) == 1 else self.shape[:-1]
        numbered = np.arange(math.prod(shape)).reshape(shape)
        picked = way.rows(numbered) if way.rows else numbered
        return picked.ravel() if self.routed else picked.reshape(weight.experts, -1)[expert]


def plan_tensors(pack: Pack, model: Decoder, own_names: str) -> list[Exported]:
    tensors: dict[str, Exported] = {}
    for weight in model.main_weights:
        way = _way(weight, own_names)
        shape = way.shape or weight.shape[-2 if "{expert}" in way.name else 0 :]
        for expert in range(weight.experts):
            name = way.name.format(expert=expert)
            tensor = tensors.setdefault(name, Exported(name, shape))
            tensor.members.append(Member(weight, expert, way))
    fused: dict[str, list[Exported]] = defaultdict(list)
    for tensor in tensors.values():
        fused[tensor.fused_module].append(tensor)
    widened = []
    for together in fused.values():
        weights = {member.weight for tensor in together for member in tensor.members}
        storages = [pack.storage(weight.name) for weight in weights]
        schemes = set(map(_scheme, storages))
        meant_float = model.head in weights or _ALWAYS_FLOAT in together[0].name
        scheme = schemes.pop() if len(schemes) == 1 and not meant_float else None
        if not (scheme or meant_float) and any(storage.grouping for storage in storages):
            widened.append(together[0].module)
        dtype = "F32" if any(storage.codec.bits == 32 for storage in storages) else "BF16"
        for tensor in together:
            tensor.scheme, tensor.dtype = scheme, dtype
    if widened:
        notice(
            f"{len(widened):,} modules, the first {widened[0]}, are written in bf16: their inputs "
            "are not whole groups, or --set gave different encodings to matrices that vLLM fuses."
        )
    return list(tensors.values())


def _way(weight: Weight, own_names: str) -> Stored:
    """Routed experts go under separate keys."""
    ways = [way for way in weight.stored if "{expert}" in way.name] or list(weight.stored)
    return next((way for way in ways if own_names and re.search(own_names, way.name)), ways[0])


def _scheme(storage: Storage) -> Scheme | None:
    if not isinstance(codec := storage.codec, Marlin) or storage.shape[-1] % codec.grouping.inputs:
        return None
    return Scheme(codec.bits, codec.grouping.inputs)
