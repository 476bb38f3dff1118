"""The OpenAI-compatible HTTP server."""

from ktrt.server.app import create_app
from ktrt.server.listener import listen, serve

__all__ = ["create_app", "listen", "serve"]
