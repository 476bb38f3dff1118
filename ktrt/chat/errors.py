"""The refusal that clients act on."""

from ktformats.errors import InputError


class TooLongError(InputError):
    """Agents know these words, and shorten their history when they see them."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"The prompt is too long: {detail}", "prompt")
