"""What a caller asks for: a conversation, and how to answer it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal

from ktformats.errors import InputError
from ktrt.chat import Tool
from ktrt.engine.request import Sampling

AS_MANY_AS_FIT = -1
LLAMA_CPP_LAST_N = 64  # The tokens that its repeat_penalty looks back at.

# Where a reply's reasoning goes: apart from its content, into it, to both places, or nowhere.
ReasoningFormat = Literal["apart", "content", "both", "hidden"]


@dataclass(frozen=True)
class ToolUse:
    tools: Sequence[Tool] = ()
    choice: Literal["none", "auto", "required"] = "auto"
    only: Sequence[str] | None = None  # The names of the tools that may be called.
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Mapping[str, Any]]  # As `normalize_messages` gives them.
    tool_use: ToolUse = ToolUse()
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template.
    # What follows the messages: a new turn, more of the last message, or nothing.
    ending: Literal["turn", "open", "closed"] = "turn"
    skip_reasoning: bool = False  # Even if the template has no switch and always opens it.
    reasoning_budget: int | None = None  # In tokens.
    reasoning_format: ReasoningFormat = "apart"
    verbosity: str = "medium"
    separated: bool = True  # Whether reasoning and calls are taken out of the reply's text.


@dataclass(frozen=True)
class ChatDefaults:
    """The operator's values for what a request leaves out."""

    variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_budget: int = -1


@dataclass(frozen=True)
class Format:
    """What the reply's content is held to."""

    kind: Literal["json_schema", "gbnf", "regex", "choice"]
    source: Any
    field: str = "response_format"


@dataclass(frozen=True)
class Options:
    """None means the model's default, in `sampling` too."""

    max_tokens: int | None = None  # More than fits means what fits.
    sampling: Mapping[str, Any] = field(default_factory=dict)  # By the fields of `Sampling`.
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    banned: Sequence[Sequence[int]] = ()  # Runs of tokens, beside those that the model bans.
    format: Format | None = None
    n: int = 1  # Replies to each prompt.
    logprobs: int | None = None  # How many of the likeliest tokens to list with each.
    echo: bool = False  # Whether the prompt is scored too.
    may_be_empty: bool = False  # Whether `max_tokens` may be 0, to read the prompt and no more.
    keep_stop: bool = False  # Whether the stop string that ends the reply is shown.
    show_special_tokens: bool = False
    min_indent: int = 0  # A later line with less ends the reply.
    decode_seconds: float | None = None  # After these, the next end of a line ends the reply.

    def __post_init__(self) -> None:
        given = {"max_tokens": self.max_tokens, **self.sampling}
        for names, kind, expected in (
            (("max_tokens", "top_k", "seed"), Integral, "an integer"),
            (("temperature", "top_p", "min_p"), Real, "a number"),
        ):
            for name in names:
                if not isinstance(given.get(name), kind | None):
                    raise InputError(f"{name} must be {expected}, not {given[name]!r}.", name)
        least = 0 if self.may_be_empty else 1
        if self.max_tokens not in (None, AS_MANY_AS_FIT) and (self.max_tokens or 0) < least:
            raise InputError(
                f"max_tokens must be {least} or more, or -1 for what fits, not {self.max_tokens}.",
                "max_tokens",
            )

    def token_limit(self, room: int) -> int | None:
        """Gives the limit for the engine, which always generates a token."""
        if self.max_tokens is None:
            return None
        return room if self.max_tokens == AS_MANY_AS_FIT else max(1, min(self.max_tokens, room))

    def params(self, defaults: Sampling, index: int = 0) -> Sampling:
        """Gives the sampling of choice `index`, since each of the `n` needs a seed of its own."""
        chosen = {name: value for name, value in self.sampling.items() if value is not None}
        if "seed" in chosen:
            # OpenAI's seeds are signed, and random generators' are not.
            chosen["seed"] = (int(chosen["seed"]) + index) % 2**64
        if self.banned:
            chosen["bad_words_ids"] = [*defaults.bad_words_ids, *self.banned]
        return replace(defaults, **chosen)
