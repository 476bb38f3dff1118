"""Anthropic's messages."""

from ktrt.server.apis.messages.request import CountParameters, MessagesParameters

__all__ = ["CountParameters", "MessagesParameters"]
