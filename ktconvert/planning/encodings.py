"""Chooses each tensor's encoding and file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ktconvert.sources import Source
from ktconvert.targets import ENCODINGS, KT_NUMA_NODES, TARGETS, Target
from ktformats.errors import InputError
from ktformats.storage import KT_OUTPUTS, MARLIN_GROUPS, Grouping, Storage
from ktrt.models.decoder import Decoder
from ktrt.ops import Weight

OUTER_FILE = "outer.safetensors"
MTP_FILE = "mtp.safetensors"
VISION_FILE = "vision.safetensors"

Files = dict[str, dict[str, Storage]]  # Each file's tensors.


@dataclass(frozen=True)
class Choices:
    target: str
    overrides: tuple[str, ...] = ()  # PATTERN=ENCODING; of those that match, the last holds.
    requantize: bool = False
    numa_nodes: int = KT_NUMA_NODES


def layer_file(index: int) -> str:
    return f"layer-{index:03}.safetensors"


def weights_by_file(model: Decoder) -> dict[str, list[Weight]]:
    layers = {layer_file(index): layer.weights for index, layer in enumerate(model.layers)}
    parts = {MTP_FILE: model.mtp, VISION_FILE: model.tower}
    optional = {file: part.weights for file, part in parts.items() if part}
    return layers | {OUTER_FILE: model.outer_weights} | optional


def plan_files(source: Source, choices: Choices) -> Files:
    model, files = source.model, weights_by_file(source.model)
    if TARGETS[choices.target].layout == "kt" and not any(map(_is_routed, model.main_weights)):
        raise InputError(
            f"{choices.target} holds routed experts, and this {source.family} model has none. "
            "Use another target."
        )
    targets = {w: _target_of(file, choices) for file, weights in files.items() for w in weights}
    keep_codes = not choices.requantize and any(map(source.code_bits, model.main_weights))
    encodings = {
        weight.name: _encoding(source, weight, targets[weight], keep_codes)
        for weight in model.weights
        if weight.role in ("dense", "expert")
    }
    for override in choices.overrides:
        pattern, encoding = _parse(override)
        names = [name for name in encodings if fnmatchcase(name, pattern)]
        if not names:
            examples = ", ".join(
                name for name in encodings if name.startswith(("layers.0.", "head"))
            )
            raise InputError(
                f"--set {override!r} matches no tensor that can be set. A pattern such as "
                f"'layers.*.down' matches whole names, like {examples}."
            )
        encodings |= dict.fromkeys(names, encoding)

    def storage(weight: Weight) -> Storage:
        lossless = "bf16" if weight.role == "float" and source.kind(weight) == "BF16" else "f32"
        encoding, target = encodings.get(weight.name, lossless), targets[weight]
        try:
            if target.layout == "kt" and _is_routed(weight):
                return _for_ktransformers(weight, encoding, choices)
            for_gpu = encoding.startswith("int") and _is_linear(model, weight)
            if encoding.startswith("int") and target.layout == "marlin":
                if not for_gpu:  # Marlin has no kernel for it, whatever --set says.
                    return Storage.usual(weight.shape, "bf16")
                return _for_marlin(source, weight, encoding)
            exact = source.exact_storage(weight) if encoding == "int4-exact" else None
            usual = exact or Storage.usual(weight.shape, encoding)
            both = for_gpu and target.layout == "tile+marlin" and not _is_routed(weight)
            return replace(usual, layout=target.layout) if both else usual
        except InputError as error:
            raise InputError(f"Tensor {weight.name} cannot be packed: {error}.") from None

    return {file: {w.name: storage(w) for w in weights} for file, weights in files.items()}


def calibrated_weights(model: Decoder, files: Mapping[str, Mapping[str, Storage]]) -> list[Weight]:
    """Those that we round to int4 or to a grouped encoding. No text reaches the tower."""
    storage = storages(files)
    return [
        weight
        for weight in model.weights
        if is_searched(storage[weight.name])
        and _is_linear(model, weight)
        and weight.name not in files.get(VISION_FILE, ())
    ]


def is_searched(storage: Storage) -> bool:
    return storage.encoding == "int4" or (storage.grouped and not storage.source_codes)


def source_kinds(source: Source) -> list[str]:
    return sorted({source.kind(weight) for weight in source.model.main_weights})


def storages(files: Mapping[str, Mapping[str, Storage]]) -> dict[str, Storage]:
    return {name: storage for tensors in files.values() for name, storage in tensors.items()}


def is_four_bit(source: Source) -> bool:
    """Whether any tensor has five bits a weight or fewer, scales included."""
    return any((source.code_bits(weight) or 16) <= 5 for weight in source.model.main_weights)


def _target_of(file: str, choices: Choices) -> Target:
    """The MTP layer and the tower always run on the CPU, so they have its layout."""
    target = TARGETS[choices.target]
    if file not in (MTP_FILE, VISION_FILE) or target.expert == "bf16":
        return target
    return Target("int8", target.expert if file == MTP_FILE else "int8")


def _encoding(source: Source, weight: Weight, target: Target, keep_codes: bool) -> str:
    if keep_codes and target.expert == "int4":
        if target.layout == "marlin" and _marlin_group(source, weight):
            return "int4-exact"
        if target.layout not in ("marlin", "kt"):
            return _without_second_error(source, weight)
    return target.expert if weight.role == "expert" else target.dense


def _is_routed(weight: Weight) -> bool:
    return weight.role == "expert" and len(weight.shape) == 3


def _is_linear(model: Decoder, weight: Weight) -> bool:
    """Not a table that is only looked up, nor matrices that each head has."""
    looked_up = weight is model.embedding and weight is not model.head
    return not looked_up and (len(weight.shape) == 2 or _is_routed(weight))


def _marlin_group(source: Source, weight: Weight) -> int | None:
    """The size of group with which Marlin holds the source's own codes, if it can."""
    exact = source.exact_storage(weight)
    if not exact or not exact.grouping or exact.permuted or exact.grouping.offset != "centre":
        return None
    return _dividing_group(min(exact.grouping.inputs, weight.shape[-1]))


def _dividing_group(inputs: int) -> int:
    return next((group for group in MARLIN_GROUPS if inputs % group == 0), MARLIN_GROUPS[-1])


def _for_marlin(source: Source, weight: Weight, encoding: str) -> Storage:
    kept = _marlin_group(source, weight) if encoding == "int4-exact" else None
    # vLLM wants whole groups, and of one size in an expert's three matrices.
    inputs = math.gcd(*weight.shape[-2:]) if weight.role == "expert" else weight.shape[-1]
    group = kept or (_dividing_group(inputs) if encoding == "int8" else MARLIN_GROUPS[-1])
    name, grouping = f"{encoding[:4]}-grouped", Grouping(group, "f16", "centre")
    return Storage(weight.shape, name, "none", "marlin", grouping, source_codes=bool(kept))


def _for_ktransformers(weight: Weight, encoding: str, choices: Choices) -> Storage:
    target, nodes = choices.target, choices.numa_nodes
    if encoding != TARGETS[target].expert:
        raise InputError(
            "KTransformers loads all routed experts in one encoding. Leave them out of --set"
        )
    down = weight.name.endswith(".down")
    hidden, width = weight.shape[1:] if down else weight.shape[:0:-1]
    unit = KT_OUTPUTS * (4 if encoding == "int4" else 2)
    if hidden % unit or width % (unit * nodes):
        fitting = [str(count) for count in range(1, 9) if width % (unit * count) == 0]
        fix = f"--numa-nodes {' or '.join(fitting)}" if fitting and not hidden % unit else None
        raise InputError(
            f"for {target}, KTransformers needs the model's width, {hidden}, and each of {nodes} "
            f"NUMA nodes' share of an expert's width, {width}, to be multiples of {unit}. "
            f"Use {fix or 'another target'}"
        )
    grouping = Grouping(width // nodes if down else hidden, "f32", "centre")
    return Storage(weight.shape, f"{encoding}-grouped", "none", "kt", grouping, nodes)


def _without_second_error(source: Source, weight: Weight) -> str:
    """Rounding a rounded weight adds an error, which is small only in a wider encoding."""
    if source.exact_storage(weight):
        return "int4-exact"
    return "int4" if (source.code_bits(weight) or 16) < 4 else "int8"


def _parse(override: str) -> tuple[str, str]:
    pattern, _, encoding = (part.strip() for part in override.rpartition("="))
    if not pattern or encoding.lower() not in ENCODINGS:
        raise InputError(
            f"--set {override!r} must be PATTERN=ENCODING, with one of {', '.join(ENCODINGS)}."
        )
    return pattern, encoding.lower()
