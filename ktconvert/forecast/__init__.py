"""`ktconvert plan`: which packs of a model fit a machine, and how fast they would run.

Imports are late here, since a conversion needs only `fit`.
"""

from typing import Any

__all__ = ["describe", "forecast"]


def forecast(model: str, **options: Any) -> dict[str, Any]:
    """Takes the flags of `ktconvert plan`, and gives what its `--json` prints."""
    from ktconvert.forecast.facts import gather

    return gather(model, **options)


def describe(facts: dict[str, Any]) -> str:
    from ktconvert.forecast.report import text_of

    return text_of(facts)
