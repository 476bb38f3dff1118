"""The engine's thread, and the way in for requests."""

import contextlib
import logging
import operator
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from ktformats.errors import CheckError, InputError
from ktrt.engine.images import Encoder
from ktrt.engine.jobs import Embed, Generate, Job, Score
from ktrt.engine.request import BusyError, Request
from ktrt.engine.scheduler import Scheduler
from ktrt.engine.speculation.planner import Planner
from ktrt.engine.stepper import Runner, Stepper
from ktrt.integrity import PackWatch
from ktrt.kv_cache.manager import CacheManager

MAX_WAITING = 256

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Status:
    running: int
    waiting: int
    pages: int
    pages_in_use: int
    cached_pages: int
    preemptions: int
    # Totals since the start.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    failures: int = 0
    draft_steps: int = 0  # In which a sequence had drafts to verify.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Engine:
    """A fault ends the request that caused it. Only if a lone token then fails too does it stop."""

    def __init__(
        self,
        runner: Runner,
        max_model_len: int,
        cache: CacheManager | None = None,
        max_waiting: int = MAX_WAITING,
        max_running: int | None = None,
        planner: Planner | None = None,
        encoder: Encoder | None = None,
        watch: PackWatch | None = None,
    ) -> None:
        self.runner = runner
        self.image_format = encoder.format if encoder else None
        self.max_model_len = min(max_model_len, runner.capacity.pages * runner.capacity.page_tokens)
        cache = cache or CacheManager(runner.kinds, runner.capacity, {}, [runner])
        self._scheduler = Scheduler[Job](cache, max_running)
        self.max_running, self._tier = self._scheduler.max_running, cache.tier
        self._stepper = Stepper(runner, self._scheduler, planner, encoder, watch)
        self._watch = watch
        self.max_waiting = max_waiting
        self._arrivals: list[Job] = []
        self._changed = threading.Condition()
        self.alive = True
        self.failure: str | None = None  # Set if it died.
        self._thread = threading.Thread(target=self._serve, name="ktrt-engine", daemon=True)
        self._thread.start()

    def submit(self, *requests: Request) -> None:
        """Takes all of them, or none."""
        self._add(list(map(self._generation, requests)))

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        job = Score(self._checked(token_ids, self.max_model_len), self.runner.vocab_size)
        self._add([job])
        return job.result.result()

    def embed(self, *token_lists: Sequence[int]) -> list[Future[np.ndarray]]:
        jobs = [Embed(self._checked(tokens, self.max_model_len)) for tokens in token_lists]
        self._add(jobs)
        return [job.result for job in jobs]

    @property
    def damage(self) -> str | None:
        """It is set once a file of the pack has changed. Every request then fails."""
        return self._watch.fault if self._watch else None

    def check_pack(self) -> None:
        """Each step does this too. It takes long if a file was touched."""
        if self._watch:
            self._watch.check()

    def status(self) -> Status:
        scheduler, pages = self._scheduler, self._scheduler.cache.pages
        return Status(
            len(scheduler.running),
            len(scheduler.waiting) + len(self._arrivals),
            pages.size,
            pages.size - pages.spare,
            len(pages.idle),
            scheduler.preemptions,
            **self._stepper.totals.copy(),
        )

    def flush(self, seconds: float) -> bool:
        """Waits for the prompt cache's pending writes. Returns whether they are done."""
        return not self._tier or self._tier.flush(seconds)

    def close(self) -> None:
        with self._changed:
            self.alive = False
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _generation(self, request: Request) -> Generate:
        prompt = self._checked(request.prompt, self.max_model_len - 1)
        room = self.max_model_len - len(prompt)
        usual = min(room, request.sampling.max_new_tokens or room)
        wanted = usual if request.max_tokens is None else request.max_tokens
        if not 1 <= wanted <= room:
            raise InputError(
                f"max_tokens must be from 1 to {room}, not {wanted}: the prompt has {len(prompt)} "
                f"tokens and the context holds {self.max_model_len}.",
                "max_tokens",
            )
        self._require_known(request.sampling.logit_bias, "logit_bias")
        if request.images and (request.score_prompt or not self.image_format):
            raise InputError("This model takes no images, and none can be scored.", "messages")
        return Generate(request, prompt, len(prompt) + wanted, self.runner.sample)

    def _checked(self, token_ids: Iterable[int], limit: int) -> list[int]:
        try:
            tokens = list(map(operator.index, token_ids))
        except TypeError:
            raise InputError("Token ids must be a flat list of integers.", "prompt") from None
        if not tokens:
            raise InputError("The prompt is empty. Give at least one token.", "prompt")
        if len(tokens) > limit:
            raise InputError(
                f"The prompt has {len(tokens)} tokens, and at most {limit} fit the context. "
                "Shorten it, or raise --max-model-len.",
                "prompt",
            )
        self._require_known(tokens, "prompt")
        return tokens

    def _require_known(self, tokens: Iterable[int], field: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.runner.vocab_size:
                raise InputError(
                    f"Token id {token} is outside the vocabulary, "
                    f"0 to {self.runner.vocab_size - 1}.",
                    field,
                )

    def _add(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            if self.damage or not self.alive:
                raise CheckError(self.damage or "The engine has stopped. Load the model again.")
            waiting = len(self._scheduler.waiting) + len(self._arrivals)
            if waiting and waiting + len(jobs) > self.max_waiting:
                raise BusyError(f"{waiting} requests are waiting already. Try again shortly.")
            self._arrivals += jobs
            self._changed.notify()

    def _serve(self) -> None:
        try:
            self.runner.enter_thread()
            while not self.damage and self._wait_for_work():
                self._stepper.step()
        except Exception as error:
            _log.exception("The engine failed")
            self.failure = f"The engine failed: {error}"
        with self._changed:
            self.alive = False
        for job in self._scheduler.sequences() + self._arrivals:
            with contextlib.suppress(Exception):  # One caller's fault must not strand the others.
                job.fail(self.failure or self.damage or "The engine was closed.")
        if self._tier:
            self._tier.close()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._arrivals or self._scheduler.sequences() or not self.alive
            )
            self._scheduler.waiting.extend(self._arrivals)
            self._arrivals.clear()
            return self.alive
