"""The tokens that GGUF metadata lists, and which of them are special."""

import numpy as np
from gguf import TokenType

from ktconvert.sources.gguf.cursor import damaged
from ktconvert.sources.gguf.header import Header
from ktformats.errors import InputError

PREFIX = "tokenizer.ggml."


def needs_config(header: Header, cause: str) -> InputError:
    return InputError(
        f"{header.path}: {cause}. Add --config with the original model's folder or "
        "Hugging Face id, to use its tokenizer."
    )


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.tokens = self.strings("tokens")
        types = self.numbers("token_type")
        self.types = [TokenType.NORMAL] * len(self.tokens) if types is None else types

    def ids(self) -> dict[str, int]:
        """Gives each token's id, without the tokens that pad the list to the embedding's size."""
        ids: dict[str, int] = {}
        for index, (token, kind) in enumerate(zip(self.tokens, self.types, strict=True)):
            if token and kind != TokenType.UNUSED and ids.setdefault(token, index) != index:
                raise needs_config(self.header, f"it lists the token {token!r:.80} twice")
        return ids

    def of_type(self, *kinds: TokenType) -> list[int]:
        return [i for i, kind in enumerate(self.types) if kind in kinds and self.tokens[i]]

    def special_id(self, role: str) -> int | None:
        index = self.header.get(key := f"{PREFIX}{role}_token_id", int)
        if index in (None, -1, 0xFFFF_FFFF):  # Older converters wrote -1 for none.
            return None
        if not 0 <= index < len(self.tokens):
            raise damaged(self.header.path, f"{key} is {index}, of {len(self.tokens):,} tokens")
        return index

    def setting(self, name: str, default: bool) -> bool:
        return self.header.get(PREFIX + name, bool, default)

    def strings(self, name: str) -> list[str]:
        strings = self.header.get(PREFIX + name, list, [])
        if strings and not isinstance(strings[0], str):
            raise damaged(self.header.path, f"{PREFIX}{name} holds arrays")
        return strings

    def numbers(self, name: str) -> list[float] | None:
        """Reads an array that has one number for each token."""
        numbers = self.header.get(PREFIX + name, np.ndarray)
        if numbers is not None and len(numbers) != len(self.tokens):
            cause = f"{PREFIX}{name} has {len(numbers):,} items for {len(self.tokens):,} tokens"
            raise damaged(self.header.path, cause)
        return None if numbers is None else numbers.tolist()
