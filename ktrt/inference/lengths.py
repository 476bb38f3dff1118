"""Tokenizing within limits on a prompt's length.

The tokenizer takes hundreds of bytes for each character, and cannot be interrupted. So a long text
goes to it in pieces, which are cut only where that leaves the tokens as they are.
"""

import re
import sys
from collections.abc import Iterator
from itertools import islice

from ktrt.cancellation import check_cancelled
from ktrt.chat import Tokenizer
from ktrt.chat.errors import TooLongError

MAX_CHARACTERS = 10_000_000
MAX_UNBROKEN_CHARACTERS = 2**20  # For a text that need not fit the context.

_PIECE = 2**16
_MARGIN = 512  # A cut changes no token that is further from it than so many characters.
_TOKENS_OF_A_CUT = 128  # A cut at any place adds fewer tokens than this.
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)\W")
_CUTS_TRIED = 4


def require_characters(count: int) -> None:
    if count > MAX_CHARACTERS:
        raise TooLongError(f"over {MAX_CHARACTERS:,} characters. Shorten it.")


def require_tokens(count: int, most: int, remark: str = "") -> None:
    if count > most:
        # litellm, and so aider, knows an overflow by these words.
        advice = (
            "This model's maximum context length is exceeded. "
            "Shorten the prompt, or raise --max-model-len."
        )
        raise TooLongError(f"{count} tokens > {most} maximum{remark}. {advice}")


def encode_within(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, context: int | None
) -> list[int]:
    """Refuses a text that is far beyond the `context`. The caller checks the exact count."""
    require_characters(len(text))
    if len(text) <= _PIECE:
        return tokenizer.encode(text, add_special_tokens)
    tokens: list[int] = []
    shared: dict[int, int] = {}  # An integer object takes four times the memory of its place.
    for start, end in _pieces(tokenizer, text):
        if context is not None:
            at, count = start, len(tokens)
            if count <= context and end - start > 2 * _PIECE:
                at, count = _count_past(tokenizer, text, start, end, count, context)
            if count > context:
                require_tokens(count * len(text) // at, context - 1, ", to judge by its start")
        elif end - start > MAX_UNBROKEN_CHARACTERS:
            raise TooLongError(
                f"over {MAX_UNBROKEN_CHARACTERS:,} characters in a row have no end of a word. "
                "Shorten it."
            )
        # Some tokenizers treat the start of a text specially, so each piece has a run-up.
        lead = text[max(0, start - _MARGIN) : start]
        piece = tokenizer.encode(lead + text[start:end], False)
        del piece[: len(tokenizer.encode(lead, False))]
        tokens += map(shared.setdefault, piece, piece)
    return _with_special_tokens(tokenizer, tokens) if add_special_tokens else tokens


def encode_start(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    """The first `count` tokens, special ones included."""
    end = len(text)
    if end > _PIECE:
        end, _ = _count_past(tokenizer, text, 0, end, 0, count)
    return encode_within(tokenizer, text[:end], True, sys.maxsize)[:count]


def _pieces(tokenizer: Tokenizer, text: str) -> Iterator[tuple[int, int]]:
    start = 0
    for place in range(_PIECE, len(text), _PIECE):
        check_cancelled()
        for end in islice(_WORD_END.finditer(text, place, place + _PIECE), _CUTS_TRIED):
            if _is_between_tokens(tokenizer, text, cut := end.start()):
                yield start, cut
                start = cut
                break
    yield start, len(text)


def _is_between_tokens(tokenizer: Tokenizer, text: str, cut: int) -> bool:
    before = tokenizer.encode(text[cut - _MARGIN : cut], False)
    return tokenizer.encode(text[cut - _MARGIN : cut + _MARGIN], False)[: len(before)] == before


def _count_past(
    tokenizer: Tokenizer, text: str, at: int, end: int, count: int, most: int
) -> tuple[int, int]:
    """Goes on from `at`, which `count` tokens precede, until they surely exceed `most`.

    Returns the place where it stopped, and a count that is not too high.
    """
    while count <= most and at < end:
        check_cancelled()
        part = text[at : min(at + _PIECE, end)]
        count += max(0, len(tokenizer.encode(part, False)) - _TOKENS_OF_A_CUT)
        at += len(part)
    return at, count


def _with_special_tokens(tokenizer: Tokenizer, tokens: list[int]) -> list[int]:
    bare, framed = (tokenizer.encode("a", special) for special in (False, True))
    at = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
    return framed[:at] + tokens + framed[at + len(bare) :]
