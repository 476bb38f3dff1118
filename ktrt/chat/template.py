"""A model's chat template: a conversation in, a prompt out."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ktformats.errors import InputError
from ktrt.chat.adapter import TemplateAdapter
from ktrt.chat.dialect import Declaration
from ktrt.chat.dialects import dialect_of
from ktrt.chat.efforts import EFFORT, Efforts
from ktrt.chat.errors import QuotingError
from ktrt.chat.escaping import MARK, Escaper, TokenMarker, unescaped
from ktrt.chat.json_values import require_json
from ktrt.chat.sandbox import SandboxedTemplate
from ktrt.chat.tools import Tool
from ktrt.chat.turns import Message
from ktrt.chat.typescript import typescript_declarations
from ktrt.confined.pool import ConfinedError, LimitError

_VARIABLES_FIELD = "chat_template_kwargs"
_REQUEST_VARIABLES = ("messages", "tools", "add_generation_prompt")
THINKING_SWITCHES = ("thinking", "enable_thinking")
_TYPESCRIPT = "tools_ts_str"
_NOTHING = TokenMarker(())


class ChatTemplate:
    """Turns messages into the prompt for the assistant's next turn."""

    def __init__(
        self, source: str, special_tokens: dict[str, str], date: str | None = None
    ) -> None:
        """An ISO `date` stands for today's."""
        self.source = source
        self._template = SandboxedTemplate(source, date)
        self.special_tokens = special_tokens
        self._reserved = {*_REQUEST_VARIABLES, *special_tokens, *self._template.global_names}
        self.dialect = dialect_of(source)
        self._adapter = TemplateAdapter(self.dialect, self._sample)
        self._efforts = Efforts(source, self._sample_effort, self.dialect.efforts)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        escaper: Escaper | None = None,
    ) -> str:
        """`messages` are as `normalize_messages` gives them. `variables` are the client's own.

        The `escaper` leaves its marks in the prompt, which then needs the tokenizer for them.
        """
        escaper = escaper or Escaper(_NOTHING, _NOTHING)
        given = self._in_own_terms(self.checked(variables))
        if tools and _TYPESCRIPT in self.source and (declared := typescript_declarations(tools)):
            given.setdefault(_TYPESCRIPT, declared)
        given = {name: escaper.value(value) for name, value in given.items()}
        escaped_tools = [Tool(*escaper.value(list(vars(tool).values()))) for tool in tools]
        try:
            escaped = list(map(escaper.message, messages))
            fitted = self._adapter.fit(escaped, escaped_tools, add_generation_prompt)
        except (AttributeError, KeyError, TypeError) as error:  # Logged chats are not normalized.
            raise QuotingError("A message is malformed", repr(error), "messages") from error
        prompt = self._run(fitted, escaped_tools, add_generation_prompt, **given)
        plain = unescaped(prompt) if tools else ""
        for tool in tools:
            if tool.name not in plain and json.dumps(tool.name) not in plain:
                raise InputError(
                    f"The model's chat template leaves the tool {tool.name} out of this prompt.",
                    "tools",
                )
        return prompt.removeprefix(MARK)  # It would hide the text's start from SentencePiece.

    def _in_own_terms(self, given: dict[str, Any]) -> dict[str, Any]:
        """Gives the switch and the level of reasoning as this template takes them."""
        switch, effort = given.get("enable_thinking"), given.get(EFFORT)
        if switch is not None and self.dialect.mode_variable:
            given.setdefault(self.dialect.mode_variable, "enabled" if switch else "disabled")
        if isinstance(effort, str):
            given[EFFORT] = self._efforts.nearest(effort)
        elif effort is None and switch is False and (lowest := self._efforts.lowest):
            given[EFFORT] = lowest  # Some templates have no switch.
        return given

    def _sample_effort(self, effort: str) -> str:
        variables = {EFFORT: effort, **dict.fromkeys(THINKING_SWITCHES, True)}
        return self._sample([{"role": "user", "content": "Question"}], (), True, **variables)

    def _sample(
        self, messages: Sequence[Message], tools: Sequence[Tool], opens_turn: bool, /, **others: Any
    ) -> str:
        try:
            return self._run(messages, tools, opens_turn, **others)
        except InputError as error:
            if isinstance(error.__cause__, LimitError):  # Not an answer that should be remembered.
                raise
            return ""

    def _run(
        self, messages: Sequence[Message], tools: Sequence[Tool], opens_turn: bool, /, **others: Any
    ) -> str:
        declared = [tool.declaration() for tool in tools]
        try:
            return self.dialect.prompt(partial(self._fill, others), messages, declared, opens_turn)
        except (AttributeError, KeyError, TypeError) as error:
            raise QuotingError("A message is malformed", repr(error), "messages") from error

    def _fill(
        self,
        others: dict[str, Any],
        messages: Sequence[Message],
        declared: Sequence[Declaration],
        opens_turn: bool,
    ) -> str:
        variables = {
            **self.special_tokens,
            "messages": messages,
            "tools": declared or None,
            "documents": None,
            "add_generation_prompt": opens_turn,
        }
        try:
            return self._template.render(variables | others)
        except ConfinedError as error:
            summary = "The model's chat template rejected the messages"
            raise QuotingError(summary, unescaped(str(error)), "messages") from error

    def checked(self, variables: object) -> dict[str, Any]:
        """A client's variables, with both names of the switch for reasoning."""
        field = _VARIABLES_FIELD
        if variables is None:
            return {}
        if not isinstance(variables, Mapping) or not all(isinstance(k, str) for k in variables):
            raise InputError(f"{field} must be an object.", field)
        given = {name: value for name, value in variables.items() if value is not None}
        require_json(given, field)
        if reserved := sorted(self._reserved.intersection(given)):
            raise InputError(f"{field} cannot set {', '.join(reserved)}.", field)
        switches = [given[name] for name in THINKING_SWITCHES if name in given]
        if not all(isinstance(switch, bool) and switch == switches[0] for switch in switches):
            raise InputError(
                f"In {field}, thinking and enable_thinking are one switch: true or false.", field
            )
        return given | dict.fromkeys(THINKING_SWITCHES, switches[0]) if switches else given
