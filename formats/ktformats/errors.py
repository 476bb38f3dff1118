"""The two kinds of failure that commands report without a traceback."""

from collections.abc import Container


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the fix.

    `field` names the request parameter at fault, where there is one.
    """

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class CheckError(RuntimeError):
    """A numerical check failed: a parity verdict, the probe, or a non-finite result."""


def require_known(kind: str, name: str, known: Container[str]) -> None:
    if name not in known:
        raise InputError(f"the {kind} {name!r} is unknown to this version; upgrade ktrt")
