"""Each family's format for reasoning and tool calls, recognized from its chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from ktrt.chat.reply_parser import ReplyParser
from ktrt.chat.syntax import THINK_CLOSE, THINK_OPEN, CallSyntax, Tags
from ktrt.chat.tools import Tool

_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]|｜DSML｜")


@dataclass(frozen=True)
class Dialect:
    name: str
    syntax: CallSyntax | None = None
    reasons: bool = False
    # How earlier calls go back into the template:
    inline_calls: bool = False  # As the message's text, since the template would garble them.
    result_role: str = "tool"
    call_id: str = ""  # The form of id that the model expects, from `name` and `count`.

    @cached_property
    def markers(self) -> frozenset[str]:
        """What the parser must see, even where the tokenizer holds it as a special token."""
        markup = THINK_OPEN + THINK_CLOSE if self.reasons else ""
        if self.syntax:
            example = {"name": "name", "arguments": {"key": "value"}}
            markup += self.syntax.write([example]) + self.syntax.other_trigger
        # DSML's token is a part of each of its tags.
        return frozenset(_MARKER.findall(markup) + _MARKER.findall(markup.replace("<", "")))

    def reasoning_after(self, prompt: str) -> Literal["open", "possible", "closed"]:
        end = prompt[-64:].rstrip()
        if not self.reasons or end.endswith(THINK_CLOSE):
            return "closed"
        return "open" if end.endswith(THINK_OPEN) else "possible"

    def parser(
        self, prompt: str, tools: Sequence[Tool] = (), parse_calls: bool = True
    ) -> ReplyParser:
        """A parser for one reply to `prompt`."""
        syntax = self.syntax if parse_calls else None
        return ReplyParser(self.reasoning_after(prompt), syntax, tools)


_HERMES = CallSyntax(
    call_open="<tool_call>\n",
    arguments_key="arguments",
    call_close="\n</tool_call>",
    separator="\n",
)
_QWEN3_CODER = CallSyntax(
    call_open="<tool_call>\n<function=",
    name_close=">\n",
    tags=Tags("<parameter=", ">", "</parameter>", padding="\n"),
    call_close="</function>\n</tool_call>",
    separator="\n",
    ends_reasoning=True,
)
_DEEPSEEK_V31 = CallSyntax(
    section_open="<｜tool▁calls▁begin｜>",
    call_open="<｜tool▁call▁begin｜>",
    name_close="<｜tool▁sep｜>",
    call_close="<｜tool▁call▁end｜>",
    section_close="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    call_open="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    name_close="\n```json\n",
    call_close="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
_DEEPSEEK_V32 = CallSyntax(
    section_open="<｜DSML｜function_calls>\n",
    call_open='<｜DSML｜invoke name="',
    name_close='">\n',
    tags=Tags(
        '<｜DSML｜parameter name="',
        '" string="true">',
        "</｜DSML｜parameter>",
        json_key_close='" string="false">',
    ),
    call_close="</｜DSML｜invoke>\n",
    section_close="</｜DSML｜function_calls>",
)
_KIMI_K2 = CallSyntax(
    section_open="<|tool_calls_section_begin|>",
    call_open="<|tool_call_begin|>",
    numbered_prefix="functions.",
    name_close="<|tool_call_argument_begin|>",
    call_close="<|tool_call_end|>",
    section_close="<|tool_calls_section_end|>",
    ends_reasoning=True,
)
_MINIMAX_M2 = CallSyntax(
    section_open="<minimax:tool_call>\n",
    call_open='<invoke name="',
    name_close='">\n',
    tags=Tags('<parameter name="', '">', "</parameter>"),
    call_close="</invoke>\n",
    section_close="</minimax:tool_call>",
)
_GLM_45 = CallSyntax(
    call_open="<tool_call>",
    name_close="\n",
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
    call_close="</tool_call>",
    separator="\n",
)
_GLM_47 = CallSyntax(
    call_open="<tool_call>",
    tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>", after=""),
    call_close="</tool_call>",
)
_GRANITE = CallSyntax(
    section_open="<|tool_call|>[",
    arguments_key="arguments",
    separator=", ",
    section_close="]",
    other_trigger="<tool_call>",
    bare_start="[",
)
_MISTRAL = replace(_GRANITE, section_open="[TOOL_CALLS][", other_trigger="", bare_start="")
_LLAMA_3 = CallSyntax(arguments_key="parameters", separator="; ", bare_start="{", parallel=False)

# The first whose signs are all in the template's text is chosen.
_SIGNS: list[tuple[tuple[str, ...], Dialect]] = [
    (("｜DSML｜", "function_calls"), Dialect("deepseek-v3.2", _DEEPSEEK_V32)),
    (("<｜tool▁sep｜>", "```json", "is_last_user"), Dialect("deepseek-v3", _DEEPSEEK_V3)),
    # Before V3-0324, the template drops calls beside text, and opens only the first round of them.
    (("<｜tool▁sep｜>", "```json"), Dialect("deepseek-v3", _DEEPSEEK_V3, inline_calls=True)),
    (("<｜tool▁sep｜>",), Dialect("deepseek-v3.1", _DEEPSEEK_V31)),
    (
        ("<|tool_calls_section_begin|>",),
        Dialect("kimi-k2", _KIMI_K2, call_id="functions.{name}:{count}"),
    ),
    (("<minimax:tool_call>",), Dialect("minimax-m2", _MINIMAX_M2)),
    (("<tool_call>", "</arg_key><arg_value>"), Dialect("glm-4.7", _GLM_47)),
    (("<tool_call>", "<arg_key>"), Dialect("glm-4.5", _GLM_45)),
    (("<tool_call>", "<function=", "<parameter="), Dialect("qwen3-coder", _QWEN3_CODER)),
    (("<tool_call>", "<invoke"), Dialect("plain")),  # MiniMax-M3 has only Hermes's outer tags.
    (("<tool_call>", "</tool_call>"), Dialect("hermes", _HERMES)),
    (("<|tool_call|>", "set available_tools"), Dialect("granite-3.3", _GRANITE)),
    (
        ("<|tool_call|>", "<|start_of_role|>"),
        Dialect("granite-3", _GRANITE, result_role="tool_response"),
    ),
    (("[TOOL_CALLS]", '"call_id"'), Dialect("mistral", _MISTRAL, call_id="{count:09d}")),
    (("<|start_header_id|>ipython", '"parameters": '), Dialect("llama-3", _LLAMA_3)),
]


def dialect_of(template: str) -> Dialect:
    matches = (dialect for signs, dialect in _SIGNS if all(sign in template for sign in signs))
    reasons = THINK_OPEN in template or THINK_CLOSE in template
    return replace(next(matches, Dialect("plain")), reasons=reasons)
