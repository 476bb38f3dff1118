"""A reply in Harmony: a run of messages, whose headers give their channels and recipients."""

import re
from collections.abc import Sequence

from ktrt.chat.parts import Content, Reasoning
from ktrt.chat.reply_parser import ReplyParser
from ktrt.chat.scanner import Step
from ktrt.chat.syntax import CallSyntax, ReasoningTags
from ktrt.chat.tools import Tool, is_tool_name

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = START, CHANNEL, CONSTRAIN, MESSAGE, END
ASSISTANT = f"{START}assistant"
ANALYSIS, PREAMBLE, FINAL = (
    f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final")
)
FUNCTIONS = "functions."

_ENDS = END, CALL, RETURN
_RECIPIENT = re.compile(r"\bto=([^\s<{]+)")
_CHANNEL_NAME = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_HEADER = re.compile(r"(?:\s*+(?:<\|\w+\|>\s*(?:analysis|commentary|final)?|to=[^\s<{]*|json\b))+")
_WORD = re.compile(r"[^\s<]*")


class HarmonyParser(ReplyParser):
    """`header` is that of the message which the prompt ends in, if it ends in one."""

    def __init__(
        self, header: str | None, syntax: CallSyntax | None, tools: Sequence[Tool]
    ) -> None:
        super().__init__("possible", ReasoningTags(), syntax, tools)
        self._first_header = header
        self._names = None if syntax is None else {tool.name for tool in tools}

    def _reply(self, reasoning: str) -> Step[None]:
        scanner = self._scanner
        if self._first_header is not None:
            yield from self._body(self._first_header, is_begun=True)
        while not (yield from scanner.is_over()):
            scanner.taken()
            if (yield from scanner.accept(START)):
                yield from scanner.span(_WORD)
            yield from scanner.spaces()
            if (yield from scanner.peek(CHANNEL, CONSTRAIN, MESSAGE, "to=")):
                header: list[str] = []
                yield from scanner.until((MESSAGE, START, *_ENDS), header.append)
                if (yield from scanner.accept(MESSAGE)):
                    yield from self._body("".join(header))
                else:
                    yield from self._without_body("".join(header))
            else:
                yield from self._body("")
        if self._kind is Content and not self._after_markup:
            self._show("")

    def _body(self, header: str, is_begun: bool = False) -> Step[None]:
        # Small models may write a stray channel first.
        channel = ["final", *_CHANNEL_NAME.findall(header)][-1]
        recipient = ["assistant", *_RECIPIENT.findall(header)][-1]
        is_private = channel == "analysis" or (recipient != "assistant" and channel != "final")
        name = self._called(recipient)
        if is_begun:
            self._kind = Reasoning if is_private else Content
        else:
            self._switch(Reasoning if is_private and not name else Content)
        if name:
            self._text((yield from self._calls.addressed(name)))
        # A message that lacks its end still stops where another starts.
        yield from self._scanner.until((START, CHANNEL, *_ENDS), self._text)
        yield from self._scanner.accept(*_ENDS)

    def _without_body(self, header: str) -> Step[None]:
        """A model that forgets `MESSAGE` has its text in the header. One cut off there has none."""
        scanner = self._scanner
        is_whole = (yield from scanner.peek(START, *_ENDS)) or scanner.stopped
        if is_whole and (at := _HEADER.match(header)):
            scanner.unread(header[at.end() :])
            yield from self._body(at[0])

    def _called(self, recipient: str) -> str:
        """The tool that a message calls, if any. Models also address tools that were built into
        them, such as `python`, and that is a part of their reasoning."""
        name = recipient.removeprefix(FUNCTIONS)
        if self._names is None or recipient == "assistant" or not is_tool_name(name):
            return ""
        return name if name != recipient or name in self._names else ""
