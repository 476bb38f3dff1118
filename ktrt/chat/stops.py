"""Stop strings, matched in text that arrives in pieces."""

from collections.abc import Sequence

from ktformats.errors import InputError
from ktrt.chat.tokenizer import require_unicode

# These bound the work for each token.
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


class StopStrings:
    """Passes text through up to the first stop string, holding back what may begin one.

    The stop that ends first wins, and of those the longest, so the result does not depend on how
    the text was cut.
    """

    def __init__(self, stop: str | Sequence[str] | None) -> None:
        stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) for s in stops):
            raise InputError("stop must be a string or a list of strings.", "stop")
        if len(stops) > MAX_STOPS or any(len(s) > MAX_STOP_LENGTH for s in stops):
            raise InputError(
                f"stop takes at most {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters.",
                "stop",
            )
        require_unicode("".join(stops), "stop")
        self._stops = [s for s in stops if s]
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str) -> str:
        """The text that is now safe to show. Push no more once `matched` is set."""
        if not self._stops:
            return piece
        text = self._held + piece
        spans = [(start + len(s), start) for s in self._stops if (start := text.find(s)) >= 0]
        if spans:
            end, start = min(spans)
            self.matched, self._held = text[start:end], ""
            return text[:start]
        shown = next((i for i in range(len(text)) if self._begins_a_stop(text[i:])), len(text))
        self._held = text[shown:]
        return text[:shown]

    def flush(self) -> str:
        """End the text, releasing what was held back."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
