"""Fits a level of reasoning to those that a template knows.

Clients and models each use a few levels of one scale. Qwen3.8's template refuses the others, and
GLM-5.3's takes them for its highest.
"""

import re
from collections.abc import Callable
from functools import cached_property

EFFORT = "reasoning_effort"

_SCALE = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_UNKNOWN = "sample_effort"


class Efforts:
    """`sample` renders a question at a level, and a refusal gives "". `given` levels need none."""

    def __init__(self, source: str, sample: Callable[[str], str], given: tuple[str, ...]) -> None:
        self._source = source
        self._sample = sample
        self._given = given

    @property
    def lowest(self) -> str | None:
        levels, is_complete = self._levels
        return levels[0] if levels and is_complete else None

    def nearest(self, effort: str) -> str:
        """Of two that are as near, gives the higher."""
        levels, is_complete = self._levels
        if effort not in _SCALE or not levels:
            return effort
        rank = _SCALE.index(effort)
        if not is_complete and rank < _SCALE.index(levels[0]):
            return effort  # It gets the template's default, which has no name.
        return min(reversed(levels), key=lambda level: abs(_SCALE.index(level) - rank))

    @cached_property
    def _levels(self) -> tuple[tuple[str, ...], bool]:
        """The levels that the template names, in order, and whether it has no others."""
        if self._given or EFFORT not in self._source:
            return self._given, True
        if _UNKNOWN in (fallback := self._sample(_UNKNOWN)).lower():
            return (), False
        named = [level for level in _SCALE if re.search(f"[\"']{level}[\"']", self._source)]
        prompts = {level: prompt for level in named if (prompt := self._sample(level))}
        return tuple(prompts), not fallback or fallback in prompts.values()
