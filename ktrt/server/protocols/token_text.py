"""Tokens as text for clients that asked about tokens, so special ones are shown too."""

from collections.abc import Sequence
from typing import Any

from ktformats.errors import InputError
from ktrt.cancellation import check_cancelled
from ktrt.chat import Detokenizer, Tokenizer
from ktrt.chat.detokenizer import SPECIAL_TOKENS
from ktrt.engine.request import Logprob
from ktrt.inference.lengths import MAX_CHARACTERS

_TOKENS_AT_ONCE = 4096
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI writes.


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    return tokenizer.token_bytes(token_id, shown=SPECIAL_TOKENS) or b""


def token_name(tokenizer: Tokenizer, token_id: int) -> str:
    """A token that is part of a character is named by its bytes, as OpenAI names it."""
    data = token_bytes(tokenizer, token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def scored_token(tokenizer: Tokenizer, token_id: int, logprob: Logprob) -> dict[str, Any]:
    """Gives a token's logprobs in OpenAI's form, with llama.cpp's `id`."""

    def entry(token: int, value: float) -> dict[str, Any]:
        name, data = token_name(tokenizer, token), token_bytes(tokenizer, token)
        return {"id": token, "token": name, "bytes": list(data), "logprob": finite(value)}

    return entry(token_id, logprob.value) | {"top_logprobs": [entry(*e) for e in logprob.top]}


def decode(tokenizer: Tokenizer, token_ids: Sequence[int], field: str) -> str:
    detokenizer, parts, size = Detokenizer(tokenizer, shown=SPECIAL_TOKENS), [], 0
    for start in range(0, len(token_ids), _TOKENS_AT_ONCE):
        check_cancelled()
        parts.append("".join(map(detokenizer.push, token_ids[start : start + _TOKENS_AT_ONCE])))
        if (size := size + len(parts[-1])) > MAX_CHARACTERS:
            raise InputError(
                f"{field} stands for over {MAX_CHARACTERS:,} characters. Send fewer tokens.", field
            )
    return "".join(parts) + detokenizer.flush()
