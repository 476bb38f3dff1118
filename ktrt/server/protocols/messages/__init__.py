"""Anthropic's messages."""

from ktrt.server.protocols.messages.request import CountParameters, MessagesParameters

__all__ = ["CountParameters", "MessagesParameters"]
