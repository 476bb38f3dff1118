"""The requests of Anthropic's messages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from ktrt.chat import Tool
from ktrt.inference.options import Conversation, Format, Options, ToolUse
from ktrt.inference.pipeline import Pipeline
from ktrt.inference.prompts import Prompt
from ktrt.server.parameters import Parameters, Query
from ktrt.server.protocols.conversations import History
from ktrt.server.protocols.formats import ResponseFormat
from ktrt.server.protocols.messages.blocks import AnyTool, BlockReader, CustomTool, Message, Text
from ktrt.server.protocols.messages.reply import MessagesReply
from ktrt.server.protocols.reasoning import Effort, ReasoningParameters
from ktrt.server.protocols.sampling import SamplingParameters
from ktrt.server.protocols.tools import distinct
from ktrt.server.reply import Reply, ReplyContext
from ktrt.validation import Absent, Only, RequestModel, Tagged, UnknownType

# Claude Code's first system block. It differs in each request, which would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class _ToolChoice(RequestModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _OutputConfig(RequestModel):
    effort: Effort | None = None
    format: ResponseFormat = Field(default_factory=ResponseFormat)


class _ContextEdit(UnknownType):
    def ignored(self) -> Iterator[str]:
        """Which old thinking stays is for the model's template to say."""
        if not self.type.startswith("clear_thinking"):
            yield self.type


class _ContextManagement(RequestModel):
    edits: list[_ContextEdit] = Field(default_factory=list)


class _MessagesInput(Parameters, ReasoningParameters):
    """The parameters that decide the prompt."""

    advisory = """
        betas billing_policy diagnostics fallback_credit_token fallbacks inference_geo
        server_timeout_minutes service_tier speed
    """
    prompt_field = "messages"

    messages: list[Message] = Field(min_length=1)
    system: Annotated[str | list[Text], Tagged] = ""
    tools: list[AnyTool] = Field(default_factory=list)
    mcp_servers: list[UnknownType] = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    output_format: ResponseFormat = Field(default_factory=ResponseFormat)
    context_management: _ContextManagement | None = None
    compaction: Absent = None
    container: Absent = None
    resumption: Annotated[Any, Only({"type": "disabled"})] = None
    thread: Absent = None

    def _conversation(self, pipeline: Pipeline) -> Conversation:
        history = History()
        system = [self.system] if isinstance(self.system, str) else [b.text for b in self.system]
        for text in system:
            if text.startswith(_BILLING_LINE):
                text = text.partition("\n")[2].lstrip("\n")
            if text:
                history.add_content("system", text)
        reader = BlockReader(history, self._tools())
        for at, message in enumerate(self.messages):
            reader.add(message, f"messages[{at}]")
        last = history.messages[-1]
        conversation = Conversation(
            history.messages,
            self._tool_use(distinct(reader.tools.values())),
            ending="open" if last["role"] == "assistant" and "tool_calls" not in last else "turn",
        )
        defaults, effort = pipeline.chat_defaults, self.output_config.effort
        return self._with_reasoning(conversation, defaults, effort, thinks_unasked=False)

    def _tools(self) -> list[Tool]:
        tools = distinct(tool.tool() for tool in self.tools if isinstance(tool, CustomTool))
        # A hosted search is left out, so it could never bring the deferred tools in.
        if any(tool.type.startswith("tool_search") for tool in self.tools):
            return [replace(tool, deferred=False) for tool in tools]
        return tools

    def _tool_use(self, tools: list[Tool]) -> ToolUse:
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolUse(tools, "required", [choice.name], parallel=False)
        mode = "required" if choice.type == "any" else choice.type
        return ToolUse(tools, mode, None, not choice.disable_parallel_tool_use)


class CountParameters(_MessagesInput, Query):
    def answer(self, pipeline: Pipeline) -> dict[str, Any]:
        prompt = pipeline.chat_prompt(self._conversation(pipeline), any_length=True)
        return {"input_tokens": len(prompt.token_ids)}


class MessagesParameters(_MessagesInput, SamplingParameters):
    def prompts(self, pipeline: Pipeline) -> list[Prompt]:
        return [pipeline.chat_prompt(self._conversation(pipeline))]

    def options(self, pipeline: Pipeline) -> Options:
        return self._options(pipeline, may_be_empty=True)

    def reply(self, context: ReplyContext) -> Reply:
        return MessagesReply(context)

    def _all_formats(self) -> Iterator[Format]:
        yield from self.output_format.formats("output_format")
        yield from self.output_config.format.formats("output_config.format")
        yield from super()._all_formats()
