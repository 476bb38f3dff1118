"""The parameters that decide the prompt of a chat completion."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ktformats.errors import InputError
from ktrt.chat.messages import ChatMessages, template_messages
from ktrt.inference.options import Conversation, ToolUse
from ktrt.inference.pipeline import Pipeline
from ktrt.server.protocols.reasoning import ReasoningParameters
from ktrt.server.protocols.tools import Function, distinct
from ktrt.validation import Empty, Only, RequestModel, Tagged, UnknownType

Verbosity = Literal["low", "medium", "high"]


class _FunctionTool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


class _Name(RequestModel):
    name: str


class _NamedChoice(RequestModel):
    type: Literal["function"] = "function"
    function: _Name


class _Allowed(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_NamedChoice] = Field(min_length=1)


class _AllowedChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class ChatInput(ReasoningParameters):
    messages: ChatMessages | None = None
    tools: list[Annotated[_FunctionTool | UnknownType, Tagged]] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required", "any"] | _NamedChoice | _AllowedChoice, Tagged
    ] = "auto"
    parallel_tool_calls: bool = True
    verbosity: Verbosity = "medium"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    functions: Empty = None
    function_call: Annotated[Any, Only("none", "auto")] = None

    def conversation(self, pipeline: Pipeline) -> Conversation:
        ending: Literal["turn", "closed"] = "turn" if self.add_generation_prompt else "closed"
        conversation = Conversation(
            template_messages(self.messages or ()),
            self._tool_use(),
            ending="open" if self.continue_final_message else ending,
            verbosity=self.verbosity,
        )
        return self._with_reasoning(conversation, pipeline.chat_defaults)

    def _tool_use(self) -> ToolUse:
        for at, tool in enumerate(self.tools):
            if tool.type == "custom":
                field = f"tools[{at}].type"
                raise InputError(f"{field} is custom, which needs /v1/responses.", field)
        tools = distinct(t.function.tool() for t in self.tools if isinstance(t, _FunctionTool))
        match self.tool_choice:
            case _NamedChoice(function=function):
                return ToolUse(tools, "required", [function.name], parallel=False)
            case _AllowedChoice(allowed_tools=allowed):
                names = [tool.function.name for tool in allowed.tools]
                return ToolUse(tools, allowed.mode, names, self.parallel_tool_calls)
            case choice:
                mode = "required" if choice == "any" else choice
                return ToolUse(tools, mode, None, self.parallel_tool_calls)
