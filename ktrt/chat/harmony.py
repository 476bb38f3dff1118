"""gpt-oss's dialect, Harmony.

Its template keeps only a message's first call, refuses text and reasoning together beside one, and
drops that text later. So the template writes the system and developer messages, and the turns are
written here: as the template does where it can, and otherwise as the format's guide has them.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ktformats.errors import InputError
from ktrt.chat.dialect import Declaration, Dialect, Fill, ReasoningState
from ktrt.chat.harmony_grammar import harmony_frame, harmony_grammar
from ktrt.chat.harmony_replies import (
    ANALYSIS,
    ASSISTANT,
    CALL,
    CHANNEL,
    END,
    FINAL,
    FUNCTIONS,
    MARKERS,
    MESSAGE,
    PREAMBLE,
    RETURN,
    START,
    HarmonyParser,
)
from ktrt.chat.json_values import dump
from ktrt.chat.reply_parser import ReplyParser
from ktrt.chat.schemas import Schema
from ktrt.chat.syntax import CallSyntax, ReasoningTags
from ktrt.chat.tokenizer import Tokenizer
from ktrt.chat.tools import Tool
from ktrt.chat.turns import Message

_CALLS = CallSyntax(call_open=f" to={FUNCTIONS}", name_close=f"{CHANNEL}commentary json{MESSAGE}")
_NO_REASONING = ANALYSIS + END + ASSISTANT
_INSTRUCTING = ("system", "developer")


class _Harmony(Dialect):
    @property
    def cut_short(self) -> tuple[str, str]:
        return END + ASSISTANT + CHANNEL, "analysis"

    def stop_tokens(self, tokenizer: Tokenizer, listed: frozenset[int]) -> frozenset[int]:
        """Some files list the end of a message, which would stop a reply after its reasoning."""
        return super().stop_tokens(tokenizer, listed) - {tokenizer.token_id(END)}

    def prompt(
        self,
        fill: Fill,
        messages: Sequence[Message],
        tools: Sequence[Declaration],
        opens_turn: bool,
    ) -> str:
        count = next((at for at, m in enumerate(messages) if m["role"] not in _INSTRUCTING), None)
        leading = messages[:count]
        head = fill(leading or [{"role": "system", "content": ""}], [*map(_complete, tools)], False)
        return head + "".join(_turns(messages[len(leading) :], opens_turn))

    def reasoning_after(self, prompt: str) -> ReasoningState:
        return "closed" if prompt.endswith(_NO_REASONING) else "possible"

    def without_reasoning(self, prompt: str) -> str:
        return prompt + _NO_REASONING if prompt.endswith(ASSISTANT) else prompt

    def parser(
        self, prompt: str, tools: Sequence[Tool] = (), parse_calls: bool = True
    ) -> ReplyParser:
        header, in_body, _ = prompt.rpartition(START)[2].partition(MESSAGE)
        is_begun = in_body and not prompt.endswith((END, CALL, RETURN))
        return HarmonyParser(header if is_begun else None, _CALLS if parse_calls else None, tools)

    def grammar(
        self, prompt: str, schema: Schema | None, tools: Sequence[Tool], forced: bool, single: bool
    ) -> str:
        return harmony_grammar(self.reasoning_after(prompt) != "closed", schema, tools, forced)

    def frames(self, prompt: str, answer: str) -> list[str]:
        return [harmony_frame(self.reasoning_after(prompt) != "closed", answer)]


HARMONY = _Harmony(
    "harmony",
    _CALLS,
    tags=ReasoningTags(ANALYSIS, END),
    other_markers=MARKERS,
    stops=(CALL, RETURN),
    answer_start=FINAL,
    chat_only=True,
    efforts=("low", "medium", "high"),
)


def _turns(messages: Sequence[Message], opens_turn: bool) -> Iterator[str]:
    """Reasoning is kept until an answer follows it."""
    answers = [m["role"] == "assistant" and not m.get("tool_calls") for m in messages]
    last_answer = max((at for at, is_answer in enumerate(answers) if is_answer), default=-1)
    unanswered: list[Message] = []
    for at, message in enumerate(messages):
        role, text = message["role"], message.get("content") or ""
        if role == "assistant":
            is_last = answers[at] and at == len(messages) - 1 and not opens_turn
            thought = message.get("reasoning_content") or message.get("thinking")
            if thought and (at > last_answer or is_last):
                yield ASSISTANT + ANALYSIS + thought + END
            unanswered = list(message.get("tool_calls") or ())
            if not unanswered:
                yield ASSISTANT + FINAL + text + (RETURN if is_last else END)
            elif text.strip():
                yield ASSISTANT + PREAMBLE + text + END
            for call in unanswered:
                head = "".join(_CALLS.head(call["function"]["name"]))
                yield ASSISTANT + head + dump(call["function"]["arguments"]) + CALL
        elif role == "tool" and unanswered:
            ids = [call.get("id") for call in unanswered]
            own = message.get("tool_call_id")
            name = unanswered.pop(ids.index(own) if own in ids else 0)["function"]["name"]
            yield f"{START}{FUNCTIONS}{name} to=assistant{PREAMBLE}{dump(text)}{END}"
        elif role in _INSTRUCTING:
            yield f"{START}developer{MESSAGE}# Instructions\n\n{text}{END}"
        elif role == "user":
            yield f"{START}user{MESSAGE}{text}{END}"
        else:
            raise InputError(f"Harmony has no place here for the role {role!r:.40}.", "messages")
    if opens_turn:
        yield ASSISTANT


def _complete(tool: Declaration) -> Declaration:
    """The template fails on a tool with no description, and on some defaults that are not text."""
    function = {"description": "", **tool["function"]}
    if isinstance(listed := function["parameters"].get("properties"), Mapping):
        properties = {key: _with_text_default(schema) for key, schema in listed.items()}
        function["parameters"] = {**function["parameters"], "properties": properties}
    return {**tool, "function": function}


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return {**schema, "default": dump(schema["default"])}
    return schema
