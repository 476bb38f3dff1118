"""A chat template that can reach nothing, with limits on time and size."""

from collections.abc import Mapping
from typing import Any

from ktformats.errors import InputError
from ktrt.confined.pool import ConfinedError, LimitError, call

MAX_SECONDS = 5.0
MAX_CHARACTERS = 64 * 2**20


class SandboxedTemplate:
    def __init__(self, source: str, date: str | None = None) -> None:
        self._source, self._date = source, date
        try:  # Jinja works out constants as it compiles, so that too needs the limits.
            names = call("templates:global_names", source, seconds=MAX_SECONDS)
        except LimitError as error:
            raise InputError(f"The chat template cannot be compiled: {error}.") from None
        except ConfinedError as error:
            raise InputError(f"The chat template is not valid Jinja, {error}") from None
        self.global_names = frozenset(names)

    def render(self, variables: Mapping[str, Any]) -> str:
        """The variables must be JSON. Raises ConfinedError, or LimitError beyond a limit."""
        arguments = self._source, dict(variables), MAX_CHARACTERS, self._date
        if (text := call("templates:render", *arguments, seconds=MAX_SECONDS)) is None:
            raise LimitError(f"it made more than the limit of {MAX_CHARACTERS:,} characters")
        return text
