"""The members that each route's response always has, for the OpenAPI document."""

from typing import Any, Literal

from pydantic import BaseModel


class Timings(BaseModel):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float


class Generated(BaseModel):
    id: str
    model: str
    timings: Timings


class ChoiceUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: dict[str, Any] | None


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None


class ChatChoice(Choice):
    message: AssistantMessage


class ChatCompletion(Generated):
    choices: list[ChatChoice]
    usage: ChoiceUsage


class TextChoice(Choice):
    text: str


class Completion(Generated):
    choices: list[TextChoice]
    usage: ChoiceUsage


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int


class Typed(BaseModel):
    type: str


class Response(Generated):
    status: Literal["completed", "incomplete"]
    output: list[Typed]
    usage: Usage


class AnthropicMessage(Generated):
    content: list[Typed]
    stop_reason: str
    usage: Usage


class NativeCompletion(BaseModel):
    """`response_fields` may leave out any member."""

    content: str = ""
    stop_type: Literal["eos", "limit", "word"] = "eos"
    timings: Timings | None = None


class TokenCount(BaseModel):
    input_tokens: int


class Piece(BaseModel):
    id: int
    piece: str | list[int]


class Tokens(BaseModel):
    tokens: list[int | Piece]
    count: int
    max_model_len: int


class PromptText(BaseModel):
    prompt: str


class Embedding(BaseModel):
    index: int
    embedding: list[float] | str


class Embeddings(BaseModel):
    data: list[Embedding]


class OllamaEmbeddings(BaseModel):
    embeddings: list[list[float]]
    prompt_eval_count: int


class Health(BaseModel):
    status: Literal["ok"]


class Model(BaseModel):
    id: str
    max_model_len: int
    input_modalities: list[Literal["text", "image"]]


class Models(BaseModel):
    data: list[Model]


class GenerationSettings(BaseModel):
    n_ctx: int
    params: dict[str, Any]


class Properties(BaseModel):
    default_generation_settings: GenerationSettings
    chat_template: str


class ErrorDetail(Typed):
    message: str


class OpenAiErrorDetail(ErrorDetail):
    param: str | None
    code: str | None


class OpenAiError(BaseModel):
    error: OpenAiErrorDetail


class AnthropicError(Typed):
    error: ErrorDetail


class OllamaError(BaseModel):
    error: str


ERRORS = {"openai": OpenAiError, "anthropic": AnthropicError, "ollama": OllamaError}
BY_PATH: dict[str, Any] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": Response,
    "/v1/messages": AnthropicMessage,
    "/v1/messages/count_tokens": TokenCount,
    "/completion": NativeCompletion | list[NativeCompletion],
    "/infill": NativeCompletion | list[NativeCompletion],
    "/tokenize": Tokens,
    "/detokenize": PromptText,
    "/apply-template": PromptText,
    "/v1/embeddings": Embeddings,
    "/api/embed": OllamaEmbeddings,
    "/health": Health,
    "/props": Properties,
    "/v1/models": Models,
    "/v1/models/{name}": Model,
}
