"""What OpenAI's chat and text completions share: parameters, and replies made of choices."""

import time
import uuid
from abc import abstractmethod
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field

from ktrt.server.errors import ApiError
from ktrt.server.protocols.sampling import SamplingParameters
from ktrt.server.reply import Reply, ReplyContext, data_event
from ktrt.validation import Absent, Only, RequestModel

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20

TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

_DONE = "data: [DONE]\n\n"


class _StreamOptions(RequestModel):
    advisory = "include_obfuscation"

    include_usage: bool = False


class OpenAiParameters(SamplingParameters):
    advisory = """
        prompt_cache_key prompt_cache_options prompt_cache_retention safety_identifier service_tier
    """

    moderation: Absent = None


class ChoiceParameters(OpenAiParameters):
    advisory = "prediction"

    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    n_probs: TopLogprobs = 0
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)
    timings_per_token: bool = False
    return_progress: bool = False
    best_of: Annotated[Any, Only(1)] = None


class ChoiceReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, context: ReplyContext, parameters: ChoiceParameters) -> None:
        super().__init__(context)
        self._tokenizer = context.pipeline.tokenizer
        self.reports_progress = parameters.return_progress
        self._always_timed = parameters.timings_per_token
        self._include_usage = parameters.stream_options.include_usage
        self._scored = context.generations[0].request.logprobs is not None
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": context.model_name,
        }

    def whole(self) -> dict[str, Any]:
        choices = [
            {"index": i, **self._choice(i), "finish_reason": generation.finish_reason}
            for i, generation in enumerate(self.generations)
        ]
        return self._header | {
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
            **self._timings(),
        }

    def closing(self) -> str:
        if not self._include_usage:
            return _DONE
        return self._event([], usage=self._usage(), **self._timings()) + _DONE

    def failure(self, error: ApiError) -> str:
        return super().failure(error) + _DONE

    @abstractmethod
    def _choice(self, index: int) -> dict[str, Any]: ...

    def _chunk(self, index: int, **members: Any) -> str:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | members
        timed = self._always_timed or choice["finish_reason"]
        return self._event([choice], **(self._timings() if timed else {}))

    def _empty_chunk(self, **members: Any) -> str:
        choice = {"index": 0, "logprobs": None, "finish_reason": None} | members
        progress = {"prompt_progress": self.timings().progress()} if self.reports_progress else {}
        return self._event([choice], **progress)

    def _event(self, choices: list[dict[str, Any]], **others: Any) -> str:
        chunk = self._header | {"object": self.chunk_object, "choices": choices}
        return data_event(chunk | ({"usage": None} if self._include_usage else {}) | others)

    def _timings(self) -> dict[str, Any]:
        return {"timings": self.timings().reported()}

    def _usage(self) -> dict[str, Any]:
        counts = self.timings()
        reasoning_tokens = sum(generation.reasoning_tokens for generation in self.generations)
        return {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.new,
            "total_tokens": counts.prompt + counts.new,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
        }
