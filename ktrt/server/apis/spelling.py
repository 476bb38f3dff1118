"""Tokens as text for clients that asked about tokens, so special ones are shown too."""

from collections.abc import Sequence

from ktformats.errors import InputError
from ktrt.api.lengths import MAX_CHARACTERS
from ktrt.cancellation import check_cancelled
from ktrt.chat import Detokenizer, Tokenizer

_TOKENS_AT_ONCE = 4096


class _Everything(frozenset[str]):
    def __contains__(self, token: object) -> bool:
        return True


_SPECIAL_TOKENS = _Everything()


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    return tokenizer.token_bytes(token_id, shown=_SPECIAL_TOKENS) or b""


def token_name(tokenizer: Tokenizer, token_id: int) -> str:
    """A token that is part of a character is named by its bytes, as OpenAI names it."""
    data = token_bytes(tokenizer, token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def speller(tokenizer: Tokenizer) -> Detokenizer:
    return Detokenizer(tokenizer, shown=_SPECIAL_TOKENS)


def decode(tokenizer: Tokenizer, token_ids: Sequence[int], field: str) -> str:
    detokenizer, parts, size = speller(tokenizer), [], 0
    for start in range(0, len(token_ids), _TOKENS_AT_ONCE):
        check_cancelled()
        parts.append("".join(map(detokenizer.push, token_ids[start : start + _TOKENS_AT_ONCE])))
        if (size := size + len(parts[-1])) > MAX_CHARACTERS:
            raise InputError(
                f"{field} stands for over {MAX_CHARACTERS:,} characters. Send fewer tokens.", field
            )
    return "".join(parts) + detokenizer.flush()
