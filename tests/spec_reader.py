"""A reader written from formats/SPEC.md alone. It shares no code with the product."""

import json

import numpy as np
import torch
from safetensors import safe_open


def hadamard(size):
    index = np.arange(size)
    return (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(size)


def turn(rows, rotation):
    if rotation == "none":
        return rows
    block = int(rotation.removeprefix("hadamard"))
    return (rows.reshape(-1, block) @ hadamard(block)).reshape(rows.shape)


def entry_of(pack, name):
    return json.loads((pack / "manifest.json").read_text())["tensors"][name]


def stored_weights(pack, name):
    """float64 [experts, padded outputs, padded inputs], still rotated."""
    entry = entry_of(pack, name)
    with safe_open(pack / entry["file"], "pt") as file:

        def part(which):
            return file.get_tensor(f"{name}.{which}").to(torch.float64).numpy()

        if entry["layout"] == "plain":
            return part("values")
        n, k = np.indices(entry["padded_shape"][-2:])
        if entry["layout"] == "panel":
            return part("values")[:, n // 16, k, n % 16]
        scales = part("scales")[:, n // 16, n % 16]
        if entry["encoding"] == "int8":
            return scales * (part("codes")[:, n // 16, k // 64, k % 64 // 4, n % 16, k % 4] - 128)
        pair = part("codes")[:, n // 16, k // 64, k % 64 // 8, n % 16, k % 4].astype(int)
        codes = (pair >> 4 * (k // 4 % 2) & 15) - 8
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
    turned = turn(padded, entry["rotation"])
    if entry["layout"] == "tile":
        step = np.abs(turned).max(axis=1, keepdims=True) / 127
        turned = np.rint(turned / step) * step
    return (turned @ stored_weights(pack, name)[expert].T)[:, : entry["shape"][-2]]
