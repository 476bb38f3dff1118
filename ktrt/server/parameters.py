"""The parameters of OpenAI's requests. Each is honoured, advisory or refused; none is ignored."""

import json
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ktformats.errors import InputError
from ktrt.api import Generation, Options, Pipeline
from ktrt.engine.request import Event

# These cannot change the answer.
_ADVISORY = frozenset(
    {
        "cache_control",
        "cache_prompt",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)

# These would change the answer, so each is accepted only with a value that asks for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "n": (1,),
    "presence_penalty": (0,),
    "reasoning_effort": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


def _require_neutral(name: str, value: object) -> None:
    if name not in _NEUTRAL_VALUES:
        raise InputError(f"Unknown parameter {name!r}. Remove it.", name)
    neutral = _NEUTRAL_VALUES[name]
    # 0 is not false: a completion's `logprobs: 0` asks for the chosen tokens' log probabilities.
    if not any(value == v and isinstance(value, bool) == isinstance(v, bool) for v in neutral):
        alternative = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
        raise InputError(f"{name} is not supported. Remove it{alternative}.", name)


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None


class Parameters(BaseModel):
    """What both routes take. Fields typed Any are checked by the code that uses them."""

    model_config = ConfigDict(strict=True)

    model: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = Field(default=None, lt=2**31)
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Any = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        honoured = {}
        for name, value in body.items():
            if value is None or name in _ADVISORY:
                continue
            if name in cls.model_fields:
                honoured[name] = value
            else:
                _require_neutral(name, value)
        try:
            return cls.model_validate(honoured)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            raise InputError(f"Invalid {field}: {first['msg']}.", field) from None

    @abstractmethod
    def prepare(self, pipeline: Pipeline, on_event: Callable[[Event], None]) -> Generation:
        """Tokenize the request, ready to submit."""

    def own_name(self, field: str | None) -> str | None:
        """This request's name for a field that the engine complains of."""
        if field == "max_tokens" and self.max_completion_tokens is not None:
            return "max_completion_tokens"
        return field

    def _options(self, default_max_tokens: int | None) -> Options:
        limits = (self.max_completion_tokens, self.max_tokens)
        return Options(
            max_tokens=next((n for n in limits if n is not None), default_max_tokens),
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
        )


class ChatParameters(Parameters):
    messages: Any

    def prepare(self, pipeline: Pipeline, on_event: Callable[[Event], None]) -> Generation:
        return pipeline.chat(self.messages, self._options(default_max_tokens=None), on_event)

    def own_name(self, field: str | None) -> str | None:
        return "messages" if field == "prompt" else super().own_name(field)


class CompletionParameters(Parameters):
    prompt: Any

    def prepare(self, pipeline: Pipeline, on_event: Callable[[Event], None]) -> Generation:
        return pipeline.completion(self._prompt(), self._options(default_max_tokens=16), on_event)

    def _prompt(self) -> str | list[int]:
        prompt = self.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            [prompt] = prompt  # Many clients send a batch of one.
        if isinstance(prompt, str) or (
            isinstance(prompt, list) and all(type(i) is int and 0 <= i < 2**31 for i in prompt)
        ):
            return prompt
        raise InputError(
            "prompt must be one text or one list of token ids. Send a request for each prompt.",
            "prompt",
        )
