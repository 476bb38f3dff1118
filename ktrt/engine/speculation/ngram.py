"""Drafts what followed the longest earlier copy of a sequence's last tokens."""

import weakref
from collections.abc import Mapping

import numpy as np

from ktrt.engine.scheduler import Sequence
from ktrt.engine.speculation.planner import Batch, Drafts, Odds

# That a copy goes on, by its length so far. The last stands for all longer ones.
_GUESSES = (0.15, 0.3, 0.4, 0.5, 0.6, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.9)
_LONGEST_SEARCH = 32


class _Copy:
    """Each new token tests the copy, so its odds are learned whether or not it was drafted."""

    def __init__(self, tokens: list[int], room: int, odds: list[Odds]) -> None:
        self._tokens, self._seen, self._odds = tokens, 0, odds
        self._array = np.empty(room, np.int32)
        self._next = self._length = 0  # Where the copy goes on, and how long it is so far.

    def chances(self, most: int) -> list[float]:
        if self._seen < len(self._tokens):
            self._follow(self._tokens[self._seen :])
        return [self._at(self._length + i).chance for i in range(len(self.draft(most)))]

    def draft(self, count: int) -> list[int]:
        """A copy that reaches the end repeats itself. None goes into an image."""
        draft = self._tokens[self._next : self._next + count] if self._length else []
        draft = (draft * count)[:count]
        return draft[: next((i for i, token in enumerate(draft) if token < 0), count)]

    def _at(self, length: int) -> Odds:
        return self._odds[min(length, len(self._odds)) - 1]

    def _follow(self, new: list[int]) -> None:
        """It searches at most once, however far behind it is."""
        first, self._seen = self._seen, self._seen + len(new)
        try:
            self._array[first : self._seen] = new
        except OverflowError:  # An image's token is its digest.
            self._array[first : self._seen] = [max(token, -1) for token in new]
        for token in new if self._length else ():
            hit = self._tokens[self._next] == token
            self._at(self._length).note(hit)
            self._next, self._length = self._next + 1, self._length + 1 if hit else 0
            if not hit:
                break
        if not self._length:
            self._search()

    def _search(self) -> None:
        """Finds the latest of the longest copies."""
        tokens, last = self._array, self._seen - 1
        ends = np.flatnonzero(tokens[:last] == tokens[last])
        self._next = self._length = 0
        while len(ends) and self._length < _LONGEST_SEARCH:
            self._next, self._length = int(ends[-1]) + 1, self._length + 1
            ends = ends[ends >= self._length]
            ends = ends[tokens[ends - self._length] == tokens[last - self._length]]


class NgramDrafter:
    def __init__(self) -> None:
        self._copies = weakref.WeakKeyDictionary[Sequence, _Copy]()
        self._odds = [Odds(guess) for guess in _GUESSES]

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        if not most:
            return []
        if sequence not in self._copies:
            odds = [each.child() for each in self._odds]
            self._copies[sequence] = _Copy(sequence.tokens, sequence.end, odds)
        return self._copies[sequence].chances(most)

    def draft(self, batch: Batch, counts: Mapping[Sequence, int]) -> Drafts:
        return {each: self._copies[each].draft(count) for each, count in counts.items()}
