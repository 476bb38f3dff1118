"""What callers hand to the engine, and what it hands back."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, Protocol

import numpy as np

from ktformats.errors import InputError
from ktformats.files import is_count

FinishReason = Literal["stop", "length"]
# DRY's sequence breakers as tokens: for each tail, which may be empty, the tokens that begin it.
Breakers = Mapping[tuple[int, ...], frozenset[int]]


@dataclass(frozen=True)
class Sampling:
    """How the next token is drawn. docs/sampling.md has the meanings and the order."""

    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 and -1 keep every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0  # These two count the reply's tokens, as OpenAI's do.
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # This one also the prompt's, as in transformers.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()  # The engine leaves these to whoever reads the text.
    penalty_last_n: int = -1  # The tokens that repetition_penalty looks back at; -1 is all.
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    # These mean what they do in llama.cpp.
    typical_p: float = 1.0
    top_n_sigma: float = -1.0  # 0 or less is off.
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = -1  # -1 is all, and 0 is off.
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")  # For `Request.dry_breakers`.
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    dynatemp_range: float = 0.0  # 0 or less is off.
    dynatemp_exponent: float = 1.0
    min_keep: int = 0
    samplers: Sequence[str] | None = None  # Which filters apply, in order, and the temperature.
    # Only a model sets the rest, which mean what they do in transformers.
    max_new_tokens: int | None = None  # For a request with no max_tokens.
    eos_token_id: Sequence[int] = ()  # What min_new_tokens holds back.
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    sequence_bias: Sequence[tuple[Sequence[int], float]] = ()

    def __post_init__(self) -> None:
        for name, valid, expected in self._ranges():
            if not valid:
                raise InputError(f"{name} must be {expected}, not {getattr(self, name)}.", name)
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise InputError("Each logit_bias must be from -100 to 100.", "logit_bias")

    @property
    def uses_dry(self) -> bool:
        return self.dry_multiplier != 0 and self.dry_penalty_last_n != 0

    def _ranges(self) -> Iterator[tuple[str, bool, str]]:
        def between(name: str, low: float, high: float) -> tuple[str, bool, str]:
            return name, low <= getattr(self, name) <= high, f"from {low} to {high}"

        def count(name: str, low: int = 0, expected: str = "a count") -> tuple[str, bool, str]:
            value = getattr(self, name)
            return name, isinstance(value, Integral) and int(value) >= low, expected

        yield "temperature", 0 <= self.temperature < math.inf, "0 or more"
        yield "top_k", self.top_k >= -1, "a count, or 0 for no limit"
        for name in ("top_p", "min_p", "typical_p", "xtc_probability"):
            yield between(name, 0, 1)
        yield between("presence_penalty", -2, 2)
        yield between("frequency_penalty", -2, 2)
        yield between("repetition_penalty", 0.01, 100)
        yield count("penalty_last_n", -1, "a count, or -1 for all")
        yield from map(count, ("min_new_tokens", "no_repeat_ngram_size", "min_keep"))
        for name in ("top_n_sigma", "dynatemp_range"):
            yield name, getattr(self, name) <= 100, "at most 100, or 0 for off"
        yield between("dry_multiplier", 0, 100)
        yield "mirostat", self.mirostat in (0, 1, 2), "0, 1 or 2"
        # Front ends send anything at all for a sampler that is off.
        if self.uses_dry:
            yield between("dry_base", 1, 100)
            yield count("dry_allowed_length")
            yield count("dry_penalty_last_n", -1, "a count, or -1 for all")
        if self.xtc_probability:
            yield between("xtc_threshold", 0, 1)
        if self.mirostat:
            yield between("mirostat_tau", 0, 100)
            yield between("mirostat_eta", 0, 10)
        if self.dynatemp_range > 0:
            yield between("dynatemp_exponent", 0, 100)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


def _is_run(value: Any) -> bool:
    return bool(value) and _list_of(is_count)(value)


def _is_biased_run(value: Any) -> bool:
    return (
        isinstance(value, list) and len(value) == 2 and _is_run(value[0]) and _is_number(value[1])
    )


# What a pack may hold, spelt as in generation_config.json.
GENERATION_KEYS: dict[str, Callable[[Any], bool]] = {
    **{name: _is_number for name, kind in Sampling.__annotations__.items() if kind is float},
    **{name: is_count for name, kind in Sampling.__annotations__.items() if kind is int},
    **dict.fromkeys(("top_k", "penalty_last_n", "dry_penalty_last_n"), lambda n: is_count(n, -1)),
    "max_new_tokens": lambda value: is_count(value, 1),
    "stop_strings": _list_of(lambda value: isinstance(value, str)),
    "suppress_tokens": _list_of(is_count),
    "begin_suppress_tokens": _list_of(is_count),
    "bad_words_ids": _list_of(_is_run),
    "sequence_bias": _list_of(_is_biased_run),
    "eos_token_id": _list_of(is_count),
}


def generation_defaults(fields: dict[str, Any], where: object) -> tuple[Sampling, frozenset[int]]:
    """The model's own sampling, and its end tokens."""
    chosen = {key: fields[key] for key in GENERATION_KEYS if key in fields}
    try:
        for key, value in chosen.items():
            if not GENERATION_KEYS[key](value):
                raise InputError(f"{key} cannot be {value!r:.80}. Fix or remove it.")
        sampling = Sampling(stop=chosen.pop("stop_strings", ()), **chosen)
    except InputError as error:
        raise InputError(f"{where} has unusable generation settings: {error}") from None
    return sampling, frozenset(sampling.eos_token_id)


class BusyError(RuntimeError):
    """The queue is full. The same request may succeed later."""


class Constraint(Protocol):
    """Limits what a reply may say. An exception from it fails that request alone."""

    def mask(self, logits: np.ndarray) -> None:
        """Sets the logits of the tokens that may not come next to -inf."""

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class Logprob:
    """A token's logprob by the model alone, before any temperature, penalty or constraint."""

    value: float
    top: list[tuple[int, float]]  # The likeliest tokens, first the best.


@dataclass(frozen=True)
class Token:
    """One generated token. With `finish` "stop" it is the stop token, which is not shown."""

    id: int
    finish: FinishReason | None = None
    logprob: Logprob | None = None


@dataclass(frozen=True)
class Failure:
    """The request has ended with an error; other requests go on."""

    message: str


Event = Token | Failure


@dataclass(frozen=True)
class Image:
    """From `start` on, the prompt has the model's image token `rows` × `columns` times for it."""

    start: int
    rows: int
    columns: int
    digest: bytes  # The prefix cache tells images apart by this alone, so no sender may forge it.
    # Float32 [patches, floats], as `pixel_values` in transformers. A thread of the engine calls it,
    # unless the image is in the prefix cache, and again after a preemption.
    patches: Callable[[], np.ndarray]

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@dataclass
class Progress:
    """How far a request has come. Any thread may read it. Times are `time.perf_counter`'s."""

    started: float | None = None  # When its first step began. Before that it waited.
    prompt_tokens: int = 0  # Those that are done, cached ones included.
    prefilled: float = 0.0  # When the last of those was done.
    new_tokens: int = 0
    decoded: float = 0.0  # When the last of those was drawn.


@dataclass(eq=False)
class Request:
    """One prompt to continue.

    The engine calls `on_event` on its own thread, so it must return at once. The last event is a
    `Failure` or a `Token` with `finish` set, unless the request is cancelled.
    """

    prompt: Sequence[int]
    on_event: Callable[[Event], None]
    max_tokens: int | None = None  # None runs to the end of the context.
    sampling: Sampling = field(default_factory=Sampling)
    stop_tokens: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    logprobs: int | None = None  # How many of the likeliest tokens to list with each.
    score_prompt: bool = False  # Whether to fill `prompt_logprobs`.
    # Counts of the prompt's tokens that a later prompt is likely to share: the ends of messages.
    boundaries: Sequence[int] = ()
    images: Sequence[Image] = ()  # In order.
    dry_breakers: Breakers = field(default_factory=dict)  # Needed only if `sampling.uses_dry`.

    # The engine fills these before the first event.
    progress: Progress = field(default_factory=Progress, init=False)
    cached_tokens: int = field(default=0, init=False)
    prompt_logprobs: list[Logprob] = field(default_factory=list, init=False)  # But the first.
    cancelled: bool = field(default=False, init=False)

    def cancel(self) -> None:
        """Drop the request before the next step. Safe from any thread, and after it has ended."""
        self.cancelled = True
