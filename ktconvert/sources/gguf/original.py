"""`--config`: a GGUF takes the original model's config and tokenizer, if they are its own."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from ktconvert.sources import generation, metadata
from ktconvert.sources.agreement import differences, token_differences
from ktconvert.sources.gguf.settings import read_architecture
from ktconvert.sources.gguf.text import PLACE, end_tokens, read_template, read_text_setup, sampling
from ktconvert.sources.gguf.vocabulary import Vocabulary
from ktformats.errors import InputError
from ktrt.models import FAMILIES, build_model
from ktrt.models.decoder import Decoder


def adopt_original(
    folder: Path, vocabulary: Vocabulary, own: Decoder
) -> tuple[str, Decoder, metadata.TextSetup]:
    """`own` is the model by the GGUF's metadata. What the folder lacks comes from there too."""
    header, config_file = vocabulary.header, folder / metadata.CONFIG_FILE
    family, model = metadata.read_model(folder, bool(own.mtp), bool(own.tower))
    found = differences(own, model)
    if own.tower and not model.tower:
        found.append("the config has no vision_config for the mmproj file")
    if (architecture := read_architecture(header)) != FAMILIES[family].gguf_architecture:
        found.insert(0, f"model_type is {architecture} in the GGUF and {family} in the config")
    text = metadata.read_text_setup(folder) if _has_tokenizer(folder) else None
    if text and vocabulary.tokens:
        found += _vocabulary_differences(vocabulary, text.tokenizer_json)
    if found:
        raise InputError(
            f"{header.path} and {config_file} are not the same model: {'; '.join(found)}. "
            "Give --config the model that the GGUF was made from, or leave it out."
        )

    if own.head is not own.embedding:
        config, notes = model.config.given | {"tie_word_embeddings": False}, model.notes
        model = build_model(family, config, config_file)
        model.notes = notes
    model.left_out |= own.left_out
    settings = _generation(folder, vocabulary, text)
    if text is None:
        text = read_text_setup(vocabulary, family, settings)
    text = replace(text, generation=settings)
    if text.template is None:
        source, template = read_template(header, family, text.special_tokens)
        text = replace(text, template_source=source, template=template)
    return family, model, text


def _generation(
    folder: Path, vocabulary: Vocabulary, text: metadata.TextSetup | None
) -> dict[str, Any]:
    """Lays the folder's generation settings over the GGUF's."""
    saved, path = metadata.saved_generation(folder)
    ends = generation.end_tokens(text.generation if text else metadata.read_config(folder))
    generation.kept_generation(saved, ends, path)
    if not (text and generation.end_tokens(saved)) or path.name == metadata.CONFIG_FILE:
        ends += end_tokens(vocabulary)  # Only generation_config.json is known to list them all.
    header = vocabulary.header
    return generation.kept_generation(sampling(header) | saved, ends, header.path, PLACE)


def _has_tokenizer(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in ("tokenizer.json", "tiktoken.model"))


def _vocabulary_differences(vocabulary: Vocabulary, tokenizer_json: str) -> list[str]:
    ids = tokenizers.Tokenizer.from_str(tokenizer_json).get_vocab()
    original = {index: token for token, index in ids.items()}
    converted = {
        index: token
        for index, token in enumerate(vocabulary.tokens)
        if index in original or vocabulary.types[index] != TokenType.UNUSED
    }
    return token_differences(converted, original)
