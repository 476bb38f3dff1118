"""Where a completion of code ends: at a line with too little indent, or when time is up."""

import time


class LineLimits:
    """llama.cpp's `n_indent` and `t_max_predict_ms`. The first line is always whole."""

    def __init__(self, min_indent: int, seconds: float | None) -> None:
        self._min_indent, self._seconds = min_indent, seconds
        self._started: float | None = None
        self._indent: int | None = None  # Of a later line, while it has nothing else.
        self.reached = False

    def push(self, text: str) -> str:
        """The text before the limit. Push no more once `reached` is set."""
        now = time.monotonic()
        self._started = self._started or now
        is_late = self._seconds is not None and now - self._started > self._seconds
        for at, character in enumerate(text):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                self.reached, self._indent = self._indent < self._min_indent, None
            if character == "\n":
                self.reached, self._indent = self.reached or is_late, 0
            if self.reached:
                return text[:at]
        return text
