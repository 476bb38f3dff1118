"""DRY's sequence breakers, from strings to the runs of tokens that hold them."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from ktformats.errors import InputError
from ktrt.chat.tokenizer import Tokenizer, require_unicode

MAX_BREAKERS = 64
# llama.cpp cuts a breaker and its tail to these lengths.
MAX_BREAKER_BYTES = 40
MAX_TAIL_TOKENS = 20
_CACHED_LISTS = 8
_FIELD = "dry_sequence_breakers"

Breakers = Mapping[tuple[int, ...], frozenset[int]]


class SequenceBreakers:
    """Finds the breakers in one model's vocabulary. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: _Vocabulary | None = None
        self._lock = threading.Lock()
        self._cached = lru_cache(_CACHED_LISTS)(self._find)

    def tokens(self, strings: Sequence[str]) -> Breakers:
        """Gives, for each tail, the tokens after which it completes a breaker.

        The empty tail has those that hold a whole one. The first call reads the vocabulary, which
        may take a second.
        """
        if isinstance(strings, str) or not all(isinstance(string, str) for string in strings):
            raise InputError(f"{_FIELD} must be a list of strings.", _FIELD)
        if len(strings) > MAX_BREAKERS:
            raise InputError(f"{_FIELD} may hold at most {MAX_BREAKERS} strings.", _FIELD)
        for string in strings:
            require_unicode(string, _FIELD)
        cut = (string.encode()[:MAX_BREAKER_BYTES].decode(errors="ignore") for string in strings)
        return self._cached(frozenset(filter(None, cut)))

    def _find(self, strings: frozenset[str]) -> Breakers:
        heads: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for string in strings:
            with self._lock:
                vocabulary = self._vocabulary or _Vocabulary(self._tokenizer, self._vocab_size)
                self._vocabulary = vocabulary
            for rest, tokens in vocabulary.beginning(string.encode()):
                heads[self._tail(rest, vocabulary)].update(tokens)
        return {tail: frozenset(tokens) for tail, tokens in heads.items() if tokens}

    def _tail(self, rest: bytes, vocabulary: "_Vocabulary") -> tuple[int, ...]:
        text = rest.decode(errors="ignore")
        # The rest of a character that a token has cut can only be spelt in bytes.
        cut = rest[: len(rest) - len(text.encode())]
        tokens = [vocabulary.byte_tokens.get(byte, -1) for byte in cut]
        return tuple((tokens + self._encode_within(text))[:MAX_TAIL_TOKENS])

    def _encode_within(self, text: str) -> list[int]:
        encode = partial(self._tokenizer.encode, add_special_tokens=False)
        if self._tokenizer.token_bytes(encode("a")[0]) == b"a":
            return encode(text)
        # SentencePiece puts a space before the start of a text.
        return encode("\n" + text)[len(encode("\n")) :]


class _Vocabulary:
    """Every token's bytes in one array, so that no search loops over the tokens."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        shown = set(tokenizer.added_tokens.values())
        texts = [tokenizer.token_bytes(token, shown=shown) or b"" for token in range(size)]
        self.byte_tokens = {text[0]: token for token, text in enumerate(texts) if len(text) == 1}
        self._bytes = np.frombuffer(b"".join(texts), np.uint8)
        self._ends = np.cumsum([len(text) for text in texts])

    def beginning(self, breaker: bytes) -> Iterator[tuple[bytes, list[int]]]:
        """The tokens that hold the breaker or end with its start, by what they leave of it."""
        places = np.flatnonzero(self._bytes == breaker[0])
        tokens = np.searchsorted(self._ends, places, side="right")
        for matched in range(1, len(breaker)):
            ended = places + matched == self._ends[tokens]
            if ended.any():
                yield breaker[matched:], tokens[ended].tolist()
            places, tokens = places[~ended], tokens[~ended]
            going_on = self._bytes[places + matched] == breaker[matched]
            places, tokens = places[going_on], tokens[going_on]
        yield b"", tokens.tolist()
