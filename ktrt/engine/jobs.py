"""The kinds of work that the engine does with a sequence's logits."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from ktformats.errors import CheckError
from ktrt.engine.request import Failure, FinishReason, Request, Token
from ktrt.engine.scheduler import Sequence

# (logits, temperature, top_k, top_p, min_p, a uniform draw) to a token, or -1 if not finite.
Sampler = Callable[[np.ndarray, float, int, float, float, float], int]


class Job(Sequence, ABC):
    @property
    def cancelled(self) -> bool:
        return False

    @abstractmethod
    def take(self, logits: np.ndarray) -> bool:
        """Takes the logits of the tokens that end at `computed`. True when the job has ended."""

    @abstractmethod
    def fail(self, message: str) -> None: ...


class Generate(Job):
    def __init__(self, request: Request, prompt: list[int], end: int, sampler: Sampler) -> None:
        super().__init__(prompt)
        self._request = request
        self._end = end
        self._sampler = sampler
        seed = request.sampling.seed
        self._random = random.Random(None if seed is None else int(seed))

    @property
    def cancelled(self) -> bool:
        return self._request.cancelled

    def take(self, logits: np.ndarray) -> bool:
        rules = self._request.sampling
        top_k = min(rules.top_k, logits.shape[1])
        token = self._sampler(
            logits[-1], rules.temperature, top_k, rules.top_p, rules.min_p, self._random.random()
        )
        if token < 0:
            self.fail(
                f"The logits after {len(self.tokens)} tokens are not finite. "
                "Check the pack with `ktconvert verify`."
            )
            return True
        self.tokens.append(token)
        finish: FinishReason | None = None
        if token in self._request.stop_tokens:
            finish = "stop"
        elif len(self.tokens) >= self._end:
            finish = "length"
        self._request.on_event(Token(token, finish))
        return finish is not None

    def fail(self, message: str) -> None:
        self._request.on_event(Failure(message))


class Score(Job):
    def __init__(self, tokens: list[int], vocab_size: int) -> None:
        super().__init__(tokens, all_logits=True)
        self._logits = np.empty((len(tokens), vocab_size), np.float32)
        self.result: Future[np.ndarray] = Future()

    def take(self, logits: np.ndarray) -> bool:
        self._logits[self.computed - len(logits) : self.computed] = logits
        if not self.remaining:
            self.result.set_result(self._logits)
        return not self.remaining

    def fail(self, message: str) -> None:
        self.result.set_exception(CheckError(message))
