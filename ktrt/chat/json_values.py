"""JSON that came from a client or a model, held to what every other reader can take."""

import json
import math
from collections.abc import Mapping
from typing import Any

from ktformats.errors import InputError
from ktrt.chat.tokenizer import require_unicode

MAX_DEPTH = 64


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def load_or(text: str, default: object) -> Any:
    """Gives the default for bad JSON, and for NaN, lone surrogates and deep nesting too."""
    try:
        require_json(value := json.loads(text), "The JSON")
    except (ValueError, RecursionError):
        return default
    return value


def require_json(value: object, field: str, max_bytes: int | None = None) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [child for parent in level for child in children(parent)]
        if not level:
            break
    else:
        raise InputError(f"{field} nests deeper than {MAX_DEPTH} levels.", field)
    try:
        size = len(dump(value).encode())
    except (TypeError, ValueError):
        raise InputError(
            f"{field} must be plain JSON, with finite numbers and no lone surrogates.", field
        ) from None
    if max_bytes is not None and size > max_bytes:
        raise InputError(f"{field} takes {size:,} bytes, and the limit is {max_bytes:,}.", field)


def require_writable(value: object, field: str) -> None:
    """JSON can spell lone surrogates and infinite numbers, which no reply or prompt can hold."""
    if isinstance(value, str):
        require_unicode(value, field)
    elif isinstance(value, float) and math.isinf(value):
        raise InputError(f"{field} is too large a number.", field)
    elif isinstance(value, list):
        for index, child in enumerate(value):
            require_writable(child, f"{field}[{index}]")
    elif isinstance(value, dict):
        for key, child in value.items():
            place = f"{field}.{key}" if field else key
            require_writable(key, place)
            require_writable(child, place)


def children(value: object) -> list[object]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else []
