"""`--mmproj`: the vision tower, which llama.cpp keeps in a GGUF of its own."""

from pathlib import Path
from typing import Any

import numpy as np

from ktconvert.sources.checkpoint import Extent, Tensor
from ktconvert.sources.gguf.header import Header, read_header
from ktconvert.sources.gguf.settings import plain_values, refuse_unknown
from ktconvert.sources.gguf.vocabulary import Vocabulary
from ktformats.errors import InputError
from ktrt.models import FAMILIES, build_model
from ktrt.models.config import Config
from ktrt.models.decoder import Decoder

# No GGUF records these. They are GLM-OCR's as published.
PIXEL_LIMITS = {"shortest_edge": 12544, "longest_edge": 9633792}

_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_IMAGE_TOKEN = "<|image|>"
_FIX = "Give the mmproj file that came with this model."


class _Frames(Tensor):
    """The patches' kernel, from one tensor for each frame."""

    def __init__(self, frames: list[Tensor]) -> None:
        self._frames, first = frames, frames[0]
        self.name, self.path, self.kind = first.name, first.path, first.kind
        self.shape = (*first.shape[:2], len(frames), *first.shape[2:])
        self.nbytes = sum(frame.nbytes for frame in frames)

    def extents(self) -> list[Extent]:
        return [extent for frame in self._frames for extent in frame.extents()]

    def read(self, start: int, stop: int) -> np.ndarray:
        height, width = self.shape[-2:]
        rows = self.shape[0] * self.shape[1] * height
        squares = [frame.read(0, rows).reshape(-1, height, width) for frame in self._frames]
        return np.stack(squares, axis=1).reshape(-1, width)[start:stop]


def add_tower(
    path: Path, family: str, model: Decoder, vocabulary: Vocabulary
) -> tuple[Decoder, dict[str, Tensor]]:
    """The model with this file's tower, and the file's tensors."""
    if not FAMILIES[family].has_tower:
        raise InputError(f"A {family} pack takes no images. Leave out --mmproj.")
    header = read_header(path)
    if header.get("general.architecture", str) != "clip":
        raise InputError(f"--mmproj {path} is not a vision projector. {_FIX}")
    if _IMAGE_TOKEN not in vocabulary.tokens:
        raise InputError(
            f"{vocabulary.header.path} lists no token {_IMAGE_TOKEN}, so it takes no images. "
            "Leave out --mmproj."
        )
    settings = _settings(header) | {"image_token_id": vocabulary.tokens.index(_IMAGE_TOKEN)}
    with_tower = build_model(family, model.config.given | settings, path)
    assert with_tower.tower
    names = dict.fromkeys(way.name for weight in with_tower.tower.weights for way in weight.gguf)
    names |= dict.fromkeys(_FRAMES)
    for name in (*names, *header.tensors):
        if name not in names or name not in header.tensors:
            cause = "lacks" if name in names else "has no use for"
            raise InputError(f"{path}, as a {family} tower, {cause} the tensor {name}. {_FIX}")
    tensors: dict[str, Tensor] = dict(header.tensors)
    frames = [tensors.pop(name) for name in _FRAMES]
    if frames[0].shape != frames[1].shape:
        raise InputError(f"{path}: {' and '.join(_FRAMES)} differ in shape. {_FIX}")
    return with_tower, tensors | {_FRAMES[0]: _Frames(frames)}


def _settings(header: Header) -> dict[str, Any]:
    values = plain_values(header, "clip.")
    keys = Config(values, header.path, "clip.")
    if (kind := values.pop("projector_type", None)) != "glm4v":
        raise InputError(f"{header.path} is a projector of the type {kind!r:.40}. {_FIX}")
    keys.choice("has_vision_encoder", True)
    keys.choice("use_silu", True)
    keys.size("vision.image_size", 1)  # Only a tower with learned positions needs it.
    vision = {
        "depth": keys.size("vision.block_count"),
        "hidden_size": keys.size("vision.embedding_length"),
        "intermediate_size": keys.size("vision.feed_forward_length"),
        "num_heads": keys.size("vision.attention.head_count"),
        "out_hidden_size": keys.size("vision.projection_dim"),
        "patch_size": keys.size("vision.patch_size"),
        "rms_norm_eps": keys.number("vision.attention.layer_norm_epsilon"),
        "spatial_merge_size": keys.size("vision.spatial_merge_size", 2),
        "temporal_patch_size": len(_FRAMES),
    }
    processor = {key: keys.numbers(f"vision.{key}", 3) for key in ("image_mean", "image_std")}
    refuse_unknown(
        header, [f"clip.{k} = {v!r:.40}" for k, v in values.items() if k not in keys.used]
    )
    return {"vision_config": vision, "image_processor": processor | {"size": PIXEL_LIMITS}}
