"""Text for calibration and parity, as sequences of tokens."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ktconvert.sources import Source
from ktconvert.texts.replies import REQUEST, reply_prompt
from ktformats.errors import InputError
from ktformats.files import read_text
from ktrt.chat import ControlTokens
from ktrt.chat.tokenizer import require_unicode
from ktrt.chat.turns import Message

CALIBRATION = Path(__file__).with_name("calibration.jsonl")
PARITY = Path(__file__).with_name("parity.jsonl")

SEQUENCE_TOKENS = 512
_MAX_CHARACTERS_PER_TOKEN = 32
_TOKENS_PER_OPENING = 64
_MAX_PROMPT_SHARE = 0.75  # Of a sequence.
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


class _Document(NamedTuple):
    text: str
    templated: bool = False
    messages: Sequence[Message] = ()


class Passage(NamedTuple):
    tokens: list[int]
    scored: (
        int  # So many of its last tokens. A prompt is not, since no model is trained to write it.
    )

    def targets(self, dropped: int = 0) -> list[int]:
        """Gives the token that each one predicts, or -1 where that is not scored.

        An MTP layer's sequence has `dropped` its first token.
        """
        length = len(self.tokens) - dropped
        count = min(self.scored, length - 1)
        return [*[-1] * (length - 1 - count), *self.tokens[len(self.tokens) - count :], -1]


def is_chat_only(source: Source) -> bool:
    return bool(source.text.template and source.text.template.dialect.chat_only)


def load_sequences(path: Path, source: Source, max_tokens: int) -> list[list[int]]:
    return [passage.tokens for passage in load_passages(path, source, max_tokens)]


def load_passages(
    path: Path, source: Source, max_tokens: int, as_replies: bool | None = None
) -> list[Passage]:
    """Cuts the first `max_tokens` of a text or JSONL file into sequences.

    `as_replies` puts a prompt before each, which is the default for a chat-only model.
    """
    model, tokenizer = source.model, source.text.tokenizer
    length = min(SEQUENCE_TOKENS, model.context)
    passages: list[Passage] = []
    room = max_tokens
    template = source.text.template
    control = ControlTokens(tokenizer, template) if template else None
    as_replies = is_chat_only(source) if as_replies is None else as_replies

    def known(ids: list[int]) -> list[int]:
        """A tokenizer may know tokens that the model has no row for."""
        return [token for token in ids if token < model.vocab_size]

    def prompt_for(messages: Sequence[Message]) -> list[int]:
        ids = as_replies and template and control and reply_prompt(template, control, messages)
        return known(ids) if ids and len(ids) <= _MAX_PROMPT_SHARE * length else []

    request = prompt_for(REQUEST)
    for text, templated, messages in _documents(path, source, control):
        prompt = [] if templated else request
        if request and (answer := _answer(messages)) and (own := prompt_for(messages[:-1])):
            prompt, text, templated = own, answer, False
        encoder = control.tokenizer_for(text) if control and templated else tokenizer
        ids = encoder.encode(text[: room * _MAX_CHARACTERS_PER_TOKEN], not (templated or prompt))
        ids, step = known(ids), length - len(prompt)
        for start in range(0, len(ids), step):
            if len(tokens := (prompt + ids[start : start + step])[:room]) > 1:
                passages.append(Passage(tokens, max(0, len(tokens) - max(1, len(prompt)))))
            room -= len(tokens)
        if not room:
            break
    if not passages:
        raise InputError(f"{path} holds no text to use. Give plain text, or JSONL chats.")
    return passages


def _answer(messages: Sequence[Message]) -> str:
    """The text of a chat's last message, if that is an answer and nothing else."""
    is_answer = len(messages) > 1 and messages[-1]["role"] == "assistant"
    others = ("tool_calls", "reasoning_content", "thinking")
    return messages[-1]["content"] if is_answer and not any(map(messages[-1].get, others)) else ""


def openings(sequences: Sequence[Sequence[int]]) -> list[list[int]]:
    """Pairs of neighbouring tokens from the text, each with another first token.

    With no BOS, whichever token comes first becomes the attention sink. A few weights build it and
    take it down, and a text of long sequences hardly shows them at work.
    """
    follower = dict(pair for sequence in sequences for pair in itertools.pairwise(sequence))
    firsts = sorted(follower)
    count = min(len(firsts), sum(map(len, sequences)) // _TOKENS_PER_OPENING)
    spread = (firsts[at * len(firsts) // count] for at in range(count))
    return [[first, follower[first]] for first in spread]


def documents(path: Path, source: Source) -> Iterator[tuple[str, bool]]:
    """Yields each text, and whether a chat template has already given it its special tokens."""
    return ((text, templated) for text, templated, _ in _documents(path, source, None))


def _documents(path: Path, source: Source, control: ControlTokens | None) -> Iterator[_Document]:
    """With `control`, chats are escaped as the server would escape them."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give plain text, or JSONL chats.")
    content = read_text(path).replace("\r", "\n")
    # Not splitlines(): JSON strings may hold U+2028 and its kin.
    lines = [(n, line) for n, line in enumerate(content.split("\n"), 1) if line.strip()]
    whole = _parsed(content)
    listed = whole if isinstance(whole, list) else [whole]
    is_array = listed and _is_record(listed[0])
    is_lines = path.suffix.lower() in _JSON_SUFFIXES or (lines and _is_record(_parsed(lines[0][1])))
    if not (is_array or is_lines):
        yield _Document(content)
        return
    for number, given in enumerate(listed, 1) if is_array else lines:
        try:
            record = given if is_array else json.loads(given)
            yield _document(record, source, path in (CALIBRATION, PARITY), control)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}, {'record' if is_array else 'line'} {number}: {str(error).rstrip('.')}. "
                'Give JSONL or a JSON array, in which each record is {"text": ...} or '
                '{"messages": [...]}.'
            ) from None


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and ("text" in value or "messages" in value)


def _document(
    record: object, source: Source, built_in: bool, control: ControlTokens | None
) -> _Document:
    match record:
        case {"text": str(text)}:
            return _Document(text)
        case {"messages": [_, *_] as given} | ([_, *_] as given):
            messages = [_message(message) for message in given]
        case {"text": None}:  # How tables export an empty cell.
            return _Document("")
        case _:
            raise InputError("it holds neither text nor messages")
    if template := source.text.template:
        try:
            text = template.render(messages, escaper=control.escaper() if control else None)
            return _Document(text, True, messages)
        except InputError:
            if not built_in:  # Not every template takes the roles that our own chats use.
                raise
    return _Document("\n\n".join(f"{m['role']}: {m['content']}" for m in messages))


def _message(given: object) -> dict[str, Any]:
    """Logged chats hold tool calls and their results, which pass on to the template."""
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError("each message needs a role")
    content = given.get("content") or ""
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    message = given | {"content": "\n".join(map(_part_text, parts))}
    if isinstance(calls := given.get("tool_calls"), list):
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _part_text(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            require_unicode(text, "content")
            return text
    raise InputError('content must be text, or parts of the type "text"')


def _tool_call(call: Any) -> Any:
    """The API logs arguments as JSON text, and templates take them as an object."""
    match call:
        case {"function": {"arguments": str(text)} as function}:
            with suppress(ValueError):  # Models do write broken JSON. The template decides.
                return call | {"function": function | {"arguments": json.loads(text or "{}")}}
    return call
