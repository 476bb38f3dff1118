"""What the wire formats of replies share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ktrt.chat import CallStart, Content, Part, Reasoning
from ktrt.inference.generation import Generation
from ktrt.inference.options import Options
from ktrt.inference.pipeline import Pipeline
from ktrt.inference.prompts import Prompt
from ktrt.server.errors import ApiError
from ktrt.server.timings import Timings

BlockKind = Literal["content", "reasoning", "call"]

# ASCII only, since some clients also split lines at U+2028 and U+0085.
to_json = json.JSONEncoder(separators=(",", ":")).encode


def data_event(payload: dict[str, Any]) -> str:
    return f"data: {to_json(payload)}\n\n"


def named_event(payload: dict[str, Any]) -> str:
    return f"event: {payload['type']}\n{data_event(payload)}"


def text_event(build: Callable[[str], str]) -> Callable[[str], str]:
    """A quicker `build`, for events that differ only in one text: the rest is serialized once."""
    mark = "<text>"
    before, _, after = build(mark).rpartition(to_json(mark))
    return lambda text: before + to_json(text) + after


@dataclass(frozen=True)
class ReplyContext:
    """What one request is answered with."""

    model_name: str
    pipeline: Pipeline
    prompts: Sequence[Prompt]
    options: Options
    generations: Sequence[Generation]


@dataclass
class Block:
    """A run of parts of one kind. A call's text is its arguments."""

    kind: BlockKind
    call: CallStart | None = None
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


def add_part(blocks: list[Block], part: Part) -> bool:
    """Returns whether the part began a new block."""
    if isinstance(part, CallStart):
        blocks.append(Block("call", part))
        return True
    kind: BlockKind = "call"
    if isinstance(part, Content | Reasoning):
        kind = "content" if isinstance(part, Content) else "reasoning"
    if begins := not blocks or blocks[-1].kind != kind:
        blocks.append(Block(kind))
    blocks[-1].texts.append(part.text)
    return begins


class Reply(ABC):
    """The wire format of one reply.

    A stream is `opening`, a `step` for each token, then `closing` or `failure`. Any other reply
    is a `collect` for each token, then `whole`.
    """

    reports_progress = False  # Whether a heartbeat is wanted after each step of the prefill.

    def __init__(self, context: ReplyContext) -> None:
        self.generations = context.generations
        self._n = context.options.n
        self._blocks_by_choice: list[list[Block]] = [[] for _ in self.generations]

    def cancel(self) -> None:
        for generation in self.generations:
            generation.request.cancel()

    def timings(self) -> Timings:
        return Timings.of(self.generations, self._n)

    def collect(self, index: int, parts: list[Part]) -> None:
        for part in parts:
            add_part(self._blocks_by_choice[index], part)

    @abstractmethod
    def whole(self) -> Any: ...

    def opening(self) -> str:
        return ""

    def heartbeat(self) -> str:
        """Keeps a client waiting while there is nothing to send."""
        return ": waiting\n\n"

    @abstractmethod
    def step(self, index: int, parts: list[Part]) -> str:
        """The events for the token that the generation at `index` has just read."""

    def closing(self) -> str:
        return ""

    def failure(self, error: ApiError) -> str:
        return data_event(error.openai_body())


class BlockReply(Reply):
    """A reply of one generation, whose stream opens, fills and closes one block after another."""

    def __init__(self, context: ReplyContext) -> None:
        super().__init__(context)
        [self._generation] = context.generations
        [self._blocks] = self._blocks_by_choice

    def step(self, index: int, parts: list[Part]) -> str:
        events = ""
        for part in parts:
            if add_part(self._blocks, part):
                if len(self._blocks) > 1:
                    events += self._close_block(len(self._blocks) - 2)
                events += self._open_block(len(self._blocks) - 1)
            if not isinstance(part, CallStart):
                events += self._fill_block(len(self._blocks) - 1, part.text)
        if self._generation.finish_reason and self._blocks:
            events += self._close_block(len(self._blocks) - 1)
        return events

    @abstractmethod
    def _open_block(self, at: int) -> str: ...

    @abstractmethod
    def _fill_block(self, at: int, text: str) -> str: ...

    @abstractmethod
    def _close_block(self, at: int) -> str: ...
