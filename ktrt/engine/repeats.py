"""Where the end of a text has come before, for DRY and for `no_repeat_ngram_size`."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ktrt.engine.request import Breakers, Sampling

_MAX_PENALTY = 1e8  # Finite, and less than a ban.


class Repeats:
    """A new token extends or ends every repeat at once, so the text is searched only one time."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.length = len(prompt)
        self._tokens = np.array(prompt, np.int32)
        # At n: how many of the last tokens equal those that ended n + 1 places earlier.
        self._lengths = np.array([*_prefix_lengths(self._tokens[::-1])[1:], 0], np.int32)

    def append(self, token: int) -> None:
        length = self.length
        if length == len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, length))
            self._lengths = np.pad(self._lengths, (0, length))
        lengths = self._lengths[:length]
        lengths += 1
        lengths *= (self._tokens[:length] == token)[::-1]
        self._tokens[length] = token
        self.length += 1

    def continuations(self, shortest: int, window: int) -> tuple[np.ndarray, np.ndarray]:
        """Gives each token that followed a repeat in the last `window`, and the repeat's length."""
        reach = max(window - shortest, 0)
        distances = np.flatnonzero(self._lengths[:reach] >= min(shortest, window))
        lengths = np.minimum(self._lengths[distances], window - 1 - distances)
        return self._tokens[self.length - 1 - distances], lengths


def _prefix_lengths(tokens: np.ndarray) -> list[int]:
    """The Z algorithm: at each place, how far the tokens equal their own start."""
    values, lengths = tokens.tolist(), [0] * len(tokens)
    left = right = 0
    for place in np.flatnonzero(tokens == tokens[0])[1:].tolist():
        length = min(lengths[place - left], right - place) if place < right else 0
        while place + length < len(values) and values[length] == values[place + length]:
            length += 1
        lengths[place] = length
        if place + length > right:
            left, right = place, place + length
    return lengths


class Dry:
    """Penalizes each token that would extend a repeat, the more the longer that is."""

    def __init__(self, params: Sampling, breakers: Breakers, prompt: Sequence[int]) -> None:
        self._params, self._breakers = params, breakers
        self._whole = breakers.get((), frozenset())
        self._exempt = np.fromiter(self._whole, int)
        self._tail_lengths: dict[int, set[int]] = defaultdict(set)  # By a tail's last token.
        for tail in filter(None, breakers):
            self._tail_lengths[tail[-1]].add(len(tail))
        ends = (end for end in range(len(prompt), 0, -1) if self._breaks(prompt, end))
        self._last_break = next(ends, 0)

    def accept(self, tokens: Sequence[int]) -> None:
        """Call it after each new token."""
        if self._breaks(tokens, len(tokens)):
            self._last_break = len(tokens)

    def apply(self, logits: np.ndarray, repeats: Repeats) -> None:
        params, unbroken = self._params, repeats.length - self._last_break
        if unbroken < params.dry_allowed_length:
            return
        last_n, allowed = params.dry_penalty_last_n, params.dry_allowed_length
        window = repeats.length if last_n < 0 else min(last_n, repeats.length)
        found, lengths = repeats.continuations(allowed, window)
        if not len(found):
            return
        longest = np.full(len(logits), -1, np.int32)
        np.maximum.at(longest, found, lengths.astype(np.int32))
        longest[self._exempt] = -1
        tokens = np.flatnonzero(longest >= 0)
        excess = np.minimum(longest[tokens], unbroken) - allowed
        logs = math.log(params.dry_multiplier) + excess * math.log(params.dry_base)
        logits[tokens] -= np.exp(np.minimum(logs, math.log(_MAX_PENALTY)))

    def _breaks(self, tokens: Sequence[int], end: int) -> bool:
        last = tokens[end - 1]
        return last in self._whole or any(
            tokens[end - length - 1] in self._breakers.get(tuple(tokens[end - length : end]), ())
            for length in self._tail_lengths.get(last, ())
            if length < end
        )
