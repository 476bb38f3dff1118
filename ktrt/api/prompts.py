"""From a text or a conversation to a prompt's tokens."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from ktformats.errors import InputError
from ktrt.api.images import open_images, place_images
from ktrt.api.lengths import encode_within
from ktrt.api.options import Conversation, ToolUse
from ktrt.chat import ChatTemplate, ControlTokens, Tokenizer, Tool, normalize_messages
from ktrt.chat.escaping import Escaper
from ktrt.chat.image_files import ImageFile
from ktrt.chat.replay import shown_images
from ktrt.chat.syntax import THINK_CLOSE
from ktrt.chat.turns import Message
from ktrt.engine.request import Image
from ktrt.models.image_format import ImageFormat


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    text: str = ""  # As the template rendered `conversation`, with the marks of its escaper.
    conversation: Conversation | None = None
    images: Sequence[Image] = ()
    files: Sequence[ImageFile] = ()  # Of those images. Each needs a `check` before it is submitted.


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
        if template:
            image_token = image_format.token if image_format else None
            self._control_tokens = ControlTokens(tokenizer, template, image_token)

    def text_prompt(
        self, given: str | Sequence[int], add_special_tokens: bool = True, any_length: bool = False
    ) -> Prompt:
        if isinstance(given, str):
            context = None if any_length else self._context
            return Prompt(encode_within(self.tokenizer, given, add_special_tokens, context))
        return Prompt(given)

    def chat_prompt(
        self, conversation: Conversation, add_special_tokens: bool = False, any_length: bool = False
    ) -> Prompt:
        """Control tokens come only from the template, and from the assistant's own turns."""
        template, wanted = self._chat_template(), self._image_format
        messages = normalize_messages(conversation.messages)
        files = open_images(wanted, shown_images(messages))
        text = _render(template, messages, conversation, self._control_tokens.escaper())
        tokenizer = self._control_tokens.tokenizer_for(text)
        context = None if any_length else self._context
        token_ids = encode_within(tokenizer, text, add_special_tokens, context)
        if wanted is None or not files:
            return Prompt(token_ids, text, conversation)
        token_ids, images = place_images(wanted, token_ids, files)
        return Prompt(token_ids, text, conversation, images, files)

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
    tools = offered_tools(conversation.tool_use)
    if conversation.ending != "open":
        new_turn = conversation.ending == "turn"
        text = template.render(messages, tools, conversation.variables, new_turn, escaper)
        if conversation.skip_reasoning and template.dialect.reasoning_after(text) == "open":
            text += f"\n{THINK_CLOSE}\n\n"
        return text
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
