"""A reader written from formats/SPEC.md alone. It shares no code with the product."""

import json

import numpy as np
import torch
from safetensors import safe_open


def hadamard(size):
    index = np.arange(size)
    return (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(size)


def turn(rows, rotation):
    if rotation in ("none", "permutation"):
        return rows
    block = int(rotation.removeprefix("hadamard"))
    return (rows.reshape(-1, block) @ hadamard(block)).reshape(rows.shape)


def entry_of(pack, name):
    return json.loads((pack / "manifest.json").read_text())["tensors"][name]


FIELD_TYPES = {"u8": torch.uint8, "u16": torch.uint16, "u32": torch.uint32, "f32": torch.float}
FIELD_TYPES |= {"f16": torch.half, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}
LOOKUP_RECORDS = {"mxfp4": 32, "nvfp4": 16, "iq4-nl": 32, "iq4-xs": 256}


def record_fields(part, inputs, n, k):
    records = part("groups").astype(np.uint8)[:, n // 16, k // inputs]

    def field(start, kind):
        size = FIELD_TYPES[kind].itemsize
        places = (start + n % 16 * size)[..., None] + np.arange(size)
        raw = torch.from_numpy(np.take_along_axis(records, places[None], axis=-1).copy())
        return raw.view(FIELD_TYPES[kind])[..., 0].double().numpy()

    return field


def lookup_weights(part, encoding, n, k):
    field, codes = record_fields(part, LOOKUP_RECORDS[encoding], n, k), nibbles(part, n, k)
    fp4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * np.where(codes < 8, 1, -1)
    iq4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
    match encoding:
        case "mxfp4":
            return fp4 * 2 ** (field(0, "u8") - 127)
        case "nvfp4":
            return fp4 * field(0, "e4m3") * part("scales")[:, n // 16, n % 16]
        case "iq4-nl":
            return iq4[codes] * field(0, "f16")
    j = k % 256 // 32
    subscale = 16 * (field(32, "u16") // 4**j % 4) + field(64, "u32") // 16**j % 16 - 32
    return iq4[codes] * field(0, "f16") * subscale


def exact_weights(part, grouping, n, k):
    field = record_fields(part, grouping["inputs"], n, k)
    codes, scale = nibbles(part, n, k), field(0, grouping["scale"])
    rest = 64 if grouping["scale"] == "f32" else 32
    match grouping["offset"]:
        case "centre":
            return scale * (codes - 8)
        case "zero":
            return scale * (codes - field(rest, "u8"))
        case "minimum":
            return scale * codes + field(rest, "f16")
    level = rest + 32 + k % 256 // 32 * 16
    return scale * field(level, "u8") * codes - field(rest, "f16") * field(level + 128, "u8")


def nibbles(part, n, k):
    pair = part("codes")[:, n // 16, k // 64, k % 64 // 8, n % 16, k % 4].astype(int)
    return pair >> 4 * (k // 4 % 2) & 15


UPPER_LEVELS = {
    2: [2, 5, 9, 16],
    3: [1, 2, 4, 5, 7, 9, 12, 16],
    4: [*range(8), 9, 10, 12, 14, 16, 19, 23, 29],
    5: [*range(20), 21, 22, 24, 26, 28, 30, 33, 36, 40, 44, 50, 59],
    6: [*range(49), 50, 52, 54, 57, 60, 63, 66, 69, 73, 77, 82, 87, 94, 103, 117],
}


def trellis_levels(codes, bits):
    """One matrix's levels, [padded outputs, padded inputs]."""
    n, k = np.indices((16 * codes.shape[0], 64 * codes.shape[1]))
    r, t, codes = k % 32 // 4, 4 * (n % 16) + k % 4, codes.astype(int)

    def plane(j, t=t):
        return codes[n // 16, k // 64, bits * (k % 64 // 32) + j, t // 4, t % 4]

    b = [plane(0, (t + 64 - a) % 64) >> r & 1 for a in range(4)]
    top = plane(bits - 1) >> r & 1
    if bits == 2:
        plain = plane(1) >> (r ^ 2) & 1
    elif bits <= 4:
        plain = (plane(1 + r % 2) >> ((r & 6) ^ 2) & 3) + 4 * top * (bits == 4)
    else:
        four = plane(1 + r % 4) >> (r & 4) & 15
        plain = four if bits == 5 else np.where(top, 15 - four, 16 + four)
    upper = np.array(UPPER_LEVELS[bits])
    levels = np.concatenate([-upper[::-1] - (bits >= 4), upper])
    return levels[4 * plain + 2 * (b[0] ^ b[1] ^ b[3]) + b[2]]


def marlin_codes(words, bits, n, k):
    """`words` is [..., inputs / 16, words of a row]."""
    t, j = 4 * (n % 8) + k % 8 // 2, n % 64 // 16
    h, u, o = n % 16 // 8, k % 16 // 8, k % 2
    if bits == 4:
        column, shift = 128 * (n // 64) + 4 * t + j, 4 * (4 * o + 2 * h + u)
    else:
        column, shift = 256 * (n // 64) + 8 * t + 2 * j + h, 8 * (2 * o + u)
    return words.astype(np.int64)[..., k // 16, column] >> shift & 2**bits - 1


def marlin_scales(scales, n, group):
    if scales.shape[-2] > 1:
        return scales[..., group, 64 * (n // 64) + 8 * (n % 8) + n % 64 // 8]
    return scales[..., group, 32 * (n // 32) + 8 * (n % 8 // 2) + 2 * (n % 32 // 8) + n % 2]


def kt_slice(weight, scale, bits):
    """One slice's weights, [outputs, inputs]."""
    outputs, inputs = len(scale), len(weight) * 8 // bits // len(scale)
    (n, k), block = np.indices((outputs, inputs)), 512 // bits
    n0, k0 = n - n % block, k - k % 3584
    h, c = np.minimum(block, outputs - n0), np.minimum(3584, inputs - k0)
    at = n0 * inputs + k0 * h + 32 * ((n - n0) // 32) * c + 32 * block * ((k - k0) // block)
    at = at * bits // 8 + 1024 * (n % 32 // 16) + 64 * (k % 64 // 4) + 4 * (n % 16) + k % 4
    byte = weight.view(np.uint8)[at]
    if bits == 4:
        byte = np.where(k % 128 < 64, byte << 4, byte & 0xF0)
    return byte.view(np.int8) * scale.astype(np.float64)[n]


def kt_weights(file, name, entry):
    _, layer, _, which = name.split(".")

    def one(expert, node):
        key = f"blk.{layer}.ffn_{which}_exps.{expert}.numa.{node}"
        arrays = (file.get_tensor(f"{key}.{part}").numpy() for part in ("weight", "scale"))
        return kt_slice(*arrays, int(entry["encoding"][3]))

    join, nodes = np.hstack if which == "down" else np.vstack, range(entry["numa_nodes"])
    return np.stack([join([one(e, node) for node in nodes]) for e in range(entry["shape"][0])])


def stored_weights(pack, name):
    """float64 [experts, padded outputs, padded inputs], still under any Hadamard rotation."""
    entry = entry_of(pack, name)
    with safe_open(pack / entry["file"], "pt") as file:

        def part(which):
            return file.get_tensor(f"{name}.{which}").to(torch.float64).numpy()

        if entry["layout"] == "plain":
            return part("values")
        n, k = np.indices(entry["padded_shape"][-2:])
        if entry["layout"] == "kt":
            return kt_weights(file, name, entry)
        if entry["layout"] == "marlin":
            bits, group = int(entry["encoding"][3]), k // entry["grouping"]["inputs"]
            codes = marlin_codes(part("words"), bits, n, k) - 2 ** (bits - 1)
            return codes * marlin_scales(part("scales"), n, group)
        if entry["layout"] == "panel":
            return part("values")[:, n // 16, k, n % 16]
        if entry["encoding"] in ("int4-exact", *LOOKUP_RECORDS):
            if "grouping" in entry:
                stored = exact_weights(part, entry["grouping"], n, k)
            else:
                stored = lookup_weights(part, entry["encoding"], n, k)
            if entry["rotation"] == "permutation":
                for matrix, order in zip(stored, part("order").astype(int), strict=True):
                    matrix[:, order] = matrix[:, : len(order)].copy()
            return stored
        scales = part("scales")[:, n // 16, n % 16]
        if entry["encoding"].startswith("trellis"):
            bits = int(entry["encoding"][-1])
            return scales * np.stack([trellis_levels(each, bits) for each in part("codes")])
        if entry["encoding"] == "int8":
            return scales * (part("codes")[:, n // 16, k // 64, k % 64 // 4, n % 16, k % 4] - 128)
        codes = nibbles(part, n, k) - 8
        return scales * part("subscales")[:, n // 16, k // 64, n % 16, k % 64 // 32] * codes


def weights(pack, name):
    entry, stored = entry_of(pack, name), stored_weights(pack, name)
    if entry["layout"] == "plain":
        return stored
    outputs, inputs = entry["shape"][-2:]
    return turn(stored, entry["rotation"])[:, :outputs, :inputs].reshape(entry["shape"])


def product(pack, name, x, expert=0):
    """x times the matrix, with the input rounded as the specification says."""
    entry = entry_of(pack, name)
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, entry["padded_shape"][-1] - x.shape[1])))
    rotated = turn(padded, entry["rotation"])
    if entry["layout"].startswith("tile"):
        step = np.abs(rotated).max(axis=1, keepdims=True) / 127
        rotated = np.rint(rotated / step) * step
    return (rotated @ stored_weights(pack, name)[expert].T)[:, : entry["shape"][-2]]
