"""Asking the Hugging Face hub, which now and then refuses for a moment."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

_WAIT_SECONDS = (1, 2, 4, 8)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_ANSWER_SECONDS = 5


def transient_status(error: BaseException | None) -> int | None:
    """The HTTP status behind one of the hub client's errors, if asking again may help."""
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status if status in _TRANSIENT_STATUSES else transient_status(error.__cause__)


def retried(call: Callable[[], _Result]) -> _Result:
    """The hub's client retries downloads, but not its other calls."""
    waits = iter(_WAIT_SECONDS)
    while True:
        try:
            return call()
        except Exception as error:
            if not transient_status(error) or (seconds := next(waits, None)) is None:
                raise
            time.sleep(seconds)


def current_commit(name: str, revision: str) -> str | None:
    """Gives the revision's commit, or None if the hub gives no answer."""
    import huggingface_hub

    try:
        return retried(
            lambda: huggingface_hub.model_info(name, revision=revision, timeout=_ANSWER_SECONDS).sha
        )
    except Exception:  # The library passes on those of its HTTP client too.
        return None


def ask_for_commit(name: str, revision: str) -> Callable[[], str | None]:
    """Runs `current_commit` in a child, since the hub's client takes half a second to import.

    The function that it returns waits for the answer.
    """
    command = [sys.executable, "-P", "-m", "ktrt.hub", name, revision]
    child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    return lambda: child.communicate()[0] or None


if __name__ == "__main__":
    sys.stdout.write(current_commit(*sys.argv[1:]) or "")
