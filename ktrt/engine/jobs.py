"""The kinds of work that the engine does with a sequence's logits."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from ktformats.errors import CheckError
from ktrt.engine.images import PromptImages
from ktrt.engine.logits import Penalties, logprob
from ktrt.engine.request import Failure, FinishReason, Request, Token
from ktrt.engine.samplers import Sampler, SamplerChain
from ktrt.engine.scheduler import Sequence


class Job(Sequence, ABC):
    @property
    @abstractmethod
    def cancelled(self) -> bool: ...

    @abstractmethod
    def take(self, logits: np.ndarray, features: Callable[[], np.ndarray]) -> bool:
        """Takes the rows of the tokens that end at `computed`. True when the job has ended."""

    @abstractmethod
    def fail(self, message: str) -> None: ...

    def note_step(self, started: float) -> None:
        """It is called after each step that it was in, and before `take`."""


class Generate(Job):
    def __init__(self, request: Request, prompt: list[int], end: int, sampler: Sampler) -> None:
        super().__init__(prompt, request.score_prompt, request.boundaries, end=end)
        self._request = request
        self._end = end
        params, stop_tokens = request.sampling, request.stop_tokens
        self._samplers = SamplerChain(params, stop_tokens, sampler)
        self._penalties = Penalties(params, prompt, request.dry_breakers, stop_tokens)
        if request.images:
            self.images = PromptImages(request.images, len(prompt))
            self.images.mark(self.tokens)

    @property
    def cancelled(self) -> bool:
        return self._request.cancelled

    def note_step(self, started: float) -> None:
        request, progress = self._request, self._request.progress
        if not progress.new_tokens:
            request.cached_tokens = self.cached or 0
            progress.prompt_tokens, progress.prefilled = self.computed, time.perf_counter()
            progress.started = progress.started or started

    def take(self, logits: np.ndarray, features: Callable[[], np.ndarray]) -> bool:
        request = self._request
        if self.all_logits:
            first = self.computed - len(logits)
            following = zip(logits, self.tokens[first + 1 : self.computed + 1], strict=False)
            top = request.logprobs or 0
            request.prompt_logprobs[first:] = [logprob(*each, top) for each in following]
            if self.remaining:
                return False
            self.all_logits = False
        plain = None if request.logprobs is None else logits[-1].copy()
        token = self._draw(logits[-1])
        self.tokens.append(token)
        request.progress.decoded = time.perf_counter()
        request.progress.new_tokens += 1
        finish: FinishReason | None = None
        if token in request.stop_tokens:
            finish = "stop"
        elif len(self.tokens) >= self._end:
            finish = "length"
        elif request.constraint:
            request.constraint.advance(token)
        reported = None if plain is None else logprob(plain, token, request.logprobs or 0)
        request.on_event(Token(token, finish, reported))
        return finish is not None

    def fail(self, message: str) -> None:
        self._request.on_event(Failure(message))

    def _draw(self, logits: np.ndarray) -> int:
        started = time.thread_time()
        self._penalties.apply(logits)
        if self._request.constraint:
            self._request.constraint.mask(logits)
        self.mask_seconds = time.thread_time() - started
        token = self._samplers.draw(logits)
        if token < 0:
            raise CheckError("the logits are not finite, or no token is allowed")
        self._penalties.count(token)
        return token


class Compute(Job):
    """A job whose result is an array."""

    def __init__(self, tokens: list[int], all_logits: bool) -> None:
        super().__init__(tokens, all_logits)
        self.result: Future[np.ndarray] = Future()

    @property
    def cancelled(self) -> bool:
        return self.result.cancelled()

    def fail(self, message: str) -> None:
        if self.result.set_running_or_notify_cancel():
            self.result.set_exception(CheckError(message))

    def _finish(self, values: np.ndarray) -> None:
        if self.result.set_running_or_notify_cancel():
            self.result.set_result(values)


class Score(Compute):
    def __init__(self, tokens: list[int], vocab_size: int) -> None:
        super().__init__(tokens, all_logits=True)
        self._logits = np.empty((len(tokens), vocab_size), np.float32)

    def take(self, logits: np.ndarray, features: Callable[[], np.ndarray]) -> bool:
        self._logits[self.computed - len(logits) : self.computed] = logits
        if not self.remaining:
            self._finish(self._logits)
        return not self.remaining


class Embed(Compute):
    """The last token has seen all the others."""

    def __init__(self, tokens: list[int]) -> None:
        super().__init__(tokens, all_logits=False)

    def take(self, logits: np.ndarray, features: Callable[[], np.ndarray]) -> bool:
        last = features()[-1]
        self._finish(last / max(float(np.linalg.norm(last)), 1e-30))
        return True
