"""Decides which tokens go into each step, and which pages and slot hold their state."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ktrt.engine.images import PromptImages
from ktrt.engine.states import Page, States
from ktrt.ops import Span

_LAST_BOUNDARIES = 3
_SLOW_MASK_SECONDS = 0.002
_STEP_MASK_SECONDS = 0.02


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    all_logits: bool = False  # Otherwise only the last token's are wanted.
    boundaries: Collection[int] = ()  # Counts of tokens that later prompts are likely to share.
    images: PromptImages | None = None
    end: int = 0  # If it may have drafts: the most tokens that it can come to.
    alone_until: int = 0  # It shares no step with another until it has computed this many tokens.
    cached: int | None = None  # How many tokens it did not have to compute when it first ran.

    # While it runs.
    computed: int = 0  # How many of the tokens have their state in `pages` and `slot`.
    pages: list[Page] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # Of the pages.
    slot: int = 0
    marks: set[int] = field(default_factory=set)  # Where its recurrent state is worth keeping.
    latest: Page | None = None  # Has a snapshot that is worth keeping only until the next.
    draft: list[int] = field(default_factory=list)  # What may follow its tokens.
    draft_slots: list[int] = field(default_factory=list)  # During a step.
    mask_seconds: float = 0  # What its grammar and biases took for its last token.
    rested: int = 0  # The steps that it has sat out for that since.

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed


AnySequence = TypeVar("AnySequence", bound=Sequence)


class Scheduler(Generic[AnySequence]):
    """First come, first served; a sequence that is decoding never waits for another's prompt.

    When pages run out, the youngest sequence gives up its own, and later computes again those that
    were taken. The oldest therefore always advances, provided that it fits alone.
    """

    def __init__(self, batch_tokens: int, states: States, max_running: int | None = None) -> None:
        self._batch_tokens, self._states = batch_tokens, states
        self._page_tokens = states.page_tokens
        self._max_running = min(states.slots, batch_tokens, max_running or batch_tokens)
        self.waiting: deque[AnySequence] = deque()
        self.running: list[AnySequence] = []
        self.preemptions = 0

    def sequences(self) -> list[AnySequence]:
        return [*self.running, *self.waiting]

    def remove(self, sequence: AnySequence) -> None:
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self.accept(sequence, 0)
        self._states.release(sequence.pages, sequence.slot)
        sequence.computed, sequence.pages, sequence.numbers, sequence.latest = 0, [], [], None
        if sequence.images:
            sequence.images.encoded.clear()

    def put_back(self, sequence: AnySequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def next_batch(self) -> list[tuple[AnySequence, Span]]:
        self._make_room()
        lone = [each for each in self.running if each.computed < each.alone_until][:1]
        resting = self._resting()
        ready = [each for each in self.running if each not in resting]
        batch = []
        budget = self._batch_tokens
        for sequence in lone or sorted(ready, key=lambda sequence: sequence.remaining > 1):
            if length := self._length(sequence, budget):
                outputs = length if sequence.all_logits else int(length == sequence.remaining)
                span = Span(sequence.computed, length, outputs, sequence.numbers, sequence.slot)
                batch.append((sequence, span))
                budget -= length
        # Drafts get what the prompts leave.
        for at, (sequence, span) in enumerate(batch):
            if sequence.draft:
                batch[at] = sequence, self._with_draft(sequence, span, budget)
                budget -= len(sequence.draft)
        return batch

    def draft_room(self, sequence: AnySequence, most: int) -> int:
        """Takes the pages for a draft, if they are spare, and returns its greatest length."""
        size, length = self._page_tokens, len(sequence.tokens)
        room = min(most, sequence.end - length - 1, self._batch_tokens - 1)
        if self._states.recurrent:  # A step must end with the page, for its snapshot.
            room = min(room, -length % size)
        if room > 0 and not self._take_pages(sequence, room):
            room = len(sequence.pages) * size - length
        return max(0, room)

    def accept(self, sequence: AnySequence, count: int) -> None:
        """Keeps the recurrent state after so many of its drafts."""
        if slots := sequence.draft_slots:
            if count:
                sequence.slot, slots[count - 1] = slots[count - 1], sequence.slot
            self._states.release_slots(slots)
        sequence.draft, sequence.draft_slots = [], []

    def share(self, sequence: AnySequence, start: int) -> None:
        """After a sound step from position `start`. Its whole pages may now serve others."""
        size, pages, states = self._page_tokens, sequence.pages, self._states
        if not states.reuses:
            return
        for at in range(start // size, sequence.computed // size):
            tokens = sequence.tokens[at * size : (at + 1) * size]
            pages[at] = states.publish(pages[at], pages[at - 1] if at else None, tokens)
            sequence.numbers[at] = pages[at].number
        if states.recurrent and sequence.computed % size == 0:
            if sequence.latest:
                states.drop_snapshot(sequence.latest)
            page = pages[sequence.computed // size - 1]
            passing = (
                states.snapshot(page, sequence.slot) and sequence.computed not in sequence.marks
            )
            sequence.latest = page if passing else None

    def _resting(self) -> set[AnySequence]:
        """Every sequence waits for the masks of all, so slow ones take turns while others run."""
        slow = [each for each in self.running if each.mask_seconds > _SLOW_MASK_SECONDS]
        resting, seconds = set(), 0.0
        for sequence in sorted(slow, key=lambda each: -each.rested):
            if seconds < _STEP_MASK_SECONDS or len(slow) == len(self.running):
                seconds += sequence.mask_seconds
                sequence.rested = 0
            else:
                sequence.rested += 1
                resting.add(sequence)
        return resting

    def _with_draft(self, sequence: AnySequence, span: Span, budget: int) -> Span:
        sequence.draft = sequence.draft[:budget]
        if self._states.recurrent:
            sequence.draft_slots = self._states.take_slots(len(sequence.draft))
            sequence.draft = sequence.draft[: len(sequence.draft_slots)]
        rows = 1 + len(sequence.draft)
        return span._replace(length=rows, outputs=rows, draft_slots=tuple(sequence.draft_slots))

    def _length(self, sequence: AnySequence, budget: int) -> int:
        """A recurrent prompt is cut at the ends of pages. There it can have snapshots, and its
        rounding does not depend on what else is in the batch."""
        start, size = sequence.computed, self._page_tokens
        end = start + min(sequence.remaining, budget)
        if self._states.recurrent:
            if end < len(sequence.tokens) and self._batch_tokens >= size + self._max_running:
                end = max(start, end // size * size)
            end = min([end, *(mark for mark in sequence.marks if mark > start)])
        return end - start

    def _make_room(self) -> None:
        for sequence in list(self.running):
            while sequence in self.running and not self._take_pages(sequence):
                self.put_back(self.running[-1])
                self.preemptions += 1
        while (
            self.waiting and len(self.running) < self._max_running and self._admit(self.waiting[0])
        ):
            self.running.append(self.waiting.popleft())

    def _admit(self, sequence: AnySequence) -> bool:
        states, size = self._states, self._page_tokens
        known = [] if sequence.all_logits else states.known_path(sequence.tokens)
        path = states.usable(known)
        in_use = sum(page.users > 0 for page in path)
        if self._pages_for(sequence) - in_use > states.spare_pages:
            return False
        if states.reuses and self._is_being_computed(sequence, (len(known) + 1) * size):
            return False
        sequence.slot = states.resume(path)
        sequence.pages, sequence.numbers = path, [page.number for page in path]
        sequence.computed = len(path) * size
        if sequence.cached is None:
            sequence.cached = sequence.computed
        if states.reuses:
            # The system prompt, the last few messages, and where it left an earlier prompt.
            ends = sorted({end // size * size for end in sequence.boundaries} - {0})
            whole = (len(sequence.tokens) - 1) // size * size
            sequence.marks = {*ends[:1], *ends[-_LAST_BOUNDARIES:], len(known) * size, whole}
        return self._take_pages(sequence)

    def _is_being_computed(self, sequence: AnySequence, end: int) -> bool:
        """Then it is quicker to wait and share, as the choices of one request do."""
        if sequence.all_logits or end >= len(sequence.tokens):
            return False
        start = sequence.tokens[:end]
        return any(other.computed < end and other.tokens[:end] == start for other in self.running)

    def _pages_for(self, sequence: AnySequence, more: int = 0) -> int:
        return -(-(len(sequence.tokens) + more) // self._page_tokens)

    def _take_pages(self, sequence: AnySequence, more: int = 0) -> bool:
        missing = self._pages_for(sequence, more) - len(sequence.pages)
        if missing > self._states.spare_pages:
            return False
        for _ in range(missing):
            sequence.pages.append(self._states.take_page())
            sequence.numbers.append(sequence.pages[-1].number)
        return True
