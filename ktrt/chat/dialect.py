"""A family's format for reasoning and tool calls: what goes into a prompt, and what comes back."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from ktrt.chat.lark import after_reasoning, reply_grammar
from ktrt.chat.reply_parser import ReplyParser
from ktrt.chat.schemas import Schema
from ktrt.chat.syntax import CallSyntax, ReasoningTags
from ktrt.chat.tokenizer import Tokenizer
from ktrt.chat.tools import Tool
from ktrt.chat.turns import Message

Declaration = dict[str, Any]
# Runs the template on messages and tools, and perhaps has it open the assistant's turn.
Fill = Callable[[Sequence[Message], Sequence[Declaration], bool], str]
ReasoningState = Literal["open", "possible", "closed"]

_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]|｜DSML｜")


@dataclass(frozen=True)
class Dialect:
    name: str
    syntax: CallSyntax | None = None
    reasons: bool = False
    tags: ReasoningTags = field(default_factory=ReasoningTags)
    other_markers: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()  # These end a reply, whether or not the model's settings list them.
    answer_start: str = ""  # What the model writes before an answer's text.
    chat_only: bool = False  # Its models predict text well only as their own reply.
    mode_variable: str = ""  # The template's switch, where it is "enabled" or "disabled".
    efforts: tuple[str, ...] = ()  # The model's levels, where its template would pass on any.
    # How earlier calls go back into the template:
    inline_calls: bool = False  # As the message's text, since the template would garble them.
    result_role: str = "tool"
    call_id: str = ""  # The form of id that the model expects, from `name` and `count`.

    @cached_property
    def reasoning_markers(self) -> frozenset[str]:
        return frozenset(_MARKER.findall(self.tags.open + self.tags.close) if self.reasons else ())

    @cached_property
    def markers(self) -> frozenset[str]:
        """What the parser must see, even where the tokenizer holds it as a special token."""
        markup = ""
        if self.syntax:
            example = {"name": "name", "arguments": {"a key": "value"}}  # No tag is made of it.
            markup = self.syntax.write([example]) + self.syntax.other_trigger
        for marker in self.other_markers:
            markup = markup.replace(marker, "")
        # DSML's token is a part of each of its tags.
        found = _MARKER.findall(markup) + _MARKER.findall(markup.replace("<", ""))
        return self.reasoning_markers.union(found, self.other_markers)

    @property
    def cut_short(self) -> tuple[str, str]:
        """What ends reasoning that is over its budget, and what must not come next."""
        return self.tags.close, ""

    def stop_tokens(self, tokenizer: Tokenizer, listed: frozenset[int]) -> frozenset[int]:
        own = (tokenizer.token_id(stop) for stop in self.stops)
        return listed.union(token for token in own if token is not None)

    def prompt(
        self,
        fill: Fill,
        messages: Sequence[Message],
        tools: Sequence[Declaration],
        opens_turn: bool,
    ) -> str:
        return fill(messages, tools, opens_turn)

    def reasoning_after(self, prompt: str) -> ReasoningState:
        end = prompt[-64:].rstrip()
        if not self.reasons or end.endswith(self.tags.close):
            return "closed"
        return "open" if end.endswith(self.tags.open) else "possible"

    def without_reasoning(self, prompt: str) -> str:
        """Ends the reasoning that a template with no switch has opened."""
        return prompt + self.tags.skip if self.reasoning_after(prompt) == "open" else prompt

    def parser(
        self, prompt: str, tools: Sequence[Tool] = (), parse_calls: bool = True
    ) -> ReplyParser:
        """A parser for one reply to `prompt`."""
        syntax = self.syntax if parse_calls else None
        return ReplyParser(self.reasoning_after(prompt), self.tags, syntax, tools)

    def grammar(
        self, prompt: str, schema: Schema | None, tools: Sequence[Tool], forced: bool, single: bool
    ) -> str:
        reasoning = self.reasoning_after(prompt)
        return reply_grammar(reasoning, self.tags, self.syntax, schema, tools, forced, single)

    def frames(self, prompt: str, answer: str) -> list[str]:
        """Grammars around the rule `answer`. Of two, the first is for a reply that reasons."""
        return after_reasoning(self.reasoning_after(prompt), self.tags, answer)
