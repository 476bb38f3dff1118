"""Scores each token against the source's logits, and sums those scores up with their errors."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ktconvert.comparison.runners import Advance, Runner
from ktconvert.texts import Passage
from ktconvert.workers import Workers

HEAD_TOKENS = 512  # At a time: each piece reads the head again, but logits are wide.
_DOUBLE_TOKENS = 4  # At a time, for each thread.
_LEAST_GROUPS = 8


class Scores(NamedTuple):
    """Each has a value for every token that is scored."""

    divergence: np.ndarray
    same_top: np.ndarray
    loss: np.ndarray
    source_loss: np.ndarray


def score(
    source: tuple[Runner, Tensor],
    candidates: Sequence[tuple[Runner, Tensor]],
    passages: Sequence[Passage],
    workers: Workers,
    advance: Advance,
) -> list[Scores]:
    """Each runner comes with its state after the last layer. It advances by tokens."""
    following = torch.tensor([token for passage in passages for token in passage.targets()])
    scored = torch.where(following >= 0)[0]
    results = np.empty((len(candidates), len(Scores._fields), len(scored)))
    for first in range(0, len(scored), HEAD_TOKENS):
        rows = scored[piece := slice(first, first + HEAD_TOKENS)]
        expected = source[0].logits(source[1][rows])
        for (runner, hidden), own in zip(candidates, results, strict=True):
            found = runner.logits(hidden[rows])
            fill = partial(_fill, own[:, piece], expected, found, following[rows])
            workers.run(fill, range(0, len(rows), _DOUBLE_TOKENS))
            del found, fill  # Otherwise two candidates' logits would be held at once.
        del expected
        advance(len(rows))
    return [Scores(*own) for own in results]


def _fill(out: np.ndarray, source: Tensor, candidate: Tensor, truth: Tensor, first: int) -> None:
    rows = slice(first, first + _DOUBLE_TOKENS)
    expected, found = (logits[rows].double().log_softmax(1) for logits in (source, candidate))
    following = torch.arange(len(found)), truth[rows]
    divergence = (expected - found).mul_(expected.exp()).sum(1).clamp_min_(0)
    same = (expected.argmax(1) == found.argmax(1)).double()
    out[:, rows] = torch.stack([divergence, same, -found[following], -expected[following]]).numpy()


def groups(passages: Sequence[Passage]) -> tuple[np.ndarray, str]:
    """Numbers the scored tokens by groups that count as independent, and says what those are.

    A sequence's tokens share a topic and a cache, so their errors go together. A few sequences
    show too little of that spread, and are cut into equal runs instead.
    """
    lengths = [passage.scored for passage in passages if passage.scored]
    if len(lengths) >= _LEAST_GROUPS:
        return np.repeat(np.arange(len(lengths)), lengths), "sequences"
    tokens = sum(lengths)
    return np.arange(tokens) * min(_LEAST_GROUPS, tokens) // tokens, "runs of tokens"


def ratio(values: np.ndarray, base: np.ndarray, group: np.ndarray) -> tuple[float, float]:
    """Gives the ratio of two sums, and its standard error with the tokens clustered by `group`.

    With a base of ones, that is the mean.
    """
    sums, bases = np.bincount(group, values), np.bincount(group, base)
    if not bases.sum() > 0:
        return math.nan, math.nan
    estimate, count = float(sums.sum() / bases.sum()), len(sums)
    if count < 2 or not math.isfinite(estimate):
        return estimate, math.nan
    squares = np.square(sums - estimate * bases).sum() * count / (count - 1)
    return estimate, float(np.sqrt(squares) / bases.sum())
