"""The Python API: `Model`, which `ktrt.load` returns.

Every other name here is internal. `Pipeline`, `Options` and `Generation` join the text layer to
the engine, once, for both `Model.generate` and the server.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self

from ktformats.errors import CheckError, InputError
from ktrt.chat import ChatTemplate, Tokenizer
from ktrt.chat.detokenizer import Detokenizer
from ktrt.chat.messages import normalize_messages
from ktrt.chat.stops import StopStrings
from ktrt.engine.request import Event, Failure, FinishReason, Request, Sampling

if TYPE_CHECKING:
    import numpy as np

    from ktrt.engine.engine import Engine

__all__ = ["Model"]


class Model:
    """A loaded model. Threads may share it, and their requests are batched together."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        name: str,
        sampling: Sampling,
        stop_tokens: frozenset[int],
    ) -> None:
        self.name = name
        self._pipeline = Pipeline(engine, tokenizer, template, sampling, stop_tokens)
        # Also at exit, when a thread still inside the kernels would abort the process.
        weakref.finalize(self, engine.close)

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """Float32 logits [len(token_ids), vocabulary], through the serving kernels."""
        return self._pipeline.engine.logits(token_ids)

    def generate(
        self,
        prompt_or_messages: str | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        temperature: float | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
    ) -> Generator[str, None, None]:
        """Continue a string, or answer a list of chat messages, yielding pieces of text.

        A sampling argument left as None takes the model's default, and `max_tokens` the rest of
        the context. Bad input raises InputError at this call; a failure while generating raises
        CheckError from the iterator. Closing or dropping the iterator cancels the request.
        """
        options = Options(max_tokens, temperature, top_k, top_p, min_p, seed, stop, ignore_eos)
        events: SimpleQueue[Event] = SimpleQueue()
        if isinstance(prompt_or_messages, str):
            generation = self._pipeline.completion(prompt_or_messages, options, events.put)
        else:
            generation = self._pipeline.chat(prompt_or_messages, options, events.put)
        pieces = self._stream(generation, events)
        next(pieces)  # Submits now, and arms the `finally` even if the caller never iterates.
        return pieces

    def close(self) -> None:
        """Stop the engine. The model cannot be used afterwards."""
        self._pipeline.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(
        self, generation: Generation, events: SimpleQueue[Event]
    ) -> Generator[str, None, None]:
        try:
            self._pipeline.submit(generation)
            yield ""
            while generation.finish_reason is None:
                if text := generation.read(events.get()):
                    yield text
        finally:
            generation.request.cancel()


@dataclass(frozen=True)
class Options:
    """What a caller may choose about one reply. None means the model's default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for names, kind, expected in (
            (("max_tokens", "top_k", "seed"), Integral, "an integer"),
            (("temperature", "top_p", "min_p"), Real, "a number"),
        ):
            for name in names:
                value = getattr(self, name)
                if value is not None and not isinstance(value, kind):
                    raise InputError(f"{name} must be {expected}, not {value!r}.", name)

    def sampling(self, defaults: Sampling) -> Sampling:
        chosen: dict[str, Any] = {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            # OpenAI's seeds are signed, and random generators' are not.
            "seed": None if self.seed is None else int(self.seed) % 2**64,
        }
        return replace(defaults, **{k: v for k, v in chosen.items() if v is not None})


@dataclass(eq=False)
class Generation:
    """One request, and the state that turns its events into text."""

    request: Request
    detokenizer: Detokenizer
    stops: StopStrings
    completion_tokens: int = 0
    finish_reason: FinishReason | None = None

    def read(self, event: Event) -> str:
        """The text that this event releases. Read no more once `finish_reason` is set."""
        if isinstance(event, Failure):
            raise CheckError(event.message)
        self.completion_tokens += 1
        text = "" if event.finish == "stop" else self.detokenizer.push(event.id)
        if event.finish:
            text += self.detokenizer.flush()
        text = self.stops.push(text)
        if self.stops.matched:
            self.finish_reason = "stop"
            self.request.cancel()
        elif event.finish:
            self.finish_reason = event.finish
            text += self.stops.flush()
        return text


@dataclass(frozen=True)
class Pipeline:
    """Builds generations from prompts, which may be slow, and submits them, which is quick."""

    engine: Engine
    tokenizer: Tokenizer
    template: ChatTemplate | None
    sampling: Sampling
    stop_tokens: frozenset[int]

    def completion(
        self, prompt: str | Sequence[int], options: Options, on_event: Callable[[Event], None]
    ) -> Generation:
        token_ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return self._prepare(token_ids, Detokenizer(self.tokenizer, token_ids), options, on_event)

    def chat(
        self, messages: object, options: Options, on_event: Callable[[Event], None]
    ) -> Generation:
        if self.template is None:
            raise InputError(
                "This model has no chat template. Send a text prompt instead of messages.",
                "messages",
            )
        prompt = self.template.render(normalize_messages(messages))
        # The template writes its own special tokens, and the reply is a text of its own.
        token_ids = self.tokenizer.encode(prompt, add_special_tokens=False)
        return self._prepare(token_ids, Detokenizer(self.tokenizer), options, on_event)

    def submit(self, generation: Generation) -> None:
        if not self.engine.alive:
            raise CheckError("The engine has stopped. Load the model again.")
        self.engine.submit(generation.request)

    def _prepare(
        self,
        token_ids: Sequence[int],
        detokenizer: Detokenizer,
        options: Options,
        on_event: Callable[[Event], None],
    ) -> Generation:
        request = Request(
            token_ids,
            on_event,
            max_tokens=options.max_tokens,
            sampling=options.sampling(self.sampling),
            stop_tokens=frozenset() if options.ignore_eos else self.stop_tokens,
        )
        return Generation(request, detokenizer, StopStrings(options.stop))
