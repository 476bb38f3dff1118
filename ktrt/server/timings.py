"""How long a reply's prefill and decode took, and how far its prefill has come."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from ktrt.inference.generation import Generation


@dataclass(frozen=True)
class Timings:
    """The timings of all of a request's choices. Time in the queue is in neither part."""

    prompt: int  # Tokens, as are the next four.
    cached: int
    computed: int  # Of the prompt's, so far.
    new: int
    decoded: int  # A reply's first token comes from the prefill, and the others from these.
    started: float | None  # By `time.perf_counter`.
    prefill_seconds: float
    decode_seconds: float

    @classmethod
    def of(cls, generations: Sequence[Generation], n: int) -> Self:
        """`n` is the count of choices that share each prompt."""
        requests = [generation.request for generation in generations[::n]]
        begun = [request for request in requests if request.progress.started is not None]
        started = min((request.progress.started or 0 for request in begun), default=None)
        prefilled = max((request.progress.prefilled for request in begun), default=0)
        decoding = [g.request.progress for g in generations if g.request.progress.new_tokens > 1]
        return cls(
            sum(len(request.prompt) for request in requests),
            sum(request.cached_tokens for request in requests),
            sum(request.progress.prompt_tokens - request.cached_tokens for request in begun),
            sum(len(generation.tokens) for generation in generations),
            sum(progress.new_tokens - 1 for progress in decoding),
            started,
            prefilled - (started or 0),
            max((each.decoded for each in decoding), default=0)
            - min((each.prefilled for each in decoding), default=0),
        )

    @property
    def prefill_rate(self) -> float:
        return _ratio(self.computed, self.prefill_seconds)

    @property
    def decode_rate(self) -> float:
        return _ratio(self.decoded, self.decode_seconds)

    def reported(self) -> dict[str, float]:
        """llama.cpp's `timings`."""
        return {
            "cache_n": self.cached,
            "prompt_n": self.computed,
            "prompt_ms": self.prefill_seconds * 1000,
            "prompt_per_token_ms": _ratio(1000, self.prefill_rate),
            "prompt_per_second": self.prefill_rate,
            "predicted_n": self.new,
            "predicted_ms": self.decode_seconds * 1000,
            "predicted_per_token_ms": _ratio(1000, self.decode_rate),
            "predicted_per_second": self.decode_rate,
        }

    def progress(self) -> dict[str, int]:
        """llama.cpp's `prompt_progress`."""
        return {
            "total": self.prompt,
            "cache": self.cached,
            "processed": self.cached + self.computed,
            "time_ms": round(self.prefill_seconds * 1000),
        }


def _ratio(amount: float, divisor: float) -> float:
    return amount / divisor if divisor > 0 else 0.0
