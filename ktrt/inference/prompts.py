"""From a text or a conversation to a prompt's tokens."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ktformats.errors import InputError
from ktrt.chat import ChatTemplate, ControlTokens, Tokenizer, Tool
from ktrt.chat.adapter import shown_images
from ktrt.chat.attachments import readable
from ktrt.chat.errors import TooLongError
from ktrt.chat.escaping import Escaper
from ktrt.chat.image_files import ImageFile
from ktrt.chat.infill import Infill, infill_format
from ktrt.chat.turns import Message, joined, leading_system
from ktrt.engine.request import Image
from ktrt.inference.images import open_images, place_images
from ktrt.inference.lengths import encode_within, require_tokens
from ktrt.inference.options import Conversation, ToolUse
from ktrt.models.image_format import ImageFormat

_VERBOSITIES = {"low": "Keep your replies brief.", "high": "Make your replies thorough."}


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    text: str = ""  # As the template rendered `conversation`, with the marks of its escaper.
    conversation: Conversation | None = None
    images: Sequence[Image] = ()
    files: Sequence[ImageFile] = ()  # Of those images. Each needs a `check` before it is submitted.
    stop_tokens: frozenset[int] = frozenset()  # Beside the model's own.
    truncated: bool = False  # Whether some of an infill's other files were left out.


class PromptBuilder:
    """A prompt that is only counted or listed may have `any_length`, also beyond the `context`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        image_format: ImageFormat | None,
        context: int,
    ) -> None:
        self._image_format = image_format
        self._context = context
        self.tokenizer = tokenizer
        self.template = template
        image_token = image_format.token if image_format and template else None
        self._control_tokens = ControlTokens(tokenizer, template, image_token)

    def text_prompt(
        self, given: str | Sequence[int], add_special_tokens: bool = True, any_length: bool = False
    ) -> Prompt:
        if isinstance(given, str):
            context = None if any_length else self._context
            return Prompt(encode_within(self.tokenizer, given, add_special_tokens, context))
        return Prompt(given)

    def literal_prompt(self, text: str, add_special_tokens: bool) -> Prompt:
        """Tokenizes a text of any length, with no control token for what it spells."""
        escaped = self._control_tokens.escaper().value(text)
        return Prompt(self._encode(escaped, add_special_tokens, None))

    def infill_prompt(self, infill: Infill, field: str, room: int = 1) -> Prompt:
        """Drops the oldest of the other files while the prompt leaves fewer tokens than `room`."""
        form = infill_format(self.tokenizer, field)
        files, most = infill.files, self._context - min(room, self._context // 2)
        while True:
            text = form.render(replace(infill, files=files), self._control_tokens.escaper())
            try:
                token_ids = self._encode(text, True, self._context)
                if len(token_ids) <= most or not files:
                    return Prompt(
                        token_ids, stop_tokens=form.stop_tokens, truncated=files != infill.files
                    )
            except TooLongError:
                if not files:
                    raise
            files = files[(len(files) + 1) // 2 :]

    def chat_prompt(
        self, conversation: Conversation, add_special_tokens: bool = False, any_length: bool = False
    ) -> Prompt:
        """Control tokens come only from the template, and from the assistant's own turns."""
        if not any_length:  # A template takes seconds over a flood of messages.
            count = len(conversation.messages)
            require_tokens(count, self._context - 1, ", at one for each message")
        template, spec = self._chat_template(), self._image_format
        messages = readable(conversation.messages, has_vision=spec is not None)
        if advice := _VERBOSITIES.get(conversation.verbosity):
            leading = leading_system(messages)
            messages[: len(leading)] = [joined([*leading, {"role": "system", "content": advice}])]
        files = open_images(shown_images(messages))
        text = _render(template, messages, conversation, self._control_tokens.escaper())
        token_ids = self._encode(text, add_special_tokens, None if any_length else self._context)
        if spec is None or not files:
            return Prompt(token_ids, text, conversation)
        token_ids, images = place_images(spec, token_ids, files)
        return Prompt(token_ids, text, conversation, images, files)

    def _encode(self, escaped: str, add_special_tokens: bool, context: int | None) -> list[int]:
        tokenizer = self._control_tokens.tokenizer_for(escaped)
        return encode_within(tokenizer, escaped, add_special_tokens, context)

    def _chat_template(self) -> ChatTemplate:
        if self.template is None:
            raise InputError(
                "This model has no chat template. Send a text prompt instead of messages.",
                "messages",
            )
        return self.template


def _render(
    template: ChatTemplate,
    messages: Sequence[Message],
    conversation: Conversation,
    escaper: Escaper,
) -> str:
    offered = offered_tools(conversation.tool_use)
    # With no tool at all, a template would not say how to call one.
    tools = [tool for tool in offered if not tool.deferred] or offered
    if conversation.ending != "open":
        new_turn = conversation.ending == "turn"
        text = template.render(messages, tools, conversation.variables, new_turn, escaper)
        return template.dialect.without_reasoning(text) if conversation.skip_reasoning else text
    # A mark shows where the last message's text ends, whatever the template does to it.
    mark = uuid.uuid4().hex
    content = messages[-1]["content"]
    marked = {**messages[-1], "content": content + (mark if isinstance(content, str) else [mark])}
    closed = template.render(
        [*messages[:-1], marked], tools, conversation.variables, False, escaper
    )
    text, found, _ = closed.partition(mark)
    if not found:
        raise InputError("The chat template cannot continue this last message.", "messages")
    return text


def offered_tools(use: ToolUse) -> Sequence[Tool]:
    """A model that is shown tools would write calls even when none may be made."""
    return () if use.choice == "none" else use.tools
