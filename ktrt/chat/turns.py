"""Fits any order of roles to a template that skips, moves or rejects messages in odd places.

A message is fitted to those before it alone, so a longer conversation starts with the same prompt.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import takewhile
from typing import Any

Message = Mapping[str, Any]
# Renders messages of these kinds, each with `sample_text` of its place. A refusal gives "".
Renderer = Callable[[Sequence[str], bool], str]

# What a message can follow, and a sample conversation that ends so.
_PLACES = {
    "start": (),
    "system": ("system",),
    "user": ("user",),
    "assistant": ("user", "assistant"),
    "calls": ("user", "calls"),
    "result": ("user", "calls", "tool"),
    "late system": ("user", "assistant", "system"),
    "late tool": ("user", "tool"),
}
_USUAL = {
    *(("start", "user"), ("system", "user"), ("assistant", "user")),
    *(("user", "assistant"), ("result", "assistant"), ("user", "end"), ("result", "end")),
}
_LABELS = {"system": "System message:\n", "tool": "Tool result:\n"}
_EXCHANGE = ("user", "assistant", "user")


def sample_text(place: int) -> str:
    return f"sample_{place}_text"


def joined(messages: Sequence[Message]) -> Message:
    """Joins the contents of all the messages into a copy of the first."""
    if len(messages) == 1:
        return messages[0]
    contents = [message["content"] for message in messages if message.get("content")]
    if all(isinstance(content, str) for content in contents):
        return {**messages[0], "content": "\n\n".join(contents)}
    parts = [part for content in contents for part in ("\n\n", *_parts(content))]
    return {**messages[0], "content": parts[1:]}


def leading_system(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.get("role") == "system", messages))


class RoleAdapter:
    def __init__(self, sample: Renderer) -> None:
        self._sample = cache(sample)
        self._allows = cache(self._asked)

    def fit(self, messages: Sequence[Message], opens_turn: bool) -> list[Message]:
        leading = leading_system(messages)
        rest = list(messages[len(leading) :])
        if leading and not self._keeps(("system", *_EXCHANGE)):
            leading, rest = [], [{**joined(leading), "role": "user"}, *rest]
        elif len(leading) > 1 and not self._keeps(("system",) * min(len(leading), 3) + ("user",)):
            apart = int(self._keeps(("system", "system", "user")))  # Unsloth's take two at most.
            leading = [*leading[:apart], joined(leading[apart:])]

        fitted = _Conversation(leading, self._allows)
        for message in rest:
            fitted.add(message)
        # Qwen3.5 refuses a conversation with no question in it.
        last = fitted.place if fitted.has_question or self._allows("system", "end") else "system"
        if opens_turn and not self._allows(last, "end"):
            fitted.add({"role": "user", "content": ""})
        return list(map(joined, fitted.turns))

    def _asked(self, place: str, role: str) -> bool:
        """Whether a message of `role`, or the `end`, comes out properly at `place`."""
        if (place, role) in _USUAL or place not in _PLACES or not self._shows(_EXCHANGE):
            return True
        before = _PLACES[place]
        if role == "assistant":
            kinds = (*before, "assistant", "user")
            return self._shows(kinds) and self._opens_as_in(_EXCHANGE, 1, kinds, len(before))
        kinds = before if role == "end" else (*before, role)
        opening = self._opening(("user",), self._sample(("user",), True))
        if not (self._shows(kinds) and self._sample(kinds, True).endswith(opening)):
            return False
        if role == "system":
            longer = (*kinds, *_EXCHANGE)
            is_steady = self._before(kinds, 0) == self._before(before, 0)
            return is_steady and self._shows(longer) and self._shows(("system", *longer))
        if role == "tool" and before[-1:] != ("tool",):
            return self._opens_as_in(_PLACES["result"], 2, kinds, len(before))
        return True

    def _keeps(self, kinds: tuple[str, ...]) -> bool:
        """A template that fails even a plain exchange is left to speak for itself."""
        return self._shows(kinds) or not self._shows(_EXCHANGE)

    def _shows(self, kinds: tuple[str, ...]) -> bool:
        prompt = self._sample(kinds, True)
        found = [prompt.find(sample_text(place)) for place in range(len(kinds))]
        return -1 not in found and found == sorted(found)

    def _opens_as_in(
        self, usual: tuple[str, ...], usual_place: int, kinds: tuple[str, ...], place: int
    ) -> bool:
        """Whether the message at `place` has the header that it has in a `usual` conversation."""
        header = self._opening(usual[:usual_place], self._before(usual, usual_place))
        return self._before(kinds, place).rstrip().endswith(header.strip())

    def _before(self, kinds: tuple[str, ...], place: int) -> str:
        return self._sample(kinds, True).partition(sample_text(place))[0]

    def _opening(self, kinds: tuple[str, ...], prompt: str) -> str:
        """What `prompt` has after these messages. If that is nothing, what closes the last."""
        last = sample_text(len(kinds) - 1)
        closing, after = (text.partition(last)[2] for text in (self._sample(kinds, False), prompt))
        return after.removeprefix(closing) if after.removeprefix(closing).strip() else after


class _Conversation:
    """The conversation so far. Each of its `turns` is messages that are to be joined."""

    def __init__(self, leading: list[Message], allows: Callable[[str, str], bool]) -> None:
        self.turns = [[message] for message in leading]
        self.place = "system" if leading else "start"
        self.has_question = False
        self._allows = allows
        self._unanswered = 0

    def add(self, message: Message) -> None:
        role = message["role"]
        if role == "tool" and self._unanswered:
            self._append(message, "result", self._unanswered - 1)
        elif role in _LABELS:
            if self._allows(self.place, role):
                self._append(message, f"late {role}")
            elif message["content"] or role == "tool":
                self.add({"role": "user", "content": _labelled(role, message["content"])})
        elif role == "user":
            self._add_question(message)
        elif role == "assistant":
            if not self._allows(self.place, role):
                self._add_question({"role": "user", "content": ""})
            calls = len(message.get("tool_calls") or ())
            self._append(message, "calls" if calls else role, calls)
        else:  # Logged chats have roles of their own.
            self.has_question = True
            self._append(message, role)

    def _add_question(self, message: Message) -> None:
        self.has_question = True
        if not self._allows(self.place, "user"):
            if self.place == "user":
                self.turns[-1].append(message)
                return
            self._append({"role": "assistant", "content": ""}, "assistant")
        self._append(message, "user")

    def _append(self, message: Message, place: str, unanswered: int = 0) -> None:
        self.turns.append([message])
        self.place, self._unanswered = place, unanswered


def _labelled(role: str, content: str | list[Any]) -> str | list[Any]:
    return _LABELS[role] + content if isinstance(content, str) else [_LABELS[role], *content]


def _parts(content: str | list[Any]) -> list[Any]:
    return [content] if isinstance(content, str) else content
