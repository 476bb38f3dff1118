"""What a checkpoint's config says of its quantization. Whatever we cannot read is refused here.

A config may declare several schemes, and say by regular expressions which layer has which. Those
are never run: each tensor takes the scheme that fits its arrays.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktconvert.sources.metadata import CONFIG_FILE, GPTQ_FILE, MODELOPT_FILE, read_config
from ktformats.codecs.lookup import Lookup, Mxfp4, Nvfp4
from ktformats.errors import InputError
from ktformats.files import read_object
from ktrt.models.config import Config

WHOLE = 1 << 30  # A block or group that spans its axis.

COMPRESSED, AWQ, GPTQ = "compressed-tensors", "AWQ", "GPTQ"


@dataclass(frozen=True)
class Scaling:
    """One byte for each weight, and a scale for each block of `outputs` × `inputs`."""

    outputs: int
    inputs: int
    integer: bool = False

    def __str__(self) -> str:
        if self.inputs == WHOLE:
            return "one scale for each row" if self.outputs == 1 else "one scale in all"
        return f"blocks of {self.outputs} × {self.inputs}"


@dataclass(frozen=True)
class Packing:
    """Codes packed in 32-bit words, and a scale for each `group` of inputs."""

    method: str
    bits: int
    group: int
    symmetric: bool
    reordered: bool | None = False  # None leaves it to whether there is a g_idx.
    zeros_less_one: bool = False
    maybe_symmetric: bool = False  # Also where the config is silent, or says so of some layers.

    def __str__(self) -> str:
        group = "whole rows" if self.group == WHOLE else f"groups of {self.group}"
        needs = ["zero points"] * (not self.symmetric) + ["g_idx"] * bool(self.reordered)
        return f"{self.bits}-bit {self.method} in {' with '.join([group, *needs])}"


@dataclass(frozen=True)
class Fp4:
    """Two codes in each byte, and a scale for each run of inputs."""

    kind: str
    codec: type[Lookup]

    def __str__(self) -> str:
        return self.kind


Scheme = Scaling | Packing | Fp4

MXFP4, NVFP4 = Fp4("MXFP4", Mxfp4), Fp4("NVFP4", Nvfp4)
MXFP8, ONE_SCALE = Scaling(1, 32), Scaling(WHOLE, WHOLE)

_ROW_OR_TENSOR: list[Scheme] = [Scaling(1, WHOLE), ONE_SCALE]
_MODELOPT: dict[str, list[Scheme]] = {
    **dict.fromkeys(("fp8", "fp8_per_channel_per_token"), _ROW_OR_TENSOR),
    **{name: [Scaling(128, 128)] for name in ("fp8_pb_wo", "fp8_block_scales")},
    **{name: [NVFP4] for name in ("nvfp4", "w4a16_nvfp4")},
    **{name: [MXFP4] for name in ("mxfp4", "w4a16_mxfp4")},
    "mxfp8": [MXFP8],
}
_ROUND_GPTQ = ("auto_round:auto_gptq", "auto_round:gptq", "auto")
_ROUND_GPTQ_V2 = ("auto_round", "auto_round:gptqmodel")
_ROUND_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_INSTEAD = "Convert the original model, or an FP8, FP4, int4, AWQ, GPTQ or GGUF copy"


class _Section:
    """One object of a quantization config."""

    def __init__(self, values: object, path: Path, name: str = "") -> None:
        if not isinstance(values, dict):
            raise InputError(f"{path}: {name} must be an object. Restore or fix it.")
        self.values, self._path, self._prefix = values, path, name and f"{name}."
        self.typed = Config(values, path, self._prefix)

    def within(self, key: str) -> "_Section":
        return _Section(self.values.get(key), self._path, self._prefix + key)

    def variants(self, key: str, quantized: Callable[[str, Any], bool]) -> list["_Section"]:
        """This section, and what each rule under `key` makes of it for some layers."""
        if not self.values.get(key):
            return [self]
        rules = self.within(key)
        named = {name: rules.within(name) for name, rule in rules.values.items() if rule}
        # There may be a rule for each matrix of each expert, and most are alike.
        chosen = {repr(r.values): r for name, r in named.items() if quantized(name, r.values)}
        for rule in chosen.values():
            rule.values |= {k: v for k, v in self.values.items() if rule.values.get(k) is None}
        return [self, *chosen.values()]

    def choice(self, key: str, *supported: Any, required: bool = False) -> Any:
        """The first choice is the default."""
        value = self.values.get(key)
        if value is None and not required:
            return supported[0]
        plain = value.lower() if isinstance(value, str) else value
        if plain not in supported:
            raise self.refusal(key, f", only {' or '.join(map(repr, supported))}")
        return supported[supported.index(plain)]

    def forbid(self, *keys: str) -> None:
        for key in keys:
            if self.values.get(key):
                raise self.refusal(key)

    def refusal(self, key: str, detail: str = "") -> InputError:
        found = repr(self.values.get(key))[:120]
        cause = f"{self._prefix}{key} = {found} is not supported{detail}"
        return InputError(f"{self._path}: {cause}. {_INSTEAD}.")

    def group(self) -> int:
        return WHOLE if self.values.get("group_size") == -1 else self.typed.size("group_size")

    def block(self, key: str) -> tuple[int, int]:
        sizes = self.values.get(key)
        if isinstance(sizes, str):  # Older compressed-tensors write "128x128".
            sizes = [int(s) if s.isdecimal() and len(s) < 9 else s for s in sizes.split("x")]
        if not isinstance(sizes, list) or len(sizes) != 2:
            raise self.refusal(key, ", only [outputs, inputs]")
        outputs, inputs = (Config({key: s}, self._path, self._prefix).size(key) for s in sizes)
        return outputs, inputs


def read_schemes(folder: Path) -> list[Scheme]:
    section = _find_section(folder)
    if section is None:
        return _ROW_OR_TENSOR  # Such scales explain themselves.
    readers: dict[str, Callable[[_Section], list[Scheme]]] = {
        "fp8": _fp8,
        "fbgemm_fp8": _fp8,
        "mxfp8": lambda _: [MXFP8],
        "mxfp4": lambda _: [MXFP4],
        **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), _modelopt),
        "compressed-tensors": _compressed_tensors,
        "awq": _awq,
        "gptq": _gptq,
        "auto-round": _auto_round,
    }
    method = section.choice("quant_method", *readers, required=True)
    return list(dict.fromkeys([*readers[method](section), *_experts(section, method)]))


def _find_section(folder: Path) -> _Section | None:
    config = read_config(folder)
    for key in ("quantization_config", "compression_config"):
        if config.get(key):
            section = _Section(config[key], folder / CONFIG_FILE, key)
            if "quant_algo" in section.values:
                section.values.setdefault("quant_method", "modelopt")
            if section.values.get("quant_method") == "gptq" and (folder / GPTQ_FILE).exists():
                # Its copy in config.json may lack the format.
                for name, value in read_object(folder / GPTQ_FILE).items():
                    section.values.setdefault(name, value)
            if "quant_algo" in section.values and (folder / MODELOPT_FILE).exists():
                # Its copy in config.json may lack the layers.
                section.values = _modelopt_file(folder).values | section.values
            if "expert_dtype" in config:  # DeepSeek-V4 has it outside.
                section.values.setdefault("expert_dtype", config["expert_dtype"])
            return section
    if os.path.lexists(path := folder / GPTQ_FILE):
        return _Section({"quant_method": "gptq"} | read_object(path), path)
    return _modelopt_file(folder) if os.path.lexists(folder / MODELOPT_FILE) else None


def _modelopt_file(folder: Path) -> _Section:
    section = _Section(read_object(folder / MODELOPT_FILE), folder / MODELOPT_FILE)
    if "quant_algo" not in section.values:
        section = section.within("quantization")
    section.values["quant_method"] = "modelopt"
    return section


def _experts(section: _Section, method: str) -> list[Scheme]:
    """An FP8 checkpoint may say that its experts are FP4."""
    schemes: list[Scheme] = []
    if section.values.get("moe_quant_algo"):
        schemes += _MODELOPT[section.choice("moe_quant_algo", *_MODELOPT)]
    if method == "fp8" and section.choice("expert_dtype", "fp8", "fp4") == "fp4":
        schemes.append(MXFP4)
    return schemes


def _fp8(section: _Section) -> list[Scheme]:
    if section.values.get("weight_block_size") is None:
        return _ROW_OR_TENSOR
    return [Scaling(*section.block("weight_block_size"))]


def _modelopt(section: _Section) -> list[Scheme]:
    if (algorithm := section.choice("quant_algo", *_MODELOPT, "mixed_precision")) in _MODELOPT:
        return _MODELOPT[algorithm]
    layers = section.within("quantized_layers")
    # There may be a rule for each matrix of each expert, and most are alike.
    rules = map(layers.within, {repr(rule): name for name, rule in layers.values.items()}.values())
    algorithms = [rule.choice("quant_algo", *_MODELOPT, required=True) for rule in rules]
    schemes = [scheme for algorithm in algorithms for scheme in _MODELOPT[algorithm]]
    # The layers that ModelOpt left alone keep the blocks of an FP8 original.
    return schemes + (_fp8(section) if section.values.get("weight_block_size") else [])


def _compressed_tensors(section: _Section) -> list[Scheme]:
    formats: tuple[str, ...]
    formats = ("dense", "pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
    formats += ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized")
    section.choice("format", *formats, "mixed-precision")
    section.forbid("transform_config")
    if section.values.get("sparsity_config"):
        section.within("sparsity_config").choice("format", "dense")
    if not section.values.get("config_groups"):  # Only the KV cache is quantized.
        return []
    groups = section.within("config_groups")
    schemes: list[Scheme] = []
    for group in map(groups.within, groups.values):
        group.choice("format", *formats)
        if group.values.get("weights") is not None:
            schemes += _compressed_weights(group.within("weights"))
    return schemes


def _compressed_weights(weights: _Section) -> list[Scheme]:
    integer = weights.choice("type", "int", "float") == "int"
    bits = weights.choice("num_bits", 8, 4)
    symmetric = weights.typed.flag("symmetric", True)
    if bits == 4 and not integer:
        weights.choice("symmetric", True)
        weights.choice("strategy", "group", "tensor_group")
        return [NVFP4 if weights.choice("group_size", 16, 32, required=True) == 16 else MXFP4]
    implied = "tensor" if weights.values.get("group_size") is None else "group"
    strategy = weights.choice(
        "strategy", *dict.fromkeys([implied, "tensor", "channel", "group", "block"])
    )
    if strategy == "block":
        outputs, inputs = weights.block("block_structure")
    else:
        outputs = WHOLE if strategy == "tensor" else 1
        inputs = weights.group() if strategy == "group" else WHOLE
    schemes: list[Scheme] = [Scaling(outputs, inputs, integer)] if bits == 8 and symmetric else []
    if integer and outputs == 1:
        order = weights.choice("actorder", False, "weight", "static", "group", "dynamic", True)
        reordered = order in ("group", "dynamic", True) or None
        schemes.append(Packing(COMPRESSED, bits, inputs, symmetric, reordered))
    if not schemes:
        raise weights.refusal("strategy" if integer else "symmetric", f" with these {bits} bits")
    return schemes


def _awq(section: _Section) -> list[Scheme]:
    for key in ("version", "format", "checkpoint_format"):
        section.choice(key, "gemm")
    if section.values.get("backend") == "llm-awq":
        raise section.refusal("backend")
    return [Packing(AWQ, section.choice("bits", 4), section.group(), symmetric=False)]


def _gptq(section: _Section) -> list[Scheme]:
    section.forbid("is_marlin_format", "rotation", "adapter")
    section.choice("pack_dtype", "int32")
    key = "checkpoint_format" if section.values.get("checkpoint_format") else "format"
    zeros_less_one = section.choice(key, "gptq", "gptq_v2") == "gptq"
    # A rule that starts with -: leaves its layers in float.
    variants = section.variants("dynamic", lambda pattern, _: not pattern.startswith("-:"))
    return _gptq_packings(variants, zeros_less_one)


def _gptq_packings(variants: list[_Section], zeros_less_one: bool) -> list[Scheme]:
    # Where the variants differ or are silent, assume least: zero points and order are then read.
    symmetric = all(each.typed.flag("sym", False) for each in variants)
    maybe = any(each.typed.flag("sym", True) for each in variants)
    orders = {_gptq_reorders(each) for each in variants}
    shared = symmetric, orders.pop() if len(orders) == 1 else None, zeros_less_one, maybe
    return [Packing(GPTQ, each.choice("bits", 4, 8), each.group(), *shared) for each in variants]


def _auto_round(section: _Section) -> list[Scheme]:
    """AutoRound's integer formats are those of GPTQ and AWQ."""
    packing = section.choice("packing_format", *_ROUND_GPTQ, *_ROUND_GPTQ_V2, *_ROUND_AWQ)
    variants = section.variants("extra_config", lambda _, rule: rule.get("bits") not in (16, 32))
    for each in variants:
        each.choice("data_type", "int")
        each.forbid("rotation_config", "spinquant_config", "hadamard_config", "super_bits")
    if packing in _ROUND_AWQ:
        return [Packing(AWQ, each.choice("bits", 4), each.group(), False) for each in variants]
    return _gptq_packings(variants, zeros_less_one=packing in _ROUND_GPTQ)


def _gptq_reorders(section: _Section) -> bool | None:
    if section.values.get("desc_act") is None:
        return None
    return section.typed.flag("desc_act", False) and not section.typed.flag("static_groups", False)
