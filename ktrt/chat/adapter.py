"""Fits a conversation to one template, so that nothing in it is silently left out.

Templates differ in ways that their text does not show, so each is asked, by rendering samples.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import count, groupby

from ktformats.errors import InputError
from ktrt.chat.attachments import ImagePart
from ktrt.chat.dialect import Dialect
from ktrt.chat.json_values import dump
from ktrt.chat.syntax import CallSyntax
from ktrt.chat.tools import NO_PARAMETERS, Tool
from ktrt.chat.turns import Message, RoleAdapter, joined, leading_system, sample_text

_QUESTION = {"role": "user", "content": "Question"}
_SAMPLE_ID = "123456789"  # Mistral's templates take no other length.
_SAMPLE_TOOL = Tool("sample_tool", "Sample", NO_PARAMETERS)
_SAMPLE_ARGUMENTS = {"sample_key": "sample_value"}


class TemplateAdapter:
    """`sample` renders messages, tools and perhaps a turn's opening. A refusal gives ""."""

    def __init__(
        self, dialect: Dialect, sample: Callable[[Sequence[Message], Sequence[Tool], bool], str]
    ) -> None:
        self._dialect = dialect
        self._sample = sample
        # Some templates treat roles otherwise when there are tools.
        self._roles = RoleAdapter(partial(self._sample_turns, ()))
        self._roles_with_tools = RoleAdapter(partial(self._sample_turns, [_SAMPLE_TOOL]))

    def fit(
        self, messages: Sequence[Message], tools: Sequence[Tool], opens_turn: bool
    ) -> list[Message]:
        fitted = list(messages)
        if tools:
            syntax = self._syntax("tools")
            if not self._declares_tools:
                leading = leading_system(fitted)
                declaration = {"role": "system", "content": _declaration(syntax, tools)}
                fitted[: len(leading)] = [joined([*leading, declaration])]
        if any(m.get("tool_calls") or m.get("role") == "tool" for m in fitted):
            if not self._shows_results:
                raise InputError(
                    "The model's chat template has no place for tool calls and their results. "
                    "Remove them, or serve with a --chat-template that has.",
                    "messages",
                )
            fitted = _in_order_of_calls(fitted, fill=self._counts_results)
            if self._dialect.call_id:
                fitted = _with_ids(fitted, self._dialect.call_id)
            if self._drops_text_beside_calls:
                fitted = [half for message in fitted for half in _text_then_calls(message)]
        fitted = (self._roles_with_tools if tools else self._roles).fit(fitted, opens_turn)
        return [self._shaped(_with_typed_parts(message)) for message in fitted]

    def _shaped(self, message: Message) -> Message:
        if message.get("role") == "tool":
            return {**message, "role": self._dialect.result_role}
        if not (calls := message.get("tool_calls")):
            return message
        syntax = self._dialect.syntax
        form = "text" if len(calls) > 1 and syntax and not syntax.parallel else self._call_form
        if form == "object":
            return message
        if form == "string":
            return {**message, "tool_calls": [_with_text_arguments(call) for call in calls]}
        written = self._syntax("messages").write([call["function"] for call in calls])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**rest, "content": (message.get("content") or "") + written}

    def _syntax(self, field: str) -> CallSyntax:
        if self._dialect.syntax is None:
            raise InputError(
                "The model's chat template has no known format for tool calls. "
                "Send no tools or calls, or serve with a --chat-template that has one.",
                field,
            )
        return self._dialect.syntax

    @cached_property
    def _declares_tools(self) -> bool:
        return _SAMPLE_TOOL.name in self._sample([_QUESTION], [_SAMPLE_TOOL], True)

    @cached_property
    def _call_form(self) -> str:
        """Whether arguments go in as an "object" or a "string", or the call as "text"."""
        if not self._dialect.inline_calls:
            for form, arguments in (
                ("object", _SAMPLE_ARGUMENTS),
                ("string", dump(_SAMPLE_ARGUMENTS)),
            ):
                prompt = self._sample_round(arguments)
                # The wrong form comes out as Python's repr, or as JSON twice over.
                garbled = "'sample_key'" in prompt or '\\"sample_key' in prompt
                if "sample_value" in prompt and not garbled:
                    return form
        return "text"

    @cached_property
    def _shows_results(self) -> bool:
        forms = _SAMPLE_ARGUMENTS, dump(_SAMPLE_ARGUMENTS)
        return any("sample_result" in self._sample_round(arguments) for arguments in forms)

    @cached_property
    def _drops_text_beside_calls(self) -> bool:
        prompt = self._sample_shaped([_QUESTION, _sample_calls(content="sample_beside")])
        return bool(prompt) and "sample_beside" not in prompt

    @cached_property
    def _counts_results(self) -> bool:
        """Whether the next turn opens only once every call has its result, as in DeepSeek-V3.2."""
        result = _sample_result("sample_result")
        rounds = ([_QUESTION, _sample_calls(count=count), result] for count in (1, 2))
        full, short = (self._sample_shaped(m).partition("sample_result")[2] for m in rounds)
        return full != short

    def _sample_round(self, arguments: object) -> str:
        result = {**_sample_result("sample_result"), "role": self._dialect.result_role}
        return self._sample([_QUESTION, _sample_calls(arguments), result], [_SAMPLE_TOOL], True)

    def _sample_turns(self, tools: Sequence[Tool], kinds: Sequence[str], opens_turn: bool) -> str:
        messages: list[Message] = []
        for place, kind in enumerate(kinds):
            text = sample_text(place)
            others = {"calls": _sample_calls({"sample_key": text}), "tool": _sample_result(text)}
            messages.append(others.get(kind, {"role": kind, "content": text}))
        return self._sample_shaped(messages, tools, opens_turn)

    def _sample_shaped(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), opens_turn: bool = True
    ) -> str:
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls and self._call_form == "text" and not self._dialect.syntax:
            return ""
        return self._sample(list(map(self._shaped, messages)), tools, opens_turn)


def _sample_calls(
    arguments: object = _SAMPLE_ARGUMENTS, content: str = "", count: int = 1
) -> Message:
    function = {"name": _SAMPLE_TOOL.name, "arguments": arguments}
    call = {"id": _SAMPLE_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call] * count}


def _sample_result(content: str) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": _SAMPLE_ID}


def shown_images(messages: Sequence[Message]) -> list[ImagePart]:
    """Lists the images in the order that the template meets them."""
    contents = (message["content"] for message in _in_order_of_calls(list(messages)))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if isinstance(part, ImagePart)]


def _with_typed_parts(message: Message) -> Message:
    if not isinstance(content := message.get("content"), list):
        return message
    parts = [
        {"type": "image"} if isinstance(part, ImagePart) else {"type": "text", "text": part}
        for part in content
    ]
    return {**message, "content": parts}


def _declaration(syntax: CallSyntax, tools: Sequence[Tool]) -> str:
    """Lists the tools for a template that shows calls but not tools, as DeepSeek's up to V3.1."""
    listed = "".join(
        f"\n### {tool.name}\nDescription: {tool.description}\n\n"
        f"Parameters: {dump(tool.parameters)}\n"
        for tool in tools
    )
    example = syntax.write([{"name": "tool_name", "arguments": {"parameter_name": "value"}}])
    return (
        f"## Tools\nYou have access to the following tools:\n{listed}\n"
        f"To call tools, use exactly this format, with arguments that fit the schema:\n{example}"
    )


def _text_then_calls(message: Message) -> list[Message]:
    if not (message.get("tool_calls") and (message.get("content") or "").strip()):
        return [message]
    text = {key: value for key, value in message.items() if key != "tool_calls"}
    return [text, {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}]


def _in_order_of_calls(messages: list[Message], fill: bool = False) -> list[Message]:
    """Most templates show no ids, so only its place says which call a result answers.

    With `fill`, a round that lacks some of its results gets empty ones.
    """
    ordered: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.get("role") == "tool"):
        group = list(run)
        if are_results and ordered:
            ids = [call.get("id") for call in ordered[-1].get("tool_calls") or ()]
            if fill and (lacking := len(ids) - len(group)) > 0:
                answered = {result.get("tool_call_id") for result in group}
                unanswered = sorted(ids, key=answered.__contains__)[:lacking]
                group += [{"role": "tool", "content": "", "tool_call_id": id} for id in unanswered]
            places = {id: place for place, id in enumerate(ids)}
            group.sort(key=lambda result: places.get(result.get("tool_call_id"), len(ids)))
        ordered += group
    return ordered


def _with_ids(messages: list[Message], form: str) -> list[Message]:
    counter = count()
    new_ids: dict[object, str] = {}
    renamed: list[Message] = []
    for message in messages:
        calls = []
        for call in message.get("tool_calls") or ():
            new_id = form.format(name=call["function"]["name"], count=next(counter))
            new_ids[call.get("id")] = new_id
            calls.append({**call, "id": new_id})
        if calls:
            message = {**message, "tool_calls": calls}
        elif message.get("role") == "tool" and message.get("tool_call_id") in new_ids:
            message = {**message, "tool_call_id": new_ids[message.get("tool_call_id")]}
        renamed.append(message)
    return renamed


def _with_text_arguments(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else dump(arguments)
    return {**call, "function": {**call["function"], "arguments": text}}
