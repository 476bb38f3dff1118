"""Rewrites a BF16 model folder as quantizers publish it. It shares no code with the product.

    weights = rewrite(source, folder, FORMATS["fp8-block"])

`weights` maps each tensor's plain name to the float64 values that the new folder means.
"""

import json
import re
import shutil
from collections.abc import Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

LINEAR = r"\.layers\.\d+\..*(_proj|_linear|\.w[123])(\.weight)?$"
EXPERTS = r"\.(mlp|block_sparse_moe)\..*(_proj|_linear|\.w[123])(\.weight)?$"


@dataclass(frozen=True)
class Bytes:
    """FP8 or int8. `block` is (outputs, inputs), where None spans the axis."""

    method: str = "fp8"
    block: tuple = (128, 128)
    dtype: torch.dtype = torch.float8_e4m3fn
    scale_dtype: torch.dtype = torch.float32  # uint8 and float8_e8m0fnu hold exponents.
    fused: bool = False  # Whether stacks of experts stay whole.

    def config(self):
        outputs, inputs = self.block
        if self.method == "modelopt":
            return {"quant_method": "modelopt", "quant_algo": "FP8"}
        if self.method != "compressed-tensors":
            blocks = {"weight_block_size": [outputs, inputs]} if inputs else {}
            return {"quant_method": self.method, "activation_scheme": "dynamic", **blocks}
        kind = "float" if self.dtype.is_floating_point else "int"
        weights = {"type": kind, "num_bits": 8, "symmetric": True}
        if inputs:
            weights |= {"strategy": "block", "block_structure": [outputs, inputs]}
        else:
            weights["strategy"] = "channel" if outputs else "tensor"
        return _compressed_config(f"{kind}-quantized", weights)

    def encode(self, name, weight, noise):
        *stack, outputs, inputs = weight.shape
        high, wide = self.block[0] or outputs, self.block[1] or inputs
        padded = pad(weight.float(), (0, -inputs % wide, 0, -outputs % high))
        blocks = padded.unflatten(-1, (-1, wide)).unflatten(-3, (-1, high))
        top = torch.finfo(self.dtype).max if self.dtype.is_floating_point else 127
        scales = blocks.abs().amax((-3, -1)).clamp(min=1e-12) / top
        if self.scale_dtype.itemsize == 1:
            exponents = scales.log2().ceil()
            stored = (exponents + 127).to(torch.uint8).view(self.scale_dtype)
            scales = exponents.exp2()
        else:
            stored = scales.to(self.scale_dtype)
            scales = stored.float()
        scaled = (blocks / scales[..., :, None, :, None]).clamp_(-top, top).reshape(padded.shape)
        scaled = scaled if self.dtype.is_floating_point else scaled.round_()
        codes = scaled[..., :outputs, :inputs].to(self.dtype)

        def decode():
            spread = scales.double().repeat_interleave(high, -2).repeat_interleave(wide, -1)
            return codes.double() * spread[..., :outputs, :inputs]

        suffix = "_scale_inv" if self.method == "fp8" and self.block[1] else "_scale"
        arrays = {name: codes, name + suffix: stored}
        if self.block == (None, None):
            arrays[name + suffix] = stored.reshape(stack)
            owner = name.removesuffix("weight") if name.endswith(".weight") else name + "_"
            arrays[owner + "input_scale"] = torch.tensor(0.5)
        return arrays, decode


@dataclass(frozen=True)
class Words:
    """Integer codes in 32-bit words. A `group` of -1 spans the row."""

    method: str = "compressed-tensors"  # Or "awq", "gptq" or "gptq_v2".
    group: int = 32
    symmetric: bool = True
    reordered: bool = False
    scale_dtype: torch.dtype = torch.float16
    bits: int = 4
    fused = False

    def config(self):
        if self.method == "compressed-tensors":
            weights = {
                "type": "int",
                "num_bits": self.bits,
                "symmetric": self.symmetric,
                "strategy": "channel" if self.group == -1 else "group",
                "group_size": None if self.group == -1 else self.group,
                "actorder": "group" if self.reordered else None,
            }
            return _compressed_config("pack-quantized", weights)
        common = {"bits": self.bits, "group_size": self.group}
        if self.method == "awq":
            return common | {"quant_method": "awq", "version": "gemm", "zero_point": True}
        own = {"checkpoint_format": self.method, "sym": self.symmetric, "desc_act": self.reordered}
        return common | {"quant_method": "gptq"} | own

    def encode(self, name, weight, noise):
        inputs, top = weight.shape[1], 2**self.bits - 1
        size = inputs if self.group == -1 else self.group
        order = torch.randperm(inputs, generator=noise) if self.reordered else torch.arange(inputs)
        group_of = order.argsort() // size
        in_order = weight[:, order] if self.reordered else weight
        groups = pad(in_order.float(), (0, -inputs % size)).unflatten(1, (-1, size))
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        span = 2 * torch.maximum(-low, high) if self.symmetric else high - low
        stored = (span / top).clamp(min=1e-6).to(self.scale_dtype)
        scales = stored.float()
        zeros = (-low / scales).round().clamp(0, top)
        if self.symmetric:
            zeros.fill_(2 ** (self.bits - 1))
        codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, top)
        codes, zeros = codes.flatten(1)[:, :inputs].to(torch.uint8), zeros.to(torch.uint8)
        if self.reordered:
            codes = codes[:, order.argsort()]

        def decode():
            return (codes.double() - zeros[:, group_of]) * stored.double()[:, group_of]

        arrays = self._arrays(codes, zeros, stored, group_of.int())
        return {name.removesuffix("weight") + key: each for key, each in arrays.items()}, decode

    def _arrays(self, codes, zeros, scales, group_of):
        if self.method == "awq":
            words = partial(self._words, turn=[0, 2, 4, 6, 1, 3, 5, 7])
            return {"qweight": words(codes.T), "qzeros": words(zeros.T), "scales": scales.T}
        if self.method.startswith("gptq"):
            zeros = (zeros.int() - int(self.method == "gptq")) % 2**self.bits
            packed = {"qweight": self._words(codes).T, "qzeros": self._words(zeros.T)}
            return packed | {"scales": scales.T, "g_idx": group_of}
        arrays = {"weight_packed": self._words(codes), "weight_scale": scales}
        arrays["weight_shape"] = torch.tensor(codes.shape)
        if not self.symmetric:
            arrays["weight_zero_point"] = self._words(zeros.T).T
        if self.reordered:
            arrays["weight_g_idx"] = group_of
        return arrays

    def _words(self, codes, turn=None):
        """Packs the last axis. `turn` lists the neighbours from the lowest bits up."""
        count = 32 // self.bits
        neighbours = pad(codes, (0, -codes.shape[1] % count)).unflatten(1, (-1, count))
        words = torch.zeros(neighbours.shape[:2], dtype=torch.int32)
        for place, neighbour in enumerate(turn or range(count)):
            words |= neighbours[..., neighbour].int() << place * self.bits
        return words


@dataclass(frozen=True)
class Fp4:
    """MXFP4 or NVFP4, as `method` names the arrays: gpt-oss's is "mxfp4", and DeepSeek's "fp8"."""

    method: str
    group: int = 32  # NVFP4 has 16.
    fused: bool = False

    def config(self):
        if self.method == "compressed-tensors":
            kind, strategy = ("nv", "tensor_group") if self.group == 16 else ("mx", "group")
            own = {"type": "float", "num_bits": 4, "strategy": strategy, "group_size": self.group}
            return _compressed_config(f"{kind}fp4-pack-quantized", own)
        return {"quant_method": self.method} | {
            "mxfp4": {},
            "fp8": {"weight_block_size": [128, 128], "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
            "modelopt": {"quant_algo": "NVFP4" if self.group == 16 else "MXFP4"},
        }[self.method]

    def encode(self, name, weight, noise):
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        groups = weight.float().unflatten(-1, (-1, self.group))
        peaks = groups.abs().amax(-1).clamp(min=1e-12)
        if self.group == 32:
            stored = ((peaks / 6).log2().ceil() + 127).to(torch.uint8)
            scales, whole = (stored.double() - 127).exp2(), None
        else:
            factor = peaks.amax((-2, -1), keepdim=True) / (6 * 448)
            stored = (peaks / 6 / factor).clamp(2**-9, 448).to(torch.float8_e4m3fn)
            divides = self.method == "compressed-tensors"
            whole = 1 / factor if divides else factor
            scales = stored.double() / whole if divides else stored.double() * whole
        scaled = groups / scales.float()[..., None]
        nearest = torch.bucketize(scaled.abs(), (sizes[1:] + sizes[:-1]) / 2)
        codes = (nearest + 8 * (scaled < 0)).to(torch.uint8)

        def decode():
            return (torch.cat([sizes, -sizes])[codes.long()] * scales[..., None]).flatten(-2)

        return self._arrays(name, codes[..., 0::2] | codes[..., 1::2] << 4, stored, whole), decode

    def _arrays(self, name, pairs, scales, whole):
        stem, rows = name.removesuffix("weight"), pairs.flatten(-2)
        if self.method == "mxfp4":
            stem = name.removesuffix(".weight")
            return {f"{stem}_blocks": pairs, f"{stem}_scales": scales}
        if self.method == "fp8":
            return {name: rows.view(torch.int8), f"{stem}scale": scales.view(torch.float8_e8m0fnu)}
        if self.method == "modelopt":
            stem += "" if name.endswith(".weight") else "_"
            arrays = {name: rows, f"{stem}weight_scale": scales}
            names, shape = ("weight_scale_2", "input_scale"), rows.shape[:-2]
        else:
            arrays = {f"{stem}weight_packed": rows, f"{stem}weight_scale": scales}
            names, shape = ("weight_global_scale", "input_global_scale"), (1,)
        if whole is not None:
            arrays |= {
                stem + names[0]: whole.reshape(shape),
                stem + names[1]: torch.full(shape, 3.0),
            }
        return arrays


FP4_FORMATS = {
    "mxfp4": Fp4("mxfp4"),
    "mxfp4-deepseek": Fp4("fp8"),
    "mxfp4-compressed": Fp4("compressed-tensors"),
    "nvfp4": Fp4("modelopt", 16),
    "nvfp4-compressed": Fp4("compressed-tensors", 16),
}
FORMATS = {
    "fp8-block": Bytes(),
    "fp8-row": Bytes("compressed-tensors", (1, None)),
    "fp8-tensor": Bytes("fp8", (None, None)),
    "int4": Words(scale_dtype=torch.bfloat16),  # As Kimi-K2.
    "awq": Words("awq", symmetric=False),
    "gptq": Words("gptq"),
    "gptq-reordered": Words("gptq", symmetric=False, reordered=True),
}


class Decoded(Mapping):
    """Decodes on each look-up, since a real model does not fit in memory as float64."""

    def __init__(self, decoders):
        self._decoders = decoders

    def __getitem__(self, name):
        return self._decoders[name]().numpy()

    def __iter__(self):
        return iter(self._decoders)

    def __len__(self):
        return len(self._decoders)


@contextmanager
def _one_thread():
    """On a busy machine, torch's threads make thousands of small operations far slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def rewrite(source, folder, form, which=LINEAR):
    """Quantizes the tensors whose names `which` finds. `form` is a Bytes, Words or Fp4."""
    folder.mkdir(parents=True)
    for path in source.iterdir():
        if path.is_file() and ".safetensors" not in path.name:
            shutil.copyfile(path, folder / path.name)
    noise = torch.Generator().manual_seed(0)
    decoders, index, plain = {}, {}, []
    shards = sorted(source.glob("model*.safetensors"))
    for shard in shards:
        arrays = {}
        for stored_name, stored in load_file(shard).items():
            if not re.search(which, stored_name):
                arrays[stored_name], decoders[stored_name] = stored, stored.double
                plain += [stored_name.removesuffix(".weight")] * (stored.ndim == 2)
                continue
            whole = form.fused or stored.ndim == 2
            for name, weight in [(stored_name, stored)] if whole else _experts(stored_name, stored):
                encoded, decoders[name] = form.encode(name, weight, noise)
                arrays |= encoded
        contiguous = {name: array.contiguous() for name, array in arrays.items()}
        save_file(contiguous, folder / shard.name, {"format": "pt"})
        index |= dict.fromkeys(arrays, shard.name)
    if len(shards) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = form.config()
    if form.method == "compressed-tensors":
        config["quantization_config"]["ignore"] = sorted({"lm_head", *plain})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return Decoded(decoders)


def matrix(weights, weight, expert=0):
    """What one of the product's weights should be, for granitemoe and llama."""
    match weight.name.split("."):
        case ["layers", layer, "attention", ("q" | "k" | "v" | "o") as which]:
            return weights[f"model.layers.{layer}.self_attn.{which}_proj.weight"]
        case ["layers", layer, "mlp", which]:
            return weights[f"model.layers.{layer}.mlp.{which}_proj.weight"]
        case ["layers", layer, "experts", which]:
            block = f"model.layers.{layer}.block_sparse_moe."
            if (name := f"{block}experts.{expert}.{which}_proj.weight") in weights:
                return weights[name]
            if which == "down":
                names = ["output_linear.weight", "experts.down_proj"]
            else:
                names = ["input_linear.weight", "experts.gate_up_proj"]
            [fused] = [weights[block + name][expert] for name in names if block + name in weights]
            half = len(fused) // 2
            return {"gate": fused[:half], "up": fused[half:], "down": fused}[which]
    raise KeyError(weight.name)


def projections(model):
    """The product's weights that LINEAR covers."""
    return [w for layer in model.layers for w in layer.weights if w.role in ("dense", "expert")]


def edit_arrays(folder, change):
    arrays = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(arrays)
    save_file({name: each.contiguous() for name, each in arrays.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def _experts(name, stack):
    block, which = re.fullmatch(r"(.*?\.)(?:experts\.)?(\w+)(?:\.weight)?", name).groups()
    parts = ["gate", "up"] if which in ("input_linear", "gate_up_proj") else ["down"]
    return [
        (f"{block}experts.{expert}.{part}_proj.weight", weight)
        for expert, fused in enumerate(stack)
        for part, weight in zip(parts, fused.chunk(len(parts)), strict=True)
    ]


def _compressed_config(form, weights):
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
