"""Text on both sides of the engine: messages and templates in, reasoning, text and calls out."""

from ktrt.chat.attachments import ImagePart
from ktrt.chat.boundaries import message_boundaries
from ktrt.chat.control_tokens import ControlTokens
from ktrt.chat.detokenizer import Detokenizer
from ktrt.chat.dialect import Dialect
from ktrt.chat.parts import CallArguments, CallStart, Content, Part, Reasoning
from ktrt.chat.reply_parser import ReplyParser
from ktrt.chat.template import ChatTemplate
from ktrt.chat.tokenizer import Tokenizer
from ktrt.chat.tools import Tool

__all__ = [
    "CallArguments",
    "CallStart",
    "ChatTemplate",
    "Content",
    "ControlTokens",
    "Detokenizer",
    "Dialect",
    "ImagePart",
    "Part",
    "Reasoning",
    "ReplyParser",
    "Tokenizer",
    "Tool",
    "message_boundaries",
]
