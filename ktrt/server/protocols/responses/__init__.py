"""OpenAI's responses, with no state: each request carries its whole conversation."""

from ktrt.server.protocols.responses.request import ResponsesParameters

__all__ = ["ResponsesParameters"]
