"""`ktconvert plan`: which packs of a model fit a machine, and how fast they would run."""

from ktconvert.forecast.facts import forecast
from ktconvert.forecast.report import describe

__all__ = ["describe", "forecast"]
