"""The HTTP server: OpenAI's and Anthropic's APIs, and a chat page."""

from ktrt.server.access import Access
from ktrt.server.app import create_app
from ktrt.server.listener import listen, serve
from ktrt.server.log import log_to_stderr

__all__ = ["Access", "create_app", "listen", "log_to_stderr", "serve"]
