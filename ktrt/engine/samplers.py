"""Draws a token from a row of logits. The usual samplers are native; llama.cpp's others are here.

Sorting the vocabulary would cost more than a layer, so no filter does.
"""

import math
import random
from collections.abc import Callable, Collection

import numpy as np

from ktrt.engine.logits import FORBIDDEN
from ktrt.engine.request import Sampling

# (logits, temperature, top_k, top_p, min_p, a uniform draw) to a token, or -1 if not finite.
Sampler = Callable[[np.ndarray, float, int, float, float, float], int]

FILTERS = ("top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc")

_GREEDY_BELOW = 1e-6  # As in the native sampler.
_LEAST_LOG = -80.0  # Less would give subnormal floats, which are slow.
_ZIPF_TOKENS = 100  # Those from which Mirostat 1 estimates its exponent.


class SamplerChain:
    """Draws the tokens of one reply."""

    def __init__(self, params: Sampling, stop_tokens: Collection[int], native: Sampler) -> None:
        self._params, self._stop_tokens, self._native = params, frozenset(stop_tokens), native
        self._random = random.Random(None if params.seed is None else int(params.seed))
        self._dynamic = params.dynatemp_range > 0 and not params.mirostat
        ordered = params.samplers is not None and not params.mirostat
        self._is_native = not (self._dynamic or ordered) and (
            params.temperature < _GREEDY_BELOW or not _needs_more_than_native(params)
        )
        self._mu = 2 * params.mirostat_tau  # Mirostat's limit on surprise, in bits.

    def draw(self, logits: np.ndarray) -> int:
        """Gives a token, or -1 if the logits hold NaN or +infinity, or nothing finite."""
        params, uniform = self._params, self._random.random()
        if self._is_native:
            top_k = min(params.top_k, len(logits))
            return self._native(
                logits, params.temperature, top_k, params.top_p, params.min_p, uniform
            )
        if not math.isfinite(largest := logits.max()):
            return -1
        # A banned token would distort the statistics, and a filter could leave no other.
        left = _Candidates(logits - largest)
        left.keep(left.logits > FORBIDDEN / 2)
        if params.mirostat:
            return self._mirostat(left, len(logits), uniform)
        temperature = params.temperature
        if params.samplers is None:
            # A dynamic temperature is known only after the filters.
            for name in FILTERS:
                self._filter(name, left, 1 if self._dynamic else 1 / temperature)
            if self._dynamic:
                temperature = _dynamic_temperature(left.logits, params)
        else:
            temperature = 1
            for name in params.samplers:
                self._filter(name, left, 1)
        return left.token(self._native(left.logits, temperature, 0, 1, 0, uniform))

    def _filter(self, name: str, left: "_Candidates", inv_temp: float) -> None:
        """top_p and min_p see the logits times `inv_temp`."""
        params, min_keep = self._params, max(self._params.min_keep, 1)
        match name:
            case "top_n_sigma" if params.top_n_sigma > 0:
                least = left.logits.max() - params.top_n_sigma * left.logits.std()
                left.keep(left.logits >= least)
            case "top_k" if params.top_k > 0:
                left.keep(_top_k(left.logits, params.top_k))
            case "typ_p" if params.typical_p < 1:
                logs, probabilities = _softmax(left.logits)
                distances = np.abs(logs + _entropy(logs, probabilities))
                left.keep(_nucleus(distances, probabilities, params.typical_p, min_keep))
            case "top_p" if params.top_p < 1:
                logs, probabilities = _softmax(left.logits * inv_temp)
                left.keep(_nucleus(-logs, probabilities, params.top_p, min_keep))
            case "min_p" if params.min_p > 0:
                likely = (left.logits - left.logits.max()) * inv_temp >= math.log(params.min_p)
                enough = np.count_nonzero(likely) >= min_keep
                left.keep(likely if enough else _top_k(left.logits, min_keep))
            case "xtc" if params.xtc_probability and self._random.random() < params.xtc_probability:
                self._exclude_top_choices(left, min_keep)
            case "infill":
                left.keep(_top_k(left.logits, 1))
            case "temperature":
                usual = params.temperature
                temperature = _dynamic_temperature(left.logits, params) if self._dynamic else usual
                if temperature < _GREEDY_BELOW:
                    left.keep(_top_k(left.logits, 1))
                else:
                    left.logits = (left.logits - left.logits.max()) / temperature

    def _exclude_top_choices(self, left: "_Candidates", min_keep: int) -> None:
        top = np.flatnonzero(_softmax(left.logits)[1] >= self._params.xtc_threshold)
        if len(top) < 2 or self._params.xtc_threshold > 0.5:
            return
        kept = np.ones(len(left.logits), bool)
        kept[np.delete(top, left.logits[top].argmin())] = False
        # As in text-generation-webui, where XTC began. A reply that may not end rambles.
        spares_ends = self._stop_tokens.isdisjoint(left.tokens(np.flatnonzero(~kept)).tolist())
        if spares_ends and np.count_nonzero(kept) >= min_keep:
            left.keep(kept)

    def _mirostat(self, left: "_Candidates", vocab_size: int, uniform: float) -> int:
        params, inv_temp = self._params, 1 / self._params.temperature
        if params.mirostat == 1:
            top = np.sort(left.logits[_top_k(left.logits, _ZIPF_TOKENS)])[::-1] * inv_temp
            left.keep(_top_k(left.logits, _zipf_count(top, self._mu, vocab_size)))
        else:
            logs, _ = _softmax(left.logits * inv_temp)
            likely = logs >= -self._mu * math.log(2)
            left.keep(likely if likely.any() else _top_k(left.logits, 1))
        index = self._native(left.logits, params.temperature, 0, 1, 0, uniform)
        surprise = -float(_softmax(left.logits * inv_temp)[0][index]) / math.log(2)
        self._mu -= params.mirostat_eta * (surprise - params.mirostat_tau)
        return left.token(index)


class _Candidates:
    def __init__(self, logits: np.ndarray) -> None:
        self.logits = logits
        self._tokens: np.ndarray | None = None  # None while all are left.

    def keep(self, chosen: np.ndarray) -> None:
        """Takes a mask, or indices."""
        if chosen.dtype == bool:
            if chosen.all():
                return
            chosen = np.flatnonzero(chosen)
        self.logits, self._tokens = self.logits[chosen], self.tokens(chosen)

    def tokens(self, indices: np.ndarray) -> np.ndarray:
        return indices if self._tokens is None else self._tokens[indices]

    def token(self, index: int) -> int:
        return index if self._tokens is None else int(self._tokens[index])


def _needs_more_than_native(params: Sampling) -> bool:
    return bool(
        params.mirostat
        or params.typical_p < 1
        or params.top_n_sigma > 0
        or (params.xtc_probability and params.xtc_threshold <= 0.5)
        or (params.min_keep > 1 and (params.top_p < 1 or params.min_p > 0))
    )


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logarithms of the probabilities, and the probabilities."""
    logs = logits - logits.max()
    weights = np.maximum(logs, _LEAST_LOG + math.log(len(logs)))
    np.exp(weights, out=weights)
    total = float(weights.sum())
    logs -= math.log(total)
    weights /= total
    return logs, weights


def _entropy(logs: np.ndarray, probabilities: np.ndarray) -> float:
    # A dot product would wake the threads of BLAS, which compete with the model's.
    return -float((logs * probabilities).sum())


def _top_k(logits: np.ndarray, count: int) -> np.ndarray:
    """Gives the indices of the `count` largest logits. Among equals the first win."""
    count = min(count, len(logits))
    least = np.partition(logits, -count)[-count]
    indices = np.flatnonzero(logits >= least)
    if surplus := len(indices) - count:
        indices = np.delete(indices, np.flatnonzero(logits[indices] == least)[-surplus:])
    return indices


def _nucleus(
    ranks: np.ndarray, probabilities: np.ndarray, mass: float, min_keep: int
) -> np.ndarray:
    """Gives the fewest tokens, from the least rank on, that have more than `mass`."""
    # Whole bins of rank are taken or left, and only the one on the edge is sorted.
    bins = (np.minimum(ranks, 64) * 16).astype(np.intp)
    masses = np.bincount(bins, probabilities).cumsum()
    edge = min(int(np.searchsorted(masses, mass, side="right")), len(masses) - 1)
    inside, on_edge = np.flatnonzero(bins < edge), np.flatnonzero(bins == edge)
    on_edge = on_edge[np.argsort(ranks[on_edge], kind="stable")]
    sums = probabilities[on_edge].cumsum(dtype=float) + (masses[edge - 1] if edge else 0)
    indices = np.concatenate([inside, on_edge[: np.searchsorted(sums, mass, side="right") + 1]])
    return indices if len(indices) >= min_keep else _top_k(-ranks, min_keep)


def _dynamic_temperature(logits: np.ndarray, params: Sampling) -> float:
    low = max(params.temperature - params.dynatemp_range, 0)
    high = params.temperature + params.dynatemp_range
    share = _entropy(*_softmax(logits)) / math.log(max(len(logits), 2))
    return low + (high - low) * math.pow(min(max(share, 0), 1), params.dynatemp_exponent)


def _zipf_count(top: np.ndarray, surprise: float, vocab_size: int) -> int:
    """Mirostat 1's top-k for a surprise, from a fit of Zipf's law to the sorted `top` logits."""
    if len(top) < 2:
        return 1
    steps = np.diff(np.log(np.arange(1, len(top) + 1)))
    exponent = float((steps * -np.diff(top)).sum() / (steps * steps).sum())
    excess = exponent - 1 or 1e-9
    scale = excess / -math.expm1(-excess * math.log(vocab_size))
    log_count = (math.log(scale) + surprise * math.log(2)) / max(exponent, 1e-9)
    return max(int(math.exp(min(log_count, math.log(vocab_size + 1)))), 1)
