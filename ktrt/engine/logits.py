"""What is done to a row of logits before a token is drawn, and what is reported of it."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ktrt.engine.repeats import Dry, Repeats
from ktrt.engine.request import Breakers, Logprob, Sampling

FORBIDDEN = -1e9  # Finite, so that a constraint which allows nothing else still has its way.


def logprob(logits: np.ndarray, token: int, top: int) -> Logprob:
    shifted = logits - logits.max()
    logs = shifted - np.log(np.exp(shifted).sum())
    top = min(top, len(logs))
    best = np.argpartition(logs, -top)[len(logs) - top :].tolist() if top else []
    best.sort(key=lambda each: (-logs[each], each))
    return Logprob(float(logs[token]), [(each, float(logs[each])) for each in best])


class Penalties:
    """One reply's penalties and biases."""

    def __init__(
        self,
        params: Sampling,
        prompt: Sequence[int],
        breakers: Breakers | None = None,
        stop_tokens: Collection[int] = (),
    ) -> None:
        self._params, self._tokens, self._prompt_length = params, array("q", prompt), len(prompt)
        self._ends = {*params.eos_token_id, *stop_tokens}
        self._repeats = Repeats(prompt) if params.uses_dry or params.no_repeat_ngram_size else None
        self._dry = Dry(params, breakers or {}, prompt) if params.uses_dry else None
        self._counts: Counter[int] = Counter()
        self._seen = np.unique(self._tokens) if params.repetition_penalty != 1 else None
        banned = [[token] for token in params.suppress_tokens]
        banned += [list(run) for run in params.bad_words_ids if not _is_end(run, params)]
        # Each bias is for the last token of a run, and is found by those before it.
        self._after: dict[tuple[int, ...], list[tuple[int, float]]] = defaultdict(list)
        for run, bias in (*params.sequence_bias, *((run, FORBIDDEN) for run in banned)):
            self._after[tuple(run[:-1])].append((run[-1], bias))
        self._lengths = set(map(len, self._after))

    def apply(self, logits: np.ndarray) -> None:
        params, counts = self._params, self._counts
        if params.logit_bias:
            logits[list(params.logit_bias)] += list(params.logit_bias.values())
        for token, bias in self._biases():
            logits[token : token + 1] += bias  # A model may name tokens that it does not have.
        if self._seen is not None:
            factor, window = params.repetition_penalty, params.penalty_last_n
            partial = 0 <= window < len(self._tokens)
            seen = np.asarray(self._last(window)) if partial else self._seen
            logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
        if counts and (params.presence_penalty or params.frequency_penalty):
            times = np.fromiter(counts.values(), np.float32)
            logits[list(counts)] -= params.presence_penalty + params.frequency_penalty * times
        if self._repeats and self._dry:
            self._dry.apply(logits, self._repeats)
        if self._repeats and (size := params.no_repeat_ngram_size):
            logits[self._repeats.continuations(size - 1, len(self._tokens))[0]] = FORBIDDEN

    def count(self, token: int) -> None:
        if self._seen is not None and token not in self._counts:
            self._seen = np.append(self._seen, token)
        self._counts[token] += 1
        self._tokens.append(token)
        if self._repeats:
            self._repeats.append(token)
        if self._dry:
            self._dry.accept(self._tokens)

    def _last(self, count: int) -> Sequence[int]:
        return self._tokens[len(self._tokens) - count :]

    def _biases(self) -> Iterator[tuple[int, float]]:
        params, made = self._params, len(self._tokens) - self._prompt_length
        for length in self._lengths:
            if length <= len(self._tokens):
                yield from self._after.get(tuple(self._last(length)), ())
        if made == 0:
            yield from ((token, FORBIDDEN) for token in params.begin_suppress_tokens)
        if made < params.min_new_tokens:
            yield from ((token, FORBIDDEN) for token in self._ends)


def _is_end(run: Sequence[int], params: Sampling) -> bool:
    """As in transformers, an end token cannot be a bad word."""
    return len(run) == 1 and run[0] in params.eos_token_id
