"""Chooses each tensor's encoding and file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from ktconvert.planning.sizing import Files, fit_to_size
from ktconvert.sources import Source
from ktconvert.targets import KT_NUMA_NODES, TARGETS, Target, target_named
from ktformats.codecs import F32, Bf16, Codec, Int4, Int4Exact, Int8, KtInt4, KtInt8, settable
from ktformats.codecs.marlin import MARLIN_GROUPS, MarlinInt4, MarlinInt8
from ktformats.codecs.tiles import MarlinTiles
from ktformats.codecs.trellis import Trellis
from ktformats.errors import InputError
from ktformats.groups import Grouping
from ktformats.storage import Storage
from ktrt.models.decoder import Decoder
from ktrt.ops import Weight

OUTER_FILE = "outer.safetensors"
MTP_FILE = "mtp.safetensors"
VISION_FILE = "vision.safetensors"


@dataclass(frozen=True)
class Choices:
    target: str
    overrides: tuple[str, ...] = ()  # PATTERN=ENCODING; of those that match, the last holds.
    requantize: bool = False
    numa_nodes: int = KT_NUMA_NODES
    size: int | None = None  # The most bytes in the pack's folder, for the target SIZED.
    sensitivity: tuple[tuple[str, float], ...] = ()  # Of each tensor, once it is measured.

    @property
    def preset(self) -> Target:
        return target_named(self.target)

    @property
    def label(self) -> str:
        """Names the pack, in its manifest and as a folder."""
        if not self.size:
            return self.target
        power = min(4, (len(str(self.size)) - 1) // 3)
        return f"{self.size / 1000**power:.4g}{('', *'KMGT')[power]}B"


def weights_by_file(model: Decoder) -> dict[str, list[Weight]]:
    layers = {f"layer-{i:03}.safetensors": layer.weights for i, layer in enumerate(model.layers)}
    parts = {MTP_FILE: model.mtp, VISION_FILE: model.tower}
    optional = {file: part.weights for file, part in parts.items() if part}
    return layers | {OUTER_FILE: model.outer_weights} | optional


def plan_files(source: Source, choices: Choices) -> Files:
    model, files = source.model, weights_by_file(source.model)
    if choices.preset.for_ktransformers and not any(map(_is_routed, model.main_weights)):
        raise InputError(
            f"{choices.target} holds routed experts, and this {source.family} model has none. "
            "Use another target."
        )
    targets = {w: _target_of(w, file, choices) for file, weights in files.items() for w in weights}
    keep_codes = not choices.requantize and any(map(source.code_bits, model.main_weights))
    codecs = {
        weight.name: _codec(source, weight, targets[weight], keep_codes)
        for weight in model.weights
        if weight.role in ("dense", "expert", "table")
    }
    fixed = set(model.tower.weights if model.tower else ())
    for override in choices.overrides:
        pattern, codec = _parse(override)
        names = [name for name in codecs if fnmatchcase(name, pattern)]
        if not names:
            examples = ", ".join(name for name in codecs if name.startswith(("layers.0.", "head")))
            raise InputError(
                f"--set {override!r} matches no tensor that can be set. A pattern such as "
                f"'layers.*.down' matches whole names, like {examples}."
            )
        codecs |= dict.fromkeys(names, codec)
        fixed |= {weight for weight in model.weights if weight.name in names}

    def storage(weight: Weight) -> Storage:
        exact_in_bf16 = weight.role == "float" and source.kind(weight) == "BF16"
        codec = codecs.get(weight.name, Bf16 if exact_in_bf16 else F32)
        layout, linear = targets[weight].layout, _is_linear(model, weight)
        try:
            if layout == "kt" and _is_routed(weight):
                return _for_ktransformers(weight, codec, choices.target, choices.numa_nodes)
            if layout == "marlin" and issubclass(codec, Trellis):
                raise InputError(f"Marlin has no {codec.encoding}. Use an amx target, or set int4")
            if layout == "marlin" and issubclass(codec, MarlinTiles):
                if linear:
                    return _for_marlin(source, weight, codec)
                codec = Bf16  # Marlin has no kernel for it, whatever --set says.
            exact = source.exact_storage(weight) if codec.keeps_codes else None
            usual = exact or Storage.usual(weight.shape, codec.encoding)
            if layout in codec.layouts and linear and not _is_routed(weight):
                return replace(usual, layout=layout)
            return usual
        except InputError as error:
            raise InputError(f"Tensor {weight.name} cannot be packed: {error}.") from None

    planned = {file: {w.name: storage(w) for w in weights} for file, weights in files.items()}
    if not choices.size:
        return planned
    fixed |= {*model.tables, *filter(_per_head, model.weights)}
    free = [w for w in model.weights if w.name in codecs and w not in fixed]
    return fit_to_size(source, planned, free, choices.size, dict(choices.sensitivity), keep_codes)


def calibrated_weights(model: Decoder, storage: Mapping[str, Storage]) -> list[Weight]:
    """The weights that GPTQ rounds. No text reaches the tower."""
    weights = model.main_weights + (model.mtp.weights if model.mtp else [])
    return [w for w in weights if is_searched(storage[w.name]) and _is_linear(model, w)]


def is_searched(storage: Storage) -> bool:
    return storage.codec.uses_gptq and not storage.codec.keeps_codes


def source_kinds(source: Source) -> list[str]:
    return sorted({source.kind(weight) for weight in source.model.main_weights})


def storages(files: Files) -> dict[str, Storage]:
    return {name: storage for tensors in files.values() for name, storage in tensors.items()}


def is_four_bit(source: Source) -> bool:
    """Whether any tensor has five bits a weight or fewer, scales included."""
    return any((source.code_bits(weight) or 16) <= 5 for weight in source.model.main_weights)


def _target_of(weight: Weight, file: str, choices: Choices) -> Target:
    """The MTP layer, the tower and tables always run on the CPU, so they have its layout."""
    target, on_cpu = choices.preset, file in (MTP_FILE, VISION_FILE) or weight.role == "table"
    if not on_cpu or settable()[target.expert].bits > 8:
        return target
    return Target(Int8.encoding, Int8.encoding if file == VISION_FILE else target.expert)


def _codec(source: Source, weight: Weight, target: Target, keep_codes: bool) -> type[Codec]:
    dense, expert = settable()[target.dense], settable()[target.expert]
    if keep_codes and expert.bits == 4:
        if target.layout == "marlin" and _marlin_group(source, weight):
            return Int4Exact
        if target.rotates:
            return _without_second_error(source, weight)
    if _per_head(weight) and dense.bits < 8:  # They are small, and never calibrated.
        return Int8
    return expert if weight.role == "expert" else dense


def _per_head(weight: Weight) -> bool:
    return weight.role == "dense" and len(weight.shape) == 3


def _is_routed(weight: Weight) -> bool:
    return weight.role == "expert" and len(weight.shape) == 3


def _is_linear(model: Decoder, weight: Weight) -> bool:
    """A table that is only looked up is not linear, nor are matrices that each head has."""
    looked_up = weight.role == "table" or (weight is model.embedding and weight is not model.head)
    return not looked_up and (len(weight.shape) == 2 or _is_routed(weight))


def _marlin_group(source: Source, weight: Weight) -> int | None:
    """The size of group with which Marlin holds the source's own codes, if it can."""
    exact = source.exact_storage(weight)
    if not exact or not exact.grouping or exact.permuted or exact.grouping.offset != "centre":
        return None
    return _dividing_group(min(exact.grouping.inputs, weight.shape[-1]))


def _dividing_group(inputs: int) -> int:
    return next((group for group in MARLIN_GROUPS if inputs % group == 0), MARLIN_GROUPS[-1])


def _for_marlin(source: Source, weight: Weight, codec: type[Codec]) -> Storage:
    kept = _marlin_group(source, weight) if codec.keeps_codes else None
    # vLLM wants whole groups, and of one size in an expert's three matrices.
    inputs = math.gcd(*weight.shape[-2:]) if weight.role == "expert" else weight.shape[-1]
    own, group = (MarlinInt8, _dividing_group(inputs)) if codec.bits == 8 else (MarlinInt4, 32)
    grouping = Grouping(kept or group, "f16", "centre")
    return Storage(weight.shape, own.encoding, "none", "marlin", grouping, source_codes=bool(kept))


def _for_ktransformers(weight: Weight, codec: type[Codec], target: str, nodes: int) -> Storage:
    if codec is not settable()[TARGETS[target].expert]:
        raise InputError(
            "KTransformers loads all routed experts in one encoding. Leave them out of --set"
        )
    down = weight.name.endswith(".down")
    hidden, width = weight.shape[1:] if down else weight.shape[:0:-1]
    unit = 512 // codec.bits
    if hidden % unit or width % (unit * nodes):
        fitting = [str(count) for count in range(1, 9) if width % (unit * count) == 0]
        fix = f"--numa-nodes {' or '.join(fitting)}" if fitting and not hidden % unit else None
        raise InputError(
            f"for {target}, KTransformers needs the model's width, {hidden}, and each of {nodes} "
            f"NUMA nodes' share of an expert's width, {width}, to be multiples of {unit}. "
            f"Use {fix or 'another target'}"
        )
    grouping = Grouping(width // nodes if down else hidden, "f32", "centre")
    own = KtInt4 if codec.bits == 4 else KtInt8
    return Storage(weight.shape, own.encoding, "none", "kt", grouping, nodes)


def _without_second_error(source: Source, weight: Weight) -> type[Codec]:
    """Rounding a rounded weight adds an error, which is small only in a wider encoding."""
    if exact := source.exact_storage(weight):
        return type(exact.codec)
    return Int4 if (source.code_bits(weight) or 16) < 4 else Int8


def _parse(override: str) -> tuple[str, type[Codec]]:
    pattern, _, encoding = (part.strip() for part in override.rpartition("="))
    if not pattern or encoding.lower() not in settable():
        raise InputError(
            f"--set {override!r} must be PATTERN=ENCODING, with one of {', '.join(settable())}."
        )
    return pattern, settable()[encoding.lower()]
