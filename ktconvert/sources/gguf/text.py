"""A model's text set-up from GGUF metadata: tokenizer, chat template, end tokens, sampling."""

from typing import Any

import numpy as np
from gguf import TokenType

from ktconvert.sources.generation import GENERATION_FILE, kept_generation
from ktconvert.sources.gguf.header import Header
from ktconvert.sources.gguf.settings import plain_values
from ktconvert.sources.gguf.tokenizer import tokenizer_json
from ktconvert.sources.gguf.vocabulary import PREFIX, Vocabulary, needs_config
from ktconvert.sources.metadata import TEMPLATE_DATE, TextSetup, family_template
from ktformats.errors import InputError
from ktrt.chat import ChatTemplate, Tokenizer

_SPECIAL_TOKENS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "sep_token": "seperator",  # As GGUF spells it.
    "pad_token": "padding",
    "mask_token": "mask",
}
PLACE = f"in the {GENERATION_FILE} of a folder given as --config"
_SAMPLING_PREFIX = "general.sampling."
# The others have the names that llama.cpp's converter reads in generation_config.json.
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING_NAMES |= {"penalty_present": "presence_penalty", "penalty_freq": "frequency_penalty"}
# A GGUF keeps only one of a model's list of end tokens, so llama.cpp knows the others by name.
_END_TOKENS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
    "</s>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    *("<|return|>", "<|call|>"),  # Harmony
    *("<eos>", "<turn|>", "<|tool_response>"),  # Gemma 4
}
_GLM_END_TOKENS = {"<|user|>", "<|observation|>"}  # In other vocabularies these end nothing.


def read_text_setup(
    vocabulary: Vocabulary, family: str, generation: dict[str, Any] | None = None
) -> TextSetup:
    header, definition = vocabulary.header, tokenizer_json(vocabulary)
    special = {
        name: vocabulary.tokens[index]
        for name, role in _SPECIAL_TOKENS.items()
        if (index := vocabulary.special_id(role)) is not None
    }
    # MiniMax-M3's files name an ordinary piece of a word, which must not vanish from replies.
    unknown = vocabulary.special_id("unknown")
    if unknown is not None and vocabulary.types[unknown] == TokenType.NORMAL:
        del special["unk_token"]
    try:
        tokenizer = Tokenizer(definition, special)
    except InputError as error:
        raise needs_config(header, str(error)) from None
    source, template = read_template(header, family, special)
    if generation is None:
        generation = kept_generation(sampling(header), end_tokens(vocabulary), header.path, PLACE)
    return TextSetup(definition, special, source, generation, tokenizer, template)


def read_template(
    header: Header, family: str, special_tokens: dict[str, str]
) -> tuple[str | None, ChatTemplate | None]:
    source = header.get("tokenizer.chat_template", str) or family_template(family)
    if not source:
        return None, None
    try:
        return source, ChatTemplate(source, special_tokens, TEMPLATE_DATE)
    except InputError as error:
        raise needs_config(header, str(error).rstrip(".")) from None


def sampling(header: Header) -> dict[str, Any]:
    """Gives the sampling settings, unchecked, under their names in generation_config.json."""
    values = plain_values(header, _SAMPLING_PREFIX)
    saved = {_SAMPLING_NAMES.get(key, key): value for key, value in values.items()}
    if (suppressed := header.get(f"{PREFIX}suppress_tokens", np.ndarray)) is not None:
        saved["suppress_tokens"] = suppressed.tolist()
    return saved


def end_tokens(vocabulary: Vocabulary) -> list[int]:
    glm = str(vocabulary.header.metadata.get(f"{PREFIX}pre")).startswith("glm")
    names = _END_TOKENS | _GLM_END_TOKENS if glm else _END_TOKENS
    added = vocabulary.of_type(TokenType.CONTROL, TokenType.USER_DEFINED)
    ends = [vocabulary.special_id(role) for role in ("eos", "eot", "eom")]
    return [i for i in ends if i is not None] + [i for i in added if vocabulary.tokens[i] in names]
