"""The `quantization_config` that tells a loader each module's scheme."""

import re
from collections import defaultdict
from typing import Any

from ktconvert.export.layout import Exported, Scheme

_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)\.([^.]+)")


def quantization_config(tensors: list[Exported]) -> dict[str, Any] | None:
    """Returns None if nothing is quantized."""
    by_scheme: dict[Scheme | None, list[Exported]] = defaultdict(list)
    for tensor in tensors:
        if len(tensor.shape) == 2:
            by_scheme[tensor.scheme].append(tensor)
    # SGLang gives routed experts the scheme of "Linear"; transformers, the first that names them.
    schemes = sorted(filter(None, by_scheme), key=lambda s: -sum(t.routed for t in by_scheme[s]))
    if not schemes:
        return None
    groups = {
        f"group_{index}": {
            "targets": ["Linear"] * (index == 0) + _patterns(by_scheme[scheme]),
            "weights": {
                "num_bits": scheme.bits,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": scheme.group,
            },
            "input_activations": None,
            "output_activations": None,
            "format": "pack-quantized",
        }
        for index, scheme in enumerate(schemes)
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ["lm_head", *_patterns(by_scheme[None])],
    }


def _patterns(tensors: list[Exported]) -> list[str]:
    """Patterns for the modules in layers, by their fused names too: vLLM tries "Linear" before it
    looks at the parts of a fused module."""
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for tensor in tensors:
        if not (match := _IN_LAYER.fullmatch(tensor.module)):
            continue
        layer, parent, last = match.groups()
        if tensor.routed:  # Loaders have names of their own for the block and its matrices.
            pattern = r"\w+\.experts(\..*)?"
        else:
            names = dict.fromkeys([last, tensor.fused_module.rpartition(".")[2]])
            pattern = rf"{re.escape(parent)}\.({'|'.join(names)})"
        layers[pattern][layer] = None
    return [rf"re:.*layers\.({'|'.join(own)})\.{pattern}$" for pattern, own in layers.items()]
