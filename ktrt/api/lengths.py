"""Tokenizing within limits on a prompt's length."""

from ktformats.errors import InputError
from ktrt.chat import Tokenizer

MAX_CHARACTERS = 10_000_000  # Tokenizing takes hundreds of bytes for each.


def encode_within(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, context: int | None
) -> list[int]:
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"The prompt is too long: over {MAX_CHARACTERS:,} characters. Shorten it.", "prompt"
        )
    return tokenizer.encode(text, add_special_tokens)
