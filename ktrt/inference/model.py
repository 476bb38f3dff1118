"""A loaded model, as a Python program sees it."""

import contextlib
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ktrt.chat import ChatTemplate, Content, Tokenizer
from ktrt.engine.engine import Engine
from ktrt.engine.request import Sampling
from ktrt.inference.options import Conversation, Options
from ktrt.inference.pipeline import Pipeline
from ktrt.inference.prompts import Prompt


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
        """Gives float32 logits [len(token_ids), vocabulary], through the serving kernels."""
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
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        repetition_penalty: float | None = None,
    ) -> Generator[str, None, None]:
        """Continue a string, or answer a list of chat messages, yielding pieces of text.

        A sampling argument left as None takes the model's default; so does `max_tokens`, or else
        the rest of the context, which is also its limit. Bad input raises InputError at this call;
        a failure while generating raises CheckError from the iterator. Closing or dropping the
        iterator cancels the request.
        """
        sampling = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "seed": seed,
            "stop": stop,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "repetition_penalty": repetition_penalty,
        }
        options = Options(max_tokens, sampling, ignore_eos)
        if isinstance(prompt_or_messages, str):
            prompt = self._pipeline.text_prompt(prompt_or_messages)
        else:
            from ktrt.chat.messages import normalize_messages  # Importing pydantic is slow.

            messages = normalize_messages(prompt_or_messages)
            prompt = self._pipeline.chat_prompt(Conversation(messages, separated=False))
        texts = self._stream(prompt, options)
        next(texts)  # Submits now, and arms the cancelling even if the caller never iterates.
        return texts

    def close(self) -> None:
        """Stop the engine. The model cannot be used afterwards."""
        self._pipeline.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, prompt: Prompt, options: Options) -> Generator[str, None, None]:
        with contextlib.closing(self._pipeline.stream(prompt, options)) as steps:
            next(steps)
            yield ""
            for parts in steps:
                if text := "".join(part.text for part in parts if isinstance(part, Content)):
                    yield text
