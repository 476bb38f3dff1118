"""Refusals that need more than their message."""

from ktformats.errors import InputError


class TooLongError(InputError):
    """Agents know these words, and shorten their history when they see them."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"The prompt is too long: {detail}", "prompt")


class QuotingError(InputError):
    """Its `detail` may quote the request, so a log gets only the `summary`."""

    def __init__(self, summary: str, detail: str, field: str) -> None:
        super().__init__(f"{summary}: {detail}", field)
        self.summary = f"{summary}."
