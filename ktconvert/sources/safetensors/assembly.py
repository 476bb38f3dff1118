"""Gathers a checkpoint's arrays into tensors, under the names that model definitions use."""

import itertools
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from ktconvert.sources.checkpoint import Tensor
from ktconvert.sources.safetensors.arrays import (
    FLOAT_TYPES,
    INDEX_TYPES,
    ArrayTensor,
    FileArray,
    Parts,
    main_array,
)
from ktconvert.sources.safetensors.fp4 import PAIR_TYPES, Fp4Tensor
from ktconvert.sources.safetensors.packed import PackedTensor
from ktconvert.sources.safetensors.quantization import ONE_SCALE, Fp4, Packing, Scaling, Scheme
from ktconvert.sources.safetensors.scaled import BYTE_TYPES, ScaledTensor
from ktconvert.sources.safetensors.table import ShardedTable
from ktformats.errors import InputError
from ktrt.models.decoder import Decoder

_WRAPPER_PREFIXES = {"model.language_model.": "model.", "language_model.": ""}
# The last word of an array's name, where it stands in for "weight".
_ROLES = {
    "weight_packed": "codes",
    "qweight": "codes",
    "weight_scale": "scales",
    "weight_scale_inv": "scales",  # A factor too, despite its name.
    "scales": "scales",
    "weight_scale_2": "factor",
    "weight_global_scale": "divisor",
    "weight_zero_point": "zeros",
    "qzeros": "zeros",
    "weight_g_idx": "order",
    "g_idx": "order",
    "weight_shape": "shape",
}
_FUSED_SCALES = re.compile(r"(.+_proj)(?:_weight)?_scale(?:_inv|(_2))?")
# gpt-oss's MXFP4 is output-major, so it must not take the name of its input-major floats.
_BLOCKS = re.compile(r"(.+_proj)_(blocks|scales)")
_TABLE_SHARD = re.compile(r"(.+)\.shard_\d+\.weight")
_MOST_SETTING_BYTES = 1 << 16
# For rounding activations and the KV cache, which the runtime does in its own way.
_ACTIVATION_STATISTICS = re.compile(
    r"(?:\.|_proj_)(?:input|output|activation|q|k|v|kv|prob)_(?:(?:global_)?scale|scale_ub|zero_point)$"
)


def assemble(
    arrays: Mapping[str, FileArray], model: Decoder, schemes: list[Scheme]
) -> dict[str, Tensor]:
    gathered = _gather(arrays)
    shapes = _wanted_shapes(model, gathered)
    for name in [name for name in gathered if name not in shapes]:
        owner = gathered.get(name.removesuffix("bias") + "weight", {})
        if name.endswith(".bias") and "codes" in owner:
            # Old exports give every layer a bias. Reading checks that it is zero.
            owner["bias"] = main_array(gathered.pop(name))
        elif _ACTIVATION_STATISTICS.search(name):
            del gathered[name]
    shards = _share_table_scales(gathered)

    def tensor(name: str, parts: Parts) -> Tensor:
        if name not in shapes:  # Of a tensor that holds no weight, only the name and size matter.
            return ArrayTensor(parts)
        return _tensor(parts, shapes[name], [*schemes, ONE_SCALE] if name in shards else schemes)

    tables: dict[str, Tensor] = {}
    for table in (weight for weight in model.weights if weight.role == "table"):
        for way in table.stored:
            names = (
                f"{way.name.removesuffix('weight')}shard_{n}.weight" for n in itertools.count()
            )
            if own := list(itertools.takewhile(gathered.__contains__, names)):
                shapes |= {name: main_array(gathered[name]).shape for name in own}
                tables[way.name] = ShardedTable(way.name, [tensor(n, gathered.pop(n)) for n in own])
    return {name: tensor(name, parts) for name, parts in gathered.items()} | tables


def integer_settings(arrays: Mapping[str, FileArray], keys: Iterable[str]) -> dict[str, list[int]]:
    """Gives the integers of the tensors with these last names, layer after layer.

    Zeros are no setting: they are what a download that holds only headers reads as.
    """
    settings = {}
    for key in keys:
        own = [a for name, a in arrays.items() if name.endswith(f".{key}")]
        for array in own:
            if array.dtype not in INDEX_TYPES or array.nbytes > _MOST_SETTING_BYTES:
                raise _unusable(array, "should be a few integers")
        own.sort(key=lambda array: (len(array.name), array.name))
        if any(values := [value for array in own for value in array.flat().tolist()]):
            settings[key] = values
    return settings


def tensor_names(arrays: Mapping[str, FileArray]) -> set[str]:
    return {_owner_and_role(name)[0] for name in arrays}


def _gather(arrays: Mapping[str, FileArray]) -> dict[str, Parts]:
    gathered: dict[str, Parts] = defaultdict(dict)
    for array in arrays.values():
        name, role = _owner_and_role(array.name)
        # DeepSeek-V4's scales have a name that other models give to a weight.
        beside = arrays.get(array.name.removesuffix("scale") + "weight")
        if name.endswith(".scale") and beside and beside.dtype in BYTE_TYPES + PAIR_TYPES:
            name, role = name.removesuffix("scale") + "weight", "scales"
        _add_part(gathered[name], role, array)
    return dict(gathered)


def _share_table_scales(gathered: dict[str, Parts]) -> set[str]:
    """Gives the shards of a table the scale that is stored once for all. Returns their names."""
    tables = {name: f"{m[1]}.weight" for name in gathered if (m := _TABLE_SHARD.fullmatch(name))}
    shared = {
        table: gathered.pop(table)
        for table in set(tables.values())
        if table in gathered and gathered[table].keys() <= {"scales", "factor", "divisor"}
    }
    for name, table in tables.items():
        for role, array in shared.get(table, {}).items():
            _add_part(gathered[name], role, array)
    return {name for name, table in tables.items() if table in shared}


def _add_part(parts: Parts, role: str, array: FileArray) -> None:
    if (other := parts.setdefault(role, array)) is not array:
        raise InputError(
            f"{array.path} holds {array.name}, which stands for the same as {other.name}. "
            "Download or export the model again."
        )


def _owner_and_role(name: str) -> tuple[str, str]:
    for prefix, plain in _WRAPPER_PREFIXES.items():
        if name.startswith(prefix):
            name = plain + name.removeprefix(prefix)
    module, _, last = name.rpartition(".")
    if last in _ROLES:
        return f"{module}.weight", _ROLES[last]
    if fused := _FUSED_SCALES.fullmatch(last):
        return f"{module}.{fused[1]}", "factor" if fused[2] else "scales"
    if blocks := _BLOCKS.fullmatch(last):
        return f"{module}.{blocks[1]}.weight", "codes" if blocks[2] == "blocks" else "scales"
    return name, "values"


def _wanted_shapes(model: Decoder, present: Container[str]) -> dict[str, tuple[int, ...]]:
    """Packed words do not tell their width exactly, nor how many bits a code has."""
    shapes = {}
    for weight in model.weights:
        for way in weight.stored:
            separate = "{expert}" in way.name
            shape = way.shape or (weight.shape[1:] if separate else weight.shape)
            for expert in range(weight.experts if separate else 1):
                if (name := way.name.format(expert=expert)) not in present:
                    break
                shapes[name] = shape
    return shapes


def _tensor(parts: Parts, shape: tuple[int, ...], schemes: list[Scheme]) -> Tensor:
    main = main_array(parts)
    if parts.keys() == {"values"} and main.dtype in FLOAT_TYPES:
        return ArrayTensor(parts)
    if parts.keys() == {"values"} and main.dtype in INDEX_TYPES and main.name.endswith("tid2eid"):
        return ArrayTensor(parts)
    fp4 = [s for s in schemes if isinstance(s, Fp4) and main.dtype in PAIR_TYPES]
    if "values" in parts and main.dtype not in BYTE_TYPES and not fp4:
        others = [part.name for part in parts.values() if part is not main]
        if main.dtype in FLOAT_TYPES:
            raise _unusable(main, f"is not quantized, and yet has {others[0]}")
        raise _unusable(main, "has a type that holds no weights that can be read")
    if "values" not in parts and "codes" not in parts:
        raise _unusable(main, "comes without its weights")
    if "scales" not in parts:
        raise _unusable(main, "comes without its scales")
    if fitting := [s for s in fp4 if Fp4Tensor.fits(parts, s, shape)]:
        return Fp4Tensor(parts, fitting[0], shape)
    if fp4 and parts["scales"].dtype == "F8_E4M3" and len(parts) == 2:
        raise _unusable(main, "comes without its weight_scale_2 or weight_global_scale")
    if "values" in parts:
        scalings = [s for s in schemes if isinstance(s, Scaling) and ScaledTensor.fits(parts, s)]
        blocks = {tuple(map(min, (s.outputs, s.inputs), main.shape[-2:])) for s in scalings}
        if len(blocks) == 1:
            return ScaledTensor(parts, scalings[0])
        raise _misfit(parts, shape, schemes, bool(blocks))
    packings = [s for s in schemes if isinstance(s, Packing) and PackedTensor.fits(parts, s, shape)]
    if len({(p.bits, min(p.group, shape[-1])) for p in packings}) == 1:
        # Of those that differ in nothing else, take the one that assumes least.
        return PackedTensor(parts, min(packings, key=lambda p: p.symmetric), shape)
    raise _misfit(parts, shape, schemes, bool(packings))


def _unusable(array: FileArray, cause: str) -> InputError:
    return InputError(
        f"{array.path}: tensor {array} {cause}. "
        "A file is missing or damaged: download or export the model again."
    )


def _misfit(
    parts: Parts, shape: tuple[int, ...], schemes: list[Scheme], ambiguous: bool
) -> InputError:
    arrays = ", ".join(map(str, parts.values()))
    declared = "; ".join(map(str, schemes[:8])) or "nothing"
    return InputError(
        f"{main_array(parts).path}: {arrays} should make a {list(shape)} tensor, and fit "
        f"{'more than one' if ambiguous else 'none'} of what the config allows: {declared}. "
        "Use the config that came with these weights, with its quantization_config."
    )
