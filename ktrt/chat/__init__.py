"""Text on both sides of the engine: messages and templates in, whole characters out."""

from ktrt.chat.template import ChatTemplate
from ktrt.chat.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Tokenizer"]
