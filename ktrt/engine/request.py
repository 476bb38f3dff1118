"""What callers hand to the engine, and what it hands back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ktformats.errors import InputError
from ktformats.files import is_count

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn. Filters apply in the order top-k, top-p, min-p."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 and -1 keep every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, valid, expected in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= -1, "a count, or 0 for no limit"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
        ):
            if not valid:
                raise InputError(f"{name} must be {expected}, not {getattr(self, name)}.", name)


def generation_defaults(fields: dict[str, Any], where: object) -> tuple[Sampling, frozenset[int]]:
    """The model's own sampling, and its end tokens."""
    chosen = {k: fields[k] for k in ("temperature", "top_k", "top_p", "min_p") if k in fields}
    stop_tokens = fields.get("eos_token_id", [])
    try:
        if not all(map(is_count, stop_tokens)) or not is_count(chosen.get("top_k", 0), -1):
            raise InputError("top_k and eos_token_id must be whole numbers.")
        return Sampling(**chosen), frozenset(stop_tokens)
    except (InputError, TypeError) as error:
        raise InputError(f"{where} has unusable generation settings: {error}") from None


@dataclass(frozen=True)
class Token:
    """One generated token. With `finish` "stop" it is the stop token, which is not shown."""

    id: int
    finish: FinishReason | None = None


@dataclass(frozen=True)
class Failure:
    """The request has ended with an error; other requests go on."""

    message: str


Event = Token | Failure


@dataclass(eq=False)
class Request:
    """One prompt to continue.

    The engine calls `on_event` on its own thread, so it must return at once. The last event is a
    `Failure` or a `Token` with `finish` set, unless the request is cancelled.
    """

    prompt: Sequence[int]
    on_event: Callable[[Event], None]
    max_tokens: int | None = None  # None runs to the end of the context.
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    cancelled: bool = field(default=False, init=False)

    def cancel(self) -> None:
        """Drop the request before the next step. Safe from any thread, and after it has ended."""
        self.cancelled = True
