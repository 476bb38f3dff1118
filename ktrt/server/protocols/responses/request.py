"""The request of OpenAI's responses."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

from ktformats.errors import InputError
from ktrt.inference.options import Conversation, Format, Options, ToolUse
from ktrt.inference.pipeline import Pipeline
from ktrt.inference.prompts import Prompt
from ktrt.server.protocols.chat_input import Verbosity
from ktrt.server.protocols.choices import OpenAiParameters
from ktrt.server.protocols.conversations import History
from ktrt.server.protocols.formats import ResponseFormat
from ktrt.server.protocols.reasoning import ReasoningParameters
from ktrt.server.protocols.responses.items import Item, add_item
from ktrt.server.protocols.responses.reply import ResponsesReply
from ktrt.server.protocols.responses.tools import AnyTool, ToolRegistry, full_name
from ktrt.server.protocols.tools import distinct
from ktrt.server.reply import Reply, ReplyContext
from ktrt.validation import Absent, Off, Only, RequestModel, Tagged, UnknownType

_ECHOED = {"instructions", "metadata", "parallel_tool_calls", "tool_choice", "tools", "text"}


class _Text(RequestModel):
    format: ResponseFormat = Field(default_factory=ResponseFormat)
    verbosity: Verbosity = "medium"


class _NamedChoice(RequestModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _AllowedChoice(RequestModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[_NamedChoice | UnknownType, Tagged]]


class ResponsesParameters(OpenAiParameters, ReasoningParameters):
    advisory = "access_programs client_metadata image max_tool_calls storage_routing stream_options"
    prompt_field = "input"

    input: Annotated[str | list[Item], Tagged]
    instructions: str | None = None
    tools: list[AnyTool] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | _NamedChoice | _AllowedChoice, Tagged
    ] = "auto"
    parallel_tool_calls: bool = True
    text: _Text = Field(default_factory=_Text)
    include: list[str] = Field(default_factory=list)
    metadata: dict[str, Any] | None = None
    # These two ask for nothing while the prompt fits, and one that does not is refused.
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: list[UnknownType] = Field(default_factory=list)
    background: Off = None
    background_options: Absent = None
    conversation: Absent = None
    previous_response_id: Absent = None
    prompt: Absent = None
    top_logprobs: Annotated[Any, Only(0)] = None

    _registry: ToolRegistry = PrivateAttr()

    def prompts(self, pipeline: Pipeline) -> list[Prompt]:
        history, self._registry = History(), ToolRegistry(self.tools)
        if self.instructions:
            history.add_content("system", self.instructions)
        if isinstance(self.input, str):
            history.add_content("user", self.input)
        else:
            for at, item in enumerate(self.input):
                add_item(history, self._registry, item, f"input[{at}]")
        if not history.messages:
            raise InputError("input must hold at least one message.", "input")
        asked = Conversation(history.messages, self._tool_use(), verbosity=self.text.verbosity)
        return [pipeline.chat_prompt(self._with_reasoning(asked, pipeline.chat_defaults))]

    def options(self, pipeline: Pipeline) -> Options:
        if "message.output_text.logprobs" in self.include:
            raise InputError("For logprobs, use /v1/chat/completions.", "include")
        return self._options(pipeline)

    def reply(self, context: ReplyContext) -> Reply:
        usual = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        given = self.model_dump(include=_ECHOED, by_alias=True, exclude_unset=True, warnings=False)
        given["text"] = {"format": {"type": "text"}} | given.get("text", {})
        echo = dict.fromkeys(_ECHOED) | usual | given | {"max_output_tokens": self.max_tokens}
        return ResponsesReply(context, self._registry, echo)

    def field_names(self) -> Mapping[str, str]:
        return {**super().field_names(), "messages": "input"}

    def _all_formats(self) -> Iterator[Format]:
        yield from self.text.format.formats("text.format")
        yield from super()._all_formats()

    def _tool_use(self) -> ToolUse:
        tools, choice = distinct(self._registry.tools), self.tool_choice
        if isinstance(choice, str):
            return ToolUse(tools, choice, None, self.parallel_tool_calls)
        if isinstance(choice, _NamedChoice):
            return ToolUse(tools, "required", [self._name(choice)], parallel=False)
        names = [self._name(each) for each in choice.tools if isinstance(each, _NamedChoice)]
        if not names and choice.mode == "auto":
            return ToolUse(tools, "none")
        return ToolUse(tools, choice.mode, names, self.parallel_tool_calls)

    def _name(self, choice: _NamedChoice) -> str:
        callee = self._registry.callee(full_name(choice.name, choice.namespace))
        return full_name(callee.name, callee.namespace)
