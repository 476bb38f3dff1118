"""Token ids to text, one token at a time."""

import codecs
from collections.abc import Collection, Sequence

from ktrt.chat.tokenizer import Tokenizer

_MAX_PENDING_BYTES = 3  # A UTF-8 character has four at most.


class _Everything(frozenset[str]):
    def __contains__(self, token: object) -> bool:
        return True


SPECIAL_TOKENS: frozenset[str] = _Everything()


class Detokenizer:
    """Yields whole characters only, in constant time a token. Invalid bytes become U+FFFD.

    The text continues `context`, which decides whether it keeps a leading space, and which may end
    inside a character. Special tokens are dropped, except those in `shown`.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), shown: Collection[str] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._shown = shown
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._starts_text = True
        tail = b""
        for token_id in reversed(context):
            if (data := tokenizer.token_bytes(token_id)) is not None:
                self._starts_text = False
                tail = data + tail
            if len(tail) >= _MAX_PENDING_BYTES:
                break
        self._utf8.decode(tail)

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        data = self._tokenizer.token_bytes(token_id, self._starts_text, self._shown)
        if data is None:
            return ""
        self._starts_text = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """End the text: U+FFFD if it stops inside a character."""
        return self._utf8.decode(b"", final=True)
