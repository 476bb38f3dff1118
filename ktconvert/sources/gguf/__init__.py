"""A GGUF file or set of splits, alone or with the folder of the model that it was made from."""

import math
from pathlib import Path

from ktconvert.sources import metadata
from ktconvert.sources.checkpoint import Checkpoint, Tensor
from ktconvert.sources.gguf.factors import apply_factors
from ktconvert.sources.gguf.header import Header
from ktconvert.sources.gguf.mmproj import PIXEL_LIMITS, add_tower
from ktconvert.sources.gguf.original import adopt_original
from ktconvert.sources.gguf.settings import ROPE_FACTORS, read_model
from ktconvert.sources.gguf.splits import read_splits
from ktconvert.sources.gguf.text import read_text_setup
from ktconvert.sources.gguf.vocabulary import Vocabulary
from ktformats.errors import InputError
from ktrt.models.decoder import Decoder


def open_gguf(
    path: Path, original: Path | None = None, mmproj: Path | None = None, mtp: bool = True
) -> Checkpoint:
    header, files = read_splits(path)
    family, model = read_model(header, mtp, metadata.read_model(original)[1] if original else None)
    vocabulary = Vocabulary(header)
    if len(vocabulary.tokens) > model.vocab_size:
        raise InputError(
            f"{header.path} lists {len(vocabulary.tokens):,} tokens, and token_embd.weight has "
            f"only {model.vocab_size:,} rows. Download it again."
        )
    tower: dict[str, Tensor] = {}
    notes = model.notes
    if mmproj:
        model, tower = add_tower(mmproj, family, model, vocabulary)
        files.append(mmproj)
    if mmproj and not original:
        least, most = PIXEL_LIMITS.values()
        notes.append(
            f"A GGUF has no limits on an image's size, so the pack takes GLM-OCR's: {least:,} and "
            f"{most:,} pixels. --config gives the original model's own."
        )
    if original is None:
        text = read_text_setup(vocabulary, family)
    else:
        family, model, text = adopt_original(original, vocabulary, model)
        notes = model.notes
        files += metadata.files_read(original)
    tensors = _tensors(header, model) | tower
    return Checkpoint(family, model, text, tensors, files, tuple(notes))


def open_gguf_experts(path: Path, rest: Decoder, text: metadata.TextSetup, mtp: bool) -> Checkpoint:
    """Opens only the experts. The model that they join gives its text and what the file omits."""
    header, files = read_splits(path)
    family, model = read_model(header, mtp, rest)
    return Checkpoint(family, model, text, _tensors(header, model), files)


def _tensors(header: Header, model: Decoder) -> dict[str, Tensor]:
    """Gives back the leading axes of length 1, which llama-quantize drops, and the axis of heads
    that ik_llama.cpp's converter folds into the rows of attn_k_b and attn_v_b."""
    tensors: dict[str, Tensor] = {n: t for n, t in header.tensors.items() if n != ROPE_FACTORS}
    for weight in model.weights:
        for way in weight.gguf:
            shape, tensor = way.shape or weight.shape, tensors.get(way.name)
            if tensor is None:
                continue
            squeezed = shape == (1,) * (len(shape) - len(tensor.shape)) + tensor.shape
            if squeezed or tensor.shape == (math.prod(shape[:-1]), shape[-1]):
                tensor.shape = shape
    return apply_factors(tensors, model)
